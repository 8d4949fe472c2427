"""Cell suppression for survival curves: the points and the numbers at risk that may be shown."""

from bisect import bisect
from collections.abc import Iterable
from dataclasses import dataclass
from operator import sub

import numpy as np

from unpooled.disclosure.cells import has_small, small
from unpooled.estimation.time_grids import thinned
from unpooled.formula.values import Codes, Floats, Mask
from unpooled.queries.survival.life_tables import CENSORED, COMPETING, ENTERED, EVENTS, LifeTable


def _spaced(counts: Floats, least: int, wanted: Iterable[int]) -> Codes:
    """Choose `wanted` intervals greedily as cuts, so that counts between cuts are 0 or at least `least`."""
    running = np.insert(counts.cumsum(axis=1).T, 0, 0, axis=0).tolist()
    edges = [0, len(running) - 1]
    for cut in dict.fromkeys(int(interval) + 1 for interval in wanted):
        place = bisect(edges, cut)
        before, at, after = running[edges[place - 1]], running[cut], running[edges[place]]
        if not has_small([*map(sub, at + after, before + at)], least):
            edges.insert(place, cut)
    return np.array(edges[1:-1], np.intp) - 1


@dataclass(frozen=True)
class Group:
    """One group's part of a life table, under the rule that a cell has `least` rows or none."""

    counts: Floats
    closing: Floats
    least: int

    @classmethod
    def of(cls, table: LifeTable, place: int, least: int) -> "Group":
        return cls(table.counts[:, place], table.closing[place], least)

    @property
    def at_risk(self) -> Floats:
        """The number at risk at time 0, and just after each interval."""
        moves = self.counts[ENTERED] - self.counts[:ENTERED].sum(axis=0)
        return np.asarray(np.r_[0, moves[:-1].cumsum()] - moves.sum())

    @property
    def waiting(self) -> Mask:
        """The intervals that end before anyone has entered."""
        return np.asarray((self.counts[:, :-1].sum(axis=0).cumsum() == 0) & (self.at_risk[0] == 0))

    @property
    def followed(self) -> Mask:
        """The intervals with enough rows followed to their end, or that end before any entry.

        Elsewhere a curve is undefined, or describes a few patients.
        """
        return np.asarray((self.at_risk[1:] + self.closing >= max(self.least, 1)) | self.waiting)

    def granted(self, asked: Iterable[int], *others: "Group") -> Codes:
        """The `asked` intervals that leave no small count of events between points, here or in `others`.

        Events after the last point don't matter, since their number can be suppressed.
        """
        events = np.array([np.r_[each.counts[EVENTS, :-1], self.least] for each in (self, *others)])
        followed = self.followed
        return _spaced(events, self.least, (interval for interval in asked if followed[interval]))

    def points(self, most: int, first: Iterable[int] = ()) -> Codes:
        """The intervals to plot: the `first` ones, the curve's two ends, and others as its events allow."""
        events = self.counts[EVENTS]
        later = events.sum() - events[:-1].cumsum()
        free = np.flatnonzero(self.followed & ~small(later, self.least))
        first = [*first]
        wanted = [*first, *np.flatnonzero(self.waiting)[-1:], *free[-1:], *free[events[free] > 0]]
        # Add the point just before a jump, so that a line does not smear it over earlier times.
        wanted += [*free[events[free + 1] >= max(self.least, 2)]]
        return np.union1d(thinned(self.granted(wanted), most), np.array(first, np.intp))

    def counted(self, intervals: Codes) -> Floats:
        """The number at risk at 0 and after each interval, or NaN where differencing gives a small count."""
        counts, at_risk = self.counts, self.at_risk
        kinds = np.array([counts[EVENTS], counts[COMPETING] + counts[CENSORED], counts[ENTERED]])
        safe = ~small(at_risk, self.least)
        shown = np.isin(intervals, _spaced(kinds, self.least, intervals[safe[intervals + 1]]))
        start = safe[0] and not has_small(counts[ENTERED].sum(), self.least)
        return np.where(np.r_[start, shown], at_risk[np.r_[0, intervals + 1]].round(), np.nan)

    def events(self, intervals: Codes) -> int | None:
        """The number of events, or None if only a few rows have none, or a few follow the last point."""
        events = self.counts[EVENTS]
        rest = [self.counts[COMPETING:ENTERED].sum(), events[intervals.max(initial=-1) + 1 :].sum()]
        return None if has_small(np.array(rest), self.least) else round(events.sum())
