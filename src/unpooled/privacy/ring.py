"""Fixed-point numbers modulo 2^256, with 128 bits on each side of the point.

Sums of squares square a column's unit. Half as many bits would round away a column in moles a litre, and
overflow on one in cents.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Limbs: TypeAlias = NDArray[np.int64]
"""A row for each number, of 32-bit digits from the lowest up. Digits may run over until they are carried."""

_DIGITS = 8
BYTES = 4 * _DIGITS
_PLACES = 2.0 ** (32 * np.arange(_DIGITS) - 128)

MAX_TERMS = 1 << 10
LIMIT = 2.0**127 / MAX_TERMS
"""No sum of `MAX_TERMS` numbers below this can wrap round."""


def zeros(count: int) -> Limbs:
    return np.zeros((count, _DIGITS), np.int64)


def from_floats(numbers: NDArray[np.float64]) -> Limbs:
    limbs, rest = zeros(len(numbers)), numbers.copy()
    for digit in reversed(range(_DIGITS)):
        whole = np.trunc(rest / _PLACES[digit])
        limbs[:, digit], rest = whole, rest - whole * _PLACES[digit]
    return limbs


def to_floats(limbs: Limbs) -> NDArray[np.float64]:
    limbs = _carried(limbs)
    signs = np.where(limbs[:, -1] >> 31, -1, 1)
    return np.asarray(signs * (_carried(limbs * signs[:, None]) * _PLACES).sum(axis=1))


def to_bytes(limbs: Limbs) -> bytes:
    return _carried(limbs).astype("<u4").tobytes()


def from_bytes(content: bytes) -> NDArray[np.uint32]:
    return np.frombuffer(content, "<u4").reshape(-1, _DIGITS)


def _carried(limbs: Limbs) -> Limbs:
    limbs = limbs.copy()
    for digit in range(1, _DIGITS):
        limbs[:, digit] += limbs[:, digit - 1] >> 32
    return limbs & 0xFFFFFFFF
