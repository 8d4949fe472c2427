"""Sensitivity analyses: leave-one-site-out, trimming, negative controls, and bounds for missing outcomes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from msgspec import structs

from unpooled.disclosure.cells import has_small, small
from unpooled.effects import federated
from unpooled.effects.contrasts import Effect, crude_means
from unpooled.effects.findings import Findings, SensitivityFindings
from unpooled.effects.fits import CrossFitted, Models
from unpooled.effects.groups import Roster, choose_groups, for_adjustment
from unpooled.effects.means import WeightedMeans
from unpooled.effects.nuisance import fit_outcomes, fit_recorded
from unpooled.effects.overlap import check_overlap
from unpooled.effects.plan import present
from unpooled.effects.prepared import Prepared
from unpooled.effects.sensitivity_options import SensitivityPlan
from unpooled.engine.rounds import Analysis, attempt, done, together
from unpooled.engine.sums import PerSite
from unpooled.errors import ConvergenceError, DataError, InputError, OverlapError, listing
from unpooled.estimation.setup import fit_expression, moments_of
from unpooled.formula.expressions import Expression
from unpooled.formula.matrices import SMALL_SITE
from unpooled.numerics.steps import gather
from unpooled.queries.setup import pairs_of_arms

T = TypeVar("T")

_MOST_LEFT_OUT = 10


def _or_reason(analysis: Analysis[T]) -> Analysis[T | str]:
    found = yield from attempt(analysis, OverlapError, ConvergenceError, DataError)
    return str(found) if isinstance(found, Exception) else found


def leave_out(prepared: Prepared, options: SensitivityPlan) -> Analysis[dict[str, Effect | str]]:
    """The whole analysis again without each site in turn.

    The change in the estimate describes that site, so its policy must allow output about itself alone.
    """
    counts = prepared.attrition.counts
    sizes = dict(zip(counts.used_by_site.sites, counts.used_by_site.values.sum(axis=1), strict=True))
    width = 2 * max(prepared.propensity_design.width, prepared.outcome_design.width)
    able = [
        site
        for site, most in zip(counts.allowance.sites, counts.allowance.values, strict=True)
        if most >= width and sizes[site]
    ]
    able = [
        site for site in able if site != prepared.plan.target and counts.sites - prepared.has_target_site > 1
    ]
    if isinstance(options.sites, tuple):
        if unknown := [site for site in options.sites if site not in prepared.roster]:
            raise InputError(f"There is no site {listing(unknown)} to leave out.")
        sites = list(options.sites)
    else:
        largest = sorted(able, key=lambda site: -sizes[site])[: _MOST_LEFT_OUT * options.sites]
        sites = [site for site in able if site in largest]

    def effect(site: str) -> Analysis[Effect]:
        if site not in able:
            raise DataError("It is the target, has no rows, or allows no output about itself alone.")
        rest = _without(prepared, site)
        if not rest.arms.all():
            raise OverlapError("Without it, one arm has no rows.")
        if counts.min_cell and (
            rest.arms.min() < counts.min_cell or (rest.attrition.counts.sites == 1 and len(able) < 2)
        ):
            raise DataError(
                "Without it, the estimate would describe a few patients, or one site that allows none."
            )
        return (yield from federated.analyse(rest)).effect

    return dict(zip(sites, (yield from gather(_or_reason(effect(site)) for site in sites)), strict=True))


def _without(prepared: Prepared, site: str) -> Prepared:
    counts = prepared.attrition.counts
    others = np.array(counts.used_by_site.sites) != site
    own = counts.used_by_site.values[~others][0]
    names = tuple(name for name in counts.used_by_site.sites if name != site)
    by_site = ("used_by_site", "allowance", "withheld", "allowance_without")
    within = counts.within - float(pairs_of_arms(own[:-1])) / own.sum()
    counts = structs.replace(
        counts,
        used=counts.used - own,
        sites=counts.sites - 1,
        within=within if within > 1e-6 else 0.0,
        small_sites=counts.small_sites - int(own.sum() <= SMALL_SITE),
        **{name: PerSite(names, each.values[others]) for name in by_site if (each := getattr(counts, name))},
    )
    share = counts.arms.sum() / prepared.n
    return replace(
        prepared,
        row_filter=structs.replace(prepared.row_filter, without=(site,)),
        arms=counts.arms,
        moments=structs.replace(
            prepared.moments,
            n=int(prepared.moments.n * share + 1e-6),
            total=prepared.moments.total * share,
            squares=prepared.moments.squares * share,
        ),
        attrition=replace(prepared.attrition, counts=counts),
        notes=[],
    )


@dataclass(frozen=True)
class _Chosen:
    """The main estimate's `models`, which may be `adjusted`, and any site-adjusted ones that widened it."""

    roster: Roster
    adjusted: bool
    models: CrossFitted
    alternative: CrossFitted = ()


def analyse(
    findings: Findings, comparisons: Sequence[WeightedMeans], options: SensitivityPlan
) -> Analysis[SensitivityFindings]:
    """The sensitivity analyses that reuse the main estimate's propensity models."""
    assert findings.site_effects and findings.effect.means
    prepared, means = findings.prepared, findings.effect.means.values
    chosen = _Chosen(
        choose_groups(prepared), findings.site_effects.use_adjusted, *(each.models for each in comparisons)
    )
    plan = prepared.plan
    lacking = chosen.models[0].recorded is not None
    bounded = lacking and (prepared.binary or options.outcome_range is not None)
    crude, trimmed, controls, recorded, bounds = yield from together(
        crude_means(prepared, prepared.outcome),
        gather(_or_reason(_trimmed(prepared, chosen, trim)) for trim in options.trims),
        gather(
            _or_reason(_on_outcome(prepared, chosen, each, plan.measure))
            for each in options.negative_controls
        ),
        _or_reason(_on_outcome(prepared, chosen, present(plan.response), "difference", True))
        if lacking
        else done(None),
        gather(
            _or_reason(_on_outcome(prepared, chosen, each, plan.measure, True))
            for each in (plan.extremes if bounded else ())
        ),
    )
    if small(prepared.arms - crude.sizes[:, 0], prepared.attrition.counts.min_cell).any():
        recorded, bounds = "Too few outcomes are missing in an arm for the sites' rule min_cell.", []
    low, high = options.outcome_range or (-np.inf, np.inf)
    if bounds and not (low <= means.min() and means.max() <= high):
        bounds = ["outcome_range leaves out an arm's mean outcome. Give it in the outcome's units."] * 2
    return SensitivityFindings(
        trimmed=_suppress_close(findings, dict(zip(options.trims, trimmed, strict=True))),
        controls=dict(zip(map(str, options.negative_controls), controls, strict=True)),
        recorded=recorded,
        bounds=tuple(bounds),
        external_share=_external_share(findings, chosen),
    )


def _estimate(prepared: Prepared, chosen: _Chosen) -> Analysis[Effect]:
    effect, alternative = yield from together(
        WeightedMeans(prepared, chosen.models).effect(),
        attempt(WeightedMeans(prepared, chosen.alternative).effect(), OverlapError, DataError)
        if chosen.alternative
        else done(None),
    )
    assert isinstance(effect, Effect)
    return effect.widened(alternative) if isinstance(alternative, Effect) else effect


def _trimmed(whole: Prepared, chosen: _Chosen, trim: float) -> Analysis[tuple[Effect, int]]:
    prepared = replace(whole, plan=replace(whole.plan, trim=trim))
    support, effect = yield from together(
        check_overlap(prepared, chosen.models, chosen.roster), _estimate(prepared, chosen)
    )
    return effect, support.sums.kept


def _suppress_close(
    findings: Findings, trimmed: dict[float, tuple[Effect, int] | str]
) -> dict[float, tuple[Effect, int] | str]:
    """Suppress a trimmed estimate within min_cell rows of another, as their difference would reveal those."""
    assert findings.support is not None
    shown, min_cell = [findings.support.sums.kept], findings.prepared.attrition.counts.min_cell
    for trim, found in trimmed.items():
        if isinstance(found, tuple) and has_small([abs(found[1] - kept) for kept in shown], min_cell):
            trimmed[trim] = "It differs from another threshold by too few rows to be shown."
        elif isinstance(found, tuple):
            shown.append(found[1])
    return trimmed


def _on_outcome(
    whole: Prepared, chosen: _Chosen, outcome: Expression, measure: str, complete: bool = False
) -> Analysis[Effect]:
    """The effect on another outcome. If that is `complete`, every row of an arm has it."""
    outcome = yield from fit_expression(whole.row_filter, outcome)
    moments = yield from moments_of(whole.row_filter, outcome)
    if not moments.sd:
        raise DataError(f"{str(outcome)!r} is the same in every row that has it.")
    kind = whole.plan.outcome_model if whole.plan.outcome_model in ("neural", "boosting") else "auto"
    plan = replace(whole.plan, measure=measure, outcome_model=kind)
    prepared = replace(whole, plan=plan, notes=[]).with_outcome(outcome, moments)
    if complete and whole.has_target_site:
        prepared = replace(prepared, observed=present(plan.recorded_arm))

    def refit(models: Models, adjusted: bool) -> Analysis[Models]:
        rows = prepared.training(models.fold)
        sites = for_adjustment(prepared, chosen.roster) if adjusted else None
        outcomes, recorded = yield from together(
            done(None) if plan.estimator == "ipw" else fit_outcomes(rows, sites), fit_recorded(rows, sites)
        )
        return replace(models, outcomes=outcomes, recorded=recorded, shifts=None)

    models, alternative = yield from together(
        gather(refit(each, chosen.adjusted) for each in chosen.models),
        gather(refit(each, True) for each in chosen.alternative),
    )
    return (yield from _estimate(prepared, replace(chosen, models=models, alternative=alternative)))


def _external_share(findings: Findings, chosen: _Chosen) -> float | None:
    """The share of the controls' weight at sites with no treated patient (external controls).

    It is None if there are none, or if adjusting for site absorbs their bias.
    """
    assert findings.support is not None
    weights = findings.support.sums.control_weights
    external = float(weights @ (chosen.roster.arms[:, 1] == 0) / weights.sum())
    return external if external > 0 and not chosen.adjusted else None
