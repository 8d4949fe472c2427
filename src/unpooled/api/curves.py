"""Survival curves, cumulative incidence and the log-rank test."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from unpooled.api.calls import remembered
from unpooled.api.federation import Federation, run
from unpooled.api.inference import Result, frame
from unpooled.api.student import estimate_of
from unpooled.api.timing import (
    Grid,
    Names,
    categories_named,
    checked_time,
    chi_square_p,
    strata_named,
    timing_of,
)
from unpooled.design.expressions import SITE, call
from unpooled.design.parsing import parse_variable, parse_where
from unpooled.design.values import Floats
from unpooled.errors import InputError
from unpooled.models.survival import curves as analyses
from unpooled.models.survival.curves import Curve, CurvePlan, Curves, Ranks
from unpooled.transports.traffic import Traffic

if TYPE_CHECKING:
    import pandas as pd


@remembered
def kaplan_meier(
    federation: Federation,
    time: str,
    event: str,
    by: Names = None,
    *,
    entry: str | None = None,
    where: str | None = None,
    grid: Grid = None,
) -> "CurvesResult":
    """The chance of no event by each time, in each group. Under a site policy, times go on a `grid`.

    >>> import unpooled as up
    >>> rows = up.simulation.proportional_hazards(seed=1).rows
    >>> result = up.kaplan_meier(up.Federation.from_frame(rows, site="site"), "time", "event", by="x2")
    >>> result.at(3).survival.round(1).to_dict()
    {'0': 0.6, '1': 0.7}
    """
    timing, groups = timing_of(time, event, entry, grid), categories_named(by, "by")
    plan = CurvePlan("Kaplan-Meier curves", timing, groups, parse_where(where))
    found, traffic = run(federation, plan, analyses.curves)
    return CurvesResult(plan, found, traffic, {"time": time, "event": event, "entry": entry, "where": where})


@remembered
def cumulative_incidence(
    federation: Federation,
    time: str,
    event: str,
    competing: str,
    by: Names = None,
    *,
    entry: str | None = None,
    where: str | None = None,
    grid: Grid = None,
) -> "CurvesResult":
    """The chance of the event by each time, when a `competing` one can forestall it.

    Both are conditions, such as "I(status == 2)". A row that meets both has had the event.

    >>> import unpooled as up
    >>> federation = up.Federation.from_frame(up.simulation.proportional_hazards(seed=1).rows, site="site")
    >>> up.cumulative_incidence(federation, "time", "event", "other").at(3).incidence.round(1).to_dict()
    {'all': 0.3}
    """
    timing, rival = timing_of(time, event, entry, grid), parse_variable(competing, "competing")
    if rival == timing.event:
        raise InputError("The event and the competing event are the same.")
    groups = categories_named(by, "by")
    plan = CurvePlan("The cumulative incidence", timing, groups, parse_where(where), call("condition", rival))
    found, traffic = run(federation, plan, analyses.curves)
    asked = {"time": time, "event": event, "competing": competing, "entry": entry, "where": where}
    return CurvesResult(plan, found, traffic, asked)


@remembered
def log_rank(
    federation: Federation,
    time: str,
    event: str,
    by: Names,
    *,
    strata: Names = None,
    entry: str | None = None,
    where: str | None = None,
    grid: Grid = None,
) -> "LogRankResult":
    """Test that some groups share one hazard, within any `strata`. With `SITE` among those, no grid is used.

    >>> import unpooled as up
    >>> federation = up.Federation.from_frame(up.simulation.proportional_hazards(seed=1).rows, site="site")
    >>> up.log_rank(federation, "time", "event", by="x2", strata=up.SITE).p_value < 0.01
    True
    """
    timing, groups = timing_of(time, event, entry, grid), categories_named(by, "by")
    if not groups:
        raise InputError("The log-rank test compares groups. Name their column with by.")
    plan = CurvePlan(
        "A log-rank test", timing, groups, parse_where(where), None, *strata_named(strata, timing)
    )
    found, traffic = run(federation, plan, analyses.log_rank)
    return LogRankResult(plan, found, traffic, {"time": time, "event": event, "entry": entry, "where": where})


def _band(curve: Curve) -> tuple[Floats, Floats]:
    """95% limits at each time, which are normal on the scale of log(-log), and so stay between 0 and 1."""
    inside = (curve.value > 1e-12) & (curve.value < 1 - 1e-12)
    value = np.where(inside, curve.value, 0.5)
    _, critical = estimate_of(0.0, 1.0, curve.df).conf_int()
    reach = np.minimum(critical * curve.std_error / -(value * np.log(value)), 50) * inside
    level = np.clip(curve.value, 0, 1)
    return level ** np.exp(reach), level ** np.exp(-reach)


def curve_columns(curve: Curve, measure: str) -> dict[str, list[Any]]:
    low, high = _band(curve)
    return {
        "time": curve.time.tolist(),
        measure: curve.value.tolist(),
        "std_error": curve.std_error.tolist(),
        "low": low.tolist(),
        "high": high.tolist(),
        "at_risk": [None if math.isnan(count) else int(count) for count in curve.at_risk.tolist()],
    }


def curve_frames(curves: Mapping[str, Curve], measure: str) -> dict[str, "pd.DataFrame"]:
    import pandas as pd

    return {name: pd.DataFrame(curve_columns(curve, measure)) for name, curve in curves.items()}


class CurvesResult(Result):
    """A curve for each group. `measure` is "survival" or "incidence", and `exact` is False on a grid."""

    def __init__(
        self, plan: CurvePlan, found: Curves, traffic: Traffic, asked: dict[str, str | None]
    ) -> None:
        super().__init__(found.flow, traffic, found.notes, None, arms=False)
        self.measure, self.exact = "incidence" if plan.competing else "survival", found.exact
        self._kind = "cumulative_incidence" if plan.competing else "kaplan_meier"
        self._curves = {name: each.curve for name, each in found.curves.items()}
        self._groups, self._asked = found.curves, {**asked, "by": [each.label for each in plan.by]}

    @property
    def curves(self) -> dict[str, "pd.DataFrame"]:
        """For each group: the time, the estimate, its error, its 95% limits, and the rows at risk."""
        return curve_frames(self._curves, self.measure)

    def at(self, time: float) -> "pd.DataFrame":
        """Each curve at a time. Where a grid can't tell it, the estimate is NaN, and `reason` says why."""
        time, records = checked_time(time, "time"), []
        for name, group in self._groups.items():
            point = group.at(time)
            unknown = Curve(np.array([time]), *np.full((3, 1), np.nan))
            columns = curve_columns(unknown if isinstance(point, str) else point, self.measure)
            reason = {"reason": point} if isinstance(point, str) else {}
            records.append({"group": name} | {key: values[0] for key, values in columns.items()} | reason)
        return frame(records, "group")

    def _group_records(self) -> list[dict[str, Any]]:
        return [
            {"group": name, "n": each.n, "events": each.events, "median": each.median}
            for name, each in self._groups.items()
        ]

    @property
    def groups(self) -> "pd.DataFrame":
        """Each group's rows and events, and the time by which half have had the event."""
        return frame(self._group_records(), "group")

    def to_dict(self) -> dict[str, Any]:
        return {
            **self._asked,
            "measure": self.measure,
            "exact": self.exact,
            "groups": self._group_records(),
            "curves": {name: curve_columns(curve, self.measure) for name, curve in self._curves.items()},
        } | super().to_dict()


class LogRankResult(Result):
    """The chi-square `statistic`, on `df` degrees of freedom. `exact` is False on a grid."""

    _kind = "log_rank"

    def __init__(self, plan: CurvePlan, found: Ranks, traffic: Traffic, asked: dict[str, str | None]) -> None:
        super().__init__(found.flow, traffic, found.notes, None, arms=False)
        self.statistic, self.df, self.exact = found.statistic, found.df, found.exact
        self.p_value, self._found = chi_square_p(found.statistic, found.df), found
        strata = [*[SITE] * plan.by_site, *(each.label for each in plan.strata)]
        self._asked = {**asked, "by": [each.label for each in plan.by], "strata": strata}

    def _group_records(self) -> list[dict[str, Any]]:
        found = self._found
        return [
            {"group": name, "observed": None, "expected": None}
            if math.isnan(observed)
            else {"group": name, "observed": round(observed), "expected": expected}
            for name, observed, expected in zip(
                found.groups, found.observed.tolist(), found.expected.tolist(), strict=True
            )
        ]

    @property
    def groups(self) -> "pd.DataFrame":
        """Each group's observed and expected events."""
        return frame(self._group_records(), "group")

    def to_dict(self) -> dict[str, Any]:
        test = {name: getattr(self, name) for name in ("statistic", "df", "p_value", "exact")}
        return {**self._asked, **test, "groups": self._group_records()} | super().to_dict()
