"""Queries for the federation weights P(site | x): a classifier of the site, or densities fitted at sites."""

from typing import Annotated, ClassVar

import numpy as np
from msgspec import Meta

from unpooled.engine.releases import Cells, Releases
from unpooled.engine.rounds import Query
from unpooled.engine.rows import Rows, Stride
from unpooled.engine.sums import Sums
from unpooled.formula.expressions import Record
from unpooled.formula.matrices import Design, Groups, Layer, Products
from unpooled.formula.values import Codes, Floats
from unpooled.numerics import gaussians
from unpooled.numerics.linalg import gram

MAX_COMPONENTS = 3


class FederationWeights(Record, frozen=True):
    """P(site | x) as a softmax over classes: one for each group, or one for each component of a mixture.

    `owner` is each class's group. It is `generative` if each group fitted its classes as Gaussian densities.
    """

    design: Design | Layer | Products
    coefficients: Floats
    owner: Codes
    generative: bool = False

    def logits(self, rows: Rows) -> Floats:
        return self.coefficients @ rows.matrix(self.design).T

    def scores(self, rows: Rows, group: Codes) -> Floats:
        """Each class's residual, which times a row's columns is its estimating function."""
        logits = self.logits(rows)
        own = gaussians.softmax(np.where(self.owner[:, None] == group, logits, -np.inf))
        return own if self.generative else own - gaussians.softmax(logits)


def log_loss(logits: Floats, group: Codes) -> float:
    shifted = logits - logits.max(axis=0)
    return float((np.log(np.exp(shifted).sum(axis=0)) - shifted[group, np.arange(len(group))]).sum())


def by_class(factors: Floats, x: Floats) -> Floats:
    """The Kronecker product of each data row's factors and its x, as one column of the result."""
    return np.asarray((factors[:, None] * x.T).reshape(len(factors) * x.shape[1], len(x)))


def softmax_information(x: Floats, chances: Floats) -> Floats:
    """The sum over rows of (diag(p) - p p') kron x x', for the classes in `chances`."""
    width, count = x.shape[1], len(chances)
    if count == 1:
        return gram(x, chances[0] * (1 - chances[0]))
    scaled = by_class(chances, x)
    information, own = -(scaled @ scaled.T), (scaled @ x).reshape(count, width, width)
    information.reshape(count, width, count, width)[np.arange(count), :, np.arange(count)] += own
    return np.asarray(information)


class MembershipSums(Sums, frozen=True):
    loss: float
    score: Floats
    information: Floats


class MembershipScore(Query[MembershipSums], frozen=True):
    """The loss, score and information of a multinomial logit of the group, with the first as reference.

    The score is per-site. With a `stride`, the information is estimated from fewer rows.
    """

    releases: ClassVar[Releases] = Releases("sums that model which site has which patients")
    tentative: ClassVar[bool] = True
    groups: Groups
    weights: FederationWeights
    stride: Stride = 1

    def cells(self) -> list[Cells]:
        return [Cells(self.weights, per_site=True)]

    @property
    def parameters(self) -> int:
        return self.weights.design.width

    def on_block(self, rows: Rows) -> MembershipSums:
        x = rows.matrix(self.weights.design)
        group = rows.group(self.groups)
        logits = self.weights.logits(rows)
        chances = gaussians.softmax(logits)
        own = chances[group, np.arange(len(rows))]
        loss = float(-np.log(own).sum()) if own.min(initial=1) > 1e-300 else log_loss(logits, group)
        score = ((np.arange(1, len(self.groups))[:, None] == group) - chances[1:]) @ x
        if (stride := rows.stride(self.stride)) > 1 and len(rows):
            some, factors = rows.thinned(self.weights.design, 1 - (chances**2).sum(axis=0), stride)
            x, chances = (x.T.take(some, axis=1) * np.sqrt(factors)).T, chances.take(some, axis=1)
        return MembershipSums(loss, score.ravel(), softmax_information(x, chances[1:]))


class DensitySums(Sums, frozen=True):
    """Each component's sum of x x', and the information lost by not knowing a row's component."""

    moments: Floats
    lost: Floats | None = None


class Density(Query[DensitySums], frozen=True):
    """The moments of one Gaussian or, at one site, of a mixture of up to `components`."""

    releases: ClassVar[Releases] = Releases("means and covariances of the covariates")
    design: Design
    components: Annotated[int, Meta(ge=1, le=MAX_COMPONENTS)] = 1

    def cells(self) -> list[Cells]:
        return [Cells(self.design)]

    @property
    def parameters(self) -> int:
        return self.components * Products(self.design).width

    def on_block(self, rows: Rows) -> DensitySums:
        x = rows.matrix(self.design)
        return DensitySums((x.T @ x)[None])

    def answer(self, rows: Rows) -> DensitySums:
        single = rows.sum(self.on_block)
        if self.components == 1 or gaussians.is_degenerate(single.moments[0]):
            return single
        x = rows.stack(lambda block: block.matrix(self.design))
        shares = gaussians.fit_mixture(x, self.components)
        if len(shares) == 1:
            return single
        products = rows.stack(Products(self.design).fill)
        return DensitySums(
            np.array([gram(x, share) for share in shares]), softmax_information(products, shares)
        )


class DensityLoss(Query[float], frozen=True):
    """The leave-one-out log-loss of the site label under the Gaussian densities."""

    releases: ClassVar[Releases] = Releases("sums that model which site has which patients")
    groups: Groups
    weights: FederationWeights
    peaks: Floats
    counts: Floats
    dimensions: int

    def cells(self) -> list[Cells]:
        return [Cells(self.weights, per_site=True)]

    def on_block(self, rows: Rows) -> float:
        group, logits = rows.group(self.groups), self.weights.logits(rows)
        own = group, np.arange(len(rows))
        logits[own] = gaussians.held_out(logits[own], self.peaks[group], self.counts[group], self.dimensions)
        return log_loss(logits, group)
