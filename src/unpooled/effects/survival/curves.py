"""The times at which each arm's adjusted curve is read, and which of them a policy lets be shown."""

from dataclasses import dataclass

import numpy as np

from unpooled.disclosure.cells import has_small, small
from unpooled.disclosure.curves import Group
from unpooled.disclosure.totals import FewEvents
from unpooled.effects.prepared import Prepared
from unpooled.effects.survival.hazards import CensoringFit
from unpooled.errors import DataError
from unpooled.estimation.estimates import Estimates, HasEstimates
from unpooled.estimation.follow_up import Timing
from unpooled.estimation.time_grids import thinned
from unpooled.formula.values import Codes
from unpooled.queries.survival.follow_up import TimeGrid
from unpooled.queries.survival.life_tables import ENTERED, EVENTS, LifeTable

# Each point of a curve has its own stacked sandwich, so there can't be one for every event.
_POINTS = 40


@dataclass(frozen=True)
class Timeline:
    """The time grid, with each arm's unweighted life `table` on it.

    Curves are read at the ends of the intervals in `stops`, of which the first is the horizon's.
    """

    timing: Timing
    horizon: float | None
    grid: TimeGrid
    table: LifeTable
    stops: Codes
    censoring: CensoringFit | None = None


@dataclass(frozen=True)
class AdjustedCurve(HasEstimates):
    """An arm's weighted `survival`, named by time, and its unweighted rows `at_risk` at 0 and the `times`."""

    survival: Estimates
    at_risk: list[float]
    times: list[float]


def shown_intervals(prepared: Prepared, line: Timeline, table: LifeTable, arm: int) -> Codes:
    """The intervals at whose ends an arm's curve may be shown. The horizon's must be one."""
    grid, timing, least = line.grid, line.timing, prepared.attrition.counts.min_cell
    group, label = Group.of(table, arm, least), prepared.plan.arm_labels[arm]
    followed = table.person_time[arm] > 0.5 if grid.exact else group.followed
    horizon = np.searchsorted(grid.ends, [line.horizon] if line.horizon else [])
    if not followed[horizon].all():
        raise DataError(
            f"Too few {label} rows are followed to the horizon, {line.horizon:g}. Choose an earlier one."
        )
    if has_small(group.counts[EVENTS].cumsum()[[*horizon, -1]], least):
        when = " by the horizon" if line.horizon else ""
        cure = " Lower trim." if prepared.plan.trim else ""
        raise FewEvents(
            f"The {label} arm has too few events{when} for the sites' rule min_cell: {least} rows.{cure}"
        )
    if grid.exact:
        return np.union1d(thinned(np.flatnonzero(followed), _POINTS), horizon)
    if timing.asked:
        return group.granted([*horizon, *np.searchsorted(grid.ends, timing.asked)])
    return group.points(min(timing.most, _POINTS), horizon)


def curve_of(
    prepared: Prepared, line: Timeline, kept: LifeTable | None, arm: int, survival: Estimates
) -> AdjustedCurve:
    """One arm's curve at the times that the policy allows, with its numbers at risk.

    `survival` is named by the times of `line.stops[1:]`. `kept` is the life table after any trimming.
    """
    grid, table, least = line.grid, kept or line.table, prepared.attrition.counts.min_cell
    group, intervals = Group.of(table, arm, least), shown_intervals(prepared, line, table, arm)
    if kept:
        # The stops were chosen before the weights were known, so the rows that are kept may allow fewer.
        stops = line.stops if line.horizon else line.stops[1:]
        intervals = (
            np.unique(stops[table.person_time[arm, stops] > 0.5]) if grid.exact else group.granted(stops)
        )
    size = group.counts[:ENTERED].sum()
    at_risk = (
        np.r_[size, table.person_time[arm, intervals]].round() if grid.exact else group.counted(intervals)
    )
    # Beside the arm's size, the numbers at risk would reveal a small count of trimmed rows.
    if small(round(prepared.arms[arm] - size), least):
        at_risk = np.full(len(at_risk), np.nan)
    times = grid.ends[intervals].tolist()
    return AdjustedCurve(survival.take(times), at_risk.tolist(), times)
