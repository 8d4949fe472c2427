"""The local propensity models and the shared outcome models."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeAlias, TypeVar

import numpy as np
from msgspec.structs import replace

from unpooled.effects import learning
from unpooled.effects.groups import Roster, one_group
from unpooled.effects.plan import OUTCOME_MODELS, present
from unpooled.effects.prepared import Prepared, indicators
from unpooled.effects.site_terms import WEAK_RIDGE, outcome_terms, propensity_terms
from unpooled.engine.rounds import Analysis, ask
from unpooled.errors import ConvergenceError, DataError
from unpooled.estimation.fitting import check_converged, fit_glm
from unpooled.formula.matrices import Design, Extended, Groups, Layer
from unpooled.formula.values import Floats
from unpooled.models.ensembles import Trees
from unpooled.models.glm import Glm
from unpooled.numerics.linalg import solve
from unpooled.numerics.newton import CHECKED, EXACT, NUISANCE, PRECISE, Solution, Stopping
from unpooled.numerics.steps import gather
from unpooled.queries.effects.outcomes import Outcomes
from unpooled.queries.effects.propensities import Propensity, SharedSlopes
from unpooled.queries.learning.trees import LocalTrees, boost

M = TypeVar("M", covariant=True)
Bread: TypeAlias = Callable[[Floats], Floats]

# With this many rows a parameter in each arm, only indicators get a ridge, since a level may be rare.
_AMPLE_ROWS = 10
_PLAIN = Stopping(PRECISE.converged, EXACT.separated, PRECISE.evaluations)
# A small site's cross-fitted propensities would be extreme, so its slopes get a stronger ridge.
_FIRM_RIDGE = 4.0
# Below this many events a column, an arm's logistic outcome model is often completely separated.
_FEW_EVENTS = 3


@dataclass(frozen=True)
class Fitted(Generic[M]):
    """A model and its `bread`: a function that multiplies a matrix by the inverse information.

    A flexible model has no bread, since cross-fitting takes its place.
    """

    model: M
    bread: Bread | None


def bread_of(fit: Solution) -> Bread:
    return partial(solve, fit.point.information, active=fit.active)


def stacked(breads: Sequence[Bread], widths: Sequence[int]) -> Bread:
    """The block-diagonal bread of separately fitted models whose coefficients lie end to end."""
    edges = np.cumsum(widths)[:-1]
    return lambda right: np.vstack(
        [bread(part) for bread, part in zip(breads, np.split(right, edges), strict=True)]
    )


def _link(prepared: Prepared) -> str:
    return "probit" if prepared.plan.propensity_model == "probit" else "logit"


@dataclass(frozen=True)
class Local:
    """A group's propensity model: a linear one, and any trees that add to it."""

    model: Glm
    linear: Solution
    trees: Trees | None = None


def _binary(prepared: Prepared, roster: Roster) -> list[tuple[Prepared, Roster]]:
    """The analysis as each binary propensity model sees it: with over two arms, one arm against the rest."""
    if len(prepared.arms) == 2:
        return [(prepared, roster)]
    return [(prepared.against_rest(arm), roster.against_rest(arm)) for arm in range(len(prepared.arms))]


def _side_by_side(models: Sequence[Fitted[Propensity]]) -> Fitted[Propensity]:
    first, *others = models
    if not others:
        return first
    breads = [each.bread for each in models if each.bread]
    bread = stacked(breads, [each.model.coefficients.size for each in models]) if breads else None
    return Fitted(replace(first.model, others=tuple(each.model for each in others)), bread)


def fit_local(
    prepared: Prepared, roster: Roster, group: int, plain: bool, by_site: bool = False
) -> Analysis[list[Local | None]]:
    """One group's binary propensity models. With `by_site`, they have terms for the group's sites."""
    return gather(_fit_binary(*each, group, plain, by_site) for each in _binary(prepared, roster))


def _fit_binary(
    prepared: Prepared, roster: Roster, group: int, plain: bool, by_site: bool
) -> Analysis[Local | None]:
    """One binary propensity model for a group, or None if the group has one arm."""
    control, treated = roster.arms[group]
    if not control or not treated:
        return None
    sites, own = propensity_terms(prepared, roster) if by_site else (None, None)
    design = (
        prepared.propensity_design if sites is None else Extended(prepared.propensity_design, None, sites)
    )
    model = Glm(design, prepared.plan.arm, "binomial", _link(prepared), own=own)
    ample = min(control, treated) >= _AMPLE_ROWS * design.width and not (sites and sites.width)
    shrunk = indicators(prepared.propensity_design) if ample else np.arange(design.width) > 0
    ridge = None if plain else np.diag(np.where(shrunk, WEAK_RIDGE, 0.0))
    if ridge is not None and prepared.plan.folds and not ample:
        ridge = np.diag(np.where(shrunk, _FIRM_RIDGE, WEAK_RIDGE))
    n = round(control + treated)
    fit = yield from fit_glm(
        roster.row_filters[group],
        model,
        n,
        treated / n,
        prepared.stopping(_PLAIN if plain else NUISANCE),
        ridge,
    )
    place = f" at site {roster.groups.names[group]!r}" if len(roster.groups) > 1 else ""
    cure = "Use propensity_model='auto', which stays finite, or fewer terms." if plain else "Use fewer terms."
    if plain or fit.status == "stalled":
        check_converged(fit, prepared.propensity_design.names, f"The propensity model{place}", cure)
    if not prepared.plan.grows_local:
        return Local(model, fit)
    row_filter, columns = roster.row_filters[group], prepared.propensity_design
    if row_filter.only is None:
        trees = yield from boost(
            row_filter, model, fit.coefficients, columns, prepared.attrition.counts.min_cell
        )
        return Local(model, fit, trees)
    forest = prepared.plan.propensity_model == "forest"
    query = LocalTrees(
        row_filter, model, fit.coefficients, columns, prepared.plan.seed % 2**32 if forest else None
    )
    return Local(model, fit, query.trees((yield from ask(query))))


def local_models(
    prepared: Prepared, roster: Roster, fits: Sequence[list[Local | None] | None]
) -> Fitted[Propensity]:
    """The groups' fits as one model, in which each row takes its own group's propensity.

    Only the last group's can have terms for its sites.
    """
    views = enumerate(_binary(prepared, roster))
    return _side_by_side(
        [_across_groups(*view, [each[at] if each else None for each in fits]) for at, view in views]
    )


def _across_groups(prepared: Prepared, roster: Roster, fits: Sequence[Local | None]) -> Fitted[Propensity]:
    last = fits[-1]
    design = last.model.design if last else prepared.propensity_design
    own = last.model.own if last else None
    assert isinstance(design, Design | Extended)
    coefficients = np.zeros((len(fits), design.width))
    for row, fit in zip(coefficients, fits, strict=True):
        if fit is not None:
            row[: len(fit.linear.coefficients)] = fit.linear.coefficients

    def bread(fit: Local | None, right: Floats) -> Floats:
        solved = np.zeros_like(right)
        if fit is not None:
            width = len(fit.linear.active)
            solved[:width] = bread_of(fit.linear)(right[:width])
        return solved

    one_arm = np.where(roster.arms.all(axis=1), np.nan, roster.arms[:, 1] > 0)
    model = Propensity(roster.groups, design, _link(prepared), coefficients, one_arm, own=own)
    if prepared.plan.grows_local:
        trees = Trees.side_by_side(prepared.propensity_design, [fit.trees if fit else None for fit in fits])
        return Fitted(replace(model, trees=trees), None)
    return Fitted(model, stacked([partial(bread, fit) for fit in fits], [design.width] * len(fits)))


def fit_shared_slopes(prepared: Prepared, base: Propensity) -> Analysis[Fitted[Propensity]]:
    """One pooled model of the treatment on every covariate, with the aggregated propensity as its offset.

    It restores the covariates that the sites' own models lack. Errors take the offset as known.
    """
    views = zip(_binary(prepared, one_group(prepared)), base.each.values(), strict=True)
    return _side_by_side(
        (yield from gather(_shared_slopes(view, replace(own, others=())) for (view, _), own in views))
    )


def _shared_slopes(prepared: Prepared, base: Propensity) -> Analysis[Fitted[Propensity]]:
    design, link = prepared.propensity_design, _link(prepared)
    model = SharedSlopes(design, prepared.plan.arm, "binomial", link, base=base)
    ridge = np.diag(np.where(np.arange(design.width) > 0, WEAK_RIDGE, 0.0))
    start = np.zeros(design.width)
    fit = yield from fit_glm(prepared.row_filter, model, prepared.n, 0.5, NUISANCE, ridge, start=start)
    if fit.status == "stalled":
        raise ConvergenceError("The propensity model did not converge. Use fewer terms.")
    fitted = Propensity(Groups((), True), design, link, fit.coefficients[None], np.full(1, np.nan), base=base)
    return Fitted(fitted, bread_of(fit))


def outcome_model(prepared: Prepared) -> str:
    chosen = prepared.plan.outcome_model
    return chosen if chosen in OUTCOME_MODELS else "logistic" if prepared.binary else "linear"


def _outcome_prior(prepared: Prepared, width: int) -> Floats:
    """The precision of each coefficient's normal prior (its ridge penalty), for each arm's model in turn.

    Three cases get one. With few events a column, the fit nearly separates and leaves AIPW no residuals. A
    rare level may separate in some folds alone, which inflates the error. Hidden units are nearly collinear.
    """
    plan, columns = prepared.plan, prepared.outcome_design.width
    precisions = np.zeros((len(prepared.arms), width))
    precisions[:, columns:] = WEAK_RIDGE
    if prepared.binary and not (plan.outcome_model in OUTCOME_MODELS or plan.is_plain or plan.solver):
        events = prepared.arms * min(prepared.moments.mean, 1 - prepared.moments.mean)
        precisions[events < _FEW_EVENTS * columns, 1:columns] = WEAK_RIDGE
        if plan.folds:
            precisions[:, np.flatnonzero(indicators(prepared.outcome_design))] = WEAK_RIDGE
    return precisions.ravel()


def fit_outcomes(prepared: Prepared, adjusting: Roster | None = None) -> Analysis[Fitted[Outcomes]]:
    """Each arm's outcome model. With the roster for `adjusting`, it has terms for the sites."""
    sites, own = outcome_terms(prepared, adjusting) if adjusting else (None, None)
    design: Design | Layer = prepared.outcome_design
    for arm, size in zip(prepared.plan.arm_labels, prepared.arms, strict=True):
        if size <= design.width:
            raise DataError(
                f"The {arm} arm has too few rows for an outcome model of {design.width} columns. "
                "Use fewer outcome_covariates."
            )
    family, link = OUTCOME_MODELS[outcome_model(prepared)]
    neural, start = prepared.plan.outcome_model == "neural", None
    # The G-formula's error rests on this model's information alone.
    stopping = prepared.stopping(
        PRECISE if prepared.plan.estimator == "gformula" or prepared.plan.is_plain else NUISANCE
    )
    if neural:
        design = yield from learning.features(
            prepared, Glm(design, prepared.outcome, family, link, None, prepared.observed)
        )
    model = Outcomes(
        design,
        prepared.plan.arm,
        prepared.outcome,
        family,
        link,
        sites,
        np.empty(0),
        prepared.observed,
        own=own,
    )
    precisions = _outcome_prior(prepared, design.width)
    ridge = np.diag(np.r_[precisions, np.zeros(sites.width if sites else 0)]) if precisions.any() else None
    if prepared.plan.solver and not neural:
        stopping, start = CHECKED, (yield from learning.learn(prepared, replace(model.glm, own=None)))[0]
    fit = yield from fit_glm(
        prepared.row_filter, model.glm, prepared.n, prepared.moments.mean, stopping, ridge, start=start
    )
    if start is not None:
        learning.check_trained(prepared, "The outcome model", fit)
    if fit.status == "stalled":
        raise ConvergenceError("The outcome model did not converge. Use fewer outcome_covariates.")
    if fit.status == "separated" and fit.point.loss < 0.1:
        check_converged(
            fit,
            prepared.outcome_design.names * len(prepared.arms),
            "The outcome model",
            "Use fewer outcome_covariates.",
        )
    model = replace(model, coefficients=fit.coefficients)
    if prepared.plan.outcome_model != "boosting":
        return Fitted(model, None if neural else bread_of(fit))
    trees = yield from boost(
        prepared.row_filter,
        model.glm,
        fit.coefficients,
        prepared.outcome_design,
        prepared.attrition.counts.min_cell,
    )
    return Fitted(replace(model, trees=trees), None)


def fit_recorded(prepared: Prepared, adjusting: Roster | None = None) -> Analysis[Fitted[Outcomes] | None]:
    """A logistic model of P(outcome observed | x) in each arm, or None if no outcome is missing."""
    plan, studied = prepared.plan, prepared.attrition.counts.arms.sum()
    if prepared.observed is None or prepared.moments.n >= studied:
        return None
    counted = present(plan.recorded_arm) if prepared.has_target_site else None
    design = prepared.outcome_design
    sites, own = outcome_terms(prepared, adjusting) if adjusting else (None, None)
    model = Outcomes(
        design, plan.arm, prepared.observed, "binomial", "logit", sites, np.empty(0), counted, own=own
    )
    slopes = np.r_[
        np.tile(np.arange(prepared.outcome_design.width) > 0, len(prepared.arms)),
        np.ones(sites.width if sites else 0),
    ]
    fit = yield from fit_glm(
        prepared.row_filter,
        model.glm,
        prepared.n,
        prepared.moments.n / studied,
        PRECISE if plan.is_plain else NUISANCE,
        None if plan.is_plain else np.diag(WEAK_RIDGE * slopes),
    )
    if fit.status == "stalled":
        raise ConvergenceError(
            "The model of missing outcomes did not converge. Use fewer outcome_covariates."
        )
    return Fitted(replace(model, coefficients=fit.coefficients), bread_of(fit))
