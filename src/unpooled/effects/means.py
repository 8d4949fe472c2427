"""The effect on a mean under weights: AIPW, IPW or the G-formula, with errors that allow for every model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product
from typing import NamedTuple

import numpy as np
from msgspec import structs

from unpooled.disclosure.totals import check_cells
from unpooled.effects.contrasts import Effect, compare, crude_means, effect_of
from unpooled.effects.findings import Subgroups
from unpooled.effects.fits import CrossFitted, Models, direction
from unpooled.effects.nuisance import Fitted
from unpooled.effects.overlap import weighted_rows
from unpooled.effects.prepared import Prepared
from unpooled.effects.subgroups import factor_of, from_means, large_enough
from unpooled.engine.rounds import Analysis, ask, done, together
from unpooled.engine.sums import add
from unpooled.errors import DataError, InputError, OverlapError, listing
from unpooled.estimation.estimates import Estimates, combined
from unpooled.estimation.pooling import widened
from unpooled.estimation.sandwich import sandwich
from unpooled.formula.matrices import Design, Products
from unpooled.formula.values import Floats
from unpooled.numerics.clusters import FEWEST_CLUSTERS, effective_clusters
from unpooled.numerics.linalg import independent, inverse
from unpooled.numerics.steps import gather
from unpooled.queries.effects.influence import Covariances, Influence, StackedScores
from unpooled.queries.effects.scores import EffectScores, EffectSums, Totals
from unpooled.queries.effects.weighting import Jacobian
from unpooled.queries.meat import Meat
from unpooled.queries.setup import CrossProducts

MAX_MODIFIERS = 16
# With this many rows in each arm, leaving one out moves no model enough to be worth the work.
_JACKKNIFE_ROWS = 20_000


class Basis(NamedTuple):
    """The subgroup basis: columns b(x) on which each arm's outcomes are projected. For a mean, b is 1.

    Sites weight their sums by the columns of `design`. `first` turns those into b, `pairs` into b b', and
    `members` into the indicator of the rows behind each coefficient.
    """

    names: Sequence[str]
    design: Design | Products | None
    first: Floats
    pairs: Floats
    members: Floats

    @classmethod
    def of_levels(cls, design: Design | None = None) -> "Basis":
        names = [""] if design is None else factor_of(design).levels
        unit = np.eye(len(names))
        return cls(names, design, unit, unit[:, None] * unit[:, :, None], unit)

    @classmethod
    def of_columns(cls, design: Design) -> "Basis":
        """The basis of a linear projection on a design that starts with an intercept."""
        width, (left, right) = design.width, np.triu_indices(design.width)
        pairs = np.zeros((width, width, len(left)))
        pairs[left, right] = pairs[right, left] = np.eye(len(left))
        return cls(design.names, Products(design), pairs[0], pairs, np.tile(pairs[0, 0], (width, 1)))


@dataclass(frozen=True)
class WeightedMeans:
    """The comparison of mean outcomes under some fitted `models`."""

    prepared: Prepared
    models: CrossFitted

    def effect(self) -> Analysis[Effect]:
        prepared = self.prepared
        bounded = prepared.binary or prepared.plan.measure != "difference"
        (means, step), crude = yield from together(
            self.arm_means(Basis.of_levels()),
            crude_means(prepared, prepared.outcome) if bounded else done(None),
        )
        effect = effect_of(prepared, means, crude)
        if not prepared.plan.quick:
            return effect
        stepped = effect_of(prepared, replace(means, values=means.values + step), crude)
        moved = abs(stepped.contrasts.values[0] - effect.contrasts.values[0])
        return replace(stepped, last_step=float(moved / (stepped.contrasts.first.std_error or 1)))

    def by_subgroup(self, levels: Design) -> Analysis[Subgroups]:
        prepared = self.prepared
        (means, _), crude, (weighted, kept) = yield from together(
            self.arm_means(Basis.of_levels(levels)),
            crude_means(prepared, prepared.outcome, factor_of(levels)),
            weighted_rows(prepared, self.models, levels),
        )
        return from_means(prepared, means, crude, large_enough(prepared, weighted), kept)

    def arm_means(self, basis: Basis) -> Analysis[tuple[Estimates, Floats]]:
        """Each arm's coefficients on a basis, with the stacked sandwich, and the total of the influences.

        It takes two rounds: the sums with their Jacobian, then each row's influence. A quick analysis has
        one. Its models have not converged, so the influences add up to one Newton step.
        """
        prepared, plan = self.prepared, self.prepared.plan
        asked = [
            (
                each.scored(prepared.row_filter),
                structs.replace(each.estimator(prepared), subgroup_basis=basis.design),
            )
            for each in self.models
        ]
        found, stacked = yield from together(
            gather(ask(EffectScores(*each)) for each in asked),
            ask(StackedScores(*asked[0])) if plan.quick else done(None),
        )
        totals = np.sum([each.totals for each in found], axis=0).reshape(1 + 3 * len(prepared.arms), -1)
        values, gradient, shares = _projected(prepared, totals, basis)
        directions = [
            _directions(models, gradient, _over_folds(sums, found))
            for models, sums in zip(self.models, found, strict=True)
        ]
        names = product(plan.arm_names, basis.names)
        if stacked is not None:
            parts = (gradient, *structs.astuple(directions[0].weighting), directions[0].outcomes)
            bread = np.hstack([each for each in parts if each is not None])
            return sandwich(names, values, stacked, bread, rows=prepared.n), bread @ stacked.total
        inverses = _inverses(prepared, self.models[0], found[0])
        queries = [
            Influence(*each, bread_gradient, shares, basis.members, inverses, prepared.cluster)
            for each, bread_gradient in zip(asked, directions, strict=True)
        ]
        meat: Meat = reduce(add, (yield queries))
        check_clusters(prepared, meat)
        if has_one_cluster(prepared, meat):  # Sites were taken for clusters, but one is nearly all of an arm.
            meat = reduce(add, (yield [structs.replace(each, cluster=None) for each in queries]))
        return sandwich(names, values, meat, rows=prepared.n, cluster=plan.cluster), meat.total


def has_one_cluster(prepared: Prepared, meat: Meat) -> bool:
    """Whether some arm has too few effective clusters for a variance, in every one of its means."""
    if meat.left_out is None:
        return False
    effective = effective_clusters(*meat.left_out.shares).reshape(len(prepared.arms), -1)
    return bool((effective.max(axis=1) < FEWEST_CLUSTERS).any())


def check_clusters(prepared: Prepared, meat: Meat) -> None:
    if (asked := prepared.plan.cluster) is not None and has_one_cluster(prepared, meat):
        raise DataError(f"An arm has only one cluster of {str(asked)!r}, so its error can't be estimated.")


def projection(comparisons: Sequence[WeightedMeans], design: Design) -> Analysis[Estimates]:
    """The best linear projection of the conditional effect on a design (Semenova and Chernozhukov, 2021)."""
    prepared = comparisons[0].prepared
    if design.width > MAX_MODIFIERS:
        raise InputError(f"modifiers has {design.width:,} columns, more than the limit of {MAX_MODIFIERS}.")
    variants, products, _ = yield from together(
        gather(each.arm_means(Basis.of_columns(design)) for each in comparisons),
        ask(CrossProducts(prepared.row_filter, design)),
        check_cells(
            prepared.row_filter, structs.replace(design, centres=()), prepared.attrition.counts.min_cell
        ),
    )
    if aliased := [name for name, kept in zip(design.names, independent(products), strict=True) if not kept]:
        raise DataError(
            f"The modifier {listing(aliased)} follows from the others, or never varies. Take it out."
        )
    uncentring = np.kron(np.eye(2), design.uncentring)
    found = [
        compare(
            "difference",
            replace(means.transformed(means.names, uncentring @ means.values, uncentring), df=means.df),
            2,
        )
        for means, _ in variants
    ]
    return replace(combined(found, widened) if found[1:] else found[0], names=tuple(design.names))


def _projected(prepared: Prepared, totals: Floats, basis: Basis) -> tuple[Floats, Floats, Floats]:
    """Each arm's coefficients, their gradient in the totals, and what turns a weight into a leverage."""
    plan, arms, width = prepared.plan, len(prepared.arms), len(basis.first)
    at = Totals.of(arms)
    if not totals[at.target].any() or not totals[at.weight].any(axis=1).all():
        raise OverlapError("No rows of one arm carry any weight. Lower trim, or check the propensity.")
    values = np.zeros((arms, width))
    gradient = np.zeros((arms, width, *totals.shape))
    shares = np.zeros((arms, totals.shape[1]))
    for arm in range(arms):
        ratios = [(at.predicted[arm], at.target)]
        if plan.estimator != "gformula":
            ratios.append((at.residual[arm], at.weight[arm] if plan.normalize else at.target))
        for above, below in ratios:
            inverted = inverse(basis.pairs @ totals[below])
            ratio = inverted @ basis.first @ totals[above]
            values[arm] += ratio
            gradient[arm, :, above] += inverted @ basis.first
            gradient[arm, :, below] -= inverted @ np.tensordot(ratio, basis.pairs, 1)
        shares[arm] = np.tensordot(inverse(basis.pairs @ totals[at.weight[arm]]), basis.pairs)
    return values.ravel(), gradient.reshape(arms * width, -1), shares


def _over_folds(own: EffectSums, folds: list[EffectSums]) -> EffectSums:
    """The Jacobian for one fold's scores: the sum over the other folds, whose models its rows help to fit.

    It is taken as (folds - 1) times the mean of the folds' Jacobians of the same shape as its own.
    """
    if len(folds) == 1:
        return own

    def mean(ours: Floats | None, *theirs: Floats | None) -> Floats | None:
        if ours is None:
            return None
        alike = [each for each in theirs if each is not None and each.shape == ours.shape]
        return np.asarray(np.mean(alike, axis=0) * (len(folds) - 1))

    jacobian = Jacobian(*map(mean, *(structs.astuple(each.weighting) for each in (own, *folds))))
    shifts = None
    if own.shifts is not None:
        shifts = np.sum([each.shifts for each in folds if each.shifts is not None], axis=0)
    return EffectSums(own.totals, jacobian, mean(*(each.outcomes for each in (own, *folds))), shifts)


def _directions(models: Models, gradient: Floats, sums: EffectSums) -> EffectSums:
    """The gradient for a row's terms, and bread times gradient for its score in each model."""
    outcomes = direction(models.outcomes, gradient, sums.outcomes)
    shifts = direction(models.shifts, gradient, sums.shifts)
    return EffectSums(gradient, models.bread_gradient(gradient, sums.weighting), outcomes, shifts)


def _inverses(prepared: Prepared, models: Models, sums: EffectSums) -> Covariances | None:
    """The inverse informations for a one-step jackknife, or None where the plain sandwich is used."""
    plan, local = prepared.plan, models.local
    if plan.is_plain or not isinstance(local, Fitted) or plan.estimator == "gformula":
        return None
    if prepared.arms.min() >= _JACKKNIFE_ROWS:
        return None
    if plan.folds or local.bread is None:
        return Covariances(normalized=plan.normalize)

    def inverted(fitted: Fitted[object] | None, derivatives: Floats | None) -> Floats | None:
        if derivatives is None or fitted is None or fitted.bread is None:
            return None
        return fitted.bread(np.eye(derivatives.shape[1]))

    # Each group's model is fitted apart, so the inverse is block diagonal.
    whole, blocks, start = inverted(local, sums.weighting.local), [], 0
    assert whole is not None
    for model in local.model.each.values():
        places = start + np.arange(model.coefficients.size).reshape(model.coefficients.shape)
        blocks.append(whole[places[:, :, None], places[:, None]])
        start += places.size
    weights = inverted(models.weights, sums.weighting.weights)
    outcomes = inverted(models.outcomes, sums.outcomes)
    return Covariances(blocks[0], weights, outcomes, plan.normalize, tuple(blocks[1:]))
