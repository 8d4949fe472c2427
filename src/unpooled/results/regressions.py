"""The results of regressions, named and typed as in statsmodels."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from unpooled.errors import InputError
from unpooled.estimation.estimates import Estimates
from unpooled.estimation.fitting import Regression, RegressionFit
from unpooled.estimation.plans import Plan
from unpooled.formula.formulas import written
from unpooled.formula.values import Floats
from unpooled.models.glm import Glm
from unpooled.numerics.student import wald_p
from unpooled.queries.learning.learners import Learner
from unpooled.regression.analysis import RegressionPlan
from unpooled.regression.cox import CoxFit, CoxPlan
from unpooled.results.base import Result, Run, frame
from unpooled.results.predicting import predict

if TYPE_CHECKING:
    import pandas as pd


def _series(estimates: Estimates, field: str = "estimate") -> "pd.Series[float]":
    import pandas as pd

    return pd.Series([getattr(each, field) for each in estimates.each.values()], list(estimates.names), float)


class RegressionResult(Result):
    """Coefficients and their errors. `aliased` columns were dropped."""

    def __init__(self, plan: Plan, found: Regression, run: Run) -> None:
        super().__init__(plan, found, run)
        self._design, self._terms, self.aliased = found.design, found.coefficients, found.aliased
        if self.imputation is not None and (shares := self._terms.missing_information) is not None:
            self.imputation["missing_information"] = dict(
                zip(self._terms.names, shares.tolist(), strict=True)
            )

    @property
    def params(self) -> "pd.Series[float]":
        return _series(self._terms)

    @property
    def bse(self) -> "pd.Series[float]":
        return _series(self._terms, "std_error")

    @property
    def pvalues(self) -> "pd.Series[float]":
        return _series(self._terms, "p_value")

    @property
    def knots(self) -> dict[str, tuple[float, ...]]:
        """Each spline's knots, from its lower bound to its upper."""
        factors = (factor for term in self._design.terms for factor in term)
        return {factor.label: factor.knots for factor in factors if hasattr(factor, "knots")}

    def conf_int(self, level: float = 0.95) -> "pd.DataFrame":
        """Lower limits in column 0, and upper ones in column 1."""
        import pandas as pd

        return pd.DataFrame(
            [each.conf_int(level) for each in self._terms.each.values()], list(self._terms.names)
        )

    def cov_params(self) -> "pd.DataFrame":
        import pandas as pd

        names = list(self._terms.names)
        return pd.DataFrame(self._terms.covariance, names, names, copy=True)

    def to_dict(self) -> dict[str, Any]:
        return {
            "terms": self._terms.records(),
            "aliased": self.aliased,
            "clusters": self._terms.clusters,
            "imputation": self.imputation,
            "knots": {label: list(knots) for label, knots in self.knots.items()},
        } | super().to_dict()


class GlmResult(RegressionResult):
    """A fitted regression. Ancillary parameters are an attribute, such as an ordinal model's `thresholds`."""

    def __init__(self, plan: RegressionPlan, found: RegressionFit, run: Run) -> None:
        super().__init__(plan, found, run)
        self._plan, self._fit = plan, found
        self.formula, self.family, self.link = run.arguments["formula"], plan.family, plan.link
        self.deviance = found.deviance
        self.scale = found.dispersion
        self.last_step = found.last_step
        if found.ancillary is not None:
            setattr(self, found.model.ancillary_title, _series(found.ancillary))

    @property
    def history(self) -> "pd.DataFrame":
        """A row for each round of a solver's training."""
        return frame(self._fit.history, "round")

    def predict(self, frame: Any, site: str | None = None) -> "pd.Series[float] | pd.DataFrame":
        """Each row's mean outcome or chance of each level, or NaN if it lacks a value.

        `site` is the column for `SITE` terms.
        """
        model, theta = self._fit.model, self._fit.parameters.values
        return predict(model, lambda rows: model.predict(rows, theta), frame, site, self._run.reading)

    def predictor(self) -> tuple[Learner, Floats]:
        """The model as `evaluate` takes it."""
        if not isinstance(model := self._fit.model, Glm):
            raise InputError(f"evaluate takes a binomial model, not family={self.family!r}.")
        return Learner(model), self._fit.parameters.values

    def to_dict(self) -> dict[str, Any]:
        plan, model, ancillary = self._plan, self._fit.model, self._fit.ancillary
        return {
            "formula": self.formula,
            "family": self.family,
            "link": self.link,
            "ratio": model.ratio,
            "cov": plan.cov,
            "shrunk": plan.shrunk,
            "penalty": plan.penalty,
            "firth": plan.firth,
            "deviance": self.deviance,
            "scale": float(self.scale),
            "ancillary": model.ancillary_title if ancillary else None,
            **({model.ancillary_title: ancillary.records()} if ancillary else {}),
        } | super().to_dict()


class CoxResult(RegressionResult):
    """Log hazard ratios and their errors. `grid` is None if times were exact.

    After imputation, the log-likelihood and the test of proportional hazards are the first imputation's.
    """

    def __init__(self, plan: CoxPlan, found: CoxFit, run: Run) -> None:
        super().__init__(plan, found, run)
        self.events, self.grid, self.log_likelihood = found.events, found.grid, found.log_likelihood
        self._plan = plan
        self._trends = found.trends
        self._ratios = replace(found.coefficients, ratio=True)

    def _trend_records(self) -> list[dict[str, Any]]:
        return [
            {"term": term, "statistic": statistic, "df": df, "p_value": wald_p(statistic, df)}
            for term, statistic, df in self._trends
        ]

    @property
    def hazard_ratios(self) -> "pd.DataFrame":
        """Each column's hazard ratio, with its 95% interval."""
        records = [
            {
                "name": each["name"],
                "hazard_ratio": each["estimate"],
                "low": each["ci"][0],
                "high": each["ci"][1],
            }
            for each in self._ratios.records()
        ]
        return frame(records, "name")

    @property
    def proportional_hazards(self) -> "pd.DataFrame":
        """For each term, and for all, the test that its hazard ratios hold steady over time."""
        return frame(self._trend_records(), "term")

    def to_dict(self) -> dict[str, Any]:
        plan = self._plan
        return {
            "covariates": written(plan.covariates),
            **self._run.asked("time", "event", "entry", "where"),
            "strata": plan.strata_labels,
            "ties": plan.ties,
            "grid": self.grid,
            "ratio": "Hazard ratio",
            "cov": plan.cov,
            "hazard_ratios": self._ratios.records(),
            "proportional_hazards": self._trend_records(),
            "events": self.events,
            "log_likelihood": self.log_likelihood,
        } | super().to_dict()
