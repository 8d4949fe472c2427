"""Follow-up laid on a time grid, which every survival query starts from."""

from dataclasses import dataclass
from typing import ClassVar, Literal, TypeAlias

import numpy as np

from unpooled.engine.releases import Cells
from unpooled.engine.rounds import Answer, Query
from unpooled.engine.rows import Rows
from unpooled.formula.expressions import Expression, Record, call
from unpooled.formula.factors import Categorical
from unpooled.formula.matrices import Design
from unpooled.formula.values import Codes, Floats, Mask, as_labels

MAX_INTERVALS = 200
# An interval this narrow, as a share of its end, is there to hold one time that many events share.
INSTANT = 1e-7
# Times that differ by no more than this share, or this amount, differ only by rounding.
_RELATIVE, _ABSOLUTE = 1e-9, 1e-12
_LONG = 10_000


_Side: TypeAlias = Literal["left", "right"]


def _search(ends: Floats, times: Floats, side: _Side) -> Codes:
    """`searchsorted`, which looks up each whole number once if many rows share a few."""
    if (top := times.max(initial=0)) < len(times) and ((whole := times.astype(np.intp)) == times).all():
        return np.searchsorted(ends, np.arange(top + 1), side)[whole]
    # In order, each search starts where the last one ended, and finds its part of a long grid in the cache.
    order = np.argsort(times) if len(ends) > _LONG else slice(None)
    places = np.empty(len(times), np.intp)
    places[order] = np.searchsorted(ends, times[order], side)
    return places


def earliest(times: Floats) -> Floats:
    """The earliest time that ties with each. As in R's aeqSurv, 0.3 and 50.4 - 50.1 are the same time."""
    return times * (1 - _RELATIVE) - _ABSOLUTE


def slack(unit: float) -> float:
    """How far a time may lie from a multiple of a unit, having been written with three decimals."""
    return min(unit / 5, 5.1e-4)


class TimeGrid(Record, frozen=True, tag="Axis"):
    """Intervals of time, sorted by stratum and then by their `ends`.

    On an `exact` grid, each is a single event time. Otherwise it runs from the previous end, or from 0. If
    events happen only at multiples of a `unit`, time is counted in ticks of that unit. With `efron`, an event
    in an interval of several ticks comes halfway through its tick, to mimic Efron's method for ties.

    A `clock` has a row of times in ticks, and a row of the pooled cumulative hazard at each. Person-time
    within an interval is then measured on that scale, so time without events counts for almost nothing.
    """

    ends: Floats
    strata: Codes
    exact: bool
    unit: float = 0.0
    efron: bool = False
    clock: Floats | None = None

    def __len__(self) -> int:
        return len(self.ends)

    @classmethod
    def of_events(
        cls, times: Floats, strata: Codes, sizes: Floats | None = None
    ) -> tuple["TimeGrid", Floats]:
        """An exact grid of each stratum's distinct event times, and the number of events at each."""
        ends = np.unique(times)
        ends = ends[earliest(ends) > np.r_[-np.inf, ends[:-1]]]
        intervals = strata * len(ends) + _search(ends, times, "right") - 1
        keys, counts = np.unique(intervals, return_counts=True)
        if sizes is not None:
            counts = np.bincount(np.searchsorted(keys, intervals), sizes)
        return cls(ends[keys % max(len(ends), 1)], keys // max(len(ends), 1), True), counts.astype(float)

    def through(self, time: float) -> "TimeGrid":
        """An exact grid of one stratum, with this time in place of any that ties with it."""
        apart = earliest(np.maximum(self.ends, time)) > np.minimum(self.ends, time)
        ends = np.union1d(self.ends[apart], time)
        return TimeGrid(ends, np.zeros(len(ends), np.intp), True)

    def _previous(self, values: Floats) -> Floats:
        return np.where(np.diff(self.strata, prepend=-1) > 0, 0.0, np.roll(values, 1))

    @property
    def starts(self) -> Floats:
        return self._previous(self.ends)

    def ticks(self, times: Floats) -> Floats:
        return np.floor((times + slack(self.unit)) / self.unit) if self.unit else times

    @property
    def spans(self) -> tuple[Floats, Floats]:
        """Each interval's start and end, in ticks. One that ends at 0 is one tick long, for events at 0."""
        starts, ends = self.ticks(self.starts), self.ticks(self.ends)
        return np.minimum(starts, ends - ((ends == 0) | bool(self.unit))), ends

    @property
    def occasions(self) -> Floats:
        """The number of possible event times in each interval, which is infinite in continuous time."""
        starts, ends = self.spans
        if self.exact:
            return np.ones(len(self))
        return (
            ends - starts
            if self.unit
            else np.where((ends - starts < INSTANT * ends) | (ends == 0), 1, np.inf)
        )

    def shares(self, times: Floats, place: Codes, events: Floats | float) -> Floats:
        """The fraction of its interval that lies before each time in ticks."""
        starts, ends = self.spans
        times = times - self.efron * events / 2 * (1 if self.unit else INSTANT / 2 * times)
        if self.clock is not None:
            times, ends = (np.interp(each, *self.clock) for each in (times, ends))
            starts = self._previous(ends)
        lengths = np.append(np.where(ends > starts, ends - starts, 1.0), 1.0)
        shares = np.maximum(times - np.append(starts, 0.0)[place], 0) / lengths[place]
        return np.where(np.r_[self.occasions == 1, False][place], 1.0, shares)

    def tick_at(self, interval: int, share: float) -> float:
        """The tick by which a fraction of an interval has passed."""
        span = [each[interval] for each in self.spans]
        ticks, readings = (span, span) if self.clock is None else self.clock
        reading = np.interp(share, [0, 1], np.interp(span, ticks, readings))
        return float(np.interp(reading, readings, ticks))

    def passed(self, times: Floats, strata: Codes) -> Codes:
        """How many intervals lie behind each time in ticks, counting those of earlier strata."""
        side: _Side = "right" if self.exact else "left"
        ends = self.ticks(self.ends)
        if not self.unit:
            # A time that ties with an event time has reached it, and one that ties with a cut lies before it.
            ends = earliest(ends) if self.exact else 2 * ends - earliest(ends)
        if not (self.strata.any() or strata.any()):
            return _search(ends, times, side)
        ends, ranks = np.unique(ends, return_inverse=True)
        own = strata * (len(ends) + 1) + _search(ends, times, side)
        return np.asarray(np.searchsorted(self.strata * (len(ends) + 1) + ranks, own))


@dataclass(frozen=True)
class PersonTime:
    """The fraction of each interval for which each row is at risk, as a linear map.

    Each of the `terms` is a boundary and a multiplier for all the intervals before it. `interval` is where a
    row leaves, or `size` if that is off the grid.
    """

    size: int
    terms: list[tuple[Codes, Floats | float]]
    interval: Codes

    def at_risk(self, values: Floats) -> Floats:
        """For each interval, the sum over rows of person-time times value."""
        total = np.zeros(self.size + 1)
        for place, share in self.terms:
            total += np.bincount(place, values * share, self.size + 1)
        return np.cumsum(total[:0:-1])[::-1]

    def accrued(self, rates: Floats, stops: Codes | None = None) -> Floats:
        """For each row, the sum of person-time times rate over all intervals, or through each of `stops`."""
        running = np.insert(rates, 0, 0.0, axis=-1).cumsum(axis=-1)
        if stops is None:
            return np.asarray(sum(running.take(place, axis=-1) * share for place, share in self.terms))
        return np.asarray(
            sum(running[np.minimum(place, stops[:, None] + 1)] * share for place, share in self.terms)
        )

    def leaving(self, values: Floats | Mask) -> Floats:
        """For each interval, the sum of the values of the rows that leave in it."""
        return np.asarray(np.bincount(self.interval, values, self.size + 1)[:-1], float)

    def at_exit(self, values: Floats) -> Floats:
        return np.insert(values, self.size, 0.0, axis=-1).take(self.interval, axis=-1)


def factors_of(design: Design) -> list[Categorical]:
    return [factor for term in design.terms for factor in term if isinstance(factor, Categorical)]


def combination_codes(rows: Rows, design: Design) -> Codes:
    """Each row's index among the combinations of some categories' agreed levels."""
    codes = np.zeros(len(rows), np.intp)
    for factor in factors_of(design):
        codes = codes * len(factor.levels) + rows.codes(factor).astype(np.intp)
    return codes


class FollowUp(Record, frozen=True):
    """A row is at risk after its `entry`, and up to its `time`. Each term of `strata` is one category."""

    time: Expression
    event: Expression
    entry: Expression | None = None
    weights: Expression | None = None
    strata: Design = Design(())

    def row_weights(self, rows: Rows) -> Floats:
        return np.ones(len(rows)) if self.weights is None else rows.numbers(self.weights)

    def events(self, rows: Rows) -> Mask:
        return np.asarray(rows.numbers(self.event) * self.row_weights(rows) > 0)

    def person_time(
        self, rows: Rows, grid: TimeGrid, strata: Codes | None = None, rounded_up: Mask | None = None
    ) -> PersonTime:
        """`rounded_up` rows stay at risk to the end of their last interval, as in a life table."""
        strata = combination_codes(rows, self.strata) if strata is None else strata
        size = len(grid)
        bounds = np.searchsorted(grid.strata, np.arange(strata.max(initial=0) + 2))
        first, last = bounds[strata], bounds[strata + 1]

        def reach(times: Floats, events: Floats | float = 0.0, up: Mask | None = None) -> PersonTime:
            place = grid.passed(times, strata)
            if grid.exact:
                return PersonTime(size, [(place, 1.0)], np.where(place > first, place - 1, size))
            inside = place < last
            share = grid.shares(times, place, events)
            share = inside * (share if up is None else np.where(up, 1.0, share))
            return PersonTime(
                size, [(place, 1 - share), (place + inside, share)], np.where(inside, place, size)
            )

        times, events = grid.ticks(rows.numbers(self.time)), rows.numbers(self.event)
        found = reach(times, events, rounded_up)
        if self.entry is not None:
            rows.numbers(call("positive", call("-", self.time, self.entry)))
            entries = grid.ticks(rows.numbers(self.entry))
            # A row is at risk of its own event, however soon that follows its entry.
            lead = 1.0 if grid.unit else 3 * (times - earliest(times))
            entries = np.minimum(entries, times - events * lead)
            found.terms.extend((place, -share) for place, share in reach(entries).terms)
        elif first.any():
            found.terms.append((first, -1.0))
        return found

    def within_sites(self, rows: Rows) -> tuple[TimeGrid, Floats, PersonTime]:
        """An exact grid stratified by site too, with event counts and person-time. None of it leaves."""
        strata = rows.site
        for factor in factors_of(self.strata):
            labels = as_labels(rows.values(factor.expression))
            strata = np.unique(strata * len(labels.levels) + labels.codes, return_inverse=True)[1]
        events = self.events(rows)
        grid, counts = TimeGrid.of_events(rows.numbers(self.time)[events], strata[events])
        return grid, counts, self.person_time(rows, grid, strata)


class OnGrid(Query[Answer], frozen=True):
    """A query whose answer runs along a time grid that the sites share."""

    tentative: ClassVar[bool] = True
    follow_up: FollowUp
    grid: TimeGrid

    def cells(self) -> list[Cells]:
        return [
            Cells(tuple(self.designs), (self.follow_up.event,), "times" if self.grid.exact else "intervals")
        ]

    @property
    def designs(self) -> list[Design]:
        """The designs by whose columns the answer is split in each interval."""
        return [self.follow_up.strata]
