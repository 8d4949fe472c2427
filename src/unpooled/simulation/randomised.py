"""The several trials of Khellaf, Bellet and Josse (2025): five sites, ten covariates, linear outcomes."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from unpooled.errors import check_choice
from unpooled.simulation.designs import Simulated

_MEANS = np.repeat([1.0, -1.0], 5)
_CONTROL = 0.2 * np.arange(11) - 2
_TREATED = 0.25 * np.arange(11) - 2 + 0.15 * (np.arange(11) == 0)
_UNEQUAL = (0.9, 0.9, 0.9, 0.1, 0.1)


@dataclass(frozen=True)
class Scenario:
    """Each site's expected size, its chance of treatment, and what it adds to covariates and outcomes."""

    sizes: tuple[int, ...] = (1000,) * 5
    allocation: tuple[float, ...] = (0.5,) * 5
    shifts: tuple[float, ...] = (0,) * 5
    centres: tuple[float, ...] = (0,) * 5


SCENARIOS = {
    "equal": Scenario(),
    "small": Scenario(sizes=(80,) * 5),
    "sizes": Scenario(sizes=(4000, 250, 250, 250, 250)),
    "allocation": Scenario(allocation=_UNEQUAL),
    "shift": Scenario(allocation=(0.5, 0.5, 0.5, 0.2, 0.2), shifts=(-0.5, -0.25, 0, 0.25, 0.5)),
    "centres": Scenario(allocation=_UNEQUAL, centres=(1, 0.2, -1, 30, 2)),
}


def trials(scenario: str = "equal", seed: int = 0) -> Simulated:
    """Each patient's site is drawn at random. docs/trials.md lists the scenarios.

    >>> round(trials("allocation", seed=0).effect, 3)
    -1.1
    """
    check_choice("scenario", scenario, tuple(SCENARIOS))
    rng, sites = np.random.default_rng(seed), SCENARIOS[scenario]
    n = sum(sites.sizes)
    shares = np.array(sites.sizes) / n
    site = np.repeat(np.arange(5), rng.multinomial(n, shares))
    noise = (rng.standard_normal((10, n)) + rng.standard_normal(n)) * 0.5**0.5
    x = np.vstack([np.ones(n), _MEANS[:, None] + np.array(sites.shifts)[site] + noise])
    treated = rng.random(n) < np.array(sites.allocation)[site]
    y = np.where(treated, _TREATED @ x, _CONTROL @ x) + np.array(sites.centres)[site] + rng.standard_normal(n)
    covariates = {f"x{j}": x[j] for j in range(1, 11)}
    rows = pl.DataFrame({"site": site + 1, "treated": treated.astype(int), "y": y, **covariates})
    effect = (_TREATED - _CONTROL) @ np.r_[1, _MEANS + shares @ sites.shifts]
    return Simulated(rows, list(covariates), float(effect))
