"""Queries for Cox's model: over risk sets that span the sites, or over each site's own."""

from collections.abc import Callable, Iterable
from copy import copy
from functools import reduce
from itertools import chain
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
from msgspec.structs import astuple, replace

from unpooled.engine.releases import Cells, Releases
from unpooled.engine.rounds import Answer, Query
from unpooled.engine.rows import BLOCK, Rows
from unpooled.engine.sums import Sums, add
from unpooled.formula.expressions import Expression
from unpooled.formula.matrices import Design, Source, WithOnes
from unpooled.formula.values import Codes, Floats, Mask
from unpooled.numerics.clusters import coefficients_left_out
from unpooled.queries.meat import Influences, Meat
from unpooled.queries.survival.far_rows import FarColumns, GridDoubts
from unpooled.queries.survival.follow_up import FollowUp, OnGrid, PersonTime
from unpooled.queries.survival.partial_likelihood import Centres, Hazard, Partial, RiskSums, Steps

T = TypeVar("T")

# A part of the rows has sums for every interval, so it must be far longer than the time grid.
_PART, _ROWS_AN_INTERVAL = 4 * BLOCK, 8
# Rows to transpose or to multiply at a time, so that they stay in the processor's cache.
_CACHED = 2048
# The range of log risks that one running sum can hold. A step that spreads them over more bands is too long.
_BAND, _MOST_BANDS = 20, 50


class _ByRows(WithOnes, frozen=True):
    """An intercept and then a design, in row-major order, as a sparse product needs."""

    def fill(self, rows: Source) -> Floats:
        assert isinstance(rows, Rows)
        x = np.empty((len(rows), self.width))
        x[:, 0], start = 1, 0
        for block in rows.blocks:
            x[start : (start := start + len(block)), 1:] = self.design.fill(block)
        return x


class Layout:
    """What stays the same from round to round: some rows' person-time, and the risk sets they are in.

    `adds` is sparse, with a column for each row of data, and a row for each boundary between intervals and
    then for each `tied` interval.
    """

    def __init__(self, rows: Rows, follow_up: FollowUp, person_time: PersonTime, tied: Codes) -> None:
        from scipy.sparse import csc_array

        self.rows, self.person_time = rows, person_time
        events = follow_up.events(rows)
        self.weights = follow_up.row_weights(rows)
        self.mass = self.weights * events
        self.observed: dict[tuple[Design, bytes], Floats] = {}
        # A row in no risk set counts for nothing, even if its risk overflows.
        self.counted = (person_time.accrued(np.ones(person_time.size)) != 0) & (self.weights > 0)
        self.tied = tied
        self.held = self.held_by(self.counted)
        self.by_interval = person_time.leaving(self.mass)
        terms = person_time.terms
        own = np.zeros(person_time.size + 1, np.intp)
        if len(tied):
            own[tied] = person_time.size + 1 + np.arange(len(tied))
            terms = [
                *terms,
                (own[person_time.interval], (events & (own[person_time.interval] > 0)).astype(float)),
            ]
        places, shares = np.empty((len(rows), len(terms)), np.int32), np.empty((len(rows), len(terms)))
        for column, term in enumerate(terms):
            places[:, column], shares[:, column] = term
        starts = np.arange(0, places.size + 1, len(terms), dtype=np.int32)
        shape = (person_time.size + 1 + len(tied), len(rows))
        self.adds = csc_array((shares.ravel(), places.ravel(), starts), shape)
        self.adds.eliminate_zeros()
        self.owners = np.repeat(np.arange(len(rows)), np.diff(self.adds.indptr))

    def held_by(self, rows: Mask) -> Mask:
        """The intervals in which any of some rows is at risk."""
        return self.person_time.at_risk(rows.astype(float)) > 1e-12


class _Band(NamedTuple):
    """Rows whose eta is near `level`, with risks exp(eta - level), and the intervals they are at risk in."""

    rows: Codes | slice
    adds: Any
    level: float
    held: Mask


def _bands(layout: Layout, logs: Floats) -> list[_Band]:
    """Group rows by the size of eta, since a cumulative sum loses ordinary risks beside a huge one."""
    logs = np.where(layout.counted, logs, 0.0)
    levels = _BAND * np.rint(logs / _BAND)
    distinct = np.unique(levels[layout.counted]) if levels.any() else np.zeros(1)
    adds: Any = copy(layout.adds)
    adds.data = adds.data * (layout.weights * layout.counted * np.exp(logs - levels)).take(layout.owners)
    if len(distinct) == 1:
        return [_Band(slice(None), adds, distinct[0], layout.held)]
    if len(distinct) > _MOST_BANDS:
        return [_Band(slice(None), adds * np.nan, 0.0, layout.held)]
    members = (layout.counted & (levels == level) for level in distinct)
    return [
        _Band(rows := np.flatnonzero(own), adds[:, rows], level, layout.held_by(own))
        for level, own in zip(distinct, members, strict=True)
    ]


class RiskSets:
    """Risk-set sums of some rows, at given coefficients. Whole risk sets work out their own `levels`."""

    def __init__(
        self, layout: Layout, design: Design, coefficients: Floats, levels: Floats | float | None = None
    ) -> None:
        self._layout = layout
        self._person_time = layout.person_time
        self._mass = layout.mass
        self._design = design
        self._x = layout.rows.matrix(_ByRows(design))
        self._bands = _bands(layout, self._x @ np.r_[0.0, coefficients])
        logs = [np.where(band.held, band.level, -np.inf) for band in self._bands]
        self.levels = np.nan_to_num(np.max(logs, axis=0), neginf=0) if levels is None else levels
        self._units = [np.exp(each - self.levels) for each in logs]

    def totals(self) -> tuple[Floats, Floats, Floats]:
        """By interval: weighted events, and (S0, S1) over the risk set and over the tied events."""
        sums = reduce(np.add, map(self._totals, self._bands, self._units))
        size = self._person_time.size
        return self._layout.by_interval, sums[:, :size], sums[:, size:]

    def _totals(self, band: _Band, units: Floats) -> Floats:
        sums = np.asarray(band.adds @ self._x[band.rows])
        turned = np.concatenate(
            [sums[start : start + _CACHED].T for start in range(0, len(sums), _CACHED)],
            axis=1,
            out=np.empty(sums.shape[::-1]),
        )
        backward = turned[:, len(units) : 0 : -1]
        np.cumsum(backward, axis=1, out=backward)
        turned[:, 1:] *= np.r_[units, units[self._layout.tied]]
        return turned[:, 1:]

    def _expected(self, hazard: Hazard, rates: Floats, spared: Floats, power: Floats) -> Floats:
        expected = np.zeros(len(self._x))
        for band, units in zip(self._bands, self._units, strict=True):
            scaled = power * units
            accrued = np.r_[0.0, (rates * scaled).cumsum(), -spared * scaled[hazard.tied]]
            expected[band.rows] = accrued @ band.adds
        return expected

    def _observed(self, power: Floats) -> Floats:
        known, key = self._layout.observed, (self._design, power.tobytes())
        if key not in known:
            known[key] = (self._mass * self._person_time.at_exit(power)) @ self._x
        return known[key]

    def sums(self, hazard: Hazard, totals: tuple[Floats, Floats, Floats]) -> RiskSums:
        x, powers = self._x, hazard.powers
        observed = np.array([*map(self._observed, powers[:2])])
        # X'WX takes half the work if W >= 0, so the trend is shifted up by 1/2 here and back after.
        lift = np.eye(len(powers)) + np.diag([0.5, 0][: len(powers) - 1], -1)
        expected = [self._expected(hazard, hazard.rates, hazard.spared, power) for power in lift @ powers]
        roots, products = np.sqrt(np.maximum(expected, 0)), np.zeros((len(powers), x.shape[1], x.shape[1]))
        for start in range(0, len(x), _CACHED):
            for total, root in zip(products, roots[:, start : start + _CACHED, None], strict=True):
                scaled = x[start : start + _CACHED] * root
                total += scaled.T @ scaled
        return RiskSums(*totals, observed[:, 1:], np.tensordot(np.linalg.inv(lift), products[:, 1:, 1:], 1))

    def scores(self, hazard: Hazard, centres: Centres) -> Floats:
        """Each row's score residuals (Lin and Wei, 1989): for each column, then for it times the trend."""
        scores, person_time = [], self._person_time
        for power in hazard.powers[:2]:
            residual = self._mass * person_time.at_exit(power)
            residual -= self._expected(hazard, hazard.rates, hazard.spared, power)
            for column, at_event, at_risk, spared in zip(self._x.T[1:], *centres, strict=True):
                centre = self._mass * person_time.at_exit(at_event * power)
                scores.append(column * residual - centre + self._expected(hazard, at_risk, spared, power))
        return np.array(scores).T

    def with_baseline(self, hazard: Hazard, centres: Centres) -> Floats:
        """Each row's martingale residual and `scores`, and then r, where r r' approximates its information.

        The baseline hazard's level counts as an intercept, and a row is centred on the mean of its risk sets.
        """
        power = hazard.powers[0]
        expected = self._expected(hazard, hazard.rates, hazard.spared, power)
        means = [self._expected(hazard, *each, power) for each in zip(*centres[1:], strict=True)]
        roots = (expected * self._x.T - [0 * expected, *means]) / np.sqrt(np.maximum(expected, 1e-300))
        residual = self._mass * self._person_time.at_exit(power) - expected
        return np.column_stack([residual, self.scores(hazard, centres), roots.T])


def by_cluster(rows: Rows, cluster: Expression, with_baseline: Floats, inverse: Floats) -> Meat:
    """The cluster-robust meat. `inverse` is that of the information, with the baseline's level first."""

    def leave_out(totals: Floats, roots: Floats, codes: Codes) -> tuple[Floats, Floats]:
        return coefficients_left_out(
            totals[:, : len(inverse)], roots, codes, inverse, np.eye(len(inverse))[1:]
        )

    codes, recurring = rows.clusters(cluster)
    found = Meat.by_cluster(Influences(*np.split(with_baseline, [-len(inverse)], axis=1)), codes, leave_out)
    return replace(found, total=found.total[1:], products=found.products[1:, 1:]).with_recurring(recurring)


class _OverRiskSets(OnGrid[Answer], frozen=True):
    design: Design
    coefficients: Floats
    hazard: Hazard

    def in_parts(self, rows: Rows, kernel: Callable[[RiskSets], T]) -> Iterable[T]:
        """A function of each part of the rows, on threads. The parts are laid out once for all rounds."""
        size, tied = max(_PART, _ROWS_AN_INTERVAL * len(self.grid)), self.hazard.tied
        levels = 0.0 if self.hazard.levels is None else self.hazard.levels
        grid = (
            each.tobytes() if isinstance(each, np.ndarray) else each for each in (*astuple(self.grid), tied)
        )
        layouts = rows.notes.setdefault((self.follow_up, *grid), {})

        def task(start: int) -> T:
            if start not in layouts:
                part = rows.subset(np.arange(start, min(start + size, len(rows))))
                layouts[start] = Layout(
                    part, self.follow_up, self.follow_up.person_time(part, self.grid), tied
                )
            with np.errstate(all="ignore"):
                return kernel(RiskSets(layouts[start], self.design, self.coefficients, levels))

        threads, rest = rows.selection.workspace.threads, range(size, len(rows), size)
        first = task(0)  # Alone, so that the threads find the selection's values ready.
        return chain(
            [first], threads.map(task, rest) if threads and not rows.selection.streams else map(task, rest)
        )


class CoxSums(_OverRiskSets[RiskSums], frozen=True):
    releases: ClassVar[Releases] = Releases(
        "sums over those at risk in intervals of time, to fit a Cox model and tell if it rests on far values"
    )
    far: FarColumns | GridDoubts | None = None

    @property
    def designs(self) -> list[Design]:
        return [self.follow_up.strata, self.design]

    def answer(self, rows: Rows) -> RiskSums:
        sums = reduce(add, self.in_parts(rows, lambda sets: sets.sums(self.hazard, sets.totals())))
        if self.far is None or self.grid.exact:
            return sums
        return replace(sums, far=self.far.of(rows, self.follow_up, self.grid, self.design, self.coefficients))


class CoxScores(_OverRiskSets[Meat], frozen=True):
    releases: ClassVar[Releases] = Releases("sums for a Cox model's robust errors")
    centres: tuple[Floats, Floats, Floats]
    cluster: Expression | None
    inverse: Floats | None = None

    def answer(self, rows: Rows) -> Meat:
        def stacked(kernel: Callable[[RiskSets, Hazard, Centres], Floats]) -> Floats:
            centres = Centres(*self.centres)
            return np.concatenate([*self.in_parts(rows, lambda sets: kernel(sets, self.hazard, centres))])

        if self.cluster is None or self.inverse is None:
            return Meat.of(stacked(RiskSets.scores))
        return by_cluster(rows, self.cluster, stacked(RiskSets.with_baseline), self.inverse)


class SiteCoxSums(Sums, frozen=True):
    partial: Partial
    meat: Meat | None


class SiteCox(Query[SiteCoxSums], frozen=True):
    """The partial likelihood when no stratum spans two sites.

    The `last` evaluation adds the sums that test proportional hazards.
    """

    releases: ClassVar[Releases] = Releases("sums that fit a Cox model within each site, which hold no times")
    tentative: ClassVar[bool] = True
    follow_up: FollowUp
    design: Design
    coefficients: Floats
    efron: bool
    last: bool = False
    robust: bool = False
    cluster: Expression | None = None
    inverse: Floats | None = None

    def cells(self) -> list[Cells]:
        return [Cells(self.design, (self.follow_up.event,))]

    @property
    def parameters(self) -> int:
        return self.design.width

    def answer(self, rows: Rows) -> SiteCoxSums:
        def lay_out() -> tuple[Steps, Layout]:
            grid, counts, person_time = self.follow_up.within_sites(rows)
            steps = Steps(grid, counts, self.efron)
            return steps, Layout(rows, self.follow_up, person_time, steps.tied)

        steps, layout = rows.selection.remember((self.row_filter, self.follow_up, self.efron), lay_out)
        sets = RiskSets(layout, self.design, self.coefficients)
        events, at_risk, tied = totals = sets.totals()
        jumps = steps.jumps(events, at_risk[0], tied[0])
        hazard = steps.hazard(jumps, self.last, np.asarray(sets.levels))
        sums, meat = sets.sums(hazard, totals), None
        if self.cluster is not None and self.inverse is not None:
            by_row = sets.with_baseline(hazard, steps.centres(sums))
            # A cluster moves its own site's baseline, on which it has more leverage than on a shared one.
            baseline = [0, -len(self.inverse)]
            shares = np.bincount(rows.site, by_row[:, baseline[1]] ** 2) * self.inverse[0, 0]
            by_row[:, baseline] /= np.sqrt(np.maximum(shares, 1e-300))[rows.site, None]
            meat = by_cluster(rows, self.cluster, by_row, self.inverse)
        elif self.robust:
            meat = Meat.of(sets.scores(hazard, steps.centres(sums)))
        return SiteCoxSums(steps.likelihood(sums, self.coefficients, jumps, hazard), meat)
