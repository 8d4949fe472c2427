"""Queries that ask whether the site predicts the outcome, given covariates and treatment."""

from typing import ClassVar

import numpy as np

from unpooled.engine.releases import Cells, Releases
from unpooled.engine.rounds import Query
from unpooled.engine.rows import Rows
from unpooled.engine.sums import Sums
from unpooled.formula.expressions import Record
from unpooled.formula.values import Codes, Floats
from unpooled.queries.effects.outcomes import Outcomes
from unpooled.queries.effects.propensities import Propensity, by_arm


def site_chances(propensity: Propensity, rows: Rows, arms: Floats, target_site: int | None = None) -> Floats:
    """P(site | x, arm), which by Bayes's rule is proportional to P(site | x) P(arm | x, site)."""
    fits = [each.predict(rows) for each in propensity.each.values()]
    joint = fits[0].federation_weights * (by_arm([each.local for each in fits]) * arms[:, None]).sum(axis=0)
    if target_site is not None:
        joint[target_site] = 0
    return np.asarray(joint / np.maximum(joint.sum(axis=0), 1e-300))


class SiteModels(Record, frozen=True):
    """The models that give P(site | x, treatment) and the outcome's residual.

    `target_site` is a group with covariates only, whose probability is set to 0.
    """

    propensity: Propensity
    outcomes: Outcomes
    target_site: int | None = None

    def cells(self) -> list[Cells]:
        """Residuals are summed by site. The outcome model's columns are not."""
        outcomes = self.outcomes
        by_site = Cells(
            (self.propensity, outcomes.sites), (outcomes.outcome, outcomes.observed), per_site=True
        )
        return [Cells(outcomes), by_site]

    def labels(self, rows: Rows) -> Floats:
        groups = self.propensity.groups
        own = np.arange(len(groups))[:, None] == rows.group(groups)
        return np.asarray(own * self.outcomes.glm.prior_weights(rows))

    def chances(self, rows: Rows) -> Floats:
        chances = site_chances(self.propensity, rows, rows.arms(self.outcomes.treatment), self.target_site)
        return chances * self.outcomes.glm.prior_weights(rows)


class Shifts(Record, frozen=True):
    """An intercept for each group, added to the predictions so that the site test's scores are 0."""

    test: SiteModels
    values: Floats

    def of(self, rows: Rows) -> Floats:
        return self.values[rows.group(self.test.propensity.groups)]

    def labels(self, rows: Rows) -> Floats:
        return np.eye(len(self.values))[:, rows.group(self.test.propensity.groups)]

    def scores(self, rows: Rows) -> Floats:
        label_residuals = self.test.labels(rows) - self.test.chances(rows)
        return label_residuals * (self.test.outcomes.errors(rows) - self.of(rows))


class SiteSums(Sums, frozen=True):
    """The site test's score in each arm: the sum of (1{site} - P(site | x, arm)) * residual.

    `covariance` is under the null hypothesis. `response` is minus the score's Jacobian in the `Shifts`.
    """

    score: Floats
    covariance: Floats
    response: Floats

    @classmethod
    def of(cls, labels: Floats, chances: Floats, arms: Floats, errors: Floats) -> "SiteSums":
        arms = arms[:, None]
        label_residuals = arms * (labels - chances)
        squares = arms * chances * errors**2
        covariance = squares.sum(axis=2)[:, None] * np.eye(len(labels)) - squares @ chances.T
        return cls(label_residuals @ errors, covariance, label_residuals @ labels.T)


class SiteResiduals(Query[SiteSums], frozen=True):
    releases: ClassVar[Releases] = Releases(
        "sums that test for site effects", "its total of outcomes less predictions, in each arm"
    )
    models: SiteModels

    def cells(self) -> list[Cells]:
        return self.models.cells()

    def on_block(self, rows: Rows) -> SiteSums:
        labels, chances = self.models.labels(rows), self.models.chances(rows)
        arms, errors = rows.arms(self.models.outcomes.treatment), self.models.outcomes.errors(rows)
        return SiteSums.of(labels, chances, arms, errors)


class PairSums(Sums, frozen=True):
    """Over pairs of rows at one site: their count, and sums of r + r', r r' and (r r')^2."""

    pairs: float
    sums: float
    products: float
    squares: float
    n: int
    total: float
    total_squares: float

    @classmethod
    def of(cls, site: Codes, errors: Floats) -> "PairSums":
        n, first, second, fourth = (np.bincount(site, errors**power) for power in (0, 1, 2, 4))
        return cls(
            pairs=float(n @ (n - 1)) / 2,
            sums=float(first @ (n - 1)),
            products=float(first @ first - second.sum()) / 2,
            squares=float(second @ second - fourth.sum()) / 2,
            n=len(site),
            total=float(first.sum()),
            total_squares=float(second.sum()),
        )


class ResidualPairs(Query[PairSums], frozen=True):
    """Sums that test for within-site correlation of residuals, at sites too small to test one by one.

    Residuals are divided by `scale`, which keeps their fourth powers within the secure sum's range.
    """

    releases: ClassVar[Releases] = Releases("sums that test for site effects")
    outcomes: Outcomes
    scale: float

    def cells(self) -> list[Cells]:
        return [Cells(self.outcomes)]

    def answer(self, rows: Rows) -> PairSums:
        return PairSums.of(rows.site, rows.stack(self.outcomes.errors) / self.scale)
