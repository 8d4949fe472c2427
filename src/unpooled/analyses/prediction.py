"""Prediction models: training one, and judging it."""

from typing import TYPE_CHECKING, Annotated, Literal

from unpooled.analyses import options as o
from unpooled.analyses.declaration import Option, analysis, run, under_privacy

if TYPE_CHECKING:
    from unpooled.analyses.federation import Federation
    from unpooled.learning.architectures import GRU, MLP
    from unpooled.results.models import Evaluation, Model
    from unpooled.results.regressions import GlmResult

_Network = Annotated["MLP | GRU | None", Option("The kind of network. Without one, the model is linear.")]
_EVALUATION = "unpooled.results.models:Evaluation"


@analysis(
    "unpooled.learning.prediction:TrainPlan",
    "unpooled.results.models:Model.trained",
    modes=[under_privacy("formula", "model", "family", "solver", "where", "seed")],
)
def train(
    federation: "Federation",
    formula: o.Formula,
    model: _Network = None,
    *,
    family: Annotated[Literal["binomial", "gaussian", "poisson"], Option("The outcome's.")] = "binomial",
    solver: o.Solver = None,
    where: o.Where = None,
    privacy: o.Private = None,
    seed: o.Seed = None,
) -> "Model":
    """Train a prediction model by federated averaging. Without `model`, it is logistic.

    >>> import unpooled as up
    >>> rows = up.simulation.design_b("good", seed=1).rows
    >>> federation = up.Federation.from_frame(rows, site=up.EACH_ROW)
    >>> model = up.train(federation, "I(y > 5) ~ x1 + x2 + x9 + treated", up.MLP(hidden=[8]))
    >>> up.evaluate(model, federation).auc > 0.9
    True
    """
    return run(train, locals())


@analysis("unpooled.learning.prediction:EvaluatePlan", _EVALUATION, modes=[under_privacy("model", "where")])
def evaluate(
    model: Annotated["Model | GlmResult", Option("A trained model, or a binomial regression.")],
    federation: "Federation",
    *,
    where: o.Where = None,
    privacy: o.Private = None,
) -> "Evaluation":
    """Measure a model's AUC, loss and calibration, for a 0/1 outcome in a federation."""
    return run(evaluate, locals())


@analysis("unpooled.learning.prediction:CrossValidationPlan", _EVALUATION)
def cross_validate(
    federation: "Federation",
    formula: o.Formula,
    model: _Network = None,
    *,
    folds: Annotated[int, Option("How many parts the rows are split into.")] = 10,
    by_site: Annotated[bool, Option("Keep each site's rows in one fold.")] = False,
    solver: o.Solver = None,
    where: o.Where = None,
    seed: o.Seed = None,
) -> "Evaluation":
    """Judge a model on rows that it was not trained on."""
    return run(cross_validate, locals())
