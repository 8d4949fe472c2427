"""Treatment effects: `ate` and its result."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np

from unpooled.api.calls import remembered
from unpooled.api.effect import EffectResult
from unpooled.api.federation import Federation, run
from unpooled.api.imputing import announced, details_of, imputations_of
from unpooled.api.inference import Estimate, frame
from unpooled.api.planning import Covariates, plan_of
from unpooled.api.privacy import Privacy
from unpooled.api.private_ate import PrivateAteResult, private_ate
from unpooled.api.sensitivity import Sensitivity, e_value, probes_of, sensitivity_records
from unpooled.api.student import estimate_of
from unpooled.api.support import Supported
from unpooled.causal.ate import analyse
from unpooled.causal.findings import Contrasts, Findings
from unpooled.causal.nuisance import outcome_model
from unpooled.causal.pooling import analyse_imputed
from unpooled.design.parsing import check_text
from unpooled.models.fedavg import FedAvg, checked_solver
from unpooled.numerics.linalg import solve
from unpooled.transports.traffic import Traffic

if TYPE_CHECKING:
    import pandas as pd


@remembered
def ate(
    federation: Federation,
    outcome: str,
    treatment: str,
    covariates: Covariates = None,
    *,
    estimator: str = "aipw",
    strategy: str = "federated",
    weights: str = "auto",
    propensity_model: str = "auto",
    outcome_model: str = "auto",
    propensity_covariates: Covariates = None,
    outcome_covariates: Covariates = None,
    site_effects: str = "test",
    estimand: str = "ate",
    measure: str = "difference",
    normalize: bool = True,
    treated: object = None,
    where: str | None = None,
    propensity: float | str | None = None,
    trim: float | None = None,
    cluster: str | None = None,
    folds: int | None = None,
    missing: str | None = None,
    imputations: int | None = None,
    missing_outcomes: str = "drop",
    subgroups: Covariates = None,
    modifiers: Covariates = None,
    target: str | None = None,
    sensitivity: Sensitivity | Mapping[str, Any] | bool = False,
    quick: bool = False,
    solver: FedAvg | None = None,
    privacy: Privacy | None = None,
    seed: int | None = None,
) -> "AteResult | PrivateAteResult":
    """Estimate a treatment's effect as if the sites' rows were pooled. docs/effects.md explains each option.

    >>> import unpooled as up
    >>> study = up.simulation.design_a("none", seed=1)
    >>> federation = up.Federation.from_frame(study.rows, site="site")
    >>> result = up.ate(federation, outcome="y", treatment="treated", covariates=study.covariates)
    >>> low, high = result.conf_int()
    >>> low < study.effect < high
    True
    """
    plan = plan_of(
        check_text(outcome, "outcome"),
        treatment,
        covariates,
        propensity_covariates=propensity_covariates,
        outcome_covariates=outcome_covariates,
        subgroups=subgroups,
        modifiers=modifiers,
        treated=treated,
        target=target,
        where=where,
        cluster=cluster,
        propensity=propensity,
        trim=trim,
        folds=folds,
        seed=seed,
        estimator=estimator,
        strategy=strategy,
        weights=weights,
        propensity_model=propensity_model,
        outcome_model=outcome_model,
        site_effects=site_effects,
        estimand=estimand,
        measure=measure,
        normalize=normalize,
        missing=missing,
        imputations=imputations_of(missing, imputations),
        missing_outcomes=missing_outcomes,
        probes=probes_of(sensitivity),
        quick=bool(quick),
        solver=checked_solver(solver, False),
    )
    asked = {"outcome": outcome, "treatment": treatment, "where": where}
    if privacy is not None:
        return private_ate(federation, plan, privacy, asked)
    if plan.imputations:
        (findings, imputed), traffic = run(federation, plan, announced(analyse_imputed))
        return AteResult(findings, traffic, asked, details_of(imputed))
    return AteResult(*run(federation, plan, announced(analyse)), asked)


def _interaction(found: Contrasts) -> float | None:
    """The p-value of Wald's test that all subgroups share one effect."""
    from scipy.special import chdtrc, fdtrc

    if (free := len(found.effects) - 1) < 1:
        return None
    differences = np.diff(np.eye(free + 1), axis=0)
    gaps = differences @ [each.value for each in found.effects.values()]
    statistic = float(gaps @ solve(differences @ found.covariance @ differences.T, gaps))
    df = float(np.mean([min(each.df, 1e9) for each in found.effects.values()]))
    return float(chdtrc(free, statistic) if df >= 1e9 else fdtrc(free, df, statistic / free))


class AteResult(EffectResult, Supported):
    """The effect, each arm's mean, and the checks behind them."""

    def __init__(
        self,
        findings: Findings,
        traffic: Traffic,
        asked: dict[str, str | None],
        imputation: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(findings.cohort.flow, traffic, findings.notes, findings.effect.last_step, arms=True)
        self._set_effect(findings.cohort.plan, findings.effect, findings.weights, asked)
        self._set_support(findings.cohort, findings.support)
        self._findings, self.imputation, self.clusters = findings, imputation, findings.effect.clusters
        self.heterogeneity = asdict(findings.heterogeneity) if findings.heterogeneity else None

    @property
    def site_effects(self) -> dict[str, Any]:
        """The test's status and p-value, both estimates, which one was chosen, and why."""
        found = self._findings.site_effects
        return {
            "status": found.status,
            "p_value": found.p_value,
            "chosen": "adjusted" if found.use_adjusted else "unadjusted",
            "reason": found.reason,
            "unadjusted": found.unadjusted and self._on_scale(found.unadjusted).to_dict(),
            "adjusted": found.adjusted and self._on_scale(found.adjusted).to_dict(),
            "external_controls": found.external and Estimate(*found.external).to_dict(),
        }

    def _local_records(self) -> list[dict[str, Any]]:
        local = self._findings.local_effects or {}
        return [{"site": site} | self._on_scale(effect).to_dict() for site, effect in local.items()]

    @property
    def site_estimates(self) -> "pd.DataFrame":
        """The local estimates of a meta-analysis."""
        return frame(self._local_records(), "site")

    def _subgroup_records(self) -> list[dict[str, Any]]:
        told = self.n_trimmed is not None  # The levels' sizes add up to the rows that trimming kept.
        return [
            {
                "variable": variable,
                "p_value": _interaction(found),
                "levels": [
                    {"level": level, "n": found.sizes.get(level) if told else None}
                    | self._on_scale(effect).to_dict()
                    for level, effect in found.effects.items()
                ],
            }
            for variable, found in self._findings.subgroups.items()
        ]

    def _projection_records(self) -> list[dict[str, Any]]:
        effects = self._findings.projection.effects if self._findings.projection else {}
        return [
            {"name": name} | estimate_of(each.value, math.sqrt(each.variance), each.df).to_dict()
            for name, each in effects.items()
        ]

    @property
    def subgroups(self) -> "pd.DataFrame":
        """The effect in each level, with the p-value of its variable's test of interaction."""
        records = [
            {"variable": each["variable"], **level, "interaction": each["p_value"]}
            for each in self._subgroup_records()
            for level in each["levels"]
        ]
        return frame(records, "variable")

    @property
    def projection(self) -> "pd.DataFrame":
        """The coefficients of the line in the `modifiers` that lies nearest to patients' differences."""
        return frame(self._projection_records(), "name")

    @property
    def e_value(self) -> dict[str, float] | None:
        """The risk ratios of a hidden confounder that could explain away the estimate, and its interval's
        limit.
        """
        return e_value(self._findings)

    @property
    def sensitivity(self) -> dict[str, Any] | None:
        records = sensitivity_records(self._findings, self._on_scale)
        for each in records["trimming"] if records else ():
            if "n" in each and self._flow.shown(self.n - each["n"]) is None:
                del each["n"]
        return records

    def to_dict(self) -> dict[str, Any]:
        cohort, plan = self._findings.cohort, self._findings.cohort.plan
        model = plan.outcome_model if plan.outcome_model != "auto" else outcome_model(cohort)
        lacking = self._findings.cohort.n - cohort.moments.n
        return {
            **super().to_dict(),
            "binary": cohort.binary,
            "outcome_model": None if plan.estimator == "ipw" else model,
            "site_effects": self.site_effects,
            "heterogeneity": self.heterogeneity,
            "site_estimates": self._local_records(),
            "folds": plan.folds or None,
            "clusters": self.clusters,
            "imputation": self.imputation,
            "weighted_for_missing": cohort.flow.shown(lacking),
            "subgroups": self._subgroup_records(),
            "projection": self._projection_records(),
            "sensitivity": self.sensitivity,
        }
