"""Pooling estimates: Rubin's rules, meta-analysis, and errors widened by an alternative estimate."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from unpooled.estimation.estimates import Estimates
from unpooled.formula.values import Floats
from unpooled.numerics.clusters import satterthwaite
from unpooled.numerics.student import wald_p


def rubin(parts: Sequence[Estimates]) -> Estimates:
    """Rubin's rules: the mean of m imputations' estimates, with variance within + (1 + 1 / m) between.

    The degrees of freedom are Barnard and Rubin's (1999), which never exceed the df of complete data. With a
    share L of the variance due to missing data, they are 1 / (1 / old + 1 / observed), where
    old = (m - 1) / L^2 and observed = (1 - L) df (df + 1) / (df + 3).
    """
    first, count = parts[0], len(parts)
    if count == 1:  # Nothing was imputed.
        return replace(first, missing_information=np.zeros(len(first.names)))
    values = np.array([each.values for each in parts])
    deviations = values - values.mean(axis=0)
    between = deviations.T @ deviations * (1 + 1 / count) / (count - 1)
    total = np.mean([each.covariance for each in parts], axis=0) + between
    share = between.diagonal() / np.maximum(total.diagonal(), 1e-300)
    observed = np.maximum(1 - share, 1e-12) * first.df * (1 - 2 / (first.df + 3))
    with np.errstate(divide="ignore", over="ignore"):
        df = 1 / (share**2 / (count - 1) + 1 / observed)
    return replace(first, values=values.mean(axis=0), covariance=total, df=df, missing_information=share)


def widened(parts: Sequence[Estimates]) -> Estimates:
    """The first estimates, with a covariance that allows for the second, an alternative estimate.

    Each variance is the larger of the two, plus the squared difference between the estimates.
    """
    own, alternative = parts
    gap = alternative.values - own.values
    excess = np.diag(np.maximum(alternative.variances - own.variances, 0))
    return replace(own, covariance=own.covariance + excess + np.outer(gap, gap))


@dataclass(frozen=True)
class Heterogeneity:
    """Cochran's Q with its p-value, I squared, and DerSimonian and Laird's between-site variance."""

    q: float
    p_value: float
    i_squared: float
    tau_squared: float

    @classmethod
    def of(cls, sites: Sequence[Estimates], place: int = 0) -> "Heterogeneity":
        """The heterogeneity between sites of the estimate at index `place`."""
        values = np.array([each.values[place] for each in sites])
        precisions = 1 / np.maximum([each.variances[place] for each in sites], 1e-100)
        if not (df := len(sites) - 1):
            return cls(0.0, 1.0, 0.0, 0.0)
        q = float(precisions @ (values - np.average(values, weights=precisions)) ** 2)
        excess = max(q - df, 0.0)
        scale = precisions.sum() - precisions @ precisions / precisions.sum()
        return cls(q, wald_p(q, df), excess / max(q, df), float(excess / scale) if scale > 0 else 0.0)


def meta_analysis(sites: Sequence[Estimates], weights: Floats, random: bool = False) -> Estimates:
    """The weighted mean of independent sites' estimates. With `random` effects, each also varies by tau^2."""
    first, shares = sites[0], weights / weights.sum()
    places = range(len(first.names))
    between = np.diag([Heterogeneity.of(sites, place).tau_squared if random else 0.0 for place in places])
    parts = np.array(
        [share**2 * (each.covariance + between) for share, each in zip(shares, sites, strict=True)]
    )
    found = Estimates.of(
        first.names, shares @ [each.values for each in sites], parts.sum(axis=0), ratio=first.ratio
    )
    if first.clusters is None:
        return found
    clusters, df = sum(each.clusters or 0 for each in sites), np.array([each.df for each in sites])
    pooled = [satterthwaite(parts[:, place, place], df[:, place], clusters) for place in places]
    return replace(found, df=np.array(pooled), clusters=clusters)
