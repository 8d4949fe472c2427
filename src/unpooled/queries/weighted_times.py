"""Queries for a treatment's effect on a time to an event, under weights for treatment and for censoring.

Every estimate is a function of each arm's weighted events and time at risk in each slot. So its influence is
linear in a row's own events and time at risk, with coefficients that the coordinator works out.
"""

from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np
from msgspec.structs import replace

from unpooled.design.expressions import Expression, Record
from unpooled.design.matrices import Design
from unpooled.design.values import Codes, Floats
from unpooled.numerics.clusters import left_out
from unpooled.queries.follow_up import Axis, Exposure, FollowUp, OnAxis
from unpooled.queries.influence import Covariances, through_weights
from unpooled.queries.life_tables import CENSORED, EVENTS, LifeTable
from unpooled.queries.propensities import Propensity
from unpooled.queries.rounds import Answer, Query
from unpooled.queries.rows import Rows
from unpooled.queries.site_effects import PairSums, SiteSums, site_chances
from unpooled.queries.sums import Sums
from unpooled.queries.weighting import Slopes, Weigher

# The hazard ratio, then each arm's restricted mean, then its cumulative hazard at the horizon.
HEADLINES = 5
_MOST_CENSORING_WEIGHT = 100


class HazardModel(Record, frozen=True):
    """A fitted Cox model on a grid, with its baseline `rates`."""

    follow_up: FollowUp
    axis: Axis
    design: Design
    coefficients: Floats
    rates: Floats

    def risk(self, rows: Rows) -> Floats:
        return np.exp(rows.matrix(self.design) @ self.coefficients)

    def residuals(self, rows: Rows, by_slot: Floats | None = None) -> Floats:
        """Each row's events less those expected, with each slot counted `by_slot` times."""
        by_slot = np.ones(len(self.axis)) if by_slot is None else by_slot
        exposure = self.follow_up.exposure(rows, self.axis)
        expected = self.risk(rows) * exposure.accrued(by_slot * self.rates)
        return self.follow_up.events(rows) * exposure.at_exit(by_slot) - expected


class Censoring(Record, frozen=True):
    """By arm, the hazard of censoring that has accrued as each slot starts: at baseline, and on average."""

    model: HazardModel
    baseline: Floats
    average: Floats

    def weights(self, rows: Rows, arm: int) -> tuple[Floats, Floats]:
        """Each row's stabilised weight in each slot, and that weight's slope in the baseline."""
        risk = self.model.risk(rows)
        logs, most = (
            np.outer(self.baseline[arm], risk) - self.average[arm][:, None],
            np.log(_MOST_CENSORING_WEIGHT),
        )
        weights = np.exp(np.minimum(logs, most))
        return weights, weights * risk * (logs < most)


class History(NamedTuple):
    """Rows' events, their time at risk, and the same if each event came at the end of its slot."""

    events: Floats
    exposure: Exposure
    rounded: Exposure

    def by_slot(self) -> Floats:
        unit = np.eye(self.exposure.size)
        died = self.exposure.at_exit(unit) * self.events
        return np.array([died, self.exposure.accrued(unit), self.rounded.accrued(unit)])


class Weighted(OnAxis[Answer], frozen=True):
    words: ClassVar[str] = (
        "each arm's weighted events and time at risk in intervals, and sums for their errors"
    )
    weigher: Weigher
    censoring: Censoring | None

    @property
    def by_site(self) -> tuple[object, ...]:
        return (self,) if self.weigher.labels_rows else self.weigher.by_site

    @property
    def designs(self) -> list[Design]:
        return [self.censoring.model.design] if self.censoring else []

    def on_axis(self, rows: Rows) -> Answer:
        return rows.sum(self.on_block)  # type: ignore[no-any-return]

    def history(self, rows: Rows) -> History:
        events, exposure = self.follow_up.events(rows), self.follow_up.exposure(rows, self.axis)
        rounded = exposure if self.axis.exact else self.follow_up.exposure(rows, self.axis, rounded_up=events)
        return History(events.astype(float), exposure, rounded)


class WeightedTable(Sums, frozen=True):
    """`totals` sums the three parts of the history, by arm and slot. `weights` are each arm's.

    `ties` counts the events with any weight. `slopes` are the totals' in the accrued hazard of censoring,
    times 1 and each of that model's columns. `kept` counts the rows that trimming leaves.
    """

    totals: Floats
    ties: Floats
    weights: Floats
    slopes: Floats | None
    kept: LifeTable | None


class WeightedTimes(Weighted[WeightedTable], frozen=True):
    def on_block(self, rows: Rows) -> WeightedTable:
        weights, history = self.weigher.weighting(rows).weights, self.history(rows)
        events, exposure, rounded = history
        ties, kept = exposure.leaving(events * weights.any(axis=0)), None
        if self.weigher.trim:
            kind, arm = np.where(events, EVENTS, CENSORED), np.select(list(weights > 0), [0, 1], 2)
            kept = LifeTable.of(rows, self.follow_up, self.axis, exposure, kind, arm, 2)
        if self.censoring is None:
            totals = [
                [exposure.leaving(w * events), exposure.at_risk(w), rounded.at_risk(w)] for w in weights
            ]
            return WeightedTable(np.array(totals), ties, weights.sum(axis=1), None, kept)
        parts, x = history.by_slot(), np.c_[np.ones(len(rows)), rows.matrix(self.censoring.model.design)]
        factors = [self.censoring.weights(rows, arm) for arm in (0, 1)]
        return WeightedTable(
            np.array([parts * factor @ w for (factor, _), w in zip(factors, weights, strict=True)]),
            ties,
            weights.sum(axis=1),
            np.array(
                [parts * slope @ (x * w[:, None]) for (_, slope), w in zip(factors, weights, strict=True)]
            ),
            kept,
        )


class Readout(Record, frozen=True):
    """For each arm and slot, what an event adds to an estimate and what time at risk takes from it.

    `ratio` is for the log hazard ratio, and `hazard` for the cumulative hazard, which is read at the `stops`.
    Times `area`, that is for the restricted mean.
    """

    ratio: Floats
    hazard: Floats
    area: Floats
    stops: Codes

    def of_slots(self, arm: int, parts: Floats) -> Floats:
        """The estimates' changes, from changes in the three parts of the history."""
        (events, exposure, rounded), (jump, drift) = parts, self.hazard[arm, :, :, None]
        hazard = jump * events - drift * rounded
        ratio = self.ratio[arm, 0] @ events - self.ratio[arm, 1] @ exposure
        return np.vstack([ratio, self.area[arm] @ hazard, hazard.cumsum(axis=0)[self.stops]])

    def of_history(self, arm: int, history: History) -> Floats:
        """The same, without an array of slots by rows."""
        (events, exposure, rounded), (jump, drift), area = history, self.hazard[arm], self.area[arm]
        jumps = events * exposure.at_exit(np.array([self.ratio[arm, 0], area * jump, jump]))
        return np.vstack(
            [
                jumps[0] - exposure.accrued(self.ratio[arm, 1]),
                jumps[1] - rounded.accrued(area * drift),
                jumps[2] * (exposure.slot <= self.stops[:, None]) - rounded.accrued(drift, self.stops),
            ]
        )


def in_order(changes: Floats, weights: Floats) -> Floats:
    """Both arms' weighted changes: the hazard ratio's, and then each other estimate's by arm."""
    weighted = changes * weights[:, None]
    by_arm = weighted[:, 1:].swapaxes(0, 1).reshape(2 * (changes.shape[1] - 1), changes.shape[2])
    return np.vstack([weighted[:, 0].sum(axis=0), by_arm])


class _Reading(Weighted[Answer], frozen=True):
    readout: Readout

    def changes(self, rows: Rows) -> Floats:
        history = self.history(rows)
        if self.censoring is None:
            return np.array([self.readout.of_history(arm, history) for arm in (0, 1)])
        parts, weights = history.by_slot(), partial(self.censoring.weights, rows)
        return np.array([self.readout.of_slots(arm, parts * weights(arm)[0]) for arm in (0, 1)])

    def slopes(self, rows: Rows, own: bool = False) -> Slopes:
        """The estimates' derivatives in the models' shared coefficients, or in each site's `own`."""
        changes, found = self.changes(rows), self.weigher.weighting(rows)
        derivatives = self.weigher.own_derivatives if own else self.weigher.derivatives
        return derivatives(rows, found, lambda _, weights: in_order(changes, weights))


def kept_home(weigher: Weigher) -> int:
    """How many of the local models' coefficients bear on one site's rows alone. They come first."""
    model = weigher.propensity
    return (
        len(model.groups.own) * model.design.width
        if isinstance(model, Propensity) and not model.weights
        else 0
    )


class WeightedSlopes(_Reading[Slopes], frozen=True):
    """Slopes that would trace one site's own events over time stay there, and leave as zeros."""

    def on_block(self, rows: Rows) -> Slopes:
        slopes = self.slopes(rows)
        if slopes.local is not None:
            slopes.local[:, : kept_home(self.weigher)] = 0
        return slopes


class TimeSpread(Sums, frozen=True):
    """Over rows or clusters: their influences' `squares`, the headlines' `products`, and squared `shares`."""

    squares: Floats
    products: Floats
    shares: Floats
    units: int
    shared: int


class WeightedSpread(_Reading[TimeSpread], frozen=True):
    """`toward` and `censored` say how the models of treatment and of censoring move the estimates.

    A site works out the part that was kept at home from `own_inverses`, the inverse information of each
    local model. A unit's share of its arm is its weight over the arm's `totals`. With `leave_out`, it is
    scored as if the arm lacked it.
    """

    toward: Slopes
    own_inverses: Floats | None
    censored: tuple[Floats, Floats] | None
    totals: Floats
    leave_out: bool
    cluster: Expression | None

    def _influence(self, toward: Slopes, at_site: Slopes, rows: Rows) -> Floats:
        found = self.weigher.weighting(rows)
        influence = in_order(self.changes(rows), found.weights)
        influence += through_weights(rows, self.weigher, found, toward, at_site, Covariances()).influence
        if self.censoring is not None and self.censored is not None:
            model, (by_column, by_slot) = self.censoring.model, self.censored
            influence += by_column @ rows.matrix(model.design).T * model.residuals(rows)
            influence += model.residuals(rows, by_slot)
        return np.vstack([found.weights / self.totals[:, None], influence]).T

    def _spread(self, units: Floats, shared: int = 0) -> TimeSpread:
        shares, influence = units[:, :2], units[:, 2:]
        if self.leave_out:
            influence = left_out(influence, shares.max(axis=1, keepdims=True))
        first = influence[:, :HEADLINES]
        return TimeSpread(
            (influence**2).sum(axis=0), first.T @ first, (shares**2).sum(axis=0), len(units), shared
        )

    def on_axis(self, rows: Rows) -> TimeSpread:
        toward = self.toward
        if self.own_inverses is not None and toward.local is not None:
            own, count = rows.sum(self.slopes).local, kept_home(self.weigher)
            assert own is not None
            blocks = own[:, :count].reshape(len(own), *self.own_inverses.shape[:2])
            solved = np.einsum("mgi,gij->mgj", blocks, self.own_inverses).reshape(len(own), count)
            toward = replace(toward, local=np.hstack([solved, toward.local[:, count:]]))
        at_site = rows.sum(partial(self.slopes, own=True)) if self.weigher.has_own else Slopes()
        influence = partial(self._influence, toward, at_site)
        if self.cluster is None:
            return rows.sum(lambda block: self._spread(influence(block)))
        return self._spread(*rows.cluster_sums(influence, self.cluster))


class SiteHazards(Query[SiteSums], frozen=True):
    """The test of site effects, on residuals whose mean is 0 however long each site follows its patients."""

    words: ClassVar[str] = "sums that test for site effects"
    own_words: ClassVar[str] = "its events less those expected, in each arm"
    propensity: Propensity
    treatment: Expression
    model: HazardModel

    @property
    def by_site(self) -> tuple[object, ...]:
        return self.propensity, self.treatment, self.model.follow_up

    def on_block(self, rows: Rows) -> SiteSums:
        groups, w = self.propensity.groups, rows.numbers(self.treatment)
        labels = np.eye(len(groups))[:, rows.group(groups)]
        return SiteSums.of(labels, site_chances(self.propensity, rows, w), w, self.model.residuals(rows))


class HazardPairs(Query[PairSums], frozen=True):
    words: ClassVar[str] = SiteHazards.words
    model: HazardModel

    def answer(self, rows: Rows) -> PairSums:
        return PairSums.of(rows.site, rows.stack(self.model.residuals))
