"""The rows of a table that a row filter selects, with their values computed once and cached."""

from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from unpooled.engine.rounds import Fold, RowFilter
from unpooled.errors import DataError, listing
from unpooled.formula.expressions import (
    SITE,
    Column,
    Expression,
    as_written,
    call,
    columns_in,
    evaluate,
    is_fixed,
    walk,
)
from unpooled.formula.factors import RARE, Categorical
from unpooled.formula.values import (
    BadValue,
    Codes,
    Floats,
    Labels,
    Mask,
    Values,
    as_covariate,
    as_labels,
    as_numbers,
    missing,
    numeral,
)
from unpooled.numerics import draws
from unpooled.numerics.far_values import pulled_in

T = TypeVar("T")
S = TypeVar("S", bound="Selection")

# A site of this many rows, none with a value, lacks the column. A smaller one may just be unlucky.
_LACKING = 50


class Table(Protocol):
    """The rows of one or more whole sites."""

    @property
    def sites(self) -> tuple[str, ...]: ...
    @property
    def site(self) -> Codes: ...
    @property
    def site_column(self) -> str | None: ...
    @property
    def named(self) -> bool: ...
    def columns(self, names: tuple[str, ...], may_lack: tuple[str, ...] = ()) -> list[Values]: ...
    @property
    def by_cell(self) -> "Table": ...
    def locate(self, row: int) -> str: ...


class Summary(NamedTuple):
    """A column's sum and sum of squares, and whether any value is neither 0 nor 1."""

    total: float
    squares: float
    varied: bool


def summary_of(values: Floats) -> Summary:
    with np.errstate(all="ignore"):
        varied = any(((x != 0) & (x != 1)).any() for x in (values[:32], values))
        return Summary(float(np.einsum("i->", values)), float(values @ values), varied)


@dataclass
class Workspace:
    """What answering may use: threads, and bytes of memory for keeping matrices between rounds."""

    threads: Executor | None = None
    memory: int = 2 << 30


@dataclass(frozen=True)
class Limits:
    """How many `parameters` each site may release about itself, and the columns that they must not use.

    For each column, `thin` marks the sites where it has a small cell (`min_cell`), and `ruled` those where
    one row dominates its sum of squares (`max_share`).
    """

    parameters: Floats
    thin: dict[str, Mask] = field(default_factory=dict)
    ruled: dict[str, Mask] = field(default_factory=dict)

    def withholds(self, columns: Iterable[str]) -> Mask:
        """The sites that release nothing of their own about one of these columns."""
        marks = [each[name] for name in columns for each in (self.thin, self.ruled) if name in each]
        return np.any([np.zeros(len(self.parameters), bool), *marks], axis=0)  # type: ignore[no-any-return]

    @cached_property
    def allowance(self) -> Floats:
        """The parameters allowed in an output that may rest on any column."""
        return np.where(self.withholds([*self.thin, *self.ruled]), 0.0, self.parameters)


class Selection:
    """The rows that a row filter picks from a table.

    The site's policy sets `min_cell`, the `limits` on what each site releases about itself, `judge` (the
    limits for another selection of the same table) and `alone` (the scope reaches only one site).
    """

    rows_stand_alone = False
    streams = False
    _pulled: frozenset[Expression] = frozenset()
    _summaries: dict[str, Summary]

    def __init__(self, table: Table, row_filter: RowFilter, workspace: Workspace, min_cell: int = 0) -> None:
        self._start(table, row_filter, workspace, min_cell)
        names = (*row_filter.columns, *columns_in(row_filter.where))
        self._columns = self._load(names)

        eligible = complete = np.ones(len(table.site), bool)
        if row_filter.where is not None:
            verdict = as_numbers(self.evaluate(call("condition", row_filter.where), slice(None)), "where")
            eligible, complete = verdict != 0, verdict == 1
        excused = self._excuse_target_site(eligible)
        self._summaries = self._summarise()
        for name in row_filter.columns:
            if name in row_filter.optional or name in self._summaries:
                continue
            absent = missing(self._columns[name])
            if name in excused:
                absent &= ~excused[name]
            if absent.any():
                self._check_recorded(name, eligible, absent)
                complete = complete & ~absent
                self.lacking[name] = int((absent & eligible).sum())
        self._select(complete, eligible)
        if not isinstance(self.index, slice):
            self._summaries = {}

    def _load(self, names: tuple[str, ...]) -> dict[str, Values]:
        return dict(
            zip(names, self.table.columns(names, self.row_filter.may_lack(self.table.sites)), strict=True)
        )

    def window(self, index: Codes | slice) -> "Selection | None":
        """Some selected rows, read into memory, or None if the selection is not streamed."""
        return None

    def _copied(self, kind: type[S], **changes: Any) -> S:
        """The same rows under another class, with empty caches."""
        new = kind.__new__(kind)
        vars(new).update(vars(self), _cache={}, parts={}, imputed={}, **changes)
        return new

    def pulling_in(self: S) -> S:
        """The same rows, with the covariates' outliers winsorised (numerics/far_values.py).

        Each site finds them from its own rows alone, so that no total ever holds one.
        """
        return self._copied(type(self), _pulled=self.row_filter.covariates, _summaries={})

    def has_far_values(self, expression: Expression) -> bool:
        parts = [each for each in walk(expression) if each in self._pulled and is_fixed(each)]
        for each in parts:
            self.values(each)
        return any(("far", each) in self._cache for each in parts)

    def _pull_in(self, expression: Expression, values: Values) -> Values:
        if isinstance(values, Labels) or as_written(expression) not in self._pulled:
            return values

        def by_site() -> list[Codes | slice]:
            edges = np.cumsum(np.bincount(self.site))[:-1]
            return [*np.split(np.argsort(self.site, kind="stable"), edges)] if len(edges) else [slice(None)]

        pulled, coded = pulled_in(values, self.remember("by site", by_site))
        if coded.any():
            problem = f"{str(expression)!r} repeats a value far from all its others"
            cure = "If that means unknown, declare it with missing_codes. If not, take a log, or use cut()."
            raise self._error(BadValue(coded, problem, cure, values), self.index)
        if pulled is not values:
            self._cache["far", expression] = True
        return pulled

    def _summarise(self) -> dict[str, Summary]:
        """The `Summary` of each numeric column that has no missing or infinite value."""

        def one(name: str) -> Summary | None:
            values = self._columns[name]
            return None if isinstance(values, Labels) else summary_of(values)

        names, threads = self.row_filter.columns, self.workspace.threads
        found = (
            threads.map(one, names)
            if threads and len(self.table.site) > 50_000 and not self.streams
            else map(one, names)
        )
        return {
            name: each for name, each in zip(names, found, strict=True) if each and np.isfinite(each.squares)
        }

    def summary(self, expression: Expression) -> Summary | None:
        """The `Summary` of a plain column over the whole selection, if it is known."""
        return self._summaries.get(expression.name) if isinstance(expression, Column) else None

    def _excuse_target_site(self, eligible: Mask) -> dict[str, Mask]:
        """Blank a target site's `columns` if it lacks one, and give the rows that may lack each."""
        target_site, sites = self.row_filter.target_site, self.table.sites
        if target_site is None or target_site.site not in sites:
            return {}
        there = self.table.site == sites.index(target_site.site)
        if not any(missing(self._columns[name])[there & eligible].all() for name in target_site.columns):
            return {}
        for name in target_site.columns:
            values = self._columns[name]
            self._columns[name] = (
                replace(values, codes=np.where(there, -1, values.codes))
                if isinstance(values, Labels)
                else np.where(there, np.nan, values)
            )
        return dict.fromkeys(target_site.columns + target_site.spared, there)

    def _start(self, table: Table, row_filter: RowFilter, workspace: Workspace, min_cell: int) -> None:
        self.table = table
        self.row_filter = row_filter
        self.workspace = workspace
        self.min_cell = min_cell
        self.limits = Limits(np.full(len(table.sites), np.inf if table.named else 0.0))
        self._cache: dict[Any, Any] = {}
        self._texts = dict(zip(row_filter.texts, table.columns(row_filter.texts), strict=True))
        self._summaries = {}
        self.lacking: dict[str, int] = {}
        self.alone = False
        self.imputed: dict[int, Selection] = {}
        self.parts: dict[RowFilter, Any] = {}
        self.judge: Callable[[Selection], Limits] = lambda part: part.limits

    @property
    def allowance(self) -> Floats:
        return self.limits.allowance

    def _select(self, complete: Mask, eligible: Mask) -> None:
        table = self.table
        self.index: Codes | slice = slice(None) if complete.all() else np.flatnonzero(complete)
        self.left_out = np.flatnonzero(eligible & ~complete)
        # Zeros that are never written take no memory.
        self.site = table.site[self.index] if table.sites[1:] else np.zeros(int(complete.sum()), np.intp)
        self.sizes = np.bincount(self.site, minlength=len(table.sites))

    @cached_property
    def largest(self) -> int:
        return int(self.sizes.max())

    @cached_property
    def keys(self) -> draws.Keys:
        """Each site's key for random draws."""
        return draws.keys_of(self.table.sites)

    @cached_property
    def row_keys(self) -> draws.Keys:
        """Each row's key for random draws, from its site and its position there."""
        return draws.mixed(self.keys[self.site], self.ranks.astype(np.uint64))

    @cached_property
    def ranks(self) -> NDArray[np.uint32]:
        """Each row's position among its site's rows."""
        ranks = np.arange(len(self.site), dtype=np.uint32)
        if len(self.sizes) > 1:
            ranks -= np.repeat((np.cumsum(self.sizes) - self.sizes).astype(np.uint32), self.sizes)
            if (self.site[1:] < self.site[:-1]).any():
                ranks[np.argsort(self.site.astype(np.min_scalar_type(len(self.sizes))), kind="stable")] = (
                    ranks.copy()
                )
        return ranks

    def folds(self, fold: Fold) -> Codes:
        """Each row's fold."""

        def compute() -> Codes:
            keys = self.keys[self.site] if fold.by_site or fold.cluster else self.row_keys
            if fold.cluster is not None:
                labels = as_labels(self.evaluate(fold.cluster, self.index))
                keys = draws.mixed(keys, draws.keys_of([*labels.levels, ""])[labels.codes])
                keys = np.where(labels.codes < 0, self.row_keys, keys)
            return (draws.uniform(keys, fold.seed) * fold.count).astype(np.intp)

        return self.remember(("folds", fold.count, fold.seed, fold.by_site, fold.cluster), compute)

    def gaps(self, expression: Expression) -> Mask:
        """The selected rows that are missing one of the expression's columns, where that is allowed."""
        gaps = np.zeros(len(self.site), bool)
        for name in {*columns_in(expression)} & {*self.row_filter.may_lack(self.table.sites)}:
            gaps |= missing(self._columns[name])[self.index]
        return gaps

    def text(self, name: str) -> Labels:
        return as_labels(self._texts[name])[self.index]

    def remember(self, key: Any, compute: Callable[[], T]) -> T:
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]  # type: ignore[no-any-return]

    def evaluate(self, expression: Expression, index: Codes | slice) -> Values:
        """An expression's values in any rows of the table."""
        try:
            return evaluate(expression, lambda name: self._columns[name][index], len(self.table.site[index]))
        except BadValue as bad:
            raise self._error(bad, index) from None

    def values(self, expression: Expression) -> Values:
        """An expression as a number or as a category, in the selected rows."""

        def compute() -> Values:
            if isinstance(expression, Column) and self.summary(expression):
                return self._columns[expression.name]
            try:
                return _finite(
                    as_covariate(self.evaluate(expression, self.index), name),
                    name,
                    lambda: self.gaps(expression),
                )
            except BadValue as bad:
                raise self._error(bad, self.index) from None

        if expression not in self._cache:
            name = str(expression)
            self._cache[expression] = self._pull_in(expression, compute())
        return self._cache[expression]  # type: ignore[no-any-return]

    def numbers(self, expression: Expression) -> Floats:
        values = self.values(expression)
        return self.numbers(call("number", expression)) if isinstance(values, Labels) else values

    def codes(self, factor: Categorical) -> Floats:
        """Each row's index among the agreed levels. An unknown level is never taken for the reference."""

        def compute() -> Floats:
            labels, codes = self.places(factor)
            if np.isnan(codes).any():
                problem = f"{factor.label!r} has a level that is not among {listing(factor.levels)}"
                bad = BadValue(np.isnan(codes), problem, "List it, or leave those rows out.", labels)
                raise self._error(bad, self.index)
            return codes

        return self.remember(("codes", factor.expression, factor.levels), compute)

    def places(self, factor: Categorical) -> tuple[Labels, Floats]:
        labels = as_labels(self.evaluate(factor.expression, self.index))
        places = {level: float(place) for place, level in enumerate(factor.levels)}
        return labels, labels.map(lambda level: places.get(level, places.get(RARE, np.nan)))

    def _check_recorded(self, name: str, eligible: Mask, absent: Mask) -> None:
        site, count = self.table.site, len(self.table.sites)
        sizes = np.bincount(site[eligible], minlength=count)
        lacking = (np.bincount(site[eligible & ~absent], minlength=count) == 0) & (sizes >= _LACKING)
        if lacking.any():
            cure = f"Leave the column out, or the site, as in where=\"{SITE} != 'name'\"."
            raise self._error(BadValue(lacking[site], f"Column {name!r} has no values", cure), slice(None))

    def _error(self, bad: BadValue, index: Codes | slice) -> DataError:
        site = self.table.site[index]
        sites = [self.table.sites[code] for code in np.unique(site[bad.rows])]
        example = ""
        if bad.values is not None and not self.min_cell:  # Under a policy no value leaves, even in an error.
            first = int(bad.rows.argmax())
            values = bad.values
            text = (
                values.levels[values.codes[first]] if isinstance(values, Labels) else numeral(values[first])
            )
            line = self.table.locate(int(np.arange(len(self.table.site))[index][first]))
            example = f" (such as {text[:40]!r}, in {line})"
        place = ("site" if self.table.named else "row") + "s" * (len(sites) > 1)
        return DataError(f"{bad.problem}{example} at {place} {listing(sites)}. {bad.cure}")


def _finite(values: Values, name: str, gaps: Callable[[], Mask]) -> Values:
    if isinstance(values, Labels):
        wrong = missing(values)
    elif np.isfinite(values @ values):
        return values
    else:
        wrong = ~(np.abs(values) < 1e100)
    if wrong.any() and (wrong := wrong & ~(gaps() & missing(values))).any():
        cure = "Look for an infinity, a log of zero or a division by zero. Leave those rows out with where."
        raise BadValue(wrong, f"{name!r} is not a finite number in some rows", cure)
    return values
