"""Queries for generalised linear models."""

from typing import Any, ClassVar

import numpy as np
from msgspec import field
from msgspec.structs import replace

from unpooled.design.expressions import Expression, Record
from unpooled.design.matrices import Design, Extended, Matrix
from unpooled.design.values import Codes, Floats
from unpooled.errors import DataError
from unpooled.numerics.clusters import (
    Jackknife,
    coefficients_left_out,
    effective_clusters,
    jackknife,
    members_of,
)
from unpooled.numerics.families import FAMILIES, LINKS, Residuals, residuals
from unpooled.numerics.linalg import cubes, gram, solve
from unpooled.numerics.newton import Point, Stopping, newton
from unpooled.numerics.shrunk_sandwich import leverages, sandwich_sums
from unpooled.queries.ensembles import Trees
from unpooled.queries.propensities import Propensity
from unpooled.queries.rounds import Analysis, Answer, Query, Sample, ask, drive
from unpooled.queries.rows import Rows, Stride
from unpooled.queries.site_coefficients import Profile, Regression, SiteCoefficients
from unpooled.queries.sums import Sums, add

_ROUGH = Stopping(converged=1e-2, separated=0.0, evaluations=12)
_ROWS_A_PARAMETER = 10


class Glm(Record, frozen=True):
    """The `offset`, the `trees` and a `base` propensity add to the linear predictor, and are not fitted.

    Sites may have coefficients of their `own`, which they profile out.
    """

    design: Matrix
    outcome: Expression
    family: str
    link: str
    offset: Expression | None = None
    weights: Expression | None = None
    trees: Trees | None = None
    own: SiteCoefficients | None = None
    base: Propensity | None = None

    @property
    def is_linear(self) -> bool:
        return (self.family, self.link) == ("gaussian", "identity")

    def offsets(self, rows: Rows) -> Floats | float:
        offset = 0.0 if self.offset is None else rows.numbers(self.offset)
        if self.base is not None:
            offset = offset + self.base.as_offset(rows)
        if self.trees is None:
            return offset
        return np.asarray(offset + self.trees.predict(rows)[self.lanes(rows), np.arange(len(rows))])

    def profile(self, rows: Rows, coefficients: Floats) -> Profile | None:
        if self.own is None:
            return None
        shared = Regression(self.design, self.outcome, self.family, self.link, self.offset, self.weights)
        return self.own.profile(rows, shared, coefficients)

    def columns(self, rows: Rows, coefficients: Floats) -> Floats:
        """The slope of each row's linear predictor in the shared coefficients."""
        x, profile = rows.matrix(self.design), self.profile(rows, coefficients)
        return x if profile is None else profile.residualised(rows, x)

    def pieces(self, rows: Rows, coefficients: Floats) -> list[tuple[Any, Any, Floats]]:
        """The `columns`, in blocks as from `Rows.pieces`."""
        if self.own is None:
            return rows.pieces(self.design)
        return [(slice(None), slice(None), self.columns(rows, coefficients))]

    def lanes(self, rows: Rows) -> Codes:
        """Each row's arm, if the design has a copy for each."""
        arm = self.design.arm if isinstance(self.design, Extended) else None
        return np.zeros(len(rows), np.intp) if arm is None else rows.numbers(arm).astype(np.intp)

    def prior_weights(self, rows: Rows) -> Floats:
        return np.ones(len(rows)) if self.weights is None else rows.numbers(self.weights)

    def residuals(self, rows: Rows, coefficients: Floats) -> Residuals:
        eta = np.empty(len(rows))
        if coded := rows.coded(self.design):
            eta = coded.times(coefficients)
        for places, columns, x in () if coded else rows.pieces(self.design):
            eta[places] = x @ coefficients[columns]
        if profile := self.profile(rows, coefficients):
            eta += profile.predictor(rows)
        return residuals(self.family, self.link, eta + self.offsets(rows), rows.numbers(self.outcome))

    def products(self, rows: Rows, values: Floats, weights: Floats) -> tuple[Floats, Floats]:
        """x' values, and x' diag(weights) x."""
        if coded := rows.coded(self.design):
            return coded.products(values, weights)
        first, *rest = rows.pieces(self.design)
        if not rest:
            return values @ first[2], gram(first[2], weights)
        vector, matrix = np.zeros(self.design.width), np.zeros((self.design.width,) * 2)
        for places, columns, x in (first, *rest):
            vector[columns] += values[places] @ x
            matrix[np.ix_(columns, columns)] += gram(x, weights[places])
        return vector, matrix


class GlmQuery(Query[Answer], frozen=True):
    tentative: ClassVar[bool] = True
    model: Glm

    @property
    def parameters(self) -> int:
        design = self.model.design
        return design.design.width if isinstance(design, Extended) else design.width


class Scores(Sums, frozen=True):
    deviance: float
    pearson: float
    weight: float
    n: int
    score: Floats
    information: Floats
    cubes: Floats | None


class GlmScore(GlmQuery[Scores], frozen=True):
    """The deviance with its gradient and the observed information.

    With `cubes`, each column's weighted absolute cubes are summed too, which tells how long its tails are.
    """

    words: ClassVar[str] = "sums that fit a regression"
    coefficients: Floats
    cubes: bool = False

    def on_block(self, rows: Rows) -> Scores:
        model, family = self.model, FAMILIES[self.model.family]
        y, weights = rows.numbers(model.outcome), model.prior_weights(rows)
        fit = model.residuals(rows, self.coefficients)
        pearson = weights @ (fit.score**2 / fit.expected) if family.has_dispersion else 0.0
        curvature = weights * fit.observed
        score, information = model.products(rows, weights * fit.score, curvature)
        return Scores(
            deviance=float(weights @ (family.deviance(y, fit.mean) + fit.excess)),
            pearson=float(pearson),
            weight=float(weights.sum()),
            n=int(np.count_nonzero(weights)),
            score=score,
            information=information,
            cubes=self._cubes(rows, np.abs(curvature)) if self.cubes else None,
        )

    def released(self, total: Scores, rows: Rows) -> Scores:
        if (profile := self.model.profile(rows, self.coefficients)) is None:
            return total
        penalty, explained = profile.profiled_out(rows)
        return replace(total, deviance=total.deviance + penalty, information=total.information - explained)

    def _cubes(self, rows: Rows, weights: Floats) -> Floats:
        if coded := rows.coded(self.model.design):
            return coded.cubes(weights)
        return cubes(rows.matrix(self.model.design), weights)


def score_point(sample: Sample, model: Glm, coefficients: Floats, cubes: bool = False) -> Analysis[Point]:
    """A model's loss at some coefficients, as Newton's method takes it."""
    sums = yield from ask(GlmScore(sample, model, coefficients, cubes))
    unit = sums.weight / sums.n if sums.n else 1.0
    if FAMILIES[model.family].has_dispersion:
        # The floor lets a perfect fit, whose residuals are rounding error, count as converged.
        rounding = 1e-14 * abs(float(coefficients @ sums.information @ coefficients))
        unit = max(sums.pearson / max(sums.n, 1), rounding, 1e-300)
    return Point(sums.deviance / 2, sums.score, sums.information, unit, sums)


class Quadratic(Sums, frozen=True):
    """A quadratic approximation to a loss, which is least where information @ theta = target."""

    information: Floats
    target: Floats


class GlmStart(GlmQuery[Quadratic], frozen=True):
    """A start that saves rounds. `mean` is the outcome's.

    A site with `large` rows or more fits the model to one row in `stride`, and approximates its loss at
    that fit. The rest approximate theirs at means halfway between each outcome and the overall mean.
    """

    words: ClassVar[str] = "sums that fit a regression"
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
        sizes, stride = np.bincount(rows.site), rows.stride(self.stride)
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
                lambda theta, _: score_point(self.sample, self.model, theta), start, _ROUGH, ridge
            )
            fit = drive(fitting, lambda queries: [query.answer(rows) for query in queries])
            if fit.status == "converged":
                sums: Scores = fit.point.details
                rough = Quadratic(
                    sums.information, sums.information @ (fit.coefficients - fit.step) + sums.score
                )
        return Quadratic(stride * rough.information, stride * rough.target)


class SandwichSums(Sums, frozen=True):
    products: Floats
    totals: Floats


class GlmInformation(GlmQuery[Floats | SandwichSums], frozen=True):
    """The expected information, or with `robust` the sum of the scores' outer products.

    Given a recent `inverse` of the information, it is the sums for a shrunk sandwich.
    """

    words: ClassVar[str] = "sums for a regression's errors"
    coefficients: Floats
    robust: bool
    inverse: Floats | None = None

    def on_block(self, rows: Rows) -> Floats | SandwichSums:
        model = self.model
        fit, weights = model.residuals(rows, self.coefficients), model.prior_weights(rows)
        scores, information = weights * fit.score, weights * fit.expected
        x = None if model.own is None else model.columns(rows, self.coefficients)

        def outer(factors: Floats) -> Floats:
            return model.products(rows, weights, factors)[1] if x is None else gram(x, factors)

        if self.inverse is None:
            return outer(scores**2 if self.robust else information)
        if x is None and (coded := rows.coded(model.design)):
            forms = coded.forms(self.inverse)
        else:
            forms = leverages(rows.matrix(model.design) if x is None else x, self.inverse)
        by_row = scores[:, None], np.sqrt(information)[:, None], information * forms
        given = None if model.weights is None else weights
        return SandwichSums(*sandwich_sums(*by_row, given, lambda each, by: outer(by * each[:, 0] ** 2)))


class ClusterSums(Sums, frozen=True):
    """The summed outer `products` of clusters' scores, and of their influences if each were `left_out`.

    `shares` has the total of their shares in each estimate's information, and of those squared. `shared`
    counts identifiers that recur at another of the sites that are answering together.
    """

    products: Floats
    clusters: int
    shared: int
    left_out: Floats | None = None
    shares: Floats | None = None

    @classmethod
    def of(
        cls, rows: Rows, cluster: Expression, scores: Floats, roots: Floats, inverse: Floats, reported: Floats
    ) -> "ClusterSums":
        """The arguments are `coefficients_left_out`'s, but `scores` may end in more columns."""
        places, shared = rows.clusters(cluster)
        totals = np.asarray(members_of(places) @ scores)
        influence, shares = coefficients_left_out(totals[:, : len(inverse)], roots, places, inverse, reported)
        sums = np.array([shares.sum(axis=0), (shares**2).sum(axis=0)])
        return cls(totals.T @ totals, len(totals), shared, influence.T @ influence, sums)

    def errors(self, transform: Floats) -> Jackknife:
        """Those of the reported estimates, whose influences are `transform` times these."""
        if self.clusters < 2:
            raise DataError("Cluster-robust errors need at least two clusters.")
        assert self.left_out is not None and self.shares is not None
        return jackknife(transform @ self.left_out @ transform.T, effective_clusters(*self.shares))


class GlmClusters(GlmQuery[ClusterSums], frozen=True):
    """Each cluster's influence on the coefficients, given the `inverse` of the information."""

    words: ClassVar[str] = "sums for a regression's errors"
    coefficients: Floats
    cluster: Expression
    inverse: Floats = field(default_factory=lambda: np.empty((0, 0)))

    def answer(self, rows: Rows) -> ClusterSums:
        def factors(block: Rows) -> Floats:
            fit, weights = self.model.residuals(block, self.coefficients), self.model.prior_weights(block)
            return np.c_[weights * fit.score, np.sqrt(weights * fit.expected)]  # type: ignore[no-any-return]

        x, by_row = (
            rows.stack(lambda block: self.model.columns(block, self.coefficients)),
            rows.stack(factors),
        )
        scores, roots, design = x * by_row[:, :1], x * by_row[:, 1:], self.model.design
        reported = design.uncentring if isinstance(design, Design) else np.eye(design.width)
        return ClusterSums.of(rows, self.cluster, scores, roots, self.inverse, reported)


class FirthSums(Sums, frozen=True):
    slopes: Floats
    curvature: Floats


class FirthTerms(GlmQuery[FirthSums], frozen=True):
    """Derivatives of the information under a canonical link; `covariance` is a recent inverse of it."""

    words: ClassVar[str] = "sums that fit a regression"
    coefficients: Floats
    covariance: Floats

    def on_block(self, rows: Rows) -> FirthSums:
        x, weights = rows.matrix(self.model.design), self.model.prior_weights(rows)
        mu = self.model.residuals(rows, self.coefficients).mean
        third = mu.slope * (1 - 6 * mu.slope) if self.model.link == "logit" else mu.slope
        slopes = np.array([(x.T * (weights * mu.curvature * column)) @ x for column in x.T])
        return FirthSums(slopes, gram(x, weights * third * ((x @ self.covariance) * x).sum(axis=1)))
