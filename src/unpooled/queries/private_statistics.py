"""What a private query can sum: a vector for each row, which depends on that row alone."""

from typing import Annotated, Literal, TypeAlias

import numpy as np
from msgspec import Meta

from unpooled.engine.rows import Rows
from unpooled.formula.expressions import Expression, Record
from unpooled.formula.matrices import Matrix
from unpooled.formula.values import Floats
from unpooled.models.glm import Glm
from unpooled.numerics.networks import Factors, formed, norms, squares
from unpooled.queries.effects.propensities import Propensity
from unpooled.queries.effects.scores import Estimator
from unpooled.queries.learning.learners import Learner

_SLIGHT = 0.02

Edges = Annotated[tuple[float, ...], Meta(max_length=1_000)]


def _plain(vectors: Floats) -> Factors:
    return [(np.ones((len(vectors), 1)), vectors)]


def _one_of(places: Floats | np.ndarray, count: int) -> Floats:
    return np.asarray(places[:, None] == np.arange(count), float)


class _AtTheta(Record, frozen=True):
    def __post_init__(self) -> None:
        # Any other shape would fit some numbers of rows and not others, and an error would tell which.
        if self.theta.ndim != 1:  # type: ignore[attr-defined]
            raise ValueError("coefficients must be a vector")


class Columns(Record, frozen=True):
    design: Matrix

    def factors(self, rows: Rows) -> Factors:
        return _plain(rows.matrix(self.design))


class Bins(Record, frozen=True):
    """Which bin a number is in. There is one more bin than there are inner `edges`."""

    expression: Expression
    edges: Edges

    def factors(self, rows: Rows) -> Factors:
        return _plain(
            _one_of(np.searchsorted(self.edges, rows.numbers(self.expression), "right"), len(self.edges) + 1)
        )


class Mallows(_AtTheta, frozen=True):
    """A GLM's sums under Mallows weights, which depend on x alone and so add no bias.

    A row's weight falls as 1 / |x| past `radius`, and as 1 / |x|^2 past `reach`. The residual, or the
    variance, is clipped at `limit`. Each `part` is scaled so that no row's vector has a norm above 1.
    """

    model: Glm
    theta: Floats
    part: Literal["score", "spread", "curvature", "meat", "robust meat"]
    radius: float
    reach: float
    limit: float

    def factors(self, rows: Rows) -> Factors:
        x, fit = rows.matrix(self.model.design) / self.radius, self.model.residuals(rows, self.theta)
        lengths, ratio = np.sqrt(squares(x)), self.reach / self.radius
        weights = 1 / np.maximum(lengths, 1) / np.maximum(lengths / ratio, 1)
        score, variance = np.clip(fit.score / self.limit, -1, 1), np.minimum(fit.expected / self.limit, 1)
        if self.part == "score":
            return [((weights * score)[:, None], x)]
        if self.part == "spread":
            return _plain(score[:, None] ** 2)
        factor = {
            "curvature": variance / ratio,
            "meat": weights * variance,
            "robust meat": weights * score**2,
        }
        return [(x * (weights * factor[self.part])[:, None], x)]


class Gradient(_AtTheta, frozen=True):
    learner: Learner
    theta: Floats

    def factors(self, rows: Rows) -> Factors:
        return self.learner.gradients(rows, self.theta).factors


class Scored(_AtTheta, frozen=True):
    """A row's outcome crossed with the bin of its log-odds."""

    learner: Learner
    theta: Floats
    edges: Edges

    def factors(self, rows: Rows) -> Factors:
        assert isinstance(self.learner.target, Glm)
        y = rows.numbers(self.learner.target.outcome)
        places = np.searchsorted(self.edges, self.learner.predictor(rows, self.theta))
        return [(np.c_[1 - y, y], _one_of(places, len(self.edges) + 1))]


class ArmScores(Record, frozen=True):
    """Each arm's score less its centre: doubly robust (AIPW), or from the outcome model alone.

    The other parts are a row's weight in the target population, and that weight where an arm's propensity is
    below `_SLIGHT`.
    """

    estimator: Estimator
    centres: tuple[float, float]
    part: Literal["robust", "predicted", "target", "unsupported"]

    def __post_init__(self) -> None:
        model, propensity = self.estimator, self.estimator.weight_model.propensity
        plain = not isinstance(propensity, Propensity) or (
            propensity.weights is None and (propensity.coefficients.ndim, propensity.one_arm.ndim) == (2, 1)
        )
        extras = (
            model.shifts or model.subgroup_basis or model.weight_model.target or model.weight_model.recorded
        )
        if not plain or extras or model.outcomes is None or model.outcomes.coefficients.ndim != 1:
            raise ValueError("a private effect takes one plain propensity model and one outcome model")

    def factors(self, rows: Rows) -> Factors:
        weighting = self.estimator.weight_model.weighting(rows)
        predicted, _ = self.estimator.predictions(rows)
        if self.part == "target":
            return _plain(weighting.target[:, None])
        if self.part == "unsupported":
            return _plain((weighting.target * (weighting.chances < _SLIGHT)).T)
        scores = weighting.target * (predicted - np.array(self.centres)[:, None])
        if self.part == "robust":
            scores += np.minimum(weighting.weights, 1 / _SLIGHT) * (
                rows.numbers(self.estimator.outcome) - predicted
            )
        return _plain(scores.T)


class Outer(Record, frozen=True):
    """A vector's outer product. With `beyond`, only vectors of a greater norm count, scaled to norm 1."""

    inner: Columns | ArmScores
    beyond: float | None = None

    def factors(self, rows: Rows) -> Factors:
        x = formed(self.inner.factors(rows))
        if self.beyond is not None:
            lengths = np.sqrt(squares(x))[:, None]
            x = x / lengths * (lengths > self.beyond)
        return [(x, x)]


class Lengths(Record, frozen=True):
    """Which bin a vector's norm is in."""

    inner: ArmScores | Gradient | Mallows
    edges: Edges

    def factors(self, rows: Rows) -> Factors:
        return _plain(
            _one_of(np.searchsorted(self.edges, norms(self.inner.factors(rows))), len(self.edges) + 1)
        )


Statistic: TypeAlias = Columns | Bins | Mallows | Gradient | Scored | ArmScores | Outer | Lengths
