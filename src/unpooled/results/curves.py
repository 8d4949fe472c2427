"""The results of survival curves, cumulative incidence and the log-rank test."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from unpooled.description.survival_curves import Curve, CurvePlan, Curves, Ranks
from unpooled.estimation.follow_up import checked_time
from unpooled.formula.values import Floats
from unpooled.numerics.student import critical_value, wald_p
from unpooled.results.base import Result, Run, frame

if TYPE_CHECKING:
    import pandas as pd


def _band(curve: Curve) -> tuple[Floats, Floats]:
    """Pointwise 95% confidence limits, from the log(-log) transform, which keeps them between 0 and 1."""
    inside = (curve.value > 1e-12) & (curve.value < 1 - 1e-12)
    value = np.where(inside, curve.value, 0.5)
    critical = critical_value(0.95, curve.df)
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

    def __init__(self, plan: CurvePlan, found: Curves, run: Run) -> None:
        super().__init__(plan, found, run)
        asked = run.asked("time", "event", "competing", "entry", "where")
        self.measure, self.exact = "incidence" if plan.competing else "survival", found.exact
        self._curves = {name: each.curve for name, each in found.curves.items()}
        self._groups, self._asked = found.curves, {**asked, "by": [each.label for each in plan.by]}

    @property
    def curves(self) -> dict[str, "pd.DataFrame"]:
        """For each group: the time, the estimate, its error, its 95% limits, and the rows at risk."""
        return curve_frames(self._curves, self.measure)

    def at(self, time: float) -> "pd.DataFrame":
        """Each curve at a time. Where the grid is too coarse, the estimate is NaN, and `reason` says why."""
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

    def __init__(self, plan: CurvePlan, found: Ranks, run: Run) -> None:
        super().__init__(plan, found, run)
        asked = run.asked("time", "event", "competing", "entry", "where")
        self.statistic, self.df, self.exact = found.statistic, found.df, found.exact
        self.p_value, self._found = wald_p(found.statistic, found.df), found
        self._asked = {**asked, "by": [each.label for each in plan.by], "strata": plan.strata_labels}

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
