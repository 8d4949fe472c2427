"""The design that public bounds and levels alone give a private model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from unpooled.engine.guarantee import Domain, Guarantee, GuardedSelection
from unpooled.engine.rounds import RowFilter, drive
from unpooled.engine.rows import Rows
from unpooled.engine.selection import Workspace
from unpooled.errors import InputError
from unpooled.estimation.setup import design_of, encode_terms, row_filter_of
from unpooled.formula.expressions import Call, Column, Constant, Expression, columns_in, walk
from unpooled.formula.formulas import Terms, variables_in
from unpooled.formula.matrices import Design
from unpooled.formula.values import Codes, Labels, Mask, Values
from unpooled.numerics.linalg import independent

MAX_PRIVATE_COLUMNS = 200


@dataclass
class _Synthetic:
    """A table of synthetic rows over the public domains, some at the bounds and at the terms' constants.

    The constants are the `marks`.
    """

    domains: dict[str, Domain]
    marks: list[float]
    sites: tuple[str, ...] = ("",)
    site: Codes = field(default_factory=lambda: np.zeros(4000, np.intp))
    site_column: str | None = None
    named: bool = True

    @property
    def by_cell(self) -> "_Synthetic":
        return self

    def locate(self, row: int) -> str:
        return "an imagined row"

    def columns(self, names: tuple[str, ...], may_lack: tuple[str, ...] = ()) -> list[Values]:
        rng = np.random.default_rng(0)
        return [self._column(self.domains[name], rng) for name in names]

    def _column(self, domain: Domain, rng: np.random.Generator) -> Values:
        spread = np.r_[0, 1, rng.permutation(np.linspace(0, 1, len(self.site) - 2))]
        if domain.levels:
            return Labels((spread * 0.999999 * len(domain.levels)).astype(np.intp), domain.levels, "ordered")
        low, high = domain.bounds
        marks = [low, high, *(mark for mark in self.marks if low <= mark <= high)]
        return np.where(
            rng.random(len(spread)) < 0.1, rng.choice(marks, len(spread)), low + spread * (high - low)
        )


def _synthetic_rows(guarantee: Guarantee, row_filter: RowFilter, terms: Sequence[Expression]) -> Rows:
    domains = {each.name: each for each in guarantee.domains}
    for name in row_filter.columns:
        if name not in domains:
            raise InputError(
                f"Under privacy, {name!r} needs public values that don't come from the rows: "
                f"bounds={{{name!r}: (low, high)}} for a number, or levels={{{name!r}: [...]}} for a "
                f"category."
            )
    parts = [part for term in terms for part in walk(term)]
    for part in parts:
        match part:
            case Call("C", (Column(name),)) if not domains[name].levels:
                raise InputError(
                    f"Under privacy, C({name}) needs levels={{{name!r}: [...]}}, in place of bounds."
                )
    marks = [part.value for part in parts if isinstance(part, Constant) and isinstance(part.value, float)]
    public = Guarantee(1.0, 0.5, "central", None, 1, None, guarantee.domains)
    rows = Rows(GuardedSelection(_Synthetic(domains, marks), row_filter, Workspace(), public, list(terms)))
    if not len(rows):
        raise InputError(
            f"No values within the bounds and levels of {', '.join(row_filter.columns)} suit the model."
        )
    return rows


class PublicDesign(NamedTuple):
    """A design, and a mask of the `indicators`: columns that have, or may well have, only two values."""

    design: Design
    indicators: Mask


def public_range(guarantee: Guarantee, expression: Expression) -> tuple[float, float]:
    values = _synthetic_rows(guarantee, RowFilter(columns_in(expression)), [expression]).numbers(expression)
    return (0.0, 1.0) if np.isin(values, (0, 1)).all() else (float(values.min()), float(values.max()))


def public_design(guarantee: Guarantee, terms: Terms) -> PublicDesign:
    """A design whose columns run from about -1 to 1. Knots are spread evenly between the bounds."""
    if () not in terms:
        raise InputError("Under privacy, a model needs its intercept.")
    row_filter = row_filter_of([terms], Constant(0.0), [], None)
    rows = _synthetic_rows(guarantee, row_filter, row_filter.cells)
    encoded = drive(
        encode_terms(row_filter, variables_in(terms)),
        lambda queries: [query.answer(rows) for query in queries],
    )
    design = Design(design_of(terms, encoded).terms)
    x = design.fill(rows)
    low, high = x.min(axis=0), x.max(axis=0)
    centres, scales = (low + high) / 2, np.where(high > low, (high - low) / 2, 1)
    centres[0] = 0
    if (flat := np.flatnonzero(high == low)[1:]).size:
        raise InputError(
            f"{design.names[flat[0]]!r} never varies within the public bounds and levels. Widen them."
        )
    indicators = ((x == low) | (x == high)).all(axis=0) | ((low == 0) & (high == 1))
    indicators[0], x = False, (x - centres) / scales
    kept = tuple(np.flatnonzero(independent(x.T @ x)).tolist())
    if len(kept) > MAX_PRIVATE_COLUMNS:
        raise InputError(f"Under privacy, a model has a limit of {MAX_PRIVATE_COLUMNS} columns.")
    return PublicDesign(
        Design(design.terms, tuple(centres.tolist()), tuple(scales.tolist()), kept), indicators[list(kept)]
    )
