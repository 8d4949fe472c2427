"""Each row's influence on the two arms' means, through its own terms and through every fitted model."""

from typing import ClassVar, NamedTuple

import numpy as np

from unpooled.design.expressions import Record
from unpooled.design.values import Floats
from unpooled.queries.effects import EffectSums, Estimator, Weighting, terms
from unpooled.queries.membership import by_class
from unpooled.queries.predictions import Aggregate, Outcomes, Propensity
from unpooled.queries.rounds import Query
from unpooled.queries.rows import Rows
from unpooled.queries.sums import Sums

# One Newton step says little about a row that all but determines a coefficient.
_MOST_LEVERAGE = 0.75


class Covariances(Record, frozen=True):
    """The inverse information of each group's local model, of the weights and of the outcome model.

    `shares` does the same job for normalising: it is one over each arm's total weight.
    """

    local: Floats
    weights: Floats | None
    outcomes: Floats | None
    shares: Floats


class Spread(Sums, frozen=True):
    total: Floats
    products: Floats


class _Part(NamedTuple):
    """A row's influence through one model, and how the model's prediction for it would move without it."""

    influence: Floats
    change: Floats


class Influence(Query[Spread], frozen=True):
    """The sums and products of the influences: the meat of the stacked sandwich.

    `directions` holds, for each mean, what multiplies a row's seven terms and each model's scores.
    With `covariances` it is a one-step jackknife: each row is scored under models that have left it out.
    That matters for rows of large weight, which pull the models toward themselves and hide their influence.
    """

    words: ClassVar[str] = "weighted sums for an effect and its error"
    estimator: Estimator
    directions: EffectSums
    covariances: Covariances | None

    def on_block(self, rows: Rows) -> Spread:
        model, toward = self.estimator, self.directions
        weighting, (predicted, _) = model.weighting(rows), model.predictions(rows)
        influence, e_change = np.zeros((2, len(rows))), np.zeros(len(rows))
        if isinstance(model.propensity, Propensity) and weighting.aggregate is not None:
            for part in (self._local, self._weights):
                through, change = part(rows, model.propensity, weighting.aggregate)
                influence, e_change = influence + through, e_change + change
        if model.outcomes is not None:
            through, change = self._outcomes(rows, model.outcomes)
            influence, predicted = influence + through, predicted + weighting.arms * change
        if model.shifts is not None and toward.shifts is not None:
            influence += toward.shifts @ model.shifts.scores(rows)
        influence += toward.totals @ self._terms(rows, weighting, predicted, e_change)
        return Spread(influence.sum(axis=1), influence @ influence.T)

    def _terms(self, rows: Rows, weighting: Weighting, predicted: Floats, e_change: Floats) -> Floats:
        weights = weighting.weights
        if self.covariances is not None:
            # A weight is near exponential in the models' coefficients, so it moves on the log scale.
            growth = weighting.weights_slope * e_change / np.where(weights > 0, weights, 1)
            leverage = np.minimum(weights * self.covariances.shares[:, None], _MOST_LEVERAGE)
            weights = weights * np.exp(np.clip(growth, -1, 1)) / (1 - leverage)
        target = weighting.target + weighting.target_slope * e_change
        return terms(target, weights, predicted, rows.numbers(self.estimator.outcome))

    def _local(self, rows: Rows, model: Propensity, fit: Aggregate) -> _Part:
        x, group = rows.matrix(model.design), rows.group(model.groups)
        own = group, np.arange(len(rows))
        score = fit.local_scores(rows.numbers(self.estimator.treatment))[own]
        reach = np.zeros(len(rows))
        if self.covariances is not None:
            for each in np.unique(group):
                reach[group == each] = _quadratic(x[group == each], self.covariances.local[each])
            score /= 1 - np.minimum(reach * fit.local_gain[own] * fit.local_slope[own], _MOST_LEVERAGE)
        influence = _along(self.directions.local, len(model.groups), x)[:, group, own[1]] * score
        return _Part(influence, -fit.federation_weights[own] * fit.local_slope[own] * reach * score)

    def _weights(self, rows: Rows, model: Propensity, fit: Aggregate) -> _Part:
        change = np.zeros(len(rows))
        if model.weights is None:
            return _Part(change, change)
        x, scores = rows.matrix(model.weights.design), model.weights.scores(rows, rows.group(model.groups))
        if self.covariances is not None and self.covariances.weights is not None:
            moved = self.covariances.weights @ by_class(scores, x)
            logits = (moved.reshape(len(scores), *x.T.shape) * x.T).sum(axis=1)
            change = -(fit.pull(model.weights) * logits).sum(axis=0)
        return _Part((_along(self.directions.weights, len(scores), x) * scores).sum(axis=1), change)

    def _outcomes(self, rows: Rows, model: Outcomes) -> _Part:
        assert self.directions.outcomes is not None
        fit, reach, along = (
            model.glm.residuals(rows, model.coefficients),
            np.zeros(len(rows)),
            np.zeros((2, len(rows))),
        )
        for places, columns, x in rows.pieces(model.glm.design):
            along[:, places] = self.directions.outcomes[:, columns] @ x.T
            if self.covariances is not None and self.covariances.outcomes is not None:
                reach[places] = _quadratic(x, self.covariances.outcomes[np.ix_(columns, columns)])
        score = fit.score / (1 - np.minimum(reach * fit.expected, _MOST_LEVERAGE))
        return _Part(along * score, -fit.mean.slope * reach * score)


class Equations(Query[Spread], frozen=True):
    """The sums and products of all the estimating equations, in the order of `EffectSums`.

    This is far larger than `Influence`, but needs no directions, and so no round before it.
    """

    words: ClassVar[str] = "weighted sums for an effect and its error"
    estimator: Estimator

    def on_block(self, rows: Rows) -> Spread:
        model, weighting = self.estimator, self.estimator.weighting(rows)
        y, w = rows.numbers(model.outcome), rows.numbers(model.treatment)
        parts = [terms(weighting.target, weighting.weights, model.predictions(rows)[0], y)]
        if isinstance(propensity := model.propensity, Propensity) and weighting.aggregate is not None:
            group = rows.group(propensity.groups)
            own = np.arange(len(propensity.groups))[:, None] == group
            parts.append(by_class(own * weighting.aggregate.local_scores(w), rows.matrix(propensity.design)))
            if (weights := propensity.weights) is not None:
                parts.append(by_class(weights.scores(rows, group), rows.matrix(weights.design)))
        if (outcomes := model.outcomes) is not None:
            score = outcomes.glm.residuals(rows, outcomes.coefficients).score
            parts.append(rows.matrix(outcomes.glm.design).T * score)
        stack = np.vstack(parts)
        return Spread(stack.sum(axis=1), stack @ stack.T)


def _along(direction: Floats | None, classes: int, x: Floats) -> Floats:
    assert direction is not None
    return direction.reshape(2, classes, -1) @ x.T


def _quadratic(x: Floats, matrix: Floats) -> Floats:
    return np.asarray(np.einsum("ij,ij->j", matrix @ x.T, x.T))
