"""The rule on cells: a count may be 0, or at least `min_cell`."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from unpooled.formula.values import Mask

T = TypeVar("T")


def small(counts: ArrayLike, min_cell: int) -> Mask:
    """Which counts break the rule. Without a policy `min_cell` is 0, and none does."""
    counts = np.asarray(counts)
    return (counts > 0) & (counts < min_cell)


def has_small(counts: ArrayLike, min_cell: int) -> bool:
    return bool(small(counts, min_cell).any())


def sites_apart(largest_first: Sequence[T], exposes_rest: Callable[[list[T]], object]) -> list[T]:
    """The sites that keep a line or a term of their own, while the rest share one.

    Subtracting those sites from the total gives the rest. So the smallest joins the rest for as long as
    `exposes_rest` holds, as when the rest is one site or has a small cell.
    """
    own = list(largest_first)
    while own and exposes_rest(own):
        own.pop()
    return own
