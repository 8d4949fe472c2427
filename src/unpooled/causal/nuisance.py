"""The local propensity models and the shared outcome models."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeAlias, TypeVar

import numpy as np
from msgspec.structs import replace

from unpooled.causal import learning
from unpooled.causal.cohort import ARMS, Cohort, indicators
from unpooled.causal.groups import Roster
from unpooled.causal.plan import OUTCOME_MODELS
from unpooled.design.matrices import Design, Extended, Layer, SiteTerms
from unpooled.design.values import Floats
from unpooled.errors import ConvergenceError, DataError
from unpooled.models.fitting import check_converged, fit_glm
from unpooled.numerics.linalg import solve
from unpooled.numerics.newton import CHECKED, NUISANCE, Solution, Stopping
from unpooled.queries.glm import Glm
from unpooled.queries.predictions import Outcomes, Propensity
from unpooled.queries.rounds import Analysis

Model = TypeVar("Model", covariant=True)
Bread: TypeAlias = Callable[[Floats], Floats]

# A normal prior with a standard deviation of 2.5 for each standardised slope. It keeps a separated fit
# finite, and is worth less than one patient.
WEAK_RIDGE = 1 / 2.5**2
# With this many rows a parameter in each arm, only indicators need it, since a level may be rare.
_AMPLE_ROWS = 10
_PLAIN = Stopping(NUISANCE.converged, separated=1e-6, evaluations=NUISANCE.evaluations)


@dataclass(frozen=True)
class Fitted(Generic[Model]):
    """A model, and the inverse of its information as a function of columns of derivatives."""

    model: Model
    bread: Bread


def bread_of(fit: Solution) -> Bread:
    return partial(solve, fit.point.information, active=fit.active)


def stacked(breads: Sequence[Bread], widths: Sequence[int]) -> Bread:
    """The bread of independent models whose coefficients lie end to end."""
    edges = np.cumsum(widths)[:-1]
    return lambda right: np.vstack(
        [bread(part) for bread, part in zip(breads, np.split(right, edges), strict=True)]
    )


def _link(cohort: Cohort) -> str:
    return "probit" if cohort.plan.propensity_model == "probit" else "logit"


def fit_local(
    cohort: Cohort, roster: Roster, group: int, plain: bool, sites: SiteTerms | None = None
) -> Analysis[Solution | None]:
    """One group's propensity model, or None if the group has one arm."""
    control, treated = roster.arms[group]
    if not control or not treated:
        return None
    design = cohort.propensity_design if sites is None else Extended(cohort.propensity_design, None, sites)
    model = Glm(design, cohort.plan.arm, "binomial", _link(cohort))
    ample = min(control, treated) >= _AMPLE_ROWS * design.width and sites is None
    shrunk = indicators(cohort.propensity_design) if ample else np.arange(design.width) > 0
    ridge = None if plain else np.diag(np.where(shrunk, WEAK_RIDGE, 0.0))
    n = round(control + treated)
    fit = yield from fit_glm(
        roster.samples[group], model, n, treated / n, cohort.stopping(_PLAIN if plain else NUISANCE), ridge
    )
    place = f" at site {roster.groups.names[group]!r}" if len(roster.groups) > 1 else ""
    cure = "Use propensity_model='auto', which stays finite, or fewer terms." if plain else "Use fewer terms."
    if plain or fit.status == "stalled":
        check_converged(fit, cohort.propensity_design.names, f"The propensity model{place}", cure)
    return fit


def local_models(
    cohort: Cohort, roster: Roster, fits: Sequence[Solution | None], sites: SiteTerms | None = None
) -> Fitted[Propensity]:
    """The groups' fits as one model, in which each row takes its own group's propensity."""
    design: Design | Extended = cohort.propensity_design
    if sites is not None:
        design = Extended(cohort.propensity_design, None, sites)
    coefficients = np.zeros((len(fits), design.width))
    for row, fit in zip(coefficients, fits, strict=True):
        if fit is not None:
            row[: len(fit.coefficients)] = fit.coefficients

    def bread(fit: Solution | None, right: Floats) -> Floats:
        solved = np.zeros_like(right)
        if fit is not None:
            solved[: len(fit.active)] = bread_of(fit)(right[: len(fit.active)])
        return solved

    one_arm = np.where(roster.arms.all(axis=1), np.nan, roster.arms[:, 1] > 0)
    model = Propensity(roster.groups, design, _link(cohort), coefficients, one_arm)
    return Fitted(model, stacked([partial(bread, fit) for fit in fits], [design.width] * len(fits)))


def outcome_model(cohort: Cohort) -> str:
    chosen = cohort.plan.outcome_model
    return chosen if chosen in OUTCOME_MODELS else "logistic" if cohort.binary else "linear"


def fit_outcomes(cohort: Cohort, sites: SiteTerms | None = None) -> Analysis[Fitted[Outcomes]]:
    design: Design | Layer = cohort.outcome_design
    for arm, size in zip(ARMS, cohort.arms, strict=True):
        if size <= design.width:
            raise DataError(
                f"The {arm} arm has too few rows for an outcome model of {design.width} columns. "
                "Use fewer outcome_covariates."
            )
    family, link = OUTCOME_MODELS[outcome_model(cohort)]
    neural, stopping, start = cohort.plan.outcome_model == "neural", cohort.stopping(NUISANCE), None
    if neural:
        design = yield from learning.features(cohort, Glm(design, cohort.outcome, family, link))
    model = Outcomes(design, cohort.plan.arm, cohort.outcome, family, link, sites, np.empty(0))
    # Hidden units nearly repeat each other, so their coefficients need a prior.
    hidden = np.tile(np.arange(design.width) >= cohort.outcome_design.width, 2)
    ridge = np.diag(WEAK_RIDGE * np.r_[hidden, np.zeros(sites.width if sites else 0)]) if neural else None
    if cohort.plan.solver and not neural:
        stopping, start = CHECKED, (yield from learning.learn(cohort, model.glm))[0]
    fit = yield from fit_glm(
        cohort.sample, model.glm, cohort.n, cohort.moments.mean, stopping, ridge, start=start
    )
    if start is not None:
        learning.check_trained(cohort, "The outcome model", fit)
    if fit.status == "stalled":
        raise ConvergenceError("The outcome model did not converge. Use fewer outcome_covariates.")
    if fit.status == "separated" and fit.point.loss < 0.1:
        check_converged(
            fit, cohort.outcome_design.names * 2, "The outcome model", "Use fewer outcome_covariates."
        )
    return Fitted(replace(model, coefficients=fit.coefficients), bread_of(fit))
