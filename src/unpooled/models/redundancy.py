"""Exact linear relations among the variables of an imputation, such as a difference or a nested category.

Left unseen, each member of one would be imputed from the others, which stalls the chain. And noise in the
draws would make an aliased column look estimable.
"""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from unpooled.design.values import Floats
from unpooled.numerics.constraints import TOLERANCE, relations_in
from unpooled.queries.imputation import Chain, Impute
from unpooled.queries.rounds import Analysis, ask

Subset = tuple[int, ...]
"""Places among a chain's unknowns. Its rows are those that have a value of each."""

# Rows beyond one for each column, which any fewer would fit by chance.
_SPARE_ROWS = 10


def find_relations(start: Impute, min_cell: int) -> Analysis[Floats]:
    """Relations over the chain's columns, which hold in every row that has all of their own variables.

    One that shows among the complete rows may be an accident of those, so it is sought again in its own rows.
    """
    chain, found, seen = start.chain, [np.empty((0, start.chain.starts[-1]))], set[Subset]()
    pending = yield from _ample_subsets(start, min_cell)
    while pending:
        seen |= {*pending}
        products = yield from ask(replace(start, subsets=tuple(pending), products=True))
        smaller = set[Subset]()
        for subset, sums in zip(pending, products, strict=True):
            for relation in relations_in(sums):
                members = members_of(chain, relation)
                if members == subset:
                    found.append(relation[None])
                elif members and {*members} < {*subset}:  # Columns outside it were left at 0.
                    smaller.add(members)
        pending = sorted(smaller - seen)
    return np.concatenate(found)


def members_of(chain: Chain, relation: Floats) -> Subset:
    """The unknowns that a relation involves."""
    return tuple(
        place for place in range(len(chain.unknowns)) if np.abs(relation[chain.span(place)]).max() > TOLERANCE
    )


def _ample_subsets(start: Impute, min_cell: int) -> Analysis[list[Subset]]:
    """All the unknowns, if enough rows are complete. Else each, with as many as its rows allow, in order."""
    chain = start.chain
    places = range(len(chain.unknowns))

    def ample(subsets: Sequence[Subset]) -> Analysis[list[Subset]]:
        counts = yield from ask(replace(start, subsets=tuple(subsets)))
        widths = (chain.known.width + sum(chain.unknowns[place].width for place in each) for each in subsets)
        return [
            subset
            for subset, count, width in zip(subsets, counts, widths, strict=True)
            if count >= width + max(_SPARE_ROWS, min_cell)
        ]

    if complete := (yield from ample([tuple(places)])):
        return complete
    found = yield from ample([(*range(first), last) for last in places for first in range(last + 1)])
    return [each for each in found if not any({*each} < {*other} for other in found)]


def constrained(chain: Chain, relations: Floats) -> Chain:
    """The chain with its relations. The last member of each follows the others, and so can't predict them."""
    unknowns = list(chain.unknowns)
    for *earlier, last in {members_of(chain, relation) for relation in relations}:
        columns = np.arange(chain.starts[-1])[chain.span(last)]
        for place in earlier:
            pairs = unknowns[place].pairs
            unknowns[place] = replace(unknowns[place], pairs=pairs[:, ~np.isin(pairs, columns).any(axis=0)])
    return replace(chain, unknowns=tuple(unknowns), relations=relations)
