"""Cox models that only predict: one of censoring for its weights, and one of events for the test of sites."""

from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from unpooled.effects.prepared import Prepared
from unpooled.engine.rounds import Analysis, RowFilter
from unpooled.errors import ConvergenceError
from unpooled.estimation.follow_up import FollowUpSummary, Timing, risk_grid
from unpooled.formula.expressions import SITE, Expression, call, count_arms
from unpooled.formula.factors import Categorical
from unpooled.formula.matrices import Design
from unpooled.formula.values import Floats
from unpooled.numerics.linalg import solve
from unpooled.numerics.newton import NUISANCE, Solution
from unpooled.queries.survival.follow_up import FollowUp, TimeGrid
from unpooled.queries.survival.life_tables import CENSORED, EVENTS, LifeTable
from unpooled.queries.survival.partial_likelihood import RiskSums, Steps
from unpooled.queries.survival.weighted_times import Censoring, HazardModel, Readout, stacked_changes
from unpooled.regression.cox import AcrossSites, maximise

_TEST_INTERVALS = 20


def by_arm(arm: Expression) -> Design:
    return Design(((Categorical("arm", arm, tuple(map(str, range(count_arms(arm))))),),))


def _fit(
    row_filter: RowFilter, follow_up: FollowUp, design: Design, grid: TimeGrid, counts: Floats
) -> Analysis[tuple[HazardModel, Solution, RiskSums]]:
    likelihood = AcrossSites(row_filter, follow_up, design, grid, Steps(grid, counts, False))
    fit = yield from maximise(likelihood, round(counts.sum()), NUISANCE)
    if fit.status == "stalled" or likelihood.best is None:
        raise ConvergenceError(
            f"The Cox model of {str(follow_up.event)!r} did not converge. Use fewer terms."
        )
    _, theta, sums = likelihood.best
    return HazardModel(follow_up, grid, design, theta, likelihood.steps.forecast(sums, 0 * theta)), fit, sums


def fit_events(prepared: Prepared, summary: FollowUpSummary, timing: Timing) -> Analysis[HazardModel]:
    covariates = prepared.propensity_design.without(frozenset([SITE]))
    design = replace(covariates, kept=(covariates.kept or ())[1:])
    follow_up = replace(timing.follow_up, strata=by_arm(prepared.plan.arm))
    coarse = Timing(timing.time, timing.event, None, _TEST_INTERVALS)
    grid, counts, _ = yield from risk_grid(summary, coarse, follow_up, len(prepared.arms))
    return (yield from _fit(prepared.row_filter, follow_up, design, grid, counts))[0]


@dataclass(frozen=True)
class CensoringFit:
    weights: Censoring
    fit: Solution
    sums: RiskSums

    def bread_gradient(self, readout: Readout, slopes: Floats) -> tuple[Floats, Floats]:
        """Bread times gradient for the censoring model: for its coefficients, and each interval's rate."""
        model, baseline = self.weights.model, self.weights.baseline
        in_columns, in_rates = [], []
        for arm, only in enumerate(np.eye(len(baseline))[:, :, None]):
            later = np.tri(baseline.shape[1], len(model.grid) // len(baseline), -1)
            parts = np.concatenate(
                [slopes[arm, :, :, 1:] * baseline[arm][:, None], slopes[arm, :, :, :1] * later], axis=2
            )
            changes = stacked_changes(readout.of_intervals(arm, parts)[None], only)
            in_columns.append(changes[:, : model.design.width])
            in_rates.append(changes[:, model.design.width :])
        risk = np.where(self.sums.at_risk[0] > 1e-9, self.sums.at_risk[0], np.inf)
        rates, means = np.hstack(in_rates), self.sums.at_risk[1:] / risk
        # A change in the coefficients moves each baseline rate the other way.
        profiled = sum(in_columns) - (rates * model.rates) @ means.T
        by_column = solve(self.fit.point.information, profiled.T, self.fit.active).T
        return by_column, rates / risk - by_column @ means


def fit_censoring(
    prepared: Prepared, follow_up: FollowUp, design: Design, grid: TimeGrid, table: LifeTable
) -> Analysis[CensoringFit | None]:
    """A Cox model of censoring, stratified by arm, for inverse probability of censoring weights.

    It uses the intervals before the last with events, which leaves out a study's close. It is None if no row
    is censored in those.
    """
    size = int(np.flatnonzero(table.counts[EVENTS].sum(axis=0))[-1])
    counts = table.counts[CENSORED, :, :size]
    if not counts.any():
        return None
    censored = FollowUp(follow_up.time, call("not", follow_up.event), strata=by_arm(prepared.plan.arm))
    # Censorings keep to no unit, so the clock's ticks become times.
    clock = None if grid.clock is None else grid.clock * np.array([[grid.unit or 1], [1]])
    arms = len(prepared.arms)
    by_stratum = TimeGrid(
        np.tile(grid.ends[:size], arms), np.repeat(np.arange(arms), size), False, clock=clock
    )
    model, fit, sums = yield from _fit(prepared.row_filter, censored, design, by_stratum, counts.ravel())
    earlier = np.tri(len(grid), size, -1).T
    average = counts / np.maximum(table.person_time[:, :size], 1e-9)
    return CensoringFit(
        Censoring(model, model.rates.reshape(arms, -1) @ earlier, average @ earlier), fit, sums
    )
