"""Each row's weight in a target population and in its arm, and their derivatives in the fitted models.

Arrays have a row for each arm, from the control, and a column for each row of data.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from unpooled.engine.releases import Cells
from unpooled.engine.rows import Rows
from unpooled.engine.sums import Sums
from unpooled.formula.expressions import Expression, Record
from unpooled.formula.matrices import Groups
from unpooled.formula.values import Floats
from unpooled.numerics.gaussians import softmax
from unpooled.queries.effects.membership import FederationWeights, by_class
from unpooled.queries.effects.outcomes import Outcomes
from unpooled.queries.effects.propensities import Aggregate, KnownPropensity, Propensity, by_arm

# Each estimand's tilting function h(e) = a + b e + c e^2, for two arms (Li, Morgan and Zaslavsky, 2018).
TILTS = {"ate": (1, 0, 0), "att": (0, 1, 0), "atc": (1, -1, 0), "overlap": (0, 1, -1)}

Summands: TypeAlias = Callable[[Floats, Floats], Floats]
"""Each row's terms in some sums, as a linear function of its weight in the target and those in the arms."""


class Target(Record, frozen=True):
    """One group's patients as the target population.

    If it is a `target_site`, it has covariates only, and its rows are coded as controls.
    """

    groups: Groups
    place: int
    weights: FederationWeights
    target_site: bool


class InPropensity(NamedTuple):
    """The derivatives of the target's weight and the arms' weights in one binary model's propensity."""

    target: Floats
    weights: Floats


class Weighting(NamedTuple):
    """A block's weights in the `target` population, and its inverse probability `weights` in each arm.

    `chances` are the `propensities` times P(outcome observed). `fits` and `slopes` have an entry for each
    binary model of the treatment.

    With a target site, let s = P(that site | x). `share_slope` is d weight / d log s, and `share_pull` is d
    log s / d logit, by class. `recorded_slope` is d log weight / d logit P(outcome observed).
    """

    fits: list[Aggregate]
    propensities: Floats
    chances: Floats
    arms: Floats
    target: Floats
    weights: Floats
    slopes: list[InPropensity]
    share_slope: Floats | None = None
    share_pull: Floats | None = None
    recorded_slope: Floats | None = None


class Jacobian(Sums, frozen=True, tag="Slopes"):
    """The derivatives of some sums (rows) in the coefficients (columns) of each model behind the weights.

    The models are the `local` propensities, the federation `weights`, and P(outcome `recorded`).
    """

    local: Floats | None = None
    weights: Floats | None = None
    recorded: Floats | None = None


class SiteDerivatives(Sums, frozen=True):
    """The Jacobian of some sums in the site-specific coefficients, by site, coefficient and sum.

    It never leaves the site. `local` has an entry for each binary model of the treatment.
    """

    local: list[Floats | None] | None = None
    recorded: Floats | None = None
    outcomes: Floats | None = None

    def along(self, gradient: Floats) -> "SiteDerivatives":
        """The chain rule: estimates' derivatives in these coefficients, from their `gradient` in the sums."""
        *local, recorded, outcomes = (
            None if each is None else each @ gradient.T
            for each in (*(self.local or ()), self.recorded, self.outcomes)
        )
        return SiteDerivatives(local or None, recorded, outcomes)


class WeightModel(Record, frozen=True, tag="Weigher"):
    """Inverse probability weights for treatment and, with `recorded`, for having an outcome."""

    treatment: Expression
    estimand: str
    trim: float
    propensity: Propensity | KnownPropensity
    target: Target | None = None
    recorded: Outcomes | None = None

    @property
    def models(self) -> dict[int, Propensity]:
        """The fitted binary models of the treatment, by the arm whose chance each gives."""
        return self.propensity.each if isinstance(self.propensity, Propensity) else {}

    @property
    def membership(self) -> tuple[Groups, FederationWeights] | None:
        """The model of the site, if the weights rest on one."""
        if self.target is not None:
            return self.target.groups, self.target.weights
        model = self.propensity
        return (model.groups, model.weights) if isinstance(model, Propensity) and model.weights else None

    @property
    def is_aggregated(self) -> bool:
        return isinstance(self.propensity, Propensity) and self.propensity.weights is not None

    @property
    def labels_rows(self) -> bool:
        """Whether a row's weight depends on its site's label, and not on its covariates alone."""
        model = self.propensity
        within = isinstance(model, Propensity) and model.weights is None and bool(model.groups.own)
        return within or self.target is not None or bool(self.recorded and self.recorded.labels_rows)

    def site_cells(self) -> Cells:
        """The per-site cells of the local propensities and the model of the site, if the weights use that."""
        return Cells(self.propensity if self.membership else None, per_site=True)

    @property
    def has_site_coefficients(self) -> bool:
        return any(model and model.own for model in (*self.models.values(), self.recorded))

    def weighting(self, rows: Rows) -> Weighting:
        fits = [model.predict(rows) for model in self.models.values()]
        if isinstance(self.propensity, KnownPropensity):
            modelled = [rows.numbers(self.propensity.chance)]
        else:
            modelled = [fit.propensity for fit in fits]
        if modelled[1:]:
            found = self._for_everyone(rows, fits, np.array(modelled))
        elif self.target is None:
            found = self._tilted(rows, fits, modelled[0])
        else:
            found = self._targeted(rows, fits, modelled[0], self.target)
        if self.recorded is None:
            return found
        chance = self.recorded.predict(rows)
        factor = rows.numbers(self.recorded.outcome) / np.maximum(chance.value, 1e-12)
        return found._replace(
            chances=found.chances * chance.value,
            weights=found.weights * factor,
            slopes=[each._replace(weights=each.weights * factor) for each in found.slopes],
            share_slope=None if found.share_slope is None else found.share_slope * factor,
            recorded_slope=-chance.complement,
        )

    def _for_everyone(self, rows: Rows, fits: list[Aggregate], propensities: Floats) -> Weighting:
        """Three or more arms, each weighted to all patients (Imbens, 2000)."""
        kept = (propensities.min(axis=0) >= self.trim).astype(float)
        arms, chances = rows.arms(self.treatment), np.maximum(propensities, 1e-12)
        weights = arms * kept / chances
        slopes = [InPropensity(0 * kept, -weights / chances * arm[:, None]) for arm in np.eye(len(arms))]
        return Weighting(fits, propensities, chances, arms, kept, weights, slopes)

    def _tilted(self, rows: Rows, fits: list[Aggregate], e: Floats) -> Weighting:
        arms, propensities = rows.arms(self.treatment), by_arm([e])
        a, b, c = TILTS[self.estimand]
        kept = (e >= self.trim) & (e <= 1 - self.trim) if self.trim else 1.0
        tilt, tilt_slope = (a + e * (b + c * e)) * kept, (b + 2 * c * e) * kept
        chances = np.maximum(propensities, 1e-12)
        weights = arms * tilt / chances
        weights_slope = (arms * tilt_slope - weights * [[-1], [1]]) / chances
        # The efficient form of the target's weight: for the ATT it is the treatment itself, not e.
        residual = arms[1] - e
        slope = InPropensity(2 * c * residual * kept, weights_slope)
        return Weighting(fits, propensities, chances, arms, tilt + tilt_slope * residual, weights, [slope])

    def _targeted(self, rows: Rows, fits: list[Aggregate], e: Floats, target: Target) -> Weighting:
        """Both arms weighted to one site's patients, by P(that site | x)."""
        classes = softmax(target.weights.logits(rows))
        owned = target.weights.owner == target.place
        there = rows.group(target.groups) == target.place
        share = np.maximum(owned @ classes, 1e-300)
        # A target site with covariates only is in no arm, so propensities condition on being elsewhere.
        rest = np.maximum(1 - share * target.target_site, 1e-12)
        aggregated = self.is_aggregated
        e = np.minimum(e / rest, 1) if aggregated else np.where(there & target.target_site, 0.5, e)
        plain, counted = self._tilted(rows, fits, e), ~(there & target.target_site)
        weights, slope = (each * counted * share / rest for each in (plain.weights, plain.slopes[0].weights))
        return plain._replace(
            chances=plain.chances * rest,
            arms=plain.arms * counted,
            target=plain.target * there,
            weights=weights,
            slopes=[plain.slopes[0]._replace(weights=slope / rest if aggregated else slope)],
            share_slope=(weights + aggregated * target.target_site * slope * e * share) / rest,
            share_pull=classes * (owned[:, None] / share - 1),
        )

    def derivatives(self, rows: Rows, found: Weighting, summands: Summands) -> Jacobian:
        """The Jacobian of some sums in the coefficients of each model behind the weights."""
        local, weights, recorded = [], [], None
        for model, fit, slope in zip(self.models.values(), found.fits, found.slopes, strict=False):
            in_e = summands(*slope)
            local.append(_chained(in_e, fit.federation_weights * fit.local_slope, model.columns(rows)))
            if model.weights is not None:
                weights.append(_chained(in_e, fit.pull(model.weights), rows.matrix(model.weights.design)))
        if self.target is not None and found.share_slope is not None and found.share_pull is not None:
            in_share = summands(np.zeros(len(rows)), found.share_slope)
            weights.append(_chained(in_share, found.share_pull, rows.matrix(self.target.weights.design)))
        if self.recorded is not None:
            recorded = self.recorded.derivatives(rows, _in_recorded(found, summands))
        return Jacobian(
            np.hstack(local) if local else None, np.sum(weights, axis=0) if weights else None, recorded
        )

    def site_derivatives(self, rows: Rows, found: Weighting, summands: Summands) -> SiteDerivatives:
        """The same Jacobian in the site-specific coefficients."""
        local, recorded = [], None
        for model, fit, slope in zip(self.models.values(), found.fits, found.slopes, strict=False):
            profile = model.profile(rows)
            local.append(
                profile.derivatives(rows, summands(*slope) * fit.local_slope[-1]) if profile else None
            )
        if self.recorded is not None:
            recorded = self.recorded.own_derivatives(rows, _in_recorded(found, summands))
        return SiteDerivatives(local or None, recorded)


def _in_recorded(found: Weighting, summands: Summands) -> Floats:
    """Each row's derivatives in each arm's linear predictor of having an outcome."""
    assert found.recorded_slope is not None
    moved, nobody = found.weights * found.recorded_slope, np.zeros(len(found.target))
    return np.array([summands(nobody, moved * arm) for arm in np.eye(len(moved))[..., None]])


def _chained(changes: Floats, slopes: Floats, x: Floats) -> Floats:
    """The sum over rows of changes[j] * slopes[k] * x, flat in k and the columns."""
    return np.asarray(changes @ by_class(slopes, x).T)
