"""Cells: the groups of patients that a released number rests on."""

from typing import NamedTuple

from unpooled.design.expressions import Expression
from unpooled.design.matrices import Matrix


class Cells(NamedTuple):
    """The patients in each level of a design's discrete columns, split `by` some more discrete values."""

    design: Matrix
    by: tuple[Expression, ...] = ()
