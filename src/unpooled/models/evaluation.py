"""Judging a risk model from sums: discrimination, calibration and loss."""

from dataclasses import dataclass

import numpy as np

from unpooled.design.values import Floats
from unpooled.errors import DataError
from unpooled.models.budget import Budget
from unpooled.queries.learners import Learner
from unpooled.queries.rounds import Analysis, Sample, ask
from unpooled.queries.statistics import Scored
from unpooled.queries.training import EDGE, ScoreSums, Scoring

_BINS, _PRIVATE_BINS = 4_000, 24


@dataclass(frozen=True)
class Metrics:
    """`calibration` has a row for each group by risk: its size, mean risk and share of events."""

    auc: float
    log_loss: float
    brier: float
    calibration: Floats


def score(sample: Sample, learner: Learner, theta: Floats) -> Analysis[ScoreSums]:
    return ask(Scoring(sample, learner, theta, _BINS))


def score_privately(budget: Budget, learner: Learner, theta: Floats) -> Analysis[ScoreSums]:
    """One noisy histogram. Every figure follows from it, with each row at the middle of its bin."""
    counts = (yield from budget.release(Scored(learner, theta, _PRIVATE_BINS), 1)).reshape(2, -1)
    # Bins in the tails that hold only noise would swamp the loss.
    filled = np.flatnonzero(counts.sum(axis=0) > 3 * budget.sigma() * 2**0.5)
    if len(filled):
        counts[:, : max(filled[0] - 1, 0)] = counts[:, filled[-1] + 2 :] = 0
    risks = 1 / (1 + np.exp(EDGE - (np.arange(_PRIVATE_BINS) + 0.5) * 2 * EDGE / _PRIVATE_BINS))
    loss, brier = (
        -(counts * np.log([1 - risks, risks])).sum(),
        (counts * np.array([risks, 1 - risks]) ** 2).sum(),
    )
    return ScoreSums(counts, risks * counts.sum(axis=0), max(float(loss), 0), max(float(brier), 0))


def metrics(sums: ScoreSums, least: float = 0) -> Metrics:
    """Calibration groups are near tenths, or larger if they would have under `least` rows."""
    (without, events), sizes = sums.counts, sums.counts.sum(axis=0)
    if min(without.sum(), events.sum()) <= 0:
        raise DataError("Judging a model needs rows with the event, and rows without it.")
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
