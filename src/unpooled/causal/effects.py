"""An effect and its sandwich variance, which allows for every fitted model."""

from dataclasses import dataclass, replace

import numpy as np
from msgspec.structs import astuple

from unpooled.causal.cohort import ARMS, Cohort
from unpooled.causal.nuisance import Bread, Fitted
from unpooled.design.factors import Numeric
from unpooled.design.matrices import Design
from unpooled.design.values import Floats
from unpooled.errors import DataError, OverlapError
from unpooled.queries.effects import (
    PREDICTED,
    RESIDUAL,
    TARGET,
    WEIGHT,
    EffectScores,
    EffectSums,
    Estimator,
)
from unpooled.queries.influence import Covariances, Equations, Influence, Spread
from unpooled.queries.membership import FederationWeights
from unpooled.queries.predictions import KnownPropensity, Outcomes, Propensity
from unpooled.queries.rounds import Analysis, ask, done, together
from unpooled.queries.schema import CrossProducts
from unpooled.queries.site_effects import Shifts

# With this many rows in each arm, leaving one out moves no model enough to be worth the work.
_JACKKNIFE_ROWS = 20_000


@dataclass(frozen=True)
class Models:
    """The fitted models behind one estimate. A known propensity has no bread."""

    local: Fitted[Propensity] | KnownPropensity
    weights: Fitted[FederationWeights] | None = None
    outcomes: Fitted[Outcomes] | None = None
    shifts: Fitted[Shifts] | None = None

    @property
    def propensity(self) -> Propensity | KnownPropensity:
        if isinstance(self.local, KnownPropensity):
            return self.local
        local = self.local.model
        weights = self.weights.model if self.weights else None
        return Propensity(local.groups, local.design, local.link, local.coefficients, local.one_arm, weights)

    def estimator(self, cohort: Cohort) -> Estimator:
        plan = cohort.plan
        outcomes = self.outcomes.model if self.outcomes and plan.estimator != "ipw" else None
        shifts = self.shifts.model if self.shifts else None
        return Estimator(
            plan.arm, cohort.outcome, plan.estimand, plan.trim, self.propensity, outcomes, shifts
        )


@dataclass(frozen=True)
class Effect:
    """`value` and `variance` are on the scale of inference: a difference, or the log of a ratio."""

    value: float
    variance: float
    means: Floats
    covariance: Floats
    last_step: float | None = None
    notes: tuple[str, ...] = ()

    def widened(self, rival: "Effect") -> "Effect":
        """The same estimate, no surer than a rival, and with its distance from that counted as error."""
        gap = rival.means - self.means
        variance = max(self.variance, rival.variance) + (rival.value - self.value) ** 2
        return replace(self, variance=variance, covariance=self.covariance + np.outer(gap, gap))


def estimate(cohort: Cohort, models: Models) -> Analysis[Effect]:
    """Two rounds: the sums with their derivatives, then each row's influence along the solved directions.

    A quick analysis has one. Its models have not converged, so the influences add up to one Newton step.
    """
    estimator = models.estimator(cohort)
    sums, equations, raw = yield from together(
        ask(EffectScores(cohort.sample, estimator)),
        ask(Equations(cohort.sample, estimator)) if cohort.plan.quick else done(None),
        _raw_means(cohort) if cohort.binary or cohort.plan.measure != "difference" else done(None),
    )
    means, gradient = _means(cohort, sums.totals)

    def direction(fitted: object, derivatives: Floats | None) -> Floats | None:
        if derivatives is None or not isinstance(fitted, Fitted):
            return None
        bread: Bread = fitted.bread
        return bread((gradient @ derivatives).T).T

    directions = EffectSums(
        gradient,
        direction(models.local, sums.local),
        direction(models.weights, sums.weights),
        direction(models.outcomes, sums.outcomes),
        direction(models.shifts, sums.shifts),
    )
    if equations is None:
        covariances = _covariances(cohort, models, sums) if _jackknifes(cohort) else None
        spread = yield from ask(Influence(cohort.sample, estimator, directions, covariances))
    else:
        along = np.hstack([each for each in astuple(directions) if each is not None])
        spread = Spread(along @ equations.total, along @ equations.products @ along.T)
    covariance = spread.products - np.outer(spread.total, spread.total) / cohort.n
    effect = _contrast(cohort, means, raw, covariance)
    if equations is None:
        return effect
    stepped = _contrast(cohort, means + spread.total, raw, covariance)
    return replace(stepped, last_step=abs(stepped.value - effect.value) / (stepped.variance**0.5 or 1))


def _raw_means(cohort: Cohort) -> Analysis[Floats]:
    design = Design(((), (Numeric("treatment", cohort.plan.arm),), (Numeric("outcome", cohort.outcome),)))
    (_, _, total), (_, _, treated), _ = yield from ask(CrossProducts(cohort.sample, design))
    return np.asarray(np.array([total - treated, treated]) / cohort.arms)


def _jackknifes(cohort: Cohort) -> bool:
    """Asking for a plain propensity model, or a known one, asks for the textbook sandwich too."""
    plan = cohort.plan
    fitted = plan.propensity_model == "auto" and plan.propensity is None and plan.estimator != "gformula"
    return fitted and cohort.arms.min() < _JACKKNIFE_ROWS


def _covariances(cohort: Cohort, models: Models, sums: EffectSums) -> Covariances:
    def inverse(fitted: object, derivatives: Floats | None) -> Floats | None:
        if derivatives is None or not isinstance(fitted, Fitted):
            return None
        return fitted.bread(np.eye(derivatives.shape[1]))

    local = models.local
    assert isinstance(local, Fitted)
    count, width = local.model.coefficients.shape
    blocks = local.bread(np.tile(np.eye(width), (count, 1))).reshape(count, width, width)
    weights, outcomes = inverse(models.weights, sums.weights), inverse(models.outcomes, sums.outcomes)
    return Covariances(blocks, weights, outcomes, cohort.plan.normalize / sums.totals[WEIGHT])


def _means(cohort: Cohort, totals: Floats) -> tuple[Floats, Floats]:
    """Each arm's mean, and its gradient in the seven sums."""
    if totals[TARGET] <= 0 or not totals[WEIGHT].all():
        raise OverlapError("No rows of one arm carry any weight. Lower trim, or check the propensity.")
    unit, gradient, means = np.eye(7), np.zeros((2, 7)), np.zeros(2)
    ratios = [(PREDICTED, unit[[TARGET, TARGET]])]
    if cohort.plan.estimator != "gformula":
        ratios.append((RESIDUAL, unit[WEIGHT] if cohort.plan.normalize else unit[[TARGET, TARGET]]))
    for numerator, denominator in ratios:
        ratio = totals[numerator] / (denominator @ totals)
        means += ratio
        gradient += (unit[numerator] - ratio[:, None] * denominator) / (denominator @ totals)[:, None]
    return means, gradient


def _contrast(cohort: Cohort, means: Floats, raw: Floats, covariance: Floats) -> Effect:
    measure = cohort.plan.measure
    uniform = np.isin(raw, (0, 1)) if cohort.binary else np.zeros(2, bool)
    if uniform.any():
        # The sandwich would be zero. This error puts the interval's far end at the exact binomial limit.
        covariance = covariance + np.diag(uniform * ((1 - 0.025 ** (1 / cohort.arms)) / 1.96) ** 2)
        means = np.where(uniform, raw, means)
    notes = (
        f"The {ARMS[place]} arm has the same outcome in every row, so the interval is only rough."
        for place in np.flatnonzero(uniform).tolist()
    )
    if measure != "difference":
        top = 1 if measure == "odds-ratio" else np.inf
        for arm, mean, crude in zip(ARMS, means, raw, strict=True):
            if not (0 < mean < top and 0 < crude < top):
                raise DataError(
                    f"The {arm} arm's mean outcome is at or past the edge of what measure={measure!r} "
                    "allows, as when it has no events. Use measure='difference'."
                )
    return replace(on_scale(measure, means, covariance), notes=tuple(notes))


def on_scale(measure: str, means: Floats, covariance: Floats) -> Effect:
    scaled, slopes = means, np.array([-1.0, 1.0])
    if measure != "difference":
        rest = 1 - means * (measure == "odds-ratio")
        scaled, slopes = np.log(means / rest), slopes / (means * rest)
    return Effect(
        float(scaled[1] - scaled[0]), max(float(slopes @ covariance @ slopes), 0.0), means, covariance
    )
