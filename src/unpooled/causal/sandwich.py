"""Each arm's mean, or its projection on some columns, with a variance that allows for every fitted model."""

import math
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np
from msgspec import structs

from unpooled.causal.cohort import Cohort
from unpooled.causal.fits import Crossed, Models, direction
from unpooled.causal.nuisance import Fitted
from unpooled.causal.plan import WHOLE_SITE
from unpooled.design.expressions import Expression
from unpooled.design.matrices import Design, Products
from unpooled.design.values import Floats
from unpooled.errors import DataError, OverlapError
from unpooled.models.fitting import recurring_note
from unpooled.numerics.clusters import FEWEST_CLUSTERS, effective_clusters, jackknife
from unpooled.numerics.linalg import inverse
from unpooled.queries.effects import PREDICTED, RESIDUAL, TARGET, WEIGHT, EffectScores, EffectSums
from unpooled.queries.influence import Covariances, Equations, Influence, Spread
from unpooled.queries.rounds import Analysis, ask, done, gather, together
from unpooled.queries.sums import add
from unpooled.queries.weighting import Slopes

# With this many rows in each arm, leaving one out moves no model enough to be worth the work.
_JACKKNIFE_ROWS = 20_000
# With this many sites, none with both arms, it is sites that were assigned.
_CLUSTER_TRIAL_SITES = 6


class Lens(NamedTuple):
    """Columns b(x) to project on: `design`'s values give b as `first`, and b b' as `pairs`."""

    design: Design | Products | None
    first: Floats
    pairs: Floats
    members: Floats

    @classmethod
    def of_levels(cls, design: Design | None) -> "Lens":
        unit = np.eye(1 if design is None else design.width)
        return cls(design, unit, unit[:, None] * unit[:, :, None], unit)

    @classmethod
    def of_columns(cls, design: Design) -> "Lens":
        """The design starts with an intercept."""
        width, (left, right) = design.width, np.triu_indices(design.width)
        pairs = np.zeros((width, width, len(left)))
        pairs[left, right] = pairs[right, left] = np.eye(len(left))
        return cls(Products(design), pairs[0], pairs, np.tile(pairs[0, 0], (width, 1)))


@dataclass(frozen=True)
class Means:
    """`values` are the controls' and then the treated's. With `clusters`, each has its degrees of freedom.

    `step` is the Newton step that a quick analysis has left to take.
    """

    values: Floats
    covariance: Floats
    df: Floats
    clusters: int | None = None
    step: Floats | None = None
    notes: tuple[str, ...] = ()


def clusters_of(cohort: Cohort) -> Expression | None:
    plan, counts = cohort.plan, cohort.flow.counts
    by_site = not counts.within and counts.sites >= _CLUSTER_TRIAL_SITES and plan.site_effects == "test"
    return plan.cluster or (WHOLE_SITE if by_site and not plan.quick else None)


def arm_means(cohort: Cohort, folds: Crossed, lens: Lens) -> Analysis[Means]:
    """Two rounds: the sums with their derivatives, then each row's influence along the solved directions.

    A quick analysis has one. Its models have not converged, so the influences add up to one Newton step.
    """
    asked = [
        (each.scored(cohort.sample), structs.replace(each.estimator(cohort), lens=lens.design))
        for each in folds
    ]
    found, equations = yield from together(
        gather(ask(EffectScores(*each)) for each in asked),
        ask(Equations(*asked[0])) if cohort.plan.quick else done(None),
    )
    totals = np.sum([each.totals for each in found], axis=0).reshape(7, -1)
    values, gradient, shares = _projected(cohort, totals, lens)
    directions = [
        _directions(models, gradient, _over_folds(sums, found))
        for models, sums in zip(folds, found, strict=True)
    ]
    if equations is not None:
        parts = (gradient, *structs.astuple(directions[0].weighting), directions[0].outcomes)
        along = np.hstack([each for each in parts if each is not None])
        spread = Spread(along @ equations.total, along @ equations.products @ along.T)
    else:
        inverses, cluster = _inverses(cohort, folds[0], found[0]), clusters_of(cohort)
        queries = [
            Influence(*each, toward, shares, lens.members, inverses, cluster)
            for each, toward in zip(asked, directions, strict=True)
        ]
        spread = reduce(add, (yield queries))
    covariance = spread.products - np.outer(spread.total, spread.total) / cohort.n
    means = Means(values, covariance, np.full(len(values), math.inf), step=equations and spread.total)
    return means if spread.clustered is None else _by_cluster(cohort, means, spread)


def _projected(cohort: Cohort, totals: Floats, lens: Lens) -> tuple[Floats, Floats, Floats]:
    """Each arm's coefficients, their gradient in the sums, and what turns a weight into a leverage."""
    if not totals[TARGET].any() or not totals[WEIGHT].any(axis=1).all():
        raise OverlapError("No rows of one arm carry any weight. Lower trim, or check the propensity.")
    plan, width = cohort.plan, len(lens.first)
    values, gradient, shares = (
        np.zeros((2, width)),
        np.zeros((2, width, *totals.shape)),
        np.zeros((2, totals.shape[1])),
    )
    for arm in (0, 1):
        ratios = [(PREDICTED.start + arm, TARGET)]
        if plan.estimator != "gformula":
            ratios.append((RESIDUAL.start + arm, WEIGHT.start + arm if plan.normalize else TARGET))
        for above, below in ratios:
            inverted = inverse(lens.pairs @ totals[below])
            ratio = inverted @ lens.first @ totals[above]
            values[arm] += ratio
            gradient[arm, :, above] += inverted @ lens.first
            gradient[arm, :, below] -= inverted @ np.tensordot(ratio, lens.pairs, 1)
        shares[arm] = np.tensordot(inverse(lens.pairs @ totals[WEIGHT.start + arm]), lens.pairs)
    return values.ravel(), gradient.reshape(2 * width, -1), shares


def _over_folds(own: EffectSums, folds: list[EffectSums]) -> EffectSums:
    """The derivatives that a fold's rows act through, which are the other folds'.

    The mean over folds stands for each, except where the folds chose different kinds of weights.
    """
    if len(folds) == 1:
        return own

    def mean(ours: Floats | None, *theirs: Floats | None) -> Floats | None:
        if ours is None:
            return None
        alike = [each for each in theirs if each is not None and each.shape == ours.shape]
        return np.asarray(np.mean(alike, axis=0) * (len(folds) - 1))

    slopes = Slopes(*map(mean, *(structs.astuple(each.weighting) for each in (own, *folds))))
    shifts = (
        None
        if own.shifts is None
        else np.sum([each.shifts for each in folds if each.shifts is not None], axis=0)
    )
    return EffectSums(own.totals, slopes, mean(*(each.outcomes for each in (own, *folds))), shifts)


def _directions(models: Models, gradient: Floats, sums: EffectSums) -> EffectSums:
    outcomes, shifts = (
        direction(models.outcomes, gradient, sums.outcomes),
        direction(models.shifts, gradient, sums.shifts),
    )
    return EffectSums(gradient, models.toward(gradient, sums.weighting), outcomes, shifts)


def _inverses(cohort: Cohort, models: Models, sums: EffectSums) -> Covariances | None:
    """Asking for a plain propensity model, or a known one, asks for the textbook sandwich too."""
    plan, local = cohort.plan, models.local
    if plan.is_plain or not isinstance(local, Fitted) or plan.estimator == "gformula":
        return None
    if cohort.arms.min() >= _JACKKNIFE_ROWS:
        return None
    if plan.folds or local.bread is None:
        return Covariances(normalized=plan.normalize)

    def inverted(fitted: Fitted[object] | None, derivatives: Floats | None) -> Floats | None:
        if derivatives is None or fitted is None or fitted.bread is None:
            return None
        return fitted.bread(np.eye(derivatives.shape[1]))

    count, width = local.model.coefficients.shape
    blocks = local.bread(np.tile(np.eye(width), (count, 1))).reshape(count, width, width)
    return Covariances(
        blocks,
        inverted(models.weights, sums.weighting.weights),
        inverted(models.outcomes, sums.outcomes),
        plan.normalize,
    )


def _by_cluster(cohort: Cohort, means: Means, spread: Spread) -> Means:
    """Each cluster is scored as if left out. An arm's degrees of freedom follow from their weights."""
    found, asked = spread.clustered, cohort.plan.cluster
    assert found is not None
    effective = effective_clusters(*found.leverages)
    if (effective.reshape(2, -1).max(axis=1) < FEWEST_CLUSTERS).any():
        if asked is None:
            return means
        raise DataError(f"An arm has only one cluster of {str(asked)!r}, so its error can't be estimated.")
    covariance, df = jackknife(found.products, effective)
    return replace(
        means,
        covariance=covariance,
        df=df,
        clusters=found.clusters,
        notes=(recurring_note(asked),) if asked and found.shared else (),
    )
