"""Private counts, means and histograms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from unpooled.api.federation import Federation, run
from unpooled.api.inference import Estimate, Result, frame
from unpooled.api.privacy import Privacy
from unpooled.design.expressions import Expression, call, columns_in
from unpooled.design.factors import Categorical, Numeric
from unpooled.design.matrices import Design
from unpooled.design.parsing import parse_variable, parse_where
from unpooled.errors import InputError
from unpooled.models.budget import Budget
from unpooled.models.flow import Flow, noisy_flow
from unpooled.models.public_design import public_range
from unpooled.queries.rounds import Analysis, Sample, together
from unpooled.queries.scope import Scope
from unpooled.queries.statistics import Bins, Columns, Outer, Statistic
from unpooled.transports.traffic import Traffic

if TYPE_CHECKING:
    import pandas as pd

_Found = tuple[dict[str, Estimate], Flow]


@dataclass(frozen=True)
class _Plan:
    kind: str
    value: Expression | None
    where: Expression | None
    bins: int | tuple[float, ...] = 0

    @property
    def scope(self) -> Scope:
        terms = () if self.value is None else (self.value,)
        return Scope(
            Sample(columns_in(self.value), self.where), terms, (), f"A {self.kind} of {self.value or 'rows'}"
        )


class Release(Result):
    """Noisy figures. A count's error is that of its noise, and a mean's includes sampling too."""

    def __init__(self, plan: _Plan, found: _Found, traffic: Traffic, privacy: Privacy) -> None:
        super().__init__(found[1], traffic, found[1].notes, None, arms=False, privacy=privacy)
        self._title, self._figures = plan.scope.purpose, found[0]
        self._kind = plan.kind
        self._first = next(iter(self._figures.values()))

    @property
    def estimate(self) -> float:
        return self._first.estimate

    @property
    def std_error(self) -> float:
        return self._first.std_error

    def conf_int(self, level: float = 0.95) -> tuple[float, float]:
        return self._first.conf_int(level)

    @property
    def table(self) -> "pd.DataFrame":
        """A row for each figure, such as each bin of a histogram."""
        return frame(self.to_dict()["terms"], "name").drop(columns="p_value")

    def to_dict(self) -> dict[str, Any]:
        terms = [{"name": name} | each.to_dict() for name, each in self._figures.items()]
        return {"title": self._title, "terms": terms} | super().to_dict()


def count(federation: Federation, *, privacy: Privacy, where: str | None = None) -> Release:
    """How many rows, or units of privacy, meet a condition.

    >>> import unpooled as up
    >>> federation = up.Federation.from_frame(up.simulation.design_a("good", seed=1).rows, site="site")
    >>> abs(up.count(federation, privacy=up.Privacy(epsilon=1.0)).estimate - 1500) < 50
    True
    """
    return _release(federation, "count", None, privacy, where, 0)


def mean(federation: Federation, column: str, *, privacy: Privacy, where: str | None = None) -> Release:
    """A number's mean, with values cut to its bounds."""
    return _release(federation, "mean", call("number", parse_variable(column, "column")), privacy, where, 0)


def histogram(
    federation: Federation,
    column: str,
    *,
    privacy: Privacy,
    bins: int | Sequence[float] = 10,
    where: str | None = None,
) -> Release:
    """Counts by level, or in bins: so many between the bounds, or with the given edges."""
    try:
        edges = int(bins) if isinstance(bins, int | np.integer) else tuple(map(float, bins))
    except (TypeError, ValueError):
        edges = 0
    if not (
        1 <= edges <= 1000
        if isinstance(edges, int)
        else 2 <= len(edges) <= 1000 and (np.diff(edges) > 0).all()
    ):
        raise InputError("bins must be a number from 1 to 1,000, or that many edges in rising order.")
    return _release(federation, "histogram", parse_variable(column, "column"), privacy, where, edges)


def _release(
    federation: Federation,
    kind: str,
    value: Expression | None,
    privacy: Privacy,
    where: str | None,
    bins: int | tuple[float, ...],
) -> Release:
    if privacy is None:
        raise InputError(f"{kind} releases a noisy figure, and needs privacy=.")
    plan = _Plan(kind, value, parse_where(where), bins)
    found, traffic = run(
        federation, plan, {"count": _count, "mean": _mean, "histogram": _histogram}[kind], privacy
    )
    return Release(plan, found, traffic, privacy)


def _count(plan: _Plan, scope: Scope) -> Analysis[_Found]:
    budget = Budget(scope)
    used, _, _ = yield from budget.release(None, 1)
    return {"count": Estimate(float(used), budget.sigma())}, noisy_flow(used, 0, len(scope.roster), [])


def _mean(plan: _Plan, scope: Scope) -> Analysis[_Found]:
    assert plan.value is not None
    budget = Budget(scope)
    low, high = public_range(budget.guarantee, plan.value)
    half = (high - low) / 2 or 1.0
    values = Columns(Design(((Numeric("value", plan.value),),), (low + half,), (half,)))
    flow, (total,), (squares,) = yield from together(
        budget.census(0.25), budget.release(values, 0.65), budget.release(Outer(values), 0.1)
    )
    middle = float(np.clip(total / flow.n, -1, 1))
    spread = max(squares - flow.n * middle**2, 0) + budget.sigma(0.1) / 2
    error = math.sqrt(spread + budget.sigma(0.65) ** 2 + (middle * budget.sigma(0.25)) ** 2) / flow.n
    return {"mean": Estimate(low + half * (1 + middle), half * error)}, flow


def _histogram(plan: _Plan, scope: Scope) -> Analysis[_Found]:
    assert plan.value is not None
    budget = Budget(scope)
    statistic: Statistic
    levels = next((each.levels for each in budget.guarantee.domains if each.name == str(plan.value)), ())
    if levels:
        names, statistic = list(levels), Columns(Design(((Categorical("", plan.value, levels, None),),)))
    else:
        edges = plan.bins
        if isinstance(edges, int):
            edges = tuple(np.linspace(*public_range(budget.guarantee, plan.value), edges + 1).tolist())
        names, statistic = (
            [f"{a:.10g} to {b:.10g}" for a, b in pairwise(edges)],
            Bins(plan.value, edges[1:-1]),
        )
        if not isinstance(plan.bins, int):
            names, statistic = (
                [f"under {edges[0]:.10g}", *names, f"{edges[-1]:.10g} or more"],
                Bins(plan.value, edges),
            )
    flow, counts = yield from together(budget.census(0.05), budget.release(statistic, 0.95))
    return {
        name: Estimate(each, budget.sigma(0.95)) for name, each in zip(names, counts.tolist(), strict=True)
    }, flow
