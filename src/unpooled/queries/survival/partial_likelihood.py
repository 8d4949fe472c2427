"""Cox's partial likelihood, from sums over risk sets. A site and the coordinator share this arithmetic.

A row's risk is exp(eta), and S0 and S1 are a risk set's weighted sums of risk and of risk times x. The
likelihood has a factor, or step, for each interval or, with Efron's method, each tied event. The
information's first term weights each row's x x' by its cumulative hazard, so no interval needs a matrix of
its own. That hazard must be given beforehand. A forecast will do: it changes the information, never the
score.

Only ratios of risks within an interval matter. So where they would overflow or underflow, an interval has a
`level`, and its risks are exp(eta - level).
"""

from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unpooled.engine.sums import Sums
from unpooled.formula.expressions import Record
from unpooled.formula.values import Codes, Floats
from unpooled.queries.survival.follow_up import TimeGrid

# A column with less than this share of its sum of squares inside risk sets is constant within them.
_CONSTANT = 1e-10
# With less than this share about its mean, it needs a new centre.
_SWAMPED = 1e-4
# The information holds squares of risks, which overflow unseen once their logs pass this.
_MOST_LOG_RISK = 340
# An interval has a level once the log of its total risk passes this.
_LEVEL = 20


class Hazard(Record, frozen=True):
    """Each interval's baseline hazard, and the part that `tied` events are `spared` by Efron's method.

    A `trend` is a function of time, for the test of proportional hazards.
    """

    rates: Floats
    tied: Codes
    spared: Floats
    trend: Floats | None = None
    levels: Floats | None = None

    @property
    def powers(self) -> Floats:
        return np.ones((1, len(self.rates))) if self.trend is None else self.trend ** np.arange(3)[:, None]

    def in_intervals(self, values: Floats) -> Floats:
        """Values of the tied intervals, with zeros for the rest."""
        padded = np.zeros(len(self.rates))
        padded[self.tied] = values
        return padded


class RiskSums(Sums, frozen=True):
    """By interval: the weighted `events`, and (S0, S1) over those `at_risk` and over the `tied` events.

    For each power of the trend, `observed` sums the events' x (up to the first power), and `products` the
    expected x x'. Sites leave out the `levels`, which the caller knows. `far` holds any checks on outliers.
    """

    events: Floats
    at_risk: Floats
    tied: Floats
    observed: Floats
    products: Floats
    levels: Floats | None = None
    far: Floats | None = None


class Partial(Sums, frozen=True):
    """Minus the log partial likelihood, and for each power of the trend its score and information.

    `totals` and `squares` are the expected sums of each column and of its square over the events.
    """

    loss: float
    weight: float
    score: Floats
    information: Floats
    squares: Floats
    totals: Floats | None = None

    @property
    def drift(self) -> Floats:
        """A column's mean among those at risk, if that is so far from 0 as to swamp its spread, or else 0."""
        if self.totals is None:
            return np.zeros(len(self.squares))
        means = self.totals / self.weight
        return np.where(means * self.totals > (1 - _SWAMPED) * self.squares, means, 0.0)

    @property
    def varies(self) -> Floats:
        return np.asarray(np.diag(self.information[0]) > _CONSTANT * self.squares, float)


class Centres(NamedTuple):
    """The risk-set means that score residuals subtract: at an event, while at risk, and for ties."""

    at_event: Floats
    at_risk: Floats
    spared: Floats


class Steps:
    """The factors of the partial likelihood. Efron's method removes a `share` of the tied risk from each."""

    def __init__(self, grid: TimeGrid, counts: Floats, efron: bool) -> None:
        repeats = np.where(efron & (grid.occasions == 1), np.maximum(counts, 1), 1).astype(np.intp)
        self._grid = grid
        self._counts = counts
        self._repeats = repeats
        self._firsts = np.cumsum(repeats) - repeats
        self.tied = np.flatnonzero(repeats > 1)
        self._part = self._by_step(1 / repeats)
        self.share = (np.arange(len(self._part)) - self._by_step(self._firsts)) * self._part

    @property
    def guess(self) -> Floats:
        """Jumps that weight every stratum by its size, which is all that a first Newton step needs."""
        strata = self._grid.strata
        return self._by_step(1 / np.bincount(strata, self._repeats)[strata])

    @property
    def trend(self) -> Floats:
        """Each interval's mid-rank among its stratum's events, scaled to run from -1/2 to 1/2."""
        strata = self._grid.strata
        totals = np.bincount(strata, self._counts)
        ranks = np.cumsum(self._counts) - self._counts / 2 - (np.cumsum(totals) - totals)[strata]
        return np.asarray(ranks / np.maximum(totals, 1)[strata] - 0.5)

    def _by_step(self, values: NDArray[Any]) -> Floats:
        return np.repeat(values, self._repeats) if len(self.tied) else values

    def _logs(self, levels: Floats | None) -> Floats | float:
        return 0.0 if levels is None else self._by_step(levels)

    def _by_interval(self, values: Floats) -> Floats:
        return np.add.reduceat(values, self._firsts) if len(self.tied) else values

    def _remaining(self, at_risk: Floats, tied: Floats) -> Floats:
        gone = np.zeros(len(at_risk))
        gone[self.tied] = tied
        return self._by_step(at_risk) - self.share * self._by_step(gone)

    def _risks(self, events: Floats, at_risk: Floats, tied: Floats) -> tuple[Floats, Floats]:
        """Each step's weighted events and its denominator S0."""
        mass, risk = self._by_step(events / self._repeats), self._remaining(at_risk, tied)
        return mass, np.where((mass > 0) | (risk > 0), risk, 1.0)

    def jumps(self, events: Floats, at_risk: Floats, tied: Floats) -> Floats:
        """Each step's increment in the baseline cumulative hazard (Breslow's or Efron's estimator)."""
        return np.asarray(np.divide(*self._risks(events, at_risk, tied)))

    def levels(self, sums: RiskSums, change: Floats) -> Floats | None:
        """The `levels` to use after a change in the coefficients, or None if no interval needs one."""
        risk = np.where(sums.at_risk[0] > 0, sums.at_risk[0], 1.0)
        logs = np.log(risk) + change @ sums.at_risk[1:] / risk + (0 if sums.levels is None else sums.levels)
        far = np.abs(logs) > _LEVEL
        return np.where(far, logs, 0.0) if far.any() else None

    def forecast(self, sums: RiskSums, change: Floats, levels: Floats | None = None) -> Floats:
        """The jumps after a change in the coefficients, to first order in their logs, at new `levels`."""
        mass, risk = self._risks(sums.events, sums.at_risk[0], sums.tied[0])
        drift = self._remaining(change @ sums.at_risk[1:], change @ sums.tied[1:]) / risk
        drift += self._logs(sums.levels) - self._logs(levels)
        return np.asarray(mass / risk * np.exp(-np.clip(drift, -100, 100)))

    def hazard(self, jumps: Floats, trend: bool = False, levels: Floats | None = None) -> Hazard:
        spared = self._by_interval(jumps * self.share)[self.tied]
        return Hazard(self._by_interval(jumps), self.tied, spared, self.trend if trend else None, levels)

    def likelihood(self, sums: RiskSums, coefficients: Floats, jumps: Floats, hazard: Hazard) -> Partial:
        """`jumps` and their `hazard` are those under which the sums were taken."""
        mass, risk = self._risks(sums.events, sums.at_risk[0], sums.tied[0])
        actual, powers = self.hazard(mass / risk), hazard.powers
        at_risk, tied = sums.at_risk[1:], sums.tied[1:]
        expected = (powers * actual.rates) @ at_risk.T - (powers[:, self.tied] * actual.spared) @ tied.T
        both, mixed, gone = map(
            self._by_interval, accumulate([jumps / risk, self.share, self.share], np.multiply)
        )
        information = sums.products.copy()
        for matrix, power in zip(information, powers, strict=True):
            cross = (at_risk[:, self.tied] * (power * mixed)[self.tied]) @ tied.T
            matrix -= (at_risk * (power * both)) @ at_risk.T - cross - cross.T
            matrix -= (tied * (power * gone)[self.tied]) @ tied.T
        # Expected events must add up to those observed, which corrects most of a forecast's error.
        scale = mass.sum() / max(float(jumps @ risk), 1e-300)
        logs = np.log(risk)
        logs[(np.abs(logs) > _MOST_LOG_RISK) & (mass > 0)] = np.inf
        return Partial(
            loss=float(mass @ (logs + self._logs(hazard.levels)) - sums.observed[0] @ coefficients),
            weight=float(mass.sum()),
            score=sums.observed - expected[:2],
            information=scale * information,
            squares=scale * np.diag(sums.products[0]),
            totals=expected[0],
        )

    def centres(self, sums: RiskSums) -> Centres:
        mass, risk = self._risks(sums.events, sums.at_risk[0], sums.tied[0])

        def means(weights: Floats) -> Floats:
            total: Floats = sums.at_risk[1:] * self._by_interval(weights / risk)
            total[:, self.tied] -= sums.tied[1:] * self._by_interval(weights * self.share / risk)[self.tied]
            return total

        return Centres(means(self._part), means(mass / risk), means(mass / risk * self.share)[:, self.tied])
