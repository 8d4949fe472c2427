"""Treatment effects: on a mean, on a time to an event and in trials, and the overlap that they need."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal

from unpooled.analyses import options as o
from unpooled.analyses.declaration import AllowList, Option, analysis, run, under_privacy

if TYPE_CHECKING:
    from unpooled.analyses.federation import Federation
    from unpooled.effects.sensitivity_options import Sensitivity
    from unpooled.results.effects import AteResult, PrivateAteResult, SurvivalEffectResult, TrialResult
    from unpooled.results.overlap import OverlapResult

_ANY_EFFECT = ("outcome", "treatment", "covariates", "measure", "where", "seed")
_TWO_WEIGHTED_ARMS = (
    *_ANY_EFFECT,
    *("propensity_covariates", "outcome_covariates", "treated", "estimand", "propensity", "trim"),
)
_PARAMETRIC = {"propensity_model": ("logistic", "probit"), "outcome_model": ("linear", "logistic", "poisson")}

_PRIVATE = under_privacy(
    *_TWO_WEIGHTED_ARMS,
    estimator=["ipw"],
    weights=["shared"],
    propensity_model=["logistic"],
    outcome_model=_PARAMETRIC["outcome_model"],
    site_effects=["none"],
    missing=["drop"],
)
_QUICK = AllowList(
    lambda given: "quick" in given,
    "quick=True can't go with {}.",
    (*_TWO_WEIGHTED_ARMS, "quick", "estimator", "strategy", "site_effects", "normalize"),
    {**_PARAMETRIC, "weights": ("membership", "density", "mixture", "shared"), "missing": ["drop"]},
)
_META = AllowList(
    lambda given: "strategy" in given,
    "A meta-analysis can't go with {}.",
    (
        *_TWO_WEIGHTED_ARMS,
        "strategy",
        "estimator",
        "weights",
        "site_effects",
        "normalize",
        "cluster",
        "quick",
        "solver",
    ),
    {**_PARAMETRIC, "missing": ["drop"]},
)
_MANY_ARMS = AllowList(
    lambda given: "control" in given,
    "control can't go with {}. To compare two arms, keep them with where, and name the one that is treated.",
    (
        *_ANY_EFFECT,
        *("control", "propensity_covariates", "outcome_covariates", "site_effects", "normalize", "trim"),
        *("cluster", "missing", "imputations", "subgroups", "time", "event", "horizon", "censoring", "grid"),
    ),
    {
        **_PARAMETRIC,
        "estimator": ["ipw"],
        "weights": ("membership", "quadratic", "density", "mixture", "shared"),
    },
)
_PUBLISHED_METHOD = AllowList(
    lambda given: "method" in given,
    "A named method can't go with {}. Use method='auto'.",
    (*_ANY_EFFECT, "method", "treated", "site_effects", "missing", "imputations"),
)
_TRIALS_META = AllowList(
    lambda given: given.get("method", "").startswith("meta"),
    "A meta-analysis can't go with {}. Use method='auto'.",
    (*_ANY_EFFECT, "method", "treated", "site_effects"),
    {"missing": ["drop"]},
)


@analysis(
    "unpooled.effects.pipeline:MeanPlan",
    "unpooled.results.effects:AteResult",
    private_result="unpooled.results.effects:PrivateAteResult",
    modes=(_PRIVATE, _QUICK, _META, _MANY_ARMS),
    command=2,
    in_plan_files=True,
)
def ate(
    federation: "Federation",
    outcome: o.Outcome,
    treatment: o.Treatment,
    covariates: o.Covariates = None,
    *,
    estimator: Annotated[
        Literal["aipw", "ipw", "gformula"], Option("How the models give each arm's mean.")
    ] = "aipw",
    strategy: Annotated[
        Literal["federated", "meta", "meta-ivw", "meta-random", "meta-able"],
        Option("One analysis of all sites, or a meta-analysis of each one's own."),
    ] = "federated",
    weights: o.Weights = "auto",
    propensity_model: o.PropensityModel = "auto",
    outcome_model: Annotated[
        Literal["auto", "linear", "logistic", "poisson", "neural", "boosting"],
        Option("Each arm's model of the outcome."),
    ] = "auto",
    propensity_covariates: o.PropensityCovariates = None,
    outcome_covariates: Annotated[
        o.Terms, Option("The outcome models' covariates, if they differ.", "text")
    ] = None,
    site_effects: o.SiteEffects = "test",
    estimand: o.Estimand = "ate",
    measure: o.Measure = "difference",
    normalize: Annotated[bool, Option("Make each arm's weights sum to one over the federation.")] = True,
    treated: o.Treated = None,
    control: o.Control = None,
    where: o.Where = None,
    propensity: o.Propensity = None,
    trim: o.Trim = None,
    cluster: o.Cluster = None,
    folds: o.Folds = None,
    missing: o.EffectMissing = None,
    imputations: o.Imputations = None,
    missing_outcomes: Annotated[
        Literal["drop", "weight"],
        Option("With weight, rows that have an outcome stand in for like rows without."),
    ] = "drop",
    subgroups: o.Subgroups = None,
    modifiers: Annotated[o.Terms, Option("Also project the effect on these covariates.", "text")] = None,
    target: o.Target = None,
    sensitivity: Annotated[
        "Sensitivity | Mapping[str, Any] | bool", Option("Run the sensitivity analyses.", "sensitivity")
    ] = False,
    quick: o.Quick = False,
    solver: o.Solver = None,
    privacy: o.Private = None,
    seed: o.Seed = None,
) -> "AteResult | PrivateAteResult":
    """Estimate a treatment's effect as if the sites' rows were pooled.

    docs/effects.md explains each option.

    >>> import unpooled as up
    >>> study = up.simulation.design_a("none", seed=1)
    >>> federation = up.Federation.from_frame(study.rows, site="site")
    >>> result = up.ate(federation, outcome="y", treatment="treated", covariates=study.covariates)
    >>> low, high = result.conf_int()
    >>> low < study.effect < high
    True
    """
    return run(ate, locals())


@analysis(
    "unpooled.effects.trials:TrialPlan",
    "unpooled.results.effects:TrialResult",
    modes=(_TRIALS_META, _PUBLISHED_METHOD),
    command=2.1,
    in_plan_files=True,
)
def trial_ate(
    federation: "Federation",
    outcome: o.Outcome,
    treatment: o.Treatment,
    covariates: o.Covariates = None,
    method: Annotated[
        Literal["auto", "meta-sw", "meta-ivw", "one-shot-sw", "one-shot-ivw", "gd"], Option("The estimator.")
    ] = "auto",
    *,
    site_effects: Annotated[
        Literal["adjust", "none"] | None, Option("By default, auto and the meta-analyses adjust for site.")
    ] = None,
    measure: o.Measure = "difference",
    treated: o.Treated = None,
    control: o.Control = None,
    where: o.Where = None,
    cluster: o.Cluster = None,
    subgroups: o.Subgroups = None,
    missing: o.EffectMissing = None,
    imputations: o.Imputations = None,
    seed: o.Seed = None,
) -> "TrialResult":
    """Estimate the effect of a treatment that each site randomised.

    docs/trials.md explains each method.

    >>> import unpooled as up
    >>> study = up.simulation.trials("centres", seed=1)
    >>> federation = up.Federation.from_frame(study.rows, site="site")
    >>> result = up.trial_ate(federation, outcome="y", treatment="treated", covariates=study.covariates)
    >>> low, high = result.conf_int()
    >>> low < study.effect < high, result.rounds
    (True, 3)
    """
    return run(trial_ate, locals())


# Flexible models need an outcome model beside them, and these estimates have none.
@analysis(
    "unpooled.effects.survival.effect:SurvivalPlan",
    "unpooled.results.effects:SurvivalEffectResult",
    modes=(_MANY_ARMS,),
    command=2.5,
    in_plan_files=True,
)
def survival_effect(
    federation: "Federation",
    time: o.Time,
    event: o.Event,
    treatment: o.Treatment,
    covariates: o.Covariates = None,
    horizon: Annotated[
        float | None, Option("The time at which to compare risks and restricted mean survival.")
    ] = None,
    *,
    estimand: o.Estimand = "ate",
    weights: Annotated[
        Literal["auto", "membership", "quadratic", "density", "mixture", "shared"],
        Option("The method of the federation weights."),
    ] = "auto",
    propensity_model: Annotated[
        Literal["auto", "logistic", "probit"], Option("Each site's model of the treatment.")
    ] = "auto",
    propensity_covariates: o.PropensityCovariates = None,
    site_effects: o.SiteEffects = "test",
    treated: o.Treated = None,
    control: o.Control = None,
    where: o.Where = None,
    propensity: o.Propensity = None,
    trim: o.Trim = None,
    cluster: o.Cluster = None,
    censoring: Annotated[
        bool | str | Iterable[str] | None, Option("The covariates of weights for censoring.", "text")
    ] = None,
    grid: o.Grid = None,
    subgroups: o.Subgroups = None,
    missing: o.EffectMissing = None,
    imputations: o.Imputations = None,
    seed: o.Seed = None,
) -> "SurvivalEffectResult":
    """Estimate a treatment's effect on the time to an event.

    It is the marginal hazard ratio, with each arm weighted by the federated propensity. A `horizon` adds the
    differences in risk and in restricted mean survival. `censoring=True` takes the propensity's covariates.
    docs/survival.md has the rest.

    >>> import unpooled as up
    >>> study = up.simulation.treated_survival(seed=1, external=True)
    >>> federation = up.Federation.from_frame(study.rows, site="site")
    >>> result = up.survival_effect(federation, "time", "event", "treated", "x1 + x2", 3, estimand="att")
    >>> low, high = result.conf_int()
    >>> low < study.truth["hazard_ratio"] < high
    True
    """
    return run(survival_effect, locals())


@analysis(
    "unpooled.effects.pipeline:OverlapPlan",
    "unpooled.results.overlap:OverlapResult",
    modes=(_MANY_ARMS,),
    command=1.9,
)
def overlap(
    federation: "Federation",
    treatment: o.Treatment,
    covariates: o.Covariates = None,
    *,
    weights: o.Weights = "auto",
    propensity_model: o.PropensityModel = "auto",
    estimand: o.Estimand = "ate",
    treated: o.Treated = None,
    control: o.Control = None,
    where: o.Where = None,
    propensity: o.Propensity = None,
    trim: o.Trim = None,
    folds: o.Folds = None,
    target: o.Target = None,
    seed: o.Seed = None,
) -> "OverlapResult":
    """Fit the propensity, and show overlap and balance. No outcome is read.

    >>> import unpooled as up
    >>> study = up.simulation.design_a("good", seed=1)
    >>> up.overlap(up.Federation.from_frame(study.rows, site="site"), "treated", study.covariates).supported
    True
    """
    return run(overlap, locals())
