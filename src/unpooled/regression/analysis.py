"""Any regression on the closed list: set-up, the fit that the pooled rows would give, and its errors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from unpooled.disclosure.totals import check_cells, check_outcomes, may_be_sparse
from unpooled.engine.rounds import Analysis, RowFilter, ask, done, together
from unpooled.errors import DataError, InputError, PolicyError, listing
from unpooled.estimation import fixed_effects
from unpooled.estimation.attrition import Attrition, count_rows
from unpooled.estimation.binary_outcomes import check_coding
from unpooled.estimation.estimates import Estimates
from unpooled.estimation.fitting import RegressionFit, check_converged, null_start, quick_note
from unpooled.estimation.sandwich import sandwich
from unpooled.estimation.setup import (
    EncodedTerm,
    design_notes,
    design_of,
    encode_terms,
    fit_expression,
    moments_of,
)
from unpooled.formula.expressions import Expression
from unpooled.formula.factors import RARE, Categorical, Numeric
from unpooled.formula.formulas import Variable, variables_in
from unpooled.formula.matrices import MAX_COLUMNS, Design
from unpooled.formula.values import Floats
from unpooled.learning.fedavg import Setting
from unpooled.learning.training import first_layer, train_openly, unconverged
from unpooled.models.equations import Equations, Marginal, Scores
from unpooled.models.glm import Glm
from unpooled.numerics.families import residuals
from unpooled.numerics.linalg import inverse, solve
from unpooled.numerics.newton import CHECKED, Solution
from unpooled.numerics.shrunk_sandwich import shrunk_sandwich
from unpooled.numerics.steps import gather
from unpooled.queries.meat import Meat
from unpooled.queries.regression import SandwichSums, Score
from unpooled.queries.scope import Scope
from unpooled.queries.setup import ColumnSums, Moments
from unpooled.regression import private
from unpooled.regression.options import RegressionOptions
from unpooled.regression.steps import ErrorSums, Steps, stopping_for

MAX_FIRTH_COLUMNS = 150
MAX_OUTCOME_LEVELS = 50


@dataclass(kw_only=True)
class RegressionPlan(RegressionOptions):
    def analyse(self, scope: Scope) -> Analysis[RegressionFit]:
        return private.analyse(self, scope) if self.privacy else _analyse(self, scope)


@dataclass(frozen=True)
class _SetUp:
    """The model on its centred design, with the `outcome` over all sites and the rows' mean prior `weight`.

    The outcome is `continuous` unless it is 0/1 or has levels. `checks` are the small-cell checks that can
    run alongside the fit.
    """

    model: Equations
    design: Design
    outcome: Marginal
    continuous: bool
    weight: float
    attrition: Attrition
    notes: list[str]
    checks: list[Analysis[None]]


def _set_up(plan: RegressionOptions, row_filter: RowFilter) -> Analysis[_SetUp]:
    category = [replace(plan.formula[0], expression=plan.response)] if plan.has_levels else []
    attrition, encoded, (response, moments), levelled, offset, (weights, mass) = yield from together(
        count_rows(row_filter),
        encode_terms(row_filter, variables_in(plan.terms), plan.quick),
        _with_moments(row_filter, None if category else plan.response),
        encode_terms(row_filter, category),
        done(None) if plan.offset is None else fit_expression(row_filter, plan.offset),
        _with_moments(row_filter, plan.weights),
    )
    min_cell = attrition.counts.min_cell
    model = plan.equations(Design(()), response or plan.response, plan.family, plan.link, offset, weights)
    if category:
        model, outcome = yield from _with_levels(model, row_filter, levelled[category[0]])
    else:
        yield from check_coding(row_filter, response, moments, min_cell, model.is_linear)
        outcome = Marginal(moments.mean, moments.sd, np.empty(0))
        if not moments.sd and (plan.family == "binomial" or not moments.mean):
            raise DataError(f"The outcome {str(plan.outcome)!r} is the same in every row used.")
    encoded = fixed_effects.never_alone(plan.terms, encoded, attrition.counts)
    design, weight = design_of(plan.terms, encoded), 1 if mass is None else mass.mean
    _check_size(plan, design)
    model = structs.replace(model, design=design)
    continuous = bool(moments and moments.varied)
    checks = yield from _check_cells(plan, model, row_filter, encoded, continuous, min_cell)
    if (unnamed := fixed_effects.unnamed_sites(plan.terms, encoded)) is not None:
        if plan.firth or plan.solver:
            raise PolicyError(
                "Some sites' policies allow no coefficient of their own, and firth or a solver can't fit one "
                "that stays at its site. Leave that option out, or leave those sites out with where."
            )
        row = yield from _typical_information(model, row_filter, outcome, weight)
        model = structs.replace(model, own=fixed_effects.departures(unnamed[1], attrition.counts, row))
    return _SetUp(
        model,
        design,
        outcome,
        continuous,
        weight,
        attrition,
        [*attrition.notes, *design_notes(encoded)],
        checks,
    )


def _with_moments(
    row_filter: RowFilter, expression: Expression | None
) -> Analysis[tuple[Expression | None, Moments | None]]:
    if expression is None:
        return None, None
    fitted = yield from fit_expression(row_filter, expression)
    return fitted, (yield from moments_of(row_filter, fitted))


def _with_levels(
    model: Equations, row_filter: RowFilter, encoded: EncodedTerm
) -> Analysis[tuple[Equations, Marginal]]:
    """The model with its outcome's observed levels, in order, and their marginal shares."""
    factor = encoded.factor
    assert isinstance(factor, Categorical)
    name = str(factor.expression).removeprefix("C(").removesuffix(")")
    listed = f"List them from the lowest up, as in C({name}, levels=['mild', 'moderate', 'severe'])."
    if len(factor.levels) > MAX_OUTCOME_LEVELS:
        raise DataError(
            f"The outcome {name!r} has more than the limit of {MAX_OUTCOME_LEVELS} levels. Band it with "
            "cut()."
        )
    if RARE in factor.levels:
        raise PolicyError(
            f"Some levels of the outcome {name!r} are too rare for any site to name. {listed} Or merge them."
        )
    if not encoded.ordered:
        raise DataError(
            f"The order of the outcome's levels, {listing(factor.levels)}, is not plain. {listed}"
        )
    counts = yield from ask(ColumnSums(row_filter, Design(((structs.replace(factor, reference=None),),))))
    if np.count_nonzero(counts) < 2:
        raise DataError(f"The outcome {name!r} is the same in every row used.")
    levels = tuple(level for level, count in zip(factor.levels, counts, strict=True) if count)
    shares = counts[counts > 0] / counts.sum()
    return structs.replace(model, outcome=factor.expression, levels=levels), Marginal(np.nan, np.nan, shares)


def _check_size(plan: RegressionOptions, design: Design) -> None:
    if not design.width:
        raise InputError("The formula has no columns: each of its categories has one level.")
    if plan.firth and design.width > MAX_FIRTH_COLUMNS:
        raise InputError(
            f"Firth's correction has a limit of {MAX_FIRTH_COLUMNS} columns. Use penalty instead."
        )


def _check_cells(
    plan: RegressionOptions,
    model: Equations,
    row_filter: RowFilter,
    encoded: Mapping[Variable, EncodedTerm],
    continuous: bool,
    min_cell: int,
) -> Analysis[list[Analysis[None]]]:
    """Run the small-cell checks that must precede the fit, and return those that can run alongside it."""
    later = []
    for design, by, *_ in model.cells() if min_cell else ():
        assert isinstance(design, Design)
        if plan.solver or (may_be_sparse(design) and not plan.quick):
            yield from check_cells(row_filter, design, min_cell)
        else:
            later.append(check_cells(row_filter, design, min_cell))
        if model.outcome in by and not continuous:
            outcome = model.category if model.levels else Numeric("outcome", model.outcome)
            cells = design.width * len(outcome.names)
            discrete = all(each.is_discrete for each in encoded.values()) and cells < MAX_COLUMNS // 4
            later.append(check_outcomes(row_filter, design if discrete else Design(()), outcome, min_cell))
    return later


def _typical_information(
    model: Equations, row_filter: RowFilter, outcome: Marginal, weight: float
) -> Analysis[float]:
    """A row's information on the intercept, with no covariate. A GLM's takes no round."""
    if isinstance(model, Glm):
        fit = residuals(model.family, model.link, model.start(outcome), np.array([outcome.mean]))
        return weight * float(fit.expected[0])
    sums = yield from ask(Score(row_filter, model, null_start(model, outcome)))
    return abs(float(sums.information[0, 0])) / sums.n


def _analyse(plan: RegressionOptions, scope: Scope) -> Analysis[RegressionFit]:
    row_filter = scope.row_filter
    given = yield from _set_up(plan, row_filter)
    model, design, attrition = given.model, given.design, given.attrition
    names = [*design.names, *model.ancillary_names[model.absorbs_intercept :]]
    penalised = [name != "Intercept" for name in design.names] + [False] * (model.size - design.width)
    ridge = np.diag(np.array(penalised) * plan.penalty * attrition.n * given.weight)
    steps, start, trained = Steps(plan, row_filter, model, design), None, None
    if plan.solver:
        assert isinstance(model, Glm)
        setting = Setting(
            row_filter, scope.roster, attrition.n, given.outcome.mean, plan.seed, attrition.counts.min_cell
        )
        learner, trained = yield from train_openly(plan.solver, model, given.outcome.sd, setting)
        start = first_layer(learner, trained.theta)[0]
    fit, _ = yield from together(steps.fit(attrition.n, given.outcome, ridge, start), gather(given.checks))
    check_converged(fit, names, "The model", _cure(plan, fit))
    sums, meat = fit.point.details
    if plan.quick:
        fit, sums = _stepped(fit, sums)
    elif meat is None:
        meat = yield from steps.meat(fit.coefficients, inverse(fit.point.information, fit.active))
    everything, dispersion = _with_errors(plan, given, steps.reported, fit, sums, meat, ridge)

    kept = np.flatnonzero(fit.active[: design.width]).tolist()
    parameters = everything.take(np.flatnonzero(fit.active).tolist())
    shown = [place for place in kept if place or not model.absorbs_intercept]
    coefficients = replace(everything.take(shown), names=tuple(names[place] for place in shown))
    ancillary = replace(everything.take(everything.names[model.size :]), names=tuple(model.ancillary_names))
    aliased = [name for place, name in enumerate(design.names) if place not in kept]
    notes, last_step = [*given.notes], None
    if stopping_for(plan) == CHECKED:
        step = steps.reported[: model.size][fit.active] @ fit.step
        last_step = abs(float(step @ solve(parameters.covariance, step))) ** 0.5
        if trained is None:
            notes.append(quick_note(last_step, "the coefficients"))
        else:
            notes += [*trained.notes, *unconverged(last_step, "The model")]
    if aliased:
        notes.append(
            f"Dropped {listing(aliased, 20)}: aliased with earlier columns. That can also befall a "
            "product or a power of numbers far from zero, such as years. If so, use center()."
        )
    plain = Design(design.terms, kept=tuple(kept))
    return RegressionFit(
        coefficients=coefficients,
        design=plain,
        aliased=aliased,
        attrition=attrition,
        notes=[*notes, *everything.notes],
        model=structs.replace(model, design=plain, weights=None, own=None),
        parameters=parameters,
        ancillary=ancillary if ancillary.names else None,
        deviance=sums.deviance,
        dispersion=dispersion,
        last_step=last_step,
        history=trained.history if trained else [],
    )


def _stepped(fit: Solution, sums: Scores) -> tuple[Solution, Scores]:
    """Take a quick fit's last Newton step, and predict the deviance from the quadratic approximation."""
    information = fit.point.information
    fall = fit.step @ (2 * sums.score - sums.information @ fit.step)
    coefficients = solve(information, information @ fit.coefficients + fit.point.score, fit.active)
    return replace(fit, coefficients=coefficients), structs.replace(
        sums, deviance=sums.deviance - float(fall)
    )


def _cure(plan: RegressionOptions, fit: Solution) -> str:
    if plan.equations is not Glm:
        return "Merge or drop those terms, or use a ridge penalty."
    if fit.status == "stalled" and plan.link not in ("logit", "probit", "cloglog"):
        risks = (
            " For risk ratios, use family='poisson' with cov='robust'." if plan.family == "binomial" else ""
        )
        return f"Under the {plan.link} link its best fit may lie at the edge of the valid means.{risks}"
    return "Merge or drop those terms, or use firth=True or a ridge penalty."


def _with_errors(
    plan: RegressionOptions,
    given: _SetUp,
    reported: Floats,
    fit: Solution,
    sums: Scores,
    meat: ErrorSums,
    ridge: Floats,
) -> tuple[Estimates, float]:
    """The estimates, `reported` times the coefficients and named by index, and the dispersion."""
    model, names, values = given.model, range(len(reported)), reported @ fit.coefficients
    absorbed = fixed_effects.absorbed(model.own, given.attrition.counts)
    residual_df = sums.n - fit.active.sum() - absorbed
    if residual_df <= 0 and (plan.cov != "model" or model.has_dispersion):
        cure = "" if model.has_dispersion else " For a table of counts, give cov='model'."
        raise DataError(f"There are too few rows to estimate errors for {fit.active.sum()} columns.{cure}")
    dispersion = sums.pearson / residual_df if model.has_dispersion else 1.0
    information = sums.information
    if isinstance(meat, Meat):
        # Sites have applied the bread already, except in a quick fit.
        bread = reported @ inverse(information + ridge, fit.active) if plan.quick else reported
        return sandwich(names, values, meat, bread, cluster=plan.cluster), dispersion
    if isinstance(meat, SandwichSums):
        # Counts vary at least as the Poisson does. A 0/1 outcome varies less, and weights change the scale.
        least = float(plan.weights is None and given.continuous)
        inverted = inverse(information + ridge, fit.active)
        covariance, df = shrunk_sandwich(meat.products, meat.totals, inverted, residual_df, least)
        return Estimates.of(names, values, reported @ covariance @ reported.T, df), dispersion
    if plan.cov == "model" or meat is None:
        # The expected information is the bread too, unless it lacks the ridge on sites' own intercepts.
        expected = information if meat is None else meat
        information, meat = information if absorbed else expected, dispersion * expected
    found = sandwich(
        names, values, Meat(0 * sums.score, meat), reported @ inverse(information + ridge, fit.active)
    )
    if model.is_linear:
        found = replace(found, df=np.full(len(values), residual_df, float))
    return found, dispersion
