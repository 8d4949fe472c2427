"""Kaplan and Meier's curves, Aalen and Johansen's cumulative incidence, and the log-rank test."""

import math
from dataclasses import dataclass
from itertools import product

import numpy as np
from msgspec.structs import replace

from unpooled.design.expressions import Expression
from unpooled.design.formulas import Variable
from unpooled.design.matrices import Design
from unpooled.design.values import Codes, Floats
from unpooled.errors import DataError, InputError, PolicyError, listing
from unpooled.models.flow import Flow
from unpooled.models.publishing import check_cells
from unpooled.models.survival.times import (
    Survey,
    Timing,
    categories,
    cuts,
    event_axis,
    has_small,
    is_exact,
    local_categories,
    risk_axis,
    shared_grid,
    take_survey,
)
from unpooled.numerics.linalg import independent, solve
from unpooled.queries.follow_up import check_unnamed, factors_of
from unpooled.queries.life_tables import CENSORED, ENTERED, EVENTS, RankSums, SiteRanks, TimeCounts
from unpooled.queries.rounds import Analysis, ask, together
from unpooled.queries.scope import Scope, kinds
from unpooled.queries.survival import CURVES, RANKS_BY_SITE

MAX_GROUPS = 100


@dataclass(frozen=True)
class CurvePlan:
    """`strata` and `by_site` are for the log-rank test."""

    subject: str
    timing: Timing
    by: tuple[Variable, ...]
    where: Expression | None
    competing: Expression | None = None
    strata: tuple[Variable, ...] = ()
    by_site: bool = False

    @property
    def scope(self) -> Scope:
        others = [self.competing] if self.competing else []
        formula = (self.by, *((each,) for each in self.strata))
        sample = self.timing.sample(formula, others, self.where)
        purpose = f"{self.subject} of {self.timing.event} by {self.timing.time}"
        purpose += f", for each {' and '.join(each.label for each in self.by)}" * bool(self.by)
        terms = (*sample.cells, *self.timing.terms, *others)
        return Scope(sample, terms, kinds(RANKS_BY_SITE if self.by_site else CURVES), purpose)


@dataclass(frozen=True)
class Curve:
    """The chance of no event by each time, or of the event. Counts that a policy hides are None.

    Errors that rest on few clusters have `df` degrees of freedom.
    """

    time: Floats
    value: Floats
    std_error: Floats
    at_risk: Floats | None
    n: int
    events: int | None
    df: float = math.inf


@dataclass(frozen=True)
class Curves:
    curves: dict[str, Curve]
    exact: bool
    flow: Flow
    notes: list[str]


@dataclass(frozen=True)
class Ranks:
    groups: list[str]
    observed: Floats
    expected: Floats
    statistic: float
    df: int
    exact: bool
    flow: Flow
    notes: list[str]


def _set_up(plan: CurvePlan, scope: Scope) -> Analysis[tuple[Survey, Design, Design, list[str], list[str]]]:
    """The survey, the groups, the strata, the groups' names and the notes."""
    shared = () if plan.by_site else plan.strata
    survey, agreed, notes = yield from take_survey(scope.sample, plan.timing, [*plan.by, *shared])
    groups = categories(plan.by, agreed)
    levels = [factor.levels for factor in factors_of(groups)]
    if np.prod([len(each) for each in levels], dtype=float) > MAX_GROUPS:
        raise InputError(f"by makes more than the limit of {MAX_GROUPS} groups. Is it a number? Band it.")
    if survey.min_cell:
        check_unnamed(groups)
    names = [", ".join(each) or "all" for each in product(*levels)]
    return survey, groups, categories(shared, agreed), names, notes


def _check_groups(survey: Survey, groups: Design, strata: Design) -> Analysis[None]:
    crossing = tuple(factors_of(groups))
    least = survey.min_cell if crossing else 0
    return check_cells(survey.sample, Design(((), crossing, *strata.terms)), least)


def published(counts: Floats, min_cell: int, every: bool, staying: float = 0.0) -> tuple[Codes, Floats, bool]:
    """The slots at whose ends a curve may be shown, the rows then at risk, and whether counts may be too.

    `counts` has each kind in each slot. With `every`, a slot need hold no event. `staying` rows are at risk
    throughout. The last two slots are open-ended.
    """
    left = staying + counts[:ENTERED].sum() - counts[ENTERED].sum()
    at_risk = left + np.cumsum(counts[ENTERED] - counts[:ENTERED].sum(axis=0))
    # A kind that is rare in all would block every cut, so the counts that would betray it are hidden instead.
    kept = [
        kind for kind, each in enumerate(counts) if kind < CENSORED or not has_small(each.sum(), min_cell)
    ]
    safe = (at_risk == 0) | (at_risk >= min_cell)
    closing = [slot for slot in cuts(counts[kept], min_cell, 0 if every else 1) if safe[slot]]
    slots = np.array([slot for slot in closing if slot < len(at_risk) - 2], np.intp)
    return slots, np.r_[left, at_risk[slots]], len(kept) == len(counts)


def _estimate(events: Floats, competing: Floats, at_risk: Floats, incidence: bool) -> tuple[Floats, Floats]:
    """A product-limit estimate, with its variance by the delta method."""
    at_risk = np.maximum(np.maximum(at_risk, events + competing), 1e-9)
    leaving = events + competing
    survival = np.cumprod(1 - leaving / at_risk, dtype=np.float64)
    greenwood = leaving / at_risk / np.where(at_risk - leaving > 1e-9, at_risk - leaving, np.inf)
    if not incidence:
        return survival, survival**2 * np.cumsum(greenwood)
    before = np.r_[1.0, survival[:-1]]
    risk, cross = np.cumsum(before * events / at_risk), before * events / at_risk**2
    variance = np.cumsum(
        before * cross * (at_risk - events) / at_risk + risk * (risk * greenwood + 2 * cross)
    )
    variance += risk * (risk * np.cumsum(greenwood) - 2 * np.cumsum(risk * greenwood + cross))
    return risk, variance


def curves(plan: CurvePlan, scope: Scope) -> Analysis[Curves]:
    survey, groups, strata, names, notes = yield from _set_up(plan, scope)
    timing, follow_up, least = plan.timing, plan.timing.follow_up, survey.min_cell
    if is_exact(survey, timing):
        axis, _ = yield from event_axis(survey, follow_up, plan.competing)
    else:
        _, (axis, _) = yield from together(
            _check_groups(survey, groups, strata),
            shared_grid(survey, timing, follow_up, len(names)),
        )
    table = yield from ask(TimeCounts(scope.sample, follow_up, axis, groups, plan.competing, actuarial=True))
    found, incidence = {}, plan.competing is not None
    for name, counts, exposure in zip(names, table.counts.swapaxes(0, 1), table.exposure, strict=True):
        if not counts.any():
            continue
        if has_small(counts[:CENSORED].sum(axis=1), least):
            raise PolicyError(
                f"The group {name!r} has too few events of a kind for the rule min_cell: {least} rows. "
                "Merge groups, or leave it out with where."
            )
        value, variance = _estimate(counts[0, :-1], counts[1, :-1], exposure, incidence)
        n, shown = counts[:ENTERED].sum(), True
        if axis.exact:
            slots = np.flatnonzero(counts[:CENSORED, :-1].any(axis=0))
            at_risk = np.r_[n * (timing.entry is None), exposure[slots]]
        else:
            slots, at_risk, shown = published(counts, least, isinstance(timing.grid, tuple))
            # Past a group's last row the curve is unknown.
            followed = exposure[slots] > 1e-9
            slots, at_risk = slots[followed], at_risk[np.r_[True, followed]]
        found[name] = Curve(
            np.r_[0.0, axis.ends[slots]],
            np.r_[float(not incidence), value[slots]],
            np.sqrt(np.r_[0.0, np.maximum(variance[slots], 0)]),
            at_risk.round() if shown else None,
            round(n),
            round(counts[EVENTS].sum()) if shown else None,
        )
    if bare := [name for name, curve in found.items() if len(curve.time) == 1 and curve.events != 0]:
        notes.append(
            f"No time on the grid can be shown for {listing(bare)}. Merge groups, or change the grid."
        )
    return Curves(found, axis.exact, survey.flow, notes)


def log_rank(plan: CurvePlan, scope: Scope) -> Analysis[Ranks]:
    survey, groups, strata, names, notes = yield from _set_up(plan, scope)
    cells, follow_up, exact = _check_groups(survey, groups, strata), plan.timing.follow_up, True
    if plan.by_site:
        yield from cells
        own = local_categories(plan.strata)
        sums = yield from ask(SiteRanks(scope.sample, replace(follow_up, strata=own), groups))
    else:
        follow_up = replace(follow_up, strata=strata)
        _, (axis, _) = yield from together(
            cells, risk_axis(survey, plan.timing, follow_up, len(names), efron=False)
        )
        table = yield from ask(TimeCounts(scope.sample, follow_up, axis, groups))
        exact = axis.exact
        sums = RankSums.of(table.counts[EVENTS, :, :-1], table.exposure, exact)
    varies = np.diag(sums.covariance) > 1e-9
    free = independent(sums.covariance * np.outer(varies, varies))
    if not free.any():
        raise DataError(
            "No two groups are at risk at the same time in the same stratum. Check by and strata."
        )
    difference, present = sums.observed - sums.expected, sums.expected > 1e-9
    hidden = np.nan if has_small(sums.observed, survey.min_cell) else 1.0
    return Ranks(
        np.array(names)[present].tolist(),
        hidden * sums.observed[present],
        hidden * sums.expected[present],
        float(difference @ solve(sums.covariance, difference, free)),
        int(free.sum()),
        exact,
        survey.flow,
        notes,
    )
