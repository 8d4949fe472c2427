"""Queries for a treatment's effect on a time to an event, under weights for treatment and for censoring.

Every estimate is a function of each arm's weighted events and person-time in each interval. So its influence
function is linear in a row's own events and person-time, with coefficients from the coordinator.
"""

from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np
from msgspec.structs import replace

from unpooled.engine.releases import Cells, Releases
from unpooled.engine.rounds import Answer, Query
from unpooled.engine.rows import Rows
from unpooled.engine.sums import Sums
from unpooled.formula.expressions import Expression, Record, count_arms
from unpooled.formula.matrices import Design
from unpooled.formula.values import Codes, Floats, Mask
from unpooled.numerics.clusters import left_out, members_of
from unpooled.queries.effects.influence import Covariances, through_weights
from unpooled.queries.effects.propensities import Propensity
from unpooled.queries.effects.site_effects import PairSums, SiteSums, site_chances
from unpooled.queries.effects.weighting import Jacobian, SiteDerivatives, Summands, WeightModel
from unpooled.queries.meat import Influences, Meat, meat
from unpooled.queries.survival.follow_up import FollowUp, OnGrid, PersonTime, TimeGrid
from unpooled.queries.survival.life_tables import CENSORED, EVENTS, LifeTable

_MOST_CENSORING_WEIGHT = 100


class HazardModel(Record, frozen=True):
    """A fitted Cox model on a grid, with its baseline `rates`."""

    follow_up: FollowUp
    grid: TimeGrid
    design: Design
    coefficients: Floats
    rates: Floats

    def risk(self, rows: Rows) -> Floats:
        return np.exp(rows.matrix(self.design) @ self.coefficients)

    def residuals(self, rows: Rows, by_interval: Floats | None = None) -> Floats:
        """Each row's martingale residual, with the intervals weighted `by_interval`."""
        by_interval = np.ones(len(self.grid)) if by_interval is None else by_interval
        person_time = self.follow_up.person_time(rows, self.grid)
        expected = self.risk(rows) * person_time.accrued(by_interval * self.rates)
        return self.follow_up.events(rows) * person_time.at_exit(by_interval) - expected


class Censoring(Record, frozen=True):
    """By arm, the `baseline` and `average` cumulative hazards of censoring at each interval's start."""

    model: HazardModel
    baseline: Floats
    average: Floats

    def weights(self, rows: Rows, arm: int) -> tuple[Floats, Floats]:
        """Each row's stabilised, capped IPCW weight by interval, and its derivative in the `baseline`."""
        risk = self.model.risk(rows)
        logs = np.outer(self.baseline[arm], risk) - self.average[arm][:, None]
        most = np.log(_MOST_CENSORING_WEIGHT)
        weights = np.exp(np.minimum(logs, most))
        return weights, weights * risk * (logs < most)


class History(NamedTuple):
    """Rows' events, their person-time, and the same if each event came at the end of its interval."""

    events: Floats
    person_time: PersonTime
    rounded: PersonTime

    def by_interval(self) -> Floats:
        unit = np.eye(self.person_time.size)
        died = self.person_time.at_exit(unit) * self.events
        return np.array([died, self.person_time.accrued(unit), self.rounded.accrued(unit)])


class Weighted(OnGrid[Answer], frozen=True, kw_only=True):
    """With `subgroups`, which are indicators, each is a population of its own under the same weights."""

    releases: ClassVar[Releases] = Releases(
        "each arm's weighted events and time at risk in intervals, and sums for their errors"
    )
    weight_model: WeightModel
    censoring: Censoring | None
    subgroups: Design | None = None

    def cells(self) -> list[Cells]:
        by_site = (
            Cells(self, per_site=True) if self.weight_model.labels_rows else self.weight_model.site_cells()
        )
        return [*super().cells(), Cells(self.weight_model), by_site]

    @property
    def designs(self) -> list[Design]:
        return [each for each in (self.censoring and self.censoring.model.design, self.subgroups) if each]

    def by_population(self, rows: Rows, weights: Floats) -> Floats:
        """Each arm's weights, in everyone or else in each subgroup."""
        return weights[None] if self.subgroups is None else rows.matrix(self.subgroups).T[:, None] * weights

    def answer(self, rows: Rows) -> Answer:
        return rows.sum(self.on_block)  # type: ignore[no-any-return]

    def history(self, rows: Rows) -> History:
        events, person_time = self.follow_up.events(rows), self.follow_up.person_time(rows, self.grid)
        rounded = (
            person_time if self.grid.exact else self.follow_up.person_time(rows, self.grid, rounded_up=events)
        )
        return History(events.astype(float), person_time, rounded)


class WeightedTable(Sums, frozen=True):
    """`totals` sums the three parts of the `History` by population, arm and interval.

    `weights` are each arm's total, and `ties` counts each population's events that have any weight. `slopes`
    is the totals' Jacobian in the baseline cumulative hazard of censoring, with each row's part times 1 and
    each of that model's columns. `kept` is the life table of the rows that trimming leaves.
    """

    totals: Floats
    ties: Floats
    weights: Floats
    slopes: Floats | None
    kept: LifeTable | None


class WeightedTimes(Weighted[WeightedTable], frozen=True):
    def on_block(self, rows: Rows) -> WeightedTable:
        by_arm, history = self.weight_model.weighting(rows).weights, self.history(rows)
        events, person_time, rounded = history
        weights = self.by_population(rows, by_arm)
        ties = np.array([person_time.leaving(events * each.any(axis=0)) for each in weights])
        kept = None
        if self.weight_model.trim and self.subgroups is None:
            count = len(by_arm)
            kind = np.where(events, EVENTS, CENSORED)
            own = np.select(list(by_arm > 0), range(count), count)
            kept = LifeTable.of(rows, self.follow_up, self.grid, person_time, kind, own, count)
        if self.censoring is None:
            totals = [
                [[person_time.leaving(w * events), person_time.at_risk(w), rounded.at_risk(w)] for w in each]
                for each in weights
            ]
            return WeightedTable(np.array(totals), ties, weights.sum(axis=2), None, kept)
        parts, x = history.by_interval(), np.c_[np.ones(len(rows)), rows.matrix(self.censoring.model.design)]
        totals, slopes = [], []
        for arm in range(len(by_arm)):
            factor, slope = self.censoring.weights(rows, arm)
            totals.append([parts * factor @ w for w in weights[:, arm]])
            slopes.append([parts * slope @ (x * w[:, None]) for w in weights[:, arm]])
        return WeightedTable(np.stack(totals, 1), ties, weights.sum(axis=2), np.stack(slopes, 1), kept)


class Readout(Record, frozen=True):
    """Influence coefficients by arm and interval: what an event adds, and what person-time subtracts.

    `ratios` are for each other arm's log hazard ratio against the control. `hazard` is for the arm's own
    cumulative hazard, which is read at the `stops`, and times `area` for its restricted mean survival time.
    Without `stops`, only the ratios are wanted.
    """

    ratios: Floats
    hazard: Floats
    area: Floats
    stops: Codes

    def of_intervals(self, arm: int, parts: Floats) -> Floats:
        """The estimates' changes, from changes in the three parts of an arm's history."""
        events, person_time, rounded = parts
        jump, drift = self.hazard[arm, :, :, None]
        ratios: Floats = self.ratios[arm, 0] @ events - self.ratios[arm, 1] @ person_time
        if not len(self.stops):
            return ratios
        hazard = jump * events - drift * rounded
        return np.vstack([ratios, self.area[arm] @ hazard, hazard.cumsum(axis=0)[self.stops]])

    def of_history(self, arm: int, history: History) -> Floats:
        """The same, without an array of intervals by rows."""
        events, person_time, rounded = history
        jump, drift = self.hazard[arm]
        area = self.area[arm]
        ratios = events * person_time.at_exit(self.ratios[arm, 0]) - person_time.accrued(self.ratios[arm, 1])
        if not len(self.stops):
            return ratios
        jumps = events * person_time.at_exit(np.array([area * jump, jump]))
        mean = jumps[0] - rounded.accrued(area * drift)
        hazards = jumps[1] * (person_time.interval <= self.stops[:, None]) - rounded.accrued(
            drift, self.stops
        )
        return np.vstack([ratios, mean, hazards])


def stacked_changes(changes: Floats, weights: Floats) -> Floats:
    """All arms' weighted changes: the hazard ratios', and then each other estimate's by arm."""
    weighted = changes * weights[:, None]
    arms, estimates, rows = weighted.shape
    by_arm = weighted[:, arms - 1 :].swapaxes(0, 1).reshape(arms * (estimates - arms + 1), rows)
    return np.vstack([weighted[:, : arms - 1].sum(axis=0), by_arm])


class _Reading(Weighted[Answer], frozen=True, kw_only=True):
    """A query about the estimates' influence functions, with a `Readout` for each population."""

    readouts: tuple[Readout, ...]

    def summands(self, rows: Rows) -> Summands:
        """Each row's part in every estimate, as a function of its weights."""
        history, arms = self.history(rows), range(count_arms(self.weight_model.treatment))
        if self.censoring is None:
            changes = [[each.of_history(arm, history) for arm in arms] for each in self.readouts]
        else:
            parts = [history.by_interval() * self.censoring.weights(rows, arm)[0] for arm in arms]
            changes = [[each.of_intervals(arm, parts[arm]) for arm in arms] for each in self.readouts]
        stacked = np.array(changes)
        return lambda _, weights: np.concatenate(
            [*map(stacked_changes, stacked, self.by_population(rows, weights))]
        )

    def jacobian(self, rows: Rows) -> Jacobian:
        return self.weight_model.derivatives(rows, self.weight_model.weighting(rows), self.summands(rows))

    def site_derivatives(self, rows: Rows) -> SiteDerivatives:
        return self.weight_model.site_derivatives(
            rows, self.weight_model.weighting(rows), self.summands(rows)
        )


def site_only_columns(weight_model: WeightModel) -> Mask:
    """Which of the local models' coefficients bear on one site's rows alone."""
    marks = (
        np.arange(len(model.groups)).repeat(model.design.width)
        < (0 if model.weights else len(model.groups.own))
        for model in weight_model.models.values()
    )
    return np.concatenate([np.empty(0, bool), *marks])


class WeightedJacobian(_Reading[Jacobian], frozen=True, tag="WeightedSlopes"):
    """The Jacobian in the weight models. Columns that would reveal one site's event times leave as zeros."""

    def on_block(self, rows: Rows) -> Jacobian:
        jacobian = self.jacobian(rows)
        if jacobian.local is not None:
            jacobian.local[:, site_only_columns(self.weight_model)] = 0
        return jacobian


class WeightedMeat(_Reading[Meat], frozen=True, kw_only=True, tag="WeightedSpread"):
    """The sandwich's meat, allowing for the treatment (`bread_gradient`) and censoring (`censored`) models.

    A site computes the `site_only_columns` columns itself from `site_bread`, the inverse information of those
    coefficients. A row's or cluster's leverage is its weight over its arm's `totals`. With `leave_out`, a
    row's influence is divided by 1 - leverage, as a cluster's is for `LeftOut`.
    """

    bread_gradient: Jacobian
    site_bread: Floats | None
    censored: tuple[Floats, Floats] | None
    totals: Floats
    leave_out: bool
    cluster: Expression | None

    @property
    def joint(self) -> int | None:
        """The hazard ratios, and each arm's restricted mean and cumulative hazard at the horizon."""
        return 3 * self.totals.shape[1] - 1 if self.subgroups is None else None

    def answer(self, rows: Rows) -> Meat:
        bread_gradient = self.bread_gradient
        if self.site_bread is not None and bread_gradient.local is not None:
            own = rows.sum(self.jacobian).local
            withheld = site_only_columns(self.weight_model)
            local = bread_gradient.local.copy()
            assert own is not None
            local[:, withheld] = own[:, withheld] @ self.site_bread
            bread_gradient = replace(bread_gradient, local=local)
        at_site = (
            rows.sum(self.site_derivatives) if self.weight_model.has_site_coefficients else SiteDerivatives()
        )
        return meat(
            rows,
            partial(self._influences, bread_gradient, at_site),
            self.cluster,
            self._leave_out,
            self.joint,
        )

    def _influences(self, bread_gradient: Jacobian, at_site: SiteDerivatives, rows: Rows) -> Influences:
        found = self.weight_model.weighting(rows)
        influence = self.summands(rows)(found.target, found.weights)
        influence += through_weights(
            rows, self.weight_model, found, bread_gradient, at_site, Covariances()
        ).influence
        if self.censoring is not None and self.censored is not None:
            model, (by_column, by_interval) = self.censoring.model, self.censored
            influence += by_column @ rows.matrix(model.design).T * model.residuals(rows)
            influence += model.residuals(rows, by_interval)
        shares = (
            (self.by_population(rows, found.weights) / self.totals[..., None]).reshape(self.totals.size, -1).T
        )
        if self.leave_out and self.cluster is None:
            return Influences(self._left_out(influence.T, shares), shares)
        return Influences(influence.T, shares)

    def _leave_out(self, totals: Floats, leverages: Floats, cluster: Codes) -> tuple[Floats, Floats]:
        shares = np.asarray(members_of(cluster) @ leverages)
        return self._left_out(totals, shares), shares

    def _left_out(self, influences: Floats, shares: Floats) -> Floats:
        """A unit's leverage on a population's estimates is its largest share of an arm there."""
        leverage = shares.reshape(len(shares), *self.totals.shape).max(axis=2)
        return left_out(influences, leverage.repeat(influences.shape[1] // len(self.totals), axis=1))


class SiteHazards(Query[SiteSums], frozen=True):
    """The test of site effects on martingale residuals, whose mean is 0 however long a site's follow-up."""

    releases: ClassVar[Releases] = Releases(
        "sums that test for site effects", "its events less those expected, in each arm"
    )
    propensity: Propensity
    treatment: Expression
    model: HazardModel

    def cells(self) -> list[Cells]:
        return [
            Cells(self.model),
            Cells((self.propensity, self.model.follow_up), (self.treatment,), per_site=True),
        ]

    def on_block(self, rows: Rows) -> SiteSums:
        groups, arms = self.propensity.groups, rows.arms(self.treatment)
        labels = np.eye(len(groups))[:, rows.group(groups)]
        return SiteSums.of(
            labels, site_chances(self.propensity, rows, arms), arms, self.model.residuals(rows)
        )


class HazardPairs(Query[PairSums], frozen=True):
    releases: ClassVar[Releases] = Releases("sums that test for site effects")
    model: HazardModel

    def cells(self) -> list[Cells]:
        return [Cells(self.model)]

    def answer(self, rows: Rows) -> PairSums:
        return PairSums.of(rows.site, rows.stack(self.model.residuals))
