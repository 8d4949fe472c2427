"""Regressions: any model on the closed list, and Cox's."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Literal

from unpooled.analyses import options as o
from unpooled.analyses.declaration import AllowList, Option, analysis, run, under_privacy

if TYPE_CHECKING:
    from unpooled.analyses.federation import Federation
    from unpooled.results.regressions import CoxResult, GlmResult

_ANY_FIT = ("formula", "family", "link", "cov", "cluster", "offset", "weights", "where", "seed")
_PRIVATE = under_privacy(
    *("formula", "link", "cov", "cluster", "offset", "where", "penalty", "solver", "seed"),
    family=("binomial", "poisson"),
)
_QUICK = AllowList(
    lambda given: "quick" in given,
    "quick=True can't go with {}, which needs more rounds.",
    (*_ANY_FIT, "quick", "penalty"),
)
_AVERAGED = AllowList(
    lambda given: "solver" in given and "privacy" not in given,
    "A solver can't go with {}. For a ridge, give FedAvg its l2.",
    (*_ANY_FIT, "solver", "missing", "imputations"),
)
_Cov = Annotated[
    Literal["model", "robust", "cluster"] | None,
    Option("The errors. By default robust with weights and for Poisson, and by cluster if one is named."),
]


@analysis(
    "unpooled.regression.analysis:RegressionPlan",
    "unpooled.results.regressions:GlmResult",
    modes=(_PRIVATE, _AVERAGED, _QUICK),
    command=3,
    in_plan_files=True,
)
def glm(
    federation: "Federation",
    formula: o.Formula,
    family: Annotated[str, Option("Such as gaussian, binomial, poisson, gamma or ordinal.")] = "gaussian",
    *,
    link: Annotated[str | None, Option("The link, if not the family's canonical one.")] = None,
    cov: _Cov = None,
    cluster: o.Cluster = None,
    offset: Annotated[str | None, Option('A column or an expression, such as "log(days)".')] = None,
    weights: o.RowWeights = None,
    where: o.Where = None,
    penalty: Annotated[float, Option("Add this, over 2, times the squared slopes to the mean loss.")] = 0.0,
    firth: Annotated[bool, Option("Use Firth's correction.")] = False,
    missing: o.Missing = "drop",
    imputations: o.Imputations = None,
    quick: o.Quick = False,
    solver: o.Solver = None,
    privacy: o.Private = None,
    seed: o.Seed = None,
) -> "GlmResult":
    """Fit the regression that the pooled rows would give.

    docs/regression.md explains each option.

    >>> import unpooled as up
    >>> rows = up.simulation.design_a("good", seed=1).rows
    >>> fit = up.glm(up.Federation.from_frame(rows, site="site"), "treated ~ x1 + SITE", family="binomial")
    >>> list(fit.params.index)
    ['Intercept', 'x1', 'SITE[T.2]', 'SITE[T.3]']
    """
    return run(glm, locals())


@analysis(
    "unpooled.regression.cox:CoxPlan",
    "unpooled.results.regressions:CoxResult",
    command=3.01,
    in_plan_files=True,
)
def cox(
    federation: "Federation",
    covariates: Annotated[
        str | Iterable[str], Option('A formula\'s right side, as "age + sex".', "text", "--formula")
    ],
    time: o.Time,
    event: o.Event,
    *,
    strata: o.Strata = None,
    entry: o.Entry = None,
    ties: Annotated[Literal["efron", "breslow"], Option("How tied events count.")] = "efron",
    weights: o.RowWeights = None,
    cov: _Cov = None,
    cluster: o.Cluster = None,
    where: o.Where = None,
    grid: o.Grid = None,
    missing: o.Missing = "drop",
    imputations: o.Imputations = None,
    seed: o.Seed = None,
) -> "CoxResult":
    """Fit the Cox model that the pooled rows would give.

    Under a site policy times go on a `grid`, unless `SITE` is among the `strata`. See docs/survival.md.

    >>> import unpooled as up
    >>> rows = up.simulation.proportional_hazards(seed=1).rows
    >>> fit = up.cox(up.Federation.from_frame(rows, site="site"), "x1 + x2", time="time", event="event")
    >>> fit.params.round(1).to_dict()
    {'x1': 0.5, 'x2': -0.5}
    """
    return run(cox, locals())
