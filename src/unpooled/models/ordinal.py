"""Ordinal regression with proportional odds (McCullagh, 1980): logit P(Y <= j) = threshold_j - x'beta.

A positive coefficient favours higher levels. The fit keeps an intercept, which stands for minus the first
threshold, so the ancillary parameters are the other thresholds' distances from that one.
"""

from itertools import pairwise
from typing import ClassVar

import numpy as np

from unpooled.engine.releases import Cells
from unpooled.engine.rows import Rows
from unpooled.formula.values import Floats
from unpooled.models.equations import Equations, Marginal, Part, Terms
from unpooled.numerics.families import expit


class Ordinal(Equations, frozen=True):
    families: ClassVar[dict[str, tuple[str, ...]]] = {"ordinal": ("logit",)}
    ancillary_title: ClassVar[str] = "thresholds"
    absorbs_intercept: ClassVar[bool] = True

    @classmethod
    def outcome_role(cls, family: str) -> str:
        return "ordered"

    def terms(self, rows: Rows, eta: Floats, ancillary: Floats) -> Terms:
        """The log-likelihood of a level whose lower and upper thresholds, less eta, are l and u.

        With F the logistic distribution function, the level's probability is

        F(u) - F(l) = F(u) (1 - F(l)) (1 - exp(l - u)),

        so its log has three parts: in u, in l, and in their distance, which is free of eta.
        """
        level = rows.codes(self.category).astype(np.intp)
        cuts = np.r_[-np.inf, 0, ancillary, np.inf]
        gradients = np.eye(len(cuts))[:, 2:-1]
        upper, lower = cuts[level + 1] - eta, cuts[level] - eta
        over, under = expit(-upper), expit(lower)
        distance = np.diff(cuts)
        odds = 1 / np.expm1(distance)
        # Thresholds out of order make the loss NaN, and Newton's method then steps back.
        loss = np.logaddexp(0, -upper) + np.logaddexp(0, lower) - np.log(-np.expm1(-distance))[level]
        return Terms(
            loss,
            [
                Part(over, over * (1 - over), -1.0, gradients[level + 1]),
                Part(-under, under * (1 - under), -1.0, gradients[level]),
                Part(odds[level], (odds * (1 + odds))[level], 0.0, np.diff(gradients, axis=0)[level]),
            ],
        )

    def start(self, outcome: Marginal) -> Floats:
        """The fit with no covariate, whose thresholds are the logits of the cumulative proportions."""
        below = outcome.shares.cumsum()[:-1]
        thresholds = np.log(below / (1 - below))
        return np.r_[-thresholds[0], thresholds[1:] - thresholds[0]]  # type: ignore[no-any-return]

    def mean(self, eta: Floats, ancillary: Floats) -> Floats:
        return np.diff(expit(np.r_[0, ancillary] - eta[:, None]), prepend=0, append=1)

    def cells(self) -> list[Cells]:
        return [Cells(self.design, by=(self.outcome,))]

    @property
    def ancillary_names(self) -> list[str]:
        return [f"{low}|{high}" for low, high in pairwise(self.levels)]

    @property
    def reported(self) -> Floats:
        matrix = np.eye(len(self.levels) - 1)
        matrix[:, 0] = -1
        return matrix

    @property
    def ratio(self) -> str:
        return "Odds ratio"
