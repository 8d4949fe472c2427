"""Designs A and B of Khellaf, Bellet and Josse: three sites, ten covariates, and curved outcomes."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from unpooled.errors import check_choice
from unpooled.numerics.families import expit
from unpooled.numerics.gaussians import softmax
from unpooled.numerics.linalg import Floats

_SECOND_SITE = {
    "none": None,
    "poor": [-2.5, -1, -0.15, -0.15, 0, -0.15, -1, -0.15, -0.15, 0],
    "good": [-0.05, -0.1, -0.05, -0.1, 0.05, -0.1, -0.05, -0.1, 0.05, -0.1],
}
OVERLAPS = tuple(_SECOND_SITE)
_FIRST_SITE = [-0.25, 0.25, -0.25, -0.25, 0.25, -0.25, -0.25, 0.25, -0.25, 0.25]
_THIRD_SITE = [0.15, -0.15] * 5
_MEMBERSHIP = np.array(
    [
        [-0.5, -0.5, 0.2, -0.5, -0.5, 0.2, -0.5, -0.5, 0.2, 0.2],
        [0.5, 0.5, 0.2, 0.5, 0.5, 0.2, 0.5, 0.5, 0.2, 0.5],
        [1, 1, 0.2, 0.2, 0.2, 0.2, 0.2, 0.2, 0.2, 0.2],
    ]
)

Gaussian = tuple[Floats, Floats]


@dataclass(frozen=True)
class Simulated:
    """`rows` has site, treated, y and the covariates.

    Designs A and B add the truth: propensity, local_propensity, mu0 and mu1.
    """

    rows: pl.DataFrame
    covariates: list[str]
    effect: float


def design_a(overlap: str, seed: int, n: int = 1500, intercepts: tuple[float, ...] = (0, 0, 0)) -> Simulated:
    """Each site's covariates are Gaussian. `overlap` is the second site's, and `intercepts` shift outcomes.

    >>> round(design_a("none", seed=0).effect, 3)
    10.372
    """
    rng = np.random.default_rng(seed)
    sites = [
        (np.r_[[centre] * 3, np.ones(7)], own * np.eye(10) + common)
        for centre, own, common in ((1, 1, 0.5), (1.5, 0.6, 0.4), (3, 3, 0.3))
    ]
    site = np.repeat(np.arange(3), n // 3)
    x = _draw(rng, sites, site)
    distances = [(((x - mean) @ np.linalg.inv(spread)) * (x - mean)).sum(axis=1) for mean, spread in sites]
    logits = -(np.array(distances) + np.array([[np.linalg.slogdet(spread)[1]] for _, spread in sites])) / 2
    return _treat(rng, x, site, softmax(logits), overlap, intercepts, float(np.mean([*map(_effect, sites)])))


def design_b(overlap: str, seed: int, n: int = 1500, intercepts: tuple[float, ...] = (0, 0, 0)) -> Simulated:
    """Covariates come from one mixture, and the site is a softmax of them.

    >>> round(design_b("none", seed=0).effect, 3)
    4.778
    """
    rng = np.random.default_rng(seed)
    components = [(np.zeros(10), np.eye(10)), (np.full(10, 1.5), np.eye(10) + 0.5)]
    x = _draw(rng, components, (rng.random(n) < 1 / 3).astype(int))
    weights = softmax(_MEMBERSHIP @ x.T)
    site = (rng.random(n) > weights.cumsum(axis=0)[:2]).sum(axis=0)
    effect = float(np.average([*map(_effect, components)], weights=[2, 1]))
    return _treat(rng, x, site, weights, overlap, intercepts, effect)


def _draw(rng: np.random.Generator, gaussians: list[Gaussian], which: np.ndarray) -> Floats:
    x = rng.standard_normal((len(which), 10))
    for place, (mean, spread) in enumerate(gaussians):
        x[which == place] = mean + x[which == place] @ np.linalg.cholesky(spread).T
    return x


def _means(x: Floats, squares: Floats, last_product: Floats) -> tuple[Floats, Floats]:
    """The outcome's mean in each arm. It is linear in these inputs, so their expectations give its own."""
    features, j = np.concatenate([squares[..., :5], x[..., 5:]], axis=-1), np.arange(1, 11)
    return features @ ((3 * j - 10) / 30) + x[..., 9] - 1 / 3, features @ (j / 10) + last_product


def _effect(gaussian: Gaussian) -> float:
    mean, spread = gaussian
    control, treated = _means(mean, mean**2 + np.diag(spread), mean[8] * mean[9] + spread[8, 9])
    return float(treated - control)


def _treat(
    rng: np.random.Generator,
    x: Floats,
    site: np.ndarray,
    weights: Floats,
    overlap: str,
    intercepts: tuple[float, ...],
    effect: float,
) -> Simulated:
    check_choice("overlap", overlap, OVERLAPS)
    slopes = [_FIRST_SITE, _SECOND_SITE[overlap], _THIRD_SITE]
    local = np.array([np.zeros(len(x)) if g is None else expit(x @ g) for g in slopes])
    own = local[site, np.arange(len(x))]
    treated = rng.random(len(x)) < own
    mu0, mu1 = np.array(_means(x, x**2, x[:, 8] * x[:, 9])) + np.array(intercepts)[site]
    covariates = {f"x{j + 1}": column for j, column in enumerate(x.T)}
    y = np.where(treated, mu1, mu0) + rng.standard_normal(len(x))
    truth = {"propensity": (weights * local).sum(axis=0), "local_propensity": own, "mu0": mu0, "mu1": mu1}
    rows = pl.DataFrame({"site": site + 1, "treated": treated.astype(int), "y": y, **covariates, **truth})
    return Simulated(rows, list(covariates), effect)
