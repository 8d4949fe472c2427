"""The analysis: weight the arms by the federated propensity, check the sites, and read off the effect."""

from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from unpooled.causal.cohort import ARMS, Cohort, assemble
from unpooled.causal.federated import CLUSTERED, WIDENED, verdict_on
from unpooled.causal.findings import SiteEffects
from unpooled.causal.fits import Fits, Models, fit_models
from unpooled.causal.groups import Roster, choose_groups
from unpooled.causal.nuisance import Fitted
from unpooled.causal.overlap import Support, check_overlap
from unpooled.causal.plan import AtePlan
from unpooled.causal.site_test import SiteTest, judge
from unpooled.causal.survival.estimates import CURVES, Estimates, Timeline, estimate
from unpooled.causal.survival.hazards import by_arm, fit_censoring, fit_events
from unpooled.causal.weights import fit_weights
from unpooled.design.expressions import call
from unpooled.design.factors import RARE, is_site
from unpooled.design.formulas import Terms, variables_in, written
from unpooled.design.matrices import Design
from unpooled.design.values import Codes
from unpooled.errors import ConvergenceError, DataError, InputError, OverlapError, PolicyError
from unpooled.models.setup import agree, design_of, moments_of
from unpooled.models.survival.curves import Curve
from unpooled.models.survival.grids import thinned
from unpooled.models.survival.points import Group, has_small
from unpooled.models.survival.times import Survey, Timing, event_axis, is_exact, shared_grid, unit_of
from unpooled.queries.follow_up import Axis
from unpooled.queries.life_tables import ENTERED, EVENTS, LifeTable, TimeCounts
from unpooled.queries.membership import FederationWeights
from unpooled.queries.rounds import Analysis, ask, attempt, done, gather, together
from unpooled.queries.scope import Scope, kinds
from unpooled.queries.survival import WEIGHTED
from unpooled.queries.weighted_times import HazardModel, HazardPairs, SiteHazards

# Each point of a curve has its own stacked sandwich, so there can't be one for every event.
_POINTS = 40


@dataclass(frozen=True)
class SurvivalPlan:
    """`design` has no outcome, and says how to weight. `censoring` has the terms of that model, if any."""

    design: AtePlan
    timing: Timing
    horizon: float | None
    censoring: Terms | None

    def __post_init__(self) -> None:
        self.timing.check_apart(variables_in(self.design.propensity_terms, self.censoring or ()))
        if self.design.treatment in (self.timing.time, self.timing.event):
            raise InputError("The treatment is also the time or the event.")

    @property
    def scope(self) -> Scope:
        scope, timing = self.design.scope, self.timing
        own = timing.sample(self.censoring or (), [], None, bool(self.design.imputations))
        needed = {name for each in (scope.sample, own) for name in each.columns if name not in each.optional}
        sample = structs.replace(
            scope.sample,
            columns=tuple(dict.fromkeys(scope.sample.columns + own.columns)),
            cells=tuple(dict.fromkeys(scope.sample.cells + own.cells)),
            optional=tuple(
                name for name in dict.fromkeys(scope.sample.optional + own.optional) if name not in needed
            ),
        )
        terms = (*scope.terms, *own.cells, *timing.terms, call("not", timing.follow_up.event))
        purpose = (
            f"The effect of {self.design.treatment} on {timing.event} by {timing.time}, with the model "
            f"{self.design.treatment} ~ {written(self.design.propensity_terms)}"
        )
        allowed = tuple(dict.fromkeys(scope.kinds + kinds(WEIGHTED)))
        own_terms = terms if self.design.imputations else scope.own_terms
        return structs.replace(
            scope, sample=sample, terms=terms, own_terms=own_terms, kinds=allowed, purpose=purpose
        )


@dataclass(frozen=True)
class SurvivalFindings:
    """`by_site` holds the estimates without and with adjustment for site."""

    cohort: Cohort
    estimates: Estimates
    curves: dict[str, Curve]
    events: int
    exact: bool
    support: Support
    weights: str
    site_effects: SiteEffects
    by_site: tuple[Estimates, Estimates | None]
    notes: list[str]


def analyse(plan: SurvivalPlan, scope: Scope) -> Analysis[SurvivalFindings]:
    sample, timing = scope.sample, plan.timing
    cohort, agreed, (times, events), unit = yield from together(
        assemble(plan.design, scope),
        agree(sample, variables_in(plan.censoring or ())),
        gather(moments_of(sample, each) for each in timing.terms),
        unit_of(sample, timing.follow_up),
    )
    survey = Survey(sample, cohort.flow, times, round(events.total), unit).checked(timing)
    whole = plan.censoring and design_of(plan.censoring, agreed)
    censoring = Design(whole.terms[1:], whole.centres[1:]) if whole else None
    roster = choose_groups(cohort, *timing.terms)
    testing = _can_test(cohort)
    fits, (line, table), hazards, membership = yield from together(
        fit_models(cohort, roster),
        _timeline(plan, cohort, survey, censoring),
        attempt(fit_events(cohort, survey, timing), ConvergenceError) if testing else done(None),
        fit_weights(cohort.without_columns(roster.withheld), roster, "auto")
        if testing and cohort.plan.weights == "shared" and len(roster.groups) > 1
        else done(None),
    )
    (support, main), own, test = yield from together(
        _supported(cohort, roster, line, fits.main, fits),
        attempt(
            _supported(cohort, roster, line, fits.adjusted, fits), OverlapError, DataError, ConvergenceError
        )
        if fits.adjusted
        else done(None),
        _test_sites(cohort, roster, fits, membership or fits.membership, hazards)
        if isinstance(hazards, HazardModel)
        else done(None),
    )

    adjusted, counts = own[1] if isinstance(own, tuple) else None, cohort.flow.counts
    found, chosen, notes = verdict_on(cohort, roster, test, adjusted, adjusted is not None), main, []
    if main.clusters == counts.sites and not counts.within:
        found = SiteEffects("not tested", CLUSTERED)
    if found.use_adjusted:
        support, chosen = own
    elif found.status == "passed" and adjusted is not None and cohort.plan.weights == "auto":
        chosen, found = main.widened(adjusted), replace(found, reason=f"{found.reason} {WIDENED}")
    elif found.status in ("rejected", "untestable"):
        notes.append(found.reason)
    if plan.censoring and line.censoring is None:
        notes.append("No row is censored before the last events, so none needs a weight for censoring.")
    tables = chosen.kept or (table,)
    return SurvivalFindings(
        cohort,
        chosen,
        {
            arm: _curve(plan, line, chosen, tables, place, survey.min_cell, cohort.arms[place])
            for place, arm in enumerate(ARMS)
        },
        round(tables[0].counts[EVENTS].sum()),
        line.axis.exact,
        support,
        fits.weights,
        found,
        (main, adjusted),
        [*cohort.notes, *support.notes, *chosen.notes, *notes],
    )


def _can_test(cohort: Cohort) -> bool:
    plan, counts = cohort.plan, cohort.flow.counts
    # A term for each site leaves nothing to test. Sites that a policy leaves unnamed share one.
    factors = [factor for term in cohort.propensity_design.terms for factor in term]
    named = any(is_site(each) and RARE not in each.levels for each in factors)
    comparable = counts.sites > (1 if counts.within else 2)
    return comparable and plan.site_effects != "none" and plan.propensity is None and not named


def _supported(
    cohort: Cohort, roster: Roster, line: Timeline, models: Models, fits: Fits
) -> Analysis[tuple[Support, Estimates]]:
    """Lack of overlap is the first thing to report, and its sums share the estimate's first round."""
    support, found = yield from together(
        check_overlap(cohort, [models], roster, [fits.local]), estimate(cohort, line, models)
    )
    return support, found


def _test_sites(
    cohort: Cohort, roster: Roster, fits: Fits, weights: Fitted[FederationWeights] | None, model: HazardModel
) -> Analysis[SiteTest | None]:
    assert fits.local is not None
    propensity = structs.replace(fits.local, weights=weights and weights.model)
    sums, pairs = yield from together(
        ask(SiteHazards(cohort.sample, propensity, cohort.plan.arm, model)),
        ask(HazardPairs(roster.samples[-1], model)) if roster.other_sites > 1 else done(None),
    )
    test = judge(roster, sums, pairs)
    # A difference in these residuals is on no scale that a reader could use.
    return test and replace(test, external=None)


def _timeline(
    plan: SurvivalPlan, cohort: Cohort, survey: Survey, censoring: Design | None
) -> Analysis[tuple[Timeline, LifeTable]]:
    follow_up, horizon = plan.timing.follow_up, plan.horizon
    if is_exact(survey, plan.timing) and censoring is None:
        axis, *_ = yield from event_axis(survey, follow_up)
        axis = axis if horizon is None else axis.through(horizon)
    else:
        fixed = [*plan.timing.asked, *filter(None, [horizon])]
        axis, *_ = yield from shared_grid(survey, follow_up, fixed, 2)
    table = yield from ask(TimeCounts(cohort.sample, follow_up, axis, by_arm(cohort.plan.arm)))
    shown = (_shown(plan, axis, table, arm, survey.min_cell) for arm in (0, 1))
    stops = np.r_[np.searchsorted(axis.ends, horizon or 0), np.union1d(*shown)].astype(np.intp)
    fit = None if censoring is None else (yield from fit_censoring(cohort, follow_up, censoring, axis, table))
    return Timeline(follow_up, axis, stops, fit), table


def _shown(plan: SurvivalPlan, axis: Axis, table: LifeTable, arm: int, least: int) -> Codes:
    """The slots at which an arm's curve may be shown. The horizon must be one."""
    group, timing = Group.of(table, arm, least), plan.timing
    followed = table.exposure[arm] > 0.5 if axis.exact else group.followed
    horizon = np.searchsorted(axis.ends, [plan.horizon] if plan.horizon else [])
    if not followed[horizon].all():
        raise DataError(
            f"Too few {ARMS[arm]} rows are followed to the horizon, {plan.horizon:g}. Choose an earlier one."
        )
    if has_small(group.counts[EVENTS].cumsum()[[*horizon, -1]], least):
        raise PolicyError(
            f"The {ARMS[arm]} arm has too few events{' by the horizon' * len(horizon)} for the sites' rule "
            f"min_cell: {least} rows.{' Lower trim.' * bool(plan.design.trim)}"
        )
    if axis.exact:
        return np.union1d(thinned(np.flatnonzero(followed), _POINTS), horizon)
    if timing.asked:
        return group.granted([*horizon, *np.searchsorted(axis.ends, timing.asked)])
    return group.points(min(timing.most, _POINTS), horizon)


def _curve(
    plan: SurvivalPlan,
    line: Timeline,
    found: Estimates,
    tables: tuple[LifeTable, ...],
    arm: int,
    least: int,
    size: float,
) -> Curve:
    """A rival's rows, after the estimate's own in `tables`, show through the errors that it widens."""
    axis, table, (group, *rivals) = line.axis, tables[0], (Group.of(each, arm, least) for each in tables)
    slots, *_ = [_shown(plan, axis, each, arm, least) for each in tables]
    if found.kept:
        # The stops were chosen before the weights were known, so the rows that are kept may allow fewer.
        stops = line.stops[not plan.horizon :]
        slots = (
            np.unique(stops[table.exposure[arm, stops] > 0.5])
            if axis.exact
            else group.granted(stops, *rivals)
        )
    at_risk = (
        np.r_[group.counts[:ENTERED].sum(), table.exposure[arm, slots]].round()
        if axis.exact
        else group.counted(slots)
    )
    if (
        0.5 < size - group.counts[:ENTERED].sum() < least
    ):  # Beside the arm's size, these would count a few trimmed.
        at_risk = np.full(len(at_risk), np.nan)
    places = 1 + np.searchsorted(line.stops[1:], slots)
    values, variances = (each[CURVES][arm::2][places] for each in (found.values, found.variances))
    times, errors = np.r_[0.0, axis.ends[slots]], np.sqrt(np.r_[0.0, variances])
    return Curve(
        times,
        np.r_[1.0, values],
        errors,
        at_risk,
        float(found.df[CURVES][arm::2][places].min(initial=np.inf)),
    )
