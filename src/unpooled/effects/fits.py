"""Every model behind an effect, with and without adjustment for site, fitted in shared rounds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias, TypeVar

from msgspec import structs

from unpooled.effects.groups import Roster, for_adjustment, one_group
from unpooled.effects.nuisance import (
    Fitted,
    Local,
    fit_local,
    fit_outcomes,
    fit_recorded,
    fit_shared_slopes,
    local_models,
)
from unpooled.effects.prepared import Prepared
from unpooled.effects.weights import Weights, fit_weights, uniform
from unpooled.engine.rounds import Analysis, Fold, RowFilter, attempt, done, together
from unpooled.errors import ConvergenceError
from unpooled.formula.values import Floats
from unpooled.numerics.steps import gather
from unpooled.queries.effects.membership import FederationWeights
from unpooled.queries.effects.outcomes import Outcomes
from unpooled.queries.effects.propensities import KnownPropensity, Propensity
from unpooled.queries.effects.scores import Estimator
from unpooled.queries.effects.site_effects import Shifts, SiteModels
from unpooled.queries.effects.weighting import Jacobian, Target, WeightModel

T = TypeVar("T")


def _model(fitted: Fitted[T] | None) -> T | None:
    return fitted.model if fitted else None


@dataclass(frozen=True)
class Models:
    """The fitted nuisance models behind one estimate.

    With a `fold` they are cross-fitted: fitted on the other folds, and evaluated on this one.
    """

    local: Fitted[Propensity] | KnownPropensity
    weights: Fitted[FederationWeights] | None = None
    outcomes: Fitted[Outcomes] | None = None
    shifts: Fitted[Shifts] | None = None
    recorded: Fitted[Outcomes] | None = None
    target: Fitted[Target] | None = None
    fold: Fold | None = None

    @property
    def propensity(self) -> Propensity | KnownPropensity:
        if isinstance(self.local, KnownPropensity):
            return self.local
        return self.local.model.aggregated(_model(self.weights))

    def scored(self, row_filter: RowFilter) -> RowFilter:
        return row_filter if self.fold is None else structs.replace(row_filter, fold=self.fold)

    def weight_model(self, prepared: Prepared) -> WeightModel:
        plan = prepared.plan
        return WeightModel(
            plan.arm,
            plan.estimand,
            plan.trim,
            self.propensity,
            _model(self.target),
            _model(self.recorded),
        )

    def estimator(self, prepared: Prepared) -> Estimator:
        outcomes = self.outcomes.model if self.outcomes and prepared.plan.estimator != "ipw" else None
        return Estimator(self.weight_model(prepared), prepared.outcome, outcomes, _model(self.shifts))

    def bread_gradient(self, gradient: Floats, jacobian: Jacobian) -> Jacobian:
        """Bread times gradient for each model behind the weights: it turns a row's score into its influence.

        `gradient` is the estimates' in the sums, and `jacobian` the sums' in the coefficients.
        """
        return Jacobian(
            direction(self.local, gradient, jacobian.local),
            direction(self.weights or self.target, gradient, jacobian.weights),
            direction(self.recorded, gradient, jacobian.recorded),
        )


CrossFitted: TypeAlias = Sequence[Models]
"""The models for each fold, or one set for all rows."""


def direction(fitted: object, gradient: Floats, derivatives: Floats | None) -> Floats | None:
    if derivatives is None or not isinstance(fitted, Fitted) or fitted.bread is None:
        return None
    return fitted.bread((gradient @ derivatives).T).T


@dataclass(frozen=True)
class Fits:
    """The `main` models, those `adjusted` for site, and those that the site `test` needs.

    `adjusted` has within-site propensities and site terms. `local` has each group's own propensity, and
    `aggregated` their average under the federation weights, for the test.
    """

    main: Models
    weights: str
    local: Propensity | None = None
    adjusted: Models | None = None
    test: SiteModels | None = None
    aggregated: Propensity | None = None


def fit_folds(prepared: Prepared, roster: Roster) -> Analysis[list[Fits]]:
    def without(fold: Fold | None) -> Analysis[Fits]:
        fits = yield from fit_models(prepared.training(fold), roster.training(fold))
        return replace(
            fits,
            main=replace(fits.main, fold=fold),
            adjusted=fits.adjusted and replace(fits.adjusted, fold=fold),
        )

    plan = prepared.plan
    return gather(without(plan.fold(place) if plan.folds else None) for place in range(plan.folds or 1))


def fit_models(prepared: Prepared, roster: Roster) -> Analysis[Fits]:
    return (_fit_both if prepared.plan.propensity is None else _fit_outcomes_only)(prepared, roster)


def _can_adjust(prepared: Prepared) -> bool:
    counts = prepared.attrition.counts
    return counts.sites - prepared.has_target_site > 1 and counts.within > 0


def _target(prepared: Prepared, roster: Roster, weights: Weights) -> Fitted[Target] | None:
    if prepared.plan.target is None:
        return None
    place = roster.groups.own.index(prepared.plan.target)
    return Fitted(Target(roster.groups, place, weights.model, prepared.has_target_site), weights.bread)


def _fit_outcomes_only(prepared: Prepared, roster: Roster) -> Analysis[Fits]:
    """With a known propensity the site can't confound, so site terms are fitted only on request."""
    plan = prepared.plan
    assert plan.propensity is not None
    adjusting = plan.site_effects == "adjust" and _can_adjust(prepared)
    terms = [None, for_adjustment(prepared, roster)] if adjusting else [None]
    fits, recorded, weights = yield from together(
        gather(fit_outcomes(prepared, each) if plan.models_outcomes else done(None) for each in terms),
        gather(fit_recorded(prepared, each) for each in terms),
        fit_weights(prepared, roster, plan.weights)
        if plan.target is not None and len(roster.groups) > 1
        else done(uniform(prepared.propensity_design)),
    )
    main, *adjusted = (
        Models(KnownPropensity(plan.propensity), None, fit, None, chance, _target(prepared, roster, weights))
        for fit, chance in zip(fits, recorded, strict=True)
    )
    return Fits(main, "known", adjusted=adjusted[0] if adjusted else None)


def _fit_both(prepared: Prepared, roster: Roster) -> Analysis[Fits]:
    plan, count, everyone = prepared.plan, len(roster.groups), one_group(prepared)
    shared = plan.weights == "shared" and count > 1
    sites_matter = (
        plan.site_effects != "none" and prepared.attrition.counts.sites - prepared.has_target_site > 1
    )
    testing, adjusting = sites_matter and not plan.is_blind, sites_matter and _can_adjust(prepared)
    sites, by_site = prepared.without_columns(roster.withheld), for_adjustment(prepared, roster)
    last, rest_differs = len(by_site.groups) - 1, by_site.other_sites > 1

    def aggregating() -> Analysis[tuple[list[list[Local | None] | None], Weights, Models]]:
        fits, weights = yield from together(
            gather(
                fit_local(sites, roster, group, plan.is_plain and not shared)
                if sites_matter or not shared
                else done(None)
                for group in range(count)
            ),
            fit_weights(sites, roster, "auto" if shared else plan.weights)
            if count > 1 and (testing or not shared)
            else done(uniform(sites.propensity_design)),
        )
        models = Models(local_models(sites, roster, fits), weights)
        if sites is not prepared and not shared and isinstance(base := models.propensity, Propensity):
            models = Models((yield from fit_shared_slopes(prepared, base)))
        return fits, weights, models

    (fits, weights, main), pooled, outcomes, recorded, *adjusted_fits = yield from together(
        aggregating(),
        fit_local(prepared, everyone, 0, plan.is_plain) if shared else done(None),
        fit_outcomes(prepared) if (testing and plan.has_mean) or plan.models_outcomes else done(None),
        fit_recorded(prepared),
        *(
            attempt(analysis, ConvergenceError) if adjusting and needed else done(None)
            for analysis, needed in (
                (fit_local(prepared, by_site, last, False, by_site=True), rest_differs),
                (fit_outcomes(prepared, by_site), plan.models_outcomes),
                (fit_recorded(prepared, by_site), True),
            )
        ),
    )
    local, target = local_models(sites, roster, fits), _target(prepared, roster, weights)
    if shared:
        main = Models(local_models(prepared, everyone, [pooled]))
    main = replace(main, outcomes=outcomes, recorded=recorded, target=target)

    adjusted = test = None
    if adjusting and not any(isinstance(fit, Exception) for fit in adjusted_fits):
        rest, site_outcomes, site_recorded = adjusted_fits
        own = local_models(prepared, by_site, [*fits[:last], rest]) if rest_differs else local
        adjusted = Models(own, None, site_outcomes, None, site_recorded, target)
    aggregated = local.model.aggregated(weights.model) if testing else None
    if aggregated and plan.has_mean:
        target_site = target.model.place if target and prepared.has_target_site else None
        test = SiteModels(aggregated, outcomes.model, target_site)
    return Fits(
        main,
        "shared" if shared else weights.method,
        local.model if sites_matter or not shared else None,
        adjusted,
        test,
        aggregated,
    )
