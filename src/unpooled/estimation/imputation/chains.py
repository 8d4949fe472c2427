"""Running the MICE chains, one for each imputation, and then an analysis on each completed data set."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from msgspec.structs import replace

from unpooled.engine.encoding import tag_of
from unpooled.engine.rounds import Analysis, Query, Round, RowFilter, ask, relayed, together
from unpooled.estimation.attrition import count_rows
from unpooled.estimation.imputation.models import Imputing, candidates, mice_model_of
from unpooled.estimation.imputation.redundancy import (
    closing_relations,
    constrained,
    exact_relations,
    extended,
)
from unpooled.formula.expressions import columns_in
from unpooled.formula.values import Floats
from unpooled.numerics.steps import gather
from unpooled.queries.imputation import Impute, IncompleteVariable, MiceModel, ModelSums
from unpooled.queries.scope import MAX_ROUNDS, Scope
from unpooled.queries.setup import CountRows, Counts, Describe, Histogram, Powers

T = TypeVar("T")

SWEEPS = 15
# These see the recorded values alone, so that every imputation has the same levels, knots and scales.
_SETUP = (CountRows, Describe, Histogram, Powers)
# Normal priors, as precisions: weak on slopes, and firmer on products of columns.
_SLOPE, _PRODUCT = 1 / 2.5**2, 1.0
# The scaled inverse chi-square prior on the variance of sites' intercepts: its degrees of freedom and scale.
_PRIOR_SITES, _PRIOR_VARIANCE = 4, 0.1
_LONGEST_STEP = 3.0


@dataclass(frozen=True)
class Imputations:
    """The number of imputations, and each column's count of imputed values (None if suppressed)."""

    count: int
    gaps: dict[str, int | None]


def with_imputation(scope: Scope, count: int) -> Scope:
    """Widen a scope for imputation, whose models have site intercepts and so describe single sites."""
    if not count:
        return scope
    planned, kinds = scope.planned_rounds + SWEEPS, (*scope.kinds, tag_of(Impute))
    return replace(
        scope,
        kinds=kinds,
        own_terms=scope.terms,
        planned_rounds=planned,
        max_rounds=max(scope.max_rounds, MAX_ROUNDS) + SWEEPS,  # The chains may have to start again.
    )


def impute(
    row_filter: RowFilter, asked: Imputing, analysis: Callable[[], Analysis[T]]
) -> Analysis[tuple[list[T], Imputations]]:
    """The analysis's result under each imputation."""

    def whole() -> Analysis[tuple[list[T], Imputations]]:
        attrition, encoded = yield from together(
            count_rows(row_filter, asked.counted_by), candidates(row_filter, asked)
        )
        counts = attrition.counts
        gaps = {
            name: round(size) for name, size in zip(row_filter.optional, counts.gaps, strict=True) if size
        }
        mice = mice_model_of(asked, encoded, gaps, counts)
        if not mice.incomplete:
            return [(yield from analysis())], Imputations(0, {})
        start = Impute(row_filter, 0, asked.seed, mice, np.empty((0, 0)))
        drawn = yield from _run_chains(start, asked.count, counts)
        results = yield from gather(_under(each, analysis()) for each in drawn)
        used = {name for each in mice.incomplete for name in columns_in(each.factor.expression)}
        return results, Imputations(
            asked.count,
            {name: attrition.shown(size) for name, size in gaps.items() if name in used},
        )

    return _sharing_setup(whole())


@dataclass
class _Redundant(Exception):
    relations: Floats


def _run_chains(start: Impute, count: int, counts: Counts) -> Analysis[list[Impute]]:
    """Run `count` chains. If the first finds a new exact linear relation, all restart under it."""
    while True:
        chains = (replace(start, number=number) for number in range(count))
        try:
            return (yield from gather(_run_chain(each, counts) for each in chains))
        except _Redundant as found:
            start = replace(start, chain=constrained(start.chain, found.relations))


def _searching(query: Impute, counts: Counts) -> Analysis[Floats]:
    """A sweep's sums. In chain 0, the first and last sweeps raise `_Redundant` on a new linear relation."""
    mice, first = query.chain, not len(query.sweeps)
    if query.number or not (first or (len(query.sweeps) == SWEEPS - 1 and len(mice.incomplete) > 1)):
        return (yield from ask(query))
    level = replace(query, modes=np.zeros(sum(each.size for each in mice.incomplete)))
    answers: list[Floats] = yield [query] if first else [query, level]
    found = exact_relations(mice, answers[-1], counts)
    if not first:
        found += yield from closing_relations(query, answers[-1], counts)
    if (relations := extended(mice, found)) is not None:
        raise _Redundant(relations)
    return answers[0]


def _run_chain(start: Impute, counts: Counts) -> Analysis[Impute]:
    """Each round refits every model, by one Newton step for a category, and draws its parameters."""
    mice, rng = start.chain, np.random.default_rng([start.seed, start.number])
    modes = [np.zeros(each.size) for each in mice.incomplete]
    site_variances = np.ones(len(mice.incomplete))
    sweeps = list[Floats]()
    for _ in range(SWEEPS):
        query = replace(start, sweeps=np.array(sweeps), modes=np.concatenate(modes))
        found, drawn = mice.unpacked((yield from _searching(query, counts))), []
        for place, (variable, sums) in enumerate(zip(mice.incomplete, found, strict=True)):
            sites = np.tile(_is_site(mice, variable), variable.width)
            slopes = np.where(variable.pairs.all(axis=0), _PRODUCT, _SLOPE)
            precisions = np.where(sites, 1 / site_variances[place], np.tile(slopes, variable.width))
            modes[place], model, deviation = _posterior(variable, sums, modes[place], precisions, rng)
            squares = ((model[sites] / deviation) ** 2).sum() + _PRIOR_SITES * _PRIOR_VARIANCE
            site_variances[place] = squares / rng.chisquare(sites.sum() + _PRIOR_SITES)
            drawn += [model, np.array([deviation])]
        sweeps.append(np.concatenate(drawn))
    return replace(start, sweeps=np.array(sweeps))


def _is_site(mice: MiceModel, variable: IncompleteVariable) -> np.ndarray:
    return np.asarray((variable.pairs[1] >= mice.known.width) & (variable.pairs[1] < mice.starts[0]))


def _posterior(
    variable: IncompleteVariable, sums: ModelSums, mode: Floats, precisions: Floats, rng: np.random.Generator
) -> tuple[Floats, Floats, float]:
    """The posterior mode, a draw from the normal approximation there, and a draw of the residual SD."""
    n, squares, score, information = sums
    covariance, deviation = np.linalg.inv(information + np.diag(precisions)), 1.0
    if variable.is_normal:
        mode = covariance @ score
        residual = max(float(squares - 2 * mode @ score + mode @ information @ mode), 1e-12 * n)
        deviation = float(np.sqrt(residual / rng.chisquare(max(n - (covariance * information).sum(), 3))))
    else:
        step = covariance @ (score - precisions * mode)
        mode = mode + step / max(np.abs(step).max() / _LONGEST_STEP, 1)
    return mode, mode + deviation * np.linalg.cholesky(covariance) @ rng.standard_normal(len(mode)), deviation


def _under(imputation: Impute, analysis: Analysis[T]) -> Analysis[T]:
    """The analysis, with its queries redirected to one imputation's completed data."""

    def relay(queries: Round) -> Analysis[list[Any]]:
        filled = [
            each
            if isinstance(each, _SETUP)
            else replace(each, row_filter=replace(each.row_filter, imputation=imputation.number))
            for each in queries
        ]
        needed = any(each.row_filter.imputation is not None for each in filled)
        answers: list[Any] = yield [imputation, *filled] if needed else filled
        return answers[1:] if needed else answers

    return relayed(analysis, relay)


def _sharing_setup(analysis: Analysis[T]) -> Analysis[T]:
    """No set-up query is asked twice."""
    known: dict[Query[Any], Any] = {}

    def relay(queries: Round) -> Analysis[list[Any]]:
        new = [*dict.fromkeys(each for each in queries if isinstance(each, _SETUP) and each not in known)]
        asked = [*new, *(each for each in queries if not isinstance(each, _SETUP))]
        answers = iter((yield asked) if asked else ())
        known.update(zip(new, answers, strict=False))
        return [known[each] if isinstance(each, _SETUP) else next(answers) for each in queries]

    return relayed(analysis, relay)
