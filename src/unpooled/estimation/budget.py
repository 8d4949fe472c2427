"""Spending a private analysis's budget."""

import math
from dataclasses import dataclass

import numpy as np

from unpooled.engine.guarantee import Guarantee
from unpooled.engine.rounds import Analysis, ask
from unpooled.errors import DataError
from unpooled.estimation.attrition import Attrition, noisy_attrition
from unpooled.formula.values import Floats
from unpooled.queries.learning.training import ClientSampling
from unpooled.queries.private import Private
from unpooled.queries.private_statistics import ArmScores, Lengths, Mallows, Statistic
from unpooled.queries.scope import Scope


@dataclass(frozen=True)
class Budget:
    """A `portion` of a run's privacy budget, which is mu^2 in Gaussian differential privacy.

    Each release takes a share of the portion. Shares of mu^2 add, and the sites enforce their total.
    """

    scope: Scope
    portion: float = 1.0

    @property
    def guarantee(self) -> Guarantee:
        assert self.scope.privacy is not None
        return self.scope.privacy

    def part(self, share: float) -> "Budget":
        return Budget(self.scope, self.portion * share)

    def sigma(self, share: float = 1.0) -> float:
        """The standard deviation of the noise on a total, for a clipping norm of 1."""
        sites = len(self.scope.roster)
        surplus = sites / (self.guarantee.shares(sites) or sites)
        return math.sqrt(surplus / (self.portion * share)) / self.guarantee.mu

    def release(
        self,
        statistic: Statistic | None,
        share: float,
        clip: float = 1.0,
        client_sampling: ClientSampling = ClientSampling(),
    ) -> Analysis[Floats]:
        mu = self.guarantee.mu * math.sqrt(self.portion * share)
        shares = self.guarantee.shares(len(self.scope.roster))
        return ask(Private(self.scope.row_filter, statistic, clip, mu, shares, client_sampling))

    def release_square(self, statistic: Statistic, share: float, clip: float = 1.0) -> Analysis[Floats]:
        """Release a symmetric matrix, averaged with its transpose to halve off-diagonal noise variance."""
        flat = yield from self.release(statistic, share, clip)
        matrix = flat.reshape(math.isqrt(len(flat)), -1)
        return (matrix + matrix.T) / 2

    def longest(self, vectors: ArmScores | Mallows, share: float, edges: Floats) -> Analysis[float]:
        """A noisy maximum of the vectors' norms: the top of the last bin above 3 sigma, or 0 if none is."""
        counts = yield from self.release(Lengths(vectors, tuple(edges.tolist())), share)
        filled = np.flatnonzero(counts > 3 * self.sigma(share))
        return float(edges[min(filled[-1], len(edges) - 1)]) if len(filled) else 0.0

    def count_rows(self, share: float) -> Analysis[Attrition]:
        used, absent, unusable = yield from self.release(None, share)
        sigma, notes = self.sigma(share), []
        if unusable > 5 * sigma + 0.02 * used:
            raise DataError(
                f"About {unusable:,.0f} rows can't be used. They have a level that `levels` lacks, text in "
                f"place of a number, or an outcome or a treatment that is not 0/1 and has no bounds. Budget "
                f"was spent on this count."
            )
        if used < 3 * sigma:
            notes.append("The noise is as large as the number of rows, so this result says next to nothing.")
        return noisy_attrition(max(used, sigma, 1), max(absent + unusable, 0), len(self.scope.roster), notes)
