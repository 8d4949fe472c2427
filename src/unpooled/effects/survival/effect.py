"""The effect on a time to an event: its plan, its grid of times, and its test of site effects."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from msgspec import structs

from unpooled.effects import federated
from unpooled.effects.findings import Findings
from unpooled.effects.fits import Crossed, Fits
from unpooled.effects.groups import Roster
from unpooled.effects.pipeline import Pipeline, looking_closer
from unpooled.effects.prepared import Cohort, assemble
from unpooled.effects.site_test import SiteTest, judge
from unpooled.effects.survival.curves import Timeline, shown_slots
from unpooled.effects.survival.estimates import WeightedTimes
from unpooled.effects.survival.hazards import by_arm, fit_censoring, fit_events
from unpooled.engine.rounds import Analysis, ask, attempt, done, together
from unpooled.errors import ConvergenceError, InputError
from unpooled.estimation.follow_up import (
    Survey,
    TimePlan,
    checked_time,
    event_axis,
    is_exact,
    shared_grid,
    unit_of,
)
from unpooled.estimation.imputation.models import Imputing
from unpooled.estimation.setup import agree, design_of, moments_of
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
    """`censoring` has the terms of the weights for censoring, or is True for the propensity's."""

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
        weighted, own = scope.sample, timing.sample(self.censoring_terms, [], None, self.imputes)
        needed = {name for each in (weighted, own) for name in each.columns if name not in each.optional}
        sample = structs.replace(
            weighted,
            columns=tuple(dict.fromkeys(weighted.columns + own.columns)),
            cells=tuple(dict.fromkeys(weighted.cells + own.cells)),
            optional=tuple(
                name for name in dict.fromkeys(weighted.optional + own.optional) if name not in needed
            ),
        )
        terms = (*scope.terms, *own.cells, *timing.terms, call("not", timing.follow_up.event))
        allowed = tuple(dict.fromkeys(scope.kinds + kinds(WEIGHTED)))
        return structs.replace(scope, sample=sample, terms=terms, kinds=allowed)

    @property
    def imputing(self) -> Imputing:
        follow_up, groups = self.timing.follow_up, ((each,) for each in self.subgroup_categories)
        terms = (*self.propensity_terms, *groups, *self.censoring_terms)
        return replace(super().imputing, terms=terms, outcomes=(follow_up.event,), time=follow_up.time)

    def compare(self, scope: Scope) -> Analysis[Findings]:
        sample, timing = scope.sample, self.timing
        cohort, agreed, (times, events), unit = yield from together(
            assemble(self, scope),
            agree(sample, variables_in(self.censoring_terms)),
            gather(moments_of(sample, each) for each in timing.terms),
            unit_of(sample, timing.follow_up),
        )
        survey = Survey(sample, cohort.flow, times, round(events.total), unit).checked(timing)
        censoring = None
        if self.censoring:
            whole = design_of(self.censoring_terms, agreed)
            censoring = Design(whole.terms[1:], whole.centres[1:])
        return (yield from looking_closer(federated.analyse(cohort, _TimeOutcome(self, survey, censoring))))


@dataclass(frozen=True)
class _TimeOutcome:
    """Once `fitted`, it has its `timeline`, and the `hazards` of the test of sites if one can be made."""

    plan: SurvivalPlan
    survey: Survey
    censoring: Design | None
    timeline: Timeline | None = None
    hazards: HazardModel | None = None

    def fitted(self, cohort: Cohort) -> Analysis["_TimeOutcome"]:
        timeline, hazards = yield from together(
            self._timeline(cohort),
            attempt(fit_events(cohort, self.survey, self.plan.timing), ConvergenceError)
            if _can_test(cohort)
            else done(None),
        )
        return replace(self, timeline=timeline, hazards=hazards if isinstance(hazards, HazardModel) else None)

    def comparison(self, cohort: Cohort, models: Crossed) -> WeightedTimes:
        assert self.timeline is not None
        return WeightedTimes(cohort, models[0], self.timeline)

    def test_sites(self, cohort: Cohort, roster: Roster, folds: Sequence[Fits]) -> Analysis[SiteTest | None]:
        """The test on martingale residuals. A difference in those is on no scale that a reader could use."""
        if self.hazards is None or (propensity := folds[0].aggregated) is None:
            return None
        sums, pairs = yield from together(
            ask(SiteHazards(cohort.sample, propensity, cohort.plan.arm, self.hazards)),
            ask(HazardPairs(roster.samples[-1], self.hazards)) if roster.other_sites > 1 else done(None),
        )
        test = judge(roster, sums, pairs)
        return test and replace(test, external=None)

    def _timeline(self, cohort: Cohort) -> Analysis[Timeline]:
        timing, horizon, survey = self.plan.timing, self.plan.horizon, self.survey
        follow_up = timing.follow_up
        if is_exact(survey, timing) and self.censoring is None:
            axis, *_ = yield from event_axis(survey, follow_up)
            axis = axis if horizon is None else axis.through(horizon)
        else:
            fixed = [*timing.asked, *filter(None, [horizon])]
            axis, *_ = yield from shared_grid(survey, follow_up, fixed, len(cohort.arms))
        table = yield from ask(TimeCounts(cohort.sample, follow_up, axis, by_arm(cohort.plan.arm)))
        line = Timeline(timing, horizon, axis, table, np.empty(0, np.intp))
        shown = np.unique(
            np.concatenate([shown_slots(cohort, line, table, arm) for arm in range(len(cohort.arms))])
        )
        line = replace(line, stops=np.r_[np.searchsorted(axis.ends, horizon or 0), shown].astype(np.intp))
        if self.censoring is None:
            return line
        fit = yield from fit_censoring(cohort, follow_up, self.censoring, axis, table)
        if fit is None:
            cohort.notes.append(
                "No row is censored before the last events, so none needs a weight for censoring."
            )
        return replace(line, censoring=fit)


def _can_test(cohort: Cohort) -> bool:
    plan, counts = cohort.plan, cohort.flow.counts
    # A term for each site leaves nothing to test. Sites that a policy leaves unnamed share one.
    factors = [factor for term in cohort.propensity_design.terms for factor in term]
    named = any(is_site(each) and RARE not in each.levels for each in factors)
    comparable = counts.sites > (1 if counts.within else 2)
    return comparable and plan.site_effects != "none" and plan.propensity is None and not named
