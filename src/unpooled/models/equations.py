"""A regression model is its estimating equations: each row's log-likelihood, with two derivatives.

The likelihood depends on the covariates through one linear predictor, eta = x'beta + offset, and may have
some `ancillary` parameters besides, such as thresholds. The parameters theta are beta and then those. A model
differentiates in eta and in its ancillary parameters, and this file applies the chain rule.
"""

from itertools import combinations_with_replacement
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from msgspec.structs import replace

from unpooled.engine.releases import Cells
from unpooled.engine.rows import Rows
from unpooled.engine.sums import Sums
from unpooled.formula.expressions import Expression, Record
from unpooled.formula.factors import Categorical
from unpooled.formula.matrices import Matrix
from unpooled.formula.values import Floats
from unpooled.models.site_coefficients import InPredictor, Profile, SiteCoefficients
from unpooled.numerics.linalg import cubes, gram
from unpooled.numerics.shrunk_sandwich import leverages, sandwich_sums


class Part(NamedTuple):
    """A part of the log-likelihood that is a function of one index, `predictor` * eta + `ancillary` @ alpha.

    `score` is its derivative in that index, and `curvature` minus its second derivative, for each row. If the
    `expected` curvature is given, leverages use that, and so do model-based errors unless the model
    `is_canonical`. `ancillary` has a row for each row of data.
    """

    score: Floats
    curvature: Floats
    predictor: float = 1.0
    ancillary: Floats | None = None
    expected: Floats | None = None


class Terms(NamedTuple):
    """Each row's `loss`, which is minus its log-likelihood, and the `parts` that the likelihood is a sum of.

    A model whose errors are scaled by a dispersion gives its squared `pearson` residuals too.
    """

    loss: Floats
    parts: list[Part]
    pearson: Floats | None = None

    @classmethod
    def of(cls, loss: Floats, score: Floats, curvature: Floats) -> "Terms":
        """From any likelihood's gradient and minus its Hessian, in eta and then the ancillary parameters.

        Rows are the last axis. A symmetric matrix is a sum of multiples of v v', where each v picks one
        parameter or adds two, and each v is a part's index.
        """
        picks, parts = np.eye(len(score)), []
        for first, second in combinations_with_replacement(range(len(score)), 2):
            if first == second:
                index, own = (
                    picks[first],
                    (score[first], 2 * curvature[first, first] - curvature[first].sum(0)),
                )
            else:
                index, own = picks[first] + picks[second], (np.zeros(len(loss)), curvature[first, second])
            parts.append(
                Part(*own, index[0], np.tile(index[1:], (len(loss), 1)) if index[1:].any() else None)
            )
        return cls(loss, parts)


class Marginal(NamedTuple):
    """The outcome over all sites: a number's `mean` and `sd`, or the proportion in each level."""

    mean: float
    sd: float
    shares: Floats


class Scores(Sums, frozen=True):
    """The deviance (twice the loss), Pearson's chi-square, score and observed information of `n` rows."""

    deviance: float
    pearson: float
    weight: float
    n: int
    score: Floats
    information: Floats
    cubes: Floats | None


class Equations(Record, frozen=True):
    """A subclass sets `families`, and defines `outcome_role`, `terms`, `start`, `mean` and `cells`.

    `weights` multiply the rows' log-likelihoods. Sites may have coefficients of their `own`, which they solve
    for and profile out. An outcome that is a category has its agreed `levels`.
    """

    families: ClassVar[dict[str, tuple[str, ...]]]
    """The names that `family=` takes for this model, each with its links, the default first."""
    ancillary_title: ClassVar[str] = "ancillary_parameters"
    """The attribute and the key under which a result gives the ancillary parameters."""
    absorbs_intercept: ClassVar[bool] = False
    """Whether the intercept is `reported` with the ancillary parameters, and not as a coefficient."""

    design: Matrix
    outcome: Expression
    family: str
    link: str
    offset: Expression | None = None
    weights: Expression | None = None
    own: SiteCoefficients | None = None
    levels: tuple[str, ...] = ()

    @classmethod
    def outcome_role(cls, family: str) -> str:
        """What the outcome must be: "number", "nonnegative", "positive", "proportion" or "ordered"."""
        raise NotImplementedError

    def terms(self, rows: Rows, eta: Floats, ancillary: Floats) -> Terms:
        raise NotImplementedError

    def start(self, outcome: Marginal) -> Floats:
        """The intercept and then the ancillary parameters, at which Newton's method starts."""
        raise NotImplementedError

    def mean(self, eta: Floats, ancillary: Floats) -> Floats:
        """What is predicted for each row: its mean, or its probability of each level."""
        raise NotImplementedError

    def cells(self) -> list[Cells]:
        """The groups of patients that the model's sums rest on, none of which may be small."""
        raise NotImplementedError

    @property
    def ancillary_names(self) -> list[str]:
        """A name for each ancillary parameter as it is `reported`. Their number sets the model's `size`."""
        return []

    @property
    def reported(self) -> Floats:
        """The matrix that turns the intercept and the ancillary parameters into what a result shows."""
        return np.eye(1 + len(self.ancillary_names))[1:]

    @property
    def ratio(self) -> str | None:
        """What exp(coefficient) is called, if it has a meaning."""
        return None

    @property
    def unit(self) -> Expression | None:
        """Clusters that `terms` must see whole. It is then given blocks of rows that never split one."""
        return None

    @property
    def has_dispersion(self) -> bool:
        return False

    @property
    def is_linear(self) -> bool:
        """Whether it is least squares, which one step solves, and whose errors follow Student's t."""
        return False

    @property
    def is_canonical(self) -> bool:
        """Whether the observed information serves for model-based errors."""
        return True

    @property
    def size(self) -> int:
        """The number of parameters."""
        return self.design.width + len(self.ancillary_names) - self.absorbs_intercept

    @property
    def category(self) -> Categorical:
        """The outcome, if it has `levels`."""
        return Categorical(str(self.outcome), self.outcome, self.levels, None)

    def prior_weights(self, rows: Rows) -> Floats:
        return np.ones(len(rows)) if self.weights is None else rows.numbers(self.weights)

    def offsets(self, rows: Rows) -> Floats | float:
        return 0.0 if self.offset is None else rows.numbers(self.offset)

    @property
    def shared_part(self) -> Self:
        """The model without the sites' own coefficients."""
        return replace(self, own=None)

    def profile(self, rows: Rows, theta: Floats) -> Profile | None:
        return None if self.own is None else self.own.profile(rows, self.shared_part, theta)

    def predictor(self, rows: Rows, theta: Floats) -> Floats:
        eta, beta = np.empty(len(rows)), theta[: self.design.width]
        if coded := rows.coded(self.design):
            eta = coded.times(beta)
        for places, columns, x in () if coded else rows.pieces(self.design):
            eta[places] = x @ beta[columns]
        if profile := self.profile(rows, theta):
            eta += profile.predictor(rows)
        return eta + self.offsets(rows)

    def predict(self, rows: Rows, theta: Floats) -> Floats:
        return self.mean(self.predictor(rows, theta), theta[self.design.width :])

    def terms_at(self, rows: Rows, theta: Floats, shift: Floats | None = None) -> Terms:
        eta = self.predictor(rows, theta)
        return self.terms(rows, eta if shift is None else eta + shift, theta[self.design.width :])

    def in_predictor(self, rows: Rows, theta: Floats, shift: Floats) -> InPredictor:
        """The weighted derivatives in eta, after a `shift` of it."""
        return _in_predictor(self.terms_at(rows, theta, shift), self.prior_weights(rows))

    def scores(self, rows: Rows, theta: Floats, with_cubes: bool = False) -> Scores:
        """A block's sums. The cubes, sum |w| |x|^3 for each column, measure how heavy its tails are."""
        terms, weights = self.terms_at(rows, theta), self.prior_weights(rows)
        along = _in_predictor(terms, weights)
        score, information = self.products(rows, along.score, along.curvature)
        if along.mixed is not None:
            parts = [(part, part.ancillary) for part in terms.parts if part.ancillary is not None]
            mixed = rows.matrix(self.design).T @ along.mixed
            inner = sum(gram(columns, weights * part.curvature) for part, columns in parts)
            score = np.r_[score, sum((weights * part.score) @ columns for part, columns in parts)]
            information = np.block([[information, mixed], [mixed.T, inner]])
        return Scores(
            deviance=2 * float(along.loss.sum()),
            pearson=0.0 if terms.pearson is None else float(weights @ terms.pearson),
            weight=float(weights.sum()),
            n=int(np.count_nonzero(weights)),
            score=score,
            information=information,
            cubes=self._cubes(rows, np.abs(along.curvature)) if with_cubes else None,
        )

    def by_row(self, rows: Rows, theta: Floats) -> tuple[Floats, Floats]:
        """Each row's score, and a vector r for each part, whose r r' sum to its expected information.

        Where a curvature is negative the root is imaginary, so that its plain outer product keeps the sign.
        """
        weights, x = self.prior_weights(rows), self.columns(rows, theta)
        scores, roots = [], []
        for part in self.terms_at(rows, theta).parts:
            gradient = part.predictor * x
            if part.ancillary is not None:
                gradient[:, self.design.width :] += part.ancillary
            expected = part.curvature if part.expected is None else part.expected
            scores.append(gradient * (weights * part.score)[:, None])
            roots.append(gradient * np.emath.sqrt(weights * expected)[:, None])
        return sum(scores[1:], scores[0]), np.stack(roots, axis=1)

    def information(self, rows: Rows, theta: Floats, robust: bool) -> Floats:
        """The expected information, or if `robust` the sum of the scores' outer products."""
        scores, roots = self.by_row(rows, theta)
        factors = scores if robust else roots.reshape(-1, self.size)
        return (factors.T @ factors).real

    def shrunk_sums(self, rows: Rows, theta: Floats, inverse: Floats) -> tuple[Floats, Floats]:
        """The `sandwich_sums`. Parameters are scaled by their standard errors to estimate dispersion."""
        scale = np.sqrt(np.maximum(inverse.diagonal(), 1e-300))
        scores, roots = self.by_row(rows, theta)
        leverage = sum(leverages(each, inverse).real for each in roots.swapaxes(0, 1))

        def outer(vectors: Floats, factors: Floats) -> Floats:
            if np.iscomplexobj(vectors):
                return outer(vectors.real, factors) - outer(vectors.imag, factors)
            return gram(vectors.reshape(-1, self.size) / scale, factors.repeat(vectors.shape[1] // self.size))

        weights = None if self.weights is None else self.prior_weights(rows)
        flat = (roots * scale).reshape(len(rows), roots.shape[1] * self.size)
        return sandwich_sums(scores * scale, flat, np.asarray(leverage), weights, outer)

    def columns(self, rows: Rows, theta: Floats) -> Floats:
        """The gradient of each row's eta in theta, with its site's own coefficients profiled out."""
        x, profile = rows.matrix(self.design), self.profile(rows, theta)
        if self.size > self.design.width:
            x = np.c_[x, np.zeros((len(x), self.size - self.design.width))]
        return x if profile is None else profile.residualised(rows, x)

    def pieces(self, rows: Rows, theta: Floats) -> list[tuple[Any, Any, Floats]]:
        """The `columns`, in blocks as from `Rows.pieces`."""
        if self.own is None:
            return rows.pieces(self.design)
        return [(slice(None), slice(None), self.columns(rows, theta))]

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

    def _cubes(self, rows: Rows, weights: Floats) -> Floats:
        coded = rows.coded(self.design)
        return coded.cubes(weights) if coded else cubes(rows.matrix(self.design), weights)


def _in_predictor(terms: Terms, weights: Floats) -> InPredictor:
    score = weights * sum(part.predictor * part.score for part in terms.parts)
    curvature = weights * sum(part.predictor**2 * part.curvature for part in terms.parts)
    mixed = [
        part.ancillary * (weights * part.predictor * part.curvature)[:, None]
        for part in terms.parts
        if part.ancillary is not None
    ]
    return InPredictor(weights * terms.loss, score, curvature, sum(mixed[1:], mixed[0]) if mixed else None)
