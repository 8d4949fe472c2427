"""Queries that count events and time at risk."""

from typing import ClassVar

import numpy as np

from unpooled.design.expressions import Expression
from unpooled.design.matrices import Design
from unpooled.design.values import Codes, Floats, Mask
from unpooled.queries.follow_up import Exposure, FollowUp, OnAxis, crossed, factors_of, refuse_exact_times
from unpooled.queries.rounds import Query
from unpooled.queries.rows import Rows
from unpooled.queries.sums import PerSite, Sums

EVENTS, COMPETING, CENSORED, ENTERED = range(4)


class EventTimes(Query[PerSite], frozen=True):
    """Each event's time and stratum. Only sites without a policy, in the analyst's own process, answer it."""

    words: ClassVar[str] = "exact times of events, which every site with a policy refuses"
    follow_up: FollowUp
    competing: Expression | None = None

    def answer(self, rows: Rows) -> PerSite:
        refuse_exact_times(rows)
        model = self.follow_up
        events = model.events(rows) | _competing(rows, self.competing)
        names = np.array(rows.selection.table.sites, object)[rows.site[events]]
        return PerSite(tuple(names), np.c_[rows.numbers(model.time), crossed(rows, model.strata)][events])


def _competing(rows: Rows, competing: Expression | None) -> Mask:
    return np.zeros(len(rows), bool) if competing is None else rows.numbers(competing) == 1


def group_count(groups: Design) -> int:
    return int(np.prod([len(factor.levels) for factor in factors_of(groups)]))


class LifeTable(Sums, frozen=True):
    """For each group and slot: the rows of each kind, and the exposure.

    The kinds are events, competing events, censorings and late entries. `counts` ends with one more slot,
    for all that lies off the axis. `fractional` is 0 if all times are whole numbers.
    """

    counts: Floats
    exposure: Floats
    fractional: int


class TimeCounts(OnAxis[LifeTable], frozen=True):
    """If it is `actuarial`, a row with an event is exposed to the end of its slot."""

    words: ClassVar[str] = "counts of events and censorings, and time at risk, in intervals of time"
    groups: Design = Design(())
    competing: Expression | None = None
    actuarial: bool = False

    @property
    def designs(self) -> list[Design]:
        return [self.follow_up.strata, self.groups]

    def on_axis(self, rows: Rows) -> LifeTable:
        model, size, group = self.follow_up, len(self.axis), crossed(rows, self.groups)
        events = model.events(rows)
        competing = _competing(rows, self.competing) & ~events
        exposure = model.exposure(rows, self.axis, rounded_up=(events | competing) & self.actuarial)
        counts = np.zeros((4, group_count(self.groups), size + 1))
        np.add.at(
            counts, (np.select([events, competing], [EVENTS, COMPETING], CENSORED), group, exposure.slot), 1
        )
        if model.entry is not None and not self.axis.exact:
            entries = FollowUp(model.entry, model.event, strata=model.strata).exposure(rows, self.axis)
            np.add.at(counts[ENTERED], (group, entries.slot), rows.numbers(model.entry) > 0)
        fractional = any((rows.numbers(each) % 1).any() for each in (model.time, model.entry) if each)
        return LifeTable(counts, _by_group(exposure, group, counts.shape[1]), int(fractional))


def _by_group(exposure: Exposure, group: Codes, count: int) -> Floats:
    return np.array([exposure.at_risk((group == each).astype(float)) for each in range(count)])


class RankSums(Sums, frozen=True):
    """Each group's observed and expected events, and the covariance of their difference."""

    observed: Floats
    expected: Floats
    covariance: Floats

    @classmethod
    def of(cls, events: Floats, exposure: Floats, exact: bool) -> "RankSums":
        """An instant's events are hypergeometric. An interval's are multinomial in the time at risk."""
        total, at_risk = events.sum(axis=0), exposure.sum(axis=0)
        shares = exposure / np.where(at_risk > 0, at_risk, 1)
        spread = total * (at_risk - total) / np.maximum(at_risk - 1, 1) if exact else total
        return cls(
            events.sum(axis=1), shares @ total, np.diag(shares @ spread) - (shares * spread) @ shares.T
        )


class SiteRanks(Query[RankSums], frozen=True):
    """The log-rank sums, with each site's rows compared among themselves."""

    words: ClassVar[str] = "observed and expected events in each group, over all of follow-up"
    follow_up: FollowUp
    groups: Design

    @property
    def parameters(self) -> int:
        return group_count(self.groups)

    def answer(self, rows: Rows) -> RankSums:
        _, _, exposure = self.follow_up.within_sites(rows)
        group, events, count = crossed(rows, self.groups), self.follow_up.events(rows), self.parameters
        observed = np.array([exposure.leaving(events & (group == each)) for each in range(count)])
        return RankSums.of(observed, _by_group(exposure, group, count), True)
