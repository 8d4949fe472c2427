"""Regression trees for gradient boosting and random forests, grown from histograms that add across sites.

A histogram sums the rows' scores, curvatures (Fisher weights) and counts by node, covariate and bin. That is
enough to choose every split at one depth, so trees grow by one level a round.

A tree is stored as a complete binary tree, level by level: each node has a covariate in `columns` and a cut
point in `cuts`. A node that does not split sends every row left.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unpooled.numerics.linalg import Floats

Places = NDArray[np.intp]

# A histogram merges fine bins this many at a time, from a start that shifts. So cuts are fine, and sums few.
BINS, MERGED = 24, 8
_FINE = (BINS - 1) * MERGED
# The sums in each bin. The last counts the ones of a binary outcome, where a cell rule needs them.
SCORE, CURVATURE, ROWS, ONES = range(4)


def binned(x: Floats) -> Places:
    """The bin of each standardised value, as covariates by rows.

    Bins are equally spaced in arcsinh(x), so they widen in the tails. They are fixed in advance, so no cut
    point is a patient's value.
    """
    return np.ascontiguousarray(np.clip(np.rint(_FINE / 4 * np.arcsinh(x.T)) + _FINE // 2, 0, _FINE), np.intp)


def descend(bins: Places, columns: Places, cuts: Places, depth: int, tree: Places) -> Places:
    """The node that each row reaches at a depth, from 0 to 2^depth - 1. `tree` is the tree it follows."""
    rows, first = np.arange(bins.shape[1]), tree * columns.shape[-1]
    node = np.zeros(np.broadcast_shapes(tree.shape, rows.shape), np.intp)
    for level in range(depth):
        place = first + (2**level - 1) + node
        node = 2 * node + (bins[columns.ravel()[place], rows] > cuts.ravel()[place])
    return node


def histograms(bins: Places, shift: int, node: Places, nodes: int, values: Floats) -> Floats:
    """Sum each of the `values` by node, covariate and merged bin. Nodes from `nodes` up are left out.

    `node` has a row for each tree, and `bins` may have its own covariates for each. `shift` moves the edges
    of the merged bins.
    """
    width = bins.shape[-2]
    cells = (node[:, None] * width + np.arange(width)[:, None]) * BINS + (bins + shift) // MERGED
    size = nodes * width * BINS
    sums = [
        np.bincount(cells.ravel(), np.broadcast_to(each, cells.shape).ravel(), size)[:size] for each in values
    ]
    return np.array(sums, float).reshape(len(values), nodes, width, BINS)


class Splits(NamedTuple):
    """Each node's covariate and cut point, and the `sums` of its children, left and right in turn."""

    columns: Places
    cuts: Places
    sums: Floats


def best_splits(sums: Floats, shift: int, least_rows: int, min_cell: int, ridge: float) -> Splits:
    """For each node, the split that maximises G_L^2 / (H_L + ridge) + G_R^2 / (H_R + ridge), as in XGBoost.

    G and H are the sums of the scores and curvatures in the left and right child. Each child needs
    `least_rows` rows. With a binary outcome, its counts of events and of non-events must each be 0 or at
    least `min_cell`.
    """
    left = sums.cumsum(axis=-1)
    sides = np.stack([left, left[..., -1:] - left], axis=1)
    allowed = (sides[ROWS] >= least_rows).all(axis=0)
    if len(sums) > ONES:
        for cell in (sides[ONES], sides[ROWS] - sides[ONES]):
            allowed &= ((cell == 0) | (cell >= min_cell)).all(axis=0)
    gains = (sides[SCORE] ** 2 / (sides[CURVATURE] + ridge)).sum(axis=0)
    gains = np.where(allowed, gains, -1).reshape(len(allowed), -1)
    best = gains.max(axis=1, keepdims=True)
    # Of splits that tie but for rounding, the first is taken, so that every transport grows the same tree.
    columns, cuts = np.divmod((gains >= best - 1e-9 * np.abs(best)).argmax(axis=1), BINS)
    cuts[best[:, 0] < 0] = BINS - 1
    children = sides[:, :, np.arange(len(cuts)), columns, cuts].transpose(0, 2, 1)
    return Splits(columns, (cuts + 1) * MERGED - 1 - shift, children.reshape(len(sums), -1))
