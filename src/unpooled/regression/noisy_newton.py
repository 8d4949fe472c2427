"""A private GLM: noisy Newton steps, with errors that allow for the noise."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from unpooled.engine.rounds import Analysis, done, together
from unpooled.estimation.budget import Budget
from unpooled.estimation.private_setup import Outcome, denoised, overhead, reach_of
from unpooled.formula.values import Floats
from unpooled.models.glm import Glm
from unpooled.numerics.families import LINKS
from unpooled.queries.private_statistics import Mallows

# Each step's share of the budget, and the least weight that it gets. Early steps only need to get near, so
# they are cheap and soon forgotten. Late ones are averaged. With many rows, more early ones cost little.
_EARLY = ((1, 1.0), (1, 0.8), (1, 0.7), (2, 0.65))
_LATE = ((4, 0.55), (5, 0.4), (5, 0.0), (5, 0.0), (5, 0.0))
_LONGEST_STEP = 1.5


@dataclass(frozen=True)
class PrivateFit:
    """A private GLM's fit. `shrinkage` is the expected norm of the bias from shrinking toward the start."""

    coefficients: Floats
    covariance: Floats
    dispersion: float
    shrinkage: float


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
    """Fit a GLM by Newton steps on noisy scores with Mallows weights, which bound each row's influence.

    The design is `copies` of a whitened one. A model for `predicting` stays shrunk toward `start` where noise
    dominates. Otherwise the shrinkage is undone, and the sandwich covariance includes the noise.
    """
    width = model.design.width
    binary = model.family == "binomial"
    linear = model.family == "gaussian"
    columns, small = width / copies, overhead(budget, n, width)
    of_meat, of_spread = 0.0 if predicting else 0.1 if robust else 0.03, 0.08 * (not binary)
    of_curvature = 0.08 if predicting else 0.12 + 0.08 * small
    of_tail = 0.04 * (not binary)
    of_score = 1 - of_meat - of_spread - of_curvature - of_tail
    early = [(share * small, gain) for share, gain in _EARLY] if small > 0.5 else [(0.3, 0.9)] * 7
    shares, least_gains = np.transpose([*early, *_LATE])
    usual = float(LINKS[model.link].mean(LINKS[model.link].predictor(np.array(outcome.mean))).slope)
    cap = 1.0 if linear else min(0.25 if binary else outcome.high, 4 * usual)
    # With many rows, clip less: the noise is then small beside the sampling error anyway.
    spare = n / budget.sigma(of_score) ** 2 / columns
    multiple = 3 * max(spare / 30, 1) ** 0.25
    room = 0.05 * spare * (usual if binary else multiple**-2)
    radius = math.sqrt(columns * max(min(room, room**0.3), 0.6))
    reach = max(radius, reach_of(columns))
    full = 1.0 if binary else outcome.high - outcome.low
    limit, dispersion, size = (full if binary else full / 2), 1.0, full / 6 if linear else 1.0

    def part(name: Literal["score", "spread", "curvature", "meat", "robust meat"], cut: float) -> Mallows:
        return Mallows(model, theta, name, radius, reach, cut)

    theta, noise, curvature, curvature_noise = start, 0.0, np.zeros((width, width)), 0.0
    tail = 0.0
    ridge = np.zeros((width, width)) if ridge is None else ridge
    for step_number, share in enumerate((shares / shares.sum()).tolist()):
        gain = max(share * shares.sum() / shares[: step_number + 1].sum(), least_gains[step_number])
        if step_number == len(early) and not binary:
            # Clipping a long tail would bias the mean, so the limit covers all of it that shows above noise.
            tail = full * math.sqrt(
                (yield from budget.longest(part("spread", full), of_tail, np.geomspace(4.0**-12, 1, 13)))
            )
            tail *= 2 if tail > 4.5 * math.sqrt(dispersion) else 1
            limit = min(max(limit, tail), full)
        score, seen, spread = yield from together(
            budget.release(part("score", limit), of_score * share),
            budget.release_square(part("curvature", cap), of_curvature * share),
            done(None) if binary else budget.release(part("spread", limit), of_spread * share),
        )
        curvature += gain * (seen * cap * radius * reach - curvature)
        curvature_noise = math.hypot(
            (1 - gain) * curvature_noise, gain * budget.sigma(of_curvature * share) * cap * radius * reach
        )
        noise = math.hypot((1 - gain) * noise, gain * budget.sigma(of_score * share) * limit * radius)
        # Whitening gives a prior guess at the information, which weighs more while the noise is large.
        expected = 0.9 * n * usual / copies * min(radius / math.sqrt(columns), 1)
        trust = 1 / (1 + curvature_noise**2 / width / (0.3 * expected) ** 2)
        level = max(expected + trust * (np.trace(curvature) / width - expected), expected / 10)
        values, vectors = denoised(curvature, curvature_noise, level)
        information = (vectors * values) @ vectors.T + ridge

        # Noisy steps would wander to where the loss is far from quadratic, so a prior holds them near the
        # start.
        prior = noise**2 / level / size**2 * (columns if predicting else 0.5)
        pull = score * limit * radius - ridge @ theta
        step = gain * np.linalg.solve(information + prior * np.eye(width), pull - prior * (theta - start))
        theta = theta + step / (1 if linear else max(float(np.linalg.norm(step)) / _LONGEST_STEP, 1))
        if spread is not None:
            dispersion = limit**2 * float(np.clip((spread[0] + budget.sigma(of_spread * share)) / n, 1e-3, 1))
            limit = min(max(multiple * math.sqrt(dispersion), tail), full)

    if predicting:
        bread = np.linalg.inv(information + prior * np.eye(width))
        return PrivateFit(theta, noise**2 * bread @ bread, dispersion, size * prior / (level + prior))
    bread = np.linalg.inv(information)
    theta = theta + prior * bread @ (theta - start)
    unit = (limit**2 if robust else cap * (dispersion if linear else 1)) * radius**2
    seen = unit * (
        yield from budget.release_square(part("robust meat", limit) if robust else part("meat", cap), of_meat)
    )
    meat = _shrunk_toward(
        seen, unit * budget.sigma(of_meat), (information - ridge) * (dispersion if linear else 1)
    )
    # Where noise swamps the information, the fit may not have converged, so inflate the variance.
    doubts = np.minimum(
        np.maximum(width * (curvature_noise / level) ** 2, (2 * curvature_noise / values) ** 2), 1
    )
    stretch = (vectors * np.sqrt(1.05 + doubts / 2)) @ vectors.T
    covariance = stretch @ bread @ (meat + noise**2 * np.eye(width)) @ bread @ stretch
    unseen = (vectors * (0.3 * doubts**2) ** 2 * (dispersion if linear else 1)) @ vectors.T
    short = (vectors * 0.2 * doubts) @ vectors.T @ (theta - start)
    return PrivateFit(theta, covariance + unseen + np.outer(short, short), dispersion, 0.0)


def _shrunk_toward(seen: Floats, sigma: float, guess: Floats) -> Floats:
    """A noisy matrix, shrunk toward a multiple of a guess at its shape. It errs on the large side."""
    width = len(seen)
    guess = guess * max(np.trace(seen) + sigma * math.sqrt(width), np.trace(guess) / 2) / np.trace(guess)
    keep = max(1 - width * (width + 1) / 2 * sigma**2 / float(((seen - guess) ** 2).sum() or 1), 0)
    values, vectors = np.linalg.eigh(guess + keep * (seen - guess))
    return np.asarray((vectors * np.maximum(values, 0)) @ vectors.T)
