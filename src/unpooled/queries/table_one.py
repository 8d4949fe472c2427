"""Queries for Table 1. The described columns are the row filter's `texts`, so a row may lack any of them."""

from typing import Annotated, Any, ClassVar

import numpy as np
from msgspec import Meta
from msgspec.structs import replace

from unpooled.disclosure.cells import small
from unpooled.engine.releases import Cells, Releases
from unpooled.engine.rounds import Query
from unpooled.engine.rows import Rows
from unpooled.engine.selection import Limits, Selection
from unpooled.engine.sums import PerSite, Sums
from unpooled.errors import PolicyError
from unpooled.formula.expressions import Column, Constant, Expression, call, columns_in
from unpooled.formula.factors import Categorical, Numeric
from unpooled.formula.values import Codes, Floats
from unpooled.queries.setup import Describe, Description, Histogram

MAX_BINS = 2_100


def _recorded(rows: Rows, expression: Expression) -> Rows:
    """The rows that have an expression's columns, with each site's limits worked out again for them."""
    whole, names = rows.selection, columns_in(expression)
    row_filter = whole.row_filter
    if not {*names} <= {*row_filter.every_column}:
        raise PolicyError("The query's columns differ from the scope's.")

    def select() -> Selection:
        # A value equals itself unless it is missing. Unlike `columns`, this lets a site lack all values.
        tests = [call("==", Column(name), Column(name)) for name in names]
        where = call("and", row_filter.where or Constant(1.0), *tests)
        cells = (*row_filter.cells, expression)
        narrow = replace(row_filter, where=where, cells=cells, crossings=(cells,))
        part = Selection(whole.table, narrow, whole.workspace, whole.min_cell)
        part.limits = Limits(np.minimum(whole.judge(part).allowance, whole.allowance))
        return part

    part = whole.remember(("recorded", expression), select)
    if len(rows) == len(whole.site):
        return Rows(part)
    places = np.arange(len(whole.table.site))
    return Rows(part).subset(np.isin(places[part.index], rows.of(places[whole.index])))


def _places(rows: Rows, factor: Categorical | Numeric | None) -> Codes:
    return (rows.codes(factor) if isinstance(factor, Categorical) else np.zeros(len(rows))).astype(np.intp)


def _size(factor: Categorical | Numeric | None) -> int:
    return len(factor.levels) if isinstance(factor, Categorical) else 1


def _table(places: tuple[Codes, ...], shape: tuple[int, ...], weights: Any = None) -> Floats:
    cells = np.ravel_multi_index(places, shape) if len(places[0]) else places[0]
    return np.bincount(cells, weights, int(np.prod(shape))).reshape(shape).astype(float)


class DescribeRecorded(Describe, frozen=True):
    def answer(self, rows: Rows) -> Description:
        row_filter = replace(self.row_filter, columns=self.row_filter.every_column)
        return Describe(row_filter, self.expression, self.known).answer(_recorded(rows, self.expression))


class Tallies(Sums, frozen=True):
    """`counts` has a row for each arm, and a column for each level and then for missing.

    `powers` sums a centred number and its square. `holders` counts the sites with a value, in each arm and
    then in any, and `withholders` those of them that release nothing of their own.
    """

    counts: Floats
    powers: Floats
    holders: Floats
    withholders: Floats
    counts_by_arm_and_level: PerSite
    centred_sum_and_squares: PerSite


class Tally(Query[Tallies], frozen=True):
    """A variable by arm and by site. A number has one level, and without a variable rows are only counted."""

    releases: ClassVar[Releases] = Releases(
        "counts, means and spreads of columns, by arm and by site",
        "its counts by arm, level and missing, and each number's mean and spread",
        unmasked=("counts_by_arm_and_level", "centred_sum_and_squares"),
    )
    arms: Categorical | None
    variable: Categorical | Numeric | None = None
    centre: float = 0.0

    def cells(self) -> list[Cells]:
        return [
            Cells((self.arms, self.variable), per_site=True),
            Cells((self.arms, self.variable), kind="gaps"),
        ]

    @property
    def parameters(self) -> int:
        return max(2 * len(self.row_filter.texts), _size(self.variable))

    def answer(self, rows: Rows) -> Tallies:
        selection, variable = rows.selection, self.variable
        known = rows if variable is None else _recorded(rows, variable.expression)
        arm, level = _places(known, self.arms), _places(known, variable)
        shape = (len(selection.sizes), _size(self.arms))
        sizes = _table((rows.site, _places(rows, self.arms)), shape)
        held = _table((known.site, arm), shape)
        lacking = sizes - held
        # A site that never recorded the column has no rows for its policy to judge, and may say so.
        allowance = np.where(held.any(axis=1), known.selection.allowance, selection.allowance)
        has_line = (allowance >= self.parameters) & (selection.sizes > 0)
        has_line &= ~small(lacking, selection.min_cell).any(axis=1)

        x = known.numbers(variable.expression) - self.centre if isinstance(variable, Numeric) else 0.0 * arm
        levels, own = _size(variable), has_line[known.site]
        line = (np.cumsum(has_line) - 1)[known.site[own]]
        names = tuple(selection.table.sites[code] for code in np.flatnonzero(has_line))
        cells = _table((line, arm[own], level[own]), (len(names), shape[1], levels))
        cells = np.concatenate([cells, lacking[has_line, :, None]], axis=2)
        holds = np.c_[held, held.sum(axis=1)] > 0
        # The total of one site is its own, so it must pass the same rules.
        released = float(has_line.any() or not selection.alone)
        return Tallies(
            released * np.c_[_table((arm, level), (shape[1], levels)), lacking.sum(axis=0)],
            released * np.array([_table((arm,), shape[1:], power) for power in (x, x * x)]).T,
            released * holds.sum(axis=0),
            released * holds[~has_line].sum(axis=0),
            PerSite(names, cells.reshape(len(names), shape[1] * (levels + 1))),
            PerSite(names, np.array([_table((line,), (len(names),), x[own] ** k) for k in (1, 2)]).T),
        )


class ArmHistogram(Histogram, frozen=True):
    """A histogram for each arm, with a last column that counts the values rounded to an inner point."""

    bins: Annotated[int, Meta(ge=1, le=MAX_BINS)]
    arms: Categorical | None

    def cells(self) -> list[Cells]:
        return [Cells((self.expression, self.arms), kind="bins")]

    def answer(self, rows: Rows) -> Floats:
        known = _recorded(rows, self.expression)
        x, arm = known.numbers(self.expression), _places(known, self.arms)
        exact = (x - self.start) / self.width
        places = np.clip(np.rint(exact), 0, self.bins - 1).astype(np.intp)
        # Beside one far value, all the rest may be within a millionth of a bin of 0.
        off = (np.abs(exact - places) > 1e-6) | ((x != 0) & (np.abs(x) < self.width / 2))
        rounded = (places > 0) & (places < self.bins - 1) & off
        counts = _table((arm, places), (_size(self.arms), self.bins))
        return np.asarray(np.c_[counts, _table((arm[rounded],), (len(counts),))])


QUERIES: tuple[type[Query[Any]], ...] = (DescribeRecorded, Tally, ArmHistogram)
