"""A treatment effect under differential privacy, and its result."""

from dataclasses import replace
from typing import Any

from unpooled.api.effect import EffectResult
from unpooled.api.federation import Federation, run
from unpooled.api.privacy import Privacy, refuse_under_privacy
from unpooled.causal import private
from unpooled.causal.plan import AtePlan
from unpooled.design.expressions import columns_in
from unpooled.transports.traffic import Traffic

_SIMPLER = (
    "Under privacy the models are simpler: one propensity model serves all sites, and site effects are "
    "assumed absent, untested. To adjust for a few large sites, add SITE to the covariates."
)


def private_ate(
    federation: Federation, plan: AtePlan, privacy: Privacy, asked: dict[str, str | None]
) -> "PrivateAteResult":
    refuse_under_privacy(
        privacy,
        estimator=plan.estimator == "gformula",
        strategy=plan.strategy != "federated",
        weights=plan.weights not in ("auto", "shared"),
        propensity_model=plan.propensity_model == "probit",
        outcome_model=plan.outcome_model == "neural",
        site_effects=plan.site_effects == "adjust",
        normalize=not plan.normalize,
        quick=plan.quick,
        solver=plan.solver,
        **dict.fromkeys(plan.extras, True),
    )
    bounds = getattr(privacy, "bounds", {})
    ranges = [tuple(map(float, bounds.get(name, (0, 1)))) for name in columns_in(plan.outcome)]
    plan = replace(plan, bounded_outcome=(0, 1) not in ranges)
    return PrivateAteResult(plan, *run(federation, plan, private.analyse, privacy), privacy, asked)


class PrivateAteResult(EffectResult):
    """The effect and each arm's mean. Overlap and balance would cost privacy, and are not released."""

    def __init__(
        self,
        plan: AtePlan,
        found: private.PrivateFindings,
        traffic: Traffic,
        privacy: Privacy,
        asked: dict[str, str | None],
    ) -> None:
        notes = [*found.flow.notes, *[_SIMPLER] * (plan.propensity is None)]
        super().__init__(found.flow, traffic, notes, None, arms=False, privacy=privacy)
        self._set_effect(plan, found.effect, "known" if plan.propensity else "shared", asked)
        self._outcome_model = None if plan.estimator == "ipw" else found.outcome_model

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"outcome_model": self._outcome_model}
