"""Growing trees: boosting from summed histograms, and forests or boosting at one site."""

import math
from typing import Annotated, ClassVar

import numpy as np
from msgspec import Meta
from msgspec.structs import replace

from unpooled.engine.releases import Cells, Releases
from unpooled.engine.rounds import Analysis, Query, RowFilter, ask, drive
from unpooled.engine.rows import Rows
from unpooled.engine.sums import Sums
from unpooled.errors import PolicyError
from unpooled.formula.matrices import Design, Extended
from unpooled.formula.values import Floats
from unpooled.models.ensembles import Trees
from unpooled.models.glm import Glm
from unpooled.numerics.trees import CURVATURE, MERGED, SCORE, best_splits, descend, histograms

_BOOSTED, _DEPTH, _RIDGE = 60, 3, 5.0
# Learning rates for a propensity and for an outcome. Underfitting biases an effect, while overfitting only
# widens its interval, so there is no early stopping.
_RATES = (0.1, 0.25)
BOOSTING_ROUNDS = _BOOSTED + _DEPTH - 1
_FOREST, _FOREST_DEPTH, _FOREST_RIDGE = 60, 7, 0.25
_LEAST_ROWS = 10


class TreeHistograms(Query[Floats], frozen=True):
    """Gradient histograms for the next level of each `growing` tree, of which the last has no split yet.

    With `ones`, the events of a binary outcome are counted too.
    """

    releases: ClassVar[Releases] = Releases("counts and residuals in bins of each covariate, for boosting")
    model: Glm
    coefficients: Floats
    growing: Trees
    ones: bool
    shift: Annotated[int, Meta(ge=0, lt=MERGED)]

    def cells(self) -> list[Cells]:
        return [Cells((self.model, self.growing), kind="bins")]

    def on_block(self, rows: Rows) -> Floats:
        model, trees, (count, lanes, _) = self.model, self.growing, self.growing.values.shape
        fit = model.residuals(rows, self.coefficients)
        weights = model.prior_weights(rows)
        lane = model.lanes(rows)
        bins, score = trees.bins(rows), weights * fit.score
        values = [score, weights * fit.expected, weights]
        if self.ones:
            values.append(weights * rows.numbers(model.outcome))
        nodes = [
            lanes * (2**level - 1)
            + lane * 2**level
            + descend(bins, trees.columns, trees.cuts, level, (count - 1 - level) * lanes + lane)
            for level in range(count)
        ]
        return histograms(bins, self.shift, np.array(nodes), lanes * (2**count - 1), np.array(values))


def boost(
    row_filter: RowFilter, model: Glm, coefficients: Floats, design: Design, min_cell: int
) -> Analysis[Trees]:
    """Gradient-boosted trees that add to a fitted model's linear predictor.

    Each round starts a tree, deepens those under way, and finishes the oldest. So a tree costs one round.
    """
    lanes = 1 + (isinstance(model.design, Extended) and model.design.arm is not None)
    trees, done, rate = Trees.blank(design, BOOSTING_ROUNDS, lanes, _DEPTH), 0, _RATES[lanes - 1]
    ones = bool(min_cell) and model.family == "binomial"
    for newest in range(BOOSTING_ROUNDS):
        query = TreeHistograms(
            row_filter,
            replace(model, trees=trees[:done]),
            coefficients,
            trees[done : newest + 1],
            ones,
            3 * newest % MERGED,
        )
        found = yield from ask(query)
        splits = best_splits(found, query.shift, max(_LEAST_ROWS, min_cell), min_cell, _RIDGE)
        for level in range(newest + 1 - done):
            nodes = slice(2**level - 1, 2 ** (level + 1) - 1)
            asked = slice(lanes * (2**level - 1), lanes * (2 ** (level + 1) - 1))
            trees.columns[newest - level, :, nodes] = splits.columns[asked].reshape(lanes, -1)
            trees.cuts[newest - level, :, nodes] = splits.cuts[asked].reshape(lanes, -1)
        if newest + 1 >= _DEPTH:
            leaves = splits.sums[:, -lanes * 2**_DEPTH :].reshape(-1, lanes, 2**_DEPTH)
            trees.values[done] = rate * leaves[SCORE] / (leaves[CURVATURE] + _RIDGE)
            done += 1
    return trees[:done]


class Grown(Sums, frozen=True):
    columns: Floats
    cuts: Floats
    values: Floats


class LocalTrees(Query[Grown], frozen=True):
    """One site's own ensemble for a binary outcome. With a `forest` seed, a forest in place of boosting."""

    releases: ClassVar[Releases] = Releases(
        "its own trees for the chance of treatment, whose leaves obey min_cell",
        "its own trees for the chance of treatment, whose leaves obey min_cell",
    )
    model: Glm
    coefficients: Floats
    design: Design
    forest: Annotated[int, Meta(ge=0)] | None

    def cells(self) -> list[Cells]:
        return [Cells(self.design, (self.model.outcome,))]

    @property
    def parameters(self) -> int:
        return self.design.width

    def answer(self, rows: Rows) -> Grown:
        if len(self.row_filter.only or ()) != 1 or self.model.family != "binomial":
            raise PolicyError("Local trees are for a binary outcome at one named site.")
        min_cell = rows.selection.min_cell
        if self.forest is None:
            boosting = boost(self.row_filter, self.model, self.coefficients, self.design, min_cell)
            trees = drive(boosting, lambda queries: [query.answer(rows) for query in queries])
        else:
            trees = self._forest(rows, self.forest, min_cell)
        return Grown(trees.columns.astype(float), trees.cuts.astype(float), trees.values)

    def trees(self, grown: Grown) -> Trees:
        return Trees(
            self.design,
            np.rint(grown.columns).astype(np.intp),
            np.rint(grown.cuts).astype(np.intp),
            grown.values,
        )

    def _forest(self, rows: Rows, seed: int, min_cell: int) -> Trees:
        """A random forest, in which each tree sees half of the rows and, at each level, some of the columns.

        Its leaves take a Newton step from the linear model, so the forest need only learn what that misses.
        """
        least, width = max(_LEAST_ROWS, min_cell), self.design.width
        depth = int(np.clip(math.log2(max(len(rows), 1) / least), 1, _FOREST_DEPTH))
        trees, tree = Trees.blank(self.design, _FOREST, 1, depth), np.arange(_FOREST)[:, None]
        rng, tried = np.random.default_rng(seed), min(math.ceil(width / 2), 8)

        def kernel(block: Rows) -> Floats:
            fit, bins = self.model.residuals(block, self.coefficients), trees.bins(block)
            node = tree * 2**level + descend(bins, trees.columns, trees.cuts, level, tree)
            node[np.array([block.draws(seed + 1 + each) for each in range(_FOREST)]) < 0.5] = (
                _FOREST * 2**level
            )
            values = [fit.score, fit.expected, np.ones(len(block))]
            if min_cell:
                values.append(block.numbers(self.model.outcome))
            return histograms(bins[columns], 3 * level % MERGED, node, _FOREST * 2**level, np.array(values))

        for level in range(depth):
            columns = (1 + rng.random((_FOREST, max(width - 1, 1))).argsort(axis=1)[:, :tried]) % width
            splits = best_splits(rows.sum(kernel), 3 * level % MERGED, least, min_cell, _FOREST_RIDGE)
            nodes = slice(2**level - 1, 2 ** (level + 1) - 1)
            trees.columns[:, 0, nodes] = columns[tree, splits.columns.reshape(_FOREST, -1)]
            trees.cuts[:, 0, nodes] = splits.cuts.reshape(_FOREST, -1)
        trees.values[:, 0] = (splits.sums[SCORE] / (splits.sums[CURVATURE] + _FOREST_RIDGE)).reshape(
            _FOREST, -1
        ) / _FOREST
        return trees
