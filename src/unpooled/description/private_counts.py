"""Private counts, means and histograms."""

import math
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral
from typing import Annotated, Any

import numpy as np

from unpooled.engine.rounds import Analysis, RowFilter, together
from unpooled.errors import InputError
from unpooled.estimation import plans
from unpooled.estimation.attrition import Attrition, noisy_attrition
from unpooled.estimation.budget import Budget
from unpooled.estimation.estimates import Estimates
from unpooled.estimation.public_design import public_range
from unpooled.formula.expressions import Expression, columns_in
from unpooled.formula.factors import Categorical, Numeric
from unpooled.formula.matrices import Design
from unpooled.queries.private_statistics import Bins, Columns, Outer, Statistic
from unpooled.queries.scope import Scope


@dataclass(frozen=True)
class NoisyFigures:
    figures: Estimates
    attrition: Attrition

    @property
    def notes(self) -> list[str]:
        return self.attrition.notes


def _bins(bins: Any, _: str) -> int | tuple[float, ...]:
    try:
        edges = int(bins) if isinstance(bins, Integral) else tuple(map(float, bins))
    except (TypeError, ValueError):
        edges = 0
    if not (
        1 <= edges <= 1000
        if isinstance(edges, int)
        else 2 <= len(edges) <= 1000 and (np.diff(edges) > 0).all()
    ):
        raise InputError("bins must be a number from 1 to 1,000, or that many edges in rising order.")
    return edges


def _scope(kind: str, value: Expression | None, where: Expression | None) -> Scope:
    terms = () if value is None else (value,)
    return Scope(RowFilter(columns_in(value), where), terms, (), f"A {kind} of {value or 'rows'}")


@dataclass(kw_only=True)
class CountPlan(plans.Plan):
    @property
    def scope(self) -> Scope:
        return _scope("count", None, self.where)

    def analyse(self, scope: Scope) -> Analysis[NoisyFigures]:
        return _count(scope)


@dataclass(kw_only=True)
class AveragePlan(plans.Plan):
    column: Annotated[Expression, plans.required_to_be("number")]

    @property
    def scope(self) -> Scope:
        return _scope("mean", self.column, self.where)

    def analyse(self, scope: Scope) -> Analysis[NoisyFigures]:
        return _mean(self.column, scope)


@dataclass(kw_only=True)
class HistogramPlan(plans.Plan):
    column: plans.Variable
    bins: Annotated[int | tuple[float, ...], _bins]

    @property
    def scope(self) -> Scope:
        return _scope("histogram", self.column, self.where)

    def analyse(self, scope: Scope) -> Analysis[NoisyFigures]:
        return _histogram(self.column, self.bins, scope)


def _count(scope: Scope) -> Analysis[NoisyFigures]:
    budget = Budget(scope)
    used, _, _ = yield from budget.release(None, 1)
    return NoisyFigures(
        Estimates.of(["count"], [used], [[budget.sigma() ** 2]]),
        noisy_attrition(used, 0, len(scope.roster), []),
    )


def _mean(value: Expression, scope: Scope) -> Analysis[NoisyFigures]:
    budget = Budget(scope)
    low, high = public_range(budget.guarantee, value)
    half = (high - low) / 2 or 1.0
    values = Columns(Design(((Numeric("value", value),),), (low + half,), (half,)))
    attrition, (total,), (squares,) = yield from together(
        budget.count_rows(0.25), budget.release(values, 0.65), budget.release(Outer(values), 0.1)
    )
    middle = float(np.clip(total / attrition.n, -1, 1))
    spread = max(squares - attrition.n * middle**2, 0) + budget.sigma(0.1) / 2
    error = math.sqrt(spread + budget.sigma(0.65) ** 2 + (middle * budget.sigma(0.25)) ** 2) / attrition.n
    return NoisyFigures(
        Estimates.of(["mean"], [low + half * (1 + middle)], [[(half * error) ** 2]]), attrition
    )


def _histogram(value: Expression, bins: int | tuple[float, ...], scope: Scope) -> Analysis[NoisyFigures]:
    budget = Budget(scope)
    statistic: Statistic
    levels = next((each.levels for each in budget.guarantee.domains if each.name == str(value)), ())
    if levels:
        names, statistic = list(levels), Columns(Design(((Categorical("", value, levels, None),),)))
    else:
        edges = bins
        if isinstance(edges, int):
            edges = tuple(np.linspace(*public_range(budget.guarantee, value), edges + 1).tolist())
        names, statistic = (
            [f"{a:.10g} to {b:.10g}" for a, b in pairwise(edges)],
            Bins(value, edges[1:-1]),
        )
        if not isinstance(bins, int):
            names, statistic = (
                [f"under {edges[0]:.10g}", *names, f"{edges[-1]:.10g} or more"],
                Bins(value, edges),
            )
    attrition, counts = yield from together(budget.count_rows(0.05), budget.release(statistic, 0.95))
    return NoisyFigures(Estimates.of(names, counts, budget.sigma(0.95) ** 2 * np.eye(len(names))), attrition)
