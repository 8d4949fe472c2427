"""Checks that a Cox fit on a time grid does not depend on the exact times of covariate outliers."""

import numpy as np

from unpooled.engine.rows import Rows
from unpooled.formula.expressions import Expression, Record
from unpooled.formula.matrices import Design
from unpooled.formula.values import Floats, Mask
from unpooled.numerics.far_values import pulled_in
from unpooled.queries.survival.follow_up import FollowUp, TimeGrid

DEVIATIONS = 6
# Limits on outliers: the shift in the estimates, in standard errors, that coarsening their times might cause,
# and their share of the information from intervals in which they are at risk only part of the time.
_MOST_SHIFT, _MOST_SHARE = 0.2, 0.75


class ColumnScale(Record, frozen=True, tag="Spread"):
    """A column, with its pooled mean and standard deviation if they are known."""

    expression: Expression
    mean: float = 0.0
    sd: float = 0.0

    def far(self, rows: Rows) -> Mask:
        """The outliers. Several inflate the SD, so each site also looks for a gap in its own values."""
        values = rows.numbers(self.expression)
        pulled, coded = pulled_in(
            values, (np.flatnonzero(rows.site == each) for each in np.unique(rows.site))
        )
        beyond = np.abs(values - self.mean) > (DEVIATIONS * self.sd or np.inf)
        return np.asarray(beyond | (pulled != values) | coded)


class FarColumns(Record, frozen=True, tag="FarSurvey"):
    """For each column, 0 if it has no outlier. Then for each interval, 0 if no row outlasts it."""

    columns: tuple[ColumnScale, ...]

    def of(self, rows: Rows, model: FollowUp, grid: TimeGrid, *_: object) -> Floats:
        (leaves, _share), _last, *entry = model.person_time(rows, grid).terms
        counted, size = model.row_weights(rows) > 0, len(grid)
        enters = entry[0][0] if entry else np.zeros_like(leaves)
        gains, losses = (np.bincount(each, counted, size + 1) for each in (enters, leaves))
        found = [each.far(rows).any() for each in self.columns]
        return np.concatenate([found, np.cumsum(gains - losses)[:size] > 0], dtype=float)


class GridDoubts(Record, frozen=True):
    """For each column, how sensitive a Cox fit is to its outliers' entry and exit times within intervals.

    A total of 1 is too much, and no site adds more, since that would count its outliers. Each interval has a
    log baseline hazard and a count of events, and is `emptied` if no row outlasts it. The `means` are over
    all risk sets, since an outlier may dominate its own. `inverse` is that of the information, and `unit` is
    the mean weight.
    """

    columns: tuple[ColumnScale, ...]
    log_rates: Floats
    events: Floats
    emptied: Floats
    means: Floats
    inverse: Floats
    unit: float

    def of(self, rows: Rows, model: FollowUp, grid: TimeGrid, design: Design, coefficients: Floats) -> Floats:
        far = np.array([each.far(rows) for each in self.columns])
        if not len(places := np.flatnonzero(far.any(axis=0))):
            return np.zeros(len(far))
        rows = rows.subset(places)
        person_time = model.person_time(rows, grid)
        x = rows.matrix(design)
        weights = model.row_weights(rows)
        ends = [(person_time.interval, model.events(rows))]
        if model.entry is not None:
            (interval, _), (_, share) = person_time.terms[2:]
            ends.append((np.where(share, interval, person_time.size), np.zeros(len(rows), bool)))
        blurred, doubts = np.r_[grid.occasions > 1, False], np.zeros(len(rows))
        for intervals, events in ends:
            inside = blurred[intervals]
            interval, own, weight = intervals[inside], x[inside], weights[inside]
            apart = own - self.means
            distance = ((apart @ self.inverse) * apart).sum(axis=1)
            expected = weight * np.exp(np.minimum(own @ coefficients + self.log_rates[interval], 50))
            # On exact times the hazard comes in steps, and an event with no other row at risk tells nothing.
            unsure = expected / np.sqrt(4 * np.maximum(self.events[interval], 1))
            unsure += weight * events[inside] * self.emptied[interval] / 2
            doubts[inside] += unsure**2 * distance / self.unit / _MOST_SHIFT**2
            doubts[inside] += expected * distance / _MOST_SHARE
        return np.asarray(np.minimum(far[:, places] @ np.minimum(doubts, 1), 1))
