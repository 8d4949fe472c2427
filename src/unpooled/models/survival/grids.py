"""Where to cut time: the cells of the first histogram, a closer look at its spikes, and merging."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from unpooled.design.values import Codes, Floats, Mask
from unpooled.queries.follow_up import INSTANT, MAX_INTERVALS, Axis, slack
from unpooled.queries.life_tables import COMPETING, ENTERED, EVENTS
from unpooled.queries.schema import Moments

# Round numbers about a tenth apart, since events often crowd the start of follow-up.
_ROUND = (*range(10, 16), *range(16, 30, 2), 30, 33, 36, *range(40, 80, 5), 80, 90)
_TIED, _FEW_AT_RISK = 5, 50
_SPIKE_SHARE, _SPIKE_HEIGHT = 0.01, 2


def grid_of(ends: Iterable[float], unit: float = 0.0) -> Axis:
    times = np.unique(np.fromiter(ends, float))
    return Axis(times, np.zeros(len(times), np.intp), False, unit)


def thinned(places: Codes, most: int) -> Codes:
    """At most so many, evenly spread, with the last among them."""
    return places[np.linspace(len(places) - 1, 0, min(most, len(places))).round().astype(np.intp)[::-1]]


def _even(low: float, high: float, most: int) -> Floats:
    """Up to so many multiples of a round step."""
    power = math.floor(math.log10((high - low) / most))
    step = next(each for each in (1, 2, 5, 10) if each * 10.0**power * most >= high - low)
    first, last = (math.floor(each / (step * 10.0**power)) for each in (low, high))
    return np.array([float(f"{step * count}e{power}") for count in range(first + 1, last + 1)][:most])


def latest(times: Moments) -> float:
    """No time is later than this, by Samuelson's inequality."""
    return 1.01 * (times.mean + times.sd * math.sqrt(times.n))


def candidates(times: Moments, entries: Moments | None, unit: float, most: int) -> Floats:
    """Cuts a tenth apart, or evenly spaced where that is closer, as it is for ages and dates."""
    low, high = times.mean / 200, latest(times)
    powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 1)
    ends = np.array([float(f"{digits}e{power}") for power in powers for digits in _ROUND])
    if times.sd:
        start = min(each.mean - 4 * each.sd for each in (times, entries or times))
        even = _even(start, times.mean + 4 * times.sd, 130)
        even = even[even >= 10 * (even[1] - even[0])]
        ends = np.union1d(ends[(ends < even[0]) | (ends > even[-1])], even)
    if unit:
        # Beside a multiple of the unit, it would be unclear on which side of the cut those times lie.
        nearest = np.rint(ends / unit)
        off = np.abs(ends - nearest * unit)
        clear = np.round((nearest + 0.5) * unit, 1 - math.floor(math.log10(unit / 2)))
        ends = np.unique(np.where((off > 1e-12 * ends) & (off <= slack(unit)), clear, ends))
    ends = ends[(ends > low) & (ends < high)]
    return ends[thinned(np.arange(len(ends)), most)]


def cuts(counts: Floats, least: int, enough: float, lulls: bool = True) -> list[int]:
    """The slots that close intervals of `enough`. Each has `least` or none, as has what follows it.

    With `lulls`, a slot that has enough by itself takes in no quieter time, which would blur its ties.
    """
    closed, pending, left, enough = [], 0.0, float(counts.sum()), max(enough, least, 1)
    for slot, (count, following) in enumerate(zip(counts[:-1].tolist(), counts[1:].tolist(), strict=True)):
        pending, left = pending + count, left - count
        due = pending >= enough or (lulls and following >= enough)
        if due and not 0 < pending < least and not 0 < left < least:
            closed.append(slot)
            pending = 0.0
    return closed


@dataclass(frozen=True)
class Histogram:
    """All rows' `counts` of each kind in fine cells, and the `spread` of the events within each."""

    axis: Axis
    counts: Floats
    spread: Floats
    least: int

    @property
    def moves(self) -> Floats:
        return np.asarray(self.counts.sum(axis=0))

    @property
    def _wide(self) -> Mask:
        return self.axis.occasions > 1

    def _ties(self) -> tuple[Codes, Floats]:
        """The wide cells in which many events all share one time, fullest first, and two cuts round each."""
        events, unit, (starts, ends) = self.counts[EVENTS], self.axis.unit, self.axis.spans
        mean, square = self.spread / np.maximum(events, 1)
        ticks = starts + mean * (ends - starts)
        tied = (events >= max(self.least, _TIED)) & (square - mean**2 < 1e-12) & self._wide
        cells = np.flatnonzero(tied)[np.argsort(-events[tied], kind="stable")]
        if unit:
            return cells, np.round((np.rint(ticks[cells, None]) + np.array([-1, 0])) * unit, 12)
        return cells, np.minimum(
            np.outer(ticks[cells], 1 + INSTANT * np.array([-0.5, 0.005])), ends[cells, None]
        )

    def blurred(self, censorings: bool) -> Codes:
        """The cells to look closer at: spikes, as at the end of a study, and wide ones at its start."""
        counts, (starts, ends), (tied, _) = self.counts, self.axis.spans, self._ties()
        leaving = counts[: ENTERED if censorings else COMPETING].sum(axis=0)
        leaving[tied] -= counts[EVENTS, tied]
        density, widths = leaving / (ends - starts), self.axis.ends - self.axis.starts
        tall = density > _SPIKE_HEIGHT * np.maximum(np.r_[density[1:], 0], np.r_[0, density[:-1]])
        tall &= leaving >= max(_SPIKE_SHARE * counts[:ENTERED].sum(), 4 * self.least)
        middle = np.searchsorted(self.moves.cumsum(), self.moves.sum() / 2)
        early = (
            (self.moves > 0)
            & (widths > 4 * widths[middle : middle + 3].max())
            & (np.arange(len(ends)) < middle)
        )
        return np.flatnonzero((tall | early) & self._wide)

    def split(self, cells: Codes, always: list[float]) -> Floats:
        """The cuts of the cells that hold any rows, and as many more as fit inside some cells."""
        axis = self.axis
        found = [np.union1d(axis.ends[self.moves + np.r_[self.moves[1:], 0] > 0], always)]
        each = (MAX_INTERVALS - len(found[0])) // len(cells)
        for start, end, first, last in np.array([axis.starts, axis.ends, *axis.spans]).T[cells]:
            if axis.unit and last - first <= each:
                found.append(np.round(np.arange(first + 1, last + 1) * axis.unit, 12))
            elif each:
                found.append(_even(start, end, each))
        return np.concatenate(found)

    @property
    def lead(self) -> list[int]:
        """The cut before any row comes or goes, since that time would swamp the first interval."""
        return [*np.flatnonzero(self.moves.cumsum() == 0)[-1:].tolist()]

    def edges(self, groups: int) -> list[int]:
        """The cuts that curves need: while few have entered, when each event weighs much, and at the end."""
        moves, entries = self.moves, self.counts[ENTERED]
        entered = self.counts[:ENTERED].sum() - entries.sum() + entries.cumsum()
        thin = entries.any() & (entered < _FEW_AT_RISK * groups) & (moves + np.r_[moves[1:], 0] > 0)
        followed = moves.sum() - moves.cumsum() >= max(self.least * groups, 1)
        return [*np.flatnonzero(thin).tolist(), *np.flatnonzero(followed)[-1:].tolist()]

    def grid(self, ends: Floats, ties: int) -> tuple[Axis, Floats]:
        """An axis with some of these cuts, and a slot each for up to so many tied times, with its events."""
        (cells, around), when = self._ties(), self.axis.ends.copy()
        cells, around = cells[:ties], around[:ties]
        when[cells], grid = around[:, 1], grid_of([*ends, *around[around >= 0]], self.axis.unit)
        events = np.bincount(grid.passed(grid.ticks(when), self.axis.strata), self.counts[EVENTS], len(grid))
        return replace(grid, efron=True), events.astype(float)
