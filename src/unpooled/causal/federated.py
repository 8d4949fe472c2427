"""The federated estimate: local propensities aggregated by federation weights, checked for site effects."""

from dataclasses import replace
from typing import Any

from unpooled.causal.cohort import Cohort
from unpooled.causal.effects import Effect, estimate
from unpooled.causal.findings import Chosen, Findings, SiteEffects
from unpooled.causal.fits import Crossed, Models, fit_folds
from unpooled.causal.groups import Roster, choose_groups
from unpooled.causal.overlap import Support, check_overlap
from unpooled.causal.site_test import LEVEL, SiteTest, run_site_test
from unpooled.errors import DataError, OverlapError
from unpooled.queries.propensities import Propensity
from unpooled.queries.rounds import Analysis, attempt, done, together

_UNSETTLED = (
    "Sites' outcomes differ beyond the covariates, and some site lacks overlap of its own. The adjusted "
    "estimate then rests on a site shifting both arms' outcomes alike, which the data can't settle."
)
_HASTY = (
    "With quick=True the site test runs on unconverged models and raises more false alarms, and only sites "
    "with overlap of their own can be adjusted for."
)
WIDENED = "The headline interval is widened to allow for the adjusted one, in case the test missed some."


CLUSTERED = "Each site has one arm, so the interval treats sites as the units, as in a cluster trial."


def analyse(cohort: Cohort) -> Analysis[Findings]:
    roster = choose_groups(cohort)
    folds = yield from fit_folds(cohort, roster)
    main, local = [each.main for each in folds], [each.local for each in folds]
    within = (
        [each.adjusted for each in folds if each.adjusted] if all(each.adjusted for each in folds) else []
    )

    def adjusting() -> Analysis[tuple[Any, SiteTest | None, Crossed, Effect | None]]:
        own, test = yield from together(
            attempt(_within_sites(cohort, roster, main, within, local), OverlapError, DataError)
            if within
            else done(None),
            run_site_test(cohort, roster, folds) if folds[0].test else done(None),
        )
        if isinstance(own, tuple):
            return own, test, within, own[0]
        models = [] if cohort.plan.quick else _extrapolating(cohort, roster, main, within, test)
        shifted = yield from attempt(estimate(cohort, models), DataError) if models else done(None)
        return own, test, models, shifted if isinstance(shifted, Effect) else None

    support, effect, (own, test, within, adjusted) = yield from together(
        check_overlap(cohort, main, roster, local), estimate(cohort, main), adjusting()
    )
    adjusted_support = own[1] if isinstance(own, tuple) else support

    verdict = verdict_on(cohort, roster, test, adjusted, within=isinstance(own, tuple))
    if effect.clusters == cohort.flow.counts.sites and not cohort.flow.counts.within:
        verdict = SiteEffects("not tested", CLUSTERED)
    verdict = replace(verdict, unadjusted=effect, adjusted=adjusted)
    notes, chosen = [*effect.notes], Chosen(roster, main)
    if verdict.use_adjusted and adjusted is not None:
        effect, support, chosen = adjusted, adjusted_support, Chosen(roster, within, adjusted=True)
        with_one_arm = (~roster.arms[: len(roster.groups.own)].all(axis=1)).sum()
        if not isinstance(own, tuple) or with_one_arm > cohort.has_bystander:
            notes.append(_UNSETTLED)
    elif verdict.status == "passed" and isinstance(own, tuple) and cohort.plan.weights == "auto":
        # Site effects too small for the test still bias the estimate, and the adjusted one shows how far.
        effect, verdict = effect.widened(own[0]), replace(verdict, reason=f"{verdict.reason} {WIDENED}")
        chosen = Chosen(roster, main, rival=within)
    elif verdict.status == "rejected" or (verdict.status == "untestable" and cohort.flow.counts.sites == 2):
        notes.append(verdict.reason)
    if cohort.plan.quick and verdict.status == "rejected":
        notes.append(_HASTY)
    if "neural" in (folds[0].weights, cohort.plan.outcome_model):
        notes.append("With a network the interval may be too narrow. Compare with the default, or boosting.")
    if folds[0].weights in ("density", "mixture") and cohort.discrete:
        notes.append("Gaussian densities describe discrete covariates poorly. Compare with weights='auto'.")
    notes = [*cohort.notes, *support.notes, *notes]
    return Findings(cohort, effect, support, folds[0].weights, verdict, notes, chosen=chosen)


def _extrapolating(
    cohort: Cohort, roster: Roster, main: Crossed, within: Crossed, test: SiteTest | None
) -> list[Models]:
    """Models that adjust for site where sites lack overlap of their own."""
    if not within or test is None:
        return []
    # One shift for all of the other sites would adjust nothing among them.
    many = roster.sizes[-1] > roster.sizes.sum() / 10
    others_differ = roster.other_sites > 1 and (many or test.small_sites_differ)
    # A site's shift in a subgroup would describe its patients there.
    withheld = any(design.without(roster.withheld).terms != design.terms for design in cohort.lenses)
    if within[0].outcomes and (others_differ or withheld):
        return [replace(each, outcomes=own.outcomes) for each, own in zip(main, within, strict=True)]
    shifts = [] if test.small_sites_differ or withheld else test.shifts
    return [replace(each, shifts=own) for each, own in zip(main, shifts, strict=False)]


def _within_sites(
    cohort: Cohort, roster: Roster, main: Crossed, within: Crossed, local: list[Propensity | None]
) -> Analysis[tuple[Effect, Support]]:
    # The G-formula uses no weights, so it needs no overlap within sites.
    weighted = main if cohort.plan.estimator == "gformula" else within
    support, effect = yield from together(
        check_overlap(cohort, weighted, roster, local), estimate(cohort, within)
    )
    return effect, support


def verdict_on(
    cohort: Cohort, roster: Roster, test: SiteTest | None, adjusted: object, within: bool
) -> SiteEffects:
    plan, counts = cohort.plan, cohort.flow.counts
    if counts.sites - cohort.has_bystander == 1:
        return SiteEffects(
            "not tested", "One site has outcomes." if cohort.has_bystander else "There is one site."
        )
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
