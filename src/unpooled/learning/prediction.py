"""The analyses of a prediction model: training, evaluation and cross-validation."""

from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Annotated, Any

import numpy as np
from msgspec import structs

from unpooled.disclosure.totals import check_cells
from unpooled.engine.guarantee import OTHER
from unpooled.engine.rounds import Analysis, Fold, RowFilter, together
from unpooled.engine.sums import add
from unpooled.errors import DataError, InputError
from unpooled.estimation.attrition import Attrition, count_rows
from unpooled.estimation.binary_outcomes import check_coding
from unpooled.estimation.budget import Budget
from unpooled.estimation.plans import Plan, record_of
from unpooled.estimation.private_setup import prepare
from unpooled.estimation.public_design import public_design
from unpooled.estimation.setup import (
    design_notes,
    design_of,
    encode_terms,
    fit_expression,
    moments_of,
    row_filter_of,
)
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
from unpooled.queries.closed_list import EVALUATION, TRAINING
from unpooled.queries.learning.learners import Learner
from unpooled.queries.learning.training import ScoreSums
from unpooled.queries.scope import Scope, cap, expressions_in, kinds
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
        row_filter = row_filter_of([self.terms], self.response, [], self.where)
        kind = (
            "A recurrent network"
            if self.shape.events
            else "A network"
            if self.shape.hidden
            else "A linear model"
        )
        return Scope(
            _with_events(row_filter, self.shape),
            row_filter.cells,
            kinds((*TRAINING, *(EVALUATION if self.folds else ()))),
            f"{kind}, to predict {self.outcome} ~ {written(self.terms)}",
            max_rounds=cap(False, (self.solver or FedAvg()).most_rounds),
        )


@dataclass(kw_only=True)
class CrossValidationPlan(TrainPlan):
    by_site: bool = False

    def analyse(self, scope: Scope) -> Analysis[Any]:
        return cross_validate(self, scope)


def _with_events(row_filter: RowFilter, shape: Architecture | Learner) -> RowFilter:
    return structs.replace(row_filter, texts=(shape.events.column,)) if shape.events else row_filter


@dataclass(frozen=True)
class Fit:
    learner: Learner
    trained: Trained
    attrition: Attrition
    notes: list[str] = field(default_factory=list)


def train(plan: TrainPlan, scope: Scope) -> Analysis[Fit]:
    if scope.privacy is not None:
        return (yield from _train_privately(plan, Budget(scope)))
    model, moments, setting, attrition = yield from _prepare(plan, scope)
    learner, trained = yield from train_openly(
        plan.solver or FedAvg(), model, moments.sd, setting, plan.shape
    )
    notes = [*attrition.notes, *trained.notes]
    if trained.settled is False and learner.is_linear:
        notes.append(
            "The loss had not settled by the last round. Raise FedAvg's rounds, or look for separation."
        )
    return Fit(learner, trained, attrition, notes)


def _prepare(plan: TrainPlan, scope: Scope) -> Analysis[tuple[Glm, Moments, Setting, Attrition]]:
    row_filter = scope.row_filter
    response = yield from fit_expression(row_filter, plan.response)
    attrition, encoded, moments = yield from together(
        count_rows(row_filter),
        encode_terms(row_filter, variables_in(plan.terms)),
        moments_of(row_filter, response),
    )
    if not moments.sd:
        raise DataError(f"The outcome {str(plan.outcome)!r} is the same in every row used.")
    yield from check_coding(row_filter, response, moments, attrition.counts.min_cell)
    design = design_of(plan.terms, encoded)
    yield from check_cells(row_filter, design, attrition.counts.min_cell)
    model = Glm(design, response, plan.family, FAMILIES[plan.family].links[0])
    setting = Setting(
        row_filter, scope.roster, attrition.n, moments.mean, plan.seed, attrition.counts.min_cell
    )
    return model, moments, setting, replace(attrition, notes=[*attrition.notes, *design_notes(encoded)])


def _train_privately(plan: TrainPlan, budget: Budget) -> Analysis[Fit]:
    design, link = public_design(budget.guarantee, plan.terms), FAMILIES[plan.family].links[0]
    attrition, outcome, white, rest = yield from prepare(budget, design, plan.response, plan.family)
    model = Glm(white.layer, plan.response, plan.family, link)
    setting = Setting(
        budget.scope.row_filter, budget.scope.roster, attrition.n, outcome.mean, plan.seed, budget=rest
    )
    outcome_sd = (outcome.high - outcome.low) / 6
    learner, trained = yield from train_on(
        plan.solver or FedAvg(), model, white.constant, outcome_sd, setting, plan.shape
    )
    return Fit(learner, trained, attrition, attrition.notes)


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

    def analyse(self, scope: Scope) -> Analysis["Evaluated"]:
        return evaluate(self, scope)

    @property
    def scope(self) -> Scope:
        model = self.glm
        terms = tuple(sorted({*expressions_in(model)}, key=repr))
        row_filter = _with_events(
            RowFilter(columns_in(*terms), self.where, cells=(model.outcome,)), self.learner
        )
        return Scope(row_filter, terms, kinds(EVALUATION), f"How well a model predicts {model.outcome}")


@dataclass(frozen=True)
class Evaluated:
    """A model's evaluation. After cross-validation, `folds` has each fold's AUC."""

    metrics: evaluation.Metrics
    attrition: Attrition
    folds: list[float] = field(default_factory=list)
    auc_noise: float = 0.0

    @property
    def notes(self) -> list[str]:
        return self.attrition.notes


def evaluate(plan: EvaluatePlan, scope: Scope) -> Analysis[Evaluated]:
    theta = plan.theta
    if scope.privacy is not None:
        budget = Budget(scope)
        attrition, (sums, noise) = yield from together(
            budget.count_rows(0.05), evaluation.score_privately(budget.part(0.95), plan.learner, theta)
        )
        return Evaluated(evaluation.metrics(sums, 10 * budget.sigma()), attrition, auc_noise=noise)
    attrition, sums = yield from together(
        count_rows(scope.row_filter), evaluation.score(scope.row_filter, plan.learner, theta)
    )
    return Evaluated(evaluation.metrics(sums, 4 * attrition.counts.min_cell), attrition)


def cross_validate(plan: CrossValidationPlan, scope: Scope) -> Analysis[Evaluated]:
    """All folds train in the same rounds. Figures are for the held-out predictions."""
    model, moments, setting, attrition = yield from _prepare(plan, scope)
    if attrition.n < plan.folds * max(2 * attrition.counts.min_cell, 1):
        raise DataError(f"There are too few rows for {plan.folds} folds.")

    def fold(place: int) -> Analysis[ScoreSums]:
        kept, held = (
            structs.replace(scope.row_filter, fold=Fold(plan.folds, place, plan.seed, plan.by_site, each))
            for each in (False, True)
        )
        own = replace(setting, row_filter=kept, n=attrition.n * (1 - 1 / plan.folds))
        learner, trained = yield from train_openly(
            plan.solver or FedAvg(), model, moments.sd, own, plan.shape
        )
        return (yield from evaluation.score(held, learner, trained.theta))

    folds = yield from gather(map(fold, range(plan.folds)))
    judged = [evaluation.metrics(each).auc for each in folds if each.counts.sum(axis=1).all()]
    found = evaluation.metrics(reduce(add, folds), 4 * attrition.counts.min_cell)
    # Ranking one fold's scores against another's would understate a weak model's AUC.
    return Evaluated(
        replace(found, auc=float(np.mean(judged))) if len(judged) == plan.folds else found, attrition, judged
    )
