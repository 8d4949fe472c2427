"""Designs for the closer looks: curved models, missing values, clusters, and effects that vary."""

import numpy as np
import polars as pl

from unpooled.numerics.families import expit
from unpooled.numerics.linalg import Floats
from unpooled.simulation.designs import Simulated

_CENTRES = np.array([0.4, 0.0, -0.4])


def _patients(rng: np.random.Generator, n: int, columns: int) -> tuple[np.ndarray, Floats]:
    """Three sites of about one size, whose first covariate has the means 0.4, 0 and -0.4."""
    site, x = rng.integers(3, size=n), rng.standard_normal((columns, n))
    x[0] += _CENTRES[site]
    return site, x


def _study(
    site: np.ndarray, treated: np.ndarray, y: Floats, x: Floats, effect: float, **more: np.ndarray
) -> Simulated:
    covariates = {f"x{place + 1}": column for place, column in enumerate(x)}
    rows = pl.DataFrame({"site": site + 1, "treated": treated, "y": y, **covariates, **more})
    return Simulated(rows, list(covariates), effect)


def curved(seed: int, n: int = 3000, confounding: float = 0.35) -> Simulated:
    """Treatment and outcome share a fold, a threshold and an interaction, so every linear model is wrong."""
    rng = np.random.default_rng(seed)
    site, x = _patients(rng, n, 4)
    shape = np.abs(x[0]) - 0.8 + 0.8 * (np.abs(x[1]) < 0.7) - 0.4 + 0.8 * ((x[1] > 0) * (x[2] > 0) - 0.25)
    treated = rng.random(n) < expit(confounding * shape + 0.3 * (site - 1) * x[3])
    return _study(
        site, treated, shape + 0.5 * x[3] + treated * (1 + 0.5 * x[2]) + rng.standard_normal(n), x, 1.0
    )


def gappy(seed: int, n: int = 1500, unrecorded: bool = False) -> Simulated:
    """x1 and the binary x3 are missing at random, by outcome and arm, which biases complete cases.

    With `unrecorded`, the third site has no x2. The regression of y has the slopes 1 for treated, 1, 0.5 and
    1.
    """
    rng = np.random.default_rng(seed)
    site, x = _patients(rng, n, 3)
    x[1], x[2] = 0.5 * x[0] + x[1], rng.random(n) < expit(0.5 * x[0])
    treated = rng.random(n) < expit(-0.3 + 0.6 * x[0] + 0.2 * (site - 1) * x[1] + 0.5 * x[2])
    y = treated + x[0] + 0.5 * x[1] + x[2] + rng.standard_normal(n)
    x[0, rng.random(n) < expit(-1.5 + 0.7 * y * treated)] = np.nan
    x[2, rng.random(n) < expit(-1.5 - 0.5 * y)] = np.nan
    x[1, unrecorded & (site == 2)] = np.nan
    return _study(site, treated, y, x, 1.0)


def varied(seed: int, n: int = 2400, lost: bool = False, target_site: bool = False) -> Simulated:
    """The effect is 1 + x1 + x3, with x3 binary: 1.5 in all, and 1.9 at the first site. `placebo` has none.

    With `lost`, outcomes are missing at random. With `target_site`, the first site has covariates only.
    """
    rng = np.random.default_rng(seed)
    site, x = _patients(rng, n, 3)
    x[2] = x[2] > 0
    treated = rng.random(n) < expit(0.5 * (site - 1) + 0.5 * x[0] - 0.3 * (site - 1) * x[1] + 0.3 * x[2])
    base = x.sum(axis=0) + 0.3 * x[0] ** 2
    y, placebo = base + rng.standard_normal((2, n))
    y += treated * (1 + x[0] + x[2])
    y[lost & (rng.random(n) < expit(-1.5 + 0.8 * x[0] + 0.5 * treated))] = np.nan
    absent = np.where(target_site & (site == 0), np.nan, 0)
    return _study(site, treated + absent, y + absent, x, 1.5, placebo=placebo)


def clustered(seed: int, clusters: int = 300, size: int = 4, by_site: bool = False) -> Simulated:
    """Whole clusters are treated, and share a part of their outcome. With `by_site`, each is a site."""
    rng = np.random.default_rng(seed)
    cluster = np.repeat(
        np.arange(clusters), 1 + rng.poisson(size - 1, clusters) * rng.integers(1, 3, clusters)
    )
    x = rng.standard_normal((2, len(cluster))) + rng.normal(0, 0.3, (2, clusters))[:, cluster]
    treated = (rng.permutation(clusters) % 2 == 0)[cluster]
    y = treated + x.sum(axis=0) + rng.normal(0, 0.7, clusters)[cluster] + rng.standard_normal(len(cluster))
    return _study(
        cluster if by_site else rng.integers(3, size=clusters)[cluster], treated, y, x, 1.0, patient=cluster
    )
