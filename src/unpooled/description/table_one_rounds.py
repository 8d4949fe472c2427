"""The rounds of Table 1: what each column holds, and then its sums by arm and by site."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import numpy as np

from unpooled.disclosure.cells import small
from unpooled.disclosure.table_one import VariableSums
from unpooled.engine.rounds import Analysis, Round, RowFilter, ask, done, relayed, together
from unpooled.errors import DataError, InputError, PolicyError, listing
from unpooled.estimation import quartiles
from unpooled.estimation.attrition import Attrition, count_rows
from unpooled.estimation.plans import Plan
from unpooled.estimation.setup import EncodedTerm, encode_terms
from unpooled.formula.expressions import (
    SITE,
    Call,
    Column,
    call,
    columns_in,
    is_standardiser,
    walk,
)
from unpooled.formula.factors import RARE, Categorical, Numeric
from unpooled.formula.formulas import Variable, parse_covariates, variables_in
from unpooled.formula.parsing import check_text
from unpooled.numerics.steps import gather
from unpooled.queries import table_one
from unpooled.queries.scope import Scope, kinds
from unpooled.queries.setup import CountRows, Describe
from unpooled.queries.table_one import DescribeRecorded, Tallies, Tally

T = TypeVar("T")
MAX_ARMS, MAX_VARIABLES = 20, 500
_MOST_ROUNDS = 10


def plain(variable: Variable) -> Variable:
    """The number behind a spline, a polynomial or a standardised term, which is what Table 1 describes."""
    expression, label = variable.expression, variable.label
    if isinstance(expression, Call) and (variable.basis or is_standardiser(expression)):
        (inner,) = expression.arguments
        expression, label = inner if is_standardiser(expression) else expression, str(inner)
    if any(map(is_standardiser, walk(expression))):
        raise InputError(f"{variable.label!r} can't be described. Centre by hand, as in I(age - 60).")
    if expression in (Column(SITE), call("C", Column(SITE))):
        raise InputError(f"Leave {SITE} out. The result's by_site has each site's figures.")
    label = label[2:-1] if label.startswith("I(") and label.endswith(")") else label
    return Variable(label, expression, levels=variable.levels)


def _described(columns: Any, _: str) -> tuple[Variable, ...]:
    variables = {each.label: each for each in map(plain, variables_in(parse_covariates(columns)))}
    if not 0 < len(variables) <= MAX_VARIABLES:
        raise InputError(f"Name from 1 to {MAX_VARIABLES} columns to describe, as in ['age', 'sex'].")
    return tuple(variables.values())


def _category(by: Any, name: str) -> Variable:
    (variable,) = map(plain, variables_in(parse_covariates([check_text(by, name)])))
    is_category = isinstance(variable.expression, Call) and variable.expression.operation == "C"
    return (
        variable if is_category else dataclasses.replace(variable, expression=call("C", variable.expression))
    )


@dataclass(kw_only=True)
class DescriptionPlan(Plan):
    columns: Annotated[tuple[Variable, ...], _described]
    by: Annotated[Variable | None, _category] = None

    def analyse(self, scope: Scope) -> Analysis["TableOneSums"]:
        return analyse(self, scope)

    @property
    def scope(self) -> Scope:
        arms = (self.by.expression,) if self.by else ()
        terms = [each.expression for each in self.columns]
        return Scope(
            RowFilter(columns_in(*arms), self.where, cells=arms, texts=columns_in(*terms)),
            (*arms, *terms),
            kinds((CountRows, *table_one.QUERIES)),
            f"A table that describes {', '.join(each.label for each in self.columns)}, by site"
            + (f" and by {self.by.label}" if self.by else ""),
            max_rounds=_MOST_ROUNDS,
        )


@dataclass(frozen=True)
class TableOneSums:
    attrition: Attrition
    arms: Categorical | None
    rows: Tallies
    variables: list[VariableSums]

    @property
    def notes(self) -> list[str]:
        return self.attrition.notes


def analyse(plan: DescriptionPlan, scope: Scope) -> Analysis[TableOneSums]:
    row_filter, by = scope.row_filter, [plan.by] if plan.by else []
    attrition, encoded = yield from together(
        count_rows(row_filter), _among_recorded(encode_terms(row_filter, [*by, *plan.columns], quick=True))
    )
    min_cell, arms = attrition.counts.min_cell, _arms(encoded[plan.by]) if plan.by else None
    # Whether an arm lies at one site must be known before its histogram is asked for.
    rows = (yield from ask(Tally(row_filter, arms))) if min_cell and arms else None
    if rows is not None:
        _check_arms(arms, rows, min_cell)
    by_arm = arms if rows is None or not (rows.holders == 1).any() else None
    histograms = not min_cell or attrition.counts.sites > 1
    rows, variables = yield from together(
        ask(Tally(row_filter, arms)) if rows is None else done(rows),
        gather(_sum(row_filter, encoded[each], arms, by_arm, histograms) for each in plan.columns),
    )
    _check_arms(arms, rows, min_cell)
    return TableOneSums(attrition, arms, rows, variables)


def _among_recorded(analysis: Analysis[T]) -> Analysis[T]:
    """Describe each column from its available cases, not from the complete cases."""

    def relay(queries: Round) -> Analysis[list[Any]]:
        asked = (each for each in queries if isinstance(each, Describe))
        return gather(ask(DescribeRecorded(each.row_filter, each.expression, each.known)) for each in asked)

    return relayed(analysis, relay)


def _arms(encoded: EncodedTerm) -> Categorical:
    arms = encoded.factor
    assert isinstance(arms, Categorical)
    if len(arms.levels) > MAX_ARMS:
        raise DataError(
            f"by={arms.label!r} has more than the limit of {MAX_ARMS} levels. For a number, give a "
            f"condition, as in I({arms.label} > 0)."
        )
    return arms


def _check_arms(arms: Categorical | None, rows: Tallies, min_cell: int) -> None:
    if not rows.counts.any() or (min_cell and ((rows.holders == 1) & (rows.withholders == 1)).any()):
        raise PolicyError(
            "The sample, or an arm of it, lies at one site, whose policy allows no such output about itself "
            "alone. Describe fewer columns, or more sites."
        )
    if arms is None:
        return
    sizes = rows.counts.sum(axis=1)
    if small(sizes, min_cell).any() or (RARE in arms.levels and sizes[-1]):
        named = [level for level in arms.levels if level != RARE]
        raise PolicyError(
            f"A level of {arms.label!r} is too rare for the sites' rule min_cell: {min_cell} rows. Choose "
            f"among the others ({listing(named) or 'no site names any'}) with where, or list the levels, as "
            f"in C({arms.label}, levels=[0, 1])."
        )


def _sum(
    row_filter: RowFilter,
    encoded: EncodedTerm,
    arms: Categorical | None,
    by_arm: Categorical | None,
    histograms: bool,
) -> Analysis[VariableSums]:
    factor, moments = encoded.factor, encoded.moments
    if moments is not None and moments.n and not moments.varied:
        factor = Categorical(factor.label, factor.expression, ("0", "1"))
    if isinstance(factor, Categorical):
        return VariableSums(factor, (yield from ask(Tally(row_filter, arms, factor))))
    assert isinstance(factor, Numeric) and moments is not None
    centre, reach = moments.mean, quartiles.REACH * moments.sd
    tally = ask(Tally(row_filter, arms, factor, centre))
    if not (histograms and moments.n):
        return VariableSums(factor, (yield from tally), centre)
    tallies, first = yield from together(
        tally, quartiles.histogram(row_filter, factor.expression, by_arm, centre - reach, centre + reach)
    )
    n = tallies.counts[:, :1]
    means, squares = (tallies.powers[n[:, 0] > 0] / n[n[:, 0] > 0]).T
    reaches = quartiles.REACH * np.sqrt(np.maximum(squares - means**2, 0))
    bounds = centre + float((means - reaches).min()), centre + float((means + reaches).max())
    last = yield from quartiles.sharpened(row_filter, factor.expression, by_arm, first, bounds)
    return VariableSums(factor, tallies, centre, first, last)
