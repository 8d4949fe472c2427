"""Queries for a treatment effect: its estimating equations and their derivatives."""

from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np
from msgspec.structs import replace

from unpooled.engine.releases import Cells, Releases
from unpooled.engine.rounds import Query
from unpooled.engine.rows import Rows
from unpooled.engine.sums import Sums
from unpooled.formula.expressions import Expression, Record, count_arms
from unpooled.formula.matrices import Design, Products
from unpooled.formula.values import Floats
from unpooled.queries.effects.membership import by_class
from unpooled.queries.effects.outcomes import Outcomes
from unpooled.queries.effects.site_effects import Shifts
from unpooled.queries.effects.weighting import Jacobian, SiteDerivatives, Weighting, WeightModel


class Totals(NamedTuple):
    """The positions of an estimator's sums: the target's weight, then three sums for each arm.

    An arm's AIPW mean is predicted / target + residual / weight.
    """

    target: int
    predicted: range
    weight: range
    residual: range

    @classmethod
    def of(cls, arms: int) -> "Totals":
        return cls(0, *(range(start, start + arms) for start in (1, 1 + arms, 1 + 2 * arms)))


class Estimator(Record, frozen=True):
    """The terms of AIPW, or of IPW without `outcomes`. `shifts` adds site constants to the predictions.

    With a `subgroup_basis`, each of the `Totals` is taken once for each of its columns, weighted by it.
    """

    weight_model: WeightModel
    outcome: Expression
    outcomes: Outcomes | None
    shifts: Shifts | None = None
    subgroup_basis: Design | Products | None = None

    def predictions(self, rows: Rows) -> tuple[Floats, Floats]:
        """Each arm's predicted outcome, and its slope in the linear predictor."""
        value = slope = np.zeros((count_arms(self.weight_model.treatment), len(rows)))
        if self.outcomes is not None:
            value, _, slope, _ = self.outcomes.predict(rows)
        return (value if self.shifts is None else value + self.shifts.of(rows)), slope

    def by_subgroup(self, rows: Rows, terms: Floats) -> Floats:
        return terms if self.subgroup_basis is None else by_class(terms, rows.matrix(self.subgroup_basis))

    def terms(self, rows: Rows, predicted: Floats, target: Floats, weights: Floats) -> Floats:
        errors = rows.numbers(self.outcome) - predicted
        return self.by_subgroup(rows, np.vstack([target, target * predicted, weights, weights * errors]))

    def in_predictions(self, rows: Rows, weighting: Weighting) -> Floats:
        """The derivatives of each row's terms in its predicted outcome under each arm."""
        count = len(weighting.weights)
        at, plain = Totals.of(count), np.zeros((count, 1 + 3 * count, len(rows)))
        for arm in range(count):
            plain[arm, at.predicted[arm]] = weighting.target
            plain[arm, at.residual[arm]] = -weighting.weights[arm]
        return np.array([self.by_subgroup(rows, each) for each in plain])

    def site_derivatives(self, rows: Rows) -> SiteDerivatives:
        """The sums' Jacobian in the site-specific coefficients. `rows` must be whole sites."""

        def on_block(block: Rows) -> SiteDerivatives:
            weighting = self.weight_model.weighting(block)
            predicted, slope = self.predictions(block)
            found = self.weight_model.site_derivatives(
                block, weighting, partial(self.terms, block, predicted)
            )
            if self.outcomes is None:
                return found
            in_eta = self.in_predictions(block, weighting) * slope[:, None]
            return replace(found, outcomes=self.outcomes.own_derivatives(block, in_eta))

        if self.weight_model.has_site_coefficients or (self.outcomes and self.outcomes.own):
            return rows.sum(on_block)
        return SiteDerivatives()

    def cells(self) -> list[Cells]:
        """Without labels, no sum of the outcome model's columns is over one site's rows."""
        if self.weight_model.labels_rows or (self.outcomes and self.outcomes.labels_rows):
            return [Cells(self, per_site=True)]
        shifts = [Cells(self.subgroup_basis, per_site=True), *self.shifts.test.cells()] if self.shifts else []
        return [Cells(self), self.weight_model.site_cells(), *shifts]


class EffectSums(Sums, frozen=True):
    """The sums, and their derivatives in each model's coefficients and in the sites' shifts."""

    totals: Floats
    weighting: Jacobian
    outcomes: Floats | None
    shifts: Floats | None


class EffectScores(Query[EffectSums], frozen=True):
    releases: ClassVar[Releases] = Releases("weighted sums for an effect and its error")
    estimator: Estimator

    def cells(self) -> list[Cells]:
        return self.estimator.cells()

    def on_block(self, rows: Rows) -> EffectSums:
        model = self.estimator
        weighting = model.weight_model.weighting(rows)
        predicted, slope = model.predictions(rows)
        terms = partial(model.terms, rows, predicted)
        in_mu = model.in_predictions(rows, weighting)
        return EffectSums(
            terms(weighting.target, weighting.weights).sum(axis=1),
            model.weight_model.derivatives(rows, weighting, terms),
            None if model.outcomes is None else model.outcomes.derivatives(rows, in_mu * slope[:, None]),
            None if model.shifts is None else in_mu.sum(axis=0) @ model.shifts.labels(rows).T,
        )
