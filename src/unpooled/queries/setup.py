"""Queries that set an analysis up: what the columns hold, and who is counted."""

import json
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Annotated, ClassVar

import numpy as np
from msgspec import Meta
from msgspec.structs import replace

from unpooled.disclosure.cells import small
from unpooled.engine.releases import Cells, Releases
from unpooled.engine.rounds import Query
from unpooled.engine.rows import Rows
from unpooled.engine.selection import Selection, summary_of
from unpooled.engine.sums import PerSite, Sums
from unpooled.errors import DataError
from unpooled.formula.expressions import (
    REQUIREMENTS,
    Call,
    Column,
    Expression,
    call,
    coded_in,
    count_arms,
    text_comparisons,
)
from unpooled.formula.matrices import SMALL_SITE, Design, Matrix
from unpooled.formula.values import Codes, Floats, Labels, Mask, as_labels, as_numbers, numeral, unpadded
from unpooled.queries.coding import Coding, coding_of

MAX_LEVELS = 1_000
# A site with fewer rows than this may have no value of a column by chance.
_UNLUCKY = 20


class Moments(Sums, frozen=True):
    """A number's count, sum and sum of squares. `varied` is nonzero if any value is neither 0 nor 1.

    A column in a role, such as an outcome, has its `coding` too.
    """

    n: int
    total: float
    squares: float
    varied: int
    coding: Coding | None = None

    @property
    def mean(self) -> float:
        return self.total / max(self.n, 1)

    @property
    def sd(self) -> float:
        variance = (self.squares - self.total * self.mean) / max(self.n - 1, 1)
        return float(np.sqrt(variance)) if variance > 1e-15 * self.mean**2 else 0.0


class Levels(Sums, frozen=True):
    """The levels that sites may name, the rows in other levels, and any order that the data declare.

    `with_twins` counts the sites that spell one number as two levels, such as 042 and 42. `unnamed_sites`
    counts the large sites whose rows all have one level, which they may not name.
    """

    listed: tuple[str, ...]
    unlisted: int
    order: tuple[tuple[int, str], ...]
    with_twins: int = 0
    unnamed_sites: int = 0
    disputed: int = 0


class Description(Sums, frozen=True):
    """Moments from sites that hold a number, levels from those with a category, and example sites of each."""

    moments: Moments
    levels: Levels
    number_at: tuple[str, ...] = ()
    category_at: tuple[str, ...] = ()


class Describe(Query[Description], frozen=True):
    """A number's moments, or a category's levels other than the `known` ones."""

    releases: ClassVar[Releases] = Releases(
        "totals and squares of columns, and names of levels",
        "whether each column is a number or a category, and its common levels",
        unmasked=("listed", "order", "number_at", "category_at"),
    )
    expression: Expression
    known: tuple[str, ...] = ()

    def cells(self) -> list[Cells]:
        return [Cells(self.expression)]

    def answer(self, rows: Rows) -> Description:
        selection, rows = rows.selection, rows.recorded(self.expression)
        example = tuple(selection.table.sites[code] for code in rows.site[:1] if selection.allowance[code])
        known = selection.summary(self.expression) if len(rows) == len(selection.site) else None
        values = np.empty(0) if known else rows.values(self.expression)
        if not isinstance(values, Labels):
            total, squares, varied = known or summary_of(values)
            in_role = isinstance(self.expression, Call) and self.expression.operation in REQUIREMENTS
            moments = Moments(len(rows), total, squares, int(varied))
            if in_role:
                moments = replace(moments, coding=coding_of(values, rows.site))
            return Description(moments, Levels((), 0, ()), number_at=example)
        present = values.present()
        if len(present) > MAX_LEVELS:
            raise DataError(
                f"{str(self.expression)!r} has more than the limit of {MAX_LEVELS:,} levels. "
                "Is it an identifier, or a number?"
            )
        listed, unlisted, unnamed = self._nameable(rows, values) if selection.min_cell else (present, 0, 0)
        # Whole codes place a label alike at sites that hold different parts of a scale.
        codes = values.stored or values.ranks
        coded = codes and all(code % 1 == 0 for code in codes)
        places = map(int, codes) if coded else range(len(values.levels))
        declared = zip(places, values.levels if values.origin == "ordered" else (), strict=False)
        order = tuple(each for each in declared if each[1] in listed)
        twins = _sites_with_twins(rows, values, listed)
        levels = Levels(tuple(sorted(listed)), unlisted, order, twins, unnamed, int(values.disputed))
        return Description(Moments(0, 0.0, 0.0, 0), levels, category_at=example)

    def _nameable(self, rows: Rows, labels: Labels) -> tuple[list[str], int, int]:
        """The levels that may be named, the rows in other levels, and the large sites with only such rows.

        A level needs `min_cell` rows at a site. If it has all that site's rows, the site's allowance must
        cover it too.
        """
        selection, count = rows.selection, len(labels.levels)
        cells, sizes = np.unique(rows.site * count + labels.codes, return_counts=True)
        allowed = sizes >= selection.min_cell
        whole_site = sizes == selection.sizes[cells // count]
        allowed &= ~whole_site | (selection.allowance[cells // count] >= len(self.row_filter.columns))
        known = np.isin(labels.levels, self.known)[cells % count]
        listed = [labels.levels[code] for code in np.unique(cells[allowed] % count)]
        unnamed = sizes[~allowed & ~known]
        return listed, int(unnamed.sum()), int((unnamed > max(SMALL_SITE, selection.min_cell)).sum())


def _sites_with_twins(rows: Rows, labels: Labels, listed: list[str]) -> int:
    if len({*map(unpadded, listed)}) == len(listed):
        return 0
    held = ({*labels[rows.site == site].present()} & {*listed} for site in np.unique(rows.site))
    return sum(len({*map(unpadded, own)}) < len(own) for own in held)


class Powers(Query[Floats], frozen=True):
    """Sums of the powers, from 0 to `highest`, of a standardised number."""

    releases: ClassVar[Releases] = Releases("sums of a column's powers")
    expression: Expression
    centre: float
    scale: float
    highest: Annotated[int, Meta(ge=0, le=20)]

    def cells(self) -> list[Cells]:
        return [Cells(self.expression)]

    @property
    def parameters(self) -> int:
        return self.highest + 1

    def on_block(self, rows: Rows) -> Floats:
        x = (rows.recorded(self.expression).numbers(self.expression) - self.centre) / self.scale
        return np.asarray(np.vander(x, self.highest + 1, increasing=True).sum(axis=0))


class Histogram(Query[Floats], frozen=True):
    """Counts at the nearest of `bins` evenly spaced points. The end points take all that lies beyond."""

    releases: ClassVar[Releases] = Releases("histograms, for quantiles and the knots of splines")
    expression: Expression
    start: float
    width: float
    bins: Annotated[int, Meta(ge=1, le=1_000)]

    def cells(self) -> list[Cells]:
        return [Cells(self.expression, kind="bins")]

    def on_block(self, rows: Rows) -> Floats:
        x = rows.recorded(self.expression).numbers(self.expression)
        places = np.clip(np.rint((x - self.start) / self.width), 0, self.bins - 1)
        return np.bincount(places.astype(int), minlength=self.bins).astype(float)


class CrossProducts(Query[Floats], frozen=True):
    releases: ClassVar[Releases] = Releases("sums of products of columns")
    design: Matrix

    def cells(self) -> list[Cells]:
        return [Cells(self.design)]

    @property
    def parameters(self) -> int:
        return self.design.width

    def on_block(self, rows: Rows) -> Floats:
        x = rows.matrix(self.design) if getattr(self.design, "scales", ()) else self.design.fill(rows)
        return x.T @ x


class ColumnSums(Query[Floats], frozen=True):
    releases: ClassVar[Releases] = Releases("sums of products of columns")
    design: Design

    def cells(self) -> list[Cells]:
        return [Cells(self.design)]

    def on_block(self, rows: Rows) -> Floats:
        return np.asarray(self.design.fill(rows).sum(axis=0))


class LevelCounts(Query[Floats], frozen=True, tag="Cells"):
    """For each column, the rows in which it is not 0, and those in which it is not 1.

    Then the sites at which it is not 0, and those of them that may not release a parameter for each term.
    """

    releases: ClassVar[Releases] = Releases("counts of rows in each level")
    design: Design

    def cells(self) -> list[Cells]:
        return [Cells(self.design)]

    def answer(self, rows: Rows) -> Floats:
        allowance, counts = rows.selection.allowance, np.zeros((2, self.design.width))
        present = np.zeros((len(allowance), self.design.width), bool)
        for block in rows.blocks:
            x = self.design.fill(block)
            counts += [(x != 0).sum(axis=0), (x != 1).sum(axis=0)]
            places, columns = x.nonzero()
            present[block.site[places], columns] = True
        return np.vstack(
            [counts, present.sum(axis=0), present[allowance < len(self.design.terms)].sum(axis=0)]
        )


class Counts(Sums, frozen=True):
    """Attrition: rows `used`, and rows left out as `missing`, for each arm and then for arm unknown.

    Without a treatment every row counts as a control. `within` sums n_a n_b / n over each site's pairs of
    arms. `matches` tells whether any row equals each text that a condition compares with. `undecided` counts
    the rows left out whose condition is unknown.

    Of the row filter's optional columns, `unrecorded` names those of which a site has no value, and `gaps`
    counts the rows used that lack each. `lacking` marks each column for which some site leaves out `min_cell`
    rows or more, and `far` each of the `cells` in which some site winsorised an outlier. `codes_of_labels`
    has a column, a value label and its code, in JSON, wherever such codes are used.

    A site's `allowance` is the parameters that it may release about itself. It is 0 if any column is
    `withheld` there, and `allowance_without` is then what it may release about the rest.
    """

    used: Floats
    missing: Floats
    sites: int
    within: float
    matches: Floats
    min_cells: tuple[int, ...]
    lost: tuple[str, ...]
    used_by_site: PerSite
    missing_by_site: PerSite
    allowance: PerSite
    unrecorded: tuple[str, ...] = ()
    gaps: Floats | None = None
    undecided: int = 0
    small_sites: int = 0
    withheld: PerSite | None = None
    allowance_without: PerSite | None = None
    codes_of_labels: tuple[str, ...] = ()
    lacking: Floats | None = None
    far: Floats | None = None

    @property
    def min_cell(self) -> int:
        """The strictest site's `min_cell`."""
        return max(self.min_cells)

    @property
    def arms(self) -> Floats:
        """The rows used in each arm."""
        return self.used[:-1]

    @property
    def armless(self) -> int:
        """The rows used that have no arm, as at a target site with covariates only."""
        return int(self.used[-1])

    def host(self, besides: Sequence[str]) -> str | None:
        """If some sites are too small to give their counts, the smallest other site that does."""
        sizes = dict(zip(self.used_by_site.sites, self.used_by_site.values.sum(axis=1), strict=True))
        releasing = [site for site, size in sizes.items() if size]
        able = [site for site in releasing if site not in besides]
        return min(able, key=sizes.__getitem__) if able and len(releasing) < self.sites else None

    def withheld_columns(self, columns: int) -> tuple[Mask, Floats]:
        """For each site that gives its counts: the columns that it withholds, and its allowance for the rest.

        A journal's older totals have only the allowance for all columns.
        """
        if self.withheld is None or self.allowance_without is None:
            return np.zeros((len(self.allowance.sites), columns), bool), self.allowance.values
        return self.withheld.values > 0, self.allowance_without.values


def pairs_of_arms(sizes: Floats) -> Floats:
    """The pairs of rows in different arms, from each arm's rows on the last axis."""
    return np.asarray((sizes.sum(axis=-1) ** 2 - (sizes**2).sum(axis=-1)) / 2)


class CountRows(Query[Counts], frozen=True, tag="Census"):
    releases: ClassVar[Releases] = Releases(
        "counts of rows, used and left out; value labels whose codes are used",
        "its counts of rows, its value labels, and which columns it withholds",
        unmasked=(
            "min_cells",
            "lost",
            "used_by_site",
            "missing_by_site",
            "allowance",
            "unrecorded",
            "withheld",
            "allowance_without",
            "codes_of_labels",
        ),
    )
    treatment: Expression | None = None

    def cells(self) -> list[Cells]:
        return [Cells(self.treatment), Cells(self.row_filter.columns, (self.treatment,), "gaps")]

    @property
    def comparisons(self) -> list[Call]:
        """Comparisons with a text, which match nothing if the text is misspelt."""
        return [*text_comparisons(self.row_filter.where, *self.row_filter.cells)]

    def _codes_of_labels(self, selection: Selection) -> Iterator[str]:
        """The value labels whose codes are used, under the rules for naming levels.

        Sites that share a table give none, since they were compared as it was read.
        """
        if selection.table.sites[1:]:
            return
        where = self.row_filter.where and call("condition", self.row_filter.where)
        used = (each for each in (where, self.treatment, *self.row_filter.cells) if each is not None)
        found = (coded_in(each, lambda name: selection.evaluate(Column(name), slice(None))) for each in used)
        for name, labels in dict(chain.from_iterable(found)).items():
            sizes = np.bincount(labels.codes + 1, minlength=len(labels.levels) + 1)[1:]
            named = (sizes >= max(selection.min_cell, 1)) & (
                (sizes < sizes.sum()) | (selection.allowance > 0)
            )
            for at in np.flatnonzero(named):
                if (level := labels.levels[at]) != (code := numeral(labels.stored[at])):
                    yield json.dumps([name, level, code], ensure_ascii=False)

    def answer(self, rows: Rows) -> Counts:
        selection = rows.selection
        table, left_out = selection.table, selection.left_out

        def tally(site: Codes, arm: Floats | None) -> Floats:
            width = 1 + (2 if self.treatment is None else count_arms(self.treatment))
            cells = site * width
            if arm is not None:
                cells += np.nan_to_num(arm, nan=width - 1).astype(np.intp)
            return np.bincount(cells, minlength=len(table.sites) * width).reshape(-1, width).astype(float)

        def released(values: Floats, allowed: np.ndarray) -> PerSite:
            return PerSite(tuple(table.sites[code] for code in np.flatnonzero(allowed)), values[allowed])

        if self.treatment is None:
            used, missing = tally(rows.site, None), tally(table.site[left_out], None)
        else:
            used = tally(rows.site, rows.numbers(self.treatment))
            missing = tally(
                table.site[left_out], as_numbers(selection.evaluate(self.treatment, left_out), "")
            )
        where, undecided = self.row_filter.where, 0
        if where is not None:
            undecided = int(
                np.isnan(as_numbers(selection.evaluate(call("condition", where), left_out), "")).sum()
            )
        present = selection.sizes > 0
        lost = ~present & (missing.sum(axis=1) >= max(selection.min_cell, 1)) & table.named
        limits = selection.limits
        allowed = (limits.parameters > 0) & (present | lost)
        few_missing = small(missing, selection.min_cell).any(axis=1)
        matches = [
            "1" in as_labels(selection.evaluate(each, slice(None))).present() for each in self.comparisons
        ]
        withheld = np.array([limits.withholds([name]) for name in self.row_filter.columns], float)
        return Counts(
            used=used.sum(axis=0),
            missing=missing.sum(axis=0),
            sites=int(present.sum()),
            within=float((pairs_of_arms(used[:, :-1]) / np.maximum(selection.sizes, 1)).sum()),
            matches=np.array(matches, float),
            min_cells=(selection.min_cell,),
            lost=released(missing, lost).sites,
            used_by_site=released(used, allowed),
            missing_by_site=released(missing, allowed & ~few_missing),
            allowance=released(selection.allowance, allowed),
            gaps=np.array([selection.gaps(Column(name)).sum() for name in self.row_filter.optional], float),
            undecided=undecided,
            far=np.array([*map(selection.has_far_values, self.row_filter.cells)], float),
            small_sites=int((present & (selection.sizes <= SMALL_SITE)).sum()),
            withheld=released(withheld.reshape(-1, len(allowed)).T, allowed),
            allowance_without=released(limits.parameters, allowed),
            codes_of_labels=tuple(self._codes_of_labels(selection)),
            lacking=np.array(
                [
                    selection.lacking.get(name, 0) >= max(selection.min_cell, 1)
                    for name in self.row_filter.columns
                ],
                float,
            ),
            unrecorded=tuple(
                f"{name!r} at site {table.sites[code]!r}"
                for name in self.row_filter.optional
                for code in np.flatnonzero(
                    (np.bincount(rows.site, ~selection.gaps(Column(name)), len(table.sites)) == 0)
                    & (selection.sizes >= max(selection.min_cell, _UNLUCKY))
                )
            ),
        )
