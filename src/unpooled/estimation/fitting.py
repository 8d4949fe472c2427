"""Fitting a regression by Newton's method on summed scores, and what any regression finds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from unpooled.engine.rounds import Analysis, RowFilter, ask
from unpooled.errors import ConvergenceError, DataError, SeparationError, check_choice, listing
from unpooled.estimation.attrition import Attrition
from unpooled.estimation.estimates import Estimates, HasEstimates
from unpooled.formula.expressions import Expression
from unpooled.formula.matrices import Design
from unpooled.formula.values import Floats
from unpooled.models.equations import Equations, Marginal
from unpooled.models.glm import Glm
from unpooled.numerics.linalg import independent, solve
from unpooled.numerics.newton import NUISANCE, PRECISE, Point, Solution, Stopping, newton
from unpooled.queries.glm_steps import GlmStart, Quadratic
from unpooled.queries.regression import score_point

# Rows per parameter in the sites' starting fits. More would save no round.
_START_ROWS = 1000
_MAX_LOCAL_FITS = 50


@dataclass(frozen=True)
class Regression(HasEstimates):
    """A fitted regression. `coefficients` are for the uncentred `design`, without its `aliased` columns."""

    coefficients: Estimates
    design: Design
    aliased: list[str]
    attrition: Attrition
    notes: list[str]


@dataclass(frozen=True)
class RegressionFit(Regression):
    """A fitted regression that can predict.

    `parameters` are in the form that `model` predicts from, and `coefficients` and `ancillary` as reported.
    """

    model: Equations
    parameters: Estimates
    ancillary: Estimates | None
    deviance: float | None
    dispersion: float
    last_step: float | None
    history: list[dict[str, float]]


def covariance_kind(asked: str, cluster: Expression | None, robust: bool) -> str:
    """The covariance type: "cluster" with clusters, else the one `asked`, else a default set by `robust`."""
    if cluster is not None:
        return "cluster"
    check_choice("Without cluster=, cov", asked or "model", ("model", "robust"))
    return asked or ("robust" if robust else "model")


def check_same_columns(imputed: Sequence[Regression]) -> None:
    if any(each.aliased != imputed[0].aliased for each in imputed):
        raise DataError("A column is aliased in some imputations and not in others. Merge its rare levels.")


def stride_for(n: int, enough: int) -> int:
    return max(n // enough, 1)


def approximate(
    row_filter: RowFilter, model: Glm, n: int, mean: float, stopping: Stopping
) -> Analysis[Quadratic]:
    """A quadratic approximation to the loss, in one round, from which Newton's method starts."""
    stride = stride_for(n, _START_ROWS * model.design.width) if stopping.converged else 1
    return ask(GlmStart(row_filter, replace(model, own=None), mean, n // _MAX_LOCAL_FITS, stride))


def fit_glm(
    row_filter: RowFilter,
    model: Glm,
    n: int,
    mean: float,
    stopping: Stopping,
    penalty: Floats | None = None,
    evaluate: Callable[[Floats, bool], Analysis[Point]] | None = None,
    start: Floats | None = None,
    rough: Quadratic | None = None,
) -> Analysis[Solution]:
    """Fit a GLM by Newton's method. `n` and the outcome's `mean` affect only the starting values."""
    evaluate = evaluate or (lambda theta, _: score_point(row_filter, model, theta))
    if start is not None:
        return (yield from newton(evaluate, start, stopping, penalty))
    rough = rough or (yield from approximate(row_filter, model, n, mean, stopping))
    # The quadratic is exact for a linear model, and a nuisance fit needs no deviance.
    if model.is_linear and model.own is None and stopping in (NUISANCE, PRECISE):
        information = rough.information + (0 if penalty is None else penalty)
        active, nothing = independent(information), np.zeros(model.design.width)
        return Solution(
            solve(information, rough.target, active),
            Point(np.nan, nothing, information),
            nothing,
            active,
            "converged",
        )
    null = null_start(model, Marginal(mean, 0.0, np.empty(0)))
    start = null
    if np.isfinite(rough.information).all() and np.isfinite(rough.target).all():
        start = solve(rough.information + (0 if penalty is None else penalty), rough.target)
    return (yield from newton(evaluate, start, stopping, penalty, fallback=null))


def null_start(model: Equations, outcome: Marginal) -> Floats:
    """The parameters of the model with no covariate."""
    theta, start = np.zeros(model.size), model.start(outcome)
    theta[0], theta[model.design.width :] = start[0], start[1:]
    return theta


def quick_note(last_step: float, subject: str) -> str:
    note = f"quick=True stopped early. Its last step moved {subject} by {last_step:.2g} standard errors"
    if last_step < 1:
        return f"{note}, and what remains is usually much less."
    return f"{note}, so the result may be well off. Run it without quick before you rely on it."


def check_converged(fit: Solution, names: Sequence[str], subject: str, cure: str) -> None:
    """Name separation or non-convergence. Separated columns are those whose steps never shrink."""
    if fit.status == "separated":
        reach = np.abs(fit.step)
        growing = (reach > 1e-3 * reach.max()) | (reach > 1e-3 * np.abs(fit.coefficients))
        terms = [name for name, grows in zip(names, growing, strict=False) if grows]
        terms = [name for name in terms if name != "Intercept"] or terms
        raise SeparationError(
            f"{subject} shows separation: some rows are predicted perfectly by {listing(terms)}, "
            f"so no finite coefficients are best. {cure}"
        )
    if fit.status == "stalled":
        raise ConvergenceError(f"{subject} did not converge. {cure}")
