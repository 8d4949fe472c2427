"""The effect in subgroups, whatever the outcome, and the test of interaction."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from unpooled.disclosure.totals import few_events
from unpooled.effects.contrasts import Crude, compare, in_range, with_uniform_arms
from unpooled.effects.findings import Comparison, Subgroups
from unpooled.effects.prepared import Prepared
from unpooled.engine.rounds import Analysis
from unpooled.errors import InputError, PolicyError, listing
from unpooled.estimation.estimates import Estimates, combined
from unpooled.estimation.pooling import widened
from unpooled.formula.factors import RARE, Categorical
from unpooled.formula.matrices import Design
from unpooled.formula.values import Floats, Mask
from unpooled.numerics.linalg import solve
from unpooled.numerics.steps import gather
from unpooled.numerics.student import wald_p

MAX_SUBGROUPS = 50
# With fewer rows in an arm, a subgroup's error can't be trusted.
_FEWEST_ROWS = 10


def factor_of(levels: Design) -> Categorical:
    ((factor,),) = levels.terms
    assert isinstance(factor, Categorical)
    return factor


def subgroups(prepared: Prepared, comparisons: Sequence[Comparison], levels: Design) -> Analysis[Subgroups]:
    """The effect in each level, under the main models. A second, site-adjusted comparison widens it."""
    factor = factor_of(levels)
    if factor.levels == (RARE,):
        raise PolicyError(
            f"No site has enough rows to name a level of {factor.label!r}, under the rule min_cell. List "
            f"them, as in C({factor.label}, levels=[0, 1])."
        )
    if not 2 <= len(factor.levels) <= MAX_SUBGROUPS:
        raise InputError(
            f"Subgroups need 2 to {MAX_SUBGROUPS} levels, and {factor.label!r} has {len(factor.levels):,}. "
            "Band a number, as in I(age >= 65), or give it to modifiers."
        )
    found, *adjusted = yield from gather(each.by_subgroup(levels) for each in comparisons)
    contrasts = combined([found.contrasts, adjusted[0].contrasts], widened) if adjusted else found.contrasts
    kept = {level for _, level in contrasts.names}
    sizes = {level: size for level, size in found.sizes.items() if level in kept}
    if absent := [level for level in factor.levels if level not in kept]:
        prepared.notes.append(
            f"Level {listing(absent)} of {factor.label!r} has too few rows or events in an arm for an effect."
        )
        if prepared.attrition.counts.min_cell:
            sizes = {}  # The total less these would reveal the size of the suppressed levels.
    return Subgroups(contrasts, found.contrasts.take(contrasts.names), sizes)


def large_enough(prepared: Prepared, counts: Floats) -> Mask:
    """Which levels have the rows for an effect, from their `counts` by arm."""
    return np.asarray(counts.min(axis=0) >= max(_FEWEST_ROWS, prepared.attrition.counts.min_cell))


def from_means(prepared: Prepared, means: Estimates, crude: Crude, usable: Mask, sizes: Floats) -> Subgroups:
    """Subgroups' effects on a mean. The `means` are named by arm and level."""
    measure, arms = prepared.plan.measure, len(prepared.arms)
    levels = [level for _, level in means.names[: len(usable)]]
    means = with_uniform_arms(prepared, means, crude)
    usable = usable & in_range(measure, means, crude).all(axis=0)
    usable &= means.variances.reshape(arms, -1).any(axis=0)
    if prepared.binary:
        usable &= ~few_events(crude.sizes, crude.means, prepared.attrition.counts.min_cell).any(axis=0)
    kept = {
        level: round(size) for level, size, use in zip(levels, sizes.tolist(), usable, strict=True) if use
    }
    contrasts = compare(measure, means.take(name for name in means.names if name[1] in kept), arms)
    return Subgroups(replace(contrasts, notes=()), contrasts, kept)


def interaction_p(found: Subgroups) -> float | None:
    """Wald's test that each contrast is the same in every level."""
    contrasts = found.unwidened
    levels = len({level for _, level in contrasts.names})
    if levels < 2:
        return None
    differences = np.kron(np.eye(len(contrasts.names) // levels), np.diff(np.eye(levels), axis=0))
    gaps = differences @ contrasts.values
    statistic = float(gaps @ solve(differences @ contrasts.covariance @ differences.T, gaps))
    return wald_p(statistic, len(gaps), float(np.minimum(found.contrasts.df, 1e9).mean()))
