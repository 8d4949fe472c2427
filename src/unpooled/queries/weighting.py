"""Each row's weight in a target population and in its arm, and how those move with the fitted models."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from unpooled.design.expressions import Expression, Record
from unpooled.design.matrices import Groups
from unpooled.design.values import Floats
from unpooled.numerics.gaussians import softmax
from unpooled.queries.membership import FederationWeights, by_class
from unpooled.queries.outcomes import Outcomes
from unpooled.queries.propensities import Aggregate, KnownPropensity, Propensity
from unpooled.queries.rows import Rows
from unpooled.queries.sums import Sums

# An estimand weights the population by h(e) = a + b e + c e^2.
TILTS = {"ate": (1, 0, 0), "att": (0, 1, 0), "atc": (1, -1, 0), "overlap": (0, 1, -1)}

Terms: TypeAlias = Callable[[Floats, Floats], Floats]


class Target(Record, frozen=True):
    """One group's patients as the population. A `bystander` has covariates only, and passes for controls."""

    groups: Groups
    place: int
    weights: FederationWeights
    bystander: bool


class Weighting(NamedTuple):
    """Pairs are control, then treated. Slopes are in the propensity.

    With a target site, `share_slope` is the weights' in the log of its federation weight, and `share_pull` is
    that log's in each class's logit. `recorded_slope` is their log's in the predictor of being recorded.
    """

    aggregate: Aggregate | None
    propensity: Floats
    chances: Floats
    arms: Floats
    target: Floats
    target_slope: Floats
    weights: Floats
    weights_slope: Floats
    share_slope: Floats | None = None
    share_pull: Floats | None = None
    recorded_slope: Floats | None = None


class Slopes(Sums, frozen=True):
    """A row for each of some sums, and a column for each coefficient of a model behind the weights."""

    local: Floats | None = None
    weights: Floats | None = None
    recorded: Floats | None = None


class Weigher(Record, frozen=True):
    """`recorded` models whether a row has its outcome, and those that have stand in for the rest."""

    treatment: Expression
    estimand: str
    trim: float
    propensity: Propensity | KnownPropensity
    target: Target | None = None
    recorded: Outcomes | None = None

    @property
    def membership(self) -> tuple[Groups, FederationWeights] | None:
        """The model of the site, if the weights rest on one."""
        if self.target is not None:
            return self.target.groups, self.target.weights
        model = self.propensity
        return (model.groups, model.weights) if isinstance(model, Propensity) and model.weights else None

    @property
    def labels_rows(self) -> bool:
        """Whether a row's weight depends on its site's label, and not on its covariates alone."""
        model = self.propensity
        within = isinstance(model, Propensity) and model.weights is None and bool(model.groups.own)
        return within or self.target is not None or bool(self.recorded and self.recorded.labels_rows)

    @property
    def by_site(self) -> tuple[object, ...]:
        """The columns of the sites' own models, and of the model of the site."""
        return (self.propensity,) if self.membership else ()

    def weighting(self, rows: Rows) -> Weighting:
        if isinstance(self.propensity, Propensity):
            aggregate = self.propensity.predict(rows)
            e = aggregate.propensity
        else:
            aggregate, e = None, rows.numbers(self.propensity.chance)
        found = (
            self._tilted(rows, aggregate, e)
            if self.target is None
            else self._targeted(rows, aggregate, e, self.target)
        )
        if self.recorded is None:
            return found
        chance = self.recorded.predict(rows)
        factor = rows.numbers(self.recorded.outcome) / np.maximum(chance.value, 1e-12)
        return found._replace(
            chances=found.chances * chance.value,
            weights=found.weights * factor,
            weights_slope=found.weights_slope * factor,
            share_slope=None if found.share_slope is None else found.share_slope * factor,
            recorded_slope=-chance.complement,
        )

    def _tilted(self, rows: Rows, aggregate: Aggregate | None, e: Floats) -> Weighting:
        w, (a, b, c) = rows.numbers(self.treatment), TILTS[self.estimand]
        kept = (e >= self.trim) & (e <= 1 - self.trim) if self.trim else 1.0
        tilt, tilt_slope = (a + e * (b + c * e)) * kept, (b + 2 * c * e) * kept
        arms, chances = np.array([1 - w, w]), np.maximum([1 - e, e], 1e-12)
        weights = arms * tilt / chances
        weights_slope = (arms * tilt_slope - weights * [[-1], [1]]) / chances
        # The efficient form of the target's weight: for the ATT it is the treatment itself, not e.
        target = tilt + tilt_slope * (w - e)
        return Weighting(aggregate, e, chances, arms, target, 2 * c * (w - e) * kept, weights, weights_slope)

    def _targeted(self, rows: Rows, aggregate: Aggregate | None, e: Floats, target: Target) -> Weighting:
        classes, owned = softmax(target.weights.logits(rows)), target.weights.owner == target.place
        there, share = rows.group(target.groups) == target.place, np.maximum(owned @ classes, 1e-300)
        # A bystander's rows are in no arm, so chances are among the rest.
        rest = np.maximum(1 - share * target.bystander, 1e-12)
        aggregated = isinstance(self.propensity, Propensity) and self.propensity.weights is not None
        e = np.minimum(e / rest, 1) if aggregated else np.where(there & target.bystander, 0.5, e)
        plain, counted = self._tilted(rows, aggregate, e), ~(there & target.bystander)
        weights, slope = (each * counted * share / rest for each in (plain.weights, plain.weights_slope))
        return plain._replace(
            chances=plain.chances * rest,
            arms=plain.arms * counted,
            target=plain.target * there,
            weights=weights,
            weights_slope=slope / rest if aggregated else slope,
            share_slope=(weights + aggregated * target.bystander * slope * e * share) / rest,
            share_pull=classes * (owned[:, None] / share - 1),
        )

    def derivatives(self, rows: Rows, found: Weighting, terms: Terms) -> Slopes:
        """Those of sums of `terms`, a function that is linear in each row's target weight and arm weights."""
        local = weights = recorded = None
        nobody = np.zeros(len(rows))
        if isinstance(model := self.propensity, Propensity) and (fit := found.aggregate) is not None:
            in_e = terms(found.target_slope, found.weights_slope)
            local = _chained(in_e, fit.federation_weights * fit.local_slope, model.columns(rows))
            if model.weights is not None:
                weights = _chained(in_e, fit.pull(model.weights), rows.matrix(model.weights.design))
        if self.target is not None and found.share_slope is not None and found.share_pull is not None:
            x = rows.matrix(self.target.weights.design)
            weights = _chained(terms(nobody, found.share_slope), found.share_pull, x) + (
                0 if weights is None else weights
            )
        if self.recorded is not None:
            recorded = self.recorded.derivatives(rows, _in_recorded(found, terms))
        return Slopes(local, weights, recorded)

    @property
    def has_own(self) -> bool:
        """Whether a model behind the weights has coefficients that stay at their site."""
        return any(getattr(model, "own", None) for model in (self.propensity, self.recorded))

    def own_derivatives(self, rows: Rows, found: Weighting, terms: Terms) -> Slopes:
        """The `derivatives` in each site's own coefficients, which stay there too."""
        local = recorded = None
        model, fit = self.propensity, found.aggregate
        if isinstance(model, Propensity) and fit is not None and (profile := model.profile(rows)):
            in_e = terms(found.target_slope, found.weights_slope)
            local = profile.derivatives(rows, in_e * fit.local_slope[-1])
        if self.recorded is not None:
            recorded = self.recorded.own_derivatives(rows, _in_recorded(found, terms))
        return Slopes(local, None, recorded)


def _in_recorded(found: Weighting, terms: Terms) -> Floats:
    """Each row's derivatives in each arm's linear predictor of being recorded."""
    assert found.recorded_slope is not None
    moved, nobody = found.weights * found.recorded_slope, np.zeros(len(found.target))
    return np.array([terms(nobody, moved * arm) for arm in np.eye(2)[..., None]])


def _chained(changes: Floats, slopes: Floats, x: Floats) -> Floats:
    """The sum over rows of changes[j] * slopes[k] * x, flat in k and the columns."""
    return np.asarray(changes @ by_class(slopes, x).T)
