"""Evaluating a risk model from sums: discrimination, calibration and loss."""

import math
from dataclasses import dataclass

import numpy as np

from unpooled.engine.rounds import Analysis, RowFilter, ask
from unpooled.errors import DataError
from unpooled.estimation.budget import Budget
from unpooled.formula.values import Floats
from unpooled.numerics.families import expit
from unpooled.queries.learning.learners import Learner
from unpooled.queries.learning.training import EDGE, ScoreSums, Scoring
from unpooled.queries.private_statistics import Scored

_BINS = 4_000


@dataclass(frozen=True)
class Metrics:
    """A model's performance. `calibration` has each risk group's size, mean risk and share of events."""

    auc: float
    log_loss: float
    brier: float
    calibration: Floats


def score(row_filter: RowFilter, learner: Learner, theta: Floats) -> Analysis[ScoreSums]:
    return ask(Scoring(row_filter, learner, theta, _BINS))


def score_privately(budget: Budget, learner: Learner, theta: Floats) -> Analysis[tuple[ScoreSums, float]]:
    """A coarse histogram finds the scores' range, and every figure follows from a finer one within it.

    Also gives the standard error that the noise adds to the AUC.
    """
    coarse = np.linspace(-EDGE, EDGE, 33)
    rough = yield from budget.release(Scored(learner, theta, tuple(coarse[1:-1].tolist())), 0.15)
    sizes = rough.reshape(2, -1).sum(axis=0)
    filled = np.flatnonzero(sizes >= min(4.5 * budget.sigma(0.15), sizes.max()))
    bins = int(np.clip(math.sqrt(max(sizes[filled].sum(), 1) / budget.sigma()), 8, 200))
    edges = np.linspace(max(coarse[filled[0]] - 0.5, -EDGE), coarse[filled[-1] + 1] + 0.5, bins + 1)
    counts = (yield from budget.release(Scored(learner, theta, tuple(edges[1:-1].tolist())), 0.85)).reshape(
        2, -1
    )

    risks = 1 / (1 + np.exp(-(edges[1:] + edges[:-1]) / 2))
    loss = -(counts * np.log([1 - risks, risks])).sum()
    brier = (counts * np.array([risks, 1 - risks]) ** 2).sum()
    totals = np.maximum(counts.sum(axis=1, keepdims=True), budget.sigma())
    ranks = (np.cumsum(counts, axis=1) - counts / 2) / totals
    slopes = (ranks[::-1] - (ranks[::-1] * counts).sum(axis=1, keepdims=True) / totals) / totals
    sums = ScoreSums(counts, risks * counts.sum(axis=0), max(float(loss), 0), max(float(brier), 0))
    return sums, budget.sigma(0.85) * float(np.linalg.norm(slopes))


def recalibration(
    budget: Budget, learner: Learner, theta: Floats, n: float, level: float
) -> Analysis[tuple[float, float]]:
    """Logistic recalibration: an intercept and slope for a model's log-odds, from a noisy histogram.

    A prior pulls the mean log-odds toward `level`, and the slope toward a half.
    """
    edges = level + np.linspace(-EDGE, EDGE, 17)
    counts = (yield from budget.release(Scored(learner, theta, tuple(edges[1:-1].tolist())), 1)).reshape(
        2, -1
    )
    sizes = counts.sum(axis=0)
    seen = sizes >= min(3 * budget.sigma(), sizes.max())
    middles = ((edges[1:] + edges[:-1]) / 2)[seen]
    centre = float(np.average(middles, weights=sizes[seen]))
    x, guess = np.c_[np.ones(len(middles)), middles - centre], np.array([level, 0.5])
    line, prior = guess, np.diag([1.0, 1.0]) * (1 + 4 * budget.sigma() ** 2 / n * len(middles))
    for _ in range(30):
        risks = expit(x @ line)
        information = (x.T * sizes[seen] * risks * (1 - risks)) @ x + prior
        line = line + 0.5 * np.linalg.solve(
            information, (counts[1, seen] - sizes[seen] * risks) @ x - prior @ (line - guess)
        )
    factor = float(np.clip(line[1], 0.1, 3))
    return float(line[0] - factor * centre), factor


def metrics(sums: ScoreSums, least: float = 0) -> Metrics:
    """The AUC, losses and calibration by deciles of risk, or by larger groups of at least `least` rows."""
    (without, events), sizes = sums.counts, sums.counts.sum(axis=0)
    if min(without.sum(), events.sum()) <= 0:
        raise DataError(
            "Judging a model needs rows with the event, and rows without it. Noise can hide a few."
        )
    auc = events @ (np.cumsum(without) - without / 2) / (without.sum() * events.sum())
    n, groups, running = sizes.sum(), [], np.zeros(3)
    for cell in np.c_[sizes, sums.risks, events][sizes != 0]:
        running = running + cell
        if running[0] >= max(n // 10, least, 1):
            groups.append(running)
            running = np.zeros(3)
    table = np.array(groups or [np.zeros(3)])
    table[-1] += running
    table[:, 1:] = np.clip(table[:, 1:] / table[:, :1], 0, 1)
    return Metrics(float(np.clip(auc, 0, 1)), sums.log_loss / n, sums.brier / n, table)
