"""Exact linear relations among the variables of an imputation, such as a difference or a nested category.

Left unseen, each member of one would be imputed from the others, which stalls the chain. And noise in the
draws would make an aliased column look estimable.

They are sought only in the sums of the unknowns' own models, each over all the rows that have that unknown.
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

# Rows beyond one for each column, which any fewer would fit by chance.
_SPARE_ROWS = 10
# A fit is close if the other unknowns divide its residual by this. A sweep shrinks the residual by the share
# of rows that have every member, so for the sweeps to get this far, that share must be a tenth or so.
_CLOSE, _LEAST_SHARE = 3, 0.1
_MOST_TRIALS = 20


def exact_relations(chain: MiceModel, answer: Floats, counts: Counts) -> list[Floats]:
    """Those in a model's sums that involve its own unknown. Any other may be an accident of its rows.

    One shows here, however the gaps are filled, if it has a member that is missing whenever another is.
    """
    found = []
    for place, sums in enumerate(chain.unpacked(answer)):
        columns, products = _products(chain, place, sums)
        if sums.n >= len(columns) + max(_SPARE_ROWS, counts.min_cell):
            spread = [_over_chain(chain, columns, each) for each in relations_in(products)]
            found += [each for each in spread if place in members_of(chain, each)]
    return found


def closing_relations(start: Impute, answer: Floats, counts: Counts) -> Analysis[list[Floats]]:
    """The others, on which the sweeps close in without getting there. `answer` is that of a late sweep."""
    chain, trials = start.chain, []
    sums = chain.unpacked(answer)
    shares = np.array([each.n for each in sums]) / counts.used.sum()
    for place, own in enumerate(sums):
        for columns, relation in _close_fits(chain, place, *_products(chain, place, own)):
            # The rows that have every member are not counted, as that too would tell of a few patients.
            others = [each for each in members_of(chain, relation) if each != place]
            whole = own.n * max(shares[others].prod(), _LEAST_SHARE)
            if whole >= len(columns) + max(_SPARE_ROWS, counts.min_cell):
                trials.append(_refined(start, place, columns, relation))
    return [each for each in (yield from gather(trials)) if each is not None]


def _products(chain: MiceModel, place: int, sums: ModelSums) -> tuple[Codes, Floats]:
    """A model's plain predictors and then its unknown, as the chain's columns, and their X'X.

    A category's sums must be those at a mode of 0, where all of its levels have one chance.
    """
    unknown, size = chain.incomplete[place], chain.incomplete[place].pairs.shape[1]
    inner, cross_fitted = sums.information[:size, :size], sums.score.reshape(unknown.width, size)
    own = np.array([[sums.squares]])
    if not unknown.is_normal:
        chance = 1 / (unknown.width + 1)
        inner = inner / (chance * (1 - chance))
        cross_fitted = cross_fitted + chance * inner[0]
        # These are counts, and rounding would make a level that nobody has look like one that somebody has.
        own = np.diag(cross_fitted[:, 0].round())
    left, right = unknown.pairs
    plain = (left == 0) & ((right < chain.known.width) | (right >= chain.starts[0]))
    products = np.block(
        [[inner[np.ix_(plain, plain)], cross_fitted[:, plain].T], [cross_fitted[:, plain], own]]
    )
    return np.r_[right[plain], chain.span(place)], products


def _over_chain(chain: MiceModel, columns: Codes, entries: Floats) -> Floats:
    relation = np.zeros(chain.starts[-1])
    relation[columns] = entries
    return relation


def _fit(products: Floats, predictors: Codes, target: int) -> tuple[Floats, float]:
    """A regression as a relation, and the share of the target's sum of squares that it leaves."""
    relation = np.zeros(len(products))
    relation[predictors] = -solve(products[np.ix_(predictors, predictors)], products[predictors, target])
    relation[target] = 1
    return relation, max(relation @ products @ relation / products[target, target], ALIASED)


def _close_fits(
    chain: MiceModel, place: int, columns: Codes, products: Floats
) -> Iterator[tuple[Codes, Floats]]:
    """Each close fit of an unknown's columns: its predictors and then that column, and its relation."""
    owners = np.searchsorted(chain.starts, columns, "right") - 1
    for target in np.flatnonzero((owners == place) & independent(products)).tolist():
        used = np.arange(target)
        relation, left = _fit(products, used, target)
        if _fit(products, used[np.isin(owners[used], (-1, place))], target)[1] < _CLOSE * left:
            continue
        for other in sorted({*owners.tolist()} - {-1, place}, reverse=True):
            fewer = used[owners[used] != other]
            if (trial := _fit(products, fewer, target))[1] < 2 * left:
                used, relation = fewer, trial[0]
        yield columns[np.r_[used, target]], _over_chain(chain, columns, relation)


def _refined(start: Impute, place: int, columns: Codes, relation: Floats) -> Analysis[Floats | None]:
    """The exact relation near a close fit, if there is one.

    The gaps are filled to meet the fit, which is then made again. Anderson's mixing speeds that up.
    """
    chain = start.chain
    own = np.setdiff1d(columns, np.r_[chain.span(place)])
    incomplete = tuple(
        replace(unknown, pairs=np.array([0 * own, own]) if at == place else np.zeros((2, 1), int))
        for at, unknown in enumerate(chain.incomplete)
    )
    size = sum(each.size for each in incomplete)
    start = replace(start, sweeps=np.zeros((1, size + len(incomplete))), modes=np.zeros(size))
    fits, steps, residuals = list[Floats](), list[Floats](), list[float]()
    for _ in range(_MOST_TRIALS):
        chain = replace(chain, incomplete=incomplete, relations=relation[None])
        answer = yield from ask(replace(start, chain=chain))
        every, products = _products(chain, place, chain.unpacked(answer)[place])
        entries, left = _fit(products, np.arange(len(columns) - 1), len(columns) - 1)
        fits.append(_over_chain(chain, every, entries))
        steps.append(fits[-1] - relation)
        residuals.append(left)
        if np.abs(steps[-1]).max() < 1e-10 or (len(fits) > 2 and left > max(residuals[-3] / 2, ALIASED)):
            break
        mixing = np.linalg.lstsq(np.diff(steps, axis=0).T, steps[-1], 1e-10)[0]
        relation = fits[-1] - mixing @ np.diff(fits, axis=0)
    return fits[-1] if residuals[-1] <= ALIASED else None


def members_of(chain: MiceModel, relation: Floats) -> tuple[int, ...]:
    """The unknowns that a relation involves."""
    return tuple(
        place
        for place in range(len(chain.incomplete))
        if np.abs(relation[chain.span(place)]).max() > TOLERANCE
    )


def extended(chain: MiceModel, found: Sequence[Floats]) -> Floats | None:
    """The chain's relations and those found, each ending at a column of its own. None if none is new."""
    known = [] if chain.relations is None else [*chain.relations]
    if not found:
        return None
    every = np.array([*known, *found])
    _, sizes, directions = np.linalg.svd(every / np.linalg.norm(every, axis=1, keepdims=True))
    basis, ends = directions[: np.count_nonzero(sizes > TOLERANCE)], list[int]()
    for column in reversed(range(chain.starts[-1])):
        ends += [column] * bool(np.linalg.matrix_rank(basis[:, [*ends, column]], TOLERANCE) > len(ends))
    relations = np.linalg.solve(basis[:, ends], basis)
    relations = np.where(np.abs(relations) > 1e-3 * TOLERANCE, relations, 0.0)
    relations = relations[np.array(ends) >= chain.starts[0]]
    return relations if len(relations) > len(known) else None


def constrained(chain: MiceModel, relations: Floats) -> MiceModel:
    """The chain with its relations. The last member of each follows the others, and so can't predict them."""
    incomplete = list(chain.incomplete)
    for relation in relations:
        *earlier, last = members_of(chain, relation)
        for place in range(last):
            # To the rest, the relation's last column would add only the draws of the sweep before.
            columns = np.r_[chain.span(last)] if place in earlier else np.flatnonzero(relation)[-1:]
            pairs = incomplete[place].pairs
            incomplete[place] = replace(
                incomplete[place], pairs=pairs[:, ~np.isin(pairs, columns).any(axis=0)]
            )
    return replace(chain, incomplete=tuple(incomplete), relations=relations)
