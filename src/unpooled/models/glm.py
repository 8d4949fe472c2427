"""Generalised linear models (McCullagh and Nelder, 1989).

numerics/families.py has their families and links.
"""

from typing import ClassVar, Self

import numpy as np
from msgspec.structs import replace

from unpooled.engine.releases import Cells
from unpooled.engine.rows import Rows
from unpooled.formula.matrices import Extended
from unpooled.formula.values import Codes, Floats
from unpooled.models.ensembles import Trees
from unpooled.models.equations import Equations, Marginal, Part, Terms
from unpooled.numerics.families import FAMILIES, LINKS, Residuals, residuals
from unpooled.numerics.linalg import gram
from unpooled.numerics.shrunk_sandwich import leverages, sandwich_sums

_RATIOS = {
    ("binomial", "logit"): "Odds ratio",
    ("binomial", "log"): "Risk ratio",
    ("poisson", "log"): "Rate ratio",
    ("gamma", "log"): "Ratio of means",
    ("gaussian", "log"): "Ratio of means",
}


class Glm(Equations, frozen=True):
    """A GLM, whose loss is half the deviance. Boosted `trees` enter as an offset."""

    families: ClassVar[dict[str, tuple[str, ...]]] = {name: each.links for name, each in FAMILIES.items()}

    trees: Trees | None = None

    @classmethod
    def outcome_role(cls, family: str) -> str:
        return FAMILIES[family].outcomes

    def terms(self, rows: Rows, eta: Floats, ancillary: Floats) -> Terms:
        y = rows.numbers(self.outcome)
        fit = residuals(self.family, self.link, eta, y)
        deviance = FAMILIES[self.family].deviance(y, fit.mean) + fit.excess
        pearson = fit.score**2 / fit.expected if self.has_dispersion else None
        return Terms(deviance / 2, [Part(fit.score, fit.observed, expected=fit.expected)], pearson)

    def start(self, outcome: Marginal) -> Floats:
        with np.errstate(all="ignore"):
            return LINKS[self.link].predictor(np.array([outcome.mean]))

    def mean(self, eta: Floats, ancillary: Floats) -> Floats:
        return LINKS[self.link].mean(eta).value

    def cells(self) -> list[Cells]:
        return [Cells(self.design, by=(self.outcome,))]

    @property
    def ratio(self) -> str | None:
        return _RATIOS.get((self.family, self.link))

    @property
    def has_dispersion(self) -> bool:
        return FAMILIES[self.family].has_dispersion

    @property
    def is_linear(self) -> bool:
        return (self.family, self.link) == ("gaussian", "identity")

    @property
    def is_canonical(self) -> bool:
        return self.link == self.families[self.family][0]

    @property
    def shared_part(self) -> Self:
        return replace(self, own=None, trees=None)

    def offsets(self, rows: Rows) -> Floats | float:
        offset = super().offsets(rows)
        if self.trees is None:
            return offset
        return np.asarray(offset + self.trees.predict(rows)[self.lanes(rows), np.arange(len(rows))])

    def lanes(self, rows: Rows) -> Codes:
        """Each row's arm, if the design has a copy for each."""
        arm = self.design.arm if isinstance(self.design, Extended) else None
        return np.zeros(len(rows), np.intp) if arm is None else rows.numbers(arm).astype(np.intp)

    def residuals(self, rows: Rows, coefficients: Floats) -> Residuals:
        return residuals(
            self.family, self.link, self.predictor(rows, coefficients), rows.numbers(self.outcome)
        )

    def information(self, rows: Rows, theta: Floats, robust: bool) -> Floats:
        fit, weights = self.residuals(rows, theta), self.prior_weights(rows)
        return self._outer(rows, theta, (weights * fit.score) ** 2 if robust else weights * fit.expected)

    def shrunk_sums(self, rows: Rows, theta: Floats, inverse: Floats) -> tuple[Floats, Floats]:
        fit, weights = self.residuals(rows, theta), self.prior_weights(rows)
        coded = rows.coded(self.design) if self.own is None else None
        forms = coded.forms(inverse) if coded else leverages(self.columns(rows, theta), inverse)
        information = weights * fit.expected
        return sandwich_sums(
            (weights * fit.score)[:, None],
            np.sqrt(information)[:, None],
            information * forms,
            None if self.weights is None else weights,
            lambda each, factors: self._outer(rows, theta, factors * each[:, 0] ** 2),
        )

    def _outer(self, rows: Rows, theta: Floats, factors: Floats) -> Floats:
        """X' diag(factors) X, which keeps categories with many levels as codes where it can."""
        if self.own is not None:
            return gram(self.columns(rows, theta), factors)
        return self.products(rows, factors, factors)[1]
