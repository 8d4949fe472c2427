"""Federated averaging for an effect's models.

A network is trained, and then its hidden units become columns beside the covariates. Newton's method refits
the last layer.
"""

from unpooled.effects.prepared import Prepared
from unpooled.engine.rounds import Analysis
from unpooled.formula.matrices import Design, Layer
from unpooled.formula.values import Floats
from unpooled.learning.fedavg import FedAvg, Setting
from unpooled.learning.training import Architecture, first_layer, train_openly, unconverged
from unpooled.models.glm import Glm
from unpooled.numerics.newton import Solution
from unpooled.queries.learning.learners import Membership

HIDDEN = 16


def learn(
    prepared: Prepared, target: Glm | Membership, shape: Architecture = Architecture()
) -> Analysis[Floats]:
    """A linear model's coefficients, or a network's first layer, with a row for each output or unit."""
    plan, moments = prepared.plan, prepared.moments
    mean = moments.mean if isinstance(target, Glm) else 0.0
    setting = Setting(
        prepared.row_filter, prepared.roster, prepared.n, mean, plan.seed, prepared.attrition.counts.min_cell
    )
    learner, trained = yield from train_openly(plan.solver or FedAvg(), target, moments.sd, setting, shape)
    prepared.notes.extend(note for note in trained.notes if note not in prepared.notes)
    return first_layer(learner, trained.theta)


def features(prepared: Prepared, target: Glm | Membership) -> Analysis[Layer]:
    assert isinstance(target.design, Design)
    arm = prepared.plan.arm if isinstance(target, Glm) else None
    weights = yield from learn(prepared, target, Architecture((HIDDEN,), arm=arm))
    return Layer.of(target.design, weights.T, hidden=True)


def check_trained(prepared: Prepared, subject: str, fit: Solution) -> None:
    notes = unconverged(abs(float(fit.step @ fit.point.score) / fit.point.unit) ** 0.5, subject)
    prepared.notes.extend(note for note in notes if note not in prepared.notes)
