"""A study's design alone: `overlap` and its result."""

from typing import Any

from unpooled.api.calls import remembered
from unpooled.api.federation import Federation, run
from unpooled.api.imputing import announced
from unpooled.api.planning import Covariates, plan_of
from unpooled.api.support import Supported
from unpooled.causal.ate import survey
from unpooled.causal.cohort import Cohort
from unpooled.causal.complete_cases import heavy_loss
from unpooled.causal.overlap import Support
from unpooled.transports.traffic import Traffic


@remembered
def overlap(
    federation: Federation,
    treatment: str,
    covariates: Covariates = None,
    *,
    weights: str = "auto",
    propensity_model: str = "auto",
    estimand: str = "ate",
    treated: object = None,
    where: str | None = None,
    propensity: float | str | None = None,
    trim: float | None = None,
    folds: int | None = None,
    target: str | None = None,
    seed: int | None = None,
) -> "OverlapResult":
    """Fit the propensity, and show overlap and balance. No outcome is read. The options are those of `ate`.

    >>> import unpooled as up
    >>> study = up.simulation.design_a("good", seed=1)
    >>> up.overlap(up.Federation.from_frame(study.rows, site="site"), "treated", study.covariates).supported
    True
    """
    plan = plan_of(
        None,
        treatment,
        covariates,
        outcome_covariates="1",
        treated=treated,
        target=target,
        where=where,
        propensity=propensity,
        trim=trim,
        folds=folds,
        seed=seed,
        weights=weights,
        propensity_model=propensity_model,
        estimand=estimand,
        site_effects="none",
        missing="drop",
    )
    (cohort, support, method), traffic = run(federation, plan, announced(survey))
    return OverlapResult(
        cohort, support, traffic, {"treatment": treatment, "where": where, "weights": method}
    )


class OverlapResult(Supported):
    """Where the estimand is not `supported`, `ate` would refuse, and the warnings say why."""

    _kind = "overlap"

    def __init__(
        self, cohort: Cohort, support: Support, traffic: Traffic, asked: dict[str, str | None]
    ) -> None:
        notes = [*cohort.notes, *support.failures, *support.notes]
        if loss := heavy_loss(cohort.flow, cohort.sample):
            notes.append(
                f"{loss} These checks are of the rest, and an effect will need a choice of missing=."
            )
        super().__init__(cohort.flow, traffic, notes, None, arms=True)
        self._set_support(cohort, support)
        self._asked, self.weights, self.supported = asked, asked["weights"], not support.failures

    def to_dict(self) -> dict[str, Any]:
        options = {
            name: getattr(self._cohort.plan, name)
            for name in ("estimand", "propensity_model", "trim", "treated")
        }
        return self._asked | options | {"supported": self.supported} | super().to_dict()
