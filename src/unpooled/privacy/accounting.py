"""The privacy budget, in Gaussian differential privacy (GDP; Dong, Roth and Su).

If one unit can change a sum by at most 1, adding N(0, 1 / mu^2) noise makes it mu-GDP: testing whether the
unit is in the data is as hard as telling N(0, 1) from N(mu, 1). Several releases are together sqrt(sum of
mu^2)-GDP, even if each is chosen after seeing the last. The conversion to (epsilon, delta) is Balle and
Wang's analytic Gaussian mechanism.
"""

import math
from collections.abc import Callable

# The noise is discrete and drawn with finite precision. A little of epsilon and delta pays for that.
_SLACK = 0.999


def delta_of(mu: float, epsilon: float) -> float:
    """The least delta for which mu-GDP is (epsilon, delta)-differentially private.

    delta = Phi(mu / 2 - epsilon / mu) - exp(epsilon) Phi(-mu / 2 - epsilon / mu)
    """
    from scipy.special import log_ndtr

    first, second = log_ndtr(mu / 2 - epsilon / mu), epsilon + log_ndtr(-mu / 2 - epsilon / mu)
    return float(math.exp(first) * -math.expm1(min(second - first, 0)))


def calibrate(epsilon: float, delta: float) -> float:
    """The largest mu, and so the least noise, that is (epsilon, delta)-differentially private."""
    return _boundary(lambda mu: delta_of(mu, _SLACK * epsilon) <= _SLACK * delta)[0]


def epsilon_of(mu: float, delta: float) -> float:
    """The epsilon that a total of mu has spent, at this delta."""
    return _boundary(lambda epsilon: delta_of(mu, epsilon) > _SLACK * delta)[1] / _SLACK if mu else 0.0


def _boundary(below: Callable[[float], bool]) -> tuple[float, float]:
    """Bracket the point at which `below` turns false, by bisection on the log scale."""
    low, high = 1e-9, 1e12
    for _ in range(60):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if below(middle) else (low, middle)
    return low, high
