"""Each row's influence on an estimate, through its own terms and through every fitted model."""

from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np

from unpooled.engine.releases import Cells, Releases
from unpooled.engine.rounds import Query
from unpooled.engine.rows import Rows
from unpooled.formula.expressions import Expression, Record
from unpooled.formula.matrices import Groups
from unpooled.formula.values import Floats
from unpooled.numerics.clusters import left_out
from unpooled.queries.effects.membership import FederationWeights, by_class
from unpooled.queries.effects.outcomes import Outcomes
from unpooled.queries.effects.propensities import Aggregate, Propensity
from unpooled.queries.effects.scores import EffectSums, Estimator
from unpooled.queries.effects.weighting import Jacobian, SiteDerivatives, Weighting, WeightModel
from unpooled.queries.meat import Influences, Meat, meat


class Covariances(Record, frozen=True):
    """The inverse information of each group's propensity model, the federation weights and the outcome model.

    With `normalized` (Hajek) weights, each row also has leverage on their total. `others` are as `local`, for
    the other binary models of three or more arms.
    """

    local: Floats | None = None
    weights: Floats | None = None
    outcomes: Floats | None = None
    normalized: bool = True
    others: tuple[Floats, ...] = ()


class Part(NamedTuple):
    """Each row's influence through a model, and the leave-one-out change in its fitted value."""

    influence: Floats
    change: Floats


def through_weights(
    rows: Rows,
    weight_model: WeightModel,
    found: Weighting,
    bread_gradient: Jacobian,
    own: SiteDerivatives,
    inverses: Covariances,
) -> Part:
    """Each row's influence through the models behind the weights, with a `change` for each propensity.

    `bread_gradient` is the estimates' Jacobian times each model's bread, and `own` their derivatives in the
    site-specific coefficients.
    """
    influence, changes = np.zeros((1, len(rows))), np.zeros((len(found.slopes), len(rows)))
    if isinstance(propensity := weight_model.propensity, Propensity) and bread_gradient.local is not None:
        arms, blocks = rows.arms(weight_model.treatment), (inverses.local, *inverses.others)
        directions = propensity.split(bread_gradient.local)
        for place, (arm, model) in enumerate(propensity.each.items()):
            at_site = own.local[place] if own.local else None
            inverse = None if inverses.local is None else blocks[place]
            part = _local(rows, model, found.fits[place], arms[arm], directions[place], at_site, inverse)
            influence, changes[place] = influence + part.influence, part.change
    if weight_model.membership is not None and bread_gradient.weights is not None:
        groups, membership = weight_model.membership
        pull = np.array([fit.pull(membership) for fit in found.fits]) if weight_model.is_aggregated else None
        part = _membership(rows, groups, membership, pull, bread_gradient.weights, inverses.weights)
        influence, changes = influence + part.influence, changes + part.change
    if weight_model.recorded is not None and bread_gradient.recorded is not None:
        part = _outcomes(rows, weight_model.recorded, bread_gradient.recorded, own.recorded, None)
        influence = influence + part.influence
    return Part(influence, changes)


def _local(
    rows: Rows,
    model: Propensity,
    fit: Aggregate,
    w: Floats,
    bread_gradient: Floats,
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
    along = _along(bread_gradient, x)[:, group, own[1]]
    if profile is not None and own_derivatives is not None:
        along += profile.influence(rows, own_derivatives)
    return Part(along * score, -fit.federation_weights[own] * fit.local_slope[own] * reach * score)


def _membership(
    rows: Rows,
    groups: Groups,
    model: FederationWeights,
    pull: Floats | None,
    bread_gradient: Floats,
    inverse: Floats | None,
) -> Part:
    """The influence through the model of P(site | x). `pull` is d propensity / d logit, by class."""
    x, scores = rows.matrix(model.design), model.scores(rows, rows.group(groups))
    change = np.zeros((1 if pull is None else len(pull), len(rows)))
    if inverse is not None and pull is not None and model.generative and len(scores) == len(groups):
        width = x.shape[1]  # Leaving a row out changes only its own group's density.
        for place, own in enumerate(scores == 1):
            block = slice(place * width, (place + 1) * width)
            reach = _quadratic(x.T.compress(own, axis=1).T, inverse[block, block])
            change[:, own] = -pull[:, place, own] * reach
    elif inverse is not None and pull is not None:
        moved = inverse @ by_class(scores, x)
        change = -(pull * (moved.reshape(len(scores), *x.T.shape) * x.T).sum(axis=1)).sum(axis=1)
    return Part((_along(bread_gradient, x) * scores).sum(axis=1), change)


def _outcomes(
    rows: Rows,
    model: Outcomes,
    bread_gradient: Floats,
    own_derivatives: Floats | None,
    inverse: Floats | None,
) -> Part:
    fit = model.glm.residuals(rows, model.coefficients)
    reach, along = np.zeros(len(rows)), np.zeros((len(bread_gradient), len(rows)))
    for places, columns, x in model.glm.pieces(rows, model.coefficients):
        along[:, places] = bread_gradient[:, columns] @ x.T
        if inverse is not None:
            reach[places] = _quadratic(x, inverse[columns][:, columns])
    if own_derivatives is not None and (profile := model.profile(rows)):
        along += profile.influence(rows, own_derivatives)
        if inverse is not None:
            reach += profile.reach(rows)
    score = left_out(model.glm.prior_weights(rows) * fit.score, reach * fit.expected)
    return Part(along * score, -fit.mean.slope * reach * score)


class Influence(Query[Meat], frozen=True):
    """The meat of the stacked sandwich for the arms' means: sums and cross-products of rows' influences.

    `directions` multiplies a row's terms (the gradient) and its scores (bread times gradient). Its leverage
    is its weight times `shares`, by arm and column of the subgroup basis. `members` picks each mean's rows.
    With `inverses`, influences are one-step jackknife (leave-one-out) ones, since the plain sandwich
    understates those of rows with large weights.
    """

    releases: ClassVar[Releases] = Releases("weighted sums for an effect and its error")
    estimator: Estimator
    directions: EffectSums
    shares: Floats
    members: Floats
    inverses: Covariances | None
    cluster: Expression | None = None

    def cells(self) -> list[Cells]:
        return self.estimator.cells()

    def answer(self, rows: Rows) -> Meat:
        own = self.estimator.site_derivatives(rows).along(self.directions.totals)
        return meat(rows, partial(self._influences, own), self.cluster)

    def _basis(self, rows: Rows) -> Floats:
        return self.estimator.by_subgroup(rows, np.ones((1, len(rows))))

    def _influences(self, own: SiteDerivatives, rows: Rows) -> Influences:
        model, bread_gradient, inverses = self.estimator, self.directions, self.inverses or Covariances()
        found = model.weight_model.weighting(rows)
        predicted, _ = model.predictions(rows)
        influence, changes = through_weights(
            rows, model.weight_model, found, bread_gradient.weighting, own, inverses
        )
        moved = [
            (slope.target * each, slope.weights * each)
            for slope, each in zip(found.slopes, changes, strict=True)
        ]
        in_target, in_weights = (sum(each) for each in zip(*moved, strict=True))
        if model.outcomes is not None and bread_gradient.outcomes is not None:
            through, change = _outcomes(
                rows, model.outcomes, bread_gradient.outcomes, own.outcomes, inverses.outcomes
            )
            influence, predicted = influence + through, predicted + found.arms * change
        if model.shifts is not None and bread_gradient.shifts is not None:
            influence = influence + bread_gradient.shifts @ model.shifts.scores(rows)
        weights, leverage = found.weights, found.weights * (self.shares @ self._basis(rows))
        if self.inverses is not None:
            # A weight is near exponential in the models' coefficients, so it moves on the log scale.
            growth = in_weights / np.where(weights > 0, weights, 1)
            weights = left_out(weights * np.exp(np.clip(growth, -1, 1)), inverses.normalized * leverage)
        influence = influence + bread_gradient.totals @ model.terms(
            rows, predicted, found.target + in_target, weights
        )
        if self.cluster is not None:
            leverage = by_class(leverage, (self.members @ self._basis(rows)).T)
        return Influences(influence.T, leverage.T)


class StackedScores(Query[Meat], frozen=True, tag="Equations"):
    """The meat of all the stacked estimating equations: the totals', and every nuisance model's scores.

    It is far larger than `Influence`, but needs no Jacobian, and so no earlier round. It takes two arms.
    """

    releases: ClassVar[Releases] = Influence.releases
    estimator: Estimator

    def cells(self) -> list[Cells]:
        return [Cells(self.estimator, per_site=True)]

    def answer(self, rows: Rows) -> Meat:
        return meat(rows, partial(self._scores, self.estimator.site_derivatives(rows)), None)

    def _scores(self, own: SiteDerivatives, rows: Rows) -> Influences:
        """Each row's terms, plus its influence through site-specific coefficients, and then its scores."""
        model, found = self.estimator, self.estimator.weight_model.weighting(rows)
        terms = model.terms(rows, model.predictions(rows)[0], found.target, found.weights)
        parts = []
        if isinstance(propensity := model.weight_model.propensity, Propensity):
            group, w = rows.group(propensity.groups), rows.numbers(model.weight_model.treatment)
            scores = (np.arange(len(propensity.groups))[:, None] == group) * found.fits[0].local_scores(w)
            parts.append(by_class(scores, propensity.columns(rows)))
            if own.local and own.local[0] is not None and (profile := propensity.profile(rows)):
                terms += profile.influence(rows, own.local[0]) * scores[-1]
            if (weights := propensity.weights) is not None:
                parts.append(by_class(weights.scores(rows, group), rows.matrix(weights.design)))
        if (outcomes := model.outcomes) is not None:
            score = outcomes.glm.residuals(rows, outcomes.coefficients).score
            x = rows.matrix(outcomes.glm.design)
            if own.outcomes is not None and (profile := outcomes.profile(rows)):
                x = profile.residualised(rows, x)
                terms += profile.influence(rows, own.outcomes) * score
            parts.append(x.T * score)
        return Influences(np.vstack([terms, *parts]).T, np.empty((len(rows), 0)))


def _along(direction: Floats, x: Floats) -> Floats:
    return (direction.reshape(-1, x.shape[1]) @ x.T).reshape(
        len(direction), direction.shape[1] // x.shape[1], len(x)
    )


def _quadratic(x: Floats, matrix: Floats) -> Floats:
    return np.asarray(np.einsum("ij,ij->j", matrix @ x.T, x.T))
