"""Gaussian differential privacy (Dong, Roth and Su).

A sum of sensitivity 1 with noise of deviation 1 / mu is mu-GDP, and the squares of mu add over releases, even
when each is chosen in the light of the last. Converting to epsilon is Balle and Wang's analytic calibration.
"""

import math
from collections.abc import Callable

# The noise is discrete and drawn with finite precision. A little of epsilon and delta pays for that.
_SLACK = 0.999


def delta_of(mu: float, epsilon: float) -> float:
    from scipy.special import log_ndtr

    first, second = log_ndtr(mu / 2 - epsilon / mu), epsilon + log_ndtr(-mu / 2 - epsilon / mu)
    return float(math.exp(first) * -math.expm1(min(second - first, 0)))


def calibrate(epsilon: float, delta: float) -> float:
    """The largest mu that gives this guarantee."""
    return _boundary(lambda mu: delta_of(mu, _SLACK * epsilon) <= _SLACK * delta)[0]


def epsilon_of(mu: float, delta: float) -> float:
    return _boundary(lambda epsilon: delta_of(mu, epsilon) > _SLACK * delta)[1] / _SLACK if mu else 0.0


def _boundary(below: Callable[[float], bool]) -> tuple[float, float]:
    low, high = 1e-9, 1e12
    for _ in range(60):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if below(middle) else (low, middle)
    return low, high
