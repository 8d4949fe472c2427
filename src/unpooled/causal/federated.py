"""The federated estimate: local propensities aggregated by federation weights, checked for site effects."""

from dataclasses import dataclass, replace

from unpooled.causal.cohort import Cohort
from unpooled.causal.effects import Effect, Models, estimate
from unpooled.causal.findings import Findings, SiteEffects
from unpooled.causal.groups import Roster, choose_groups, one_group, outcome_site_terms, site_terms
from unpooled.causal.nuisance import fit_local, fit_outcomes, local_models
from unpooled.causal.overlap import Support, check_overlap
from unpooled.causal.site_test import LEVEL, SiteTest, run_site_test
from unpooled.causal.weights import fit_weights, uniform
from unpooled.errors import ConvergenceError, DataError, OverlapError
from unpooled.queries.predictions import KnownPropensity, Propensity
from unpooled.queries.rounds import Analysis, attempt, done, gather, together
from unpooled.queries.site_effects import SiteModels

_UNSETTLED = (
    "Sites' outcomes differ beyond the covariates, and some site lacks overlap of its own. The adjusted "
    "estimate then rests on a site shifting both arms' outcomes alike, which the data can't settle."
)
_HASTY = (
    "With quick=True the site test runs on unconverged models and raises more false alarms, and only sites "
    "with overlap of their own can be adjusted for."
)
_WIDENED = "The headline interval is widened to allow for the adjusted one, in case the test missed some."


@dataclass(frozen=True)
class _Fits:
    """`adjusted` has each row's own propensity and site terms. `test` is what the site test needs."""

    main: Models
    weights: str
    local: Propensity | None = None
    adjusted: Models | None = None
    test: SiteModels | None = None


def analyse(cohort: Cohort) -> Analysis[Findings]:
    roster = choose_groups(cohort)
    fits = yield from (_fit_models if cohort.plan.propensity is None else _fit_outcomes_only)(cohort, roster)
    support, effect, own, test = yield from together(
        check_overlap(cohort, fits.main, roster, fits.local),
        estimate(cohort, fits.main),
        attempt(_within_sites(cohort, roster, fits), OverlapError, DataError)
        if fits.adjusted
        else done(None),
        run_site_test(cohort, roster, fits.test) if fits.test else done(None),
    )
    adjusted, adjusted_support = own if isinstance(own, tuple) else (None, support)
    if adjusted is None and not cohort.plan.quick and (models := _extrapolating(roster, fits, test)):
        shifted = yield from attempt(estimate(cohort, models), DataError)
        adjusted = shifted if isinstance(shifted, Effect) else None

    verdict = _verdict(cohort, roster, test, adjusted, within=isinstance(own, tuple))
    verdict = replace(verdict, unadjusted=effect, adjusted=adjusted)
    notes = [*effect.notes]
    if verdict.use_adjusted and adjusted is not None:
        effect, support = adjusted, adjusted_support
        if not isinstance(own, tuple) or not roster.arms[: len(roster.groups.own)].all():
            notes.append(_UNSETTLED)
    elif verdict.status == "passed" and isinstance(own, tuple) and cohort.plan.weights == "auto":
        # Site effects too small for the test still bias the estimate, and the adjusted one shows how far.
        effect, verdict = effect.widened(own[0]), replace(verdict, reason=f"{verdict.reason} {_WIDENED}")
    elif verdict.status == "rejected" or (verdict.status == "untestable" and cohort.flow.counts.sites == 2):
        notes.append(verdict.reason)
    if cohort.plan.quick and verdict.status == "rejected":
        notes.append(_HASTY)
    if fits.weights in ("density", "mixture") and cohort.discrete:
        notes.append("Gaussian densities describe discrete covariates poorly. Compare with weights='auto'.")
    return Findings(cohort, effect, support, fits.weights, verdict, [*cohort.notes, *support.notes, *notes])


def _extrapolating(roster: Roster, fits: _Fits, test: SiteTest | None) -> Models | None:
    """Models that adjust for site where sites lack overlap of their own."""
    if fits.adjusted is None or test is None:
        return None
    # One shift for all of the small sites would adjust nothing among them.
    outcomes, many = fits.adjusted.outcomes, roster.sizes[-1] > roster.sizes.sum() / 10
    varies = outcomes and outcomes.model.sites and outcomes.model.sites.means.width
    if varies and (many or test.small_sites_differ):
        return replace(fits.main, outcomes=outcomes)
    return replace(fits.main, shifts=test.shifts) if test.shifts and not test.small_sites_differ else None


def _can_adjust(cohort: Cohort) -> bool:
    counts = cohort.flow.counts
    return counts.sites > 1 and counts.within > 0


def _fit_outcomes_only(cohort: Cohort, roster: Roster) -> Analysis[_Fits]:
    """With a known propensity the site can't confound, so site terms are fitted only on request."""
    plan = cohort.plan
    assert plan.propensity is not None
    adjusting = plan.site_effects == "adjust" and _can_adjust(cohort)
    terms = [None, *[outcome_site_terms(cohort, roster)] * adjusting]
    fits = yield from gather(
        done(None) if plan.estimator == "ipw" else fit_outcomes(cohort, each) for each in terms
    )
    main, *adjusted = (Models(KnownPropensity(plan.propensity), None, fit) for fit in fits)
    return _Fits(main, "known", adjusted=adjusted[0] if adjusted else None)


def _fit_models(cohort: Cohort, roster: Roster) -> Analysis[_Fits]:
    """Every model of both variants, in shared rounds."""
    plan, count, everyone = cohort.plan, len(roster.groups), one_group(cohort)
    plain, shared = plan.propensity_model != "auto", plan.weights == "shared" and count > 1
    testing = plan.site_effects != "none" and cohort.flow.counts.sites > 1
    adjusting = testing and _can_adjust(cohort)
    means = site_terms(cohort, roster, cohort.propensity_design, False)
    terms = outcome_site_terms(cohort, roster)
    weighing = count > 1 and (testing or not shared)

    fits, weights, pooled, outcomes, small_sites, site_outcomes = yield from together(
        gather(fit_local(cohort, roster, group, plain and not shared) for group in range(count)),
        fit_weights(cohort, roster, "auto" if shared else plan.weights)
        if weighing
        else done(uniform(cohort.propensity_design)),
        fit_local(cohort, everyone, 0, plain) if shared else done(None),
        fit_outcomes(cohort) if testing or plan.estimator != "ipw" else done(None),
        attempt(fit_local(cohort, roster, count - 1, False, means), ConvergenceError)
        if adjusting and means.width
        else done(None),
        attempt(fit_outcomes(cohort, terms), ConvergenceError)
        if adjusting and plan.estimator != "ipw"
        else done(None),
    )
    local = local_models(cohort, roster, fits)
    aggregated = main = Models(local, weights, outcomes)
    if shared:
        main = Models(local_models(cohort, everyone, [pooled]), None, outcomes)
    adjusted = None
    if adjusting and not any(isinstance(fit, Exception) for fit in (small_sites, site_outcomes)):
        own = local_models(cohort, roster, [*fits[:-1], small_sites], means) if means.width else local
        adjusted = Models(own, None, site_outcomes)
    propensity = aggregated.propensity
    test = SiteModels(propensity, outcomes.model) if testing and isinstance(propensity, Propensity) else None
    return _Fits(main, "shared" if shared else weights.method, local.model, adjusted, test)


def _within_sites(cohort: Cohort, roster: Roster, fits: _Fits) -> Analysis[tuple[Effect, Support]]:
    assert fits.adjusted is not None
    # The G-formula uses no weights, so it needs no overlap within sites.
    weighted = fits.main if cohort.plan.estimator == "gformula" else fits.adjusted
    support, effect = yield from together(
        check_overlap(cohort, weighted, roster, fits.local), estimate(cohort, fits.adjusted)
    )
    return effect, support


def _verdict(
    cohort: Cohort, roster: Roster, test: SiteTest | None, adjusted: Effect | None, within: bool
) -> SiteEffects:
    plan, counts = cohort.plan, cohort.flow.counts
    if counts.sites == 1:
        return SiteEffects("not tested", "There is one site.")
    if plan.site_effects == "none":
        return SiteEffects("not tested", "Site effects are assumed absent, as asked.")
    if plan.site_effects == "adjust" and adjusted is None:
        raise OverlapError(
            "There is no site-adjusted estimate: too few rows are at sites with both arms to tell site and "
            "treatment apart. Use site_effects='test' or 'none'."
        )

    if plan.propensity is not None:
        found = SiteEffects("not tested", "The propensity is known, so sites can't confound the effect.")
    elif counts.sites == 2 and not counts.within:
        reason = "No arm occurs at two sites, so site and treatment can't be told apart."
        found = SiteEffects(
            "untestable", f"{reason} The estimate assumes that the site has no effect of its own."
        )
    elif test is None:
        found = SiteEffects("untestable", "Sites have too few comparable rows to test for site effects.")
    elif test.p_value >= LEVEL:
        reason = "The test found no site effects, so the estimate is not adjusted for site."
        found = SiteEffects("passed", reason, False, test.p_value, external=test.external)
    else:
        reason = "The test found site effects, so the estimate is adjusted for site."
        if adjusted is None:
            reason = (
                "Sites' outcomes differ beyond the covariates, but too few rows are at sites with both arms "
                "to adjust for that. The estimate may be biased, and its interval too narrow."
            )
        found = SiteEffects("rejected", reason, adjusted is not None, test.p_value, external=test.external)

    if plan.site_effects == "adjust":
        return replace(found, use_adjusted=True, reason="The estimate is adjusted for site, as asked.")
    if found.status == "passed" and within and plan.weights != "shared" and _mostly_tiny(roster):
        reason = "The estimate is adjusted for site, since the test has little power at sites this small."
        return replace(found, use_adjusted=True, reason=reason)
    return found


def _mostly_tiny(roster: Roster) -> bool:
    rows = roster.sizes[-1]
    return bool(
        roster.other_sites >= 20 and rows < 50 * roster.other_sites and rows >= roster.sizes.sum() / 2
    )
