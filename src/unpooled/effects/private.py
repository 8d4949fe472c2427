"""A private effect: one propensity model for all sites, and clipped doubly robust scores."""

import math
from dataclasses import dataclass

import numpy as np

from unpooled.effects.contrasts import Effect, compare
from unpooled.effects.overlap import needed_arms
from unpooled.effects.plan import OUTCOME_MODELS, EffectPlan
from unpooled.engine.rounds import Analysis, done, together
from unpooled.errors import OverlapError
from unpooled.estimation.attrition import Attrition
from unpooled.estimation.budget import Budget
from unpooled.estimation.estimates import Estimates
from unpooled.estimation.private_setup import Outcome, Whitened, noisy_mean, whiten
from unpooled.estimation.public_design import public_design, public_range
from unpooled.formula.matrices import Groups
from unpooled.formula.values import Floats
from unpooled.models.glm import Glm
from unpooled.numerics.families import LINKS
from unpooled.numerics.steps import gather
from unpooled.queries.effects.outcomes import Outcomes
from unpooled.queries.effects.propensities import KnownPropensity, Propensity
from unpooled.queries.effects.scores import Estimator
from unpooled.queries.effects.weighting import WeightModel
from unpooled.queries.private_statistics import ArmScores, Outer
from unpooled.queries.scope import Scope
from unpooled.regression.noisy_newton import PrivateFit, fit_private

_SIMPLER = (
    "Under privacy the models are simpler: one propensity model serves all sites, and site effects are "
    "assumed absent, untested. To adjust for a few large sites, add SITE to the covariates."
)


@dataclass(frozen=True)
class PrivateFindings:
    effect: Effect
    outcome_model: str
    attrition: Attrition
    notes: list[str]


def analyse(plan: EffectPlan, scope: Scope) -> Analysis[PrivateFindings]:
    budget = Budget(scope)
    bounds = public_range(budget.guarantee, plan.response) if plan.has_public_range else (0.0, 1.0)
    name = (
        plan.outcome_model if plan.outcome_model != "auto" else "logistic" if bounds == (0, 1) else "linear"
    )
    wanted = [
        ((),) if plan.propensity else plan.propensity_terms,
        ((),) if plan.estimator == "ipw" else plan.outcome_terms,
    ]
    designs = {terms: public_design(budget.guarantee, terms) for terms in wanted}

    attrition = yield from budget.count_rows(0.02)
    n = attrition.n
    treatment, outcome, found = yield from together(
        noisy_mean(budget.part(0.01), plan.arm, (0, 1), n),
        noisy_mean(budget.part(0.01), plan.response, bounds, n),
        gather(whiten(budget.part(0.06 / len(designs)), design, n) for design in designs.values()),
    )
    (propensity, e_fit), (outcomes, mu_fit) = yield from together(
        done((KnownPropensity(plan.propensity), None))
        if plan.propensity
        else _propensity(budget.part(0.15), plan, found[0], n, treatment),
        _outcomes(budget.part(0.15), plan, name, found[-1], n, outcome),
    )
    estimator = Estimator(
        WeightModel(plan.arm, plan.estimand, plan.trim, propensity), plan.response, outcomes
    )
    # The least clip. Noise hides rare events in the histogram of norms, and clipping them would bias.
    least = 2 / max(min(treatment.mean, 1 - treatment.mean), 0.1) if name == "logistic" else 0.0
    means, covariance = yield from _means(
        budget.part(0.75 if plan.propensity else 0.6), estimator, n, outcome, least
    )
    if e_fit is not None:
        slope = {"logistic": outcome.mean * (1 - outcome.mean), "poisson": outcome.mean}.get(name, 1)
        unmodelled = (bounds[1] - bounds[0]) / 6 if plan.estimator == "ipw" else 0.0
        covariance = covariance + _nuisance_error(e_fit, mu_fit, slope, unmodelled, treatment.mean)
    if plan.measure != "difference":
        edge = np.minimum(np.sqrt(np.diag(covariance)) / 2, 0.25)
        means = np.clip(means, edge, 1 - edge if plan.measure == "odds-ratio" else np.inf)
    arms = Estimates.of(plan.arm_names, means, covariance)
    notes = attrition.notes if plan.propensity else [*attrition.notes, _SIMPLER]
    return PrivateFindings(Effect(compare(plan.measure, arms, 2), arms), name, attrition, notes)


def _nuisance_error(e: PrivateFit, mu: PrivateFit, slope: float, unmodelled: float, treated: float) -> Floats:
    """The covariance to add for a doubly robust score's bias: the product of its two noisy models' errors."""
    missed = math.hypot(slope * mu.shrinkage, unmodelled)
    scatter = slope**2 * np.trace(mu.covariance) / len(mu.covariance)
    trace = np.trace(e.covariance)
    by_chance = (trace + e.shrinkage**2) * scatter + trace / len(e.covariance) * missed**2
    sides = np.array([-treated, 1 - treated])
    return np.asarray(by_chance * np.diag(sides**2) + (e.shrinkage * missed) ** 2 * np.outer(sides, sides))


def _propensity(
    budget: Budget, plan: EffectPlan, design: Whitened, n: float, treatment: Outcome
) -> Analysis[tuple[Propensity, PrivateFit]]:
    model = Glm(design.layer, plan.arm, "binomial", "logit")
    start = design.constant * math.log(treatment.mean / (1 - treatment.mean))
    fit = yield from fit_private(budget, model, start, n, treatment, predicting=True)
    fitted = Propensity(Groups((), True), design.layer, "logit", fit.coefficients[None], np.array([np.nan]))
    return fitted, fit


def _outcomes(
    budget: Budget, plan: EffectPlan, name: str, design: Whitened, n: float, outcome: Outcome
) -> Analysis[tuple[Outcomes, PrivateFit]]:
    family, link = OUTCOME_MODELS[name]
    start = np.tile(design.constant, 2) * LINKS[link].predictor(np.array(outcome.mean))
    model = Outcomes(design.layer, plan.arm, plan.response, family, link, None, start)
    fit = yield from fit_private(budget, model.glm, start, n, outcome, predicting=True, copies=2)
    return Outcomes(design.layer, plan.arm, plan.response, family, link, None, fit.coefficients), fit


def _means(
    budget: Budget, estimator: Estimator, n: float, outcome: Outcome, least: float
) -> Analysis[tuple[Floats, Floats]]:
    """The arms' means and their covariance, from noisy sums of clipped doubly robust scores.

    Scores are centred on the mean predictions. The clip comes from a noisy histogram of their norms.
    """
    span, centres = outcome.high - outcome.low, (outcome.mean, outcome.mean)
    (target,), guess, unsupported = yield from together(
        budget.release(ArmScores(estimator, centres, "target"), 0.05),
        budget.release(ArmScores(estimator, centres, "predicted"), 0.03, span / 2),
        budget.release(ArmScores(estimator, centres, "unsupported"), 0.02),
    )
    target = max(target, budget.sigma(0.05))
    for arm in needed_arms(estimator.weight_model.estimand, 2):
        if unsupported[arm] > 0.1 * target + 4.5 * budget.sigma(0.02):
            raise OverlapError(
                f"The data can't support the {estimator.weight_model.estimand.upper()}: much of its target "
                "population "
                f"has next to no chance of being in the {('control', 'treated')[arm]} arm. Change the "
                "estimand, where or trim."
            )
    low, high = np.clip(outcome.mean + guess / target, outcome.low, outcome.high).tolist()
    scores = ArmScores(estimator, (low, high), "robust")

    longest = yield from budget.longest(scores, 0.1, span * 2.0 ** np.arange(-7, 6))
    clip = max(2 * longest or 4 * span, least)
    totals, squares = yield from together(
        budget.release(scores, 0.72, clip), budget.release_square(Outer(scores), 0.08, clip**2)
    )
    shift = totals / target
    values, vectors = np.linalg.eigh(squares)
    sampling = (vectors * (np.maximum(values, 0) + budget.sigma(0.08) * clip**2 / 2)) @ vectors.T
    noise = (budget.sigma(0.72) * clip) ** 2 * np.eye(2) + budget.sigma(0.05) ** 2 * np.outer(shift, shift)
    return np.array([low, high]) + shift, (sampling + noise) / target**2
