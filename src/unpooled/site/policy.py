"""A site's rules for what it may release about itself."""

from dataclasses import dataclass

import numpy as np

from unpooled.design.expressions import Call, Expression, walk
from unpooled.design.values import Floats, Labels, as_labels
from unpooled.errors import InputError
from unpooled.queries.selection import Selection


@dataclass(frozen=True)
class Policy:
    """Which sites are too small for per-site outputs. Those still add to every pooled sum.

    A site may release a per-site output if each of its arms, and each level of a category or a binary column
    within an arm, has no rows or at least `min_cell`, and if it has `rows_per_parameter` for each parameter.

    >>> Policy().min_cell
    5
    """

    min_cell: int = 5
    rows_per_parameter: int = 3

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, int) or value < 1:
                raise InputError(f"Policy's {name} must be a whole number, 1 or more, not {value!r}.")

    def allowance(self, selection: Selection) -> Floats:
        """How many parameters each site may release about itself."""
        sample, allowed = selection.sample, selection.allowance > 0
        arm = np.zeros(len(selection.site), int)
        if sample.arm is not None:
            arm = np.asarray(selection.numbers(sample.arm) == 1, int)
        for cell in (None, *filter(_is_fixed, sample.cells)):
            codes = np.zeros_like(arm) if cell is None else _discrete_codes(selection, cell)
            count = 2 * (codes.max(initial=0) + 1)
            cells, sizes = np.unique(selection.site * count + 2 * codes + arm, return_counts=True)
            allowed[cells[sizes < self.min_cell] // count] = False
        return np.where(allowed & (selection.sizes > 0), selection.sizes // self.rows_per_parameter, 0.0)


def _is_fixed(expression: Expression) -> bool:
    return not any(
        isinstance(part, Call) and part.operation in ("center", "scale") for part in walk(expression)
    )


def _discrete_codes(selection: Selection, expression: Expression) -> np.ndarray:
    """Codes for a category, or for a number at the sites where it has two values. Elsewhere, one code."""
    values = selection.values(expression)
    if isinstance(values, Labels):
        return values.codes
    labels = as_labels(values)
    count = max(len(labels.levels), 1)
    distinct = np.bincount(np.unique(selection.site * count + labels.codes) // count)
    return np.where(distinct[selection.site] <= 2, labels.codes, 0)
