"""Numbers that were stored in fewer than eight bytes, as the decimals that they stand for."""

import math

import numpy as np

from unpooled.design.values import Floats

SINGLE = 24
_BLOCK = 1 << 15


def as_typed(numbers: Floats, bits: int = SINGLE) -> Floats:
    """The shortest decimal within a relative error of 2**-bits, so that a stored 5.7 is at least 5.7.

    >>> as_typed(np.array([5.7, 0.00098], np.float32).astype(float)).tolist()
    [5.7, 0.00098]
    """
    sure = math.floor((bits - 1) * math.log10(2))  # Any decimal of this many digits survives.
    with np.errstate(all="ignore"):
        size, typed = np.abs(numbers), numbers
        scale = 10 ** np.clip(sure - np.floor(np.log10(size)), 0, 22)
        for each in (scale, np.maximum(scale / 10, 1)):
            short = np.round(numbers * each) / each
            typed = np.where(np.abs(short - numbers) <= size * 2.0**-bits, short, typed)
    return typed


def narrowed(numbers: Floats) -> Floats:
    """Numbers as they were typed, where they are of single precision, even if since widened to doubles."""
    single = np.empty(len(numbers), bool)
    with np.errstate(over="ignore"):
        for start in range(0, len(numbers), _BLOCK):  # Every column passes here, so keep to the cache.
            block = numbers[start : start + _BLOCK]
            short = block.astype(np.float32)
            # Whole numbers, halves and quarters are common, and are exact.
            single[start : start + _BLOCK] = (short == block) & (np.rint(4 * short) != 4 * short)
    if not single.any():
        return numbers
    typed, result = as_typed(numbers[single]), numbers.copy()
    result[single] = np.where(typed.astype(np.float32) == numbers[single], typed, numbers[single])
    return result
