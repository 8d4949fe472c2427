"""An effect under multiple imputation: the findings of every imputation, pooled by Rubin's rules."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np

from unpooled.causal import trials
from unpooled.causal.ate import analyse
from unpooled.causal.effects import Effect
from unpooled.causal.findings import Contrasts, Findings, Fragility, SiteEffects
from unpooled.causal.plan import AtePlan, filled, present
from unpooled.causal.trial_plan import TrialPlan
from unpooled.models.chains import Imputing
from unpooled.models.imputation import Imputations, impute
from unpooled.numerics.rubin import rubin
from unpooled.queries.rounds import Analysis
from unpooled.queries.scope import Scope


def analyse_imputed(plan: AtePlan, scope: Scope) -> Analysis[tuple[Findings, Imputations]]:
    terms = (
        *plan.propensity_terms,
        *plan.outcome_terms,
        *((each,) for each in plan.subgroups),
        *plan.modifiers,
    )
    lacking = plan.missing_outcomes == "weight" or plan.target is not None
    outcomes = [filled(plan.response), present(plan.response)] if lacking else [plan.response]
    outcomes += [part for each in plan.controls for part in (filled(each), present(each))]
    asked = Imputing(plan.imputations, plan.seed, terms, tuple(outcomes), plan.arm)
    found, imputations = yield from impute(
        scope.sample, asked, lambda: analyse(plan, scope), plan.recorded_arm
    )
    return _findings(found), imputations


def analyse_imputed_trials(plan: TrialPlan, scope: Scope) -> Analysis[trials.TrialFindings]:
    found, imputations = yield from impute(
        scope.sample, plan.imputing, lambda: trials.analyse(plan, scope), plan.arm
    )
    return replace(found[0], effect=_effect([each.effect for each in found]), imputations=imputations)


def _findings(found: list[Findings]) -> Findings:
    """Each imputation makes its own choices. The checks shown are of one that made the commonest."""
    choices = [(each.site_effects.status, each.site_effects.use_adjusted) for each in found]
    commonest, count = Counter(choices).most_common(1)[0]
    typical = found[choices.index(commonest)]
    notes = [*typical.notes]
    if len({adjusted for _, adjusted in choices}) > 1:
        notes.append(
            f"The site test's finding held in {count} of {len(found)} imputations. Each one's choice is "
            "pooled."
        )
    ordered = [typical, *(each for each in found if each is not typical)]
    pooled = ("effect", "site_effects", "subgroups", "projection", "fragility")
    return replace(
        typical, notes=notes, **{name: _pooled([getattr(each, name) for each in ordered]) for name in pooled}
    )


def _pooled(parts: Sequence[Any]) -> Any:
    """Effects anywhere within alike structures are pooled. All else is the first's, and a refusal stands."""
    first = parts[0]
    if any(type(each) is not type(first) for each in parts):
        return next((each for each in parts if isinstance(each, str)), None)
    match first:
        case Effect():
            return _effect(parts)
        case Contrasts():
            return _contrasts(parts)
        case SiteEffects():
            both = {
                name: _pooled([getattr(each, name) for each in parts]) for name in ("unadjusted", "adjusted")
            }
            return replace(first, **both)
        case Fragility():
            return Fragility(
                *(_pooled([getattr(each, field.name) for each in parts]) for field in fields(first))
            )
        case dict():
            return {key: _pooled([each.get(key) for each in parts]) for key in first}
        case tuple():
            return tuple(map(_pooled, zip(*parts, strict=False)))
    return first


def _effect(parts: Sequence[Effect]) -> Effect:
    value = rubin([[each.value] for each in parts], [[[each.variance]] for each in parts], parts[0].df)
    means = rubin([each.means for each in parts], [each.covariance for each in parts], parts[0].arm_df)
    return replace(
        parts[0],
        value=float(value.values[0]),
        variance=float(value.covariance[0, 0]),
        df=float(value.df[0]),
        means=means.values,
        covariance=means.covariance,
        arm_df=tuple(means.df.tolist()),
    )


def _contrasts(parts: Sequence[Contrasts]) -> Contrasts:
    names = [name for name in parts[0].effects if all(name in each.effects for each in parts)]
    places = [[list(each.effects).index(name) for name in names] for each in parts]
    joint = rubin(
        [[each.effects[name].value for name in names] for each in parts],
        [each.covariance[np.ix_(own, own)] for each, own in zip(parts, places, strict=True)],
    )
    told = all(each.sizes for each in parts)
    sizes = {name: round(float(np.mean([each.sizes[name] for each in parts]))) for name in names if told}
    return Contrasts(
        {name: _effect([each.effects[name] for each in parts]) for name in names}, joint.covariance, sizes
    )
