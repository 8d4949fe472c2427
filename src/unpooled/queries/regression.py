"""The queries that fit any model on the closed list, and give its errors."""

from functools import partial
from typing import TYPE_CHECKING, ClassVar, Union

from msgspec.structs import replace

from unpooled.engine.releases import Cells, Releases
from unpooled.engine.rounds import Analysis, Answer, Query, RowFilter, ask
from unpooled.engine.rows import Rows
from unpooled.engine.sums import Sums
from unpooled.formula.expressions import Expression
from unpooled.formula.matrices import Extended
from unpooled.formula.values import Floats
from unpooled.models.closed_list import MODELS
from unpooled.models.equations import Equations, Scores
from unpooled.numerics.clusters import coefficients_left_out
from unpooled.numerics.newton import Point
from unpooled.queries.effects.propensities import SharedSlopes
from unpooled.queries.meat import Influences, Meat, meat

if TYPE_CHECKING:
    AnyModel = Equations
else:
    AnyModel = Union[(*MODELS, SharedSlopes)]


class ModelQuery(Query[Answer], frozen=True):
    tentative: ClassVar[bool] = True
    model: AnyModel

    def cells(self) -> list[Cells]:
        return self.model.cells()

    @property
    def parameters(self) -> int:
        design = self.model.design
        return design.design.width if isinstance(design, Extended) else self.model.size

    @property
    def is_blockwise(self) -> bool:
        return self.model.unit is None

    def answer(self, rows: Rows) -> Answer:
        if (unit := self.model.unit) is None:
            return super().answer(rows)
        return self.released(rows.sum_over_clusters(lambda block, _: self.on_block(block), unit), rows)  # type: ignore[no-any-return]


class Score(ModelQuery[Scores], frozen=True, tag="GlmScore"):
    """The loss with its gradient and the observed information, and perhaps the columns' `cubes`."""

    releases: ClassVar[Releases] = Releases("sums that fit a regression")
    coefficients: Floats
    cubes: bool = False

    def on_block(self, rows: Rows) -> Scores:
        return self.model.scores(rows, self.coefficients, self.cubes)

    def released(self, total: Scores, rows: Rows) -> Scores:
        if (profile := self.model.profile(rows, self.coefficients)) is None:
            return total
        penalty, explained = profile.profiled_out(rows)
        return replace(total, deviance=total.deviance + penalty, information=total.information - explained)


def score_point(
    row_filter: RowFilter, model: Equations, coefficients: Floats, cubes: bool = False
) -> Analysis[Point]:
    """A model's loss at some coefficients, as Newton's method takes it."""
    sums = yield from ask(Score(row_filter, model, coefficients, cubes))
    unit = sums.weight / sums.n if sums.n else 1.0
    if model.has_dispersion:
        # The floor lets a perfect fit, whose residuals are rounding error, count as converged.
        rounding = 1e-14 * abs(float(coefficients @ sums.information @ coefficients))
        unit = max(sums.pearson / max(sums.n, 1), rounding, 1e-300)
    return Point(sums.deviance / 2, sums.score, sums.information, unit, sums)


class SandwichSums(Sums, frozen=True):
    products: Floats
    totals: Floats


class Information(ModelQuery[Floats | SandwichSums], frozen=True, tag="GlmInformation"):
    """The expected information, or with `robust` the sum of the scores' outer products.

    Given a recent `inverse` of the information, it is the sums for a shrunk sandwich.
    """

    releases: ClassVar[Releases] = Releases("sums for a regression's errors")
    coefficients: Floats
    robust: bool
    inverse: Floats | None = None

    def on_block(self, rows: Rows) -> Floats | SandwichSums:
        if self.inverse is None:
            return self.model.information(rows, self.coefficients, self.robust)
        return SandwichSums(*self.model.shrunk_sums(rows, self.coefficients, self.inverse))


class ClusterMeat(ModelQuery[Meat], frozen=True, tag="GlmClusters"):
    """The cluster-robust meat, given the `inverse` of the information.

    The clusters' shares of the information are for the estimates `reported` @ theta.
    """

    releases: ClassVar[Releases] = Releases("sums for a regression's errors")
    coefficients: Floats
    cluster: Expression
    inverse: Floats
    reported: Floats

    @property
    def is_blockwise(self) -> bool:
        return False

    def answer(self, rows: Rows) -> Meat:
        leave_out = partial(coefficients_left_out, inverse=self.inverse, reported=self.reported)
        return meat(
            rows,
            lambda block: Influences(*self.model.by_row(block, self.coefficients)),
            self.cluster,
            leave_out,
        )
