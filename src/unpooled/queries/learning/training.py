"""Queries for federated averaging, and for evaluating a model. A unit is a site, which may be one row."""

from collections.abc import Iterator
from typing import Annotated, ClassVar

import numpy as np
from msgspec import Meta

from unpooled.engine.releases import Cells, Releases
from unpooled.engine.rounds import Query
from unpooled.engine.rows import BLOCK, Rows
from unpooled.engine.sums import Sums
from unpooled.formula.expressions import Record
from unpooled.formula.values import Floats, Mask
from unpooled.models.glm import Glm
from unpooled.numerics import draws, networks
from unpooled.numerics.families import LINKS
from unpooled.queries.learning.learners import Learner, Membership

MAX_LOCAL_STEPS = 1_000
_WHOLE = 1 << 25
# Scores fall in evenly spaced bins of log-odds, whose ends take all beyond.
EDGE = 8.0


class ClientSampling(Record, frozen=True, tag="Turnout"):
    """Who takes part in a round. `dropout` is the simulated chance of leaving, without and with the event."""

    participation: float = 1.0
    dropout: tuple[float, float] = (0.0, 0.0)
    seed: Annotated[int, Meta(ge=0)] = 0
    round: Annotated[int, Meta(ge=0)] = 0

    @property
    def is_full(self) -> bool:
        return self.participation >= 1 and not any(self.dropout)

    def invited(self, keys: draws.Keys) -> Mask:
        return draws.uniform(keys, self.seed, 2 * self.round) < self.participation

    def stays(self, keys: draws.Keys, events: Floats | float = 0.0) -> Mask:
        chance = self.dropout[0] + (self.dropout[1] - self.dropout[0]) * events
        return np.asarray(draws.uniform(keys, self.seed, 2 * self.round + 1) >= chance)

    def surely_reports(self, keys: draws.Keys) -> Mask:
        """Who is invited and stays whatever their outcomes, which every party can work out."""
        return self.invited(keys) & self.stays(keys) & self.stays(keys, 1.0)


class UpdateSums(Sums, frozen=True):
    """Over the units that reported: their updates weighted by rows, and how many were `within` the clip."""

    update: Floats
    n: int
    units: int
    within: int
    loss: float
    outcomes: float


class Update(Query[UpdateSums], frozen=True):
    """A unit's update is the mean gradient over its local steps of SGD, clipped to a norm of `clip`.

    With `masked`, the units of this process are summed by secure aggregation that survives drop-outs.
    """

    releases: ClassVar[Releases] = Releases("summed steps of a model's training")
    tentative: ClassVar[bool] = True
    learner: Learner
    theta: Floats
    client_sampling: ClientSampling
    steps: Annotated[int, Meta(ge=1, le=MAX_LOCAL_STEPS)] = 1
    batch: Annotated[int, Meta(ge=1)] | None = None
    rate: float = 0.0
    clip: float | None = None
    masked: bool = False

    def cells(self) -> list[Cells]:
        return [Cells(self.learner)]

    @property
    def parameters(self) -> int:
        """The parameters to count. For site membership, those of one site's output."""
        learner = self.learner
        return learner.widths[-2] if isinstance(learner.target, Membership) else learner.size

    def answer(self, rows: Rows) -> UpdateSums:
        selection, invited = rows.selection, rows
        if not self.client_sampling.is_full:
            called = self.client_sampling.invited(selection.keys)
            events = (
                np.bincount(rows.site, self._outcomes(rows), len(called))
                if self._dropout_is_informative
                else 0.0
            )
            stays = self.client_sampling.stays(
                selection.keys, np.clip(events / np.maximum(selection.sizes, 1), 0, 1)
            )
            invited = rows.subset(called[rows.site], passing=True) if self.masked else rows
            rows = rows.subset((called & stays)[rows.site], passing=True)
        one_step = self.steps == 1 and (self.batch is None or self.batch >= selection.largest)
        if one_step and not self.masked and (self.clip is None or selection.largest == 1):
            # A linear model does so little work per row that splitting into blocks would cost more.
            return rows.sum(self.on_block, whole=_WHOLE // self.learner.size * self.learner.is_linear)
        return self._by_unit(rows, invited)

    def on_block(self, rows: Rows) -> UpdateSums:
        loss, factors = self.learner.gradients(rows, self.theta, each=self.clip is not None)
        scales, within = None, 0
        if self.clip is not None:
            lengths = rows.lengths(self.learner.target.design) if self.learner.is_linear else None
            norms = (
                networks.norms(factors)
                if lengths is None
                else np.sqrt(networks.squares(factors[0][0])) * lengths
            )
            scales = self.clip / np.maximum(norms, self.clip)
            within = int(np.count_nonzero(norms <= self.clip))
        units = len(rows) if self.clip is not None else 0
        return UpdateSums(
            networks.summed(factors, scales),
            len(rows),
            units,
            within,
            loss,
            float(self._outcomes(rows).sum()),
        )

    @property
    def _dropout_is_informative(self) -> bool:
        return self.client_sampling.dropout[0] != self.client_sampling.dropout[1]

    def _outcomes(self, rows: Rows) -> Floats:
        target = self.learner.target
        return rows.numbers(target.outcome) if isinstance(target, Glm) else np.zeros(len(rows))

    def _by_unit(self, rows: Rows, invited: Rows) -> UpdateSums:
        parts, units, within, loss = [np.zeros((0, len(self.theta)))], 0, 0, 0.0
        for batch in _whole_units(rows):
            updates, sizes, first_loss = self._local_steps(batch)
            norms = np.sqrt(networks.squares(updates))
            clip = np.inf if self.clip is None else self.clip
            updates *= (sizes * np.where(norms > clip, clip / norms, 1))[:, None]
            parts.append(updates if self.masked else updates.sum(axis=0, keepdims=True))
            units = units + len(sizes)
            within = within + int((norms <= clip).sum())
            loss = loss + first_loss
        total = np.concatenate(parts).sum(axis=0)
        if self.masked:
            from unpooled.privacy.dropouts import masked_sum

            survives = np.isin(np.unique(invited.site), rows.site)
            vectors = np.zeros((len(survives), len(total)))
            vectors[survives] = np.concatenate(parts)
            total = masked_sum(vectors, survives)
        counted = self.clip is not None
        return UpdateSums(
            total, len(rows), units * counted, within * counted, loss, float(self._outcomes(rows).sum())
        )

    def _local_steps(self, rows: Rows) -> tuple[Floats, Floats, float]:
        """Local SGD for all units at once: each one's mean gradient and size, and the starting loss."""
        _, starts, unit, sizes = np.unique(
            rows.site, return_index=True, return_inverse=True, return_counts=True
        )
        batch = np.minimum(sizes, self.batch or sizes)
        rank = np.empty(len(rows), int)
        rank[np.lexsort((rows.draws(self.client_sampling.seed), unit))] = np.arange(len(rows)) - starts[unit]
        totals, loss = np.zeros((len(sizes), len(self.theta))), 0.0
        for step in range(self.steps):
            passed = (self.client_sampling.round * self.steps + step) * batch[unit]
            chosen = np.flatnonzero((rank - passed) % sizes[unit] < batch[unit])
            moved = self.theta - self.rate * totals
            for places in np.split(chosen, range(BLOCK, len(chosen), BLOCK)):
                block = rows if len(places) == len(rows) else rows.subset(places, passing=True)
                owners = unit[places]
                alone = owners[0] == owners[-1]
                theta = moved[owners[0]] if alone or not step else moved[owners]
                found = self.learner.gradients(block, theta, each=not alone)
                present, firsts = np.unique(owners, return_index=True)
                sums = (
                    networks.summed(found.factors)
                    if alone
                    else np.add.reduceat(networks.formed(found.factors), firsts)
                )
                totals[present] += sums / batch[present, None]
        for block in rows.blocks:
            loss += self.learner.gradients(block, self.theta, each=False).loss
        return totals / self.steps, sizes.astype(float), loss


def _whole_units(rows: Rows) -> Iterator[Rows]:
    """Batches that split no unit, each about one block of rows or one large unit."""
    order = np.argsort(rows.site, kind="stable")
    sites = rows.site[order]
    for places in np.split(order, np.unique(np.searchsorted(sites, sites[BLOCK::BLOCK]))):
        if len(places):
            yield rows.subset(places, passing=True)


def score_bins(predictor: Floats, bins: int) -> Floats:
    return np.asarray(np.clip(np.floor((predictor + EDGE) / (2 * EDGE) * bins), 0, bins - 1))


class ScoreSums(Sums, frozen=True):
    """For each bin of scores: the rows without and with the event, and their total risk."""

    counts: Floats
    risks: Floats
    log_loss: float
    brier: float


class Scoring(Query[ScoreSums], frozen=True):
    releases: ClassVar[Releases] = Releases("counts by predicted risk, and a model's loss")
    learner: Learner
    theta: Floats
    bins: Annotated[int, Meta(ge=1, le=4_000)]

    def cells(self) -> list[Cells]:
        return [Cells(self.learner, kind="bins")]

    def answer(self, rows: Rows) -> ScoreSums:
        model = self.learner.target
        assert isinstance(model, Glm)
        mean = LINKS[model.link].mean(rows.stack(lambda block: self.learner.predictor(block, self.theta)))
        y, risk = rows.numbers(model.outcome), np.clip(mean.value, 1e-15, 1 - 1e-15)
        scores = np.log(risk / (1 - risk))
        if least := rows.selection.min_cell:
            scores = _in_groups(scores, 2 * rows.site + (y == 1), least)
        places = score_bins(scores, self.bins).astype(int)
        return ScoreSums(
            np.array([np.bincount(places, weights, self.bins) for weights in (1 - y, y)], float),
            np.asarray(np.bincount(places, 1 / (1 + np.exp(-scores)), self.bins), float),
            float(-(y @ np.log(risk) + (1 - y) @ np.log1p(-risk))),
            float((y - risk) @ (y - risk)),
        )


def _in_groups(scores: Floats, classes: np.ndarray, least: int) -> Floats:
    """Microaggregation: within a class, replace each run of `least` or more sorted scores by its mean."""
    order = np.lexsort((scores, classes))
    _, starts, which, sizes = np.unique(
        classes[order], return_index=True, return_inverse=True, return_counts=True
    )
    run = np.minimum(
        (np.arange(len(scores)) - starts[which]) // least, np.maximum(sizes // least - 1, 0)[which]
    )
    group, shared = starts[which] + run, np.empty(len(scores))
    shared[order] = np.bincount(group, scores[order])[group] / np.bincount(group)[group]
    return shared
