"""Queries that only a GLM has: starting values that save rounds, and Firth's (1993) bias reduction."""

from typing import TYPE_CHECKING, ClassVar

import numpy as np

from unpooled.engine.releases import Releases
from unpooled.engine.rounds import Answer, drive
from unpooled.engine.rows import Rows, Stride
from unpooled.engine.sums import Sums, add
from unpooled.formula.values import Floats
from unpooled.models.equations import Scores
from unpooled.models.glm import Glm
from unpooled.numerics.families import LINKS, residuals
from unpooled.numerics.linalg import gram, solve
from unpooled.numerics.newton import Stopping, newton
from unpooled.queries.effects.propensities import SharedSlopes
from unpooled.queries.regression import ModelQuery, score_point

if TYPE_CHECKING:
    AnyGlm = Glm
else:
    AnyGlm = Glm | SharedSlopes

_ROUGH = Stopping(converged=1e-2, separated=0.0, evaluations=12)
_ROWS_A_PARAMETER = 10


class GlmQuery(ModelQuery[Answer], frozen=True):
    model: AnyGlm


class Quadratic(Sums, frozen=True):
    """A quadratic approximation to a loss, which is least where information @ theta = target."""

    information: Floats
    target: Floats


class GlmStart(GlmQuery[Quadratic], frozen=True):
    """Starting values that save rounds. `mean` is the outcome's.

    A site with `large` rows or more fits the model to one row in `stride`, and approximates its loss at that
    fit. The rest give the sums for one IRLS step from mu = (y + mean) / 2.
    """

    releases: ClassVar[Releases] = Releases("sums that fit a regression")
    mean: float
    large: int
    stride: Stride

    def on_block(self, rows: Rows) -> Quadratic:
        model, y = self.model, rows.numbers(self.model.outcome)
        eta = LINKS[model.link].predictor((y + self.mean) / 2)
        eta = np.where(np.isfinite(eta), eta, LINKS[model.link].predictor(np.array(self.mean)))
        fit = residuals(model.family, model.link, eta, y)
        weights = model.prior_weights(rows)
        working = fit.expected * (eta - model.offsets(rows)) + fit.score
        target, information = model.products(rows, weights * working, weights * fit.expected)
        return Quadratic(information, target)

    @property
    def is_blockwise(self) -> bool:
        return self.model.is_linear

    def answer(self, rows: Rows) -> Quadratic:
        if self.model.is_linear:
            return rows.sum(self.on_block)
        sizes = np.bincount(rows.site)
        stride = rows.stride(self.stride)
        large = sizes >= max(self.large, _ROWS_A_PARAMETER * self.model.design.width * stride)
        total = (rows.subset((~large)[rows.site], passing=True) if large.any() else rows).sum(self.on_block)
        some = rows if stride == 1 or not large.any() else rows.subset(rows.chances() < 1 / stride)
        for site in np.flatnonzero(large):
            total = add(
                total,
                self._local_fit(some if sizes[site] == len(rows) else some.subset(some.site == site), stride),
            )
        return total

    def _local_fit(self, rows: Rows, stride: int) -> Quadratic:
        rough = rows.sum(self.on_block)
        if np.isfinite(rough.information).all() and np.ptp(rows.numbers(self.model.outcome)):
            # A faint ridge keeps the fit finite where this site alone is separated.
            ridge = np.diag(np.diag(rough.information)) * 0.01 / len(rows)
            start = solve(rough.information, rough.target)
            fitting = newton(
                lambda theta, _: score_point(self.row_filter, self.model, theta), start, _ROUGH, ridge
            )
            fit = drive(fitting, lambda queries: [query.answer(rows) for query in queries])
            if fit.status == "converged":
                sums: Scores = fit.point.details
                rough = Quadratic(
                    sums.information, sums.information @ (fit.coefficients - fit.step) + sums.score
                )
        return Quadratic(stride * rough.information, stride * rough.target)


class FirthSums(Sums, frozen=True):
    slopes: Floats
    curvature: Floats


class FirthTerms(GlmQuery[FirthSums], frozen=True):
    """Derivatives of the information under a canonical link; `covariance` is a recent inverse of it."""

    releases: ClassVar[Releases] = Releases("sums that fit a regression")
    coefficients: Floats
    covariance: Floats

    def on_block(self, rows: Rows) -> FirthSums:
        x, weights = rows.matrix(self.model.design), self.model.prior_weights(rows)
        mu = self.model.residuals(rows, self.coefficients).mean
        third = mu.slope * (1 - 6 * mu.slope) if self.model.link == "logit" else mu.slope
        slopes = np.array([(x.T * (weights * mu.curvature * column)) @ x for column in x.T])
        return FirthSums(slopes, gram(x, weights * third * ((x @ self.covariance) * x).sum(axis=1)))
