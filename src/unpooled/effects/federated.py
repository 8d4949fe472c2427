"""The federated estimate: local propensities aggregated by federation weights, checked for site effects."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol, Self

from unpooled.effects.contrasts import Effect
from unpooled.effects.findings import Comparison, Findings, SiteEffects
from unpooled.effects.fits import CrossFitted, Fits, Models, fit_folds
from unpooled.effects.groups import Roster, choose_groups, unlinked_arms
from unpooled.effects.means import WeightedMeans
from unpooled.effects.overlap import Support, check_overlap, needed_arms
from unpooled.effects.prepared import Prepared
from unpooled.effects.site_terms import MANY_SMALL_SITES
from unpooled.effects.site_test import LEVEL, SiteTest, run_site_test
from unpooled.engine.rounds import Analysis, attempt, done, together
from unpooled.errors import ConvergenceError, DataError, OverlapError, listing
from unpooled.queries.setup import pairs_of_arms

_UNSETTLED = (
    "Sites' outcomes differ beyond the covariates, and some site lacks overlap of its own. The adjusted "
    "estimate then rests on a site shifting both arms' outcomes alike, which the data can't settle."
)
_QUICK_TEST = (
    "With quick=True the site test runs on unconverged models and raises more false alarms, and only sites "
    "with overlap of their own can be adjusted for."
)
_MOST_WITHOUT_AN_ARM = 0.02
_FEWEST_COMPARED = 3
_WIDENED = "The headline interval is widened to allow for the adjusted one, in case the test missed some."


_CLUSTERED = "Each site has one arm, so the interval treats sites as the units, as in a cluster trial."


class Outcome(Protocol):
    """What an effect is on: a mean, or a time to an event."""

    def fitted(self, prepared: Prepared) -> Analysis[Self]:
        """Fit what this outcome needs besides the propensity models, in the same rounds as those."""

    def comparison(self, prepared: Prepared, models: CrossFitted) -> Comparison: ...

    def test_sites(
        self, prepared: Prepared, roster: Roster, folds: Sequence[Fits]
    ) -> Analysis[SiteTest | None]: ...


class _MeanOutcome:
    def fitted(self, prepared: Prepared) -> Analysis[Self]:
        return done(self)

    def comparison(self, prepared: Prepared, models: CrossFitted) -> Comparison:
        return WeightedMeans(prepared, models)

    def test_sites(
        self, prepared: Prepared, roster: Roster, folds: Sequence[Fits]
    ) -> Analysis[SiteTest | None]:
        return run_site_test(prepared, roster, folds) if folds[0].test else done(None)


_MEAN = _MeanOutcome()


class _Variant(NamedTuple):
    """The analysis with or without adjustment for site. It has no `support` if it reuses the main weights."""

    comparison: Comparison
    support: Support | None
    effect: Effect


def analyse(prepared: Prepared, outcome: Outcome = _MEAN) -> Analysis[Findings]:
    """Estimate the effect with and without adjustment for site, test for site effects, and choose."""
    plan, roster = prepared.plan, choose_groups(prepared)
    folds, outcome = yield from together(fit_folds(prepared, roster), outcome.fitted(prepared))
    main, local = [each.main for each in folds], [each.local for each in folds]
    within = (
        [each.adjusted for each in folds if each.adjusted] if all(each.adjusted for each in folds) else []
    )

    def variant(models: CrossFitted, weighted: CrossFitted) -> Analysis[_Variant]:
        """Check overlap and estimate in shared rounds. A failure of overlap is reported first."""
        comparison = outcome.comparison(prepared, models)
        support, effect = yield from together(
            check_overlap(prepared, weighted, roster, local) if weighted else done(None), comparison.effect()
        )
        return _Variant(comparison, support, effect)

    def adjusting() -> Analysis[tuple[_Variant | None, SiteTest | None]]:
        # The G-formula uses no weights, so it needs no overlap within sites.
        weighted = main if plan.estimator == "gformula" else within
        found, test = yield from together(
            attempt(variant(within, weighted), OverlapError, DataError, ConvergenceError)
            if within
            else done(None),
            outcome.test_sites(prepared, roster, folds),
        )
        if not isinstance(found, _Variant) and not plan.quick:
            models = _extrapolating(prepared, roster, main, within, test)
            found = yield from attempt(variant(models, []), DataError) if models else done(None)
        return found if isinstance(found, _Variant) else None, test

    unadjusted, (adjusted, test) = yield from together(variant(main, main), adjusting())
    return _chosen(prepared, roster, folds[0].weights, unadjusted, adjusted, test)


def _chosen(
    prepared: Prepared,
    roster: Roster,
    weights: str,
    unadjusted: _Variant,
    adjusted: _Variant | None,
    test: SiteTest | None,
) -> Findings:
    plan, counts = prepared.plan, prepared.attrition.counts
    comparison, support, effect = unadjusted
    unlinked = unlinked_arms(roster.arms.T @ roster.arms) if len(prepared.arms) > 2 else []
    # `within` is less than the patients on the thinner side of the comparisons within sites.
    if unlinked or 0 < counts.within <= max(counts.min_cell - 1, _FEWEST_COMPARED):
        adjusted = None
    within = adjusted is not None and adjusted.support is not None
    verdict = _verdict(prepared, roster, test, adjusted)
    if unlinked and verdict.status in ("passed", "rejected"):
        reason = (
            f"No site compares {listing([plan.arm_names[arm] for arm in unlinked])} with the control, so "
            "site and treatment can't be told apart. The estimate assumes that the site has no effect of "
            "its own."
        )
        if verdict.status == "passed":
            verdict = SiteEffects("untestable", reason)
        else:
            verdict = replace(verdict, reason=f"{verdict.reason} {reason}")
    if effect.contrasts.clusters == counts.sites and not counts.within:
        verdict = SiteEffects("not tested", _CLUSTERED)
    verdict = replace(verdict, unadjusted=effect, adjusted=adjusted.effect if adjusted else None)
    notes, comparisons = [*effect.contrasts.notes], [comparison]
    if verdict.use_adjusted and adjusted is not None:
        effect, support, comparisons = adjusted.effect, adjusted.support or support, [adjusted.comparison]
        lacking_an_arm = (~roster.arms[: len(roster.groups.own)].all(axis=1)).sum()
        if (
            plan.has_mean
            and verdict.status != "passed"
            and (not within or lacking_an_arm > prepared.has_target_site)
        ):
            notes.append(_UNSETTLED)
    elif verdict.status == "passed" and adjusted and within and plan.weights == "auto":
        # Site effects too small for the test still bias the estimate, and the adjusted one shows how far.
        effect = effect.widened(adjusted.effect)
        verdict = replace(verdict, reason=f"{verdict.reason} {_WIDENED}")
        comparisons.append(adjusted.comparison)
    elif verdict.status == "rejected" or (
        verdict.status == "untestable" and (counts.sites == 2 or unlinked or not plan.has_mean)
    ):
        notes.append(verdict.reason)
    if plan.quick and verdict.status == "rejected":
        notes.append(_QUICK_TEST)
    if "neural" in (weights, plan.outcome_model):
        notes.append("With a network the interval may be too narrow. Compare with the default, or boosting.")
    if weights in ("density", "mixture") and prepared.discrete:
        notes.append("Gaussian densities describe discrete covariates poorly. Compare with weights='auto'.")
    assert support is not None
    return Findings(
        prepared, effect, [*prepared.notes, *support.notes, *notes], comparisons, support, weights, verdict
    )


def _extrapolating(
    prepared: Prepared, roster: Roster, main: CrossFitted, within: CrossFitted, test: SiteTest | None
) -> list[Models]:
    """Models that adjust for site in the outcome model alone, where sites lack overlap of their own."""
    if not within or test is None:
        return []
    # One shift for all of the other sites would adjust nothing among them.
    many = roster.sizes[-1] > roster.sizes.sum() / 10
    others_differ = roster.other_sites > 1 and (many or test.small_sites_differ)
    # A site's shift in a subgroup would describe its patients there.
    designs = filter(None, (*prepared.subgroups, prepared.modifiers))
    withheld = any(design.without(roster.withheld).terms != design.terms for design in designs)
    if within[0].outcomes and (others_differ or withheld):
        return [replace(each, outcomes=own.outcomes) for each, own in zip(main, within, strict=True)]
    shifts = [] if test.small_sites_differ or withheld else test.shifts
    return [replace(each, shifts=own) for each, own in zip(main, shifts, strict=False)]


def _verdict(
    prepared: Prepared, roster: Roster, test: SiteTest | None, adjusted: _Variant | None
) -> SiteEffects:
    plan, counts = prepared.plan, prepared.attrition.counts
    arms = "both arms" if len(prepared.arms) == 2 else "every arm"
    if counts.sites - prepared.has_target_site == 1:
        return SiteEffects(
            "not tested", "One site has outcomes." if prepared.has_target_site else "There is one site."
        )
    if plan.site_effects == "none":
        return SiteEffects("not tested", "Site effects are assumed absent, as asked.")
    if plan.site_effects == "adjust" and adjusted is None:
        raise OverlapError(
            f"There is no site-adjusted estimate: too few rows are at sites with {arms} to tell site and "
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
        if test.small_sites_differ or _mostly_tiny(roster):
            _check_weights_suffice(prepared, roster, adjusted)
        if adjusted is None:
            reason = (
                f"Sites' outcomes differ beyond the covariates, but too few rows are at sites with {arms} "
                "to adjust for that. The estimate may be biased, and its interval too narrow."
            )
            if counts.within and len(prepared.arms) == 2 and plan.estimand != "overlap":
                reason += " estimand='overlap' needs no overlap at every site."
        found = SiteEffects("rejected", reason, adjusted is not None, test.p_value, external=test.external)

    if plan.site_effects == "adjust":
        return replace(found, use_adjusted=True, reason="The estimate is adjusted for site, as asked.")
    # Where sites seldom have both arms, adjusting would throw most of the comparison away.
    is_cheap = counts.within >= pairs_of_arms(prepared.arms) / prepared.n / 2
    if (
        found.status == "passed"
        and adjusted
        and is_cheap
        and plan.weights != "shared"
        and _mostly_tiny(roster)
    ):
        reason = "The estimate is adjusted for site, since the test has little power at sites this small."
        return replace(found, use_adjusted=True, reason=reason)
    return found


def _check_weights_suffice(prepared: Prepared, roster: Roster, adjusted: _Variant | None) -> None:
    """Refuse if many rows are at small sites that lack an arm, and no outcome model stands in for it."""
    plan = prepared.plan
    if plan.models_outcomes or roster.small_others < MANY_SMALL_SITES or not prepared.attrition.counts.within:
        return
    if adjusted is not None and adjusted.support is not None:
        sums, needed = adjusted.support.sums, [*needed_arms(plan.estimand, len(prepared.arms))]
        if sums.unsupported[needed].max(initial=0) <= _MOST_WITHOUT_AN_ARM * sums.target:
            return
    raise OverlapError(
        "Sites' outcomes differ beyond the covariates, and too many rows are at sites that lack an arm for "
        "weights alone to adjust for that. Change the target population with trim"
        + ("" if plan.control else " or with estimand='overlap'")
        + (", or use estimator='aipw'." if plan.has_mean else ", or fit cox with SITE among the strata.")
    )


def _mostly_tiny(roster: Roster) -> bool:
    rows = roster.sizes[-1]
    return bool(
        roster.other_sites >= 20 and rows < 50 * roster.other_sites and rows >= roster.sizes.sum() / 2
    )
