"""The weighted hazard ratios, curves and restricted means, with errors that allow for every fitted model."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np
from msgspec import structs

from unpooled.effects.contrasts import Effect, compare, crude_means
from unpooled.effects.findings import Subgroups
from unpooled.effects.fits import Models
from unpooled.effects.nuisance import Fitted
from unpooled.effects.overlap import weighted_rows
from unpooled.effects.prepared import Prepared
from unpooled.effects.subgroups import factor_of, large_enough
from unpooled.effects.survival.curves import AdjustedCurve, Timeline, curve_of
from unpooled.engine.rounds import Analysis, ask, done, drive, together
from unpooled.errors import ConvergenceError, DataError
from unpooled.estimation.estimates import Estimates
from unpooled.estimation.fitting import check_converged
from unpooled.estimation.sandwich import sandwich
from unpooled.formula.matrices import Design
from unpooled.formula.values import Codes, Floats
from unpooled.numerics.clusters import FEWEST_CLUSTERS, effective_clusters, satterthwaite
from unpooled.numerics.linalg import inverse
from unpooled.numerics.newton import EXACT, Point, newton
from unpooled.queries.survival import weighted_times
from unpooled.queries.survival.follow_up import TimeGrid
from unpooled.queries.survival.life_tables import EVENTS
from unpooled.queries.survival.partial_likelihood import RiskSums, Steps
from unpooled.queries.survival.weighted_times import (
    Readout,
    WeightedJacobian,
    WeightedMeat,
    WeightedTable,
    site_only_columns,
)
from unpooled.regression.cox import point_of

_FEWEST_EVENTS = 3


@dataclass(frozen=True)
class SurvivalEffect(Effect):
    """An effect whose contrasts are marginal hazard ratios.

    With a horizon, `means` are the risks by then, and `rmst` the restricted mean survival times. `events`
    counts those left after trimming. `exact` is whether the time grid has the exact event times.
    """

    risk_differences: Estimates | None = None
    rmst: Estimates | None = None
    rmst_differences: Estimates | None = None
    curves: dict[str, AdjustedCurve] = field(default_factory=dict)
    events: int = 0
    exact: bool = False


@dataclass(frozen=True)
class _Population:
    """One population's estimates, and the readout that gives their influences.

    `values` are the log hazard ratios, then each arm's restricted mean, then its survival at each stop.
    """

    values: Floats
    readout: Readout


@dataclass(frozen=True)
class WeightedTimes:
    """The comparison of times to an event under some fitted `models`.

    It takes three rounds: the weighted totals, the estimates' Jacobian in the models, and each row's
    influence.
    """

    prepared: Prepared
    models: Models
    line: Timeline

    def effect(self) -> Analysis[Effect]:
        prepared, line, arms = self.prepared, self.line, self.prepared.plan.arm_names
        sums = yield from ask(weighted_times.WeightedTimes(**self._asked(None)))
        population = self._read(sums, 0, line.stops)
        times = ["horizon", *line.grid.ends[line.stops[1:]].tolist()]
        names = [*product(["ratio"], arms[1:]), *product(["rmst", *times], arms)]
        found = yield from self._sandwich(names, [population], sums, None)
        # A curve's influence is that of its cumulative hazard, times minus the curve.
        slopes = np.where([kind in ("ratio", "rmst") for kind, _ in names], 1, -found.values)
        found = replace(found, covariance=found.covariance * np.outer(slopes, slopes))

        def part(kind: str, which: Sequence[str] = arms) -> Estimates:
            return replace(found.take(product([kind], which)), names=tuple(which))

        curves = {
            name: curve_of(
                prepared,
                line,
                sums.kept,
                arm,
                replace(found.take(product(times[1:], [name])), names=tuple(times[1:])),
            )
            for arm, name in enumerate(arms)
        }
        events = round((sums.kept or line.table).counts[EVENTS].sum())
        ratios = replace(part("ratio", arms[1:]), ratio=True)
        effect = SurvivalEffect(ratios, None, curves=curves, events=events, exact=line.grid.exact)
        if line.horizon is None:
            return effect
        risks, rmst = replace(part("horizon"), values=1 - part("horizon").values), part("rmst")
        gaps = [replace(compare("difference", each, len(arms)), df=ratios.df) for each in (risks, rmst)]
        return replace(effect, means=risks, risk_differences=gaps[0], rmst=rmst, rmst_differences=gaps[1])

    def by_subgroup(self, levels: Design) -> Analysis[Subgroups]:
        """A level's events over time are asked for only once it is known to have enough of them."""
        prepared, factor = self.prepared, factor_of(levels)
        crude, (weighted, kept) = yield from together(
            crude_means(prepared, self.line.timing.follow_up.event, factor),
            weighted_rows(prepared, [self.models], levels),
        )
        events = np.round(crude.sizes * crude.means).min(axis=0)
        usable = large_enough(prepared, weighted) & (
            events >= max(_FEWEST_EVENTS, prepared.attrition.counts.min_cell)
        )
        places, arms = np.flatnonzero(usable).tolist(), prepared.plan.arm_names[1:]
        while places:
            design = structs.replace(levels, kept=tuple(places))
            sums = yield from ask(weighted_times.WeightedTimes(**self._asked(design)))
            populations = [self._read_ratios(sums, at) for at in range(len(places))]
            if all(populations):
                break
            places = [place for place, each in zip(places, populations, strict=True) if each]
        else:
            nothing = Estimates.of((), [], np.empty((0, 0)), ratio=True)
            return Subgroups(nothing, nothing, {})
        sizes = {factor.levels[place]: round(kept[place]) for place in places}
        names = [(arm, level) for level in sizes for arm in arms]
        found = yield from self._sandwich(names, [*filter(None, populations)], sums, design)
        contrasts = replace(found.take(product(arms, sizes)), ratio=True, notes=())
        return Subgroups(contrasts, contrasts, sizes)

    def _asked(self, subgroups: Design | None) -> dict[str, Any]:
        """The fields that all three queries share."""
        line = self.line
        return {
            "row_filter": self.prepared.row_filter,
            "follow_up": line.timing.follow_up,
            "grid": line.grid,
            "weight_model": self.models.weight_model(self.prepared),
            "censoring": line.censoring.weights if line.censoring else None,
            "subgroups": subgroups,
        }

    def _read_ratios(self, sums: WeightedTable, place: int) -> _Population | None:
        try:
            return self._read(sums, place, np.empty(0, np.intp))
        except (DataError, ConvergenceError):
            return None

    def _read(self, sums: WeightedTable, place: int, stops: Codes) -> _Population:
        """The weighted Cox model of the arm, and the weighted Kaplan-Meier curves at the `stops`."""
        grid = self.line.grid
        events, person_time, at_risk = sums.totals[place].swapaxes(0, 1)
        for arm in np.flatnonzero(events.sum(axis=1) <= 0):
            label = self.prepared.plan.arm_labels[arm]
            raise DataError(f"No event in the {label} arm carries any weight, so there is no hazard ratio.")
        log_ratios, ratios = _hazard_ratios(grid, events, person_time, sums.ties[place])
        chances = np.minimum(events / np.where(events > 0, at_risk, 1), 1)
        survival, spared = np.cumprod(1 - chances, axis=1), at_risk - events
        jump = 1 / np.where(spared > 1e-9 * at_risk.max(), spared, np.inf)
        widths = _widths(grid, self.line.stops[0])
        area = np.cumsum((survival * widths[1:])[:, ::-1], axis=1)[:, ::-1]
        readout = Readout(ratios, np.stack([jump, jump * chances], axis=1), -area, stops)
        if not len(stops):
            return _Population(log_ratios, readout)
        return _Population(np.r_[log_ratios, widths[0] + area[:, 0], survival[:, stops].T.ravel()], readout)

    def _sandwich(
        self,
        names: Sequence[Any],
        populations: list[_Population],
        sums: WeightedTable,
        subgroups: Design | None,
    ) -> Analysis[Estimates]:
        prepared, models, censoring = self.prepared, self.models, self.line.censoring
        readouts = tuple(each.readout for each in populations)
        values = np.concatenate([each.values for each in populations])
        asked: dict[str, Any] = self._asked(subgroups) | {"readouts": readouts}
        jacobian = yield from ask(WeightedJacobian(**asked))
        censored = None
        if censoring is not None and sums.slopes is not None:
            by_column, by_interval = zip(*map(censoring.bread_gradient, readouts, sums.slopes), strict=True)
            censored = np.concatenate(by_column), np.concatenate(by_interval)
        query = WeightedMeat(
            **asked,
            bread_gradient=models.bread_gradient(np.eye(len(values)), jacobian),
            site_bread=_home_bread(prepared, models),
            censored=censored,
            totals=sums.weights,
            leave_out=not (prepared.plan.is_plain or prepared.plan.propensity),
            cluster=prepared.cluster,
        )
        meat = (yield from ask(query)).in_full(query.joint)
        if meat.left_out is None:
            return sandwich(names, values, meat)
        # Every estimate compares arms, so the one with the fewest clusters sets the correction.
        effective = effective_clusters(*meat.left_out.shares).reshape(sums.weights.shape)
        if subgroups is None and effective.min() < FEWEST_CLUSTERS:
            cure = "" if prepared.plan.cluster else " With site_effects='none', rows are the units."
            raise DataError(f"An arm has only one cluster, so its error can't be estimated.{cure}")
        df = [satterthwaite(1 / each, np.maximum(each - 1, 1), meat.left_out.clusters) for each in effective]
        each_has = len(values) // len(populations)
        found = sandwich(
            names,
            values,
            meat,
            cluster=prepared.plan.cluster,
            effective=effective.min(axis=1).repeat(each_has),
        )
        return replace(found, df=np.repeat(df, each_has))


def _home_bread(prepared: Prepared, models: Models) -> Floats | None:
    """The inverse information of the coefficients whose Jacobian stays at their site."""
    at_site, local = site_only_columns(models.weight_model(prepared)), models.local
    if not at_site.any() or not isinstance(local, Fitted) or local.bread is None:
        return None
    return local.bread(np.eye(len(at_site))[:, at_site])[at_site]


def _hazard_ratios(
    grid: TimeGrid, events: Floats, person_time: Floats, ties: Floats
) -> tuple[Floats, Floats]:
    """The weighted Cox model of the arm alone, fitted from the totals by arm and interval with no round.

    It gives the log hazard ratios, and for a `Readout` the influence of an event and of person-time on them.
    """
    steps, columns = Steps(grid, ties, True), np.eye(len(events))[1:]

    def evaluate(theta: Floats, _: bool) -> Analysis[Point]:
        risks = np.vstack([np.ones(len(events)), columns]) * np.exp(theta @ columns)
        at_risk, tied = risks @ person_time, risks @ events[:, steps.tied]
        jumps = steps.jumps(events.sum(axis=0), at_risk[0], tied[0])
        hazard = steps.hazard(jumps)
        expected = np.diag(at_risk[1:] @ hazard.rates - tied[1:] @ hazard.spared)
        totals = RiskSums(events.sum(axis=0), at_risk, tied, events[1:].sum(axis=1)[None], expected[None])
        point = point_of(steps.likelihood(totals, theta, jumps, hazard), round(ties.sum()))
        return done(replace(point, details=(totals, hazard)))

    with np.errstate(all="ignore"):
        fit = drive(newton(evaluate, np.zeros(len(columns)), EXACT), list)
    cure = "The arms' events don't overlap in time, so there is no hazard ratio."
    check_converged(fit, ["the treatment"] * len(columns), "The weighted Cox model", cure)
    if not fit.active.all():
        raise DataError(cure)
    totals, hazard = fit.point.details
    mean, drift, spared = steps.centres(totals)
    tables = []
    for x, risk in zip(columns.T[..., None], np.exp(fit.coefficients @ columns), strict=True):
        at_ties = np.array([*map(hazard.in_intervals, x * hazard.spared - spared)])
        tables.append([x - mean + risk * at_ties, risk * (x * hazard.rates - drift)])
    return fit.coefficients, inverse(fit.point.information) @ np.array(tables)


def _widths(grid: TimeGrid, horizon: int) -> Floats:
    """The weights of survival at 0, and at each interval's end, in the restricted mean survival time."""
    spans = np.diff(grid.ends, prepend=0) * (np.arange(len(grid)) <= horizon)
    # Inside an interval survival falls steadily, or by a step at each whole unit.
    starts, ends = grid.spans
    falls = grid.ends if grid.exact else (starts + ends + bool(grid.unit)) / 2 * (grid.unit or 1)
    late = np.clip(grid.ends - falls, 0, spans)
    return np.asarray(np.r_[spans - late, 0] + np.r_[0, late])
