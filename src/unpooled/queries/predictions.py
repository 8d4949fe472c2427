"""Fitted propensity and outcome models, as data, and what they predict for a block of rows."""

from typing import NamedTuple

import numpy as np

from unpooled.design.expressions import Expression, Record
from unpooled.design.matrices import Design, Extended, Groups, Layer, SiteTerms
from unpooled.design.values import Floats
from unpooled.numerics.families import LINKS, Mean
from unpooled.numerics.gaussians import softmax
from unpooled.queries.ensembles import Trees
from unpooled.queries.glm import Glm
from unpooled.queries.membership import FederationWeights
from unpooled.queries.rows import Rows


class Aggregate(NamedTuple):
    """The global propensity and its parts. Arrays have a column for each row of data."""

    propensity: Floats
    local: Floats
    local_slope: Floats
    local_gain: Floats
    federation_weights: Floats
    class_weights: Floats

    def local_scores(self, treatment: Floats) -> Floats:
        """What multiplies a row's columns in each group's estimating equation, were the row that group's."""
        return (treatment - self.local) * self.local_gain

    def pull(self, weights: FederationWeights) -> Floats:
        """The global propensity's slope in each class's logit."""
        return self.class_weights * (self.local[weights.owner] - self.propensity)


class Propensity(Record, frozen=True):
    """e(x) = sum_k w_k(x) e_k(x). Without `weights`, each row takes its own group's e_k.

    `one_arm` is 0 or 1 for a group with one arm, and NaN for a group with a model.
    """

    groups: Groups
    design: Design | Layer | Extended
    link: str
    coefficients: Floats
    one_arm: Floats
    weights: FederationWeights | None = None
    trees: Trees | None = None

    def predict(self, rows: Rows) -> Aggregate:
        weights = self.weights and (
            self.weights.design,
            self.weights.coefficients.tobytes(),
            self.weights.owner.tobytes(),
        )
        model = (
            self.groups,
            self.design,
            self.link,
            self.coefficients.tobytes(),
            self.one_arm.tobytes(),
            id(self.trees),
        )
        return rows.once((model, weights), lambda: self._predict(rows))

    def _predict(self, rows: Rows) -> Aggregate:
        eta = self.coefficients @ rows.matrix(self.design).T
        mu = LINKS[self.link].mean(eta if self.trees is None else eta + self.trees.predict(rows))
        fitted = np.isnan(self.one_arm)[:, None]
        local, slope = np.where(fitted, mu.value, self.one_arm[:, None]), fitted * mu.slope
        labels = np.arange(len(self.groups))[:, None]
        if self.weights is None:
            classes = weights = (labels == rows.group(self.groups)).astype(float)
        else:
            classes = softmax(self.weights.logits(rows))
            weights = classes if len(classes) == len(labels) else (labels == self.weights.owner) @ classes
        gain = slope / np.maximum(mu.value * mu.complement, 1e-300)
        return Aggregate((weights * local).sum(axis=0), local, slope, gain, weights, classes)


class KnownPropensity(Record, frozen=True):
    chance: Expression


class Outcomes(Record, frozen=True):
    """A model for each arm, fitted as one GLM: the controls' columns, the treated's, then site terms.

    Only rows that are `observed` count.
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

    @property
    def glm(self) -> Glm:
        design = Extended(self.design, self.treatment, self.sites)
        return Glm(design, self.outcome, self.family, self.link, None, self.observed, self.trees)

    def predict(self, rows: Rows) -> Mean:
        """Each row's mean under control and under treatment."""
        model = (self.design, self.link, self.sites, self.coefficients.tobytes(), id(self.trees))
        return rows.once(model, lambda: self._predict(rows))

    def _predict(self, rows: Rows) -> Mean:
        split = 2 * self.design.width
        eta = self.coefficients[:split].reshape(2, -1) @ rows.matrix(self.design).T
        if self.sites is not None:
            eta += [rows.matrix(self.sites.under(arm)) @ self.coefficients[split:] for arm in (0, 1)]
        return LINKS[self.link].mean(eta if self.trees is None else eta + self.trees.predict(rows))

    def errors(self, rows: Rows) -> Floats:
        control, treated = self.predict(rows).value
        own: Floats = np.where(rows.numbers(self.treatment) == 1, treated, control)
        return (rows.numbers(self.outcome) - own) * self.glm.prior_weights(rows)

    def derivatives(self, rows: Rows, in_eta: Floats) -> Floats:
        """Those of some sums in the coefficients, from each row's in each arm's linear predictor."""
        parts = list(in_eta @ rows.matrix(self.design))
        if self.sites is not None:
            parts.append(sum(in_eta[arm] @ rows.matrix(self.sites.under(arm)) for arm in (0, 1)))
        return np.hstack(parts)
