"""Discrete Gaussian noise for differential privacy.

It comes from the operating system's cryptographic source and takes no seed, since anyone who could repeat the
noise could subtract it.
"""

import math
from os import urandom

import numpy as np
from numpy.typing import NDArray

# With this many grid points to a deviation, each chance is within 1e-14 of a rounded continuous Gaussian's.
_FINENESS = 26
_REACH = 12
_COINS = 12


def discrete_gaussian(sigma: float, count: int) -> NDArray[np.int64]:
    """Integers k with probability proportional to exp(-k^2 / (2 sigma^2)), by rejection sampling.

    Proposals are uniform within 12 sigma. Far out, the acceptance probability p is too small for a 53-bit
    uniform draw to resolve. So a proposal must pass 12 Bernoulli trials, each with probability p^(1/12).
    """
    span = 1 << math.ceil(math.log2(2 * _REACH * sigma + 2))
    found = np.empty(0, np.int64)
    while len(found) < count:
        trials = min(int((count - len(found) + 8) * span / (2 * sigma)) + 1, 1 << 22)
        draws = (_words(trials) % np.uint64(span)).astype(np.int64) - span // 2
        draws = draws[np.abs(draws) <= _REACH * sigma]
        for _ in range(_COINS):
            coins = (_words(len(draws)) >> np.uint64(11)) / 2.0**53
            draws = draws[coins < np.exp(-((draws / sigma) ** 2) / (2 * _COINS))]
        found = np.concatenate([found, draws])
    return found[:count]


def grid(sigma: float) -> float:
    """The spacing that a noisy sum is rounded to: a power of 2 near sigma / 2^26."""
    return 2.0 ** (math.floor(math.log2(sigma)) - _FINENESS)


def noised(total: NDArray[np.float64], sigma: float, spacing: float) -> NDArray[np.float64]:
    """`total` rounded to multiples of `spacing`, plus discrete Gaussian noise of standard deviation `sigma`.

    With floating-point noise, the last bits of the result could reveal the true sum. On a grid they can't.
    """
    steps = np.rint(total / spacing)
    return np.asarray((steps + discrete_gaussian(sigma / spacing, len(total)) if sigma else steps) * spacing)


def _words(count: int) -> NDArray[np.uint64]:
    return np.frombuffer(urandom(8 * count), np.uint64)
