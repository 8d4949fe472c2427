"""The analyses of a prediction model: training it, judging it, and cross-validating it."""

from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Annotated, Any

import numpy as np
from msgspec import structs

from unpooled.disclosure.totals import check_cells
from unpooled.engine.guarantee import OTHER
from unpooled.engine.rounds import Analysis, Fold, Sample, together
from unpooled.engine.sums import add
from unpooled.errors import DataError, InputError
from unpooled.estimation.attrition import Flow, take_census
from unpooled.estimation.binary_outcomes import check_coding
from unpooled.estimation.budget import Budget
from unpooled.estimation.plans import Plan, record_of
from unpooled.estimation.private_setup import prepare
from unpooled.estimation.public_design import public_design
from unpooled.estimation.setup import agree, design_notes, design_of, fit_expression, moments_of, sample_of
from unpooled.formula.expressions import Column, Expression, call, columns_in
from unpooled.formula.factors import RARE, Categorical
from unpooled.formula.formulas import Terms, parse_formula, variables_in, written
from unpooled.formula.matrices import Design, Layer
from unpooled.formula.values import Floats
from unpooled.learning import evaluation
from unpooled.learning.architectures import GRU, MLP
from unpooled.learning.fedavg import FedAvg, Setting, Trained
from unpooled.learning.training import Architecture, train_on, train_openly
from unpooled.models.glm import Glm
from unpooled.numerics.families import FAMILIES
from unpooled.numerics.steps import gather
from unpooled.queries.learning.learners import Learner
from unpooled.queries.learning.training import ScoreSums
from unpooled.queries.scope import EVALUATION, TRAINING, Scope, cap, expressions_in, kinds
from unpooled.queries.setup import Moments


def _network(model: Any, _: str) -> MLP | GRU:
    if not isinstance(model, MLP | GRU):
        raise InputError(f"model must be an MLP(), a GRU() or None, not {model!r}.")
    return model


def _folds(folds: Any, _: str) -> int:
    if not isinstance(folds, int) or not 2 <= folds <= 20:
        raise InputError(f"folds must be a whole number from 2 to 20, not {folds!r}.")
    return folds


@dataclass(kw_only=True)
class TrainPlan(Plan):
    formula: Annotated[tuple[Expression, Terms], lambda text, _: parse_formula(text)]
    model: Annotated[MLP | GRU | None, _network] = None
    family: str = "binomial"
    solver: Annotated[FedAvg | None, record_of(FedAvg)] = None
    folds: Annotated[int, _folds] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.outcome, self.terms = self.formula
        self.shape = self.model.shape if self.model else Architecture()
        if self.solver and self.privacy:
            self.solver.check_private()

    def analyse(self, scope: Scope) -> Analysis[Any]:
        return train(self, scope)

    @property
    def response(self) -> Expression:
        return call(
            "condition" if self.family == "binomial" else FAMILIES[self.family].outcomes, self.outcome
        )

    @property
    def scope(self) -> Scope:
        sample = sample_of([self.terms], self.response, [], self.where)
        kind = (
            "A recurrent network"
            if self.shape.events
            else "A network"
            if self.shape.hidden
            else "A linear model"
        )
        return Scope(
            _with_events(sample, self.shape),
            sample.cells,
            kinds((*TRAINING, *(EVALUATION if self.folds else ()))),
            f"{kind}, to predict {self.outcome} ~ {written(self.terms)}",
            max_rounds=cap(False, (self.solver or FedAvg()).most_rounds),
        )


@dataclass(kw_only=True)
class CrossValidationPlan(TrainPlan):
    by_site: bool = False

    def analyse(self, scope: Scope) -> Analysis[Any]:
        return cross_validate(self, scope)


def _with_events(sample: Sample, shape: Architecture | Learner) -> Sample:
    return structs.replace(sample, texts=(shape.events.column,)) if shape.events else sample


@dataclass(frozen=True)
class Fit:
    learner: Learner
    trained: Trained
    flow: Flow
    notes: list[str] = field(default_factory=list)


def train(plan: TrainPlan, scope: Scope) -> Analysis[Fit]:
    if scope.privacy is not None:
        return (yield from _train_privately(plan, Budget(scope)))
    model, moments, setting, flow = yield from _prepare(plan, scope)
    learner, trained = yield from train_openly(
        plan.solver or FedAvg(), model, moments.sd, setting, plan.shape
    )
    notes = [*flow.notes, *trained.notes]
    if trained.settled is False and learner.is_linear:
        notes.append(
            "The loss had not settled by the last round. Raise FedAvg's rounds, or look for separation."
        )
    return Fit(learner, trained, flow, notes)


def _prepare(plan: TrainPlan, scope: Scope) -> Analysis[tuple[Glm, Moments, Setting, Flow]]:
    sample = scope.sample
    response = yield from fit_expression(sample, plan.response)
    flow, agreed, moments = yield from together(
        take_census(sample), agree(sample, variables_in(plan.terms)), moments_of(sample, response)
    )
    if not moments.sd:
        raise DataError(f"The outcome {str(plan.outcome)!r} is the same in every row used.")
    yield from check_coding(sample, response, moments, flow.counts.min_cell)
    design = design_of(plan.terms, agreed)
    yield from check_cells(sample, design, flow.counts.min_cell)
    model = Glm(design, response, plan.family, FAMILIES[plan.family].links[0])
    setting = Setting(sample, scope.roster, flow.n, moments.mean, plan.seed, flow.counts.min_cell)
    return model, moments, setting, replace(flow, notes=[*flow.notes, *design_notes(agreed)])


def _train_privately(plan: TrainPlan, budget: Budget) -> Analysis[Fit]:
    design, link = public_design(budget.guarantee, plan.terms), FAMILIES[plan.family].links[0]
    flow, outcome, white, rest = yield from prepare(budget, design, plan.response, plan.family)
    model = Glm(white.layer, plan.response, plan.family, link)
    setting = Setting(budget.scope.sample, budget.scope.roster, flow.n, outcome.mean, plan.seed, budget=rest)
    spread = (outcome.high - outcome.low) / 6
    learner, trained = yield from train_on(
        plan.solver or FedAvg(), model, white.constant, spread, setting, plan.shape
    )
    return Fit(learner, trained, flow, flow.notes)


def _predictor(model: Any, _: str) -> tuple[Learner, Floats]:
    learner, theta = model.predictor() if hasattr(model, "predictor") else (None, None)
    if learner is None or theta is None or getattr(learner.target, "family", "") != "binomial":
        raise InputError("evaluate takes a binomial model from train or glm, and then a Federation.")
    return learner, theta


@dataclass(kw_only=True)
class EvaluatePlan(Plan):
    model: Annotated[tuple[Learner, Floats], _predictor]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.learner, self.theta = self.model
        assert isinstance(self.learner.target, Glm)
        self.glm = self.learner.target
        if self.privacy and self.glm.link != "logit":
            raise InputError(
                "'link' can't be made private as given. Evaluate a logistic model, or drop privacy=."
            )

    @property
    def fitted_levels(self) -> dict[str, list[str]]:
        design = self.glm.design.design if isinstance(self.glm.design, Layer) else self.glm.design
        assert isinstance(design, Design)
        levels = {}
        for factor in (factor for term in design.terms for factor in term if isinstance(factor, Categorical)):
            name = columns_in(factor.expression)[0]
            if factor.expression in (Column(name), call("C", Column(name))):
                levels[name] = [OTHER if level == RARE else level for level in factor.levels]
        return levels

    def analyse(self, scope: Scope) -> Analysis["Judged"]:
        return evaluate(self, scope)

    @property
    def scope(self) -> Scope:
        model = self.glm
        terms = tuple(sorted({*expressions_in(model)}, key=repr))
        sample = _with_events(Sample(columns_in(*terms), self.where, cells=(model.outcome,)), self.learner)
        return Scope(sample, terms, kinds(EVALUATION), f"How well a model predicts {model.outcome}")


@dataclass(frozen=True)
class Judged:
    """`folds` has each fold's AUC, after cross-validation."""

    metrics: evaluation.Metrics
    flow: Flow
    folds: list[float] = field(default_factory=list)
    auc_noise: float = 0.0

    @property
    def notes(self) -> list[str]:
        return self.flow.notes


def evaluate(plan: EvaluatePlan, scope: Scope) -> Analysis[Judged]:
    theta = plan.theta
    if scope.privacy is not None:
        budget = Budget(scope)
        flow, (sums, noise) = yield from together(
            budget.census(0.05), evaluation.score_privately(budget.part(0.95), plan.learner, theta)
        )
        return Judged(evaluation.metrics(sums, 10 * budget.sigma()), flow, auc_noise=noise)
    flow, sums = yield from together(
        take_census(scope.sample), evaluation.score(scope.sample, plan.learner, theta)
    )
    return Judged(evaluation.metrics(sums, 4 * flow.counts.min_cell), flow)


def cross_validate(plan: CrossValidationPlan, scope: Scope) -> Analysis[Judged]:
    """All folds train in the same rounds. Figures are for the held-out predictions."""
    model, moments, setting, flow = yield from _prepare(plan, scope)
    if flow.n < plan.folds * max(2 * flow.counts.min_cell, 1):
        raise DataError(f"There are too few rows for {plan.folds} folds.")

    def fold(place: int) -> Analysis[ScoreSums]:
        kept, held = (
            structs.replace(scope.sample, fold=Fold(plan.folds, place, plan.seed, plan.by_site, each))
            for each in (False, True)
        )
        own = replace(setting, sample=kept, n=flow.n * (1 - 1 / plan.folds))
        learner, trained = yield from train_openly(
            plan.solver or FedAvg(), model, moments.sd, own, plan.shape
        )
        return (yield from evaluation.score(held, learner, trained.theta))

    folds = yield from gather(map(fold, range(plan.folds)))
    judged = [evaluation.metrics(each).auc for each in folds if each.counts.sum(axis=1).all()]
    found = evaluation.metrics(reduce(add, folds), 4 * flow.counts.min_cell)
    # Ranking one fold's scores against another's would understate a weak model's AUC.
    return Judged(
        replace(found, auc=float(np.mean(judged))) if len(judged) == plan.folds else found, flow, judged
    )
