"""A design matrix that stores its many-level categories as integer codes, in place of dummy columns."""

from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from unpooled.numerics.linalg import Floats, cubes

Places = NDArray[np.intp]


class Coded:
    """X = [dense, Z_1, ..., Z_m][:, places], where Z_j has an indicator for every level of category j.

    `codes[j]` is each row's level, and `levels[j]` is the number of levels. `places` drops the reference
    levels, and puts the columns in the design's order.

    Z_j b is a look-up, Z_j' W dense is a sum by level, and Z_j' W Z_k is a weighted cross-tabulation. So a
    pass over the rows costs no more with more levels. tabmat's SplitMatrix and sparse products do the same
    job more slowly in blocks of this size: see docs/speed.md.
    """

    def __init__(self, dense: Floats, codes: list[Places], levels: list[int], places: Places) -> None:
        from scipy.sparse import csc_array

        self._dense = np.ascontiguousarray(dense)
        self._codes = codes
        self._levels = levels
        self._places = places
        # Category j has the columns from edges[j] to edges[j + 1].
        self._edges = np.cumsum([dense.shape[1], *levels])
        rows = np.transpose(
            [each + start - dense.shape[1] for each, start in zip(codes, self._edges, strict=False)]
        )
        starts = np.arange(0, rows.size + 1, len(codes))
        # [Z_1, ..., Z_m] transposed, which sums whatever it multiplies by level.
        self._levels_by_row = csc_array((np.ones(rows.size), rows.ravel(), starts), (sum(levels), len(dense)))

    def times(self, coefficients: Floats) -> Floats:
        """The linear predictor, X b."""
        spread = np.zeros(self._edges[-1])
        spread[self._places] = coefficients
        dense, *levels = np.split(spread, self._edges[:-1])
        return np.asarray(
            self._dense @ dense + sum(each[codes] for each, codes in zip(levels, self._codes, strict=True))
        )

    def cubes(self, weights: Floats) -> Floats:
        """For each column, the sum of w |x|^3. For an indicator, that is its level's total weight."""
        return np.asarray(np.r_[cubes(self._dense, weights), self._levels_by_row @ weights][self._places])

    def forms(self, matrix: Floats) -> Floats:
        """x' matrix x for each row x, under a symmetric matrix."""
        x, width, spread = self._dense, self._edges[0], np.zeros((self._edges[-1],) * 2)
        spread[np.ix_(self._places, self._places)] = matrix
        levels = [each + start for each, start in zip(self._codes, self._edges, strict=False)]
        turned = x @ spread[:width, :width] + 2 * (self._levels_by_row.T @ spread[width:, :width])
        return np.asarray(
            np.einsum("ij,ij->i", turned, x) + sum(spread[a, b] for a in levels for b in levels)
        )

    def products(self, values: Floats, weights: Floats) -> tuple[Floats, Floats]:
        """X' values and X' diag(weights) X, which for a GLM are the score and the information."""
        x, width, edges = self._dense, self._edges[0], self._edges
        # One sparse product sums all of W dense, the values and the weights by level.
        weighted = np.empty((len(x), width + 2))
        np.multiply(x, weights[:, None], out=weighted[:, :-2])
        weighted[:, -2], weighted[:, -1] = values, weights
        summed = np.asarray(self._levels_by_row @ weighted)
        vector = np.r_[values @ x, summed[:, -2]]
        matrix = np.diag(np.r_[np.zeros(width), summed[:, -1]])
        matrix[:width, :width] = x.T @ weighted[:, :-2]
        matrix[width:, :width] = summed[:, :-2]
        matrix[:width, width:] = summed[:, :-2].T
        for a, b in combinations(range(len(self._codes)), 2):
            rows, columns = self._levels[a], self._levels[b]
            cells = self._codes[a] * columns + self._codes[b]
            table = np.bincount(cells, weights, rows * columns).reshape(rows, columns)
            matrix[edges[a] : edges[a + 1], edges[b] : edges[b + 1]] = table
            matrix[edges[b] : edges[b + 1], edges[a] : edges[a + 1]] = table.T
        return vector[self._places], matrix.take(self._places, 0).take(self._places, 1)
