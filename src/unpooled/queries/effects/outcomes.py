"""Fitted outcome models, as data, and what they predict for a block of rows."""

import numpy as np

from unpooled.engine.rows import Rows
from unpooled.formula.expressions import Expression, Record, count_arms
from unpooled.formula.matrices import Design, Extended, Layer, SiteTerms
from unpooled.formula.values import Floats
from unpooled.models.ensembles import Trees
from unpooled.models.glm import Glm
from unpooled.models.site_coefficients import Profile, SiteCoefficients
from unpooled.numerics.families import LINKS, Mean


class Outcomes(Record, frozen=True):
    """An outcome model for each arm, fitted as one GLM: each arm's columns in turn, then site terms.

    Only `observed` rows count. Sites without a site term may have coefficients of their `own`.
    """

    design: Design | Layer
    treatment: Expression
    outcome: Expression
    family: str
    link: str
    sites: SiteTerms | None
    coefficients: Floats
    observed: Expression | None = None
    trees: Trees | None = None
    own: SiteCoefficients | None = None

    @property
    def glm(self) -> Glm:
        design = Extended(self.design, self.treatment, self.sites)
        return Glm(
            design, self.outcome, self.family, self.link, None, self.observed, self.own, trees=self.trees
        )

    @property
    def labels_rows(self) -> bool:
        return bool((self.sites and self.sites.groups.own) or (self.own and self.own.groups.own))

    def profile(self, rows: Rows) -> Profile | None:
        return None if self.own is None else self.glm.profile(rows, self.coefficients)

    def predict(self, rows: Rows) -> Mean:
        """Each row's mean under each arm."""
        model = (self.design, self.link, self.sites, self.own, self.coefficients.tobytes(), id(self.trees))
        return rows.once(model, lambda: self._predict(rows))

    def _predict(self, rows: Rows) -> Mean:
        arms = range(count_arms(self.treatment))
        split = len(arms) * self.design.width
        eta = self.coefficients[:split].reshape(len(arms), -1) @ rows.matrix(self.design).T
        if self.sites is not None:
            eta += [rows.matrix(self.sites.under(arm)) @ self.coefficients[split:] for arm in arms]
        if profile := self.profile(rows):
            eta += [profile.predictor(rows, arm) for arm in arms]
        return LINKS[self.link].mean(eta if self.trees is None else eta + self.trees.predict(rows))

    def errors(self, rows: Rows) -> Floats:
        own: Floats = (self.predict(rows).value * rows.arms(self.treatment)).sum(axis=0)
        return (rows.numbers(self.outcome) - own) * self.glm.prior_weights(rows)

    def derivatives(self, rows: Rows, in_eta: Floats) -> Floats:
        """The Jacobian of some sums in the coefficients, by the chain rule from d term / d eta by arm."""
        parts = list(in_eta @ rows.matrix(self.design))
        if self.sites is not None:
            parts.append(sum(each @ rows.matrix(self.sites.under(arm)) for arm, each in enumerate(in_eta)))
        if profile := self.profile(rows):
            return np.asarray(np.hstack(parts) + profile.in_shared(_by_site(profile, rows, in_eta)))
        return np.hstack(parts)

    def own_derivatives(self, rows: Rows, in_eta: Floats) -> Floats | None:
        """The same Jacobian in the site-specific coefficients, if there are any."""
        profile = self.profile(rows)
        return None if profile is None else _by_site(profile, rows, in_eta)


def _by_site(profile: Profile, rows: Rows, in_eta: Floats) -> Floats:
    return np.asarray(sum(profile.derivatives(rows, each, arm) for arm, each in enumerate(in_eta)))
