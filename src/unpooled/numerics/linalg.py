"""Solving with information matrices, whose columns may differ hugely in scale or repeat each other."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
Mask: TypeAlias = NDArray[np.bool_]

# A column is aliased when earlier columns leave less than this share of its sum of squares.
ALIASED = 1e-11


def gram(x: Floats, weights: Floats) -> Floats:
    """x' diag(weights) x. Scaling by roots lets BLAS compute one triangle only."""
    if weights.min(initial=0) < 0:
        return (x.T * weights) @ x
    z = x.T * np.sqrt(weights)
    return z @ z.T


def cubes(x: Floats, weights: Floats) -> Floats:
    powers = np.abs(x)
    powers *= x
    return np.asarray(np.einsum("ij,ij,i->j", powers, x, weights))


def independent(information: Floats) -> Mask:
    """Which columns earlier ones don't determine. Of two that repeat each other the later goes, as in R."""
    keep: Mask = information.diagonal() != 0
    scaled, _ = _unit_diagonal(_among(information, keep))
    if _is_positive(scaled, ALIASED):
        return keep
    factor, pivots = np.zeros_like(scaled), np.zeros(len(scaled))
    for column, position in enumerate(np.flatnonzero(keep)):
        rest = scaled[column:, column] - factor[column:, :column] @ (factor[column] * pivots)[:column]
        keep[position] = abs(rest[0]) > ALIASED
        if keep[position]:
            factor[column:, column], pivots[column] = rest / rest[0], rest[0]
    return keep


def solve(information: Floats, right: Floats, active: Mask | None = None) -> Floats:
    """Solve on the active columns, and give zero for the rest.

    Away from an optimum an observed information may not be positive. Its eigenvalues' sizes are used then,
    which keeps a Newton step pointing downhill.
    """
    active = independent(information) if active is None else active
    scaled, scale = _unit_diagonal(_among(information, active))
    target = (right[active].T / scale).T
    if _is_positive(scaled, 1e-15):
        answer = np.linalg.solve(scaled, target)
    else:
        values, vectors = np.linalg.eigh(scaled)
        answer = (vectors / np.maximum(np.abs(values), 1e-14)) @ (vectors.T @ target)
    solution = np.zeros(right.shape)
    solution[active] = (answer.T / scale).T
    return solution


def inverse(information: Floats, active: Mask | None = None) -> Floats:
    return solve(information, np.eye(len(information)), active)


def _among(matrix: Floats, keep: Mask) -> Floats:
    return matrix if keep.all() else matrix[np.ix_(keep, keep)]


def _unit_diagonal(matrix: Floats) -> tuple[Floats, Floats]:
    scale = np.sqrt(np.maximum(np.abs(matrix.diagonal()), 1e-150))
    return matrix / scale / scale[:, None], scale


def _is_positive(matrix: Floats, least_pivot: float) -> bool:
    try:
        return bool(np.linalg.cholesky(matrix).diagonal().min(initial=1) ** 2 > least_pivot)
    except np.linalg.LinAlgError:
        return False
