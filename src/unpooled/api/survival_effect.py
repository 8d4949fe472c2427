"""A treatment's effect on a time to an event: `survival_effect` and its result."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from unpooled.api.calls import remembered
from unpooled.api.curves import curve_columns, curve_frames
from unpooled.api.effect import population_of
from unpooled.api.federation import Federation, run
from unpooled.api.imputing import announced, details_of, imputations_of
from unpooled.api.inference import Estimate
from unpooled.api.planning import Covariates, plan_of
from unpooled.api.student import estimate_of
from unpooled.api.support import Supported
from unpooled.api.timing import Grid, checked_time, timing_of
from unpooled.causal.cohort import ARMS
from unpooled.causal.plan import CHOICES
from unpooled.causal.survival.effect import SurvivalFindings, SurvivalPlan, analyse
from unpooled.causal.survival.estimates import CURVES, LOG_RATIO, MEAN_GAP, MEANS, RISK_GAP, Estimates
from unpooled.causal.survival.pooling import analyse_imputed
from unpooled.design.formulas import parse_covariates, written
from unpooled.errors import InputError, check_choice
from unpooled.transports.traffic import Traffic

if TYPE_CHECKING:
    import pandas as pd


@remembered
def survival_effect(
    federation: Federation,
    time: str,
    event: str,
    treatment: str,
    covariates: Covariates = None,
    horizon: float | None = None,
    *,
    estimand: str = "ate",
    weights: str = "auto",
    propensity_model: str = "auto",
    propensity_covariates: Covariates = None,
    site_effects: str = "test",
    treated: object = None,
    where: str | None = None,
    propensity: float | str | None = None,
    trim: float | None = None,
    cluster: str | None = None,
    censoring: bool | str | Iterable[str] | None = None,
    grid: Grid = None,
    missing: str | None = None,
    imputations: int | None = None,
    seed: int | None = None,
) -> "SurvivalEffectResult":
    """The marginal hazard ratio, with each arm weighted by the federated propensity. See docs/survival.md.

    With a `horizon`, also the differences in risk and in restricted mean survival. `censoring` names the
    covariates of weights for censoring, or is True for the same ones. Other options are those of `ate`.

    >>> import unpooled as up
    >>> study = up.simulation.treated_survival(seed=1, external=True)
    >>> federation = up.Federation.from_frame(study.rows, site="site")
    >>> result = up.survival_effect(federation, "time", "event", "treated", "x1 + x2", 3, estimand="att")
    >>> low, high = result.conf_int()
    >>> low < study.truth["hazard_ratio"] < high
    True
    """
    design = plan_of(
        None,
        treatment,
        covariates,
        propensity_covariates=propensity_covariates,
        missing=missing,
        imputations=imputations_of(missing, imputations),
        seed=seed,
        treated=treated,
        where=where,
        cluster=cluster,
        propensity=propensity,
        trim=trim,
        estimator="ipw",
        estimand=estimand,
        weights=_among("weights", weights),
        propensity_model=_among("propensity_model", propensity_model),
        site_effects=site_effects,
    )
    dropout = (
        design.propensity_terms if censoring is True else parse_covariates(censoring) if censoring else None
    )
    if dropout is not None and not any(dropout):
        raise InputError("Weights for censoring need a covariate. Name one, as in censoring='age'.")
    end = None if horizon is None else checked_time(horizon, "horizon")
    plan = SurvivalPlan(design, timing_of(time, event, None, grid), end, dropout)
    asked = {"time": time, "event": event, "treatment": treatment, "where": where}
    if design.imputations:
        (findings, imputed), traffic = run(federation, plan, announced(analyse_imputed))
        return SurvivalEffectResult(plan, findings, traffic, asked, details_of(imputed))
    return SurvivalEffectResult(plan, *run(federation, plan, analyse), asked)


def _among(option: str, choice: str) -> str:
    """Flexible models need an outcome model beside them, and these estimates have none."""
    check_choice(
        option, choice, [each for each in CHOICES[option] if each not in ("forest", "boosting", "neural")]
    )
    return choice


def _estimate(found: Estimates, place: int) -> Estimate:
    error = math.sqrt(max(found.variances[place], 0))
    return estimate_of(float(found.values[place]), error, float(found.df[place]), place == LOG_RATIO)


def _by_arm(estimates: dict[str, Estimate] | None) -> dict[str, Any] | None:
    return None if estimates is None else {arm: each.to_dict() for arm, each in estimates.items()}


class SurvivalEffectResult(Supported):
    """`estimate` is the hazard ratio, and `std_error` that of its log.

    `risks` and `rmst`, the restricted mean survival times, are each arm's at the horizon. Their differences
    are treated minus control. All four are None without a horizon.
    """

    _kind = "survival_effect"

    def __init__(
        self,
        plan: SurvivalPlan,
        findings: SurvivalFindings,
        traffic: Traffic,
        asked: dict[str, str | None],
        imputation: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(findings.cohort.flow, traffic, findings.notes, None, arms=True)
        self._set_support(findings.cohort, findings.support)
        self.imputation = imputation
        self.population = population_of(plan.design, asked["where"])
        self._plan, self._findings, self._asked, found = plan, findings, asked, findings.estimates
        self._ratio = ratio = _estimate(found, LOG_RATIO)
        self.estimate, self.std_error, self.p_value = ratio.estimate, ratio.std_error, ratio.p_value
        self.horizon, self.events, self.exact = plan.horizon, findings.events, findings.exact
        self.risk_difference = self.rmst_difference = self.risks = self.rmst = None
        if plan.horizon is not None:
            self.risk_difference, self.rmst_difference = (
                _estimate(found, RISK_GAP),
                _estimate(found, MEAN_GAP),
            )
            alive = (_estimate(found, CURVES.start + place) for place in (0, 1))
            self.risks = {
                arm: replace(each, estimate=1 - each.estimate) for arm, each in zip(ARMS, alive, strict=True)
            }
            self.rmst = {arm: _estimate(found, MEANS.start + place) for place, arm in enumerate(ARMS)}

    def conf_int(self, level: float = 0.95) -> tuple[float, float]:
        return self._ratio.conf_int(level)

    @property
    def curves(self) -> dict[str, "pd.DataFrame"]:
        """For each arm: the time, adjusted survival, its error, its 95% limits, and the rows at risk."""
        return curve_frames(self._findings.curves, "survival")

    @property
    def site_effects(self) -> dict[str, Any]:
        """The test's status and p-value, both hazard ratios, which one was chosen, and why."""
        found, (unadjusted, adjusted) = self._findings.site_effects, self._findings.by_site
        return {
            "status": found.status,
            "p_value": found.p_value,
            "chosen": "adjusted" if found.use_adjusted else "unadjusted",
            "reason": found.reason,
            "unadjusted": _estimate(unadjusted, LOG_RATIO).to_dict(),
            "adjusted": adjusted and _estimate(adjusted, LOG_RATIO).to_dict(),
            "external_controls": None,
        }

    def to_dict(self) -> dict[str, Any]:
        plan, findings = self._plan, self._findings
        return {
            **self._ratio.to_dict(),
            "arms": list(ARMS),
            "control": None,
            "contrasts": [{"arm": ARMS[1], **self._ratio.to_dict()}],
            **self._asked,
            **{
                name: getattr(plan.design, name)
                for name in ("estimand", "propensity_model", "trim", "treated")
            },
            "weights": findings.weights,
            "population": self.population,
            "censoring": plan.censoring and written(plan.censoring),
            "imputation": self.imputation,
            "horizon": self.horizon,
            "events": self.events,
            "exact": self.exact,
            "clusters": findings.estimates.clusters,
            "risk_difference": self.risk_difference and self.risk_difference.to_dict(),
            "rmst_difference": self.rmst_difference and self.rmst_difference.to_dict(),
            "risks": _by_arm(self.risks),
            "rmst": _by_arm(self.rmst),
            "curves": {arm: curve_columns(curve, "survival") for arm, curve in findings.curves.items()},
            "site_effects": self.site_effects,
        } | super().to_dict()
