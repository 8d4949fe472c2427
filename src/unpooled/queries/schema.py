"""Queries that set an analysis up: what the columns hold, and who is counted."""

import numpy as np

from unpooled.design.expressions import Call, Constant, Expression, walk
from unpooled.design.matrices import Design
from unpooled.design.values import Floats, Labels, as_labels, as_numbers
from unpooled.errors import DataError
from unpooled.queries.rounds import Query
from unpooled.queries.rows import Rows
from unpooled.queries.sums import PerSite, Sums

MAX_LEVELS = 1_000


class Moments(Sums, frozen=True):
    """`varied` counts the sites, or more, at which a value is neither 0 nor 1."""

    n: int
    total: float
    squares: float
    varied: int

    @property
    def mean(self) -> float:
        return self.total / max(self.n, 1)

    @property
    def sd(self) -> float:
        variance = (self.squares - self.total * self.mean) / max(self.n - 1, 1)
        return float(np.sqrt(variance)) if variance > 1e-15 * self.mean**2 else 0.0


class Levels(Sums, frozen=True):
    """The levels that sites may name, the rows in other levels, and the order if the data declare one."""

    listed: tuple[str, ...]
    unlisted: int
    order: tuple[str, ...]


class Describe(Query[Moments | Levels], frozen=True):
    """A number's moments, or a category's levels other than the `known` ones."""

    expression: Expression
    known: tuple[str, ...] = ()

    def answer(self, rows: Rows) -> Moments | Levels:
        selection = rows.selection
        values = selection.values(self.expression)
        if not isinstance(values, Labels):
            varied = any(((x != 0) & (x != 1)).any() for x in (values[:32], values))
            return Moments(len(values), float(values.sum()), float(values @ values), int(varied))
        present = values.present()
        if len(present) > MAX_LEVELS:
            raise DataError(
                f"{str(self.expression)!r} has more than the limit of {MAX_LEVELS:,} levels. "
                "Is it an identifier, or a number?"
            )
        listed = self._nameable(rows, values) if selection.min_cell else present
        named = {*listed, *self.known}
        unlisted = int(values.map(lambda level: level not in named).sum())
        order = tuple(level for level in values.levels if level in named and values.origin == "ordered")
        return Levels(tuple(listed), unlisted, order)

    def _nameable(self, rows: Rows, labels: Labels) -> list[str]:
        """Levels with enough rows at some site. A level that stands for a site needs that site's leave."""
        selection, count = rows.selection, len(labels.levels)
        cells, sizes = np.unique(rows.site * count + labels.codes, return_counts=True)
        allowed = sizes >= selection.min_cell
        if selection.names_sites(self.expression):
            allowed &= selection.allowance[cells // count] >= len(self.sample.columns)
        return [labels.levels[code] for code in np.unique(cells[allowed] % count)]


class Powers(Query[Floats], frozen=True):
    """Sums of the powers, from 0 to `highest`, of a standardised number."""

    expression: Expression
    centre: float
    scale: float
    highest: int

    def on_block(self, rows: Rows) -> Floats:
        x = (rows.numbers(self.expression) - self.centre) / self.scale
        return np.asarray(np.vander(x, self.highest + 1, increasing=True).sum(axis=0))


class Histogram(Query[Floats], frozen=True):
    """Counts at the nearest of `bins` evenly spaced points. The end points take all that lies beyond."""

    expression: Expression
    start: float
    width: float
    bins: int

    def on_block(self, rows: Rows) -> Floats:
        places = np.clip(np.rint((rows.numbers(self.expression) - self.start) / self.width), 0, self.bins - 1)
        return np.bincount(places.astype(int), minlength=self.bins).astype(float)


class CrossProducts(Query[Floats], frozen=True):
    design: Design

    def on_block(self, rows: Rows) -> Floats:
        x = self.design.fill(rows)
        return x.T @ x


class Counts(Sums, frozen=True):
    """Rows used and rows left out for missing values. Columns are control, treated and arm unknown.

    Without a treatment every row counts as a control. `within` sums the treatment's variance inside sites,
    and `matches` tells whether any row equals each text that a condition compares with.
    """

    used: Floats
    missing: Floats
    sites: int
    within: float
    matches: Floats
    min_cell: int
    lost: tuple[str, ...]
    used_by_site: PerSite
    missing_by_site: PerSite
    allowance: PerSite


class Census(Query[Counts], frozen=True):
    treatment: Expression | None = None

    @property
    def comparisons(self) -> list[Call]:
        """Comparisons with a text, which match nothing if the text is misspelt."""
        roots = (each for each in (self.sample.where, *self.sample.cells) if each is not None)
        calls = (part for root in roots for part in walk(root) if isinstance(part, Call))
        return [
            each
            for each in dict.fromkeys(calls)
            if each.operation == "=="
            and any(isinstance(side, Constant) and isinstance(side.value, str) for side in each.arguments)
        ]

    def answer(self, rows: Rows) -> Counts:
        selection = rows.selection
        table, left_out = selection.table, selection.left_out

        def tally(site: np.ndarray, arm: Floats | float) -> Floats:
            cells = 3 * site + np.nan_to_num(arm, nan=2).astype(int)
            return np.bincount(cells, minlength=3 * len(table.sites)).reshape(-1, 3).astype(float)

        def released(values: Floats, allowed: np.ndarray) -> PerSite:
            return PerSite(tuple(table.sites[code] for code in np.flatnonzero(allowed)), values[allowed])

        if self.treatment is None:
            used, missing = tally(rows.site, 0.0), tally(table.site[left_out], 0.0)
        else:
            used = tally(rows.site, rows.numbers(self.treatment))
            missing = tally(
                table.site[left_out], as_numbers(selection.evaluate(self.treatment, left_out), "")
            )
        present = selection.sizes > 0
        lost = ~present & missing.any(axis=1) & table.named
        allowed = (selection.allowance > 0) & (present | lost)
        small = ((missing > 0) & (missing < selection.min_cell)).any(axis=1)
        matches = [
            "1" in as_labels(selection.evaluate(each, slice(None))).present() for each in self.comparisons
        ]
        return Counts(
            used=used.sum(axis=0),
            missing=missing.sum(axis=0),
            sites=int(present.sum()),
            within=float((used[:, 0] * used[:, 1] / np.maximum(selection.sizes, 1)).sum()),
            matches=np.array(matches, float),
            min_cell=selection.min_cell,
            lost=released(missing, lost).sites,
            used_by_site=released(used, allowed),
            missing_by_site=released(missing, allowed & ~small),
            allowance=released(selection.allowance, allowed),
        )
