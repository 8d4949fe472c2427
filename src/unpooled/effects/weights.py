"""The federation weights P(site | x), by each method, and the choice among them."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from unpooled.effects import learning
from unpooled.effects.groups import AUTO_PARAMETERS, Roster
from unpooled.effects.nuisance import Bread, Fitted, bread_of, stacked
from unpooled.effects.prepared import Prepared
from unpooled.effects.site_terms import WEAK_RIDGE
from unpooled.engine.rounds import Analysis, ask, attempt, done
from unpooled.errors import ConvergenceError, DataError, InputError
from unpooled.estimation.fitting import stride_for
from unpooled.formula.matrices import Design, Layer, Products
from unpooled.formula.values import Floats
from unpooled.numerics import gaussians
from unpooled.numerics.linalg import inverse, solve
from unpooled.numerics.newton import CHECKED, NUISANCE, PRECISE, Point, Stopping, newton
from unpooled.numerics.steps import gather
from unpooled.queries.effects.membership import (
    MAX_COMPONENTS,
    Density,
    DensityLoss,
    DensitySums,
    FederationWeights,
    MembershipScore,
)
from unpooled.queries.learning.learners import Membership
from unpooled.queries.setup import CrossProducts

# Squares and products are many, so their prior is tighter than the slopes'.
_PRODUCT_RIDGE = 4.0
_MAX_PRODUCTS = 1_000
_AUTO_DENSITY_SITES = 20
# Until the last step, this many rows for each parameter give a Hessian that is good enough.
_HESSIAN_ROWS = 200
# Candidates' losses often differ by hundreds. If they differ by less than a few, either will do.
_RACING = Stopping(
    converged=100.0, separated=NUISANCE.separated, evaluations=NUISANCE.evaluations, rough=True
)
_CLOSE = replace(_RACING, converged=4.0)


@dataclass(frozen=True)
class Weights(Fitted[FederationWeights]):
    """Fitted federation weights. `loss` estimates the out-of-sample log-loss of the site label.

    `left` is the squared Newton decrement of an unfinished fit: a guide to how far its loss may yet fall.
    """

    method: str
    loss: float
    left: float = 0.0


def fit_weights(prepared: Prepared, roster: Roster, method: str) -> Analysis[Weights]:
    design = prepared.propensity_design
    if method == "auto":
        return (yield from _best(prepared, roster))
    if method == "membership":
        return (yield from _membership(prepared, roster, design, False, PRECISE))
    if method == "neural":
        hidden = yield from learning.features(prepared, Membership(design, roster.groups))
        return (yield from _membership(prepared, roster, hidden, True, NUISANCE))
    if Products(design).width > _MAX_PRODUCTS:
        raise InputError(f"weights={method!r} has a limit of 43 covariate columns. Use weights='auto'.")
    if method == "quadratic":
        return (yield from _membership(prepared, roster, Products(design), True, NUISANCE))
    return (yield from _densities(prepared, roster, mixture=method == "mixture"))


def _best(prepared: Prepared, roster: Roster) -> Analysis[Weights]:
    """The method of least estimated loss. Each is fitted roughly, and only the best to convergence."""
    design, products = prepared.propensity_design, Products(prepared.propensity_design)
    candidates = {"membership": _membership(prepared, roster, design, True, _RACING)}
    if design.width > 1 and products.width <= min(roster.allowance.min(), _MAX_PRODUCTS):
        if (len(roster.groups) - 1) * products.width <= AUTO_PARAMETERS and not prepared.plan.quick:
            candidates["quadratic"] = _membership(prepared, roster, products, True, _RACING)
        if not prepared.discrete and len(roster.groups) <= _AUTO_DENSITY_SITES:
            candidates["density"] = _densities(prepared, roster, mixture=False)
    linear, *others = candidates.values()
    if prepared.candidate:
        return (yield from candidates.get(prepared.candidate, linear))
    fits = yield from gather([linear, *(attempt(each, ConvergenceError, DataError) for each in others)])
    running = [fit for fit in fits if isinstance(fit, Weights)]
    for stopping in (_CLOSE, NUISANCE):
        best = min(running, key=lambda fit: fit.loss)
        running = [
            fit for fit in running if fit is best or (stopping == _CLOSE and fit.loss - fit.left < best.loss)
        ]
        running = yield from gather(
            _continue_fit(prepared, roster, fit, stopping if running[1:] else NUISANCE) for fit in running
        )
    return running[0]


def _continue_fit(prepared: Prepared, roster: Roster, fit: Weights, stopping: Stopping) -> Analysis[Weights]:
    if fit.left <= stopping.converged:
        return done(fit)
    return _membership(prepared, roster, fit.model.design, True, stopping, fit.model.coefficients[1:])


def _membership(
    prepared: Prepared,
    roster: Roster,
    design: Design | Layer | Products,
    ridge: bool,
    stopping: Stopping,
    start: Floats | None = None,
) -> Analysis[Weights]:
    count, width = len(roster.groups), design.width
    null = np.zeros((count - 1, width))
    null[:, 0] = np.log(roster.sizes[1:] / roster.sizes[0])
    ceiling = -1.05 * float(roster.sizes @ np.log(roster.sizes / roster.sizes.sum()))

    def model(theta: Floats) -> FederationWeights:
        return FederationWeights(
            design, np.r_[np.zeros(width), theta].reshape(count, width), np.arange(count)
        )

    def evaluate(theta: Floats, likely_last: bool) -> Analysis[Point]:
        exact = likely_last or prepared.attrition.counts.min_cell
        stride = 1 if exact else stride_for(prepared.n, _HESSIAN_ROWS * len(theta))
        sums = yield from ask(MembershipScore(prepared.row_filter, roster.groups, model(theta), stride))
        # Reject starting values from discriminant analysis that fit worse than the null model.
        astray = guessed and sums.loss > ceiling and np.array_equal(theta, first)
        return Point(np.inf if astray else sums.loss, sums.score, sums.information, rough=stride > 1)

    averaging = prepared.plan.solver is not None and not isinstance(design, Layer)
    guessed = start is None and not averaging and not prepared.plan.quick
    if averaging:
        logits = yield from learning.learn(prepared, Membership(design, roster.groups))
        start = logits[1:] - logits[0]
    elif start is None:
        start = yield from _discriminants(prepared, roster, design)
    first = start.ravel()
    extra = _PRODUCT_RIDGE if isinstance(design, Products) else WEAK_RIDGE
    precisions = np.where(np.arange(width) < prepared.propensity_design.width, WEAK_RIDGE, extra)
    # Shrinking toward the groups' mean, not the first group, makes the fit the same in any order of sites.
    penalty = np.kron(np.eye(count - 1) - 1 / count, np.diag(np.r_[0, precisions[1:]])) * ridge
    stopping = CHECKED if averaging else prepared.stopping(stopping)
    fit = yield from newton(evaluate, first, stopping, penalty, null.ravel())
    if averaging and prepared.plan.weights != "auto":
        learning.check_trained(prepared, "The membership model", fit)
    if fit.status == "stalled":
        raise ConvergenceError("The membership model did not converge. Use weights='auto', or fewer terms.")
    bread, point, theta = bread_of(fit), fit.point, fit.coefficients
    left = float(fit.step @ point.score)
    loss = point.loss - float(theta @ penalty @ theta + left) / 2
    # Leaving each row out costs, to first order, the effective number of parameters.
    if stopping != NUISANCE:
        loss += np.trace(bread(point.information - penalty))
    method = {Products: "quadratic", Layer: "neural"}.get(type(design), "membership")
    whole = (
        None
        if method == "neural" and prepared.plan.folds
        else stacked([np.zeros_like, bread], [width, start.size])
    )
    if point.rough:  # It has yet to be finished, however little is left.
        left = max(left, 1.0)
    return Weights(model(theta), whole, method, loss, left if stopping in (_RACING, _CLOSE) else 0.0)


def _discriminants(prepared: Prepared, roster: Roster, model: Design | Layer | Products) -> Analysis[Floats]:
    """Starting values for the membership model from linear or quadratic discriminant analysis."""
    design = prepared.propensity_design
    moments = np.array((yield [CrossProducts(row_filter, design) for row_filter in roster.row_filters]))
    if (
        isinstance(model, Products)
        and not prepared.discrete
        and not any(map(gaussians.is_degenerate, moments))
    ):
        logits = np.array([*map(gaussians.coefficients, moments)])
        return np.asarray(logits[1:] - logits[0])
    sizes = np.maximum(moments[:, 0, 0], 1)
    means = moments[:, 0, 1:] / sizes[:, None]
    within = moments.sum(axis=0)[1:, 1:] - (means.T * sizes) @ means
    # Adding the identity keeps the slopes finite for a column that is constant within sites.
    slopes = solve((within + np.eye(len(within))) / sizes.sum(), means.T).T
    logits = np.c_[
        np.log(sizes) - (slopes * means).sum(axis=1) / 2,
        slopes,
        np.zeros((len(sizes), model.width - design.width)),
    ]
    return np.asarray(logits[1:] - logits[0])


def _densities(prepared: Prepared, roster: Roster, mixture: bool) -> Analysis[Weights]:
    design, products, groups = prepared.propensity_design, Products(prepared.propensity_design), roster.groups
    most = np.minimum(roster.allowance, roster.sizes // 3) // products.width
    components = np.clip(most, 1, MAX_COMPONENTS if mixture else 1).astype(int)
    components[len(groups.own) :] = 1
    queries = [
        Density(row_filter, design, int(count))
        for row_filter, count in zip(roster.row_filters, components, strict=True)
    ]
    fits: list[DensitySums] = yield queries
    for name, fit in zip(groups.names, fits, strict=True):
        if gaussians.is_degenerate(fit.moments[0]):
            raise DataError(
                f"No Gaussian fits the covariates at site {name!r}: one is constant there, or follows from "
                "the others. Use weights='auto'."
            )

    moments = np.concatenate([fit.moments for fit in fits])
    counts = [len(fit.moments) for fit in fits]
    coefficients = np.array([gaussians.coefficients(each) for each in moments])
    model = FederationWeights(
        products, coefficients, np.repeat(np.arange(len(groups)), counts), generative=True
    )
    bread = stacked([*map(_density_bread, fits)], [count * products.width for count in counts])
    loss = np.nan
    if prepared.plan.weights in ("auto", "shared") and not prepared.candidate:
        peaks = np.array([gaussians.peak(each) for each in moments])
        loss = yield from ask(
            DensityLoss(prepared.row_filter, groups, model, peaks, moments[:, 0, 0], design.width - 1)
        )
    return Weights(model, bread, "mixture" if mixture else "density", loss)


def _density_bread(fit: DensitySums) -> Bread:
    @cache
    def inverted() -> Floats:
        blocks = [gaussians.information(each) for each in fit.moments]
        information = np.block([[a if a is b else np.zeros_like(a) for b in blocks] for a in blocks])
        return inverse(information if fit.lost is None else information - fit.lost)

    return lambda right: inverted() @ right


def uniform(design: Design) -> Weights:
    """The weights when there is one group: 1."""
    bread: Bread = np.zeros_like
    return Weights(
        FederationWeights(design, np.zeros((1, design.width)), np.zeros(1, int)), bread, "shared", 0.0
    )
