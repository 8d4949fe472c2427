"""A matrix of some dense columns and some categories, whose indicators are never written out."""

from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from unpooled.numerics.linalg import Floats, cubes

Places = NDArray[np.intp]


class Coded:
    """Of the dense columns and then every level of each category, `places` picks the matrix's columns."""

    def __init__(self, dense: Floats, codes: list[Places], levels: list[int], places: Places) -> None:
        from scipy.sparse import csc_array

        self._dense, self._codes, self._levels, self._places = (
            np.ascontiguousarray(dense),
            codes,
            levels,
            places,
        )
        self._edges = np.cumsum([dense.shape[1], *levels])
        rows = np.transpose(
            [each + start - dense.shape[1] for each, start in zip(codes, self._edges, strict=False)]
        )
        starts = np.arange(0, rows.size + 1, len(codes))
        self._levels_by_row = csc_array((np.ones(rows.size), rows.ravel(), starts), (sum(levels), len(dense)))

    def times(self, coefficients: Floats) -> Floats:
        spread = np.zeros(self._edges[-1])
        spread[self._places] = coefficients
        dense, *levels = np.split(spread, self._edges[:-1])
        return np.asarray(
            self._dense @ dense + sum(each[codes] for each, codes in zip(levels, self._codes, strict=True))
        )

    def cubes(self, weights: Floats) -> Floats:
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
        """x' values, and x' diag(weights) x."""
        x, width, edges = self._dense, self._edges[0], self._edges
        weighted = np.empty((len(x), width + 2))
        np.multiply(x, weights[:, None], out=weighted[:, :-2])
        weighted[:, -2], weighted[:, -1] = values, weights
        summed = np.asarray(self._levels_by_row @ weighted)
        matrix = np.diag(np.r_[np.zeros(width), summed[:, -1]])
        matrix[:width, :width], matrix[width:, :width], matrix[:width, width:] = (
            x.T @ weighted[:, :-2],
            summed[:, :-2],
            summed[:, :-2].T,
        )
        for a, b in combinations(range(len(self._codes)), 2):
            rows, columns = self._levels[a], self._levels[b]
            table = np.bincount(self._codes[a] * columns + self._codes[b], weights, rows * columns).reshape(
                rows, columns
            )
            matrix[edges[a] : edges[a + 1], edges[b] : edges[b + 1]] = table
            matrix[edges[b] : edges[b + 1], edges[a] : edges[a + 1]] = table.T
        return np.r_[values @ x, summed[:, -2]][self._places], matrix.take(self._places, 0).take(
            self._places, 1
        )
