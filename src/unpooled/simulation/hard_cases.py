"""Designs that the papers leave out: sites that confound, hundreds of tiny ones, and discrete covariates."""

from collections.abc import Callable

import numpy as np
import polars as pl

from unpooled.numerics.families import expit
from unpooled.numerics.linalg import Floats
from unpooled.simulation.designs import Simulated


def tiny_sites(seed: int, confounding: float = 0.0, sites: int = 200) -> Simulated:
    """Sites of about 11 rows, with 20% treated and 9% events.

    A hidden trait of each site raises its rate of treatment and, by `confounding` log-odds, its risk.
    """
    rng = np.random.default_rng(seed)
    site = np.repeat(np.arange(sites), 1 + rng.poisson(10, sites))
    trait, case_mix, n = rng.standard_normal(sites)[site], rng.normal(0, 0.4, sites)[site], len(site)
    x = np.array([case_mix + rng.standard_normal(n), rng.standard_normal(n), rng.random(n) < 0.5])
    chance = expit(-1.8 + np.array([0.5, -0.3, 0.3]) @ x + 0.8 * trait)
    risk = -2.9 - 0.3 * confounding**2 + np.array([0.6, 0.4, 0.3]) @ x + confounding * trait
    risks = expit(risk + np.array([[0], [0.5]]))
    treated = rng.random(len(site)) < chance
    y = rng.random(len(site)) < np.where(treated, risks[1], risks[0])
    rows = pl.DataFrame({"site": site, "treated": treated, "y": y, "x1": x[0], "x2": x[1], "x3": x[2]})
    return Simulated(rows, ["x1", "x2", "x3"], float(np.mean(risks[1] - risks[0])))


def confounded(seed: int, shift: float = 0.5, n: int = 1500) -> Simulated:
    """Three sites treat about 25%, 50% and 75% of patients, and add -shift, 0 and shift to the outcome."""
    rng = np.random.default_rng(seed)
    site = rng.integers(3, size=n)
    x = rng.normal(np.array([0.3, 0, -0.3])[site], np.array([1, 0.8, 1.1])[site], (3, n))
    treated = rng.random(n) < expit(1.2 * (site - 1) + 0.4 * x[0] - 0.3 * (site - 1) * x[1])
    y = x.sum(axis=0) + 0.3 * x[1] ** 2 + treated * (1 + x[0]) + shift * (site - 1) + rng.standard_normal(n)
    rows = pl.DataFrame({"site": site + 1, "treated": treated, "y": y, "x1": x[0], "x2": x[1], "x3": x[2]})
    return Simulated(rows, ["x1", "x2", "x3"], 1.0)


def with_rare_flag(design: Callable[[int], Simulated], seed: int, share: float = 0.015) -> Simulated:
    """A design with one more covariate, which few patients have and which is related to nothing."""
    study = design(seed)
    flag = np.random.default_rng([seed, 1]).random(len(study.rows)) < share
    return Simulated(study.rows.with_columns(flag=flag), [*study.covariates, "flag"], study.effect)


def discrete(seed: int, binary: bool = False, external: bool = False, n: int = 3000) -> Simulated:
    """Four sites that differ in stage, sex and smoking. The outcome has interactions that the models lack.

    The first site has no stage IV, and with `external` the last has controls only.
    """
    rng = np.random.default_rng(seed)
    stages = np.array(
        [[0.5, 0.3, 0.2, 0], [0.25, 0.25, 0.25, 0.25], [0.1, 0.2, 0.3, 0.4], [0.3, 0.2, 0.2, 0.3]]
    )
    males, smokers = np.array([0.3, 0.5, 0.7, 0.5]), np.array([0.2, 0.5, 0.3, 0.6])
    slopes = np.array(
        [[0.5, -0.5, 0.4, -0.3], [-1, 0.5, -0.4, 0.6], [0.3, 0.2, 0.5, -0.8], [-0.5, -0.2, 0.3, 0.3]]
    )

    def means(stage: np.ndarray, male: np.ndarray, smoker: np.ndarray) -> Floats:
        control = -1.5 + 0.4 * stage + 0.3 * male + 0.5 * smoker + 0.4 * stage * smoker
        both: Floats = np.array([control, control - 0.8 + 0.6 * male * smoker + 0.1 * stage])
        return expit(both) if binary else both

    site = rng.integers(4, size=n)
    stage = (rng.random(n)[:, None] > stages.cumsum(axis=1)[site, :3]).sum(axis=1)
    male, smoker = rng.random(n) < males[site], rng.random(n) < smokers[site]
    chance = expit((slopes[site] * np.c_[np.ones(n), stage, male, smoker]).sum(axis=1))
    treated = (rng.random(n) < chance) & ~(external & (site == 3))
    mean = np.where(treated, *means(stage, male, smoker)[::-1])
    y = (rng.random(n) < mean).astype(float) if binary else mean + rng.standard_normal(n)

    k, s, m, t = np.indices((4, 4, 2, 2))
    shares = stages[k, s] * np.where(m, males[k], 1 - males[k]) * np.where(t, smokers[k], 1 - smokers[k]) / 4
    columns = {"stage": np.array(["I", "II", "III", "IV"])[stage], "male": male, "smoker": smoker}
    rows = pl.DataFrame({"site": site + 1, "treated": treated, "y": y, **columns})
    return Simulated(rows, list(columns), float((shares * np.diff(means(s, m, t), axis=0)).sum()))
