"""A private GLM: noisy whitening, then noisy Newton steps, with errors that allow for the noise."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from unpooled.design.expressions import Expression
from unpooled.design.factors import Categorical, Numeric
from unpooled.design.matrices import Design, Layer
from unpooled.design.values import Floats
from unpooled.models.budget import Budget
from unpooled.models.flow import Flow
from unpooled.numerics.families import LINKS
from unpooled.queries.glm import Glm
from unpooled.queries.rounds import Analysis, done, together
from unpooled.queries.statistics import Columns, Mallows, Outer

# Early steps only need to get near, so they are cheap and soon forgotten. Later ones are averaged.
_SHARES = np.array([1, 1, 1, 2, 4, 5, 5, 5, 5])
_LEAST_GAINS = (1.0, 0.8, 0.7, 0.65, 0.55, 0.4, 0.0, 0.0, 0.0)
_LONGEST_STEP = 1.5


@dataclass(frozen=True)
class Outcome:
    """An outcome's public range, and its noisy mean."""

    low: float
    high: float
    mean: float


@dataclass(frozen=True)
class Whitened:
    """A design whose columns are roughly uncorrelated, of unit spread.

    `constant` is the coefficients of 1.
    """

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


def prepare(
    budget: Budget, design: Design, response: Expression, bounds: tuple[float, float]
) -> Analysis[tuple[Flow, Outcome, Whitened, Budget]]:
    """What a model needs before its fit, and the budget that is left for that."""
    flow = yield from budget.census(0.015)
    share = 0.16 * overhead(budget, flow.n, design.width)
    outcome, white = yield from together(
        noisy_mean(budget.part(share / 10), response, bounds, flow.n),
        whiten(budget.part(share), design, flow.n),
    )
    return flow, outcome, white, budget.part(0.985 - 1.1 * share)


def whiten(budget: Budget, design: Design, n: float) -> Analysis[Whitened]:
    """Centre, then even out the rows' directions (Tyler's iteration), which needs no clipping."""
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

    passes = int(np.clip(math.log2(max(n / budget.sigma(0.55) / width**1.5, 1)) + 1, 1, 5))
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
    # A column whose bounds were far too wide shows on the diagonal alone, where the rest would drown it.
    kept = np.maximum(keep, np.diag(1 - sigma**2 / np.maximum(np.diag(rest) ** 2, 1e-300)))
    values, vectors = np.linalg.eigh(level * np.eye(width) + kept * rest)
    return np.maximum(values, min(sigma, level / 3)), vectors


@dataclass(frozen=True)
class PrivateFit:
    """`shrinkage` is the length of the error to expect from shrinking toward the start."""

    coefficients: Floats
    covariance: Floats
    dispersion: float
    shrinkage: float


def overhead(budget: Budget, n: float, width: int) -> float:
    """What part of its usual share a side job needs.

    With many rows, a little noise is all that it can feel.
    """
    return float(np.clip(12 * budget.sigma() * width**1.5 / n, 0.3, 1))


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
    """The design is `copies` of a whitened one.

    A model for `predicting` is shrunk where it is mostly noise.
    """
    width, binary, linear = model.design.width, model.family == "binomial", model.family == "gaussian"
    columns, small = width / copies, overhead(budget, n, width)
    of_meat, of_spread = 0.0 if predicting else 0.1 if robust else 0.03, 0.08 * (not binary)
    of_curvature = 0.08 if predicting else 0.12 + 0.08 * small
    of_score, shares = 1 - of_meat - of_spread - of_curvature, _SHARES * np.where(_SHARES < 3, small, 1)
    usual = float(LINKS[model.link].mean(LINKS[model.link].predictor(np.array(outcome.mean))).slope)
    cap = 1.0 if linear else min(0.25 if binary else outcome.high, 4 * usual)
    # With rows to spare, cut less: the noise is then small beside the sampling error anyway.
    spare = n / budget.sigma(of_score) ** 2 / columns
    multiple = 3 * max(spare / 30, 1) ** 0.25
    room = 0.05 * spare * (usual if binary else multiple**-2)
    radius = math.sqrt(columns * max(min(room, room**0.3), 0.6))
    reach = max(radius, 1.8 * math.sqrt(columns))
    full = 1.0 if binary else outcome.high - outcome.low
    limit, dispersion, size = (full if binary else full / 2), 1.0, full / 6 if linear else 1.0

    def part(name: Literal["score", "spread", "curvature", "meat", "robust meat"], cut: float) -> Mallows:
        return Mallows(model, theta, name, radius, reach, cut)

    theta, noise, curvature, blur = start, 0.0, np.zeros((width, width)), 0.0
    ridge = np.zeros((width, width)) if ridge is None else ridge
    for step_number, share in enumerate((shares / shares.sum()).tolist()):
        gain = max(share * shares.sum() / shares[: step_number + 1].sum(), _LEAST_GAINS[step_number])
        score, seen, spread = yield from together(
            budget.release(part("score", limit), of_score * share),
            budget.release_square(part("curvature", cap), of_curvature * share),
            done(None) if binary else budget.release(part("spread", limit), of_spread * share),
        )
        curvature += gain * (seen * cap * radius * reach - curvature)
        blur = math.hypot((1 - gain) * blur, gain * budget.sigma(of_curvature * share) * cap * radius * reach)
        noise = math.hypot((1 - gain) * noise, gain * budget.sigma(of_score * share) * limit * radius)
        # Whitening tells roughly what the curvature is, which counts for much while its noise is large.
        expected = 0.9 * n * usual / copies * min(radius / math.sqrt(columns), 1)
        trust = 1 / (1 + blur**2 / width / (0.3 * expected) ** 2)
        level = max(expected + trust * (np.trace(curvature) / width - expected), expected / 10)
        values, vectors = _denoised(curvature, blur, level)
        information = (vectors * values) @ vectors.T + ridge

        # Noisy steps would wander to where the loss is far from quadratic, so a prior holds them near the
        # start.
        prior = noise**2 / level / size**2 * (columns if predicting else 0.5)
        pull = score * limit * radius - ridge @ theta
        step = gain * np.linalg.solve(information + prior * np.eye(width), pull - prior * (theta - start))
        theta = theta + step / (1 if linear else max(float(np.linalg.norm(step)) / _LONGEST_STEP, 1))
        if spread is not None:
            dispersion = limit**2 * float(np.clip((spread[0] + budget.sigma(of_spread * share)) / n, 1e-3, 1))
            limit = min(multiple * math.sqrt(dispersion), full)

    if predicting:
        bread = np.linalg.inv(information + prior * np.eye(width))
        return PrivateFit(theta, noise**2 * bread @ bread, dispersion, size * prior / (level + prior))
    bread = np.linalg.inv(information)
    theta = theta + prior * bread @ (theta - start)
    unit = (limit**2 if robust else cap * (dispersion if linear else 1)) * radius**2
    seen = unit * (
        yield from budget.release_square(part("robust meat", limit) if robust else part("meat", cap), of_meat)
    )
    meat = _toward(seen, unit * budget.sigma(of_meat), (information - ridge) * (dispersion if linear else 1))
    # Where the curvature is lost in noise, so is how far the steps fell short.
    doubt = min(width * (blur / level) ** 2, 1)
    covariance = (1.05 + doubt / 2) * bread @ (meat + noise**2 * np.eye(width)) @ bread
    shortfall = 0.3 * doubt**2 * (math.sqrt(dispersion) if linear else 1)
    return PrivateFit(theta, covariance + shortfall**2 * np.eye(width), dispersion, 0.0)


def _toward(seen: Floats, sigma: float, guess: Floats) -> Floats:
    """A noisy matrix, shrunk toward a multiple of a guess at its shape. It errs on the large side."""
    width = len(seen)
    guess = guess * max(np.trace(seen) + sigma * math.sqrt(width), np.trace(guess) / 2) / np.trace(guess)
    keep = max(1 - width * (width + 1) / 2 * sigma**2 / float(((seen - guess) ** 2).sum() or 1), 0)
    values, vectors = np.linalg.eigh(guess + keep * (seen - guess))
    return np.asarray((vectors * np.maximum(values, 0)) @ vectors.T)
