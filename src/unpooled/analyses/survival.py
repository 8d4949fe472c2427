"""Survival curves, cumulative incidence and the log-rank test."""

from typing import TYPE_CHECKING, Annotated

from unpooled.analyses import options as o
from unpooled.analyses.declaration import Option, analysis, run

if TYPE_CHECKING:
    from unpooled.analyses.federation import Federation
    from unpooled.results.curves import CurvesResult, LogRankResult

_CURVES = "unpooled.description.survival_curves:CurvePlan", "unpooled.results.curves:CurvesResult"


@analysis(*_CURVES, command=3.02, in_plan_files=True)
def kaplan_meier(
    federation: "Federation",
    time: o.Time,
    event: o.Event,
    by: o.By = None,
    *,
    entry: o.Entry = None,
    where: o.Where = None,
    grid: o.Grid = None,
) -> "CurvesResult":
    """Estimate survival curves: the chance of no event by each time, in each group.

    Under a site policy, times go on a `grid`.

    >>> import unpooled as up
    >>> rows = up.simulation.proportional_hazards(seed=1).rows
    >>> result = up.kaplan_meier(up.Federation.from_frame(rows, site="site"), "time", "event", by="x2")
    >>> result.at(3).survival.round(1).to_dict()
    {'0': 0.6, '1': 0.7}
    """
    return run(kaplan_meier, locals())


@analysis(*_CURVES, command=3.03, in_plan_files=True)
def cumulative_incidence(
    federation: "Federation",
    time: o.Time,
    event: o.Event,
    competing: Annotated[str, Option("The event that can forestall it: a column or a condition.")],
    by: o.By = None,
    *,
    entry: o.Entry = None,
    where: o.Where = None,
    grid: o.Grid = None,
) -> "CurvesResult":
    """Estimate an event's risk over time, under competing risks.

    A row that meets both conditions has had the event.

    >>> import unpooled as up
    >>> federation = up.Federation.from_frame(up.simulation.proportional_hazards(seed=1).rows, site="site")
    >>> up.cumulative_incidence(federation, "time", "event", "other").at(3).incidence.round(1).to_dict()
    {'all': 0.3}
    """
    return run(cumulative_incidence, locals())


@analysis(
    "unpooled.description.survival_curves:LogRankPlan",
    "unpooled.results.curves:LogRankResult",
    command=3.04,
    in_plan_files=True,
)
def log_rank(
    federation: "Federation",
    time: o.Time,
    event: o.Event,
    by: o.By,
    *,
    strata: o.Strata = None,
    entry: o.Entry = None,
    where: o.Where = None,
    grid: o.Grid = None,
) -> "LogRankResult":
    """Test whether groups differ in survival.

    With `SITE` among the `strata`, no grid is used.

    >>> import unpooled as up
    >>> federation = up.Federation.from_frame(up.simulation.proportional_hazards(seed=1).rows, site="site")
    >>> up.log_rank(federation, "time", "event", by="x2", strata=up.SITE).p_value < 0.01
    True
    """
    return run(log_rank, locals())
