"""Choosing the time grid of a survival analysis: exact event times if no policy applies, else intervals."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Annotated, Any

import numpy as np
from msgspec.structs import replace

from unpooled.disclosure.gate import ALONE
from unpooled.engine.rounds import Analysis, RowFilter, ask, done, together
from unpooled.errors import DataError, InputError, PolicyError, listing
from unpooled.estimation import plans
from unpooled.estimation.attrition import Attrition, count_rows
from unpooled.estimation.setup import EncodedTerm, design_notes, encode_terms, moments_of, row_filter_of
from unpooled.estimation.time_grids import Histogram, Intervals, candidates, cuts, grid_of, latest, summed
from unpooled.formula.expressions import SITE, Expression, call, columns_in
from unpooled.formula.factors import Categorical
from unpooled.formula.formulas import Terms, Variable
from unpooled.formula.matrices import Design
from unpooled.formula.parsing import parse_variable
from unpooled.formula.values import Floats
from unpooled.queries.setup import Moments
from unpooled.queries.survival.follow_up import MAX_INTERVALS, FollowUp, TimeGrid
from unpooled.queries.survival.life_tables import (
    EVENTS,
    UNITS,
    EventSpread,
    EventTimes,
    EventUnits,
    TimeCounts,
    group_count,
)

_MAX_STRATA, _MOST_LOOKS = 1_000, 5
# A user's list of times may take half of the cut points. The rest are for the fine grid.
_MOST_INTERVALS, _MOST_CUTS = MAX_INTERVALS - 2, MAX_INTERVALS // 2


@dataclass(frozen=True)
class Timing:
    """The time, event and entry columns. `grid` is a maximum number of intervals, or required cut points."""

    time: Expression
    event: Expression
    entry: Expression | None
    grid: int | tuple[float, ...] | None

    def __post_init__(self) -> None:
        if self.time in (self.event, self.entry):
            raise InputError(f"{str(self.time)!r} is the time, and can't be the event or the entry as well.")

    def check_apart(self, covariates: Iterable[Variable]) -> None:
        used = set(columns_in(*(each.expression for each in covariates)))
        for role, expression in (("time", self.time), ("event", self.event)):
            if (own := set(columns_in(expression))) and own <= used:
                raise InputError(
                    f"The {role}'s column {listing(own)} is also among the covariates. Take it out."
                )

    @property
    def asked(self) -> tuple[float, ...]:
        return self.grid if isinstance(self.grid, tuple) else ()

    @property
    def most(self) -> int:
        return self.grid if isinstance(self.grid, int) else MAX_INTERVALS

    @property
    def follow_up(self) -> FollowUp:
        entry = self.entry and call("nonnegative", self.entry)
        return FollowUp(call("nonnegative", self.time), call("condition", self.event), entry)

    @property
    def terms(self) -> list[Expression]:
        model = self.follow_up
        return [model.time, model.event, *([model.entry] if model.entry else [])]

    def row_filter(
        self, formula: Terms, others: Iterable[Expression], where: Expression | None, impute: bool = False
    ) -> RowFilter:
        return row_filter_of([formula], self.follow_up.event, [*self.terms, *others], where, impute=impute)


def _grid(grid: Any, _: str) -> int | tuple[float, ...]:
    if isinstance(grid, Integral) and 2 <= int(grid) <= _MOST_INTERVALS:
        return int(grid)
    try:
        times = sorted({float(time) for time in grid} - {0.0})
    except (TypeError, ValueError):
        times = []
    if isinstance(grid, str) or not 0 < len(times) <= _MOST_CUTS or not all(0 < t < 1e100 for t in times):
        raise InputError(
            f"grid must be a number of intervals from 2 to {_MOST_INTERVALS}, or a list of up to "
            f"{_MOST_CUTS} times above 0, not {str(grid)[:100]}."
        )
    return tuple(times)


def checked_time(time: Any, role: str) -> float:
    if isinstance(time, bool) or not hasattr(time, "__float__") or not 0 < float(time) < math.inf:
        raise InputError(f"{role} must be a time above 0, in the unit of follow-up, not {time!r}.")
    return float(time)


def categories_named(names: Any, role: str) -> tuple[Variable, ...]:
    if names is not None and not isinstance(names, Iterable):
        raise InputError(f"{role} must be a column, or a list of columns, not {names!r}.")
    listed = [names] if isinstance(names, str) else [] if names is None else list(names)
    return tuple(dict.fromkeys(Variable(name, call("C", parse_variable(name, role))) for name in listed))


@dataclass(kw_only=True)
class TimePlan(plans.Plan):
    """The options that every analysis of times to an event shares."""

    time: plans.Variable
    event: plans.Variable
    entry: plans.OptionalVariable = None
    grid: Annotated[int | tuple[float, ...] | None, _grid] = None
    strata: Annotated[tuple[Variable, ...], categories_named] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        self.timing = Timing(self.time, self.event, self.entry, self.grid)
        self.other_strata = tuple(each for each in self.strata if each.label != SITE)
        self.by_site = self.other_strata != self.strata
        if self.by_site and self.grid is not None:
            raise InputError(
                f"With {SITE} among the strata, times stay at their sites and need no grid. Drop grid."
            )

    @property
    def strata_labels(self) -> list[str]:
        return sorted((each.label for each in self.strata), key=lambda label: label != SITE)


@dataclass(frozen=True)
class FollowUpSummary:
    """The first round's counts and moments. Event times are multiples of `unit`, or it is 0."""

    row_filter: RowFilter
    attrition: Attrition
    times: Moments
    events: int
    unit: float
    entries: Moments | None = None

    @property
    def min_cell(self) -> int:
        return self.attrition.counts.min_cell

    def checked(self, timing: Timing) -> "FollowUpSummary":
        if not self.events:
            raise DataError(
                " ".join([f"No row used has the event {str(timing.event)!r}.", *self.attrition.notes])
            )
        if not self.times.mean:
            raise DataError(f"The time {str(timing.time)!r} is 0 in every row used.")
        if self.events < self.min_cell:
            raise PolicyError(f"There are too few events for the sites' rule min_cell: {self.min_cell} rows.")
        return self


def unit_of(
    row_filter: RowFilter, follow_up: FollowUp, competing: Expression | None = None
) -> Analysis[float]:
    """The largest unit, such as a day or a month, of which all event times are multiples, or 0."""
    near, exact = np.less((yield from ask(EventUnits(row_filter, follow_up, competing))), 0.5).T
    units = np.array(UNITS, float)
    longest = units[near].max(initial=0)
    # Over a short follow-up, years of 360 and of 365 days both fit, so prefer an exact fit.
    return float(max(units[exact & (units > 0.9 * longest)], default=longest))


def summarise_follow_up(
    row_filter: RowFilter,
    timing: Timing,
    variables: Iterable[Variable],
    by_site: bool,
    competing: Expression | None = None,
) -> Analysis[tuple[FollowUpSummary, dict[Variable, EncodedTerm], list[str]]]:
    model = timing.follow_up
    attrition, times, events, entries, unit, encoded = yield from together(
        count_rows(row_filter),
        moments_of(row_filter, model.time),
        moments_of(row_filter, model.event),
        moments_of(row_filter, model.entry) if model.entry else done(None),
        done(0.0) if by_site else unit_of(row_filter, model, competing),
        encode_terms(row_filter, variables),
    )
    summary = FollowUpSummary(row_filter, attrition, times, round(events.total), unit, entries).checked(
        timing
    )
    return summary, encoded, [*attrition.notes, *design_notes(encoded)]


def categories(variables: Sequence[Variable], encoded: dict[Variable, EncodedTerm]) -> Design:
    return Design(tuple((encoded[variable].factor,) for variable in variables))


def local_categories(variables: Sequence[Variable]) -> Design:
    """Categories that each site codes for itself, so that it names no level."""
    return Design(tuple((Categorical(each.label, each.expression, ()),) for each in variables))


def is_exact(summary: FollowUpSummary, timing: Timing) -> bool:
    return timing.grid is None and not summary.min_cell


def shared_grid(
    summary: FollowUpSummary,
    follow_up: FollowUp,
    fixed: Sequence[float] = (),
    groups: int = 1,
    most: int = MAX_INTERVALS,
    to_close: bool = False,
    efron: bool = True,
    covariates: bool = False,
) -> Analysis[Intervals]:
    """Choose intervals with enough entries and exits, from histograms of time over all groups and sites.

    The `fixed` times are among the cut points. The last interval runs past all follow-up, and may be empty.
    While events crowd a few bins, as an outlying time causes, the bins are cut again by rank, a round each
    time. A spike of events takes one more round, as does one of censorings if a curve must run `to_close` of
    follow-up.

    With `covariates`, a few outlying event times are an error: they would join the last interval and affect
    the fit, though they have no risk set.
    """
    least, finest = summary.min_cell, most == MAX_INTERVALS
    if least and summary.attrition.counts.sites == 1:
        raise PolicyError(f"{ALONE} All the rows are at one site. Analyse it together with others.")
    always = [*fixed, max(latest(summary.times), 2 * max(fixed, default=0))]

    def histogram(ends: Floats) -> Analysis[Histogram]:
        grid = grid_of([*ends, *always], summary.unit)
        asked = summary.row_filter, replace(follow_up, strata=Design(())), grid
        table, spread = yield [TimeCounts(*asked), EventSpread(*asked)]
        return Histogram(grid, table.counts[:, 0, :-1], table.person_time[0], spread, least)

    fine = yield from histogram(
        candidates(summary.times, summary.entries, summary.unit, MAX_INTERVALS - len(always))
    )
    for _ in range(_MOST_LOOKS):
        if fine.crowding:
            fine = yield from histogram(fine.by_rank(always))
    if fine.crowding > 0.5 or (covariates and fine.stray_events):
        raise DataError(
            f"Some values of {listing(columns_in(follow_up.time))} are too far from the rest for a grid of "
            "times. If they mean unknown, declare them with missing_codes. If not, end follow-up before them."
        )
    if finest and len(cells := fine.blurred(to_close)):
        fine = yield from histogram(fine.split(cells, always))
    closing = cuts(fine.moves, least, max(0 if finest else fine.moves.sum() / most, least * groups), finest)
    ends = np.union1d(fine.grid.ends[fine.lead + closing + (fine.edges(groups) if to_close else [])], always)
    return fine.coarsened(ends, finest * (MAX_INTERVALS - len(ends)) // 2, efron)


def exact_grid(
    summary: FollowUpSummary, follow_up: FollowUp, competing: Expression | None = None
) -> Analysis[Intervals]:
    times, strata, sizes = (yield from ask(EventTimes(summary.row_filter, follow_up, competing))).values.T
    grid, events = TimeGrid.of_events(times, strata.astype(np.intp), sizes)
    return Intervals(grid, events, np.ones(len(grid)))


def risk_grid(
    summary: FollowUpSummary,
    timing: Timing,
    follow_up: FollowUp,
    groups: int = 1,
    efron: bool = True,
    covariates: bool = False,
) -> Analysis[Intervals]:
    """A time grid for each stratum that covers its events, with the events in each interval."""
    if is_exact(summary, timing):
        return (yield from exact_grid(summary, follow_up))
    if (count := group_count(follow_up.strata)) > _MAX_STRATA:
        raise InputError(
            f"On a grid, the limit is {_MAX_STRATA:,} strata. Add SITE to them, which needs none."
        )
    grid, overall, factors = yield from shared_grid(
        summary, follow_up, timing.asked, groups, timing.most, efron=efron, covariates=covariates
    )
    apart, ends, sums = overall[None], [], []
    if count > 1:
        query = TimeCounts(summary.row_filter, replace(follow_up, strata=Design(())), grid, follow_up.strata)
        apart = (yield from ask(query)).counts[EVENTS, :, :-1]
        # A small stratum has few, long intervals. That biases the fit, the more so if its rows enter late.
        bias = (apart.any(axis=1).sum() - 1) * (3 if follow_up.entry else 1)
        if summary.min_cell and bias**2 > summary.events:
            raise PolicyError(
                "The strata have too few events each for a grid under the rule min_cell. Merge them, or add "
                "SITE to them, which keeps exact times."
            )
    for events in apart:
        # Time after the last events is left off, so no risk set rests on a few late rows.
        closing = cuts(np.r_[events, 0], summary.min_cell, 1) or [len(grid) - 1]
        ends.append(grid.ends[closing])
        sums.append(summed(np.searchsorted(closing, np.arange(len(grid))), events, factors, len(closing)))
    strata = np.repeat(np.arange(count), [len(each) for each in ends])
    return Intervals(replace(grid, ends=np.concatenate(ends), strata=strata), *np.hstack(sums))
