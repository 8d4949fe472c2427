"""A GLM under differential privacy: noisy whitening, then noisy Newton steps, with errors that allow for both."""

import math
from dataclasses import dataclass

import numpy as np

from unpooled.design.expressions import Expression
from unpooled.design.factors import Categorical, Numeric
from unpooled.design.matrices import Design, Layer
from unpooled.design.values import Floats
from unpooled.models.budget import Budget
from unpooled.numerics.families import LINKS
from unpooled.queries.glm import Glm
from unpooled.queries.rounds import Analysis, done, together
from unpooled.queries.statistics import Columns, Mallows, Outer

# Early steps only need to get near, so they are cheap and soon forgotten. Later ones are averaged.
_SHARES = np.array([1, 1, 1, 2, 3, 4, 4, 4, 4]) / 24
_GAINS = (1.0, 0.8, 0.7, 0.65, 0.55, 0.45, 0.32, 0.25, 0.2)
_LONGEST_STEP = 1.5


@dataclass(frozen=True)
class Outcome:
    """An outcome's public range, and its noisy mean."""

    low: float
    high: float
    mean: float


@dataclass(frozen=True)
class Whitened:
    """A design whose columns are roughly uncorrelated, of unit spread. `constant` is the coefficients of 1."""

    layer: Layer
    constant: Floats


def noisy_mean(
    budget: Budget, expression: Expression, bounds: tuple[float, float], n: float
) -> Analysis[Outcome]:
    (low, high), half = bounds, (bounds[1] - bounds[0]) / 2 or 1.0
    design = Design(((Numeric("value", expression),),), (low + half,), (half,))
    (total,) = yield from budget.release(Columns(design), 1)
    edge = 1 - min(budget.sigma() / n, 0.5)
    return Outcome(low, high, low + half * (1 + float(np.clip(total / n, -edge, edge))))


def whiten(budget: Budget, design: Design, n: float) -> Analysis[Whitened]:
    """Centre, then even out the rows' directions (Tyler's iteration), whose sensitivity no bound can inflate."""
    width = design.width
    if width == 1:
        return Whitened(Layer.of(design, np.eye(1)), np.ones(1))
    slopes = Design(design.terms, design.centres, design.scales, (design.kept or ())[1:])
    means = np.clip((yield from budget.release(Columns(slopes), 0.45, math.sqrt(width - 1))) / n, -1, 1)
    # A first guess: bounds lie three deviations out, unless the column looks like an indicator.
    indicator = [
        all(isinstance(factor, Categorical) for factor in term)
        for term in design.terms
        for _ in range(Design((term,)).width)
    ] | (np.isclose(design.centres, 0.5) & np.isclose(design.scales, 0.5))
    scales = np.where(indicator[list(slopes.kept or ())], np.maximum(1 - means**2, 0.2) ** -0.5, 3.0)
    transform = np.diag(np.r_[1, scales])
    transform[0, 1:] = -means * scales

    passes = int(np.clip(math.log2(max(n / budget.sigma(0.55) / width**1.5, 1)) - 1, 1, 5))
    for _ in range(passes):
        signs = yield from budget.release_square(
            Outer(Columns(Layer.of(design, transform)), signs=True), 0.55 / passes
        )
        values, vectors = _denoised(signs * width / n, budget.sigma(0.55 / passes) * width / n, 1.0)
        transform = transform @ (vectors / np.sqrt(np.maximum(values, 0.02))) @ vectors.T
    constant = np.linalg.solve(transform, np.eye(width)[0])
    length = np.linalg.norm(constant)
    return Whitened(Layer.of(design, transform * length), constant / length)


def _denoised(matrix: Floats, sigma: float, level: float) -> tuple[Floats, Floats]:
    """Eigenvalues and vectors, after shrinking toward `level` by as much as is noise (James and Stein)."""
    width = len(matrix)
    rest = matrix - level * np.eye(width)
    keep = max(1 - width * (width + 1) / 2 * sigma**2 / max(float((rest**2).sum()), 1e-300), 0)
    values, vectors = np.linalg.eigh(level * np.eye(width) + keep * rest)
    return np.maximum(values, min(sigma * math.sqrt(width), level / 2)), vectors


@dataclass(frozen=True)
class PrivateFit:
    coefficients: Floats
    covariance: Floats
    dispersion: float


def fit_private(
    budget: Budget,
    model: Glm,
    start: Floats,
    n: float,
    outcome: Outcome,
    *,
    ridge: Floats | None = None,
    robust: bool = False,
    predicting: bool = False,
    copies: int = 1,
) -> Analysis[PrivateFit]:
    """The design is `copies` of a whitened one. A model for `predicting` is shrunk where it is mostly noise."""
    width, binary, linear = model.design.width, model.family == "binomial", model.family == "gaussian"
    of_meat, of_spread, of_curvature = 0.1 * robust, 0.06 * (not binary), 0.1 if predicting else 0.2
    of_score = 1 - of_meat - of_spread - of_curvature
    usual = float(LINKS[model.link].mean(LINKS[model.link].predictor(np.array(outcome.mean))).slope)
    cap = 1.0 if linear else min(0.25 if binary else outcome.high, 4 * usual)
    # With rows to spare, cut less: the noise is then small beside the sampling error anyway.
    spare = n / budget.sigma(of_score) ** 2 / (width / copies)
    multiple = float(np.clip(math.sqrt(0.3 * spare), 4, 1e3))
    radius = math.sqrt(width / copies * max(0.1 * spare * (usual if binary else multiple**-2), 1))
    full = 1.0 if binary else outcome.high - outcome.low
    limit, dispersion = full if binary else full / 2, 1.0

    theta, noise, curvature, blur = start, 0.0, np.zeros((width, width)), 0.0
    ridge = np.zeros((width, width)) if ridge is None else ridge
    for share, gain in zip(_SHARES.tolist(), _GAINS, strict=True):
        score, seen, spread = yield from together(
            budget.release(Mallows(model, theta, "score", radius, limit), of_score * share),
            budget.release_square(Mallows(model, theta, "curvature", radius, cap), of_curvature * share),
            done(None)
            if binary
            else budget.release(Mallows(model, theta, "spread", radius, limit), of_spread * share),
        )
        curvature += gain * (seen * cap * radius**2 - curvature)
        blur = math.hypot((1 - gain) * blur, gain * budget.sigma(of_curvature * share) * cap * radius**2)
        noise = math.hypot((1 - gain) * noise, gain * budget.sigma(of_score * share) * limit * radius)
        # Whitening tells roughly what the curvature is, which counts for much while its noise is large.
        expected = 0.7 * n * usual / copies
        trust = 1 / (1 + blur**2 / width / (0.3 * expected) ** 2)
        level = max(expected + trust * (np.trace(curvature) / width - expected), expected / 10)
        values, vectors = _denoised(curvature, blur, level)
        information = (vectors * values) @ vectors.T + ridge

        # Noisy steps would wander to where the loss is far from quadratic, so a prior holds them near the start.
        prior = (
            0.0 if linear and not predicting else noise**2 / level * (width / copies if predicting else 0.5)
        )
        prior /= (full / 6) ** 2 if linear else 1.0
        pull = score * limit * radius - ridge @ theta
        step = gain * np.linalg.solve(information + prior * np.eye(width), pull - prior * (theta - start))
        theta = theta + step / (1 if linear else max(float(np.linalg.norm(step)) / _LONGEST_STEP, 1))
        if spread is not None:
            dispersion = limit**2 * float(np.clip((spread[0] + budget.sigma(of_spread * share)) / n, 1e-3, 1))
            limit = min(multiple * math.sqrt(dispersion), full)

    bread = np.linalg.inv(information)
    if not predicting:
        theta = theta + prior * bread @ (theta - start)
    meat = (information - ridge) * (dispersion if linear else 1.0)
    if robust:
        seen = yield from budget.release_square(Mallows(model, theta, "meat", radius, limit), of_meat)
        seen, sigma = seen * (limit * radius) ** 2, budget.sigma(of_meat) * (limit * radius) ** 2
        values, vectors = _denoised(seen, sigma, max(np.trace(seen) / width, np.trace(meat) / width / 2))
        meat = (vectors * values) @ vectors.T
    # The bread is itself noisy, and an interval is hurt more by too small an error than helped by too large a one.
    doubt = 1 + min(2 * width * (blur / level) ** 2, 0.8)
    return PrivateFit(theta, doubt * bread @ (meat + noise**2 * np.eye(width)) @ bread, dispersion)
