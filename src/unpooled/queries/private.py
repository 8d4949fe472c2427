"""The one query of a private analysis. Clipping and noise happen here, whatever is summed."""

import math
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar

import numpy as np
from msgspec import Meta

from unpooled.engine.guarantee import GuardedSelection, Positive
from unpooled.engine.releases import Cells, Releases
from unpooled.engine.rounds import Query
from unpooled.engine.rows import Rows
from unpooled.errors import PolicyError
from unpooled.formula.values import Floats
from unpooled.numerics import networks
from unpooled.privacy import noise
from unpooled.queries.learning.training import ClientSampling
from unpooled.queries.private_statistics import Statistic


def cost(queries: Iterable[Query[Any]]) -> float:
    """The squared mu that some queries spend."""
    return math.fsum(query.mu**2 for query in queries if isinstance(query, Private))


class Private(Query[Floats], frozen=True):
    """The Gaussian mechanism: a statistic's sum, with each unit's L2 norm at most `clip`, made `mu`-GDP.

    Without a statistic it counts the units used, missing and unusable. Each site adds one of `shares` equal
    parts of the noise's variance. With no shares, the coordinator adds it all.
    """

    releases: ClassVar[Releases] = Releases("clipped sums for a private analysis")
    statistic: Statistic | None
    clip: Positive
    mu: Positive
    shares: Annotated[int, Meta(ge=0)]
    client_sampling: ClientSampling = ClientSampling()

    def cells(self) -> list[Cells]:
        """None, since noise protects small cells."""
        return []

    @property
    def _sigma(self) -> float:
        return self.clip / self.mu / math.sqrt(self.shares or 1)

    def answer(self, rows: Rows) -> Floats:
        selection, spacing = rows.selection, noise.grid(self._sigma)
        assert isinstance(selection, GuardedSelection)
        adding = len(selection.sizes)
        if not self.client_sampling.is_full:
            # A site that was not invited still adds its share, so who was invited changes no guarantee.
            stays = self.client_sampling.stays(selection.keys)
            invited = self.client_sampling.invited(selection.keys)
            rows = rows.subset((stays & invited)[rows.site], passing=True)
            adding = int(stays.sum())
        total = self.clip * selection.tally if self.statistic is None else rows.sum(self.on_block)
        # Rounding to the grid, and floating point before it, could each raise the sensitivity.
        room = 1 - 1e-6 - math.sqrt(len(total)) * spacing / self.clip
        if room < 0.9:
            raise PolicyError("This noise is too great to be drawn on a fine grid. Raise epsilon.")
        # The sites of one process draw their shares as one.
        return noise.noised(room * total, self._sigma * math.sqrt(adding) * bool(self.shares), spacing) / room

    def on_block(self, rows: Rows) -> Floats:
        assert self.statistic is not None and isinstance(rows.selection, GuardedSelection)
        factors = self.statistic.factors(rows)
        norms = networks.norms(factors)
        if not (finite := np.isfinite(norms)).all():
            factors = [(np.where(finite[:, None], a, 0), np.where(finite[:, None], b, 0)) for a, b in factors]
        scales = np.where(finite, self.clip / np.maximum(norms, self.clip), 0)
        return networks.summed(factors, scales * rows.of(rows.selection.weights))

    def finish(self, total: Floats) -> Floats:
        return total if self.shares else noise.noised(total, self._sigma * 1.001, noise.grid(self._sigma))
