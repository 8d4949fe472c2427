"""A sandwich that leans on the model where few rows inform the fit. It serves any likelihood.

A row with leverage h keeps only 1 - h of its variance in its residual, and is like one of 1 / h rows that
estimate a mean, on (1 - h) / h degrees of freedom. Those are pooled with k more, at the variance that the
model gives it. With its score s, the root r of its information and a dispersion d, it adds

    (s s' + k h d r r') / (1 - h + k h)

to the meat. That is unbiased under the model. It is HC0 at h = 0, and the quasi-likelihood's at h = 1.

A weight w may be a precision, as r r' takes it to be, or a sampling weight, which makes the variance w r r'.
Each reading has its own dispersion, and in each direction the larger variance is used.
"""

from collections.abc import Callable

import numpy as np

from unpooled.numerics.linalg import Floats, gram

_LENT_DF = 5


def leverages(roots: Floats, inverse: Floats) -> Floats:
    """The `inverse` of the information may be that of a nearby fit."""
    return np.asarray(np.einsum("ij,ij->i", roots @ inverse, roots))


def sandwich_sums(
    scores: Floats,
    roots: Floats,
    leverage: Floats,
    weights: Floats | None = None,
    outer: Callable[[Floats, Floats], Floats] = gram,
) -> tuple[Floats, Floats]:
    """Matrices and totals that add over rows: one of each for the scores, and for each reading of the model.

    `scores` and `roots` have a row for each patient, and include the `weights`. `outer` sums their outer
    products, each times a factor. They may be in terms of linear predictors, if it brings in the columns.
    The dispersion compares their squared lengths, so their own columns should be of like scale.
    """
    h = np.clip(leverage, 0, 1)
    own = 1 / (1 - h + _LENT_DF * h)
    readings = [np.ones(len(h)), *([] if weights is None else [weights])]
    products = [outer(scores, own), *(outer(roots, _LENT_DF * h * own * each) for each in readings)]
    kept = (1 - h) * (roots**2).sum(axis=1).real
    return np.array(products), np.array([(scores**2).sum(), *(kept @ each for each in readings)])


def shrunk_sandwich(
    products: Floats, totals: Floats, inverse: Floats, residual_df: float, least: float = 0.0
) -> tuple[Floats, float]:
    """The covariance and its degrees of freedom, from `sandwich_sums` and the information's `inverse`.

    The dispersion is at `least` a known value, such as 1 for counts. Only its excess over that is estimated,
    so Satterthwaite's rule raises the degrees of freedom.
    """
    dispersions = np.maximum(totals[0] / np.maximum(totals[1:], 1e-300), least)
    lent, *others = dispersions[:, None, None] * products[1:]
    covariance = inverse @ (products[0] + lent) @ inverse
    for other in others:
        covariance += _excess(other - lent, inverse)
    estimated = 1 - least / dispersions[0] if least else 1.0
    return covariance, float(residual_df / estimated**2) if estimated else np.inf


def _excess(difference: Floats, inverse: Floats) -> Floats:
    """What the positive part of a difference between meats adds to the covariance, in any coordinates."""
    scale = np.sqrt(np.maximum(inverse.diagonal(), 1e-300))
    values, vectors = np.linalg.eigh(inverse / scale / scale[:, None])
    whiten = scale[:, None] * vectors * np.sqrt(np.maximum(values, 0))
    sizes, axes = np.linalg.eigh(whiten.T @ difference @ whiten)
    return gram((whiten @ axes).T, np.maximum(sizes, 0))
