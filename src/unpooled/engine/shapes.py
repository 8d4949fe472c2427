"""An answer split in two: its pooled numbers, which are masked, and its shape, which holds all the rest."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np

from unpooled.engine.encoding import tag_of
from unpooled.engine.sums import PerSite, Sums
from unpooled.formula.expressions import Record
from unpooled.formula.values import Floats


class Pooled(Record, frozen=True):
    """A placeholder for an array of pooled numbers, or for a scalar, which is an integer if `whole`."""

    dimensions: tuple[int, ...]
    whole: bool = False


class Names(Record, frozen=True):
    names: tuple[str | int | tuple[int, str], ...]


class Own(Record, frozen=True):
    sites: tuple[str, ...]
    values: Floats


class Fields(Record, frozen=True):
    kind: str
    fields: tuple["Shape", ...]


Shape: TypeAlias = Pooled | Names | Own | Fields | None


class Split(NamedTuple):
    shape: Shape
    numbers: Floats


def split(answer: Any) -> Split:
    numbers = [np.empty(0)]

    def shape_of(part: Any) -> Shape:
        if isinstance(part, PerSite):
            return Own(part.sites, part.values)
        if isinstance(part, Sums):
            return Fields(tag_of(type(part)), tuple(map(shape_of, msgspec.structs.astuple(part))))
        if part is None or isinstance(part, tuple):
            return part if part is None else Names(part)
        numbers.append(np.ravel(part))
        return Pooled(np.shape(part), isinstance(part, int))

    shape = shape_of(answer)
    return Split(shape, np.concatenate(numbers))


def leaves(shape: Shape, name: str = "sums") -> Iterator[tuple[str, Pooled | Names | Own]]:
    """Each part of a shape, with the name of its field."""
    if isinstance(shape, Fields):
        # A stored answer may lack newer fields, or be of a kind that has been retired.
        names = getattr(_kinds().get(shape.kind), "__struct_fields__", ())
        for field, part in zip(chain(names, repeat(name)), shape.fields, strict=False):
            yield from leaves(part, field)
    elif shape is not None:
        yield name, shape


def size(shape: Shape) -> int:
    if isinstance(shape, Fields):
        return sum(map(size, shape.fields))
    return math.prod(shape.dimensions) if isinstance(shape, Pooled) else 0


def unite(shapes: Sequence[Any]) -> Shape:
    """The shape of the sites' total. Raises ValueError if theirs don't fit together."""
    first: Shape = shapes[0]
    if all(type(shape) is type(first) for shape in shapes):
        if isinstance(first, Fields):
            return Fields(
                first.kind, tuple(map(unite, zip(*(shape.fields for shape in shapes), strict=True)))
            )
        if isinstance(first, Names):
            return Names(tuple(dict.fromkeys(name for shape in shapes for name in shape.names)))
        if isinstance(first, Own):
            sites = tuple(site for shape in shapes for site in shape.sites)
            return Own(sites, np.concatenate([shape.values for shape in shapes]))
        if all(shape == first for shape in shapes):
            return first
    raise ValueError("the sites' answers differ in shape")


def join(shape: Shape, numbers: Floats) -> Any:
    """The answer that `split` took apart."""
    match shape:
        case Pooled(dimensions, whole):
            return numbers.reshape(dimensions) if dimensions else (round if whole else float)(numbers[0])
        case Fields(kind, fields):
            parts = np.split(numbers, np.cumsum([*map(size, fields)])[:-1])
            return _kinds()[kind](*map(join, fields, parts))
        case Own(sites, values):
            return PerSite(sites, values)
    return shape and shape.names


def _kinds() -> dict[str, type[Sums]]:
    return {tag_of(kind): kind for kind in Sums.__subclasses__()}
