"""The effect on a time to an event: its plan, its grid of times, and its test of site effects."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from msgspec import structs

from unpooled.effects import federated
from unpooled.effects.findings import Findings
from unpooled.effects.fits import CrossFitted, Fits
from unpooled.effects.groups import Roster
from unpooled.effects.pipeline import Pipeline, with_secondary_analyses
from unpooled.effects.prepared import Prepared, assemble
from unpooled.effects.site_test import SiteTest, judge
from unpooled.effects.survival.curves import Timeline, shown_intervals
from unpooled.effects.survival.estimates import WeightedTimes
from unpooled.effects.survival.hazards import by_arm, fit_censoring, fit_events
from unpooled.engine.rounds import Analysis, ask, attempt, done, together
from unpooled.errors import ConvergenceError, InputError
from unpooled.estimation.follow_up import (
    FollowUpSummary,
    TimePlan,
    checked_time,
    exact_grid,
    is_exact,
    shared_grid,
    unit_of,
)
from unpooled.estimation.imputation.models import Imputing
from unpooled.estimation.setup import design_of, encode_terms, moments_of
from unpooled.formula.expressions import Expression, call
from unpooled.formula.factors import RARE, is_site
from unpooled.formula.formulas import Terms, parse_covariates, variables_in
from unpooled.formula.matrices import Design
from unpooled.numerics.steps import gather
from unpooled.queries.scope import Scope, kinds
from unpooled.queries.survival.kinds import WEIGHTED
from unpooled.queries.survival.life_tables import TimeCounts
from unpooled.queries.survival.weighted_times import HazardModel, HazardPairs, SiteHazards


def _censoring(given: Any, _: str) -> Terms | bool:
    return given if isinstance(given, bool) else parse_covariates(given) if given else False


@dataclass(kw_only=True)
class SurvivalPlan(Pipeline, TimePlan):
    """A survival effect's plan. `censoring` has the censoring model's terms, or True for the propensity's."""

    horizon: Annotated[float | None, checked_time] = None
    censoring: Annotated[Terms | bool, _censoring] = False

    def __post_init__(self) -> None:
        self.estimator = "ipw"
        super().__post_init__()
        if self.censoring and not any(self.censoring_terms):
            raise InputError("Weights for censoring need a covariate. Name one, as in censoring='age'.")
        self.timing.check_apart(variables_in(self.propensity_terms, self.censoring_terms))
        if self.treatment in (self.time, self.event):
            raise InputError("The treatment is also the time or the event.")

    @cached_property
    def censoring_terms(self) -> Terms:
        return self.propensity_terms if self.censoring is True else self.censoring or ()

    @property
    def outcome_parts(self) -> list[Expression]:
        return self.timing.terms

    @property
    def scope(self) -> Scope:
        timing = self.timing
        scope = self.weighted_scope(
            f"The effect of {self.treatment} on {self.event} by {self.time}, with the model "
            f"{self.propensity_formula}"
        )
        weighted, own = scope.row_filter, timing.row_filter(self.censoring_terms, [], None, self.imputes)
        needed = {name for each in (weighted, own) for name in each.columns if name not in each.optional}
        row_filter = structs.replace(
            weighted,
            columns=tuple(dict.fromkeys(weighted.columns + own.columns)),
            cells=tuple(dict.fromkeys(weighted.cells + own.cells)),
            optional=tuple(
                name for name in dict.fromkeys(weighted.optional + own.optional) if name not in needed
            ),
        )
        terms = (*scope.terms, *own.cells, *timing.terms, call("not", timing.follow_up.event))
        allowed = tuple(dict.fromkeys(scope.kinds + kinds(WEIGHTED)))
        return structs.replace(scope, row_filter=row_filter, terms=terms, kinds=allowed)

    @property
    def imputing(self) -> Imputing:
        follow_up, groups = self.timing.follow_up, ((each,) for each in self.subgroup_categories)
        terms = (*self.propensity_terms, *groups, *self.censoring_terms)
        return replace(super().imputing, terms=terms, outcomes=(follow_up.event,), time=follow_up.time)

    def compare(self, scope: Scope) -> Analysis[Findings]:
        row_filter, timing = scope.row_filter, self.timing
        prepared, agreed, (times, events), unit = yield from together(
            assemble(self, scope),
            encode_terms(row_filter, variables_in(self.censoring_terms)),
            gather(moments_of(row_filter, each) for each in timing.terms),
            unit_of(row_filter, timing.follow_up),
        )
        summary = FollowUpSummary(row_filter, prepared.attrition, times, round(events.total), unit)
        summary = summary.checked(timing)
        censoring = None
        if self.censoring:
            whole = design_of(self.censoring_terms, agreed)
            censoring = Design(whole.terms[1:], whole.centres[1:])
        return (
            yield from with_secondary_analyses(
                federated.analyse(prepared, _TimeOutcome(self, summary, censoring))
            )
        )


@dataclass(frozen=True)
class _TimeOutcome:
    """A time-to-event outcome. Once `fitted`, it has a `timeline`, and any `hazards` for the site test."""

    plan: SurvivalPlan
    summary: FollowUpSummary
    censoring: Design | None
    timeline: Timeline | None = None
    hazards: HazardModel | None = None

    def fitted(self, prepared: Prepared) -> Analysis["_TimeOutcome"]:
        timeline, hazards = yield from together(
            self._timeline(prepared),
            attempt(fit_events(prepared, self.summary, self.plan.timing), ConvergenceError)
            if _can_test(prepared)
            else done(None),
        )
        return replace(self, timeline=timeline, hazards=hazards if isinstance(hazards, HazardModel) else None)

    def comparison(self, prepared: Prepared, models: CrossFitted) -> WeightedTimes:
        assert self.timeline is not None
        return WeightedTimes(prepared, models[0], self.timeline)

    def test_sites(
        self, prepared: Prepared, roster: Roster, folds: Sequence[Fits]
    ) -> Analysis[SiteTest | None]:
        """The site test on martingale residuals. It omits `external`, which has no useful scale here."""
        if self.hazards is None or (propensity := folds[0].aggregated) is None:
            return None
        sums, pairs = yield from together(
            ask(SiteHazards(prepared.row_filter, propensity, prepared.plan.arm, self.hazards)),
            ask(HazardPairs(roster.row_filters[-1], self.hazards)) if roster.other_sites > 1 else done(None),
        )
        test = judge(roster, sums, pairs)
        return test and replace(test, external=None)

    def _timeline(self, prepared: Prepared) -> Analysis[Timeline]:
        timing, horizon, summary = self.plan.timing, self.plan.horizon, self.summary
        follow_up = timing.follow_up
        if is_exact(summary, timing) and self.censoring is None:
            grid, *_ = yield from exact_grid(summary, follow_up)
            grid = grid if horizon is None else grid.through(horizon)
        else:
            fixed = [*timing.asked, *filter(None, [horizon])]
            grid, *_ = yield from shared_grid(summary, follow_up, fixed, len(prepared.arms))
        table = yield from ask(TimeCounts(prepared.row_filter, follow_up, grid, by_arm(prepared.plan.arm)))
        line = Timeline(timing, horizon, grid, table, np.empty(0, np.intp))
        shown = np.unique(
            np.concatenate([shown_intervals(prepared, line, table, arm) for arm in range(len(prepared.arms))])
        )
        line = replace(line, stops=np.r_[np.searchsorted(grid.ends, horizon or 0), shown].astype(np.intp))
        if self.censoring is None:
            return line
        fit = yield from fit_censoring(prepared, follow_up, self.censoring, grid, table)
        if fit is None:
            prepared.notes.append(
                "No row is censored before the last events, so none needs a weight for censoring."
            )
        return replace(line, censoring=fit)


def _can_test(prepared: Prepared) -> bool:
    plan, counts = prepared.plan, prepared.attrition.counts
    # A term for each site leaves nothing to test. Sites that a policy leaves unnamed share one.
    factors = [factor for term in prepared.propensity_design.terms for factor in term]
    named = any(is_site(each) and RARE not in each.levels for each in factors)
    comparable = counts.sites > (1 if counts.within else 2)
    return comparable and plan.site_effects != "none" and plan.propensity is None and not named
