"""Dense networks with tanh units. With no hidden layer, one is a linear model.

A row's gradient for a layer is the outer product of two vectors. Keeping those apart gives each row's norm,
and the sum of clipped gradients, without ever forming a row's gradient.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from unpooled.numerics.linalg import Floats

Factors: TypeAlias = list[tuple[Floats, Floats]]
"""A vector for each row: the outer products of these pairs' rows, flattened and laid end to end."""


def shapes(widths: Sequence[int]) -> list[tuple[int, int]]:
    """Each layer's outputs and inputs. A first input is a constant: the design's intercept, or a bias."""
    return [(after, before + bool(place)) for place, (before, after) in enumerate(pairwise(widths))]


def layers(widths: Sequence[int], theta: Floats) -> list[Floats]:
    """`theta` is one set of weights, or one for each row."""
    found, start = [], 0
    for outputs, inputs in shapes(widths):
        found.append(theta[..., start : start + outputs * inputs].reshape(*theta.shape[:-1], outputs, inputs))
        start += outputs * inputs
    return found


def initial(widths: Sequence[int], rng: np.random.Generator) -> Floats:
    *hidden, last = shapes(widths)
    return np.concatenate(
        [*(rng.normal(0, shape[1] ** -0.5, shape).ravel() for shape in hidden), np.zeros(last).ravel()]
    )


def forward(weights: Sequence[Floats], x: Floats) -> list[Floats]:
    """Each layer's input, and then the output."""
    values = [x]
    for layer in weights[:-1]:
        values.append(np.c_[np.ones(len(x)), np.tanh(_apply(layer, values[-1]))])
    return [*values, _apply(weights[-1], values[-1])]


def backward(weights: Sequence[Floats], values: Sequence[Floats], slope: Floats) -> Factors:
    """`slope` is the loss's, in each row's outputs."""
    factors = [(slope, values[-2])]
    for place in range(len(weights) - 1, 0, -1):
        slope = _apply(weights[place].swapaxes(-1, -2), slope)[:, 1:] * (1 - values[place][:, 1:] ** 2)
        factors.insert(0, (slope, values[place - 1]))
    return factors


def _apply(layer: Floats, x: Floats) -> Floats:
    return np.asarray(x @ layer.T if layer.ndim == 2 else np.einsum("noi,ni->no", layer, x))


def squares(x: Floats) -> Floats:
    return np.asarray(np.einsum("ij,ij->i", x, x))


def norms(factors: Factors) -> Floats:
    return np.asarray(np.sqrt(sum(squares(left) * squares(right) for left, right in factors)))


def summed(factors: Factors, weights: Floats | None = None) -> Floats:
    return np.concatenate(
        [((left.T if weights is None else left.T * weights) @ right).ravel() for left, right in factors]
    )


def formed(factors: Factors) -> Floats:
    parts = [
        (left[:, :, None] * right[:, None]).reshape(len(left), left.shape[1] * right.shape[1])
        for left, right in factors
    ]
    return np.hstack(parts)
