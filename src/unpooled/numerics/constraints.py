"""Exact linear relations among variables, such as total = a + b, which imputed values must also satisfy.

Each row of `relations` is one constraint, so that `relations @ x = 0`. `x` has a row for each variable and a
column for each patient. `free` marks the entries that may change, which are imputed ones.
"""

from collections.abc import Iterator

import numpy as np

from unpooled.numerics.linalg import Floats, Mask, independent, solve

# Entries are standardised, so anything smaller is rounding.
TOLERANCE = 1e-5


def relations_in(products: Floats) -> Floats:
    """A basis of the null space of X, from X'X.

    Each column that is collinear with earlier ones gives a row r with X r = 0, whose last nonzero entry is a
    1 at that column.
    """
    kept = independent(products)
    relations = (np.eye(len(kept)) - solve(products, products, kept).T)[~kept]
    return np.where(np.abs(relations) > 1e-3 * TOLERANCE, relations, 0.0)


def _patterns(relations: Floats, free: Mask) -> Iterator[tuple[Mask, Mask]]:
    """Group patients by missingness pattern. Yields each pattern's free variables, and its patients."""
    involved = relations.any(axis=0)
    patterns, members = np.unique(free[involved], axis=1, return_inverse=True)
    for place, pattern in enumerate(patterns.T):
        entries = np.zeros(len(free), bool)
        entries[involved] = pattern
        yield entries, members.ravel() == place


def violations(relations: Floats, x: Floats, free: Mask) -> Floats:
    """For each patient, the least norm of `relations @ x` that any choice of the `free` entries can reach."""
    return np.asarray(np.linalg.norm(relations @ adjusted(relations, x, free), axis=0))


def adjusted(relations: Floats, x: Floats, free: Mask) -> Floats:
    """Project `x` onto the constraints, changing only its `free` entries.

    With R for `relations`, the change is -pinv(R[:, free]) R x: the least-squares solution of least norm.
    """
    x = x.copy()
    for entries, columns in _patterns(relations, free):
        undo = np.linalg.pinv(relations[:, entries], 1e-8)
        x[np.ix_(entries, columns)] -= undo @ (relations @ x[:, columns])
    return x
