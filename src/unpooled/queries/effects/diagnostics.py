"""Queries about overlap and balance. They read no outcome."""

from typing import ClassVar

import numpy as np

from unpooled.engine.releases import Cells, Releases
from unpooled.engine.rounds import Query
from unpooled.engine.rows import Rows
from unpooled.engine.sums import PerSite, Sums
from unpooled.formula.matrices import Design, Groups
from unpooled.formula.values import Floats
from unpooled.queries.effects.propensities import Propensity, by_arm
from unpooled.queries.effects.weighting import WeightModel

PROPENSITY_BINS = 20


class OverlapSums(Sums, frozen=True):
    """Sums that show whether the arms overlap, and how well the weights balance them.

    `unsupported` is the target's weight where an arm's probability is below its floor. `inverse_variance`
    sums 1 / propensity over the arms, which for two is 1 / (e (1 - e)), and `local` does so for each group
    under its own model. `moments` sums x, weight * x and x^2, by arm. `control_weights` are by group.
    `counted` counts the rows with weight in each arm, in the target, and not trimmed: in all, and times each
    column.
    """

    kept: int
    target: float
    unsupported: Floats
    weights: Floats
    squared_weights: Floats
    inverse_variance: float
    local: Floats
    moments: Floats
    control_weights: Floats
    counted: Floats


class Overlap(Query[OverlapSums], frozen=True):
    releases: ClassVar[Releases] = Releases(
        "sums that check overlap and balance", "its overlap, and its controls' total weight"
    )
    weight_model: WeightModel
    groups: Groups
    local: Propensity | None
    floors: tuple[float, ...]
    balance: Design

    def cells(self) -> list[Cells]:
        """Each group has a total of weights. Only with a target site are the columns summed by site too."""
        own = self if self.weight_model.target else (self.weight_model.treatment, self.local)
        return [Cells(self.balance, (self.weight_model.treatment,)), Cells(own, per_site=True)]

    def on_block(self, rows: Rows) -> OverlapSums:
        weighting, groups, trim = self.weight_model.weighting(rows), self.groups, self.weight_model.trim
        group, x = rows.group(groups), rows.matrix(self.balance)
        arms, weights, chances = weighting.arms, weighting.weights, np.clip(weighting.propensities, 0, 1)
        own = chances
        if self.local is not None:
            own = by_arm([each.predict(rows).propensity for each in self.local.each.values()])
        kept = chances.min(axis=0) >= trim
        counted = np.vstack([weights > 0, weighting.target != 0, kept]).astype(float)
        return OverlapSums(
            kept=int(kept.sum()),
            target=float(weighting.target.sum()),
            unsupported=(weighting.chances < np.array(self.floors)[:, None]) @ weighting.target,
            weights=weights.sum(axis=1),
            squared_weights=(weights**2).sum(axis=1),
            inverse_variance=float(_inverse_variance(chances).sum()),
            local=np.asarray(np.bincount(group, _inverse_variance(own), len(groups)), float),
            moments=np.array([arms @ x, weights @ x, arms @ x**2]),
            counted=np.column_stack([counted.sum(axis=1), counted @ x]),
            control_weights=np.asarray(np.bincount(group, weights[0], len(groups)), float),
        )


def _inverse_variance(chances: Floats) -> Floats:
    return np.asarray(np.minimum((1 / np.maximum(chances, 1e-12)).sum(axis=0), 1e12))


class PropensityCounts(Sums, frozen=True):
    """Rows by arm and bin of the propensity.

    A site rounds its own counts down to multiples of its min_cell.
    """

    overall: Floats
    propensities_by_site: PerSite


class Propensities(Query[PropensityCounts], frozen=True):
    releases: ClassVar[Releases] = Releases(
        "counts by arm and propensity, its own rounded down to multiples of min_cell",
        "its rounded counts by arm and propensity",
        unmasked=("propensities_by_site",),
    )
    weight_model: WeightModel
    groups: Groups

    def cells(self) -> list[Cells]:
        return [Cells(self.weight_model, kind="bins"), Cells(self.weight_model.treatment, per_site=True)]

    def on_block(self, rows: Rows) -> Floats:
        found, size = self.weight_model.weighting(rows), len(self.groups) * PROPENSITY_BINS
        # The nudge keeps a propensity of exactly a half, say, in one bin whatever the rounding.
        bins = np.minimum(
            (found.propensities[1] * PROPENSITY_BINS + 1e-7).astype(np.intp), PROPENSITY_BINS - 1
        )
        cells = rows.group(self.groups) * PROPENSITY_BINS + bins
        counts = [np.bincount(cells, arm, size).reshape(len(self.groups), -1) for arm in found.arms]
        return np.stack(counts, axis=1).astype(float)

    def released(self, total: Floats, rows: Rows) -> PropensityCounts:
        step, here = max(rows.selection.min_cell, 1), rows.selection.table.sites
        places = [
            place
            for place, site in enumerate(self.groups.own)
            if site in here and self.row_filter.covers(site)
        ]
        own = PerSite(tuple(self.groups.own[place] for place in places), total[places] // step * step)
        return PropensityCounts(total.sum(axis=0), own)
