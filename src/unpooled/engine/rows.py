"""Some of a site's selected rows, and sums of a function over them, block by block on threads."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, reduce
from itertools import pairwise
from typing import Annotated, Any, TypeVar

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from unpooled.engine.rounds import Fold
from unpooled.engine.selection import Selection
from unpooled.engine.sums import add
from unpooled.errors import PolicyError
from unpooled.formula.expressions import Expression, count_arms
from unpooled.formula.factors import Categorical
from unpooled.formula.matrices import SMALL_SITE, Design, Extended, Groups, Matrix, coded_parts
from unpooled.formula.values import Codes, Floats, Mask, Values, as_labels, missing
from unpooled.numerics.coded import Coded
from unpooled.numerics.draws import uniform

T = TypeVar("T")
Stride = Annotated[int, Meta(ge=1)]

# A block's matrix stays in the processor's cache. Tasks have a fixed size, so that the order of addition,
# and with it the result, is the same on any number of cores.
BLOCK = 8192
_BLOCKS_A_TASK = 2
WINDOW = 64 * BLOCK
_GOLDEN = 0x9E3779B9


class Rows:
    """Some rows of a selection. `passing` rows serve one query, so their matrices are not cached."""

    def __init__(
        self, selection: Selection, index: Codes | slice | None = None, passing: bool = False
    ) -> None:
        self.selection = selection
        self._passing = passing
        self._index = slice(0, len(selection.site)) if index is None else index
        self.site = selection.site[self._index]
        self._matrices: dict[object, Floats] = {}
        self._lengths: dict[Matrix, Floats] = {}
        self.notes: dict[object, Any] = {}
        self._shared: dict[object, Any] | None = None
        self._held: tuple[Selection, Codes | slice] | None = None

    def __len__(self) -> int:
        return len(self.site)

    def subset(self, keep: Mask | Codes, passing: bool = False) -> "Rows":
        places = np.flatnonzero(keep) if keep.dtype == bool else keep
        places = places + self._index.start if isinstance(self._index, slice) else self._index[places]
        if len(places) and places[-1] - places[0] == len(places) - 1 and (np.diff(places) == 1).all():
            return Rows(self.selection, slice(int(places[0]), int(places[-1]) + 1), passing)
        return Rows(self.selection, places, passing)

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        """Rows that are made of the parts' own blocks, and so share their matrices."""
        rows = cls(parts[0].selection, np.concatenate([part._places for part in parts]))
        rows._blocks = [block for part in parts for block in part.blocks]
        return rows

    def chances(self) -> Floats:
        """A low-discrepancy (golden ratio) sequence in [0, 1) over each site's rows, for subsampling."""
        return np.asarray(self.of(self.selection.ranks) * np.uint32(_GOLDEN) / 2.0**32)

    def stride(self, asked: int) -> int:
        """The subsampling stride, which is 1 under a policy, since its rules count all the rows."""
        return 1 if self.selection.min_cell else asked

    def thinned(self, design: Matrix, weights: Floats, stride: int) -> tuple[Codes, Floats]:
        """An importance sample of about one row in `stride`, with its inverse probability weights.

        A row's probability rises with its contribution to the Hessian, up to 1.
        """
        if (sizes := self.notes.get(("sizes", design))) is None:
            squares = np.square(self.matrix(design))
            sizes = self.notes["sizes", design] = squares @ (1 / np.maximum(squares.sum(axis=0), 1e-300))
        shares = np.abs(weights) * sizes
        shares = np.minimum((shares / max(shares.mean(), 1e-300) + 1) / (2 * stride), 1)
        some = np.flatnonzero(~(self.chances() >= shares))
        return some, 1 / shares[some]

    def once(self, key: object, compute: Callable[[], T]) -> T:
        """Compute a value once for all the queries that share a pass over this block."""
        if self._shared is None:
            return compute()
        if key not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]  # type: ignore[no-any-return]

    def sum_each(self, kernels: Sequence[Callable[["Rows"], Any]]) -> list[Any]:
        """Several sums in one pass over the rows."""
        return self.sum(lambda block: block.sharing(kernels))

    def sharing(self, kernels: Sequence[Callable[["Rows"], Any]]) -> list[Any]:
        """Several functions of this block, which share whatever they work out through `once`."""
        self._shared = {}
        try:
            return [kernel(self) for kernel in kernels]
        finally:
            self._shared = None

    @cached_property
    def _places(self) -> Codes:
        index = self._index
        return np.arange(index.start, index.start + len(self)) if isinstance(index, slice) else index

    def of(self, array: NDArray[Any]) -> NDArray[Any]:
        """These rows of an array that covers the whole selection."""
        return array[self._index]

    def draws(self, seed: int) -> Floats:
        return uniform(self.of(self.selection.row_keys), seed)

    def in_fold(self, fold: Fold) -> Mask:
        return np.asarray((self.of(self.selection.folds(fold)) == fold.place) == fold.held)

    @property
    def _source(self) -> tuple[Selection, Codes | slice]:
        """The selection that holds these rows' values, and their index in it.

        Streamed rows are read into memory if they fit in one window.
        """
        if self._held is None:
            window = self.selection.window(self._index) if 0 < len(self) <= WINDOW else None
            self._held = (self.selection, self._index) if window is None else (window, slice(0, len(self)))
        return self._held

    def values(self, expression: Expression) -> Values:
        source, index = self._source
        return source.values(expression)[index]

    def recorded(self, expression: Expression) -> "Rows":
        """Those of these rows that have a value."""
        if not self.selection.row_filter.may_lack(self.selection.table.sites):
            return self
        return self.subset(~missing(self.values(expression)), passing=True)

    def numbers(self, expression: Expression) -> Floats:
        source, index = self._source
        return source.numbers(expression)[index]

    def arms(self, arm: Expression) -> Floats:
        """Each arm's indicator, with a row for each arm."""
        return np.asarray(np.arange(count_arms(arm))[:, None] == self.numbers(arm), float)

    def codes(self, factor: Categorical) -> Floats:
        source, index = self._source
        return source.codes(factor)[index]

    def group(self, groups: Groups) -> Codes:
        """Each row's site label: the site's index in `groups.own`, or the next index for other sites."""

        def by_site() -> Codes:
            places = {name: place for place, name in enumerate(groups.own)}
            return np.array([places.get(name, len(places)) for name in self.selection.table.sites])

        return self.selection.remember(groups, by_site)[self.site]

    def matrix(self, design: Matrix) -> Floats:
        """A design's matrix, kept for later rounds while the workspace has room."""
        return self._kept(design, lambda: design.fill(self))

    def pieces(self, design: Matrix) -> list[tuple[Any, Any, Floats]]:
        """The submatrices of a design's matrix, each after its row and column indices.

        A design with a copy for each arm is zero outside each row's own arm, and those zeros are left out.
        """
        if not isinstance(design, Extended) or design.arm is None:
            return [(slice(None), slice(None), self.matrix(design))]
        width, arm = design.design.width, design.arm
        shared = [design.design, *([design.sites] if design.sites else [])]
        if (key := ("arms", arm)) not in self.notes:
            self.notes[key] = [*map(np.flatnonzero, self.arms(arm))]

        def piece(side: int, places: Codes) -> tuple[Codes, Codes, Floats]:
            def fill() -> Floats:
                parts = [self.matrix(each).T.take(places, axis=1) for each in shared]
                return (np.concatenate(parts) if parts[1:] else parts[0]).T

            columns = np.r_[side * width : (side + 1) * width, count_arms(arm) * width : design.width]
            return places, columns, self._kept((design, side), fill)

        return [piece(*each) for each in enumerate(self.notes[key])]

    def coded(self, design: Matrix) -> Coded | None:
        """A design's matrix with its wide categories kept as codes, where that is quicker."""
        if len(self.selection.site) <= BLOCK or not (parted := coded_parts(design)):
            return None
        if (found := self.notes.get(("coded", design))) is None:
            rest, factors, places = parted
            codes = [self.codes(factor).astype(np.intp) for factor in factors]
            found = self.notes["coded", design] = Coded(
                self.matrix(rest), codes, [len(each.levels) for each in factors], places
            )
        return found

    def _kept(self, design: object, fill: Callable[[], Floats]) -> Floats:
        matrix = self._matrices.get(design)
        if matrix is None:
            matrix = self.once(design, fill)
            if not self._passing and matrix.nbytes <= self.selection.workspace.memory:
                self.selection.workspace.memory -= matrix.nbytes
                self._matrices[design] = matrix
        return matrix

    def lengths(self, design: Matrix) -> Floats:
        """The Euclidean norm of each row of a design's matrix."""
        if design not in self._lengths:
            self._lengths[design] = np.linalg.norm(self.matrix(design), axis=1)
        return self._lengths[design]

    def site_means(self, design: Design) -> Floats:
        """In each row, the means of a design's columns over its whole site if that is small, or else 0."""
        if design.width and self.selection.rows_stand_alone:
            raise PolicyError("Under privacy, no row's part may depend on other rows.")

        def by_site() -> Floats:
            totals = np.zeros((len(self.selection.sizes), design.width))
            for block in Rows(self.selection).blocks if design.width else ():
                for total, column in zip(totals.T, design.fill(block).T, strict=True):
                    np.add.at(total, block.site, column)
            sizes = self.selection.sizes[:, None]
            return np.where(sizes <= SMALL_SITE, totals / np.maximum(sizes, 1), 0)

        return self.selection.remember(("means", design), by_site)[self.site]

    def _cut(self, size: int, passing: bool) -> Iterator["Rows"]:
        index = self._index
        for start, stop in pairwise([*range(0, len(self), size), len(self)]):
            own = (
                slice(index.start + start, index.start + stop)
                if isinstance(index, slice)
                else index[start:stop]
            )
            rows = Rows(self.selection, own, passing)
            if self.selection.streams and not self._is_streamed:
                rows._held = self._source[0], slice(start, stop)
            yield rows

    @property
    def _is_streamed(self) -> bool:
        return self.selection.streams and len(self) > WINDOW

    @cached_property
    def _blocks(self) -> list["Rows"]:
        return [*self._cut(BLOCK, self._passing)]

    @property
    def blocks(self) -> Iterable["Rows"]:
        if self._is_streamed:
            return (block for window in self._cut(WINDOW, True) for block in window.blocks)
        return [self] if len(self) <= BLOCK else self._blocks

    def sum(self, kernel: Callable[["Rows"], T], whole: int = 0) -> T:
        """Add up a function of each block. Up to `whole` rows are one block, for a kernel that is light."""

        def task(blocks: Iterable[Rows]) -> T:
            with np.errstate(all="ignore"):  # A wild trial step may overflow; the solver then steps back.
                return reduce(add, map(kernel, blocks))

        if self._is_streamed:
            return reduce(add, (window.sum(kernel) for window in self._cut(WINDOW, True)))
        first, *rest = [self] if len(self) <= whole else self.blocks
        total = task([first])  # Alone, so that the threads find the selection's values ready.
        tasks = [rest[start : start + _BLOCKS_A_TASK] for start in range(0, len(rest), _BLOCKS_A_TASK)]
        threads = self.selection.workspace.threads
        return reduce(
            add, threads.map(task, tasks) if threads and len(tasks) > 1 else map(task, tasks), total
        )

    def clusters(self, cluster: Expression) -> tuple[Codes, int]:
        """Each row's cluster, numbered from 0 and nested within sites.

        Also returns how many identifiers recur at another of the sites that are answering together.
        """
        if (key := ("clusters", cluster)) not in self.notes:
            labels = as_labels(self.selection.evaluate(cluster, self.selection.index))[self._index]
            alone = labels.codes < 0  # A row with no cluster is one by itself.
            keys = np.where(alone, -1 - np.arange(len(self)), self.site * len(labels.levels) + labels.codes)
            keys, codes = np.unique(keys, return_inverse=True)
            self.notes[key] = codes, len(keys) - len(labels.present()) - int(alone.sum())
        return self.notes[key]  # type: ignore[no-any-return]

    def whole_clusters(self, cluster: Expression) -> list[tuple["Rows", Codes]]:
        """Blocks that never split a cluster, each with its rows' clusters numbered from 0.

        Streamed rows are one such block, since gathering scattered rows would read the file many times.
        """
        if (key := ("whole clusters", cluster)) not in self.notes:
            codes, _ = self.clusters(cluster)
            self.notes[key] = [(self, codes)]
            if len(self) > BLOCK and not self.selection.streams:
                # Clusters go in the order of their first rows, so rows that lie together stay together.
                firsts = np.full(codes.max() + 1, len(self))
                np.minimum.at(firsts, codes, np.arange(len(self)))
                order, sizes = np.argsort(firsts), np.bincount(codes)
                block = np.empty(len(sizes), np.intp)
                block[order] = (np.cumsum(sizes[order]) - sizes[order]) // BLOCK
                rows = np.argsort(block.astype(np.min_scalar_type(block.max()))[codes], kind="stable")
                parts = np.split(rows, np.flatnonzero(np.diff(block[codes[rows]])) + 1)
                self.notes[key] = [
                    (self.subset(part), np.unique(codes[part], return_inverse=True)[1]) for part in parts
                ]
        return self.notes[key]  # type: ignore[no-any-return]

    def sum_over_clusters(self, kernel: Callable[["Rows", Codes], T], cluster: Expression) -> T:
        """Add up a function of each of the `whole_clusters` blocks and its rows' clusters."""

        def task(block: tuple[Rows, Codes]) -> T:
            with np.errstate(all="ignore"):
                return kernel(*block)

        first, *rest = self.whole_clusters(cluster)
        total = task(first)
        threads = self.selection.workspace.threads
        return reduce(add, threads.map(task, rest) if threads else map(task, rest), total)

    def stack(self, kernel: Callable[["Rows"], Floats]) -> Floats:
        """A function's values for all rows, for a query that then adds them up by site or by cluster."""
        return np.concatenate([kernel(block) for block in self.blocks])
