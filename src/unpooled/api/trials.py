"""Several randomised trials: `trial_ate` and its result."""

import math
from collections.abc import Iterable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from unpooled.api.calls import remembered
from unpooled.api.federation import Federation, checked_seed, run
from unpooled.api.imputing import announced, details_of, imputations_of
from unpooled.api.inference import Estimate, Result, frame
from unpooled.api.student import estimate_of
from unpooled.causal.cohort import ARMS
from unpooled.causal.effects import Effect
from unpooled.causal.pooling import analyse_imputed_trials
from unpooled.causal.trial_plan import TrialPlan
from unpooled.causal.trials import TrialFindings, analyse
from unpooled.design.formulas import parse_covariates, written
from unpooled.design.parsing import parse_variable, parse_where
from unpooled.design.values import treated_level
from unpooled.transports.traffic import Traffic

if TYPE_CHECKING:
    import pandas as pd


@remembered
def trial_ate(
    federation: Federation,
    outcome: str,
    treatment: str,
    covariates: str | Iterable[str] | None = None,
    method: str = "auto",
    *,
    site_effects: str | None = None,
    measure: str = "difference",
    treated: object = None,
    where: str | None = None,
    missing: str | None = None,
    imputations: int | None = None,
    seed: int | None = None,
) -> "TrialResult":
    """Estimate the effect of a treatment that each site randomised. docs/trials.md explains each method.

    >>> import unpooled as up
    >>> study = up.simulation.trials("centres", seed=1)
    >>> federation = up.Federation.from_frame(study.rows, site="site")
    >>> result = up.trial_ate(federation, outcome="y", treatment="treated", covariates=study.covariates)
    >>> low, high = result.conf_int()
    >>> low < study.effect < high, result.rounds
    (True, 3)
    """
    plan = TrialPlan(
        parse_variable(outcome, "outcome"),
        parse_variable(treatment, "treatment"),
        None if treated is None else treated_level(treated),
        parse_covariates(covariates),
        parse_where(where),
        method,
        site_effects,
        measure,
        missing,
        imputations_of(missing, imputations),
        checked_seed(seed),
    )
    found, traffic = run(federation, plan, announced(analyse_imputed_trials) if plan.imputations else analyse)
    return TrialResult(found, traffic, {"outcome": outcome, "treatment": treatment, "where": where})


class TrialResult(Result):
    """The effect and each arm's mean. A meta-analysis adds `site_estimates` and `heterogeneity`."""

    _kind = "trial_ate"

    def __init__(self, found: TrialFindings, traffic: Traffic, asked: dict[str, str | None]) -> None:
        super().__init__(found.trials.flow, traffic, found.notes, None, arms=True)
        self._found, self._asked, self.method = found, asked, found.trials.plan.method
        self.imputation = found.imputations and details_of(found.imputations)
        self._effect = effect = self._on_scale(found.effect)
        self.estimate, self.std_error, self.p_value = effect.estimate, effect.std_error, effect.p_value
        self.means = {
            arm: estimate_of(float(mean), math.sqrt(variance), df)
            for arm, mean, variance, df in zip(
                ARMS, found.effect.means, found.effect.covariance.diagonal(), found.effect.arm_df, strict=True
            )
        }
        self.population = "all patients" + (f" with {asked['where']}" if asked["where"] else "")
        self.population += ", with sites weighted by precision" * (self.method == "meta-ivw")
        self.heterogeneity = found.heterogeneity and asdict(found.heterogeneity)

    def _on_scale(self, effect: Effect) -> Estimate:
        ratio = self._found.trials.plan.measure != "difference"
        return estimate_of(effect.value, math.sqrt(effect.variance), effect.df, ratio)

    def conf_int(self, level: float = 0.95) -> tuple[float, float]:
        return self._effect.conf_int(level)

    def _local_records(self) -> list[dict[str, Any]]:
        local = self._found.local.items()
        return [{"site": site} | self._on_scale(effect).to_dict() for site, effect in local if effect]

    @property
    def site_estimates(self) -> "pd.DataFrame":
        """The local estimates of a meta-analysis, but for ratios that are undefined."""
        return frame(self._local_records(), "site")

    def to_dict(self) -> dict[str, Any]:
        plan = self._found.trials.plan
        return {
            **self._effect.to_dict(),
            "arms": list(ARMS),
            "control": None,
            "contrasts": [{"arm": ARMS[1], **self._effect.to_dict()}],
            **self._asked,
            "treated": plan.treated,
            "covariates": written(plan.terms),
            "method": plan.method,
            "site_effects": "adjust" if plan.adjusts else "none",
            "estimand": "ate",
            "measure": plan.measure,
            "binary": not self._found.trials.outcome.varied,
            "population": self.population,
            "means": {arm: mean.to_dict() for arm, mean in self.means.items()},
            "heterogeneity": self.heterogeneity,
            "site_estimates": self._local_records(),
            "imputation": self.imputation,
            **super().to_dict(),
        }
