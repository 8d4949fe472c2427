"""Agreeing the axis of time: every event's time where no policy forbids it, and otherwise a grid."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from unpooled.design.expressions import Expression, call, columns_in
from unpooled.design.factors import Categorical
from unpooled.design.formulas import Terms, Variable
from unpooled.design.matrices import Design
from unpooled.design.values import Codes, Floats
from unpooled.errors import DataError, InputError, PolicyError, listing
from unpooled.models.flow import Flow, take_census
from unpooled.models.setup import Agreed, agree, design_notes, moments_of, sample_of
from unpooled.queries.follow_up import ALONE, MAX_INTERVALS, Axis, FollowUp
from unpooled.queries.life_tables import ENTERED, EVENTS, EventTimes, TimeCounts, group_count
from unpooled.queries.rounds import Analysis, Sample, ask, together
from unpooled.queries.schema import Moments

_MAX_STRATA = 1_000
# Round numbers about a tenth apart, since events often crowd the start of follow-up.
_ROUND = (*range(10, 16), *range(16, 30, 2), 30, 33, 36, *range(40, 80, 5), 80, 90)


@dataclass(frozen=True)
class Timing:
    """How follow-up is recorded. A `grid` is the most intervals, or the times that part them."""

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
    def follow_up(self) -> FollowUp:
        entry = self.entry and call("nonnegative", self.entry)
        return FollowUp(call("nonnegative", self.time), call("condition", self.event), entry)

    @property
    def terms(self) -> list[Expression]:
        model = self.follow_up
        return [model.time, model.event, *([model.entry] if model.entry else [])]

    def sample(
        self, formula: Terms, others: Iterable[Expression], where: Expression | None, impute: bool = False
    ) -> Sample:
        return sample_of([formula], self.follow_up.event, [*self.terms, *others], where, impute=impute)


@dataclass(frozen=True)
class Survey:
    """What the first round finds."""

    sample: Sample
    flow: Flow
    times: Moments
    events: int

    @property
    def min_cell(self) -> int:
        return self.flow.counts.min_cell

    @property
    def bound(self) -> float:
        """No time is later than this, by Samuelson's inequality."""
        return 1.01 * (self.times.mean + self.times.sd * math.sqrt(self.times.n))

    def checked(self, timing: Timing) -> "Survey":
        if not self.events:
            raise DataError(" ".join([f"No row used has the event {str(timing.event)!r}.", *self.flow.notes]))
        if not self.times.mean:
            raise DataError(f"The time {str(timing.time)!r} is 0 in every row used.")
        if self.events < self.min_cell:
            raise PolicyError(f"There are too few events for the sites' rule min_cell: {self.min_cell} rows.")
        return self


def take_survey(
    sample: Sample, timing: Timing, variables: Iterable[Variable]
) -> Analysis[tuple[Survey, dict[Variable, Agreed], list[str]]]:
    model = timing.follow_up
    flow, times, events, agreed = yield from together(
        take_census(sample),
        moments_of(sample, model.time),
        moments_of(sample, model.event),
        agree(sample, variables),
    )
    survey = Survey(sample, flow, times, round(events.total)).checked(timing)
    return survey, agreed, [*flow.notes, *design_notes(agreed)]


def categories(variables: Sequence[Variable], agreed: dict[Variable, Agreed]) -> Design:
    return Design(tuple((agreed[variable].factor,) for variable in variables))


def local_categories(variables: Sequence[Variable]) -> Design:
    """Categories that each site codes for itself, so that it names no level."""
    return Design(tuple((Categorical(each.label, each.expression, ()),) for each in variables))


def is_exact(survey: Survey, timing: Timing) -> bool:
    return timing.grid is None and not survey.min_cell


def has_small(counts: Floats, least: int) -> bool:
    return bool(((counts > 0) & (counts < least)).any())


def cuts(counts: Floats, least: int, enough: float) -> list[int]:
    """The slots that close intervals, given counts of several kinds. The last slot never closes one.

    Each interval has `enough` of the first kind. Of every kind it has `least` or none, as has what follows.
    """
    running, closed, before = counts.cumsum(axis=1).T, [], np.zeros(len(counts))
    for slot, so_far in enumerate(running[:-1]):
        cells = np.r_[so_far - before, running[-1] - so_far]
        if cells[0] >= enough and not has_small(cells, least):
            closed.append(slot)
            before = so_far
    return closed


def grid_of(ends: Iterable[float]) -> Axis:
    times = np.unique(np.fromiter(ends, float))
    return Axis(times, np.zeros(len(times), np.intp), False)


def _candidates(survey: Survey, timing: Timing) -> list[float]:
    if isinstance(timing.grid, tuple):
        return [*timing.grid, max(survey.bound, 2 * timing.grid[-1])]
    low, high = survey.times.mean / 200, survey.bound
    powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 1)
    times = [float(f"{digits}e{power}") for power in powers for digits in _ROUND]
    return [time for time in times if low < time < 1.2 * high][2 - MAX_INTERVALS :]


def shared_grid(
    survey: Survey, timing: Timing, follow_up: FollowUp, groups: int = 1, horizon: float | None = None
) -> Analysis[tuple[Axis, Floats]]:
    """Intervals in which enough rows leave, with their events, from one histogram of all groups and sites.

    The last runs past all follow-up, and may be empty.
    """
    if survey.min_cell and survey.flow.counts.sites == 1:
        raise PolicyError(f"{ALONE} All the rows are at one site. Analyse it together with others.")
    fixed = [] if horizon is None else [horizon]
    fine = grid_of([*_candidates(survey, timing), *fixed])
    table = yield from ask(TimeCounts(survey.sample, replace(follow_up, strata=Design(())), fine))
    counts, whole = table.counts[:, 0, :-1], not table.fractional
    ends, leaving, enough = fine.ends, counts[:ENTERED].sum(axis=0), 0.0
    if not isinstance(timing.grid, tuple):
        enough = max(leaving.sum() / (timing.grid or MAX_INTERVALS), survey.min_cell * groups)
        kept = np.r_[np.flatnonzero(ends[:-1] % 1 * whole == 0), len(ends) - 1]
        ends, leaving = ends[kept], _merged(leaving, kept)
    grid = grid_of([*ends[cuts(leaving[None], survey.min_cell, enough)], *fixed, ends[-1]])
    return replace(grid, whole=whole), _merged(counts[EVENTS], np.searchsorted(fine.ends, grid.ends))


def _merged(counts: Floats, closing: Codes | list[int]) -> Floats:
    return np.diff(counts.cumsum()[closing], prepend=0)


def event_axis(
    survey: Survey, follow_up: FollowUp, competing: Expression | None = None
) -> Analysis[tuple[Axis, Floats]]:
    times, strata = (yield from ask(EventTimes(survey.sample, follow_up, competing))).values.T
    return Axis.of_events(times, strata.astype(np.intp))


def risk_axis(
    survey: Survey, timing: Timing, follow_up: FollowUp, groups: int = 1, efron: bool = True
) -> Analysis[tuple[Axis, Floats]]:
    """An axis that covers all of follow-up in each stratum, with the events in each slot."""
    if is_exact(survey, timing):
        return (yield from event_axis(survey, follow_up))
    if (count := group_count(follow_up.strata)) > _MAX_STRATA:
        raise InputError(
            f"On a grid, the limit is {_MAX_STRATA:,} strata. Add SITE to them, which needs none."
        )
    grid, overall = yield from shared_grid(survey, timing, follow_up, groups)
    apart, ends, counts = overall[None], [], []
    if count > 1:
        query = TimeCounts(survey.sample, replace(follow_up, strata=Design(())), grid, follow_up.strata)
        apart = (yield from ask(query)).counts[EVENTS, :, :-1]
    for events in apart:
        # The last interval with events takes in all later time, so no risk set rests on a few late rows.
        closing = [*cuts(np.r_[events, 0][None], survey.min_cell, 1)[:-1], len(grid) - 1]
        ends.append(grid.ends[closing])
        counts.append(_merged(events, closing))
    strata = np.repeat(np.arange(count), [len(each) for each in ends])
    return Axis(np.concatenate(ends), strata, False, grid.whole and efron), np.concatenate(counts)
