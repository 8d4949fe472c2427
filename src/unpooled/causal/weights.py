"""The federation weights P(site | x), by each method, and the choice among them."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from unpooled.causal import learning
from unpooled.causal.cohort import Cohort
from unpooled.causal.groups import AUTO_PARAMETERS, Roster
from unpooled.causal.nuisance import WEAK_RIDGE, Bread, Fitted, bread_of, stacked
from unpooled.design.matrices import Design, Layer, Products
from unpooled.design.values import Floats
from unpooled.errors import ConvergenceError, DataError, InputError
from unpooled.numerics import gaussians
from unpooled.numerics.linalg import solve
from unpooled.numerics.newton import CHECKED, NUISANCE, PRECISE, Point, newton
from unpooled.queries.learners import Membership
from unpooled.queries.membership import (
    MAX_COMPONENTS,
    Density,
    DensityLoss,
    DensitySums,
    FederationWeights,
    MembershipScore,
)
from unpooled.queries.rounds import Analysis, ask, attempt, gather
from unpooled.queries.schema import CrossProducts

# Squares and products are many, so their prior is tighter than the slopes'.
_PRODUCT_RIDGE = 4.0
_MAX_PRODUCTS = 1_000
_AUTO_DENSITY_SITES = 20
# Until the last step, this many rows for each parameter give a Hessian that is good enough.
_HESSIAN_ROWS = 200


@dataclass(frozen=True)
class Weights(Fitted[FederationWeights]):
    """`loss` estimates the log-loss of the site label in new rows."""

    method: str
    loss: float


def fit_weights(cohort: Cohort, roster: Roster, method: str) -> Analysis[Weights]:
    design = cohort.propensity_design
    if method == "auto":
        return (yield from _best(cohort, roster))
    if method == "membership":
        return (yield from _membership(cohort, roster, design, ridge=False))
    if method == "neural":
        hidden = yield from learning.features(cohort, Membership(design, roster.groups))
        return (yield from _membership(cohort, roster, hidden, ridge=True))
    if Products(design).width > _MAX_PRODUCTS:
        raise InputError(f"weights={method!r} has a limit of 43 covariate columns. Use weights='auto'.")
    if method == "quadratic":
        return (yield from _membership(cohort, roster, Products(design), ridge=True))
    return (yield from _densities(cohort, roster, mixture=method == "mixture"))


def _best(cohort: Cohort, roster: Roster) -> Analysis[Weights]:
    design, products = cohort.propensity_design, Products(cohort.propensity_design)
    candidates = {"membership": _membership(cohort, roster, design, ridge=True)}
    if design.width > 1 and products.width <= min(roster.allowance.min(), _MAX_PRODUCTS):
        if (len(roster.groups) - 1) * products.width <= AUTO_PARAMETERS and not cohort.plan.quick:
            candidates["quadratic"] = _membership(cohort, roster, products, ridge=True)
        if not cohort.discrete and len(roster.groups) <= _AUTO_DENSITY_SITES:
            candidates["density"] = _densities(cohort, roster, mixture=False)
    linear, *rivals = candidates.values()
    if cohort.candidate:
        return (yield from candidates.get(cohort.candidate, linear))
    fits = yield from gather([linear, *(attempt(each, ConvergenceError, DataError) for each in rivals)])
    return min((fit for fit in fits if isinstance(fit, Weights)), key=lambda fit: fit.loss)


def _membership(
    cohort: Cohort, roster: Roster, design: Design | Layer | Products, ridge: bool
) -> Analysis[Weights]:
    count, width = len(roster.groups), design.width

    def model(theta: Floats) -> FederationWeights:
        return FederationWeights(
            design, np.r_[np.zeros(width), theta].reshape(count, width), np.arange(count)
        )

    def evaluate(theta: Floats, likely_last: bool) -> Analysis[Point]:
        stride = 1 if likely_last else max(cohort.n // (_HESSIAN_ROWS * len(theta)), 1)
        sums = yield from ask(MembershipScore(cohort.sample, roster.groups, model(theta), stride))
        return Point(sums.loss, sums.score, sums.information, rough=stride > 1)

    start = np.zeros((count - 1, width))
    start[:, 0] = np.log(roster.sizes[1:] / roster.sizes[0])
    if cohort.plan.quick:
        start = yield from _discriminants(cohort, roster)
    averaging = cohort.plan.solver is not None and not isinstance(design, Layer)
    if averaging:
        logits = yield from learning.learn(cohort, Membership(design, roster.groups))
        start = logits[1:] - logits[0]
    extra = _PRODUCT_RIDGE if isinstance(design, Products) else WEAK_RIDGE
    precisions = np.where(np.arange(width) < cohort.propensity_design.width, WEAK_RIDGE, extra)
    # Shrinking toward the groups' mean, not the first group, makes the fit the same in any order of sites.
    penalty = np.kron(np.eye(count - 1) - 1 / count, np.diag(np.r_[0, precisions[1:]])) * ridge
    fit = yield from newton(
        evaluate,
        start.ravel(),
        CHECKED if averaging else cohort.stopping(NUISANCE if ridge else PRECISE),
        penalty,
    )
    if averaging and cohort.plan.weights != "auto":
        learning.check_trained(cohort, "The membership model", fit)
    if fit.status == "stalled":
        raise ConvergenceError("The membership model did not converge. Use weights='auto', or fewer terms.")

    # Leaving each row out costs, to first order, the effective number of parameters.
    bread, point, theta = bread_of(fit), fit.point, fit.coefficients
    loss = point.loss - float(theta @ penalty @ theta + fit.step @ point.score) / 2
    loss += np.trace(bread(point.information - penalty))
    method = {Products: "quadratic", Layer: "neural"}.get(type(design), "membership")
    whole = None if method == "neural" else stacked([np.zeros_like, bread], [width, start.size])
    return Weights(model(fit.coefficients), whole, method, loss)


def _discriminants(cohort: Cohort, roster: Roster) -> Analysis[Floats]:
    """Linear discriminant analysis, which comes near the membership model in one round."""
    design = cohort.propensity_design
    moments = np.array((yield [CrossProducts(sample, design) for sample in roster.samples]))
    means = moments[:, 0, 1:] / roster.sizes[:, None]
    within = moments.sum(axis=0)[1:, 1:] - (means.T * roster.sizes) @ means
    # One more row of unit spread keeps the slopes finite for a column that is constant within sites.
    slopes = solve((within + np.eye(len(within))) / cohort.n, means.T).T
    logits = np.c_[np.log(roster.sizes) - (slopes * means).sum(axis=1) / 2, slopes]
    return np.asarray(logits[1:] - logits[0])


def _densities(cohort: Cohort, roster: Roster, mixture: bool) -> Analysis[Weights]:
    design, products, groups = cohort.propensity_design, Products(cohort.propensity_design), roster.groups
    most = np.minimum(roster.allowance, roster.sizes // 3) // products.width
    components = np.clip(most, 1, MAX_COMPONENTS if mixture else 1).astype(int)
    components[len(groups.own) :] = 1
    queries = [
        Density(sample, design, int(count)) for sample, count in zip(roster.samples, components, strict=True)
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
    bread = stacked(
        [partial(_density_bread, fit) for fit in fits], [count * products.width for count in counts]
    )
    loss = np.nan
    if cohort.plan.weights in ("auto", "shared") and not cohort.candidate:
        peaks = np.array([gaussians.peak(each) for each in moments])
        loss = yield from ask(
            DensityLoss(cohort.sample, groups, model, peaks, moments[:, 0, 0], design.width - 1)
        )
    return Weights(model, bread, "mixture" if mixture else "density", loss)


def _density_bread(fit: DensitySums, right: Floats) -> Floats:
    blocks = [gaussians.information(each) for each in fit.moments]
    information = np.block([[a if a is b else np.zeros_like(a) for b in blocks] for a in blocks])
    return solve(information if fit.lost is None else information - fit.lost, right)


def uniform(design: Design) -> Weights:
    """The weights when there is one group: 1."""
    bread: Bread = np.zeros_like
    return Weights(
        FederationWeights(design, np.zeros((1, design.width)), np.zeros(1, int)), bread, "shared", 0.0
    )
