"""Regression: `glm` and its result."""

import math
from typing import TYPE_CHECKING, Any

from unpooled.api.calls import remembered
from unpooled.api.coefficients import Coefficients
from unpooled.api.federation import Federation, checked_seed, run
from unpooled.api.imputing import Pooling, imputations_of, run_imputed
from unpooled.api.inference import frame
from unpooled.api.predicting import predict
from unpooled.api.privacy import Privacy, refuse_under_privacy
from unpooled.design.expressions import call
from unpooled.design.formulas import parse_formula
from unpooled.design.parsing import parse_variable, parse_where
from unpooled.errors import InputError, check_choice
from unpooled.models import private_regression
from unpooled.models.fedavg import FedAvg, checked_solver
from unpooled.models.glm import GlmFit, GlmPlan, analyse
from unpooled.numerics.families import FAMILIES
from unpooled.queries.glm import Glm
from unpooled.queries.learners import Learner
from unpooled.tables.reading import Reading
from unpooled.transports.traffic import Traffic

if TYPE_CHECKING:
    import pandas as pd

_RATIOS = {
    ("binomial", "logit"): "Odds ratio",
    ("binomial", "log"): "Risk ratio",
    ("poisson", "log"): "Rate ratio",
    ("gamma", "log"): "Ratio of means",
    ("gaussian", "log"): "Ratio of means",
}


@remembered
def glm(
    federation: Federation,
    formula: str,
    family: str = "gaussian",
    *,
    link: str | None = None,
    cov: str | None = None,
    cluster: str | None = None,
    offset: str | None = None,
    weights: str | None = None,
    where: str | None = None,
    penalty: float = 0.0,
    firth: bool = False,
    missing: str = "drop",
    imputations: int | None = None,
    quick: bool = False,
    solver: FedAvg | None = None,
    privacy: Privacy | None = None,
    seed: int | None = None,
) -> "GlmResult":
    """Fit the generalised linear model that the pooled rows would give.

    `cov` is "model" or "robust" (HC0). The default for Poisson and with `weights` is robust, but leans on
    the model where few rows inform a coefficient. `cluster` makes it cluster-robust.
    `offset` and `weights` are columns or expressions.
    `penalty` adds penalty / 2 times the squared slopes to the mean loss. Put `SITE` in the
    formula for site fixed effects. `quick` stops at three rounds, and sets the result's `last_step`.
    docs/missing-data.md explains `missing`.
    docs/training.md explains `solver` and `seed`, and docs/differential-privacy.md explains `privacy`.

    >>> import unpooled as up
    >>> rows = up.simulation.design_a("good", seed=1).rows
    >>> fit = up.glm(up.Federation.from_frame(rows, site="site"), "treated ~ x1 + SITE", family="binomial")
    >>> list(fit.params.index)
    ['Intercept', 'x1', 'SITE[T.2]', 'SITE[T.3]']
    """
    check_choice("family", family, tuple(FAMILIES))
    link = FAMILIES[family].links[0] if link is None else link
    check_choice(f"The link of a {family} model", link, FAMILIES[family].links)
    by_default = cov is None and cluster is None
    if cov is None and cluster is not None:
        cov = "cluster"
    elif cov is None:
        # Counts are seldom Poisson, and weights seldom precisions. Firth's sparse data need the model.
        cov = "robust" if (family == "poisson" and not firth) or weights is not None else "model"
    if cluster is None:
        check_choice("Without cluster=, cov", cov, ("model", "robust"))
    else:
        check_choice("With cluster=, cov", cov, ("cluster", "robust", "model"))
    if not isinstance(penalty, int | float) or not 0 <= penalty < math.inf:
        raise InputError(
            f"penalty must be a number, zero or more, not {penalty!r}. For Firth's, use firth=True."
        )
    if firth and ((family, link) not in (("binomial", "logit"), ("poisson", "log")) or penalty):
        raise InputError(
            "Firth's correction is for logistic and log-linear Poisson models without a penalty."
        )

    outcome, terms = parse_formula(formula)
    plan = GlmPlan(
        outcome=outcome,
        terms=terms,
        family=family,
        link=link,
        cov=cov if cluster is None else "cluster",
        where=parse_where(where),
        offset=None if offset is None else call("number", parse_variable(offset, "offset")),
        weights=None if weights is None else call("nonnegative", parse_variable(weights, "weights")),
        cluster=None if cluster is None else parse_variable(cluster, "cluster"),
        penalty=float(penalty),
        firth=bool(firth),
        quick=bool(quick),
        solver=checked_solver(solver, privacy is not None),
        seed=checked_seed(seed),
        imputations=imputations_of(missing, imputations),
        shrunk=by_default and cov == "robust" and privacy is None,
    )
    refuse_under_privacy(
        privacy,
        family=family == "gamma",
        link=link != FAMILIES[family].links[0],
        cluster=cluster not in (None, getattr(privacy, "unit", None)),
        weights=weights,
        firth=firth,
        quick=quick,
        missing=plan.imputations,
    )
    if plan.imputations:
        fit, traffic, pooling = run_imputed(federation, plan, analyse)
        return GlmResult(formula, plan, fit, traffic, federation.reading, None, pooling)
    fit, traffic = run(federation, plan, analyse if privacy is None else private_regression.analyse, privacy)
    return GlmResult(formula, plan, fit, traffic, federation.reading, privacy)


class GlmResult(Coefficients):
    """Coefficients and errors, named and typed as in statsmodels. `aliased` columns were dropped."""

    _kind = "glm"

    def __init__(
        self,
        formula: str,
        plan: GlmPlan,
        fit: GlmFit,
        traffic: Traffic,
        reading: Reading,
        privacy: Privacy | None,
        pooling: Pooling | None = None,
    ) -> None:
        super().__init__(fit.flow, traffic, fit.notes, fit.last_step, arms=False, privacy=privacy)
        model = Glm(fit.design, fit.model.outcome, plan.family, plan.link, fit.model.offset)
        self.learner, self.theta = Learner(model), fit.coefficients
        self.formula, self.family, self.link = formula, plan.family, plan.link
        self.aliased, self.deviance, self.scale = fit.aliased, fit.deviance, fit.dispersion
        self._plan, self._fit, self._reading = plan, fit, reading
        self._set_terms(fit.design, fit.coefficients, fit.covariance, fit.df, pooling)

    @property
    def history(self) -> "pd.DataFrame":
        """A row for each round of a solver's training."""
        return frame(self._fit.history, "round")

    def predict(self, frame: Any, site: str | None = None) -> "pd.Series[float]":
        """Each row's mean outcome, or NaN if it lacks a value. `site` is the column for `SITE` terms."""
        return predict(self.learner, self.theta, frame, site, self._reading)

    def to_dict(self) -> dict[str, Any]:
        plan = self._plan
        return {
            "formula": self.formula,
            "family": self.family,
            "link": self.link,
            "ratio": _RATIOS.get((self.family, self.link)),
            "ancillary": None,
            "cov": plan.cov,
            "shrunk": plan.shrunk,
            "clusters": self._fit.clusters,
            "penalty": plan.penalty,
            "firth": plan.firth,
            "aliased": self.aliased,
            "deviance": self.deviance,
            "scale": float(self.scale),
        } | super().to_dict()
