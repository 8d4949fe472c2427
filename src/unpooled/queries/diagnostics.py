"""Queries about overlap and balance. They read no outcome."""

from typing import ClassVar

import numpy as np

from unpooled.design.matrices import Design, Groups
from unpooled.design.values import Floats
from unpooled.queries.effects import Estimator
from unpooled.queries.predictions import Propensity
from unpooled.queries.rounds import Query
from unpooled.queries.rows import Rows
from unpooled.queries.sums import Sums


class OverlapSums(Sums, frozen=True):
    """Pairs are control, then treated.

    `unsupported` is the target's weight where an arm's chance is below its floor. `inverse_variance` sums
    1 / (e (1 - e)), and `local` does so for each group under its own model. `moments` sums each column, raw
    and weighted, and its square, by arm.
    """

    kept: int
    target: float
    unsupported: Floats
    weights: Floats
    squared_weights: Floats
    inverse_variance: float
    local: Floats
    moments: Floats


class Overlap(Query[OverlapSums], frozen=True):
    words: ClassVar[str] = "sums that check overlap and balance"
    estimator: Estimator
    groups: Groups
    local: Propensity | None
    floors: tuple[float, float]
    balance: Design

    def on_block(self, rows: Rows) -> OverlapSums:
        weighting, groups, trim = self.estimator.weighting(rows), self.groups, self.estimator.trim
        group, x = rows.group(groups), rows.matrix(self.balance)
        own = weighting.chances[1] if self.local is None else self.local.predict(rows).propensity
        arms, weights = weighting.arms, weighting.weights
        return OverlapSums(
            kept=int((weighting.chances.min(axis=0) >= trim).sum()),
            target=float(weighting.target.sum()),
            unsupported=(weighting.chances < np.array(self.floors)[:, None]) @ weighting.target,
            weights=weights.sum(axis=1),
            squared_weights=(weights**2).sum(axis=1),
            inverse_variance=float((1 / weighting.chances.prod(axis=0)).sum()),
            local=np.asarray(np.bincount(group, 1 / np.maximum(own * (1 - own), 1e-12), len(groups)), float),
            moments=np.array([arms @ x, weights @ x, arms @ x**2]),
        )
