"""Numbers that were stored in fewer than eight bytes, as the decimals that they stand for."""

import math
from collections.abc import Iterable

import numpy as np

from unpooled.formula.values import Floats, numeral, read_number

SINGLE = 24
_BLOCK = 1 << 15
# The relative error of a number written with 15 digits, as R and Excel do, and of reading it again.
_WRITTEN = 5.2e-15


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
    """Numbers as they were typed, where they are of single precision, even if since widened or written out.

    >>> narrowed(np.array([5.699999809265137, 0.100000001490116, 5.6999998])).tolist()
    [5.7, 0.1, 5.6999998]
    """
    single = np.empty(len(numbers), bool)
    with np.errstate(over="ignore", invalid="ignore"):
        for start in range(0, len(numbers), _BLOCK):  # Every column passes here, so keep to the cache.
            block = numbers[start : start + _BLOCK]
            short = block.astype(np.float32)
            near = np.abs(short - block) <= _WRITTEN * np.abs(block)
            # Whole numbers, halves and quarters are common, and are exact.
            single[start : start + _BLOCK] = near & (np.rint(4 * short) != 4 * short)
    if not single.any():
        return numbers
    short, result = numbers[single].astype(np.float32), numbers.copy()
    typed = as_typed(short.astype(float))
    result[single] = np.where((typed.astype(np.float32) == short) & (typed != short), typed, numbers[single])
    return result


def narrowed_texts(texts: Iterable[str]) -> list[str]:
    """The same for numerals among words."""
    result = [*texts]
    places = [at for at, text in enumerate(result) if len(text) > 12 and "." in text]
    numbers = np.array([read_number(result[at]) for at in places])
    for at, number, typed in zip(places, numbers, narrowed(numbers).tolist(), strict=True):
        if abs(typed - number) > 0:
            result[at] = numeral(typed)
    return result
