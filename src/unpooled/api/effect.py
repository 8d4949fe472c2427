"""What the result of every treatment effect holds."""

import math
from typing import Any

import numpy as np

from unpooled.api.inference import Estimate, Result
from unpooled.api.student import estimate_of
from unpooled.causal.cohort import ARMS
from unpooled.causal.effects import Effect
from unpooled.causal.plan import AtePlan

_POPULATIONS = {
    "ate": "all patients",
    "att": "the treated patients",
    "atc": "the control patients",
    "overlap": "patients weighted by their chance of either arm",
}


_OPTIONS = (
    "estimand",
    "measure",
    "estimator",
    "strategy",
    "propensity_model",
    "normalize",
    "trim",
    "treated",
)


def population_of(plan: AtePlan, where: str | None) -> str:
    population = (
        _POPULATIONS[plan.estimand]
        + (f" at site {plan.target!r}" if plan.target else "")
        + (f" with {where}" if where else "")
    )
    if plan.trim:
        population += f", at a propensity from {plan.trim:g} to {1 - plan.trim:g}"
    if plan.strategy == "meta-able":
        population += ", at the sites that can stand alone"
    if plan.strategy in ("meta-ivw", "meta-random"):
        population += ", with sites weighted by precision"
    return population


class EffectResult(Result):
    _kind = "ate"

    def _set_effect(self, plan: AtePlan, effect: Effect, weights: str, asked: dict[str, str | None]) -> None:
        self._plan, self._asked, self.weights = plan, asked, weights
        self._effect = self._on_scale(effect)
        self.estimate, self.std_error, self.p_value = (
            self._effect.estimate,
            self._effect.std_error,
            self._effect.p_value,
        )
        errors = np.sqrt(np.maximum(np.diag(effect.covariance), 0))
        self.means = dict(
            zip(ARMS, map(estimate_of, effect.means.tolist(), errors.tolist(), effect.arm_df), strict=True)
        )
        self.population = population_of(plan, asked["where"])

    def _on_scale(self, effect: Effect) -> Estimate:
        return estimate_of(
            effect.value, math.sqrt(effect.variance), effect.df, self._plan.measure != "difference"
        )

    def conf_int(self, level: float = 0.95) -> tuple[float, float]:
        return self._effect.conf_int(level)

    def to_dict(self) -> dict[str, Any]:
        return {
            **self._effect.to_dict(),
            "arms": list(ARMS),
            "control": None,
            "contrasts": [{"arm": ARMS[1], **self._effect.to_dict()}],
            **self._asked,
            **{option: getattr(self._plan, option) for option in _OPTIONS},
            "weights": self.weights,
            "population": self.population,
            "means": {arm: mean.to_dict() for arm, mean in self.means.items()},
            **super().to_dict(),
        }
