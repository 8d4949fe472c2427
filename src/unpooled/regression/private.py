"""The GLM analysis under differential privacy."""

import numpy as np
from msgspec import structs

from unpooled.engine.rounds import Analysis
from unpooled.errors import listing
from unpooled.estimation.budget import Budget
from unpooled.estimation.estimates import Estimates
from unpooled.estimation.fitting import RegressionFit
from unpooled.estimation.private_setup import noisy_offset, prepare
from unpooled.estimation.public_design import public_design
from unpooled.formula.matrices import Design
from unpooled.learning.fedavg import Setting
from unpooled.learning.training import train_on
from unpooled.models.glm import Glm
from unpooled.numerics.families import LINKS
from unpooled.queries.scope import Scope
from unpooled.regression.noisy_newton import fit_private
from unpooled.regression.options import RegressionOptions


def analyse(plan: RegressionOptions, scope: Scope) -> Analysis[RegressionFit]:
    """Fit a private GLM by noisy Newton steps, which also give the covariance.

    With a solver, FedAvg first spends a quarter of the fit's budget on starting values.
    """
    budget = Budget(scope)
    public = public_design(budget.guarantee, plan.terms)
    design = public.design
    attrition, outcome, white, rest = yield from prepare(budget, public, plan.response, plan.family)
    model = Glm(white.layer, plan.response, plan.family, plan.link, plan.offset)
    start, history = white.constant * LINKS[plan.link].predictor(np.array(outcome.mean)), []
    if plan.offset is not None:
        start -= white.constant * (
            yield from noisy_offset(rest.part(0.03), plan.offset, plan.family == "poisson")
        )
        rest = rest.part(0.97)
    if plan.solver:
        setting = Setting(
            scope.row_filter, scope.roster, attrition.n, outcome.mean, plan.seed, budget=rest.part(0.25)
        )
        learner, trained = yield from train_on(
            plan.solver, model, white.constant, (outcome.high - outcome.low) / 6, setting
        )
        start, history, rest = trained.theta * learner.scale, trained.history, rest.part(0.75)

    kept = list(design.kept or ())
    back = np.eye(len(kept)) / np.array(design.scales)[kept]
    back[0] -= (np.array(design.centres) / design.scales)[kept]
    back = back @ np.array(white.layer.weights)
    ridge = plan.penalty * attrition.n * back[1:].T @ back[1:]
    fit = yield from fit_private(
        rest, model, start, attrition.n, outcome, ridge=ridge, robust=plan.cov != "model"
    )
    aliased = [name for name in Design(design.terms).names if name not in design.names]
    plain, clusters = Design(design.terms, kept=design.kept), attrition.n if plan.cluster else None
    found = Estimates.of(
        plain.names, back @ fit.coefficients, back @ fit.covariance @ back.T, clusters=clusters
    )
    dropped = [f"Dropped {listing(aliased, 20)}: aliased with earlier columns."] if aliased else []
    return RegressionFit(
        coefficients=found,
        design=plain,
        aliased=aliased,
        attrition=attrition,
        notes=[*attrition.notes, *dropped],
        model=structs.replace(model, design=plain),
        parameters=found,
        ancillary=None,
        deviance=None,
        dispersion=fit.dispersion if plan.family == "gaussian" else 1.0,
        last_step=None,
        history=history,
    )
