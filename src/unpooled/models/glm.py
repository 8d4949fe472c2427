"""The GLM analysis: the fit that the pooled rows would give, with its covariance."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from unpooled.design.expressions import Expression, call
from unpooled.design.formulas import Terms, Variable, variables_in, written
from unpooled.design.matrices import MAX_COLUMNS, Design
from unpooled.design.values import Floats
from unpooled.errors import DataError, InputError, PolicyError, listing
from unpooled.models import fixed_effects
from unpooled.models.chains import Imputing
from unpooled.models.fedavg import FedAvg, Setting
from unpooled.models.fitting import approximate, check_converged, fit_glm, quick_note, recurring_note
from unpooled.models.flow import Flow, take_census
from unpooled.models.imputation import with_imputation
from unpooled.models.outcomes import check_coding
from unpooled.models.publishing import check_cells, check_outcomes, may_be_sparse
from unpooled.models.setup import (
    Agreed,
    agree,
    check_quick,
    design_notes,
    design_of,
    fit_expression,
    moments_of,
    sample_of,
)
from unpooled.models.training import first_layer, train_openly, unconverged
from unpooled.numerics import firth
from unpooled.numerics.families import FAMILIES
from unpooled.numerics.linalg import independent, inverse, solve
from unpooled.numerics.newton import CHECKED, EXACT, Point, Solution, Stopping
from unpooled.numerics.shrunk_sandwich import shrunk_sandwich
from unpooled.queries.glm import (
    ClusterSums,
    FirthTerms,
    Glm,
    GlmClusters,
    GlmInformation,
    SandwichSums,
    Scores,
    score_point,
)
from unpooled.queries.rounds import Analysis, Sample, ask, done, together
from unpooled.queries.schema import Counts, Moments
from unpooled.queries.scope import REGRESSION, TRAINING, Scope, cap, kinds
from unpooled.queries.site_coefficients import SiteCoefficients

MAX_FIRTH_COLUMNS = 150
# Firth's coefficients are always finite, so slow steps there are no sign of separation.
_FIRTH = replace(EXACT, separated=0.0)
# A step that changes the Hessian this little changes no error by a millionth.
_SETTLED = replace(EXACT, settled=1e-6)
_Meat = Floats | ClusterSums | SandwichSums | None


@dataclass(frozen=True)
class GlmPlan:
    outcome: Expression
    terms: Terms
    family: str
    link: str
    cov: str
    where: Expression | None
    offset: Expression | None
    weights: Expression | None
    cluster: Expression | None
    penalty: float
    firth: bool
    quick: bool
    solver: FedAvg | None
    seed: int
    imputations: int = 0
    shrunk: bool = False

    def __post_init__(self) -> None:
        if self.quick:
            check_quick(variables_in(self.terms), self.outcome, self.offset, self.weights)
        if self.solver and (self.quick or self.firth or self.penalty):
            raise InputError(
                "A solver can't go with quick, firth or penalty. For a ridge, give FedAvg its l2."
            )
        if self.quick and (self.firth or self.imputations):
            raise InputError("Firth's correction and imputation need more rounds than quick=True allows.")

    @property
    def is_linear(self) -> bool:
        return (self.family, self.link) == ("gaussian", "identity")

    @property
    def response(self) -> Expression:
        return call(FAMILIES[self.family].outcomes, self.outcome)

    @property
    def scope(self) -> Scope:
        others = [each for each in (self.offset, self.weights, self.cluster) if each is not None]
        sample = sample_of([self.terms], self.response, others, self.where, impute=bool(self.imputations))
        purpose = f"A {self.family} regression: {self.outcome} ~ {written(self.terms)}"
        scope = Scope(
            sample,
            (*sample.cells, *others),
            kinds((*REGRESSION, *(TRAINING if self.solver else ()))),
            purpose,
            max_rounds=cap(self.quick, self.solver.most_rounds if self.solver else 0),
        )
        return with_imputation(scope, self.imputations)

    @property
    def imputing(self) -> Imputing:
        outcomes = (self.response, *(each for each in (self.offset, self.weights) if each is not None))
        return Imputing(self.imputations, self.seed, self.terms, outcomes)


@dataclass(frozen=True)
class GlmFit:
    """Coefficients are for the uncentred columns in `design`, which has lost the `aliased` ones.

    `df` has the degrees of freedom of each one's t distribution, or is infinite for the normal one.
    """

    model: Glm
    design: Design
    coefficients: Floats
    covariance: Floats
    aliased: list[str]
    deviance: float | None
    dispersion: float
    clusters: int | None
    last_step: float | None
    flow: Flow
    notes: list[str]
    history: list[dict[str, float]]
    df: Floats | float = np.inf


def analyse(plan: GlmPlan, scope: Scope) -> Analysis[GlmFit]:
    sample = scope.sample
    flow, agreed, (response, moments), offset, (weights, mass) = yield from together(
        take_census(sample),
        agree(sample, variables_in(plan.terms), plan.quick),
        _with_moments(sample, plan.response),
        done(None) if plan.offset is None else fit_expression(sample, plan.offset),
        done((None, None)) if plan.weights is None else _with_moments(sample, plan.weights),
    )
    yield from check_coding(sample, response, moments, flow.counts.min_cell, plan.is_linear)
    agreed = fixed_effects.never_alone(plan.terms, agreed, flow.counts)
    design, weight = design_of(plan.terms, agreed), 1 if mass is None else mass.mean
    _check_size(plan, design, moments)
    own = _unnamed_intercepts(plan, agreed, flow.counts, moments.mean, weight)
    model = Glm(design, response, plan.family, plan.link, offset, weights, own=own)
    ridge = np.diag([plan.penalty * flow.n * (name != "Intercept") for name in design.names])
    ridge *= weight

    steps = _Steps(plan, sample, model)
    stopping = CHECKED if plan.quick or plan.solver else _FIRTH if plan.firth else _SETTLED
    cells, start, trained = check_cells(sample, design, flow.counts.min_cell), None, None
    if plan.solver or (may_be_sparse(design) and not plan.quick):
        yield from cells
        cells = done(None)
    if plan.solver:
        setting = Setting(sample, scope.roster, flow.n, moments.mean, plan.seed, flow.counts.min_cell)
        learner, trained = yield from train_openly(plan.solver, model, moments.sd, setting)
        start = first_layer(learner, trained.theta)[0]
    outcomes = done(None)
    if flow.counts.min_cell and not moments.varied:
        discrete = all(each.is_discrete for each in agreed.values()) and design.width < MAX_COLUMNS // 4
        outcomes = check_outcomes(sample, design if discrete else Design(()), response, flow.counts.min_cell)
    fit, *_ = yield from together(steps.fit(flow.n, moments.mean, stopping, ridge, start), cells, outcomes)
    check_converged(fit, design.names, "The model", _cure(plan, fit))
    sums, meat = fit.point.details
    if plan.quick:
        fit, sums = _stepped(fit, sums)
    elif meat is None:
        meat = yield from steps.meat(fit.coefficients, inverse(fit.point.information, fit.active))

    absorbed = fixed_effects.absorbed(own, flow.counts)
    covariance, df, dispersion = _covariance(plan, design, fit, sums, meat, ridge, absorbed, moments)
    covariance = covariance[np.ix_(fit.active, fit.active)]
    uncentre = design.uncentring[fit.active]
    aliased = [name for name, active in zip(design.names, fit.active, strict=True) if not active]
    notes, last_step = [*flow.notes, *design_notes(agreed)], None
    if stopping == CHECKED:
        step = uncentre @ fit.step
        last_step = abs(float(step @ solve(covariance, step))) ** 0.5
        notes += (
            [quick_note(last_step, "the coefficients")]
            if trained is None
            else [*trained.notes, *unconverged(last_step, "The model")]
        )
    if aliased:
        notes.append(
            f"Dropped {listing(aliased, 20)}: aliased with earlier columns. That can also befall a "
            "product or a power of numbers far from zero, such as years. If so, use center()."
        )
    if isinstance(meat, ClusterSums) and meat.shared:
        notes.append(recurring_note(plan.cluster))
    return GlmFit(
        model=model,
        design=Design(design.terms, kept=tuple(np.flatnonzero(fit.active).tolist())),
        coefficients=uncentre @ fit.coefficients,
        covariance=covariance,
        aliased=aliased,
        deviance=sums.deviance,
        dispersion=dispersion,
        clusters=meat.clusters if isinstance(meat, ClusterSums) else None,
        last_step=last_step,
        flow=flow,
        notes=notes,
        history=trained.history if trained else [],
        df=df[fit.active],
    )


def _unnamed_intercepts(
    plan: GlmPlan, agreed: Mapping[Variable, Agreed], counts: Counts, mean: float, weight: float
) -> SiteCoefficients | None:
    if (found := fixed_effects.unnamed_sites(plan.terms, agreed)) is None:
        return None
    if plan.firth or plan.solver:
        raise PolicyError(
            "Some sites' policies allow no coefficient of their own, and firth or a solver can't fit one "
            "that stays at its site. Leave that option out, or leave those sites out with where."
        )
    return fixed_effects.departures(found[1], counts, plan.family, plan.link, mean, weight)


def _with_moments(sample: Sample, expression: Expression) -> Analysis[tuple[Expression, Moments]]:
    fitted = yield from fit_expression(sample, expression)
    return fitted, (yield from moments_of(sample, fitted))


def _stepped(fit: Solution, sums: Scores) -> tuple[Solution, Scores]:
    """Take the step that no round is left to evaluate, with the deviance that it should reach."""
    information, fall = fit.point.information, fit.step @ (2 * sums.score - sums.information @ fit.step)
    coefficients = solve(information, information @ fit.coefficients + fit.point.score, fit.active)
    return replace(fit, coefficients=coefficients), structs.replace(
        sums, deviance=sums.deviance - float(fall)
    )


def _check_size(plan: GlmPlan, design: Design, outcome: Moments) -> None:
    if not design.width:
        raise InputError("The formula has no columns: each of its categories has one level.")
    if plan.firth and design.width > MAX_FIRTH_COLUMNS:
        raise InputError(
            f"Firth's correction has a limit of {MAX_FIRTH_COLUMNS} columns. Use penalty instead."
        )
    if not outcome.sd and (plan.family == "binomial" or not outcome.mean):
        raise DataError(f"The outcome {str(plan.outcome)!r} is the same in every row used.")


def _cure(plan: GlmPlan, fit: Solution) -> str:
    if fit.status == "stalled" and plan.link not in ("logit", "probit", "cloglog"):
        risks = " For risk ratios, use family='poisson' with cov='robust'." * (plan.family == "binomial")
        return f"Under the {plan.link} link its best fit may lie at the edge of the valid means.{risks}"
    return "Merge or drop those terms, or use firth=True or a ridge penalty."


class _Steps:
    """Newton's evaluations. One that is likely to be the last also fetches what the covariance needs."""

    def __init__(self, plan: GlmPlan, sample: Sample, model: Glm) -> None:
        self._plan, self._sample, self._model = plan, sample, model
        self._reach: Floats | None = None
        self._lowest = self._least = np.inf
        self._before: tuple[Floats, Floats] | None = None
        self._first = self._recent = self._ridge = np.zeros((model.design.width,) * 2)
        self._best: Floats | None = None

    def fit(
        self, n: int, mean: float, stopping: Stopping, ridge: Floats, start: Floats | None
    ) -> Analysis[Solution]:
        sample, model, rough = self._sample, self._model, None
        self._ridge = ridge
        if start is None:
            rough = yield from approximate(sample, model, n, mean, stopping)
            self._first = self._best = rough.information + ridge
        return (yield from fit_glm(sample, model, n, mean, stopping, ridge, self.evaluate, start, rough))

    def meat(self, theta: Floats, inverted: Floats | None = None) -> Analysis[_Meat]:
        """Leaving clusters out needs the information `inverted`, and so a round after the last step."""
        plan, sample, model = self._plan, self._sample, self._model
        if plan.cluster is not None:
            return (
                done(None)
                if inverted is None
                else ask(GlmClusters(sample, model, theta, plan.cluster, inverted))
            )
        if plan.shrunk:
            return (
                done(None) if inverted is None else ask(GlmInformation(sample, model, theta, True, inverted))
            )
        if plan.cov == "model" and plan.link == FAMILIES[plan.family].links[0] and model.own is None:
            return done(None)
        return ask(GlmInformation(sample, model, theta, plan.cov == "robust"))

    def _early_meat(self, theta: Floats) -> Analysis[_Meat]:
        """A quick fit has no later round. It leaves clusters out under the start's information, and turns
        their influences back into scores. Rows' leverages come from the best point so far, if there is one.
        """
        if self._plan.shrunk and self._best is not None:
            return (yield from self.meat(theta, inverse(self._best)))
        if not self._plan.quick or self._plan.cluster is None:
            return (yield from self.meat(theta))
        sums = yield from self.meat(theta, inverse(self._first))
        assert isinstance(sums, ClusterSums) and sums.left_out is not None
        return structs.replace(sums, left_out=self._first @ sums.left_out @ self._first)

    def _is_near(self, theta: Floats) -> bool:
        """Whether the weights have all but settled, under a link that lets a short step be the last."""
        plan = self._plan
        if (
            self._before is None
            or plan.link not in ("logit", "log")
            or plan.family == "gaussian"
            or plan.firth
        ):
            return False
        step, information = theta - self._before[0], self._before[1]
        with np.errstate(all="ignore"):
            return bool(step @ information @ step < 0.02 * information[0, 0])

    def evaluate(self, theta: Floats, likely_last: bool) -> Analysis[Point]:
        tails = self._reach is None and self._is_near(theta)
        point, meat, extra = yield from together(
            score_point(self._sample, self._model, theta, tails),
            self._early_meat(theta) if likely_last else done(None),
            ask(FirthTerms(self._sample, self._model, theta, self._recent))
            if self._plan.firth
            else done(None),
        )
        if extra is not None and point.is_finite:
            active = independent(point.information)
            self._recent = inverse(point.information, active)
            point = firth.penalised(point, extra.slopes, extra.curvature, active)
        self._before = theta, point.information
        self._lowest = np.fmin(self._lowest, point.loss)
        if point.is_finite:
            loss = point.loss + float(theta @ self._ridge @ theta) / 2
            if loss <= self._least:
                self._least, self._best = loss, point.details.information + self._ridge
        if tails and point.is_finite and point.loss == self._lowest:  # A failed step's weights mislead.
            self._reach = point.details.cubes / np.maximum(np.abs(point.information.diagonal()), 1e-300)
        result: Point = replace(point, details=(point.details, meat), reach=self._reach)
        return result


def _covariance(
    plan: GlmPlan,
    design: Design,
    fit: Solution,
    sums: Scores,
    meat: _Meat,
    ridge: Floats,
    absorbed: int,
    outcome: Moments,
) -> tuple[Floats, Floats, float]:
    """The uncentred coefficients' covariance, each one's degrees of freedom, and the dispersion.

    Sites have `absorbed` more coefficients than the fit shows.
    """
    family, residual_df = FAMILIES[plan.family], sums.n - fit.active.sum() - absorbed
    if residual_df <= 0 and (plan.cov != "model" or family.has_dispersion):
        cure = "" if family.has_dispersion else " For a table of counts, give cov='model'."
        raise DataError(f"There are too few rows to estimate errors for {fit.active.sum()} columns.{cure}")
    dispersion = sums.pearson / residual_df if family.has_dispersion else 1.0
    bread = sums.information
    if isinstance(meat, ClusterSums):
        inverted = inverse(bread + ridge, fit.active) if plan.quick else np.eye(len(bread))
        return *meat.errors(design.uncentring @ inverted), dispersion
    if isinstance(meat, SandwichSums):
        counts = plan.weights is None and outcome.varied > 0
        inverted = inverse(bread + ridge, fit.active)
        centred, df = shrunk_sandwich(meat.products, meat.totals, inverted, residual_df, float(counts))
        return design.uncentring @ centred @ design.uncentring.T, np.full(len(bread), df), dispersion
    if plan.cov == "model" or meat is None:
        # The expected information is the bread too, unless it lacks the ridge on sites' own intercepts.
        expected = bread if meat is None else meat
        bread, meat = bread if absorbed else expected, dispersion * expected
    inverted = design.uncentring @ inverse(bread + ridge, fit.active)
    df = residual_df if plan.is_linear else np.inf
    return inverted @ meat @ inverted.T, np.full(len(bread), df, float), dispersion
