"""Queries for data-quality checks across sites. What they reveal of one site is coarse on purpose."""

import json
import re
from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol, cast

import numpy as np

from unpooled.engine.releases import Cells, Releases
from unpooled.engine.rounds import Query
from unpooled.engine.rows import Rows
from unpooled.engine.sums import PerSite, Sums
from unpooled.formula.expressions import Column
from unpooled.formula.values import (
    Codes,
    Floats,
    Labels,
    Mask,
    Values,
    answers,
    missing,
    numeral,
    read_number,
)

ENOUGH = 20
"""The fewest values from which a site gives a scale, or is said to be constant."""
FEW = 12
"""The most distinct numbers that may be a category's codes."""
MAX_NAMED = 50
USUAL_CODES = (0.0, -1.0, -9.0, -99.0, -999.0, 99.0, 999.0, 9999.0, 99_999.0, 999_999.0)
# An outlier is over _LEAP times the next smaller value, and over _FAR times the median.
_LEAP, _FAR = 20, 300
IDENTIFIER = re.compile(
    r"(?i)(^|[ _.])id($|[ _.])|(?-i:[a-z]I[Dd]$)|^((unique)?pt?id|mrn|ssn|rownames)$"
    r"|(patient|stay|visit|subject|record|case|nhs).?(id|no|number)$"
)


class Catalogue(Protocol):
    """What a table knows of its columns before any is chosen."""

    def offers(self, wanted: Sequence[str]) -> Iterator[tuple[list[str], list[str]]]: ...
    def fault(self, name: str) -> str: ...


class OfferedColumns(Sums, frozen=True, tag="Offers"):
    """In JSON: sites with the columns that they offer, and columns with why they can't be read."""

    columns_offered: tuple[str, ...]
    columns_unreadable: tuple[str, ...]


class ListColumns(Query[OfferedColumns], frozen=True, tag="Inventory"):
    releases: ClassVar[Releases] = Releases(
        "the names of the columns on offer, and whether each can be read",
        "the names of the columns on offer, and whether each can be read",
        unmasked=("columns_offered", "columns_unreadable"),
    )
    wanted: tuple[str, ...] = ()

    def cells(self) -> list[Cells]:
        """It reads no row."""
        return []

    def answer(self, rows: Rows) -> OfferedColumns:
        table = cast(Catalogue, rows.selection.table)
        offers = [*table.offers(self.wanted)]
        common = [name for name in offers[0][1] if all(name in names for _, names in offers)]
        faults = [(name, fault) for name in common if (fault := table.fault(name))]
        return OfferedColumns(tuple(map(_packed, offers)), tuple(map(_packed, faults)))


class Form(IntEnum):
    """What a column holds at a site."""

    EMPTY = 0
    ANSWERS = 1
    ZERO_ONE = 2
    NUMBERS = 3
    DATES = 4
    TEXT = 5
    MIXED = 6


class Sketch(NamedTuple):
    """A column at one site, with NaN for what is withheld.

    `gaps` is the proportion missing. `centre` and `spread` are the mean and standard deviation of log |x|.
    `code` is a usual missing-value code that lies far from the other values.
    """

    rows: float
    gaps: float
    form: float
    centre: float
    spread: float
    constant: float
    code: float


class ColumnProfile(Sums, frozen=True, tag="Outline"):
    """A column over all sites, in which `forms`, `fractional`, `many_valued` and `far` count sites.

    `pairs` counts the pairs of recorded values within a site, and `ties` those that are equal.
    """

    rows: int
    recorded: int
    forms: Floats
    fractional: int
    many_valued: int
    pairs: float
    ties: float
    listed: tuple[str, ...]
    levels_by_site: tuple[str, ...]
    rows_share_missing_type_and_scale: PerSite
    far: int = 0

    @property
    def repeats(self) -> float:
        return self.ties / max(self.pairs, 1)

    @property
    def sketches(self) -> dict[str, Sketch]:
        own = self.rows_share_missing_type_and_scale
        return {site: Sketch(*row) for site, row in zip(own.sites, own.values.tolist(), strict=True)}

    @property
    def levels(self) -> dict[str, list[str]]:
        return dict(map(json.loads, self.levels_by_site))


class Profile(Query[ColumnProfile], frozen=True):
    releases: ClassVar[Releases] = Releases(
        "for each column, its type and common levels here, its share missing and its scale (both rounded), "
        "its value if it never varies, and (masked) whether any number is far from the rest",
        "for each column, its type and common levels here, its share missing and its scale (both rounded), "
        "its value if it never varies, and (masked) whether any number is far from the rest",
        unmasked=("listed", "levels_by_site", "rows_share_missing_type_and_scale"),
    )
    column: Column

    def cells(self) -> list[Cells]:
        return [Cells(self.column, per_site=True), Cells(self.column, kind="gaps")]

    @property
    def parameters(self) -> int:
        return 3

    def answer(self, rows: Rows) -> ColumnProfile:
        selection = rows.selection
        values = selection.table.columns((self.column.name,))[0][selection.index]
        values = values[rows.of(np.arange(len(selection.site)))]
        sites, least = selection.table.sites, max(selection.min_cell, 1)
        cells = _Cells(values, rows.site, len(sites))
        sizes = np.bincount(rows.site, minlength=len(sites))
        allowed = (selection.allowance >= self.parameters) & (sizes >= least)

        recorded = cells.by_site(cells.sizes)
        gaps = np.clip(np.round(20 * (1 - recorded / np.maximum(sizes, 1))) / 20, 0.05, 0.95)
        gaps = np.where(recorded < least, 1.0, np.where(sizes - recorded < least, 0.0, gaps))
        common = cells.sizes >= least
        # A few rows with another value must not show, so a column counts as constant despite them.
        constant = (
            (cells.by_site(common) == 1)
            & (cells.by_site(cells.sizes * ~common) < least)
            & (recorded >= ENOUGH)
        )
        value = np.where(constant, cells.by_site(np.where(common, cells.numbers, 0)), np.nan)
        code = cells.code(max(least, 5))
        details = [cells.forms(least), *cells.scale(max(least, ENOUGH)), value, code]
        sketches = np.column_stack([sizes, gaps, *np.where(recorded < least, np.nan, details)])

        named = common & cells.nameable & (not IDENTIFIER.search(self.column.name) or cells.two_at_most)
        named &= allowed[cells.site] | (cells.sizes < sizes[cells.site]) | (not selection.min_cell)
        by_site: dict[str, list[str]] = {}
        for cell in np.flatnonzero(named & allowed[cells.site]):
            by_site.setdefault(sites[cells.site[cell]], []).append(cells.name(cells.codes[cell]))
        return ColumnProfile(
            len(rows),
            int(recorded.sum()),
            np.bincount(cells.forms(), minlength=len(Form)).astype(float),
            int(np.count_nonzero(cells.by_site(cells.numbers % 1 > 0))),
            int(np.count_nonzero(cells.by_site(None) > 2)),
            float(recorded @ (recorded - 1) / 2),
            float(cells.sizes @ (cells.sizes - 1) / 2),
            tuple(sorted(map(cells.name, np.unique(cells.codes[named])))),
            tuple(_packed([site, sorted(levels)]) for site, levels in by_site.items()),
            PerSite(tuple(sites[code] for code in np.flatnonzero(allowed)), sketches[allowed]),
            cells.far(np.where(allowed, code, np.nan)),
        )


class _Cells:
    """Each distinct value at each site: its `site`, its code, its number or NaN, and its count of rows."""

    def __init__(self, values: Values, site: Codes, sites: int) -> None:
        self._values = values
        self._sites = sites
        known = ~missing(values)
        if isinstance(values, Labels):
            self._numbers, codes = np.array([*map(read_number, values.levels)]), values.codes[known]
        else:
            self._numbers, codes = np.unique(values[known], return_inverse=True)
        count = max(len(self._numbers), 1)
        cells, self.sizes = np.unique(site[known] * count + codes, return_counts=True)
        self.site, self.codes = np.divmod(cells, count)
        self.numbers: Floats = self._numbers[self.codes]
        self._words = np.isnan(self.numbers)

    def by_site(self, weights: Any) -> Floats:
        return np.bincount(self.site, weights, self._sites).astype(float)

    def name(self, code: int) -> str:
        return self._values.levels[code] if isinstance(self._values, Labels) else numeral(self._numbers[code])

    def forms(self, least: int = 1) -> Codes:
        """Each site's `Form`, ignoring values of another form in fewer than `least` rows."""

        def some(cells: Mask) -> Mask:
            return self.by_site(self.sizes * cells) >= least

        values, yes_no, dates = self._values, np.zeros(len(self.codes), bool), False
        if isinstance(values, Labels) and not (dates := values.origin == "date"):
            whole = bool(answers(values.levels) or (values.stored and {*values.stored} <= {0, 1}))
            yes_no = np.array([whole or bool(answers([level])) for level in values.levels], bool)[self.codes]
        cases = {
            Form.EMPTY: ~some(self.sizes > 0),
            Form.DATES: np.full(self._sites, dates),
            Form.ZERO_ONE: ~some(~np.isin(self.numbers, (0, 1))),
            Form.NUMBERS: ~some(self._words),
            Form.MIXED: some(~self._words),
            Form.ANSWERS: ~some(~yes_no),
        }
        return np.select([*cases.values()], [*cases], Form.TEXT)

    @property
    def nameable(self) -> Mask:
        """The values that may be named: levels of a category, and never dates or measurements."""
        few = np.where(self._words, self.by_site(self._words)[self.site] <= MAX_NAMED, self._coded[self.site])
        return np.asarray(few & (self.forms()[self.site] != Form.DATES))

    @property
    def two_at_most(self) -> Mask:
        return np.asarray(self.by_site(None)[self.site] <= 2)

    @cached_property
    def _coded(self) -> Mask:
        return np.asarray((self.by_site(~self._words) <= FEW) & (self.by_site(self.numbers % 1 > 0) == 0))

    def _moments(self, x: Floats, used: Mask) -> tuple[Floats, Floats, Floats]:
        weights, x = self.sizes * used, np.where(used, x, 0)
        count = self.by_site(weights)
        mean = self.by_site(weights * x) / count
        return count, mean, np.sqrt(self.by_site(weights * (x - mean[self.site]) ** 2) / count)

    @cached_property
    def _ordinary(self) -> Mask:
        return np.asarray(np.isfinite(self.numbers) & ~np.isin(self.numbers, USUAL_CODES))

    def scale(self, least: int) -> Floats:
        count, *moments = self._moments(np.log(np.abs(self.numbers)), self._ordinary)
        varied = self.by_site(self._ordinary) > 5
        return np.where((count >= least) & varied, np.round(20 * np.array(moments)) / 20, np.nan)

    def code(self, least: int) -> Floats:
        """Each site's lowest usual missing-value code that has `least` rows and is far from other values."""
        count, _, spread = self._moments(self.numbers, self._ordinary)
        low, high = np.full((2, self._sites), [[np.inf], [-np.inf]])
        np.minimum.at(low, self.site[self._ordinary], self.numbers[self._ordinary])
        np.maximum.at(high, self.site[self._ordinary], self.numbers[self._ordinary])
        gap = np.maximum(low[self.site] - self.numbers, self.numbers - high[self.site])
        apart = gap > 1.25 * spread[self.site]
        varied = (count >= ENOUGH) & (self.by_site(self._ordinary) > FEW)
        found = np.isin(self.numbers, USUAL_CODES) & apart & (self.sizes >= least) & varied[self.site]
        codes = np.full(self._sites, np.nan)
        np.fmin.at(codes, self.site[found], self.numbers[found])
        return codes

    def far(self, codes: Floats) -> int:
        """How many sites have an outlier in absolute value, other than their missing-value code.

        On the log scale, the gap below it must also exceed six times the distance from the median to the
        upper quartile, which allows for skew.
        """
        used = np.isfinite(self.numbers) & (self.numbers != 0) & (self.numbers != codes[self.site])
        counts, logs = self.by_site(self.sizes * used), np.log(np.abs(self.numbers[used]))
        if not used.any():
            return 0
        order = np.lexsort((logs, self.site[used]))
        site, logs, ranks = self.site[used][order], logs[order], self.sizes[used][order].cumsum()
        median, quartile = (
            logs[np.searchsorted(ranks, counts.cumsum() - above * counts)][site] for above in (0.5, 0.25)
        )
        leaps = np.diff(logs, prepend=np.inf) > np.maximum(np.log(_LEAP), 6 * (quartile - median))
        return len(np.unique(site[leaps & (logs > median + np.log(_FAR)) & (counts[site] >= ENOUGH)]))


def _packed(parts: Sequence[Any]) -> str:
    return json.dumps(parts, ensure_ascii=False)


QUERIES: tuple[type[Query[Any]], ...] = (ListColumns, Profile)
