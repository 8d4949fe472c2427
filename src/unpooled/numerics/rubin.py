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
    """`df` is what the estimates would have had with no value missing."""
    estimates = np.asarray(values, float)
    count, mean = len(estimates), estimates.mean(axis=0)
    between = (estimates - mean).T @ (estimates - mean) * (1 + 1 / count) / max(count - 1, 1)
    total = np.mean(np.asarray(covariances, float), axis=0) + between
    share = np.diag(between) / np.maximum(np.diag(total), 1e-300)
    with np.errstate(divide="ignore", over="ignore"):
        return Pooled(
            mean, total, 1 / (share**2 / max(count - 1, 1) + (1 - share) ** 2 / np.asarray(df, float)), share
        )
