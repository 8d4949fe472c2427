"""The weighted hazard ratio, curves and restricted means, with errors that allow for every fitted model."""

import math
from dataclasses import dataclass, replace

import numpy as np

from unpooled.causal.cohort import ARMS, Cohort
from unpooled.causal.fits import Models
from unpooled.causal.nuisance import Fitted
from unpooled.causal.sandwich import clusters_of
from unpooled.causal.survival.hazards import CensoringFit
from unpooled.design.values import Codes, Floats
from unpooled.errors import DataError
from unpooled.models.fitting import check_converged, recurring_note
from unpooled.models.survival.cox import point_of
from unpooled.numerics.clusters import FEWEST_CLUSTERS, jackknife, satterthwaite
from unpooled.numerics.newton import EXACT, Point, newton
from unpooled.queries.follow_up import Axis, FollowUp
from unpooled.queries.life_tables import LifeTable
from unpooled.queries.partial_likelihood import RiskSums, Steps
from unpooled.queries.rounds import Analysis, ask, done
from unpooled.queries.weighted_times import (
    HEADLINES,
    Readout,
    TimeSpread,
    WeightedSlopes,
    WeightedSpread,
    WeightedTable,
    WeightedTimes,
    kept_home,
)

# The places of the estimates. Pairs are control, then treated, and so are the curves' points.
LOG_RATIO, MEAN_GAP, RISK_GAP, MEANS, CURVES = 0, 1, 2, slice(3, 5), slice(5, None)


@dataclass(frozen=True)
class Timeline:
    """Curves are read at the ends of the `stops`, of which the first is the horizon."""

    follow_up: FollowUp
    axis: Axis
    stops: Codes
    censoring: CensoringFit | None


@dataclass(frozen=True)
class Estimates:
    """Intervals have `df` degrees of freedom, which `clusters` limit.

    `kept` counts the rows that trimming leaves, here and then in any rival.
    """

    values: Floats
    variances: Floats
    kept: tuple[LifeTable, ...]
    df: Floats
    clusters: int | None = None
    notes: tuple[str, ...] = ()

    def widened(self, rival: "Estimates") -> "Estimates":
        """The same estimates, no surer than a rival's, with their distance from those counted as error."""
        variances = np.maximum(self.variances, rival.variances) + (rival.values - self.values) ** 2
        return replace(self, variances=variances, kept=self.kept + rival.kept)


def estimate(cohort: Cohort, line: Timeline, models: Models) -> Analysis[Estimates]:
    """Three rounds: the weighted totals, the estimates' slopes in the models, and each row's influence."""
    censoring = line.censoring
    asked = (
        cohort.sample,
        line.follow_up,
        line.axis,
        models.weigher(cohort),
        censoring.weights if censoring else None,
    )
    sums = yield from ask(WeightedTimes(*asked))
    events, _, at_risk = sums.totals.swapaxes(0, 1)
    for arm, total in zip(ARMS, events.sum(axis=1), strict=True):
        if total <= 0:
            raise DataError(f"No event in the {arm} arm carries any weight, so there is no hazard ratio.")
    log_ratio, ratio = yield from _hazard_ratio(line.axis, sums)
    chances = np.minimum(events / np.where(events > 0, at_risk, 1), 1)
    survival, spared = np.cumprod(1 - chances, axis=1), at_risk - events
    jump = 1 / np.where(spared > 1e-9 * at_risk.max(), spared, np.inf)
    widths = _widths(line.axis, line.stops[0])
    area = np.cumsum((survival * widths[1:])[:, ::-1], axis=1)[:, ::-1]
    readout = Readout(ratio, np.stack([jump, jump * chances], axis=1), -area, line.stops)

    slopes = yield from ask(WeightedSlopes(*asked, readout))
    toward, cluster = models.toward(np.eye(3 + 2 * len(line.stops)), slopes), clusters_of(cohort)
    censored = None if censoring is None or sums.slopes is None else censoring.toward(readout, sums.slopes)
    leave_out = cluster is not None or not (cohort.plan.is_plain or cohort.plan.propensity)
    spread = yield from ask(
        WeightedSpread(
            *asked, readout, toward, _own_inverses(cohort, models), censored, sums.weights, leave_out, cluster
        )
    )

    means, points = widths[0] + area[:, 0], survival[:, line.stops].T.ravel()
    contrasts = np.array([[0, -1, 1, 0, 0], [0, 0, 0, -points[0], points[1]]])
    gaps = np.diag(contrasts @ spread.products @ contrasts.T)
    found = Estimates(
        np.r_[log_ratio, means[1] - means[0], points[0] - points[1], means, points],
        np.r_[spread.squares[0], gaps, spread.squares[1:3], spread.squares[HEADLINES - 2 :] * points**2],
        (sums.kept,) if sums.kept else (),
        np.full(5 + len(points), math.inf),
    )
    return found if cluster is None else _by_cluster(cohort, found, spread)


def _own_inverses(cohort: Cohort, models: Models) -> Floats | None:
    local = models.local
    if not kept_home(models.weigher(cohort)) or not isinstance(local, Fitted) or local.bread is None:
        return None
    count, width = local.model.coefficients.shape
    blocks = local.bread(np.tile(np.eye(width), (count, 1))).reshape(count, width, width)
    return blocks[: len(local.model.groups.own)]


def _hazard_ratio(axis: Axis, sums: WeightedTable) -> Analysis[tuple[float, Floats]]:
    """The weighted Cox model of the arm alone, which the totals settle without another round."""
    (events, exposure, _), steps = sums.totals.swapaxes(0, 1), Steps(axis, sums.ties, True)

    def evaluate(theta: Floats, _: bool) -> Analysis[Point]:
        risks = np.array([[1, np.exp(theta[0])], [0, np.exp(theta[0])]])
        at_risk, tied = risks @ exposure, risks @ events[:, steps.tied]
        jumps = steps.jumps(events.sum(axis=0), at_risk[0], tied[0])
        hazard = steps.hazard(jumps)
        expected = np.full((1, 1, 1), hazard.rates @ at_risk[1] - hazard.spared @ tied[1])
        totals = RiskSums(events.sum(axis=0), at_risk, tied, np.full((1, 1), events[1].sum()), expected)
        point = point_of(steps.likelihood(totals, theta, jumps, hazard), round(sums.ties.sum()))
        return done(replace(point, details=(totals, hazard)))

    with np.errstate(all="ignore"):
        fit = yield from newton(evaluate, np.zeros(1), EXACT)
    cure = "The arms' events don't overlap in time, so there is no hazard ratio."
    check_converged(fit, ["the treatment"], "The weighted Cox model", cure)
    if not fit.active.all():
        raise DataError(cure)
    totals, hazard = fit.point.details
    (mean,), (drift,), (spared,) = steps.centres(totals)
    tables = [
        [
            arm - mean + risk * hazard.in_slots(arm * hazard.spared - spared),
            risk * (arm * hazard.rates - drift),
        ]
        for arm, risk in enumerate((1.0, np.exp(fit.coefficients[0])))
    ]
    return float(fit.coefficients[0]), np.array(tables) / fit.point.information[0, 0]


def _widths(axis: Axis, horizon: int) -> Floats:
    """The time for which survival at 0, and at each slot's end, counts toward the restricted mean."""
    spans = np.diff(axis.ends, prepend=0) * (np.arange(len(axis)) <= horizon)
    # Inside an interval survival falls steadily, or by a step at each whole unit.
    starts, ends = axis.spans
    falls = axis.ends if axis.exact else (starts + ends + bool(axis.unit)) / 2 * (axis.unit or 1)
    late = np.clip(axis.ends - falls, 0, spans)
    return np.asarray(np.r_[spans - late, 0] + np.r_[0, late])


def _by_cluster(cohort: Cohort, found: Estimates, spread: TimeSpread) -> Estimates:
    """An arm has as many degrees of freedom as its clusters' weights leave it."""
    effective, asked = 1 / spread.shares, cohort.plan.cluster
    if effective.min() < FEWEST_CLUSTERS:
        cure = "" if asked else " With site_effects='none', rows are the units."
        raise DataError(f"An arm has only one cluster, so its error can't be estimated.{cure}")
    factors, df = jackknife(np.eye(2), effective)
    return Estimates(
        found.values,
        found.variances * factors.diagonal().min(),
        found.kept,
        np.full(len(found.values), satterthwaite(spread.shares, df, spread.units)),
        spread.units,
        (recurring_note(asked),) if asked and spread.shared else (),
    )
