"""Queries for a treatment effect: its estimating equations and their derivatives."""

from typing import ClassVar, NamedTuple

import numpy as np

from unpooled.design.expressions import Expression, Record
from unpooled.design.values import Floats
from unpooled.queries.membership import by_class
from unpooled.queries.predictions import Aggregate, KnownPropensity, Outcomes, Propensity
from unpooled.queries.rounds import Query
from unpooled.queries.rows import Rows
from unpooled.queries.site_effects import Shifts
from unpooled.queries.sums import Sums

# An estimand weights the population by h(e) = a + b e + c e^2.
TILTS = {"ate": (1, 0, 0), "att": (0, 1, 0), "atc": (1, -1, 0), "overlap": (0, 1, -1)}

# Every estimator is a function of seven sums. All but the first come in a pair: control, then treated.
TARGET, PREDICTED, WEIGHT, RESIDUAL = 0, slice(1, 3), slice(3, 5), slice(5, 7)


class Weighting(NamedTuple):
    """A row's weight in the target population and in each arm, with their slopes in the propensity."""

    aggregate: Aggregate | None
    chances: Floats
    arms: Floats
    target: Floats
    target_slope: Floats
    weights: Floats
    weights_slope: Floats


class Estimator(Record, frozen=True):
    """Without `outcomes` this is IPW. `shifts` adds a constant for each site to the predictions."""

    treatment: Expression
    outcome: Expression
    estimand: str
    trim: float
    propensity: Propensity | KnownPropensity
    outcomes: Outcomes | None
    shifts: Shifts | None = None

    def weighting(self, rows: Rows) -> Weighting:
        if isinstance(self.propensity, Propensity):
            aggregate = self.propensity.predict(rows)
            e = aggregate.propensity
        else:
            aggregate, e = None, rows.numbers(self.propensity.chance)
        w, (a, b, c) = rows.numbers(self.treatment), TILTS[self.estimand]
        kept = (e >= self.trim) & (e <= 1 - self.trim) if self.trim else 1.0
        tilt, tilt_slope = (a + e * (b + c * e)) * kept, (b + 2 * c * e) * kept
        arms, chances = np.array([1 - w, w]), np.maximum([1 - e, e], 1e-12)
        weights = arms * tilt / chances
        weights_slope = (arms * tilt_slope - weights * [[-1], [1]]) / chances
        # The efficient form of the target's weight: for the ATT it is the treatment itself, not e.
        target = tilt + tilt_slope * (w - e)
        return Weighting(aggregate, chances, arms, target, 2 * c * (w - e) * kept, weights, weights_slope)

    def predictions(self, rows: Rows) -> tuple[Floats, Floats]:
        """Each arm's predicted outcome, and its slope in the linear predictor."""
        value = slope = np.zeros((2, len(rows)))
        if self.outcomes is not None:
            value, _, slope, _ = self.outcomes.predict(rows)
        return (value if self.shifts is None else value + self.shifts.of(rows)), slope


def terms(target: Floats, weights: Floats, predicted: Floats, y: Floats) -> Floats:
    return np.vstack([target, target * predicted, weights, weights * (y - predicted)])


def _chained(changes: Floats, slopes: Floats, x: Floats) -> Floats:
    """The sum over rows of changes[j] * slopes[k] * x, flat in k and the columns."""
    return np.asarray((by_class(changes, slopes.T) @ x).reshape(len(changes), -1))


class EffectSums(Sums, frozen=True):
    """The seven sums, and their derivatives in each model's coefficients and in the sites' shifts."""

    totals: Floats
    local: Floats | None
    weights: Floats | None
    outcomes: Floats | None
    shifts: Floats | None


class EffectScores(Query[EffectSums], frozen=True):
    words: ClassVar[str] = "weighted sums for an effect and its error"
    estimator: Estimator

    def on_block(self, rows: Rows) -> EffectSums:
        model, y = self.estimator, rows.numbers(self.estimator.outcome)
        weighting, (predicted, slope) = model.weighting(rows), model.predictions(rows)
        local = weights = outcomes = shifts = None

        if isinstance(model.propensity, Propensity) and (fit := weighting.aggregate) is not None:
            in_e = terms(weighting.target_slope, weighting.weights_slope, predicted, y)
            x = rows.matrix(model.propensity.design)
            local = _chained(in_e, fit.federation_weights * fit.local_slope, x)
            if (softmax := model.propensity.weights) is not None:
                weights = _chained(in_e, fit.pull(softmax), rows.matrix(softmax.design))

        in_mu = np.zeros((2, 7, len(rows)))
        for arm in (0, 1):
            in_mu[arm, PREDICTED][arm], in_mu[arm, RESIDUAL][arm] = weighting.target, -weighting.weights[arm]
        if model.outcomes is not None:
            in_eta = in_mu * slope[:, None]
            parts = list(in_eta @ rows.matrix(model.outcomes.design))
            if (sites := model.outcomes.sites) is not None:
                parts.append(
                    in_eta[0] @ rows.matrix(sites.under(0)) + in_eta[1] @ rows.matrix(sites.under(1))
                )
            outcomes = np.hstack(parts)
        if model.shifts is not None:
            shifts = in_mu.sum(axis=0) @ model.shifts.test.labels(rows).T

        totals = terms(weighting.target, weighting.weights, predicted, y).sum(axis=1)
        return EffectSums(totals, local, weights, outcomes, shifts)
