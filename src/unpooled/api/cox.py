"""Cox regression: `cox` and its result."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from unpooled.api.calls import remembered
from unpooled.api.coefficients import Coefficients
from unpooled.api.federation import Federation, checked_seed, run
from unpooled.api.imputing import Pooling, imputations_of, run_imputed
from unpooled.api.inference import frame
from unpooled.api.timing import Grid, Names, chi_square_p, strata_named, timing_of
from unpooled.design.expressions import SITE, call
from unpooled.design.formulas import parse_covariates, written
from unpooled.design.parsing import parse_variable, parse_where
from unpooled.errors import check_choice
from unpooled.models.survival.cox import CoxFit, CoxPlan, analyse
from unpooled.transports.traffic import Traffic

if TYPE_CHECKING:
    import pandas as pd


@remembered
def cox(
    federation: Federation,
    covariates: str | Iterable[str],
    time: str,
    event: str,
    *,
    strata: Names = None,
    entry: str | None = None,
    ties: str = "efron",
    weights: str | None = None,
    cov: str | None = None,
    cluster: str | None = None,
    where: str | None = None,
    grid: Grid = None,
    missing: str = "drop",
    imputations: int | None = None,
    seed: int | None = None,
) -> "CoxResult":
    """Fit the proportional hazards model that the pooled rows would give. See docs/survival.md.

    `cov` is "model" or "robust", and is robust by default with `weights`. Under a site policy times go on a
    `grid`, unless `SITE` is among the `strata`. docs/missing-data.md explains `missing`.

    >>> import unpooled as up
    >>> rows = up.simulation.proportional_hazards(seed=1).rows
    >>> fit = up.cox(up.Federation.from_frame(rows, site="site"), "x1 + x2", time="time", event="event")
    >>> fit.params.round(1).to_dict()
    {'x1': 0.5, 'x2': -0.5}
    """
    check_choice("ties", ties, ("efron", "breslow"))
    cov = ("model" if weights is None else "robust") if cov is None else cov
    check_choice("cov", cov, ("model", "robust", *(() if cluster is None else ("cluster",))))
    timing = timing_of(time, event, entry, grid)
    others, by_site = strata_named(strata, timing)
    plan = CoxPlan(
        timing=timing,
        terms=parse_covariates(covariates),
        strata=others,
        by_site=by_site,
        ties=ties,
        robust=cov == "robust" or cluster is not None,
        where=parse_where(where),
        weights=None if weights is None else call("nonnegative", parse_variable(weights, "weights")),
        cluster=None if cluster is None else parse_variable(cluster, "cluster"),
        imputations=imputations_of(missing, imputations),
        seed=checked_seed(seed),
    )
    asked = {"time": time, "event": event, "entry": entry, "where": where}
    if plan.imputations:
        return CoxResult(plan, asked, *run_imputed(federation, plan, analyse))
    return CoxResult(plan, asked, *run(federation, plan, analyse))


class CoxResult(Coefficients):
    """Log hazard ratios and their errors, named as in statsmodels. `grid` is None if times were exact.

    After imputation, the log-likelihood and the test of proportional hazards are the first imputation's.
    """

    _kind = "cox"

    def __init__(
        self,
        plan: CoxPlan,
        asked: dict[str, str | None],
        fit: CoxFit,
        traffic: Traffic,
        pooling: Pooling | None = None,
    ) -> None:
        super().__init__(fit.flow, traffic, fit.notes, None, arms=False)
        self._set_terms(fit.design, fit.coefficients, fit.covariance, fit.df, pooling)
        self.events, self.aliased, self.grid = fit.events, fit.aliased, fit.grid
        self.log_likelihood = fit.log_likelihood
        self._plan, self._fit, self._asked = plan, fit, asked

    def _ratio_records(self) -> list[dict[str, Any]]:
        def ratio(value: float) -> float:
            return math.exp(min(value, 700))

        return [
            {
                "name": name,
                "estimate": ratio(term.estimate),
                "ci": [*map(ratio, term.conf_int())],
                "p_value": term.p_value,
            }
            for name, term in self._terms.items()
        ]

    def _trend_records(self) -> list[dict[str, Any]]:
        return [
            {"term": term, "statistic": statistic, "df": df, "p_value": chi_square_p(statistic, df)}
            for term, statistic, df in self._fit.trends
        ]

    @property
    def hazard_ratios(self) -> "pd.DataFrame":
        """Each column's hazard ratio, with its 95% interval."""
        records = (
            {
                "name": each["name"],
                "hazard_ratio": each["estimate"],
                "low": each["ci"][0],
                "high": each["ci"][1],
            }
            for each in self._ratio_records()
        )
        return frame(list(records), "name")

    @property
    def proportional_hazards(self) -> "pd.DataFrame":
        """For each term, and for all, the test that its hazard ratios hold steady over time."""
        return frame(self._trend_records(), "term")

    def to_dict(self) -> dict[str, Any]:
        plan = self._plan
        return {
            "covariates": written(plan.terms),
            **self._asked,
            "strata": [*[SITE] * plan.by_site, *(each.label for each in plan.strata)],
            "ratio": "Hazard ratio",
            "ties": plan.ties,
            "grid": self.grid,
            "cov": "cluster" if plan.cluster else "robust" if plan.robust else "model",
            "clusters": self._fit.clusters,
            "hazard_ratios": self._ratio_records(),
            "proportional_hazards": self._trend_records(),
            "aliased": self.aliased,
            "events": self.events,
            "log_likelihood": self.log_likelihood,
        } | super().to_dict()
