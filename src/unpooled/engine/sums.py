"""Answers, and the one way in which they add up across blocks of rows and across sites."""

from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec
import numpy as np

from unpooled.formula.values import Floats

T = TypeVar("T")


class Sums(msgspec.Struct, frozen=True, eq=False):
    """An answer. Its numbers are pooled, unless a field is `PerSite`."""


class PerSite(Sums, frozen=True):
    """A row of numbers for each site that may release one."""

    sites: tuple[str, ...]
    values: Floats


_NESTED = (Sums, PerSite, tuple)


def add(left: T, right: T) -> T:
    """Numbers add, names unite, and per-site rows stack."""
    total: Any
    if isinstance(left, PerSite) and isinstance(right, PerSite):
        total = PerSite(left.sites + right.sites, np.concatenate([left.values, right.values]))
    elif isinstance(left, Sums) and isinstance(right, Sums):
        total = type(left)(*map(add, msgspec.structs.astuple(left), msgspec.structs.astuple(right)))
    elif isinstance(left, list) and isinstance(right, list):
        total = [*map(add, left, right)]
    elif isinstance(left, tuple) and isinstance(right, tuple):
        total = tuple(dict.fromkeys(left + right))
    else:
        total = None if left is None else left + right  # type: ignore[operator]
    return total  # type: ignore[no-any-return]


def unmasked(answer: Any, name: str = "sums") -> list[tuple[str, PerSite | tuple[Any, ...]]]:
    """The parts of an answer that no mask covers, by their fields' names: sites' own rows, and names."""
    if isinstance(answer, PerSite):
        return [(name, answer)] if answer.sites else []
    if isinstance(answer, tuple):
        return [(name, answer)] if answer else []
    if not isinstance(answer, Sums):
        return []
    fields = zip(answer.__struct_fields__, msgspec.structs.astuple(answer), strict=True)
    return [each for field, part in fields if isinstance(part, _NESTED) for each in unmasked(part, field)]


def parts(answer: Any) -> Iterator[tuple[int, int | None]]:
    """The bytes in each part of an answer, and how many sites send it: None for all that were asked."""
    if isinstance(answer, PerSite):
        yield (answer.values[:1].nbytes, len(answer.sites))
    elif isinstance(answer, Sums):
        for field in msgspec.structs.astuple(answer):
            yield from parts(field)
    elif isinstance(answer, tuple):
        yield (sum(len(str(name).encode()) for name in answer), None)
    elif answer is not None:
        yield (getattr(answer, "nbytes", 8), None)
