"""GLM families and links, each a record of functions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from unpooled.numerics.linalg import Floats

_TINY = 1e-150
_LOGIT, _PROBIT, _CLOGLOG, _LOG = (-300.0, 300.0), (-25.0, 25.0), (-300.0, 5.7), (-300.0, np.inf)


class Mean(NamedTuple):
    """A mean, one minus it (kept apart for accuracy near 1), and its derivatives in the linear predictor."""

    value: Floats
    complement: Floats
    slope: Floats
    curvature: Floats


@dataclass(frozen=True)
class Link:
    """Past its `limits` a linear predictor's mean is held where it is, so that it can't round to 0 or 1."""

    predictor: Callable[[Floats], Floats]
    mean: Callable[[Floats], Mean]
    limits: tuple[float, float] = (-np.inf, np.inf)


def _logit(eta: Floats) -> Mean:
    odds = np.exp(np.clip(eta, *_LOGIT))
    complement = 1 / (1 + odds)
    mu = odds * complement
    slope = mu * complement
    return Mean(mu, complement, slope, slope * (complement - mu))


def expit(eta: Floats) -> Floats:
    return _logit(eta).value


def _probit(eta: Floats) -> Mean:
    from scipy.special import ndtr

    eta = np.clip(eta, *_PROBIT)
    density = np.exp(-eta * eta / 2) / np.sqrt(2 * np.pi)
    return Mean(ndtr(eta), ndtr(-eta), density, -eta * density)


def _normal_quantile(mu: Floats) -> Floats:
    from scipy.special import ndtri

    return np.asarray(ndtri(mu))


def _cloglog(eta: Floats) -> Mean:
    hazard = np.exp(np.clip(eta, *_CLOGLOG))
    survival = np.exp(-hazard)
    return Mean(-np.expm1(-hazard), survival, hazard * survival, hazard * survival * (1 - hazard))


def _log(eta: Floats) -> Mean:
    mu = np.exp(np.clip(eta, *_LOG))
    return Mean(mu, 1 - mu, mu, mu)


LINKS = {
    "identity": Link(lambda mu: mu, lambda eta: Mean(eta, 1 - eta, np.ones_like(eta), np.zeros_like(eta))),
    "logit": Link(lambda mu: np.log(mu / (1 - mu)), _logit, _LOGIT),
    "probit": Link(_normal_quantile, _probit, _PROBIT),
    "cloglog": Link(lambda mu: np.log(-np.log1p(-mu)), _cloglog, _CLOGLOG),
    "log": Link(np.log, _log, _LOG),
    "inverse": Link(lambda mu: 1 / mu, lambda eta: Mean(1 / eta, 1 - 1 / eta, -(eta**-2), 2 * eta**-3)),
    "sqrt": Link(np.sqrt, lambda eta: Mean(eta * np.abs(eta), 1 - eta**2, 2 * eta, np.full_like(eta, 2))),
}


@dataclass(frozen=True)
class Family:
    """`links` starts with the canonical one. The deviance is not finite at a mean that is out of range."""

    links: tuple[str, ...]
    outcomes: str
    variance: Callable[[Mean], Floats]
    variance_slope: Callable[[Mean], Floats | float]
    deviance: Callable[[Floats, Mean], Floats]
    has_dispersion: bool


def _divergence(y: Floats, mu: Floats) -> Floats:
    return np.asarray(y * np.log(np.maximum(y, _TINY) / mu))


def _binomial_deviance(y: Floats, mu: Mean) -> Floats:
    rest = 1 - y
    if y @ rest or min(mu.value.min(initial=1), mu.complement.min(initial=1)) <= 0:
        return 2 * (_divergence(y, mu.value) + _divergence(rest, mu.complement))
    return np.asarray(
        -2 * np.log(y * mu.value + rest * mu.complement)
    )  # One logarithm, where all are 0 or 1.


FAMILIES = {
    "gaussian": Family(
        ("identity", "log", "inverse"),
        "number",
        lambda mu: np.ones_like(mu.value),
        lambda mu: 0.0,
        lambda y, mu: (y - mu.value) ** 2,
        has_dispersion=True,
    ),
    "binomial": Family(
        ("logit", "probit", "cloglog", "log", "identity"),
        "proportion",
        lambda mu: mu.value * mu.complement,
        lambda mu: mu.complement - mu.value,
        _binomial_deviance,
        has_dispersion=False,
    ),
    "poisson": Family(
        ("log", "identity", "sqrt"),
        "nonnegative",
        lambda mu: mu.value,
        lambda mu: 1.0,
        lambda y, mu: 2 * (_divergence(y, mu.value) - y + mu.value),
        has_dispersion=False,
    ),
    "gamma": Family(
        ("inverse", "log", "identity"),
        "positive",
        lambda mu: mu.value**2,
        lambda mu: 2 * mu.value,
        lambda y, mu: 2 * (y / mu.value - 1 - np.log(y / mu.value)),
        has_dispersion=True,
    ),
}


class Residuals(NamedTuple):
    """Each row's part in a fit: the log-likelihood's slope in the linear predictor, and its curvature.

    `excess` is the deviance that a row has beyond its mean's, where that is held at the link's limits.
    """

    mean: Mean
    score: Floats
    expected: Floats
    observed: Floats
    excess: Floats | float = 0.0


def residuals(family: str, link: str, eta: Floats, y: Floats) -> Residuals:
    """Past the link's limits, the log-likelihood goes on as its second-order Taylor series.

    Held flat there, it would disagree with its score, and make it cheap to mispredict an extreme row.
    """
    fit, (low, high) = _within_limits(family, link, eta, y), LINKS[link].limits
    if low <= eta.min(initial=0) and eta.max(initial=0) <= high:
        return fit
    beyond = eta - np.clip(eta, low, high)
    score = fit.score - fit.observed * beyond
    return fit._replace(score=score, excess=-(fit.score + score) * beyond)


def _within_limits(family: str, link: str, eta: Floats, y: Floats) -> Residuals:
    mu = LINKS[link].mean(eta)
    if link == FAMILIES[family].links[0] != "inverse":
        return Residuals(mu, y - mu.value, mu.slope, mu.slope)
    variance = FAMILIES[family].variance(mu)
    gain = mu.slope / variance
    error = y - mu.value
    expected = observed = gain * mu.slope
    if link != FAMILIES[family].links[0]:
        observed = expected - error * (
            mu.curvature / variance - gain**2 * FAMILIES[family].variance_slope(mu)
        )
    return Residuals(mu, error * gain, expected, observed)
