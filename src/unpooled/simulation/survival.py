"""Designs for times to an event, at three sites, with Weibull hazards."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from unpooled.formula.values import Codes, Floats
from unpooled.numerics.families import expit
from unpooled.numerics.gaussians import softmax

_SHAPE, _SCALE, _HORIZON, _END = 1.3, 5.0, 3.0, 6.0
_SLOPES, _OTHER_RATE, _RATIO = np.array([0.5, -0.4]), 0.08, 0.7


@dataclass(frozen=True)
class Followed:
    """`rows` has site, time, event and the covariates. The `truth` about risks is at the `horizon`."""

    rows: pl.DataFrame
    covariates: list[str]
    truth: dict[str, float]
    horizon: float = _HORIZON


def _time(accrued: Floats) -> Floats:
    return np.asarray(_SCALE * accrued ** (1 / _SHAPE))


def _survival(ratios: Floats) -> tuple[Floats, Floats]:
    """Times up to the horizon, and survival at each under each hazard ratio."""
    times = np.linspace(0, _HORIZON, 2001)
    return times, np.exp(-np.outer(ratios, (times / _SCALE) ** _SHAPE))


def _draw(rng: np.random.Generator, logits: Floats) -> Codes:
    return np.asarray((rng.random(logits.shape[1]) > softmax(logits).cumsum(axis=0)[:-1]).sum(axis=0))


def proportional_hazards(seed: int, n: int = 1500, gaps: bool = False) -> Followed:
    """A Cox model, with one `other` event that competes, and sites that differ in case mix and censoring.

    `entry` is a delayed entry, for rows whose time is later. Survival is that without the other event.
    With `gaps`, x1 is missing at random, by the event and by x2, which biases complete cases.

    >>> proportional_hazards(seed=0).truth["x1"]
    0.5
    """
    rng = np.random.default_rng(seed)
    x = np.array([rng.standard_normal(n), rng.random(n) < 0.5])
    site = _draw(rng, np.outer([-0.5, 0, 0.5], x[0]))
    times = np.array(
        [
            _time(rng.exponential(size=n) / np.exp(_SLOPES @ x)),
            rng.exponential(1 / _OTHER_RATE, n),
            np.minimum(rng.exponential(12, n), _END - site),
        ]
    )
    first = times.argmin(axis=0)
    rows = {
        "time": times.min(axis=0),
        "event": first == 0,
        "other": first == 1,
        "entry": rng.uniform(0, 1.5, n),
    }
    x[0, gaps & (rng.random(n) < expit(-1.5 + 2 * (first == 0) * x[1]))] = np.nan
    nodes, shares = np.polynomial.hermite_e.hermegauss(40)
    grid, curves = _survival(np.exp(np.r_[_SLOPES[0] * nodes, _SLOPES[0] * nodes + _SLOPES[1]]))
    survival = np.average(curves, 0, np.tile(shares, 2))
    incidence = -np.diff(survival) @ np.exp(-_OTHER_RATE * (grid[1:] + grid[:-1]) / 2)
    truth = {"x1": _SLOPES[0], "x2": _SLOPES[1], "survival": survival[-1], "incidence": incidence}
    frame = pl.DataFrame({"site": site + 1, **rows, "x1": x[0], "x2": x[1]})
    return Followed(frame, ["x1", "x2"], {name: float(value) for name, value in truth.items()})


def treated_survival(
    seed: int, n: int = 1500, external: bool = False, hidden: float = 0.0, dropout: float = 0.0
) -> Followed:
    """Sicker patients are treated more often, and the marginal hazard ratio is 0.7 at all times.

    With `external`, the first site treats everyone, the others nobody, and the truth is for the treated.
    `hidden` is the weight in prognosis of a trait that sorts patients among sites, and that nobody records.
    `dropout` is the log hazard ratio of censoring for x1.
    """
    from scipy.special import log_ndtr

    rng = np.random.default_rng(seed)
    x, (trait, noise) = rng.standard_normal((2, n)), rng.standard_normal((2, n))
    site = _draw(rng, np.outer([-1, 0, 1], trait - 0.3 * x[1]) * (not external))
    if external:
        x += np.array([[0, -0.5, -0.3], [0, 0.2, -0.4]])[:, site]
        treated = site == 0
    else:
        treated = rng.random(n) < expit(0.8 * (site - 1) + 0.6 * x[0] - 0.3 * (site - 1) * x[1])
    # Prognosis is standard normal in the target population, so each arm's survival there is known exactly.
    prognosis = 0.55 * x[0] + 0.3 * x[1] + hidden * trait + np.sqrt(1 - 0.55**2 - 0.3**2 - hidden**2) * noise
    time = _time(-log_ndtr(prognosis) / np.where(treated, _RATIO, 1))
    censored = np.minimum(rng.exponential(8, n) / np.exp(dropout * x[0]), _END)
    rows = {
        "site": site + 1,
        "treated": treated,
        "time": np.minimum(time, censored),
        "event": time <= censored,
    }
    grid, (control, active) = _survival(np.array([1, _RATIO]))
    truth = {
        "hazard_ratio": _RATIO,
        "risk_difference": float(control[-1] - active[-1]),
        "rmst_difference": float(np.trapezoid(active - control, grid)),
        "survival": float(active[-1]),
    }
    return Followed(pl.DataFrame({**rows, "x1": x[0], "x2": x[1]}), ["x1", "x2"], truth)
