"""Kaplan and Meier's curves, Aalen and Johansen's cumulative incidence, and the log-rank test."""

import math
from dataclasses import dataclass
from itertools import product
from typing import Annotated, Any

import numpy as np
from msgspec.structs import replace

from unpooled.disclosure.cells import has_small
from unpooled.disclosure.curves import Group
from unpooled.disclosure.gate import check_no_site_term
from unpooled.disclosure.totals import check_cells
from unpooled.engine.rounds import Analysis, ask, together
from unpooled.errors import DataError, InputError, PolicyError, listing
from unpooled.estimation import plans
from unpooled.estimation.attrition import Attrition
from unpooled.estimation.follow_up import (
    FollowUpSummary,
    TimePlan,
    categories,
    categories_named,
    exact_grid,
    is_exact,
    local_categories,
    risk_grid,
    shared_grid,
    summarise_follow_up,
)
from unpooled.formula.expressions import Expression
from unpooled.formula.formulas import Variable
from unpooled.formula.matrices import Design
from unpooled.formula.values import Floats
from unpooled.numerics.linalg import independent, solve
from unpooled.queries.scope import Scope, kinds
from unpooled.queries.survival.follow_up import INSTANT, TimeGrid, earliest, factors_of
from unpooled.queries.survival.kinds import CURVES, RANKS_BY_SITE
from unpooled.queries.survival.life_tables import CENSORED, ENTERED, EVENTS, RankSums, SiteRanks, TimeCounts

MAX_GROUPS = 100
# Linear interpolation is allowed where it is within this many standard errors of the fine curve.
_NEAR = 0.3
_THIN = 10


@dataclass(kw_only=True)
class CurvePlan(TimePlan):
    """Kaplan-Meier curves, or with a `competing` event the cumulative incidence."""

    by: Annotated[tuple[Variable, ...], categories_named] = ()
    competing: Annotated[Expression | None, plans.required_to_be("condition")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.competing == self.timing.follow_up.event:
            raise InputError("The event and the competing event are the same.")

    @property
    def subject(self) -> str:
        return "The cumulative incidence" if self.competing else "Kaplan-Meier curves"

    @property
    def scope(self) -> Scope:
        others = [self.competing] if self.competing else []
        row_filter = self.timing.row_filter(
            (self.by, *((each,) for each in self.other_strata)), others, self.where
        )
        purpose = f"{self.subject} of {self.event} by {self.time}"
        if self.by:
            purpose += f", for each {' and '.join(each.label for each in self.by)}"
        terms = (*row_filter.cells, *self.timing.terms, *others)
        return Scope(row_filter, terms, kinds(RANKS_BY_SITE if self.by_site else CURVES), purpose)

    def analyse(self, scope: Scope) -> Analysis[Any]:
        return curves(self, scope)


@dataclass(kw_only=True)
class LogRankPlan(CurvePlan):
    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.by:
            raise InputError("The log-rank test compares groups. Name their column with by.")

    @property
    def subject(self) -> str:
        return "A log-rank test"

    def analyse(self, scope: Scope) -> Analysis[Any]:
        return log_rank(self, scope)


@dataclass(frozen=True)
class Curve:
    """Survival or cumulative incidence at each time. A suppressed count at risk is NaN.

    Cluster-robust errors have `df` degrees of freedom.
    """

    time: Floats
    value: Floats
    std_error: Floats
    at_risk: Floats
    df: float = math.inf


@dataclass(frozen=True)
class GroupCurve:
    """One group's curve. `fine`, the estimate at 0 and at each cut of the `grid`, must not be shown."""

    curve: Curve
    n: int
    events: int | None
    median: float | None
    grid: TimeGrid
    fine: Floats

    def at(self, time: float) -> Curve | str:
        """The curve at one time, or why it can't be given."""
        curve, grid, asked = self.curve, self.grid, np.array([time])
        if grid.exact:
            place = np.searchsorted(earliest(curve.time), asked, "right") - 1
            return Curve(curve.time[place], curve.value[place], curve.std_error[place], curve.at_risk[place])
        tick, known = grid.ticks(asked), grid.ticks(curve.time)
        again = f"Run it again with grid=[{time:g}], which gives it if enough rows and events allow."
        if tick[0] > known[-1]:
            return f"The curve ends at {curve.time[-1]:g}. {again}"
        # Events at this very time have happened, even if their interval ends slightly later.
        tick = tick if grid.unit or time in curve.time else tick * (1 + INSTANT / 50)
        value, variance = (np.interp(tick, known, each) for each in (curve.value, curve.std_error**2))
        fine = np.interp(tick, grid.ticks(np.r_[0.0, grid.ends]), self.fine)
        # Hazards often fall steeply at first, so even the fine curve is not linear there.
        unsure = abs(self.fine[1] - self.fine[0]) / 4 * (tick[0] < grid.spans[1][0])
        if abs(value - fine)[0] + unsure > _NEAR * math.sqrt(variance[0]) + 1e-12:
            return f"The curve is not straight between the points on either side. {again}"
        return Curve(asked, value, np.sqrt(variance), np.r_[curve.at_risk[curve.time == time], np.nan][:1])


@dataclass(frozen=True)
class Curves:
    curves: dict[str, GroupCurve]
    exact: bool
    attrition: Attrition
    notes: list[str]


@dataclass(frozen=True)
class Ranks:
    groups: list[str]
    observed: Floats
    expected: Floats
    statistic: float
    df: int
    exact: bool
    attrition: Attrition
    notes: list[str]


def _set_up(
    plan: CurvePlan, scope: Scope
) -> Analysis[tuple[FollowUpSummary, Design, Design, list[str], list[str]]]:
    """The follow-up summary, the groups, the strata, the groups' names and the notes."""
    shared = () if plan.by_site else plan.other_strata
    summary, encoded, notes = yield from summarise_follow_up(
        scope.row_filter, plan.timing, [*plan.by, *shared], plan.by_site, plan.competing
    )
    groups = categories(plan.by, encoded)
    levels = [factor.levels for factor in factors_of(groups)]
    if np.prod([len(each) for each in levels], dtype=float) > MAX_GROUPS:
        raise InputError(f"by makes more than the limit of {MAX_GROUPS} groups. Is it a number? Band it.")
    if summary.min_cell:
        check_no_site_term(groups)
    names = [", ".join(each) or "all" for each in product(*levels)]
    return summary, groups, categories(shared, encoded), names, notes


def _check_groups(summary: FollowUpSummary, groups: Design, strata: Design) -> Analysis[None]:
    crossing = tuple(factors_of(groups))
    least = summary.min_cell if crossing else 0
    return check_cells(summary.row_filter, Design(((), crossing, *strata.terms)), least)


def _estimate(events: Floats, competing: Floats, at_risk: Floats, incidence: bool) -> tuple[Floats, Floats]:
    """Kaplan-Meier with Greenwood's variance, or Aalen-Johansen `incidence` with the delta method's."""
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
    summary, groups, strata, names, notes = yield from _set_up(plan, scope)
    timing, follow_up, least = plan.timing, plan.timing.follow_up, summary.min_cell
    if is_exact(summary, timing):
        grid, *_ = yield from exact_grid(summary, follow_up, plan.competing)
    else:
        _, (grid, *_) = yield from together(
            _check_groups(summary, groups, strata),
            shared_grid(summary, follow_up, timing.asked, len(names), to_close=True),
        )
    table = yield from ask(
        TimeCounts(scope.row_filter, follow_up, grid, groups, plan.competing, actuarial=True)
    )
    found = {}
    for place, name in enumerate(names):
        group = Group.of(table, place, least)
        if has_small(group.counts[EVENTS].sum(), least):
            raise PolicyError(
                f"The group {name!r} has too few events for the rule min_cell: {least} rows. "
                "Merge groups, or leave it out with where."
            )
        if group.counts.any():
            found[name] = _curve(plan, grid, group, table.person_time[place])
    if timing.entry is not None and (
        thin := [
            name
            for name, *own in zip(names, table.counts[EVENTS], table.person_time, strict=True)
            if _starts_thin(*own)
        ]
    ):
        notes.append(
            f"For {listing(thin)}, an early event came while few had entered, which makes the whole curve "
            "unsure. "
            f"Start it at a later time T, with entry='max({timing.entry}, T)' and where='{timing.time} > T'."
        )
    for name, each in found.items():
        if missed := [f"{time:g}" for time in timing.asked if time not in each.curve.time]:
            notes.append(f"For {name!r}, too few rows or events allow no point at {listing(missed)}.")
        elif len(each.curve.time) == 1 and not grid.exact:
            notes.append(f"No time on the grid can be shown for {name!r}. Merge groups.")
    return Curves(found, grid.exact, summary.attrition, notes)


def _starts_thin(events: Floats, person_time: Floats) -> bool:
    peak = int(person_time.argmax())
    return bool((events[:peak] * (person_time[:peak] < min(_THIN, person_time[peak] / 2))).any())


def _curve(plan: CurvePlan, grid: TimeGrid, group: Group, person_time: Floats) -> GroupCurve:
    (events, competing), timing = group.counts[:CENSORED, :-1], plan.timing
    n, incidence = group.counts[:ENTERED].sum(), plan.competing is not None
    if grid.exact:
        intervals = np.flatnonzero(events + competing)
        at_risk, end = np.r_[n * (timing.entry is None), person_time[intervals]].round(), len(grid)
    else:
        intervals = (
            group.granted(np.searchsorted(grid.ends, timing.asked))
            if timing.asked
            else group.points(timing.most)
        )
        at_risk, end = group.counted(intervals), np.flatnonzero(group.followed).max(initial=-1) + 1
        # A row that enters late in an interval and outlives it keeps the curve from 0.
        person_time = np.maximum(person_time, events + competing + (group.at_risk[1:] > 0))
    value, variance = _estimate(events, competing, person_time, incidence)
    fine = np.r_[float(not incidence), value]
    errors = np.sqrt(np.r_[0.0, np.maximum(variance[intervals], 0)])
    curve = Curve(np.r_[0.0, grid.ends[intervals]], fine[np.r_[0, intervals + 1]], errors, at_risk)
    median = _median(grid, (fine if incidence else 1 - fine)[: end + 1])
    return GroupCurve(curve, round(n), group.events(intervals), median, grid, fine)


def _median(grid: TimeGrid, risk: Floats) -> float | None:
    """The median time, from the cumulative `risk` at 0 and at the end of each interval.

    If the risk stays at exactly a half until it rises again, this is the midpoint, as in R's survfit.
    """
    reached, passed = (int(np.searchsorted(risk, 0.5 + side * 1e-9)) - 1 for side in (-1, 1))
    times = [_crossing(grid, risk, interval) for interval in (reached, passed) if interval < len(risk) - 1]
    return sum(times) / len(times) if times else None


def _crossing(grid: TimeGrid, risk: Floats, interval: int) -> float:
    """The time within an interval at which the cumulative risk reaches a half."""
    if grid.exact:
        return float(grid.ends[interval])
    tick = grid.tick_at(interval, float(np.interp(0.5, risk[interval : interval + 2], [0, 1])))
    return (
        max(math.ceil(tick - 1e-6), int(grid.spans[0][interval]) + 1) * grid.unit
        if grid.unit
        else max(tick, 0)
    )


def log_rank(plan: CurvePlan, scope: Scope) -> Analysis[Ranks]:
    summary, groups, strata, names, notes = yield from _set_up(plan, scope)
    cells, follow_up, exact = _check_groups(summary, groups, strata), plan.timing.follow_up, True
    if plan.by_site:
        yield from cells
        own = local_categories(plan.other_strata)
        sums = yield from ask(SiteRanks(scope.row_filter, replace(follow_up, strata=own), groups))
    else:
        follow_up = replace(follow_up, strata=strata)
        _, (grid, _, factors) = yield from together(
            cells, risk_grid(summary, plan.timing, follow_up, efron=False)
        )
        table = yield from ask(TimeCounts(scope.row_filter, follow_up, grid, groups))
        exact = grid.exact
        factors = np.where(grid.occasions == 1, np.nan, factors)
        sums = RankSums.of(table.counts[EVENTS, :, :-1], table.person_time, factors)
    varies = np.diag(sums.covariance) > 1e-9
    free = independent(sums.covariance * np.outer(varies, varies))
    if not free.any():
        raise DataError(
            "No two groups are at risk at the same time in the same stratum. Check by and strata."
        )
    difference, present = sums.observed - sums.expected, sums.expected > 1e-9
    hidden = np.nan if has_small(sums.observed, summary.min_cell) else 1.0
    return Ranks(
        np.array(names)[present].tolist(),
        hidden * sums.observed[present],
        hidden * sums.expected[present],
        float(difference @ solve(sums.covariance, difference, free)),
        int(free.sum()),
        exact,
        summary.attrition,
        notes,
    )
