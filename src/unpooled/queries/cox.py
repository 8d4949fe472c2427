"""Queries for Cox's model: over risk sets that span the sites, or over each site's own."""

from typing import ClassVar

import numpy as np

from unpooled.design.expressions import Expression
from unpooled.design.matrices import Design
from unpooled.design.values import Codes, Floats
from unpooled.numerics.linalg import gram
from unpooled.queries.follow_up import Exposure, FollowUp, OnAxis
from unpooled.queries.glm import ClusterSums
from unpooled.queries.partial_likelihood import Centres, Hazard, Partial, RiskSums, Steps
from unpooled.queries.rounds import Query
from unpooled.queries.rows import BLOCK, Rows
from unpooled.queries.sums import Sums


class RiskSets:
    """Some rows under a Cox model's coefficients."""

    def __init__(
        self, rows: Rows, follow_up: FollowUp, exposure: Exposure, design: Design, coefficients: Floats
    ) -> None:
        self.x, self._exposure = rows.matrix(design), exposure
        self._events, self._weights = follow_up.events(rows), follow_up.row_weights(rows)
        self._mass, self._risk = self._weights * self._events, self._weights * np.exp(self.x @ coefficients)

    def totals(self, tied: Codes) -> tuple[Floats, Floats, Floats]:
        """By slot: the events' weight, the risk of those exposed, and the risk of tied events."""
        exposure = self._exposure
        dying = exposure.leaving(self._risk * self._events)[tied]
        return exposure.leaving(self._mass), exposure.at_risk(self._risk), dying

    def _expected(self, hazard: Hazard, rates: Floats, spared: Floats, power: Floats) -> Floats:
        accrued = self._exposure.accrued(rates * power)
        if len(spared):
            accrued -= self._events * self._exposure.at_exit(hazard.in_slots(spared) * power)
        return self._risk * accrued

    def sums(self, hazard: Hazard) -> RiskSums:
        x, exposure, powers, count = self.x, self._exposure, hazard.powers, len(hazard.tied)
        at_risk, tied = np.empty((x.shape[1] + 1, exposure.size)), np.empty((x.shape[1] + 1, count))
        events, at_risk[0], tied[0] = self.totals(hazard.tied)
        place = exposure.at_exit(hazard.in_slots(np.arange(1.0, count + 1))).astype(np.intp) * self._events
        dying = np.flatnonzero(place)
        place = place[dying] - 1
        for row, column in enumerate(x.T, 1):
            values = self._risk * column
            at_risk[row], tied[row] = exposure.at_risk(values), np.bincount(place, values[dying], count)
        observed = np.array([(self._mass * exposure.at_exit(power)) @ x for power in powers])
        products = np.zeros((len(powers), x.shape[1], x.shape[1]))
        for total, power in zip(products, powers, strict=True):
            expected = self._expected(hazard, hazard.rates, hazard.spared, power)
            for start in range(0, len(x), BLOCK):
                total += gram(x[start : start + BLOCK], expected[start : start + BLOCK])
        return RiskSums(events, at_risk, tied, observed, products)

    def scores(self, hazard: Hazard, centres: Centres) -> Floats:
        """Each row's part in the score of each column, and then of each column times the trend."""
        scores, exposure = [], self._exposure
        for power in hazard.powers[:2]:
            residual = self._mass * exposure.at_exit(power)
            residual -= self._expected(hazard, hazard.rates, hazard.spared, power)
            for column, at_event, at_risk, spared in zip(self.x.T, *centres, strict=True):
                centre = self._mass * exposure.at_exit(at_event * power)
                scores.append(column * residual - centre + self._expected(hazard, at_risk, spared, power))
        return np.array(scores).T


def outer_products(rows: Rows, scores: Floats, cluster: Expression | None) -> ClusterSums:
    if cluster is None:
        return ClusterSums(scores.T @ scores, len(rows), 0)
    totals, shared = rows.cluster_sums(lambda block: block.of(scores), cluster)
    return ClusterSums(np.asarray(totals.T @ totals), len(totals), shared)


class CoxSums(OnAxis[RiskSums], frozen=True):
    words: ClassVar[str] = "sums over those at risk in intervals of time, which fit a Cox model"
    design: Design
    coefficients: Floats
    hazard: Hazard

    @property
    def designs(self) -> list[Design]:
        return [self.follow_up.strata, self.design]

    def on_axis(self, rows: Rows) -> RiskSums:
        sets = RiskSets(rows, self.follow_up, self.exposure(rows), self.design, self.coefficients)
        return sets.sums(self.hazard)


class CoxScores(OnAxis[ClusterSums], frozen=True):
    words: ClassVar[str] = "sums for a Cox model's robust errors"
    design: Design
    coefficients: Floats
    hazard: Hazard
    centres: tuple[Floats, Floats, Floats]
    cluster: Expression | None

    def on_axis(self, rows: Rows) -> ClusterSums:
        sets = RiskSets(rows, self.follow_up, self.exposure(rows), self.design, self.coefficients)
        return outer_products(rows, sets.scores(self.hazard, Centres(*self.centres)), self.cluster)


class SiteCoxSums(Sums, frozen=True):
    partial: Partial
    meat: ClusterSums | None


class SiteCox(Query[SiteCoxSums], frozen=True):
    """The likelihood when no stratum spans two sites. The `last` evaluation adds the trend."""

    words: ClassVar[str] = "sums that fit a Cox model within each site, which hold no times"
    tentative: ClassVar[bool] = True
    follow_up: FollowUp
    design: Design
    coefficients: Floats
    efron: bool
    last: bool = False
    robust: bool = False
    cluster: Expression | None = None

    @property
    def parameters(self) -> int:
        return self.design.width

    def answer(self, rows: Rows) -> SiteCoxSums:
        def lay_out() -> tuple[Steps, Exposure]:
            axis, counts, exposure = self.follow_up.within_sites(rows)
            return Steps(axis, counts, self.efron), exposure

        steps, exposure = rows.selection.remember((self.sample, self.follow_up, self.efron), lay_out)
        sets = RiskSets(rows, self.follow_up, exposure, self.design, self.coefficients)
        jumps = steps.jumps(*sets.totals(steps.tied))
        hazard = steps.hazard(jumps, self.last)
        sums, meat = sets.sums(hazard), None
        if self.robust:
            meat = outer_products(rows, sets.scores(hazard, steps.centres(sums)), self.cluster)
        return SiteCoxSums(steps.likelihood(sums, self.coefficients, jumps, hazard), meat)
