"""The results of treatment effects."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np

from unpooled.description.survival_curves import Curve
from unpooled.effects.contrasts import Effect
from unpooled.effects.findings import Findings, SiteEffects
from unpooled.effects.nuisance import outcome_model
from unpooled.effects.plan import EffectPlan
from unpooled.effects.private import PrivateFindings
from unpooled.effects.subgroups import interaction_p
from unpooled.effects.survival.curves import AdjustedCurve
from unpooled.effects.survival.effect import SurvivalPlan
from unpooled.effects.survival.estimates import SurvivalEffect
from unpooled.effects.trials import TrialPlan
from unpooled.estimation.estimates import Estimate
from unpooled.formula.formulas import written
from unpooled.results.base import Result, Run, frame
from unpooled.results.curves import curve_columns, curve_frames
from unpooled.results.overlap import Weighted
from unpooled.results.sensitivity import e_value, sensitivity_records

if TYPE_CHECKING:
    import pandas as pd

_POPULATIONS = {
    "ate": "all patients",
    "att": "the treated patients",
    "atc": "the control patients",
    "overlap": "patients weighted by their chance of either arm",
}


def _population(plan: EffectPlan, where: str | None) -> str:
    population = _POPULATIONS[plan.estimand]
    if plan.target:
        population += f" at site {plan.target!r}"
    if where:
        population += f" with {where}"
    if plan.trim:
        population += f", at a propensity from {plan.trim:g} to {1 - plan.trim:g}"
    if plan.strategy == "meta-able":
        population += ", at the sites that can stand alone"
    if (plan.method if isinstance(plan, TrialPlan) else plan.strategy) in ("meta-ivw", "meta-random"):
        population += ", with sites weighted by precision"
    return population


def _by_arm(estimates: dict[str, Estimate] | None) -> dict[str, Any] | None:
    return None if estimates is None else {arm: each.to_dict() for arm, each in estimates.items()}


class EffectResult(Result):
    """`estimate` compares the treated with the controls. For a ratio, `std_error` is that of its log.

    With three or more arms it is the first of the `contrasts`.
    """

    def __init__(self, plan: EffectPlan, found: Findings | PrivateFindings, run: Run) -> None:
        self._found = found if isinstance(found, Findings) else None
        self._plan = plan = self._found.prepared.plan if self._found else plan
        super().__init__(plan, found, run, plan.arm_names if self._found else ())
        self._effect, headline = found.effect, found.effect.contrasts.first
        self.estimate = headline.estimate
        self.std_error = headline.std_error
        self.p_value = headline.p_value
        self.last_step, self.clusters = found.effect.last_step, found.effect.contrasts.clusters
        self.population = _population(plan, run.arguments["where"])
        heterogeneity = self._found and self._found.heterogeneity
        self.heterogeneity = asdict(heterogeneity) if heterogeneity else None

    def conf_int(self, level: float = 0.95) -> tuple[float, float]:
        return self._effect.contrasts.first.conf_int(level)

    def _contrast_records(self) -> list[dict[str, Any]]:
        return self._effect.contrasts.records("arm")

    def _local_records(self) -> list[dict[str, Any]]:
        local = self._found.local_effects if self._found else {}
        return [{"site": site} | effect.contrasts.first.to_dict() for site, effect in local.items()]

    def _subgroup_records(self) -> list[dict[str, Any]]:
        # The levels' sizes add up to the rows that trimming kept.
        disclosed = getattr(self, "n_trimmed", 0) is not None
        records = []
        for variable, found in self._found.subgroups.items() if self._found else ():
            levels = [
                {"level": level, "n": found.sizes.get(level) if disclosed else None}
                | ({"arm": arm} if self._plan.arm_names[2:] else {})
                | estimate.to_dict()
                for (arm, level), estimate in found.contrasts.each.items()
            ]
            records.append({"variable": variable, "p_value": interaction_p(found), "levels": levels})
        return records

    @property
    def contrasts(self) -> "pd.DataFrame":
        """Each other arm against the control, with its 95% interval."""
        records = [
            {"arm": arm, "estimate": each.estimate, "std_error": each.std_error}
            | dict(zip(("low", "high"), each.conf_int(), strict=True))
            | {"p_value": each.p_value}
            for arm, each in self._effect.contrasts.each.items()
        ]
        return frame(records, "arm")

    @property
    def site_estimates(self) -> "pd.DataFrame":
        """Each site's own estimate in a meta-analysis, leaving out ratios that are undefined."""
        return frame(self._local_records(), "site")

    @property
    def subgroups(self) -> "pd.DataFrame":
        """The effect in each level, with the p-value of its variable's test of interaction."""
        records = [
            {"variable": each["variable"], **level, "interaction": each["p_value"]}
            for each in self._subgroup_records()
            for level in each["levels"]
        ]
        return frame(records, "variable")

    def _options(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self._plan, name) for name in names}

    def to_dict(self) -> dict[str, Any]:
        plan = self._plan
        return {
            **self._effect.contrasts.first.to_dict(),
            **self._run.asked("outcome", "time", "event", "treatment", "where"),
            "estimand": plan.estimand,
            "treated": plan.levels[1] if len(plan.levels) == 2 else plan.treated,
            "control": plan.control,
            "arms": list(plan.arm_names),
            "population": self.population,
            "contrasts": self._contrast_records(),
            "subgroups": self._subgroup_records(),
            "site_estimates": self._local_records(),
            "heterogeneity": self.heterogeneity,
            "clusters": self.clusters,
            "imputation": self.imputation,
        } | super().to_dict()


class _MeanEffectResult(EffectResult):
    @property
    def means(self) -> dict[str, Estimate]:
        """Each arm's mean outcome."""
        assert self._effect.means is not None
        return self._effect.means.each

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"measure": self._plan.measure, "means": _by_arm(self.means)}


def _site_effects(found: SiteEffects | None) -> dict[str, Any]:
    assert found is not None

    def headline(effect: Effect | None) -> dict[str, Any] | None:
        return effect.contrasts.first.to_dict() if effect else None

    return {
        "status": found.status,
        "p_value": found.p_value,
        "chosen": "adjusted" if found.use_adjusted else "unadjusted",
        "reason": found.reason,
        "unadjusted": headline(found.unadjusted),
        "adjusted": headline(found.adjusted),
        "external_controls": found.external and Estimate(*found.external).to_dict(),
    }


_METHOD = ("estimator", "strategy", "propensity_model", "normalize", "trim")


class AteResult(_MeanEffectResult, Weighted):
    """The effect, each arm's mean, and the checks behind them.

    `site_effects` has the test's status and p-value, both estimates, which one was chosen, and why. `e_value`
    has the E-values, for unmeasured confounding, of the estimate and of its confidence limit nearer the null.
    """

    def __init__(self, plan: EffectPlan, found: Findings, run: Run) -> None:
        super().__init__(plan, found, run)
        self._set_support(found.prepared, found.support, found.weights)
        self._findings = found
        self.site_effects = _site_effects(found.site_effects)
        self.e_value = e_value(found)
        self.sensitivity = sensitivity_records(found)

    def _projection_records(self) -> list[dict[str, Any]]:
        return self._findings.projection.records() if self._findings.projection else []

    @property
    def projection(self) -> "pd.DataFrame":
        """The best linear projection of the conditional average treatment effect on the `modifiers`."""
        return frame(self._projection_records(), "name")

    def to_dict(self) -> dict[str, Any]:
        prepared, plan = self._findings.prepared, self._plan
        model = outcome_model(prepared) if plan.outcome_model == "auto" else plan.outcome_model
        return super().to_dict() | {
            **self._options(*_METHOD),
            "binary": prepared.binary,
            "outcome_model": None if plan.estimator == "ipw" else model,
            "site_effects": self.site_effects,
            "folds": plan.folds or None,
            "weighted_for_missing": prepared.attrition.shown(prepared.n - prepared.moments.n),
            "projection": self._projection_records(),
            "sensitivity": self.sensitivity,
        }


class PrivateAteResult(_MeanEffectResult):
    """The effect and each arm's mean. Overlap and balance would cost privacy, and are not released."""

    def __init__(self, plan: EffectPlan, found: PrivateFindings, run: Run) -> None:
        super().__init__(plan, found, run)
        self.weights = "known" if plan.propensity else "shared"
        self._outcome_model = None if plan.estimator == "ipw" else found.outcome_model

    def to_dict(self) -> dict[str, Any]:
        method = self._options(*_METHOD) | {"weights": self.weights, "outcome_model": self._outcome_model}
        return super().to_dict() | method


class TrialResult(_MeanEffectResult):
    """The effect and each arm's mean. A meta-analysis adds `site_estimates` and `heterogeneity`."""

    def __init__(self, plan: TrialPlan, found: Findings, run: Run) -> None:
        super().__init__(plan, found, run)
        self.method = plan.method
        self._details = {
            "covariates": written(plan.outcome_terms),
            "method": plan.method,
            "site_effects": "adjust" if plan.adjusts else "none",
            "binary": found.prepared.binary,
        }

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | self._details


class SurvivalEffectResult(EffectResult, Weighted):
    """`estimate` is the hazard ratio. `site_effects` is as for `ate`.

    `risks` and `rmst`, the restricted mean survival times, are each arm's at the horizon. Their differences
    are treated minus control. All four are None without a horizon.
    """

    def __init__(self, plan: SurvivalPlan, found: Findings, run: Run) -> None:
        super().__init__(plan, found, run)
        self._set_support(found.prepared, found.support, found.weights)
        effect = found.effect
        assert isinstance(effect, SurvivalEffect)
        self.horizon, self.events, self.exact = plan.horizon, effect.events, effect.exact
        self.site_effects = _site_effects(found.site_effects)
        self.risks, self.rmst = (each.each if each else None for each in (effect.means, effect.rmst))
        self._arm_differences = {
            "risk_difference": effect.risk_differences,
            "rmst_difference": effect.rmst_differences,
        }
        self.risk_difference, self.rmst_difference = (
            each.first if each else None for each in self._arm_differences.values()
        )
        self._curves = {arm: _curve(each) for arm, each in effect.curves.items()}
        self._censoring = written(plan.censoring_terms) if plan.censoring else None

    @property
    def curves(self) -> dict[str, "pd.DataFrame"]:
        """For each arm: the time, adjusted survival, its error, its 95% limits, and the rows at risk."""
        return curve_frames(self._curves, "survival")

    def _differences(self, arm: str) -> dict[str, Any]:
        return {
            name: gaps.each[arm].to_dict() if gaps else None for name, gaps in self._arm_differences.items()
        }

    def _contrast_records(self) -> list[dict[str, Any]]:
        return [each | self._differences(each["arm"]) for each in super()._contrast_records()]

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {
            **self._options("propensity_model", "trim"),
            **self._differences(self._plan.arm_names[1]),
            "censoring": self._censoring,
            "horizon": self.horizon,
            "events": self.events,
            "exact": self.exact,
            "risks": _by_arm(self.risks),
            "rmst": _by_arm(self.rmst),
            "curves": {arm: curve_columns(curve, "survival") for arm, curve in self._curves.items()},
            "site_effects": self.site_effects,
        }


def _curve(found: AdjustedCurve) -> Curve:
    """An adjusted curve from time 0, with the counts at risk at only those times that pooling kept."""
    survival = found.survival
    at_risk = np.array(found.at_risk)[np.r_[True, np.isin(found.times, survival.names)]]
    errors, df = np.sqrt(np.r_[0.0, survival.variances]), float(survival.df.min(initial=np.inf))
    return Curve(np.array([0.0, *survival.names]), np.r_[1.0, survival.values], errors, at_risk, df)
