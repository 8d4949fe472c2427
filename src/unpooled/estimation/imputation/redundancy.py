"""Exact linear relations among the variables of an imputation, such as a difference or a nested category.

If one went undetected, each member would be imputed from the others, so the chain would not mix. And noise
in the draws would make an aliased column look estimable.

They are sought only in the sums of each incomplete variable's own model, over the rows where it is observed.
Sums over other rows, such as the complete ones, could differ from those by one patient.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from unpooled.engine.rounds import Analysis, ask
from unpooled.formula.values import Codes, Floats
from unpooled.numerics.constraints import TOLERANCE, relations_in
from unpooled.numerics.linalg import ALIASED, independent, solve
from unpooled.numerics.steps import gather
from unpooled.queries.imputation import Impute, MiceModel, ModelSums
from unpooled.queries.setup import Counts

# The residual degrees of freedom needed to rule out an exact fit by chance.
_SPARE_ROWS = 10
# A fit is close if the other incomplete variables divide its residual sum of squares by this. A sweep shrinks
# that by the share of rows with every member observed, so a close fit implies a share of a tenth or so.
_CLOSE, _LEAST_SHARE = 3, 0.1
_MOST_TRIALS = 20


def exact_relations(mice: MiceModel, answer: Floats, counts: Counts) -> list[Floats]:
    """Exact relations in each model's X'X that involve its own variable. Others may be due to its rows.

    A relation shows here, whatever was imputed, if one member is missing whenever any other is.
    """
    found = []
    for place, sums in enumerate(mice.unpacked(answer)):
        columns, products = _products(mice, place, sums)
        if sums.n >= len(columns) + max(_SPARE_ROWS, counts.min_cell):
            padded = [_padded(mice, columns, each) for each in relations_in(products)]
            found += [each for each in padded if place in members_of(mice, each)]
    return found


def closing_relations(start: Impute, answer: Floats, counts: Counts) -> Analysis[list[Floats]]:
    """Relations that the sweeps approach but never reach exactly. `answer` is a late sweep's sums."""
    mice, trials = start.chain, []
    sums = mice.unpacked(answer)
    shares = np.array([each.n for each in sums]) / counts.used.sum()
    for place, own in enumerate(sums):
        for columns, relation in _close_fits(mice, place, *_products(mice, place, own)):
            # The rows that have every member are not counted, as that too could disclose a few patients.
            others = [each for each in members_of(mice, relation) if each != place]
            whole = own.n * max(shares[others].prod(), _LEAST_SHARE)
            if whole >= len(columns) + max(_SPARE_ROWS, counts.min_cell):
                trials.append(_refined(start, place, columns, relation))
    return [each for each in (yield from gather(trials)) if each is not None]


def _products(mice: MiceModel, place: int, sums: ModelSums) -> tuple[Codes, Floats]:
    """The MICE columns of a model's main effects and then of its own variable, and their X'X.

    A category's sums must be taken at coefficients of 0, where all of its levels are equally likely.
    """
    variable, size = mice.incomplete[place], mice.incomplete[place].pairs.shape[1]
    inner, cross_products = sums.information[:size, :size], sums.score.reshape(variable.width, size)
    own = np.array([[sums.squares]])
    if not variable.is_normal:
        chance = 1 / (variable.width + 1)
        inner = inner / (chance * (1 - chance))
        cross_products = cross_products + chance * inner[0]
        # These are counts, and rounding would make a level that nobody has look like one that somebody has.
        own = np.diag(cross_products[:, 0].round())
    left, right = variable.pairs
    plain = (left == 0) & ((right < mice.known.width) | (right >= mice.starts[0]))
    products = np.block(
        [[inner[np.ix_(plain, plain)], cross_products[:, plain].T], [cross_products[:, plain], own]]
    )
    return np.r_[right[plain], mice.span(place)], products


def _padded(mice: MiceModel, columns: Codes, entries: Floats) -> Floats:
    relation = np.zeros(mice.starts[-1])
    relation[columns] = entries
    return relation


def _fit(products: Floats, predictors: Codes, target: int) -> tuple[Floats, float]:
    """A least-squares fit as a relation, and its residual sum of squares as a share of the target's."""
    relation = np.zeros(len(products))
    relation[predictors] = -solve(products[np.ix_(predictors, predictors)], products[predictors, target])
    relation[target] = 1
    return relation, max(relation @ products @ relation / products[target, target], ALIASED)


def _close_fits(
    mice: MiceModel, place: int, columns: Codes, products: Floats
) -> Iterator[tuple[Codes, Floats]]:
    """Each nearly exact fit of a variable's column: its predictors and then itself, and the relation."""
    owners = np.searchsorted(mice.starts, columns, "right") - 1
    for target in np.flatnonzero((owners == place) & independent(products)).tolist():
        used = np.arange(target)
        relation, left = _fit(products, used, target)
        if _fit(products, used[np.isin(owners[used], (-1, place))], target)[1] < _CLOSE * left:
            continue
        for other in sorted({*owners.tolist()} - {-1, place}, reverse=True):
            fewer = used[owners[used] != other]
            if (trial := _fit(products, fewer, target))[1] < 2 * left:
                used, relation = fewer, trial[0]
        yield columns[np.r_[used, target]], _padded(mice, columns, relation)


def _refined(start: Impute, place: int, columns: Codes, relation: Floats) -> Analysis[Floats | None]:
    """The exact relation near a close fit, if there is one.

    It alternates imputing under the relation and refitting it, with Anderson acceleration.
    """
    mice = start.chain
    own = np.setdiff1d(columns, np.r_[mice.span(place)])
    incomplete = tuple(
        replace(variable, pairs=np.array([0 * own, own]) if at == place else np.zeros((2, 1), int))
        for at, variable in enumerate(mice.incomplete)
    )
    size = sum(each.size for each in incomplete)
    start = replace(start, sweeps=np.zeros((1, size + len(incomplete))), modes=np.zeros(size))
    fits, steps, residuals = list[Floats](), list[Floats](), list[float]()
    for _ in range(_MOST_TRIALS):
        mice = replace(mice, incomplete=incomplete, relations=relation[None])
        answer = yield from ask(replace(start, chain=mice))
        every, products = _products(mice, place, mice.unpacked(answer)[place])
        entries, left = _fit(products, np.arange(len(columns) - 1), len(columns) - 1)
        fits.append(_padded(mice, every, entries))
        steps.append(fits[-1] - relation)
        residuals.append(left)
        if np.abs(steps[-1]).max() < 1e-10 or (len(fits) > 2 and left > max(residuals[-3] / 2, ALIASED)):
            break
        mixing = np.linalg.lstsq(np.diff(steps, axis=0).T, steps[-1], 1e-10)[0]
        relation = fits[-1] - mixing @ np.diff(fits, axis=0)
    return fits[-1] if residuals[-1] <= ALIASED else None


def members_of(mice: MiceModel, relation: Floats) -> tuple[int, ...]:
    """The indices of the incomplete variables that a relation involves."""
    return tuple(
        place for place in range(len(mice.incomplete)) if np.abs(relation[mice.span(place)]).max() > TOLERANCE
    )


def extended(mice: MiceModel, found: Sequence[Floats]) -> Floats | None:
    """The known relations and those `found`, in echelon form from the last column. None if none is new."""
    known = [] if mice.relations is None else [*mice.relations]
    if not found:
        return None
    every = np.array([*known, *found])
    _, sizes, directions = np.linalg.svd(every / np.linalg.norm(every, axis=1, keepdims=True))
    basis, ends = directions[: np.count_nonzero(sizes > TOLERANCE)], list[int]()
    for column in reversed(range(mice.starts[-1])):
        if np.linalg.matrix_rank(basis[:, [*ends, column]], TOLERANCE) > len(ends):
            ends.append(column)
    relations = np.linalg.solve(basis[:, ends], basis)
    relations = np.where(np.abs(relations) > 1e-3 * TOLERANCE, relations, 0.0)
    relations = relations[np.array(ends) >= mice.starts[0]]
    return relations if len(relations) > len(known) else None


def constrained(mice: MiceModel, relations: Floats) -> MiceModel:
    """The MICE model under `relations`. Each one's last member is derived, so can't predict the others."""
    incomplete = list(mice.incomplete)
    for relation in relations:
        *earlier, last = members_of(mice, relation)
        for place in range(last):
            # To the rest, the relation's last column would add only the draws of the sweep before.
            columns = np.r_[mice.span(last)] if place in earlier else np.flatnonzero(relation)[-1:]
            pairs = incomplete[place].pairs
            incomplete[place] = replace(
                incomplete[place], pairs=pairs[:, ~np.isin(pairs, columns).any(axis=0)]
            )
    return replace(mice, incomplete=tuple(incomplete), relations=relations)
