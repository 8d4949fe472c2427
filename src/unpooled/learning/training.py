"""Training a model by federated averaging: setting its learner up, for a prediction model or for a GLM."""

import dataclasses
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from unpooled.engine.rounds import Analysis
from unpooled.formula.expressions import Expression
from unpooled.formula.matrices import Layer
from unpooled.formula.values import Floats
from unpooled.learning.evaluation import recalibration
from unpooled.learning.fedavg import FedAvg, Setting, Trained, average, whitened
from unpooled.models.glm import Glm
from unpooled.numerics import networks
from unpooled.numerics.families import LINKS, residuals
from unpooled.queries.learning.learners import Events, Learner, Membership


@dataclass(frozen=True)
class Architecture:
    hidden: tuple[int, ...] = ()
    events: Events | None = None
    arm: Expression | None = None


def train_on(
    solver: FedAvg,
    target: Glm | Membership,
    constant: Floats,
    spread: float,
    setting: Setting,
    shape: Architecture = Architecture(),
) -> Analysis[tuple[Learner, Trained]]:
    """Train on a target whose design is whitened already.

    The design times `constant` is a column of ones. `spread` is the outcome's standard deviation.
    """
    learner, level = Learner(target, shape.hidden, shape.events, shape.arm), 0.0
    if isinstance(target, Glm):
        with np.errstate(all="ignore"):
            centre = LINKS[target.link].predictor(np.array([setting.mean]))
        fit = residuals(target.family, target.link, centre, centre)
        scale = (
            1.0
            if target.link in ("logit", "probit", "cloglog", "log")
            else (spread or 1) / abs(fit.mean.slope[0])
        )
        gain = 1.0 if target.link == "logit" else 1 / (fit.expected[0] * scale**2)
        learner = replace(learner, scale=float(scale), gain=float(gain))
        level = float(centre[0] / scale)
    free = np.zeros(learner.size)
    if shape.events:
        free[: len(constant)] = constant
    elif shape.hidden:
        networks.layers(learner.widths, free)[-1][:, 0] = 1
    else:
        networks.layers(learner.widths, free)[-1][:] = constant
    start = learner.initial(setting.seed) + level * free
    direction, budget = free / (np.linalg.norm(free) or 1), setting.budget
    if budget is None or getattr(target, "link", "") != "logit":
        return learner, (yield from average(solver, learner, start, setting, direction))
    # Clipped gradients rank patients well, but distort their risks.
    trained = yield from average(
        solver, learner, start, dataclasses.replace(setting, budget=budget.part(0.85)), direction
    )
    shift, factor = yield from recalibration(budget.part(0.15), learner, trained.theta, setting.n, level)
    return learner, trained._replace(theta=learner.rescaled(trained.theta, factor) + shift * free)


def train_openly(
    solver: FedAvg,
    target: Glm | Membership,
    spread: float,
    setting: Setting,
    shape: Architecture = Architecture(),
) -> Analysis[tuple[Learner, Trained]]:
    """Train without differential privacy, after whitening so that one learning rate suits any data."""
    layer, constant = yield from whitened(setting.row_filter, target.design, setting.n)
    return (yield from train_on(solver, replace(target, design=layer), constant, spread, setting, shape))


def first_layer(learner: Learner, theta: Floats) -> Floats:
    """The first layer's weights on the columns as they were before whitening, with a row for each output."""
    assert isinstance(learner.target.design, Layer)
    weights = networks.layers(learner.widths, theta)[0] @ np.array(learner.target.design.weights).T
    return np.asarray(weights * (1 if learner.hidden else learner.scale))


def unconverged(distance: float, subject: str) -> list[str]:
    """A warning if the remaining Newton step, of length `distance` in standard errors, is over 0.25."""
    note = (
        f"{subject} has not converged: FedAvg left it {distance:.2g} standard errors from the best fit. "
        f"Raise rounds or participation. Clipping, l2 and local steps all move the point that it settles on."
    )
    return [note] if distance > 0.25 else []
