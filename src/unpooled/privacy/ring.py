"""Fixed-point arithmetic modulo 2^256, in which masks cancel exactly. In floating point they would not.

A number x is stored as the integer trunc(x 2^128), in two's complement. So there are 128 bits on each side of
the point. Sums of squares need that range: with half as many bits, a column in moles a litre would round to
0, and one in cents would overflow.
"""

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Limbs: TypeAlias = NDArray[np.int64]
"""A row for each number, of 32-bit digits from the lowest up. Digits may run over until they are carried."""

_DIGITS = 8
BYTES = 4 * _DIGITS
BLOCK = 2048
_PLACES = 2.0 ** (32 * np.arange(_DIGITS) - 128)

MAX_TERMS = 1 << 10
LIMIT = 2.0**127 / MAX_TERMS
"""No sum of `MAX_TERMS` numbers below this can wrap round."""


def zeros(count: int) -> Limbs:
    return np.zeros((count, _DIGITS), np.int64)


def blocks(count: int) -> Iterator[slice]:
    """Slices of the numbers, each small enough to stay in the processor's cache."""
    return (slice(start, start + BLOCK) for start in range(0, count, BLOCK))


def from_floats(numbers: NDArray[np.float64]) -> Limbs:
    """Encode numbers, which must be below `LIMIT` in size."""
    wholes = np.trunc(numbers / _PLACES[:, None])
    wholes[:-1] -= wholes[1:] * 2.0**32
    return wholes.T.astype(np.int64, order="C")


def to_floats(limbs: Limbs) -> NDArray[np.float64]:
    """Decode numbers, or sums of them."""
    numbers = np.empty(len(limbs))
    for block in blocks(len(limbs)):
        digits = _carried(limbs[block])
        signs: Limbs = np.where(digits[:, -1] >> 31, -1, 1)
        numbers[block] = signs * (_carried(signs[:, None] * digits) * _PLACES).sum(axis=1)
    return numbers


def to_bytes(limbs: Limbs) -> bytes:
    return _carried(limbs).tobytes()


def from_bytes(content: bytes) -> NDArray[np.uint32]:
    return np.frombuffer(content, "<u4").reshape(-1, _DIGITS)


def _carried(limbs: Limbs) -> NDArray[np.uint32]:
    """Carry each digit's overflow into the next. Dropping the last carry reduces modulo 2^256."""
    limbs = limbs.copy()
    for digit in range(1, _DIGITS):
        limbs[:, digit] += limbs[:, digit - 1] >> 32
    return limbs.astype("<u4")
