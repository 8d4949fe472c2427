"""For whom: the effect in subgroups, and its best linear projection on some covariates."""

from dataclasses import replace

import numpy as np
from msgspec import structs

from unpooled.causal.cohort import Cohort
from unpooled.causal.effects import Effect, contrast, crude_means, scale_of
from unpooled.causal.findings import Chosen, Contrasts
from unpooled.causal.sandwich import Lens, Means, arm_means
from unpooled.design.factors import Categorical
from unpooled.design.matrices import Design, Groups
from unpooled.design.values import Floats
from unpooled.errors import DataError, InputError, listing
from unpooled.models.publishing import check_cells, check_events
from unpooled.numerics.linalg import independent
from unpooled.queries.diagnostics import Overlap
from unpooled.queries.rounds import Analysis, ask, gather, together
from unpooled.queries.schema import CrossProducts

MAX_SUBGROUPS, MAX_MODIFIERS = 50, 16
# With fewer rows in an arm, a subgroup's error can't be trusted.
_FEWEST_ROWS = 10


def _with_rival(cohort: Cohort, chosen: Chosen, lens: Lens) -> Analysis[list[Means]]:
    return gather(arm_means(cohort, each, lens) for each in (chosen.models, chosen.rival) if each)


def _pair(means: Means, place: int) -> Means:
    both = [place, place + len(means.values) // 2]
    return replace(
        means, values=means.values[both], covariance=means.covariance[np.ix_(both, both)], df=means.df[both]
    )


def _widened(effects: list[Effect]) -> Effect:
    return effects[0].widened(effects[1]) if effects[1:] else effects[0]


def _joint(measure: str, means: Means, places: list[int]) -> Floats:
    both = [*places, *(place + len(means.values) // 2 for place in places)]
    slopes = np.hstack([-np.eye(len(places)), np.eye(len(places))]) * scale_of(measure, means.values[both])[1]
    return np.asarray(slopes @ means.covariance[np.ix_(both, both)] @ slopes.T)


def subgroups(cohort: Cohort, chosen: Chosen, design: Design) -> Analysis[Contrasts]:
    ((factor,),) = design.terms
    assert isinstance(factor, Categorical)
    if not 2 <= len(factor.levels) <= MAX_SUBGROUPS:
        raise InputError(
            f"Subgroups need 2 to {MAX_SUBGROUPS} levels, and {factor.label!r} has {len(factor.levels):,}. "
            "Band a number, as in I(age >= 65), or give it to modifiers."
        )
    variants, (sizes, crude), found = yield from together(
        _with_rival(cohort, chosen, Lens.of_levels(design)),
        crude_means(cohort, factor),
        gather(
            ask(
                Overlap(
                    each.scored(cohort.sample),
                    each.weigher(cohort),
                    Groups((), True),
                    None,
                    (0.0, 0.0),
                    design,
                )
            )
            for each in chosen.models
        ),
    )
    effects, min_cell = dict[int, Effect](), cohort.flow.counts.min_cell
    counted = np.sum([each.counted[:, 1:] for each in found], axis=0)
    for place in np.flatnonzero(counted[:3].min(axis=0) >= max(_FEWEST_ROWS, min_cell)).tolist():
        try:
            if cohort.binary:
                check_events(sizes[place], crude[place], min_cell)
            effects[place] = _widened(
                [contrast(cohort, _pair(each, place), sizes[place], crude[place]) for each in variants]
            )
        except DataError:
            continue
    effects = {place: effect for place, effect in effects.items() if effect.variance}
    if absent := [level for place, level in enumerate(factor.levels) if place not in effects]:
        cohort.notes.append(
            f"Level {listing(absent)} of {factor.label!r} has too few rows or events in an arm for an effect."
        )
    return Contrasts(
        {factor.levels[place]: effect for place, effect in effects.items()},
        _joint(cohort.plan.measure, variants[0], list(effects)),
        {} if absent and min_cell else {factor.levels[place]: round(counted[3, place]) for place in effects},
    )


def projection(cohort: Cohort, chosen: Chosen, design: Design) -> Analysis[Contrasts]:
    """Whatever the measure, this is of the difference."""
    if design.width > MAX_MODIFIERS:
        raise InputError(f"modifiers has {design.width:,} columns, more than the limit of {MAX_MODIFIERS}.")
    variants, products, _ = yield from together(
        _with_rival(cohort, chosen, Lens.of_columns(design)),
        ask(CrossProducts(cohort.sample, design)),
        check_cells(cohort.sample, structs.replace(design, centres=()), cohort.flow.counts.min_cell),
    )
    if aliased := [name for name, kept in zip(design.names, independent(products), strict=True) if not kept]:
        raise DataError(
            f"The modifier {listing(aliased)} follows from the others, or never varies. Take it out."
        )
    both = np.kron(np.eye(2), design.uncentring)
    variants = [
        replace(each, values=both @ each.values, covariance=both @ each.covariance @ both.T)
        for each in variants
    ]
    plain = replace(cohort, plan=replace(cohort.plan, measure="difference"))
    anywhere = np.full(2, 0.5)
    effects = {
        name: _widened([contrast(plain, _pair(each, place), cohort.arms, anywhere) for each in variants])
        for place, name in enumerate(design.names)
    }
    return Contrasts(effects, _joint("difference", variants[0], list(range(design.width))))
