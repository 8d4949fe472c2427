"""Prediction: `train`, `evaluate` and `cross_validate`."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from unpooled.api.federation import Federation, checked_seed, run
from unpooled.api.glm import GlmResult
from unpooled.api.inference import Result
from unpooled.api.models import GRU, MLP, Model, Saved
from unpooled.api.privacy import Privacy, refuse_under_privacy
from unpooled.design.expressions import columns_in
from unpooled.design.factors import RARE, Categorical
from unpooled.design.formulas import parse_formula
from unpooled.design.matrices import Design, Layer
from unpooled.design.parsing import parse_where
from unpooled.errors import InputError, check_choice
from unpooled.models import prediction
from unpooled.models.fedavg import FedAvg, checked_solver
from unpooled.models.training import Architecture
from unpooled.queries.glm import Glm
from unpooled.queries.guarantee import OTHER
from unpooled.transports.traffic import Traffic

if TYPE_CHECKING:
    import pandas as pd


def train(
    federation: Federation,
    formula: str,
    model: MLP | GRU | None = None,
    *,
    family: str = "binomial",
    solver: FedAvg | None = None,
    where: str | None = None,
    privacy: Privacy | None = None,
    seed: int | None = None,
) -> Model:
    """Train a prediction model by federated averaging. Without `model`, it is logistic.

    >>> import unpooled as up
    >>> rows = up.simulation.design_b("good", seed=1).rows
    >>> federation = up.Federation.from_frame(rows, site=up.EACH_ROW)
    >>> model = up.train(federation, "I(y > 5) ~ x1 + x2 + x9 + treated", up.MLP(hidden=[8]))
    >>> up.evaluate(model, federation).auc > 0.9
    True
    """
    plan = _plan(formula, model, family, checked_solver(solver, privacy is not None), where, seed)
    fit, traffic = run(federation, plan, prediction.train, privacy)
    details = {
        "formula": formula,
        "family": family,
        "model": repr(model) if model else "linear",
        "parameters": fit.learner.size,
    }
    details |= Result(fit.flow, traffic, fit.notes, None, arms=False, privacy=privacy).to_dict()
    theta = tuple(fit.trained.theta.tolist())
    return Model(
        Saved(
            learner=fit.learner,
            theta=theta,
            reading=federation.reading,
            history=fit.trained.history,
            details=details,
        )
    )


def _plan(
    formula: str,
    model: MLP | GRU | None,
    family: str,
    solver: FedAvg | None,
    where: str | None,
    seed: int | None,
) -> prediction.TrainPlan:
    check_choice("family", family, ("binomial", "gaussian", "poisson"))
    if not isinstance(model, MLP | GRU | None):
        raise InputError(f"model must be an MLP(), a GRU() or None, not {model!r}.")
    outcome, terms = parse_formula(formula)
    condition = parse_where(where)
    shape = model.shape if model else Architecture()
    return prediction.TrainPlan(outcome, terms, family, condition, shape, solver, checked_seed(seed))


def evaluate(
    model: Model | GlmResult,
    federation: Federation,
    *,
    where: str | None = None,
    privacy: Privacy | None = None,
) -> "Evaluation":
    """How well a trained model, or a binomial regression, predicts a 0/1 outcome in a federation."""
    if (
        not isinstance(model, Model | GlmResult)
        or not isinstance(glm := model.learner.target, Glm)
        or glm.family != "binomial"
    ):
        raise InputError("evaluate takes a binomial model from train or glm, and then a Federation.")
    refuse_under_privacy(privacy, link=glm.link != "logit")
    condition = parse_where(where)
    plan = prediction.EvaluatePlan(model.learner, tuple(model.theta.tolist()), condition)
    design = glm.design.design if isinstance(glm.design, Layer) else glm.design
    assert isinstance(design, Design)
    levels = {
        columns_in(factor.expression)[0]: [OTHER if level == RARE else level for level in factor.levels]
        for term in design.terms
        for factor in term
        if isinstance(factor, Categorical)
        and str(factor.expression)
        in (f"C({columns_in(factor.expression)[0]})", *columns_in(factor.expression))
    }
    return Evaluation(*run(federation, plan, prediction.evaluate, privacy, levels), privacy)


def cross_validate(
    federation: Federation,
    formula: str,
    model: MLP | GRU | None = None,
    *,
    folds: int = 10,
    by_site: bool = False,
    solver: FedAvg | None = None,
    where: str | None = None,
    seed: int | None = None,
) -> "Evaluation":
    """Judge a model on rows that it was not trained on. With `by_site`, a site's rows share a fold."""
    if not isinstance(folds, int) or not 2 <= folds <= 20:
        raise InputError(f"folds must be a whole number from 2 to 20, not {folds!r}.")
    plan = _plan(formula, model, "binomial", checked_solver(solver, False), where, seed)
    result = Evaluation(
        *run(federation, replace(plan, folds=folds, by_site=by_site), prediction.cross_validate), None
    )
    result._kind = "cross_validate"
    return result


class Evaluation(Result):
    """The area under the ROC curve, the mean log-loss, the Brier score and calibration.

    Under privacy, `auc_noise` is the standard error that the noise adds to the AUC.
    """

    _kind = "evaluate"

    def __init__(self, judged: prediction.Judged, traffic: Traffic, privacy: Privacy | None) -> None:
        super().__init__(judged.flow, traffic, judged.flow.notes, None, arms=False, privacy=privacy)
        found, self.fold_aucs, self.auc_noise = judged.metrics, judged.folds, judged.auc_noise
        self.auc, self.log_loss, self.brier = found.auc, float(found.log_loss), float(found.brier)
        self._groups = [
            {"n": round(n), "predicted": risk, "observed": share}
            for n, risk, share in found.calibration.tolist()
        ]

    @property
    def calibration(self) -> "pd.DataFrame":
        """Predicted and observed risk, in about ten groups from the lowest risk up."""
        import pandas as pd

        return pd.DataFrame(self._groups)

    def to_dict(self) -> dict[str, Any]:
        figures = {
            name: getattr(self, name) for name in ("auc", "auc_noise", "log_loss", "brier", "fold_aucs")
        }
        return figures | {"calibration": self._groups} | super().to_dict()
