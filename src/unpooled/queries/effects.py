"""Queries for a treatment effect: its estimating equations and their derivatives."""

from functools import partial
from typing import ClassVar

import numpy as np
from msgspec.structs import astuple

from unpooled.design.expressions import Expression, Record
from unpooled.design.matrices import Design, Products
from unpooled.design.values import Floats
from unpooled.queries.membership import by_class
from unpooled.queries.outcomes import Outcomes
from unpooled.queries.rounds import Query
from unpooled.queries.rows import Rows
from unpooled.queries.site_effects import Shifts
from unpooled.queries.sums import Sums
from unpooled.queries.weighting import Slopes, Weigher, Weighting

# Every estimator is a function of seven sums. All but the first come in a pair: control, then treated.
TARGET, PREDICTED, WEIGHT, RESIDUAL = 0, slice(1, 3), slice(3, 5), slice(5, 7)


class Estimator(Record, frozen=True):
    """Without `outcomes` this is IPW. `shifts` adds a constant for each site to the predictions.

    With a `lens`, each of the seven sums is taken once for each of its columns, and weighted by that.
    """

    weigher: Weigher
    outcome: Expression
    outcomes: Outcomes | None
    shifts: Shifts | None = None
    lens: Design | Products | None = None

    def predictions(self, rows: Rows) -> tuple[Floats, Floats]:
        """Each arm's predicted outcome, and its slope in the linear predictor."""
        value = slope = np.zeros((2, len(rows)))
        if self.outcomes is not None:
            value, _, slope, _ = self.outcomes.predict(rows)
        return (value if self.shifts is None else value + self.shifts.of(rows)), slope

    def through_lens(self, rows: Rows, terms: Floats) -> Floats:
        return terms if self.lens is None else by_class(terms, rows.matrix(self.lens))

    def terms(self, rows: Rows, predicted: Floats, target: Floats, weights: Floats) -> Floats:
        errors = rows.numbers(self.outcome) - predicted
        return self.through_lens(rows, np.vstack([target, target * predicted, weights, weights * errors]))

    def in_predictions(self, rows: Rows, weighting: Weighting) -> Floats:
        """The derivatives of each row's terms in its predicted outcome under each arm."""
        plain = np.zeros((2, 7, len(rows)))
        for arm in (0, 1):
            plain[arm, PREDICTED][arm], plain[arm, RESIDUAL][arm] = weighting.target, -weighting.weights[arm]
        return np.array([self.through_lens(rows, each) for each in plain])

    def own_derivatives(self, rows: Rows) -> "OwnDerivatives":
        """Those of the sums in the coefficients that stay at each site. `rows` must be whole sites."""

        def on_block(block: Rows) -> OwnDerivatives:
            weighting, (predicted, slope) = self.weigher.weighting(block), self.predictions(block)
            in_eta = self.in_predictions(block, weighting) * slope[:, None]
            return OwnDerivatives(
                self.weigher.own_derivatives(block, weighting, partial(self.terms, block, predicted)),
                None if self.outcomes is None else self.outcomes.own_derivatives(block, in_eta),
            )

        if self.weigher.has_own or (self.outcomes and self.outcomes.own):
            return rows.sum(on_block)
        return OwnDerivatives()

    @property
    def by_site(self) -> tuple[object, ...]:
        """Without labels, no sum of the outcome model's columns is over one site's rows."""
        if self.weigher.labels_rows or (self.outcomes and self.outcomes.labels_rows):
            return (self,)
        shifts = (self.lens, *self.shifts.test.by_site) if self.shifts else ()
        return (*self.weigher.by_site, *shifts)


class OwnDerivatives(Sums, frozen=True):
    """Indexed by site, coefficient and sum. They never leave the site."""

    weighting: Slopes = Slopes()
    outcomes: Floats | None = None

    def along(self, gradient: Floats) -> "OwnDerivatives":
        """The derivatives of some estimates, whose `gradient` in the sums is given."""
        local, _, recorded, outcomes = (
            None if each is None else each @ gradient.T for each in (*astuple(self.weighting), self.outcomes)
        )
        return OwnDerivatives(Slopes(local, None, recorded), outcomes)


class EffectSums(Sums, frozen=True):
    """The sums, and their derivatives in each model's coefficients and in the sites' shifts."""

    totals: Floats
    weighting: Slopes
    outcomes: Floats | None
    shifts: Floats | None


class EffectScores(Query[EffectSums], frozen=True):
    words: ClassVar[str] = "weighted sums for an effect and its error"
    estimator: Estimator

    @property
    def by_site(self) -> tuple[object, ...]:
        return self.estimator.by_site

    def on_block(self, rows: Rows) -> EffectSums:
        model = self.estimator
        weighting, (predicted, slope) = model.weigher.weighting(rows), model.predictions(rows)
        terms, in_mu = partial(model.terms, rows, predicted), model.in_predictions(rows, weighting)
        return EffectSums(
            terms(weighting.target, weighting.weights).sum(axis=1),
            model.weigher.derivatives(rows, weighting, terms),
            None if model.outcomes is None else model.outcomes.derivatives(rows, in_mu * slope[:, None]),
            None if model.shifts is None else in_mu.sum(axis=0) @ model.shifts.labels(rows).T,
        )
