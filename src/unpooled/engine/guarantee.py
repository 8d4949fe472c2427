"""The parameters of differential privacy, and a selection of rows in which no value raises an error.

An error would reveal the row that caused it, and a type inferred from a column would let one row change the
rest. So each value is read by public rules alone, and a row that breaks them is silently left out.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, structs

from unpooled.engine.rounds import RowFilter
from unpooled.engine.selection import Selection, Table, Workspace
from unpooled.errors import InputError
from unpooled.formula.expressions import (
    SITE,
    Call,
    Column,
    Constant,
    Expression,
    Record,
    call,
    columns_in,
    evaluate,
    is_standardiser,
    walk,
)
from unpooled.formula.factors import Categorical
from unpooled.formula.values import (
    BadValue,
    Codes,
    Floats,
    Labels,
    Values,
    as_labels,
    level_name,
    missing,
    read_answer,
    unpadded,
)

OTHER = "(other)"
_UNCLIPPED = ("<", "<=", ">", ">=", "==", "condition", "treatment", "proportion", "chance")
Positive = Annotated[float, Meta(gt=1e-100, lt=1e100)]


class Domain(Record, frozen=True):
    """A column's public `bounds` or `levels`. `OTHER`, if a level, takes any unlisted text."""

    name: str
    bounds: tuple[float, float] = (-1e100, 1e100)
    levels: tuple[str, ...] = ()

    def coerce(self, values: Values) -> Values:
        """Read each value by its own text, whatever type the other values gave its column."""
        if not self.levels:
            return values.map(read_answer) if isinstance(values, Labels) else values
        places = {
            spell(level): place
            for spell in (_as_answer, level_name)
            for place, level in enumerate(self.levels)
        }
        codes = as_labels(values).map(
            lambda level: places.get(
                _as_answer(level) if level.lower() in ("true", "false") else level_name(level),
                places.get(unpadded(level), places.get(OTHER, -1)),
            )
        )
        return Labels(np.nan_to_num(codes, nan=-1).astype(np.intp), self.levels, "ordered")


def _as_answer(level: str) -> str:
    return level_name(level if math.isnan(read_answer(level)) else read_answer(level))


def _clipped(expression: Expression, domains: Mapping[str, Domain]) -> Expression:
    """Clip numbers to their bounds, except where one is compared, or must be 0 or 1 as it stands."""
    match expression:
        case Column(name) if name in domains and not domains[name].levels:
            low, high = map(Constant, domains[name].bounds)
            return call("minimum", call("maximum", expression, low), high)
        case Call(operation, arguments) if operation not in _UNCLIPPED:
            return structs.replace(expression, arguments=tuple(_clipped(each, domains) for each in arguments))
    return expression


class Guarantee(Record, frozen=True):
    """A whole run is `mu`-GDP (Dong, Roth and Su, 2022) for adding or removing one unit.

    A unit is a row, or all rows with one value of `unit`. `delta` only converts mu to an epsilon. `honest` is
    the fewest sites whose noise must suffice.
    """

    mu: Positive
    delta: Annotated[float, Meta(gt=0, lt=1)]
    model: Literal["central", "distributed", "local"]
    unit: str | None
    rows_per_unit: Annotated[int, Meta(ge=1)]
    honest: Annotated[int, Meta(ge=1)] | None
    domains: tuple[Domain, ...]

    def shares(self, sites: int) -> int:
        """How many sites' noise adds up to the whole. In the central model, sites add none."""
        if self.model != "distributed":
            return int(self.model == "local")
        return min(self.honest, sites) if self.honest else max(sites - max(sites // 10, 1), 1)


class GuardedSelection(Selection):
    """The rows of a private analysis, with `weights` that total at most 1 in each unit.

    `tally` sums the weights of the rows used, missing and unusable.
    """

    rows_stand_alone = True

    def __init__(
        self,
        table: Table,
        row_filter: RowFilter,
        workspace: Workspace,
        guarantee: Guarantee,
        terms: Sequence[Expression],
    ) -> None:
        table = table.by_cell
        self._start(table, row_filter, workspace, 0)
        names = (*row_filter.columns, *columns_in(row_filter.where))
        domains = {each.name: each for each in guarantee.domains}
        raw = dict(zip(names, table.columns(names), strict=True))
        if guarantee.unit not in (None, SITE) and not table.named:
            raise InputError(
                f"A unit is protected within one site, and here each row is a site. Use "
                f"site={guarantee.unit!r}."
            )
        self._domains = domains
        self._columns = {name: domains.get(name, Domain(name)).coerce(values) for name, values in raw.items()}

        everyone = slice(None)
        eligible = np.ones(len(table.site), bool)
        absent, unusable = np.zeros((2, len(table.site)), bool)
        if row_filter.where is not None:
            verdict = np.asarray(self.evaluate(call("condition", row_filter.where), everyone))
            eligible, absent = verdict != 0, np.isnan(verdict)
        for name in row_filter.columns:
            absent |= missing(raw[name])
        for term in (term for term in terms if not any(map(is_standardiser, walk(term)))):
            values = self.evaluate(term, everyone)
            unusable |= missing(values) if isinstance(values, Labels) else ~(np.abs(values) < 1e100)

        weights = eligible.astype(float)
        if guarantee.unit is not None:
            units = as_labels(table.columns((guarantee.unit,))[0])
            # However the rest of the column is spelt, 7 and 007 are one unit.
            same = np.unique(["", *map(unpadded, units.levels)], return_inverse=True)[1]
            unit = np.unique(table.site * len(same) + same[units.codes + 1], return_inverse=True)[1]
            weights *= ~missing(units) / np.maximum(np.bincount(unit, weights)[unit], guarantee.rows_per_unit)
        used = (weights > 0) & ~absent & ~unusable
        self.tally = np.array([weights[each].sum() for each in (used, absent, unusable & ~absent)])
        self._select(used, eligible)
        self.weights: Floats = weights[self.index]

    def evaluate(self, expression: Expression, index: Codes | slice) -> Values:
        rows = np.arange(len(self.table.site))[index]
        good = np.ones(len(rows), bool)
        expression = _clipped(expression, self._domains)
        while True:
            try:
                values = evaluate(expression, lambda name: self._columns[name][rows[good]], int(good.sum()))
                break
            except BadValue as bad:
                good[np.flatnonzero(good)[bad.rows]] = False
        padded = np.full(len(rows), -1 if isinstance(values, Labels) else math.nan)
        padded[good] = values.codes if isinstance(values, Labels) else values
        return Labels(padded, values.levels, values.origin) if isinstance(values, Labels) else padded

    def values(self, expression: Expression) -> Values:
        return self.remember(expression, lambda: self.evaluate(expression, self.index))

    def codes(self, factor: Categorical) -> Floats:
        return self.remember(("codes", factor.expression, factor.levels), lambda: self.places(factor)[1])
