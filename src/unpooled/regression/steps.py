"""The rounds of a regression's fit. One that is likely to be the last also fetches what the errors need."""

from dataclasses import replace
from typing import TypeAlias

import numpy as np
from msgspec import structs

from unpooled.engine.rounds import Analysis, RowFilter, ask, done, together
from unpooled.estimation.fitting import approximate, fit_glm, null_start
from unpooled.formula.matrices import Design
from unpooled.formula.values import Floats
from unpooled.models.equations import Equations, Marginal
from unpooled.models.glm import Glm
from unpooled.numerics import firth
from unpooled.numerics.linalg import independent, inverse
from unpooled.numerics.newton import CHECKED, EXACT, Point, Solution, Stopping, newton
from unpooled.queries.glm_steps import FirthTerms
from unpooled.queries.meat import Meat
from unpooled.queries.regression import ClusterMeat, Information, SandwichSums, score_point
from unpooled.regression.options import RegressionOptions

# Firth's coefficients are always finite, so slow steps there are no sign of separation.
_FIRTH = replace(EXACT, separated=0.0)
# A step that changes the Hessian this little changes no error by a millionth.
_SETTLED = replace(EXACT, settled=1e-6)


ErrorSums: TypeAlias = Floats | Meat | SandwichSums | None


def stopping_for(plan: RegressionOptions) -> Stopping:
    return CHECKED if plan.quick or plan.solver else _FIRTH if plan.firth else _SETTLED


class Steps:
    """The evaluations of one regression's fit.

    `reported` maps its parameters to those for uncentred columns, then to the ancillary ones as reported.
    """

    def __init__(
        self, plan: RegressionOptions, row_filter: RowFilter, model: Equations, design: Design
    ) -> None:
        self._plan, self._row_filter, self._model = plan, row_filter, model
        plain = np.eye(model.size)
        plain[: design.width, : design.width] = design.uncentring
        self.reported = np.vstack([plain, model.reported @ plain[[0, *range(design.width, model.size)]]])
        self._reach: Floats | None = None
        self._lowest = self._lowest_penalised = np.inf
        self._before: tuple[Floats, Floats] | None = None
        self._first = self._recent = self._ridge = np.zeros((model.size,) * 2)
        self._best: Floats | None = None

    def fit(self, n: int, outcome: Marginal, ridge: Floats, start: Floats | None) -> Analysis[Solution]:
        """A GLM has a start that saves rounds. Any other model starts from its fit with no covariate."""
        row_filter, model, stopping = self._row_filter, self._model, stopping_for(self._plan)
        self._ridge = ridge
        if start is not None or not isinstance(model, Glm):
            start = null_start(model, outcome) if start is None else start
            return (yield from newton(self._evaluate, start, stopping, ridge))
        rough = yield from approximate(row_filter, model, n, outcome.mean, stopping)
        self._first = self._best = rough.information + ridge
        return (
            yield from fit_glm(
                row_filter, model, n, outcome.mean, stopping, ridge, self._evaluate, rough=rough
            )
        )

    def meat(self, theta: Floats, inverted: Floats | None = None) -> Analysis[ErrorSums]:
        """The sums for the covariance, if any. Clusters and shrinkage need the information `inverted`."""
        plan, row_filter, model = self._plan, self._row_filter, self._model
        if plan.cluster is not None and inverted is not None:
            return ask(ClusterMeat(row_filter, model, theta, plan.cluster, inverted, self.reported))
        if plan.shrunk and inverted is not None:
            return ask(Information(row_filter, model, theta, True, inverted))
        if (
            plan.cluster is not None
            or plan.shrunk
            or (plan.cov == "model" and model.is_canonical and model.own is None)
        ):
            return done(None)
        return ask(Information(row_filter, model, theta, plan.cov == "robust"))

    def _early_meat(self, theta: Floats) -> Analysis[ErrorSums]:
        """The meat, asked for with a step that is likely to be the last, to save a round.

        The shrunk sandwich takes leverages from the best point so far. A quick fit leaves clusters out under
        the starting information, and turns their influences back into scores.
        """
        if self._plan.shrunk and self._best is not None:
            return (yield from self.meat(theta, inverse(self._best)))
        if not self._plan.quick or self._plan.cluster is None:
            return (yield from self.meat(theta))
        meat = yield from self.meat(theta, inverse(self._first))
        assert isinstance(meat, Meat) and meat.left_out is not None
        scores = self._first @ meat.left_out.products @ self._first
        return structs.replace(meat, left_out=structs.replace(meat.left_out, products=scores))

    def _is_near(self, theta: Floats) -> bool:
        """Whether a logit or log GLM's working weights have nearly converged, so a short step may be last."""
        plan = self._plan
        short_steps = plan.equations is Glm and plan.link in ("logit", "log") and plan.family != "gaussian"
        if self._before is None or not short_steps or plan.firth:
            return False
        step, information = theta - self._before[0], self._before[1]
        with np.errstate(all="ignore"):
            return bool(step @ information @ step < 0.02 * information[0, 0])

    def _evaluate(self, theta: Floats, likely_last: bool) -> Analysis[Point]:
        row_filter = self._row_filter
        model = self._model
        tails = self._reach is None and self._is_near(theta)
        point, meat, extra = yield from together(
            score_point(row_filter, model, theta, tails),
            self._early_meat(theta) if likely_last else done(None),
            ask(FirthTerms(row_filter, model, theta, self._recent))
            if self._plan.firth and isinstance(model, Glm)
            else done(None),
        )
        if extra is not None and point.is_finite:
            active = independent(point.information)
            self._recent = inverse(point.information, active)
            point = firth.penalised(point, extra.slopes, extra.curvature, active)
        self._before = theta, point.information
        self._lowest = np.fmin(self._lowest, point.loss)
        penalised = point.loss + float(theta @ self._ridge @ theta) / 2
        if point.is_finite and penalised <= self._lowest_penalised:
            self._lowest_penalised, self._best = penalised, point.details.information + self._ridge
        if tails and point.is_finite and point.loss == self._lowest:  # A failed step's weights mislead.
            self._reach = point.details.cubes / np.maximum(np.abs(point.information.diagonal()), 1e-300)
        result: Point = replace(point, details=(point.details, meat), reach=self._reach)
        return result
