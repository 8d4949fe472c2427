"""The analyses of a prediction model: training it, judging it, and cross-validating it."""

from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np
from msgspec import structs

from unpooled.design.expressions import Expression, call, columns_in
from unpooled.design.formulas import Terms, variables_in, written
from unpooled.errors import DataError
from unpooled.models import evaluation
from unpooled.models.budget import Budget
from unpooled.models.fedavg import FedAvg, Setting, Trained
from unpooled.models.flow import Flow, take_census
from unpooled.models.outcomes import check_coding
from unpooled.models.private_setup import prepare
from unpooled.models.public_design import public_design
from unpooled.models.publishing import check_cells
from unpooled.models.setup import agree, design_notes, design_of, fit_expression, moments_of, sample_of
from unpooled.models.training import Architecture, train_on, train_openly
from unpooled.numerics.families import FAMILIES
from unpooled.queries.glm import Glm
from unpooled.queries.learners import Learner
from unpooled.queries.rounds import Analysis, Fold, Sample, gather, together
from unpooled.queries.schema import Moments
from unpooled.queries.scope import EVALUATION, TRAINING, Scope, cap, expressions_in, kinds
from unpooled.queries.sums import add
from unpooled.queries.training import ScoreSums


@dataclass(frozen=True)
class TrainPlan:
    outcome: Expression
    terms: Terms
    family: str
    where: Expression | None
    shape: Architecture
    solver: FedAvg | None
    seed: int
    folds: int = 0
    by_site: bool = False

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


@dataclass(frozen=True)
class EvaluatePlan:
    learner: Learner
    theta: tuple[float, ...]
    where: Expression | None

    @property
    def scope(self) -> Scope:
        model = self.learner.target
        assert isinstance(model, Glm)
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


def evaluate(plan: EvaluatePlan, scope: Scope) -> Analysis[Judged]:
    theta = np.array(plan.theta)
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


def cross_validate(plan: TrainPlan, scope: Scope) -> Analysis[Judged]:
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
