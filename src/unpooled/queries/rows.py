"""Some rows of a selection, and the kernel that sums over them in blocks, on threads."""

from collections.abc import Callable, Iterable
from functools import cached_property, reduce
from typing import TypeVar

import numpy as np

from unpooled.design.expressions import Expression
from unpooled.design.factors import Categorical
from unpooled.design.matrices import Design, Groups, Matrix
from unpooled.design.values import Codes, Floats, Mask, Values
from unpooled.queries.selection import Selection
from unpooled.queries.sums import add

T = TypeVar("T")

# A block's matrix stays in the processor's cache. Tasks have a fixed size, so that the order of addition,
# and with it the result, is the same on any number of cores.
BLOCK = 4096
_BLOCKS_A_TASK = 4


class Rows:
    def __init__(self, selection: Selection, index: Codes | slice | None = None) -> None:
        self.selection = selection
        self._index = slice(0, len(selection.site)) if index is None else index
        self.site = selection.site[self._index]
        self._matrices: dict[Matrix, Floats] = {}

    def __len__(self) -> int:
        return len(self.site)

    def subset(self, keep: Mask | Codes) -> "Rows":
        return Rows(self.selection, np.arange(len(self.selection.site))[self._index][keep])

    def values(self, expression: Expression) -> Values:
        return self.selection.values(expression)[self._index]

    def numbers(self, expression: Expression) -> Floats:
        return self.selection.numbers(expression)[self._index]

    def codes(self, factor: Categorical) -> Floats:
        return self.selection.codes(factor)[self._index]

    def group(self, groups: Groups) -> Codes:
        """Each row's label: its site's place among those with their own, or the place after them."""

        def by_site() -> Codes:
            places = {name: place for place, name in enumerate(groups.own)}
            return np.array([places.get(name, len(places)) for name in self.selection.table.sites])

        return self.selection.remember(groups, by_site)[self.site]

    def matrix(self, design: Matrix) -> Floats:
        """A design's matrix, kept for later rounds while the workspace has room."""
        matrix = self._matrices.get(design)
        if matrix is None:
            matrix = design.fill(self)
            if matrix.nbytes <= self.selection.workspace.memory:
                self.selection.workspace.memory -= matrix.nbytes
                self._matrices[design] = matrix
        return matrix

    def site_means(self, design: Design) -> Floats:
        """In each row, the means of a design's columns over its whole site."""

        def by_site() -> Floats:
            totals = np.zeros((len(self.selection.sizes), design.width))
            for block in Rows(self.selection).blocks if design.width else ():
                np.add.at(totals, block.site, design.fill(block))
            return np.asarray(totals / np.maximum(self.selection.sizes, 1)[:, None])

        return self.selection.remember(("means", design), by_site)[self.site]

    @cached_property
    def _pieces(self) -> list["Rows"]:
        index, starts = self._index, range(0, len(self), BLOCK)
        if isinstance(index, slice):
            return [Rows(self.selection, slice(start, start + BLOCK)) for start in starts]
        return [Rows(self.selection, index[start : start + BLOCK]) for start in starts]

    @property
    def blocks(self) -> list["Rows"]:
        return [self] if len(self) <= BLOCK else self._pieces

    def sum(self, kernel: Callable[["Rows"], T]) -> T:
        """Add up a function of each block."""

        def task(blocks: Iterable[Rows]) -> T:
            with np.errstate(all="ignore"):  # A wild trial step may overflow; the solver then steps back.
                return reduce(add, map(kernel, blocks))

        first, *rest = self.blocks
        total = task([first])  # Alone, so that the threads find the selection's values ready.
        tasks = [rest[start : start + _BLOCKS_A_TASK] for start in range(0, len(rest), _BLOCKS_A_TASK)]
        threads = self.selection.workspace.threads
        return reduce(
            add, threads.map(task, tasks) if threads and len(tasks) > 1 else map(task, tasks), total
        )

    def stack(self, kernel: Callable[["Rows"], Floats]) -> Floats:
        """A function's values for all rows, for a query that then adds them up by site or by cluster."""
        return np.concatenate([kernel(block) for block in self.blocks])
