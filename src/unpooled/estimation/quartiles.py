"""Quartiles from summed histograms, whose round-numbered bins span only the middle of the distribution."""

import math
from dataclasses import dataclass

import numpy as np

from unpooled.engine.rounds import Analysis, RowFilter, ask
from unpooled.formula.expressions import Expression
from unpooled.formula.factors import Categorical
from unpooled.formula.values import Floats
from unpooled.queries.table_one import ArmHistogram

QUARTILES = np.array([0.25, 0.5, 0.75])
# By Cantelli's inequality, the quartiles lie within the root of 3 standard deviations of the mean.
REACH = 2.0
_FEWEST_BINS = 200
_BINS_BETWEEN_QUARTILES = 50
# Each refinement is about 100 times finer, so these cope with an outlier 1e14 times the spread of the rest.
_MOST_LOOKS = 6


@dataclass(frozen=True)
class Grid:
    """A histogram, with a row of `counts` for all arms and then one for each. Its end bins take the tails."""

    points: Floats
    counts: Floats
    rounded: bool

    @property
    def width(self) -> float:
        return float(self.points[1] - self.points[0])

    def neighbours(self) -> Floats:
        """In each row, the values just below and just above each quartile. An empty row has NaN."""
        found = np.full((len(self.counts), 2, 3), np.nan)
        for row, counts in zip(found, self.counts, strict=True):
            if counts.any():
                ranks = QUARTILES * (counts.sum() - 1)
                row[:] = self.points[
                    np.cumsum(counts).searchsorted([np.floor(ranks), np.ceil(ranks)], "right")
                ]
        return found

    def quartiles(self, interpolate: bool) -> Floats:
        """Quartiles as in numpy and R (type 7). Interpolating discloses the count of values, modulo 4."""
        below, above = self.neighbours().transpose(1, 0, 2)
        fractions = QUARTILES * (self.counts.sum(axis=1, keepdims=True) - 1) % 1
        return np.asarray(below + (above - below) * (fractions if interpolate else fractions.round()))


def histogram(
    row_filter: RowFilter, expression: Expression, arms: Categorical | None, low: float, high: float
) -> Analysis[Grid]:
    """Points are a power of ten apart, so values with few decimals fall on them exactly."""
    span = max(high - low, 1e-9 * max(abs(low), abs(high))) or 1.0
    digits = -math.floor(math.log10(span / _FEWEST_BINS))
    width = 10.0**-digits
    steps = np.arange(math.floor(low / width) - 1, math.ceil(high / width) + 2)
    sums = yield from ask(
        ArmHistogram(row_filter, expression, float(steps[0] * width), width, len(steps), arms)
    )
    counts = np.vstack([sums.sum(axis=0), *(sums if arms else ())])
    return Grid(np.round(steps * width, digits), counts[:, :-1], bool(counts[0, -1]))


def sharpened(
    row_filter: RowFilter,
    expression: Expression,
    arms: Categorical | None,
    grid: Grid,
    bounds: tuple[float, float],
) -> Analysis[Grid]:
    """Redo the histogram while a quartile is in an end bin, or the quartiles are too few bins apart.

    `bounds` enclose every arm's quartiles.
    """
    for _ in range(_MOST_LOOKS):
        values = grid.neighbours()
        low, high = float(np.nanmin(values)), float(np.nanmax(values))
        if low == grid.points[0] or high == grid.points[-1]:
            low, high = bounds
        elif grid.rounded and high - low < _BINS_BETWEEN_QUARTILES * grid.width:
            low, high = low - grid.width, high + grid.width
        else:
            break
        grid = yield from histogram(row_filter, expression, arms, low, high)
    return grid
