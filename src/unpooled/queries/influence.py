"""Each row's influence on an estimate, through its own terms and through every fitted model."""

from typing import ClassVar, NamedTuple

import numpy as np

from unpooled.design.expressions import Expression, Record
from unpooled.design.matrices import Groups
from unpooled.design.values import Floats
from unpooled.numerics.clusters import left_out
from unpooled.queries.effects import EffectSums, Estimator, OwnDerivatives
from unpooled.queries.membership import FederationWeights, by_class
from unpooled.queries.outcomes import Outcomes
from unpooled.queries.propensities import Aggregate, Propensity
from unpooled.queries.rounds import Query
from unpooled.queries.rows import Rows
from unpooled.queries.sums import Sums
from unpooled.queries.weighting import Slopes, Weigher, Weighting


class Covariances(Record, frozen=True):
    """The inverse information of each group's local model, of the weights and of the outcome model.

    If the weights are `normalized`, each row also has leverage on their total.
    """

    local: Floats | None = None
    weights: Floats | None = None
    outcomes: Floats | None = None
    normalized: bool = True


class Part(NamedTuple):
    """A row's influence through a model, and how the model's prediction for it would move without it."""

    influence: Floats
    change: Floats


def through_weights(
    rows: Rows, weigher: Weigher, found: Weighting, toward: Slopes, own: Slopes, inverses: Covariances
) -> Part:
    """The influence through every model behind the weights.

    `toward` is derivatives times breads, and `own` the derivatives in coefficients that stay at their site.
    """
    parts = [Part(np.zeros((1, len(rows))), np.zeros(len(rows)))]
    if isinstance(model := weigher.propensity, Propensity) and found.aggregate and toward.local is not None:
        w = rows.numbers(weigher.treatment)
        parts.append(_local(rows, model, found.aggregate, w, toward.local, own.local, inverses.local))
    if weigher.membership is not None and toward.weights is not None:
        pulls = isinstance(model, Propensity) and model.weights is not None and found.aggregate
        pull = found.aggregate.pull(weigher.membership[1]) if pulls and found.aggregate else None
        parts.append(_membership(rows, *weigher.membership, pull, toward.weights, inverses.weights))
    if weigher.recorded is not None and toward.recorded is not None:
        parts.append(_outcomes(rows, weigher.recorded, toward.recorded, own.recorded, None))
    return Part(*(np.asarray(sum(each)) for each in zip(*parts, strict=True)))


def _local(
    rows: Rows,
    model: Propensity,
    fit: Aggregate,
    w: Floats,
    toward: Floats,
    own_derivatives: Floats | None,
    inverses: Floats | None,
) -> Part:
    x, group, profile = model.columns(rows), rows.group(model.groups), model.profile(rows)
    own = group, np.arange(len(rows))
    score, reach = fit.local_scores(w)[own], np.zeros(len(rows))
    if inverses is not None:
        for each in np.unique(group):
            reach[group == each] = _quadratic(x[group == each], inverses[each])
        if profile is not None:
            reach += profile.reach(rows)
        score = left_out(score, reach * fit.local_gain[own] * fit.local_slope[own])
    along = _along(toward, x)[:, group, own[1]]
    if profile is not None and own_derivatives is not None:
        along += profile.influence(rows, own_derivatives)
    return Part(along * score, -fit.federation_weights[own] * fit.local_slope[own] * reach * score)


def _membership(
    rows: Rows,
    groups: Groups,
    model: FederationWeights,
    pull: Floats | None,
    toward: Floats,
    inverse: Floats | None,
) -> Part:
    x, scores, change = rows.matrix(model.design), model.scores(rows, rows.group(groups)), np.zeros(len(rows))
    if inverse is not None and pull is not None and model.generative and len(scores) == len(groups):
        width = x.shape[1]  # A row moves its own group's density alone.
        for place, own in enumerate(scores == 1):
            block = slice(place * width, (place + 1) * width)
            change[own] = -pull[place, own] * _quadratic(x.T.compress(own, axis=1).T, inverse[block, block])
    elif inverse is not None and pull is not None:
        moved = inverse @ by_class(scores, x)
        change = -(pull * (moved.reshape(len(scores), *x.T.shape) * x.T).sum(axis=1)).sum(axis=0)
    return Part((_along(toward, x) * scores).sum(axis=1), change)


def _outcomes(
    rows: Rows, model: Outcomes, toward: Floats, own_derivatives: Floats | None, inverse: Floats | None
) -> Part:
    fit = model.glm.residuals(rows, model.coefficients)
    reach, along = np.zeros(len(rows)), np.zeros((len(toward), len(rows)))
    for places, columns, x in model.glm.pieces(rows, model.coefficients):
        along[:, places] = toward[:, columns] @ x.T
        if inverse is not None:
            reach[places] = _quadratic(x, inverse[columns][:, columns])
    if own_derivatives is not None and (profile := model.profile(rows)):
        along += profile.influence(rows, own_derivatives)
        if inverse is not None:
            reach += profile.reach(rows)
    score = left_out(model.glm.prior_weights(rows) * fit.score, reach * fit.expected)
    return Part(along * score, -fit.mean.slope * reach * score)


class Clustered(Sums, frozen=True):
    """The products of clusters' influences, and for each mean the sums of their leverages and its squares."""

    products: Floats
    leverages: Floats
    clusters: int
    shared: int


class Spread(Sums, frozen=True):
    total: Floats
    products: Floats
    clustered: Clustered | None = None


class Influence(Query[Spread], frozen=True):
    """The sums and products of the influences on each arm's means: the meat of the stacked sandwich.

    `directions` holds, for each mean, what multiplies a row's terms and each model's scores. A row's weight
    times `shares`, by arm and column of the lens, is its leverage. `members` says which means a row is in.
    With `inverses` it is a one-step jackknife: each row is scored under models that have left it out. That
    matters for rows of large weight, which pull the models toward themselves and hide their influence.
    """

    words: ClassVar[str] = "weighted sums for an effect and its error"
    estimator: Estimator
    directions: EffectSums
    shares: Floats
    members: Floats
    inverses: Covariances | None
    cluster: Expression | None = None

    @property
    def by_site(self) -> tuple[object, ...]:
        return self.estimator.by_site

    def answer(self, rows: Rows) -> Spread:
        own = self.estimator.own_derivatives(rows).along(self.directions.totals)

        def on_block(block: Rows) -> Spread:
            influence = self._influence(block, own)[0]
            return Spread(influence.sum(axis=1), influence @ influence.T)

        spread: Spread = rows.sum_each([on_block])[0]
        if self.cluster is None:
            return spread

        def with_leverage(block: Rows) -> Floats:
            influence, leverage = self._influence(block, own)
            return np.vstack([influence, by_class(leverage, (self.members @ self._lens(block)).T)]).T

        totals, shared = rows.cluster_sums(with_leverage, self.cluster)
        influence, leverage = np.split(totals, 2, axis=1)
        influence = left_out(influence, leverage)
        sums = np.array([leverage.sum(axis=0), (leverage**2).sum(axis=0)])
        return Spread(
            spread.total, spread.products, Clustered(influence.T @ influence, sums, len(totals), shared)
        )

    def _lens(self, rows: Rows) -> Floats:
        return self.estimator.through_lens(rows, np.ones((1, len(rows))))

    def _influence(self, rows: Rows, own: OwnDerivatives) -> tuple[Floats, Floats]:
        model, toward, inverses = self.estimator, self.directions, self.inverses or Covariances()
        found, (predicted, _) = model.weigher.weighting(rows), model.predictions(rows)
        influence, e_change = through_weights(
            rows, model.weigher, found, toward.weighting, own.weighting, inverses
        )
        if model.outcomes is not None and toward.outcomes is not None:
            through, change = _outcomes(
                rows, model.outcomes, toward.outcomes, own.outcomes, inverses.outcomes
            )
            influence, predicted = influence + through, predicted + found.arms * change
        if model.shifts is not None and toward.shifts is not None:
            influence = influence + toward.shifts @ model.shifts.scores(rows)
        weights, leverage = found.weights, found.weights * (self.shares @ self._lens(rows))
        if self.inverses is not None:
            # A weight is near exponential in the models' coefficients, so it moves on the log scale.
            growth = found.weights_slope * e_change / np.where(weights > 0, weights, 1)
            weights = left_out(weights * np.exp(np.clip(growth, -1, 1)), inverses.normalized * leverage)
        terms = model.terms(rows, predicted, found.target + found.target_slope * e_change, weights)
        return influence + toward.totals @ terms, leverage


class Equations(Query[Spread], frozen=True):
    """The sums and products of the estimating equations: the seven, the local models', the weights' and the
    outcomes'.

    This is far larger than `Influence`, but needs no directions, and so no round before it.
    """

    words: ClassVar[str] = Influence.words
    estimator: Estimator

    def answer(self, rows: Rows) -> Spread:
        own = self.estimator.own_derivatives(rows)
        return rows.sum_each([lambda block: self._spread(block, own)])[0]  # type: ignore[no-any-return]

    def _spread(self, rows: Rows, own: OwnDerivatives) -> Spread:
        """A row's influence through its site's own coefficients joins its terms."""
        model, found = self.estimator, self.estimator.weigher.weighting(rows)
        terms, parts = model.terms(rows, model.predictions(rows)[0], found.target, found.weights), []
        if isinstance(propensity := model.weigher.propensity, Propensity) and found.aggregate is not None:
            group, w = rows.group(propensity.groups), rows.numbers(model.weigher.treatment)
            scores = (np.arange(len(propensity.groups))[:, None] == group) * found.aggregate.local_scores(w)
            parts.append(by_class(scores, propensity.columns(rows)))
            if own.weighting.local is not None and (profile := propensity.profile(rows)):
                terms += profile.influence(rows, own.weighting.local) * scores[-1]
            if (weights := propensity.weights) is not None:
                parts.append(by_class(weights.scores(rows, group), rows.matrix(weights.design)))
        if (outcomes := model.outcomes) is not None:
            score = outcomes.glm.residuals(rows, outcomes.coefficients).score
            x = rows.matrix(outcomes.glm.design)
            if own.outcomes is not None and (profile := outcomes.profile(rows)):
                x = profile.residualised(rows, x)
                terms += profile.influence(rows, own.outcomes) * score
            parts.append(x.T * score)
        stack = np.vstack([terms, *parts])
        return Spread(stack.sum(axis=1), stack @ stack.T)


def _along(direction: Floats, x: Floats) -> Floats:
    return (direction.reshape(-1, x.shape[1]) @ x.T).reshape(
        len(direction), direction.shape[1] // x.shape[1], len(x)
    )


def _quadratic(x: Floats, matrix: Floats) -> Floats:
    return np.asarray(np.einsum("ij,ij->j", matrix @ x.T, x.T))
