"""Fitted propensity models, as data, and what they predict for a block of rows."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from unpooled.engine.rows import Rows
from unpooled.errors import PolicyError
from unpooled.formula.expressions import Expression, Record
from unpooled.formula.matrices import Design, Extended, Groups, Layer
from unpooled.formula.values import Floats
from unpooled.models.ensembles import Trees
from unpooled.models.glm import Glm
from unpooled.models.site_coefficients import Profile, SiteCoefficients
from unpooled.numerics.families import LINKS
from unpooled.numerics.gaussians import softmax
from unpooled.queries.effects.membership import FederationWeights

_EDGE = 1e-12


class Aggregate(NamedTuple):
    """The global propensity and its parts. Arrays have a column for each row of data."""

    propensity: Floats
    local: Floats
    local_slope: Floats
    local_gain: Floats
    federation_weights: Floats
    class_weights: Floats

    def local_scores(self, treatment: Floats) -> Floats:
        """The residual that times x is a row's score in each group's model, were the row that group's."""
        return (treatment - self.local) * self.local_gain

    def pull(self, weights: FederationWeights) -> Floats:
        """The derivative of e(x) in each class's logit: P(class | x) (e_k(x) - e(x))."""
        return self.class_weights * (self.local[weights.owner] - self.propensity)


class Propensity(Record, frozen=True):
    """e(x) = sum_k w_k(x) e_k(x). Without `weights`, each row takes its own group's e_k.

    `one_arm` is 0 or 1 for a group with one arm, and NaN for a group with a model. The last group's sites may
    add coefficients of their `own`. A `base` is another propensity, which enters as an offset.

    With two arms this is the chance of treatment. With more, each arm has a model of itself against the rest
    (McCaffrey and others, 2013): this is the control's, and `others` are those of the other arms.
    """

    groups: Groups
    design: Design | Layer | Extended
    link: str
    coefficients: Floats
    one_arm: Floats
    weights: FederationWeights | None = None
    trees: Trees | None = None
    own: SiteCoefficients | None = None
    base: "Propensity | None" = None
    others: tuple["Propensity", ...] = ()

    @property
    def each(self) -> dict[int, "Propensity"]:
        """The binary models, by the arm whose chance each gives."""
        return dict(enumerate((self, *self.others))) if self.others else {1: self}

    def aggregated(self, weights: FederationWeights | None) -> "Propensity":
        """The same local models under these federation weights."""
        others = tuple(replace(each, weights=weights) for each in self.others)
        return replace(self, weights=weights, others=others)

    def split(self, columns: Floats) -> list[Floats]:
        """An array with a column for each coefficient of every model, cut into each model's part."""
        return np.split(columns, np.cumsum([each.coefficients.size for each in self.each.values()])[:-1], 1)

    def profile(self, rows: Rows) -> Profile | None:
        if self.own is None or self.own.arm is None:
            return None
        model = Glm(self.design, self.own.arm, "binomial", self.link)
        return self.own.profile(rows, model, self.coefficients[-1])

    def columns(self, rows: Rows) -> Floats:
        """The slope of each row's linear predictor in its group's coefficients."""
        x, profile = rows.matrix(self.design), self.profile(rows)
        return x if profile is None else profile.residualised(rows, x)

    def as_offset(self, rows: Rows) -> Floats:
        """e(x) on the scale of the link."""
        if self.weights is None:
            raise PolicyError("A propensity can be an offset only if it is a function of the covariates.")
        return LINKS[self.link].predictor(np.clip(self.predict(rows).propensity, _EDGE, 1 - _EDGE))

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
            self.own,
            id(self.base),
        )
        return rows.once((model, weights), lambda: self._predict(rows))

    def _predict(self, rows: Rows) -> Aggregate:
        eta = self.coefficients @ rows.matrix(self.design).T
        one_arm = self.one_arm[:, None]
        if self.trees is not None:
            eta += self.trees.predict(rows)
        if self.base is not None:
            eta += self.base.as_offset(rows)
        if profile := self.profile(rows):
            eta += profile.predictor(rows)
            only_arm = profile.only_arm(rows)
            one_arm = np.where(np.isnan(only_arm), one_arm, only_arm)
        mu, fitted = LINKS[self.link].mean(eta), np.isnan(one_arm)
        local, slope = np.where(fitted, mu.value, one_arm), fitted * mu.slope
        labels = np.arange(len(self.groups))[:, None]
        if self.weights is None:
            classes = weights = (labels == rows.group(self.groups)).astype(float)
        else:
            classes = softmax(self.weights.logits(rows))
            weights = classes if len(classes) == len(labels) else (labels == self.weights.owner) @ classes
        gain = slope / np.maximum(mu.value * mu.complement, 1e-300)
        return Aggregate((weights * local).sum(axis=0), local, slope, gain, weights, classes)


class SharedSlopes(Glm, frozen=True, kw_only=True):
    """A model of the treatment with another propensity, the `base`, as its offset."""

    base: Propensity

    def offsets(self, rows: Rows) -> Floats:
        return self.base.as_offset(rows)


def by_arm(chances: list[Floats]) -> Floats:
    """Every arm's propensity, from the binary models'. A single model e gives (1 - e, e)."""
    return np.array(chances if chances[1:] else [1 - chances[0], chances[0]])


class KnownPropensity(Record, frozen=True):
    chance: Expression
