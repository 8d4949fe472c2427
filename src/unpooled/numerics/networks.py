"""Feed-forward neural networks with tanh units. With no hidden layer, a network is a linear model.

`widths` are the sizes of the layers, from input to output. `theta` is all the weights in one vector.

A row's gradient for a layer is an outer product u v', whose norm is |u| |v|. Differential privacy needs each
row's gradient clipped, and keeping u and v apart does that without storing a gradient for each row.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from unpooled.numerics.linalg import Floats

Factors: TypeAlias = list[tuple[Floats, Floats]]
"""A vector for each row: the outer products of these pairs' rows, flattened and laid end to end."""


def shapes(widths: Sequence[int]) -> list[tuple[int, int]]:
    """Each weight matrix's (outputs, inputs). Later layers add a bias, and the first has the intercept."""
    return [(after, before + bool(place)) for place, (before, after) in enumerate(pairwise(widths))]


def layers(widths: Sequence[int], theta: Floats) -> list[Floats]:
    """Split `theta` into the weight matrices. It is one vector, or has a vector for each row of data."""
    found, start = [], 0
    for outputs, inputs in shapes(widths):
        found.append(theta[..., start : start + outputs * inputs].reshape(*theta.shape[:-1], outputs, inputs))
        start += outputs * inputs
    return found


def initial(widths: Sequence[int], rng: np.random.Generator) -> Floats:
    """Starting weights: N(0, 1 / inputs) in the hidden layers, and 0 in the output layer."""
    *hidden, last = shapes(widths)
    return np.concatenate(
        [*(rng.normal(0, shape[1] ** -0.5, shape).ravel() for shape in hidden), np.zeros(last).ravel()]
    )


def forward(weights: Sequence[Floats], x: Floats) -> list[Floats]:
    """The forward pass: each layer's input, and then the output on the scale of the linear predictor."""
    values = [x]
    for layer in weights[:-1]:
        values.append(np.c_[np.ones(len(x)), np.tanh(_apply(layer, values[-1]))])
    return [*values, _apply(weights[-1], values[-1])]


def backward(weights: Sequence[Floats], values: Sequence[Floats], slope: Floats) -> Factors:
    """Backpropagation: each row's gradient of the loss.

    `values` is from `forward`, and `slope` is the derivative of each row's loss with respect to its outputs.
    """
    factors = [(slope, values[-2])]
    for place in range(len(weights) - 1, 0, -1):
        slope = _apply(weights[place].swapaxes(-1, -2), slope)[:, 1:] * (1 - values[place][:, 1:] ** 2)
        factors.insert(0, (slope, values[place - 1]))
    return factors


def _apply(layer: Floats, x: Floats) -> Floats:
    return np.asarray(x @ layer.T if layer.ndim == 2 else np.einsum("noi,ni->no", layer, x))


def squares(x: Floats) -> Floats:
    """Each row's sum of squares."""
    return np.asarray(np.einsum("ij,ij->i", x, x))


def norms(factors: Factors) -> Floats:
    """The Euclidean norm of each row's gradient."""
    return np.asarray(np.sqrt(sum(squares(left) * squares(right) for left, right in factors)))


def summed(factors: Factors, weights: Floats | None = None) -> Floats:
    """The sum of the rows' gradients, weighted if `weights` is given."""
    return np.concatenate(
        [((left.T if weights is None else left.T * weights) @ right).ravel() for left, right in factors]
    )


def formed(factors: Factors) -> Floats:
    """The gradients written out as a matrix, rows by parameters."""
    parts = [
        (left[:, :, None] * right[:, None]).reshape(len(left), left.shape[1] * right.shape[1])
        for left, right in factors
    ]
    return np.hstack(parts)
