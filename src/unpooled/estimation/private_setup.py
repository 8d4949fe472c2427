"""What a private model needs before its fit: a noisy mean of its outcome, and whitened columns."""

import math
from dataclasses import dataclass

import numpy as np

from unpooled.engine.rounds import Analysis, done, together
from unpooled.estimation.attrition import Attrition
from unpooled.estimation.budget import Budget
from unpooled.estimation.public_design import PublicDesign, public_range
from unpooled.formula.expressions import Expression
from unpooled.formula.factors import Numeric
from unpooled.formula.matrices import Design, Layer
from unpooled.formula.values import Floats
from unpooled.queries.private_statistics import Bins, Columns, Outer

_MOST_STRETCH = 3.0


@dataclass(frozen=True)
class Outcome:
    """An outcome's public range, and its noisy mean."""

    low: float
    high: float
    mean: float


@dataclass(frozen=True)
class Whitened:
    """A design with roughly uncorrelated, unit-variance columns. Times `constant`, it is a column of ones."""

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


def noisy_offset(budget: Budget, offset: Expression, multiplies: bool) -> Analysis[float]:
    """The offset's typical size. It has no bounds, so this comes from a histogram."""
    edges = np.arange(-20, 20.1, 0.5)
    counts = yield from budget.release(Bins(offset, tuple(edges.tolist())), 1)
    weights = counts * (counts >= min(4 * budget.sigma(), counts.max()))
    middles = np.r_[edges - 0.25, 20.25]
    if multiplies:
        return math.log(np.average(np.exp(middles), weights=weights))
    return float(np.average(middles, weights=weights))


def overhead(budget: Budget, n: float, width: int) -> float:
    """The fraction, 0.3 to 1, of its usual budget that an auxiliary release needs. It falls as n grows."""
    return float(np.clip(12 * budget.sigma() * width**1.5 / n, 0.3, 1))


def reach_of(columns: float) -> float:
    """The norm beyond which a whitened row counts as an outlier, as one with a rare level may."""
    return max(1.8 * math.sqrt(columns), 3.0)


def prepare(
    budget: Budget, public: PublicDesign, response: Expression, family: str
) -> Analysis[tuple[Attrition, Outcome, Whitened, Budget]]:
    """The count, the outcome, the columns, and the budget that is left for the fit."""
    bounds = (0.0, 1.0) if family == "binomial" else public_range(budget.guarantee, response)
    attrition = yield from budget.count_rows(0.015)
    share = 0.16 * overhead(budget, attrition.n, public.design.width)
    outcome, white = yield from together(
        noisy_mean(budget.part(share / 10), response, bounds, attrition.n),
        whiten(budget.part(share), public, attrition.n),
    )
    return attrition, outcome, white, budget.part(0.985 - 1.1 * share)


def whiten(budget: Budget, public: PublicDesign, n: float) -> Analysis[Whitened]:
    """Centre the design, then whiten it by Tyler's M-estimator of scatter, which needs no clipping.

    Tyler's iteration would inflate a mostly constant column without limit. So an indicator's scaling is
    capped, and any other direction is halved once rows of large norm dominate it.
    """
    design, width = public.design, public.design.width
    if width == 1:
        return Whitened(Layer.of(design, np.eye(1)), np.ones(1))
    slopes = Design(design.terms, design.centres, design.scales, (design.kept or ())[1:])
    means = np.clip((yield from budget.release(Columns(slopes), 0.4, math.sqrt(width - 1))) / n, -1, 1)
    centring, reach = np.eye(width), reach_of(width)
    centring[0, 1:] = -means
    # A first guess: a number's bounds lie three standard deviations from its mean.
    transform = np.diag(np.r_[1, np.where(public.indicators[1:], np.maximum(1 - means**2, 0.4) ** -0.5, 3.0)])

    passes = int(np.clip(math.log2(max(n / budget.sigma(0.6) / width**1.5, 1)) + 1, 1, 6))
    for number in range(passes):
        columns = Columns(Layer.of(design, centring @ transform))
        share = 0.6 / passes / (1.4 if number else 1)
        signs, long = yield from together(
            budget.release_square(Outer(columns, beyond=0.0), share),
            budget.release_square(Outer(columns, beyond=reach), 0.4 * share)
            if number
            else done(0 * transform),
        )
        values, vectors = denoised(signs * width / n, budget.sigma(share) * width / n, 1.0)
        tails = ((long @ vectors) * vectors).sum(axis=0)
        overdone = (
            (tails > 2.5 * budget.sigma(0.4 * share)) & (tails > 0.5 * values * n / width) & (values < 1)
        )
        transform = (
            transform
            @ (vectors * np.where(overdone, 0.5, np.minimum(values**-0.5, _MOST_STRETCH)))
            @ vectors.T
        )
        transform *= np.linalg.norm(np.linalg.solve(transform, np.eye(width)[0]))
        jumps = 2 * np.linalg.norm(transform, axis=1)
        transform /= np.where(public.indicators, np.maximum(jumps / reach, 1), 1)[:, None]
    transform = centring @ transform
    return Whitened(Layer.of(design, transform), np.linalg.solve(transform, np.eye(width)[0]))


def denoised(matrix: Floats, sigma: float, level: float) -> tuple[Floats, Floats]:
    """The eigenvalues and vectors of a noisy matrix, after James-Stein shrinkage toward `level` times I."""
    width = len(matrix)
    rest = matrix - level * np.eye(width)
    keep = max(1 - width * (width + 1) / 2 * sigma**2 / max(float((rest**2).sum()), 1e-300), 0)
    # Far too wide bounds show in one diagonal entry, so each is shrunk no more than its own size warrants.
    kept = np.maximum(keep, np.diag(1 - sigma**2 / np.maximum(np.diag(rest) ** 2, 1e-300)))
    values, vectors = np.linalg.eigh(level * np.eye(width) + kept * rest)
    return np.maximum(values, min(sigma, level / 3)), vectors
