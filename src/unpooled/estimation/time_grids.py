"""Cut points for a time grid, from a fine histogram of follow-up whose cells are refined and then merged."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from unpooled.disclosure.cells import has_small
from unpooled.formula.values import Codes, Floats, Mask
from unpooled.queries.setup import Moments
from unpooled.queries.survival.follow_up import INSTANT, MAX_INTERVALS, TimeGrid, slack
from unpooled.queries.survival.life_tables import COMPETING, ENTERED, EVENTS, tie_factors

# Round numbers about a tenth apart, since events often crowd the start of follow-up.
_ROUND = (*range(10, 16), *range(16, 30, 2), 30, 33, 36, *range(40, 80, 5), 80, 90)
_TIED, _FEW_AT_RISK = 5, 50
_SPIKE_SHARE, _SPIKE_HEIGHT = 0.01, 2
# A cell is crowded if it holds this share of the events, and this share of those at risk enter or exit in it.
_CROWDED = 1 / 12
# Refining the first cell reaches down to this share of its end.
_DEPTH = 1e-7
# Over an empty stretch of this share of an interval, one row could dominate the interval's person-time.
_GAP = 0.5
# A time is an outlier if it is this many times the median, and this many times the one before.
_STRAY, _STRAY_GAP = 500, 3


class Intervals(NamedTuple):
    """A time grid, with each interval's `events` and the `factors` that correct their variance for ties."""

    grid: TimeGrid
    events: Floats
    factors: Floats


def grid_of(ends: Iterable[float], unit: float = 0.0) -> TimeGrid:
    times = np.unique(np.fromiter(ends, float))
    return TimeGrid(times, np.zeros(len(times), np.intp), False, unit)


def summed(places: Codes, events: Floats, factors: Floats, size: int) -> tuple[Floats, Floats]:
    """Merge fine intervals into their `places`: the total events, and the event-weighted mean tie factor."""
    totals, variances = (np.bincount(places, each, size)[:size] for each in (events, events * factors))
    return totals.astype(float), variances / np.maximum(totals, 1)


def thinned(places: Codes, most: int) -> Codes:
    """Up to `most` evenly spaced elements, including the last."""
    return places[np.linspace(len(places) - 1, 0, min(most, len(places))).round().astype(np.intp)[::-1]]


def _even(low: float, high: float, most: int) -> Floats:
    """Up to `most` multiples of a round step, between `low` and `high`."""
    power = math.floor(math.log10((high - low) / most))
    step = next(each for each in (1, 2, 5, 10) if each * 10.0**power * most >= high - low)
    first, last = (math.floor(each / (step * 10.0**power)) for each in (low, high))
    return np.array([float(f"{step * count}e{power}") for count in range(first + 1, last + 1)][:most])


def _geometric(low: float, high: float, most: int) -> Floats:
    """A geometric sequence of `most` numbers, rounded to two significant digits."""
    return np.array([float(f"{each:.1e}") for each in np.geomspace(low, high, most, endpoint=False)])


def _clear_of(unit: float, ends: Floats) -> Floats:
    """Move cuts that are within rounding error of a multiple of the unit, but not on it, to mid-unit."""
    if not unit:
        return ends
    nearest = np.rint(ends / unit)
    off = np.abs(ends - nearest * unit)
    clear = np.round((nearest + 0.5) * unit, 1 - math.floor(math.log10(unit / 2)))
    return np.unique(np.where((off > 1e-12 * ends) & (off <= slack(unit)), clear, ends))


def _gaps(marks: Floats) -> list[float]:
    """The ends of any gap that spans over half of the marks' range, and recursively of those either side."""
    if len(marks) < 3:
        return []
    longest = int(np.diff(marks).argmax())
    before, after = marks[: longest + 1], marks[longest + 1 :]
    if after[0] - before[-1] <= _GAP * (marks[-1] - marks[0]):
        return []
    return [*_gaps(before), before[-1], after[0], *_gaps(after)]


def latest(times: Moments) -> float:
    """No time is later than this, by Samuelson's inequality."""
    return 1.01 * (times.mean + times.sd * math.sqrt(times.n))


def candidates(times: Moments, entries: Moments | None, unit: float, most: int) -> Floats:
    """Initial cut points: about 10% apart, or evenly spaced where that is finer, as for ages and dates."""
    low, high = times.mean / 200, latest(times)
    powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 1)
    ends = np.array([float(f"{digits}e{power}") for power in powers for digits in _ROUND])
    if times.sd:
        start = min(each.mean - 4 * each.sd for each in (times, entries or times))
        even = _even(start, times.mean + 4 * times.sd, 130)
        even = even[even >= 10 * (even[1] - even[0])]
        ends = np.union1d(ends[(ends < even[0]) | (ends > even[-1])], even)
    ends = _clear_of(unit, ends)
    ends = ends[(ends > low) & (ends < high)]
    return ends[thinned(np.arange(len(ends)), most)]


def cuts(counts: Floats, least: int, enough: float, lulls: bool = True) -> list[int]:
    """The cells at which to close intervals, so that each interval's count reaches `enough`.

    Each interval, and the remainder after it, counts 0 or at least `least`. With `lulls`, an interval also
    closes early before a cell that has enough alone, to keep that cell's ties apart.
    """
    closed, pending, left, enough = [], 0.0, float(counts.sum()), max(enough, least, 1)
    for interval, (count, following) in enumerate(
        zip(counts[:-1].tolist(), counts[1:].tolist(), strict=True)
    ):
        pending, left = pending + count, left - count
        due = pending >= enough or (lulls and following >= enough)
        if due and not has_small([pending, left], least):
            closed.append(interval)
            pending = 0.0
    return closed


@dataclass(frozen=True)
class Histogram:
    """A life table of all rows, in fine cells of time.

    `counts` has events, competing events, censorings and late entries. `spread` has the sums of the events'
    relative positions in each cell, and of their squares. `least` is `min_cell`. A tick is a time in whole
    units of the grid, or the time itself if there is no unit.
    """

    grid: TimeGrid
    counts: Floats
    person_time: Floats
    spread: Floats
    least: int

    @property
    def moves(self) -> Floats:
        """The entries and exits in each cell."""
        return np.asarray(self.counts.sum(axis=0))

    @property
    def _wide(self) -> Mask:
        return self.grid.occasions > 1

    @property
    def _bounding(self) -> Mask:
        """The cells whose upper end borders a cell with an entry or exit."""
        return np.asarray(self.moves + np.r_[self.moves[1:], 0] > 0)

    @property
    def _leaving(self) -> Floats:
        return np.asarray(self.counts[:ENTERED].sum(axis=0))

    @property
    def _staying(self) -> Floats:
        """The rows at risk just after each cell."""
        losses = self._leaving - self.counts[ENTERED]
        return np.asarray(losses.sum() - losses.cumsum())

    def _event_times(self) -> tuple[Floats, Mask]:
        """The mean tick of each cell's events, and whether they differ."""
        starts, ends = self.grid.spans
        mean, square = self.spread / np.maximum(self.counts[EVENTS], 1)
        ticks, widths = starts + mean * (ends - starts), ends - starts
        return ticks, square - mean**2 > 1e-12 * np.minimum(ticks / widths, 1) ** 2

    def _ties(self) -> tuple[Codes, Floats]:
        """The wide cells whose events are all tied, fullest first, and two cuts around each tied time.

        Many must exit at that time: the events alone, or all who exit in the cell, as at a scheduled visit.
        """
        events, unit, (starts, ends) = self.counts[EVENTS], self.grid.unit, self.grid.spans
        (ticks, differ), leaving = self._event_times(), self._leaving
        shares = (ticks - starts) / (ends - starts)
        at_once = np.isclose(self.person_time - self._staying, leaving * shares, 1e-8, 0)
        sharing = np.where(at_once & (events > 0), leaving, events)
        tied = (sharing >= max(self.least, _TIED)) & ~differ & self._wide
        cells = np.flatnonzero(tied)[np.argsort(-events[tied], kind="stable")]
        if unit:
            return cells, np.round((np.rint(ticks[cells, None]) + np.array([-1, 0])) * unit, 12)
        return cells, np.minimum(
            np.outer(ticks[cells], 1 + INSTANT * np.array([-0.5, 0.005])), ends[cells, None]
        )

    def blurred(self, censorings: bool) -> Codes:
        """The cells to refine: spikes of exits, as at the end of a study, and wide ones at its start."""
        counts, (starts, ends), (tied, _) = self.counts, self.grid.spans, self._ties()
        leaving = counts[: ENTERED if censorings else COMPETING].sum(axis=0)
        leaving[tied] -= counts[EVENTS, tied]
        density, widths = leaving / (ends - starts), self.grid.ends - self.grid.starts
        tall = density > _SPIKE_HEIGHT * np.maximum(np.r_[density[1:], 0], np.r_[0, density[:-1]])
        tall &= leaving >= max(_SPIKE_SHARE * counts[:ENTERED].sum(), 4 * self.least)
        middle = np.searchsorted(self.moves.cumsum(), self.moves.sum() / 2)
        early = (
            (self.moves > 0)
            & (widths > 4 * widths[middle : middle + 3].max())
            & (np.arange(len(ends)) < middle)
        )
        return np.flatnonzero((tall | early) & self._wide)

    @property
    def _divisible(self) -> Mask:
        return np.asarray((self.moves >= 2 * max(self.least, _TIED)) & self._wide)

    @property
    def crowding(self) -> float:
        """The share of events in cells too crowded to order them, as when an outlier widens all cells."""
        shares, (_, differ) = self.counts[EVENTS] / self.counts[EVENTS].sum(), self._event_times()
        full = (shares > _CROWDED) & (self.moves > _CROWDED * self.person_time)
        return float(shares[full & differ & self._divisible].sum())

    @property
    def stray_events(self) -> bool:
        """Whether a few events lie far beyond all other rows, too few for an interval of their own."""
        held, starts, ends = np.flatnonzero(self._leaving), self.grid.starts, self.grid.ends
        median = ends[np.searchsorted(self._leaving.cumsum(), self._leaving.sum() / 2)]
        far = held[1:][starts[held[1:]] > np.maximum(_STRAY * median, _STRAY_GAP * ends[held[:-1]])]
        return has_small([self.counts[EVENTS, cell:].sum() for cell in far], self.least)

    def by_rank(self, always: list[float]) -> Floats:
        """New cuts, shared among the cells by the rows and events in each."""
        kept = thinned(np.flatnonzero(self._bounding), (MAX_INTERVALS - len(always)) // 2)
        cells, events = np.flatnonzero(self._divisible), self.counts[EVENTS]
        weights = self.moves / self.moves.sum() + events / events.sum()
        return self._divided(np.union1d(self.grid.ends[kept], always), cells, weights[cells])

    def split(self, cells: Codes, always: list[float]) -> Floats:
        """The cuts of the cells that hold any rows, and as many more as fit inside some cells."""
        return self._divided(np.union1d(self.grid.ends[self._bounding], always), cells, np.ones(len(cells)))

    def _divided(self, kept: Floats, cells: Codes, weights: Floats) -> Floats:
        """The `kept` cuts, plus as many as the limit allows, shared among `cells` by their `weights`."""
        grid, found = self.grid, [kept]
        shares = ((MAX_INTERVALS - len(kept)) * weights / weights.sum()).astype(int).tolist()
        bounds = np.array([grid.starts, grid.ends, *grid.spans]).T[cells]
        for (start, end, first, last), most in zip(bounds, shares, strict=True):
            if grid.unit and last - first <= most:
                found.append(np.round(np.arange(first + 1, last + 1) * grid.unit, 12))
            elif most:
                low = max(start, _DEPTH * end, grid.unit)
                inner = _geometric(low, end, most) if end > 10 * low else _even(start, end, most)
                found.append(_clear_of(grid.unit, inner))
        return np.concatenate(found)

    @property
    def lead(self) -> list[int]:
        """The last cut before any entry or exit, since earlier time would swamp the first interval."""
        return [*np.flatnonzero(self.moves.cumsum() == 0)[-1:].tolist()]

    def edges(self, groups: int) -> list[int]:
        """Extra cuts for curves: early on while few have entered, and near the end of follow-up."""
        moves, entries = self.moves, self.counts[ENTERED]
        entered = self.counts[:ENTERED].sum() - entries.sum() + entries.cumsum()
        thin = entries.any() & (entered < _FEW_AT_RISK * groups) & self._bounding
        followed = moves.sum() - moves.cumsum() >= max(self.least * groups, 1)
        return [*np.flatnonzero(thin).tolist(), *np.flatnonzero(followed)[-1:].tolist()]

    def coarsened(self, ends: Floats, ties: int, efron: bool) -> Intervals:
        """Merge cells into a grid cut at `ends`, where up to `ties` tied times get their own interval."""
        (cells, around), when = self._ties(), self.grid.ends.copy()
        cells, around = cells[:ties], around[:ties]
        when[cells], grid = around[:, 1], grid_of([*ends, *around[around >= 0]], self.grid.unit)
        when, events, (_, differ) = grid.ticks(when), self.counts[EVENTS], self._event_times()
        present, occasions = self._staying + self._leaving, self.grid.occasions
        factors = tie_factors(events, present, np.where(differ, occasions, 1))
        # A tied time's risk set is not its cell's average. Under Efron's rule, half of its events have gone.
        at_risk = self.person_time.copy()
        at_risk[cells], occasions[cells] = present[cells], 1
        clock = self._clock(grid, when, at_risk - efron * events / occasions / 2)
        sums = summed(grid.passed(when, self.grid.strata), events, factors, len(grid))
        return Intervals(replace(grid, efron=efron, clock=clock), *sums)

    def _clock(self, grid: TimeGrid, when: Floats, at_risk: Floats) -> Floats:
        """The pooled cumulative hazard, which is the time scale for person-time within an interval.

        It is linear between the grid's cuts, except around a gap, so it discloses no finer cell to the sites.
        """
        (starts, ends), held = self.grid.spans, self.moves > 0
        origin = min(starts[0], grid.spans[0][0])
        bounds, marks = np.union1d(origin, grid.spans[1]), np.union1d(starts[held], ends[held])
        marks = np.union1d(marks, bounds[bounds < marks[-1]])
        inside = (marks[(marks >= low) & (marks <= high)] for low, high in pairwise(bounds))
        knots = np.union1d(bounds, [end for each in inside for end in _gaps(each)])
        # Cells narrower than the unit may repeat a tick, which counts once.
        edges, first = np.unique(ends, return_index=True)
        lengths = np.diff(np.clip(np.r_[origin, edges], knots[:-1, None], knots[1:, None]))
        person_time = lengths @ at_risk[first] / np.diff(knots)
        events = np.bincount(np.searchsorted(knots[1:], when), self.counts[EVENTS], len(person_time))
        # A tiny hazard keeps person-time defined in an interval without events.
        hazards = events / np.maximum(person_time, 1e-3) + 1e-9
        return np.array([knots, np.r_[0.0, hazards.cumsum()]])
