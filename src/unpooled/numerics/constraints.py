"""Linear constraints `relations @ x = 0` on the columns of `x`, some of whose entries may be changed."""

from collections.abc import Iterator

import numpy as np

from unpooled.numerics.linalg import Floats, Mask, independent, solve

# Entries are standardised, so anything smaller is rounding.
TOLERANCE = 1e-5


def relations_in(products: Floats) -> Floats:
    """From X'X, a row `r` with X r = 0 for each column that earlier ones determine. It ends in a 1 there."""
    kept = independent(products)
    relations = (np.eye(len(kept)) - solve(products, products, kept).T)[~kept]
    return np.where(np.abs(relations) > 1e-3 * TOLERANCE, relations, 0.0)


def _patterns(relations: Floats, free: Mask) -> Iterator[tuple[Mask, Mask]]:
    """Each pattern of free entries that the relations involve, and the columns of `x` that have it."""
    involved = relations.any(axis=0)
    patterns, members = np.unique(free[involved], axis=1, return_inverse=True)
    for place, pattern in enumerate(patterns.T):
        entries = np.zeros(len(free), bool)
        entries[involved] = pattern
        yield entries, members.ravel() == place


def violations(relations: Floats, x: Floats, free: Mask) -> Floats:
    """How far each column of `x` is from meeting the relations, however its `free` entries are chosen."""
    return np.asarray(np.linalg.norm(relations @ adjusted(relations, x, free), axis=0))


def adjusted(relations: Floats, x: Floats, free: Mask) -> Floats:
    """`x` after the least change to its `free` entries that meets the relations, or comes nearest to that."""
    x = x.copy()
    for entries, columns in _patterns(relations, free):
        undo = np.linalg.pinv(relations[:, entries], 1e-8)
        x[np.ix_(entries, columns)] -= undo @ (relations @ x[:, columns])
    return x
