"""Treatment effects: `ate` and its result."""

import math
from collections.abc import Iterable
from dataclasses import asdict
from numbers import Real
from typing import TYPE_CHECKING, Any

from unpooled.api.effect import EffectResult
from unpooled.api.federation import Federation, checked_seed, run
from unpooled.api.inference import Estimate, frame
from unpooled.api.privacy import Privacy
from unpooled.api.private_ate import PrivateAteResult, private_ate
from unpooled.causal.ate import analyse
from unpooled.causal.cohort import ARMS
from unpooled.causal.findings import Findings
from unpooled.causal.nuisance import outcome_model
from unpooled.causal.overlap import balance
from unpooled.causal.plan import AtePlan
from unpooled.design.expressions import Constant, Expression, call
from unpooled.design.formulas import parse_covariates
from unpooled.design.parsing import parse_variable, parse_where
from unpooled.design.values import level_name
from unpooled.errors import InputError
from unpooled.models.fedavg import FedAvg, checked_solver
from unpooled.transports.traffic import Traffic

if TYPE_CHECKING:
    import pandas as pd


def ate(
    federation: Federation,
    outcome: str,
    treatment: str,
    covariates: str | Iterable[str] | None = None,
    *,
    estimator: str = "aipw",
    strategy: str = "federated",
    weights: str = "auto",
    propensity_model: str = "auto",
    outcome_model: str = "auto",
    propensity_covariates: str | Iterable[str] | None = None,
    outcome_covariates: str | Iterable[str] | None = None,
    site_effects: str = "test",
    estimand: str = "ate",
    measure: str = "difference",
    normalize: bool = True,
    treated: object = None,
    where: str | None = None,
    propensity: float | str | None = None,
    trim: float | None = None,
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
    shared = parse_covariates(covariates)
    plan = AtePlan(
        outcome=parse_variable(outcome, "outcome"),
        treatment=parse_variable(treatment, "treatment"),
        treated=None
        if treated is None
        else level_name(int(treated) if isinstance(treated, bool) else treated),
        propensity_terms=shared if propensity_covariates is None else parse_covariates(propensity_covariates),
        outcome_terms=shared if outcome_covariates is None else parse_covariates(outcome_covariates),
        where=parse_where(where),
        propensity=None if propensity is None else _known(propensity),
        estimator=estimator,
        strategy=strategy,
        weights=weights,
        propensity_model=propensity_model,
        outcome_model=outcome_model,
        site_effects=site_effects,
        estimand=estimand,
        measure=measure,
        normalize=normalize,
        trim=0.0 if trim is None else trim,
        quick=bool(quick),
        solver=checked_solver(solver, False),
        seed=checked_seed(seed),
    )
    asked = {"outcome": outcome, "treatment": treatment, "where": where}
    if privacy is not None:
        return private_ate(federation, plan, privacy, asked)
    findings, traffic = run(federation, plan, analyse)
    return AteResult(findings, traffic, asked)


def _known(propensity: float | str) -> Expression:
    if isinstance(propensity, str):
        return call("chance", parse_variable(propensity, "propensity"))
    if not isinstance(propensity, Real) or not 0 < propensity < 1:
        raise InputError(f"propensity must be a column, or a number between 0 and 1, not {propensity!r}.")
    return Constant(float(propensity))


class AteResult(EffectResult):
    """The effect, each arm's mean, and the checks behind them.

    `overlap` is the mean of 1 / (e (1 - e)): 4 in a balanced trial, and larger as overlap worsens.
    """

    def __init__(self, findings: Findings, traffic: Traffic, asked: dict[str, str | None]) -> None:
        super().__init__(findings.cohort.flow, traffic, findings.notes, findings.effect.last_step, arms=True)
        self._set_effect(findings.cohort.plan, findings.effect, findings.weights, asked)
        self._findings, support = findings, findings.support
        self.overlap = support.sums.inverse_variance / self.n
        self.effective_n = dict(zip(ARMS, support.effective_sizes.tolist(), strict=True))
        self.n_trimmed = self.n - support.sums.kept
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

    def _overlap_records(self) -> list[dict[str, Any]]:
        support, flow = self._findings.support, self._flow
        # Sizes that the table of rows hides could be recovered from these by subtraction.
        shown = set(flow.sites) - {"other sites"} if flow.counts.min_cell else set(support.groups)
        rows = zip(support.groups, support.sizes.tolist(), support.local.tolist(), strict=True)
        return [
            {"site": site, "n": round(n) if site in shown else None, "overlap": overlap}
            for site, n, overlap in rows
        ]

    def _balance_records(self) -> list[dict[str, Any]]:
        cohort = self._findings.cohort
        rows = zip(cohort.balance.names, balance(cohort, self._findings.support.sums).tolist(), strict=True)
        return [{"covariate": name, "before": before, "after": after} for name, (before, after) in rows]

    def _local_records(self) -> list[dict[str, Any]]:
        local = self._findings.local_effects or {}
        return [{"site": site} | self._on_scale(effect).to_dict() for site, effect in local.items()]

    @property
    def site_overlap(self) -> "pd.DataFrame":
        """Each site's overlap under its own model. It is infinite at a site with one arm."""
        return frame(self._overlap_records(), "site")

    @property
    def balance(self) -> "pd.DataFrame":
        """Standardised differences between the arms, before and after weighting."""
        return frame(self._balance_records(), "covariate")

    @property
    def site_estimates(self) -> "pd.DataFrame":
        """The local estimates of a meta-analysis."""
        return frame(self._local_records(), "site")

    def to_dict(self) -> dict[str, Any]:
        cohort, plan = self._findings.cohort, self._findings.cohort.plan
        overlaps = [
            each | {"overlap": None} if math.isinf(each["overlap"]) else each
            for each in self._overlap_records()
        ]
        return {
            **super().to_dict(),
            "outcome_model": None
            if plan.estimator == "ipw"
            else "neural"
            if plan.outcome_model == "neural"
            else outcome_model(cohort),
            "site_effects": self.site_effects,
            "overlap": self.overlap,
            "site_overlap": overlaps,
            "effective_n": self.effective_n,
            "n_trimmed": self.n_trimmed,
            "balance": self._balance_records(),
            "heterogeneity": self.heterogeneity,
            "site_estimates": self._local_records(),
        }
