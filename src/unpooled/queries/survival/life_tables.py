"""Queries that count events and time at risk."""

import math
from typing import ClassVar

import numpy as np
from msgspec.structs import replace

from unpooled.engine.releases import Cells, Releases
from unpooled.engine.rounds import Query
from unpooled.engine.rows import Rows
from unpooled.engine.sums import PerSite, Sums
from unpooled.formula.expressions import Expression
from unpooled.formula.matrices import Design
from unpooled.formula.values import Codes, Floats, Mask
from unpooled.queries.survival.follow_up import (
    FollowUp,
    OnGrid,
    PersonTime,
    TimeGrid,
    combination_codes,
    earliest,
    factors_of,
    slack,
)

EVENTS, COMPETING, CENSORED, ENTERED = range(4)
# Days in a week, a month or a year, and the parts of other spans. Times may be counted in these or divided by
# them.
_PARTS = (2, 3, 4, 5, 6, 7, 10, 12, 14, 24, 28, 52, 60, 90, 100, 180, 1000, 1440, 3600, 86_400)
_MONTHS = (30, 30.4, 365 / 12, 30.42, 365.25 / 12, 30.44, 30.5)
_YEARS = (365.25 / 7, 360, 365, 365.2425, 365.25)
UNITS = sorted(
    {1, *(each**power for each in (*_PARTS, *_MONTHS, *_YEARS) for power in (-1, 1))}, reverse=True
)


class EventTimes(Query[PerSite], frozen=True):
    """Each time and stratum with events, and how many. Only sites without a policy, in process, answer it."""

    releases: ClassVar[Releases] = Releases("exact times of events, which every site with a policy refuses")
    follow_up: FollowUp
    competing: Expression | None = None

    def cells(self) -> list[Cells]:
        return [Cells(self.follow_up, (self.competing,), "times")]

    def answer(self, rows: Rows) -> PerSite:
        model = self.follow_up
        events = model.events(rows) | _competing(rows, self.competing)
        count = group_count(model.strata)
        grid, sizes = TimeGrid.of_events(
            rows.numbers(model.time)[events],
            (rows.site * count + combination_codes(rows, model.strata))[events],
        )
        sites, strata = np.divmod(grid.strata, count)
        return PerSite(
            tuple(np.array(rows.selection.table.sites, object)[sites]), np.c_[grid.ends, strata, sizes]
        )


class EventUnits(Query[Floats], frozen=True):
    """For each of the `UNITS`, two flags: some event time is not near a multiple, and not exactly one."""

    releases: ClassVar[Releases] = Releases("whether times are whole days, months or the like")
    follow_up: FollowUp
    competing: Expression | None = None

    def cells(self) -> list[Cells]:
        return [Cells(self.follow_up.event, (self.competing,))]

    def answer(self, rows: Rows) -> Floats:
        def gap(times: Floats, unit: float) -> float:
            return float(np.abs(times - np.maximum(np.rint(times / unit), 1) * unit).max(initial=0))

        model = self.follow_up
        times = np.unique(rows.numbers(model.time)[model.events(rows) | _competing(rows, self.competing)])
        times = times[earliest(times) > 0]
        gaps = (math.inf if gap(times[-32:], unit) > slack(unit) else gap(times, unit) for unit in UNITS)
        return np.array(
            [[each > slack(unit), each > 1e-9 * unit] for each, unit in zip(gaps, UNITS, strict=True)], float
        )


def _competing(rows: Rows, competing: Expression | None) -> Mask:
    return np.zeros(len(rows), bool) if competing is None else rows.numbers(competing) == 1


def group_count(groups: Design) -> int:
    return int(np.prod([len(factor.levels) for factor in factors_of(groups)]))


class LifeTable(Sums, frozen=True):
    """For each group and interval: the rows of each kind, and the person-time.

    The kinds are events, competing events, censorings and late entries. `counts` ends with one more interval,
    for all that lies off the grid. `closing` counts the rows that leave just as an interval ends.
    """

    counts: Floats
    person_time: Floats
    closing: Floats

    @classmethod
    def of(
        cls,
        rows: Rows,
        model: FollowUp,
        grid: TimeGrid,
        person_time: PersonTime,
        kind: Codes,
        group: Codes,
        count: int,
    ) -> "LifeTable":
        """Rows whose `group` is `count` are left out."""

        def tally(interval: Codes, chosen: Mask) -> Floats:
            cells = np.bincount(group * (len(grid) + 1) + interval, chosen, (count + 1) * (len(grid) + 1))
            return np.asarray(cells.reshape(count + 1, -1)[:count], float)

        # Only events keep to the unit, so other rows are counted at their own times.
        plain = replace(grid, unit=0.0)
        interval = person_time.interval
        late = np.zeros(len(rows), bool)
        if grid.unit:
            interval = np.where(kind == CENSORED, model.person_time(rows, plain).interval, interval)
        entered = interval
        if model.entry is not None and not grid.exact:
            entered = (
                FollowUp(model.entry, model.event, strata=model.strata).person_time(rows, plain).interval
            )
            late = rows.numbers(model.entry) > 0
        counts = [*(tally(interval, kind == each) for each in range(ENTERED)), tally(entered, late)]
        closing = tally(interval, rows.numbers(model.time) >= earliest(np.r_[grid.ends, 0])[interval])
        return cls(np.array(counts), _by_group(person_time, group, count), closing[:, :-1])


class TimeCounts(OnGrid[LifeTable], frozen=True):
    """A life table. If it is `actuarial`, a row with an event is at risk to the end of its interval."""

    releases: ClassVar[Releases] = Releases(
        "counts of events and censorings, and time at risk, in intervals of time"
    )
    groups: Design = Design(())
    competing: Expression | None = None
    actuarial: bool = False

    @property
    def designs(self) -> list[Design]:
        return [self.follow_up.strata, self.groups]

    def answer(self, rows: Rows) -> LifeTable:
        model, group = self.follow_up, combination_codes(rows, self.groups)
        kind = np.select(
            [model.events(rows), _competing(rows, self.competing)], [EVENTS, COMPETING], CENSORED
        )
        person_time = model.person_time(rows, self.grid, rounded_up=(kind != CENSORED) & self.actuarial)
        return LifeTable.of(rows, model, self.grid, person_time, kind, group, group_count(self.groups))


class EventSpread(OnGrid[Floats], frozen=True):
    """For each interval, the sums of f and f^2 over its events, where f is the fraction of it elapsed."""

    releases: ClassVar[Releases] = Releases(
        "sums that tell whether the events in an interval of time are all tied"
    )

    def answer(self, rows: Rows) -> Floats:
        grid, model = self.grid, self.follow_up
        times = grid.ticks(rows.numbers(model.time)[model.events(rows)])
        place = grid.passed(times, np.zeros(len(times), np.intp))
        shares = grid.shares(times, place, 0.0)
        return np.array([np.bincount(place, shares**power, len(grid) + 1)[:-1] for power in (1, 2)], float)


def _by_group(person_time: PersonTime, group: Codes, count: int) -> Floats:
    return np.array([person_time.at_risk((group == each).astype(float)) for each in range(count)])


def tie_factors(events: Floats, at_risk: Floats, occasions: Floats | float = 1.0) -> Floats:
    """The log-rank variance's correction for ties: (n - d) / (n - 1) at one time, 1 in continuous time."""
    return np.clip((at_risk - events / occasions) / np.maximum(at_risk - 1 / occasions, 1e-9), 0, 1)


class RankSums(Sums, frozen=True):
    """Log-rank sums: each group's observed and expected events, and the covariance of their difference."""

    observed: Floats
    expected: Floats
    covariance: Floats

    @classmethod
    def of(cls, events: Floats, person_time: Floats, factors: Floats | float = math.nan) -> "RankSums":
        """Events are multinomial in person-time, with their variance times the `factors` for ties.

        An interval whose factor is NaN is a single event time, with the hypergeometric variance.
        """
        total, at_risk = events.sum(axis=0), person_time.sum(axis=0)
        shares = person_time / np.where(at_risk > 0, at_risk, 1)
        variance = total * np.where(np.isnan(factors), tie_factors(total, at_risk), factors)
        return cls(
            events.sum(axis=1), shares @ total, np.diag(shares @ variance) - (shares * variance) @ shares.T
        )


class SiteRanks(Query[RankSums], frozen=True):
    """The sums of a log-rank test stratified by site."""

    releases: ClassVar[Releases] = Releases(
        "observed and expected events in each group, over all of follow-up"
    )
    follow_up: FollowUp
    groups: Design

    def cells(self) -> list[Cells]:
        return [Cells(self.groups, (self.follow_up.event,))]

    @property
    def parameters(self) -> int:
        return group_count(self.groups)

    def answer(self, rows: Rows) -> RankSums:
        _, _, person_time = self.follow_up.within_sites(rows)
        group = combination_codes(rows, self.groups)
        events = self.follow_up.events(rows)
        count = self.parameters
        observed = np.array([person_time.leaving(events & (group == each)) for each in range(count)])
        return RankSums.of(observed, _by_group(person_time, group, count))
