"""Rubin's rules, for pooling estimates from several imputations."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from unpooled.numerics.linalg import Floats


class Pooled(NamedTuple):
    """`missing` is the share of each variance that is due to the missing values."""

    values: Floats
    covariance: Floats
    df: Floats
    missing: Floats


def rubin(values: ArrayLike, covariances: ArrayLike, df: ArrayLike = np.inf) -> Pooled:
    """`df` is what the estimates would have had with no value missing.

    The degrees of freedom are Barnard and Rubin's (1999), which never exceed that. With m imputations and a
    share L of the variance due to them, they are 1 / (1 / old + 1 / observed), where old = (m - 1) / L^2 and
    observed = (1 - L) df (df + 1) / (df + 3).
    """
    estimates, complete = np.asarray(values, float), np.asarray(df, float)
    count, mean = len(estimates), estimates.mean(axis=0)
    within = np.mean(np.asarray(covariances, float), axis=0)
    if count == 1:  # Nothing was imputed.
        return Pooled(mean, within, np.full(len(mean), complete), np.zeros(len(mean)))
    between = (estimates - mean).T @ (estimates - mean) * (1 + 1 / count) / (count - 1)
    total = within + between
    share = np.diag(between) / np.maximum(np.diag(total), 1e-300)
    observed = np.maximum(1 - share, 1e-12) * complete * (1 - 2 / (complete + 3))
    with np.errstate(divide="ignore", over="ignore"):
        return Pooled(mean, total, 1 / (share**2 / (count - 1) + 1 / observed), share)
