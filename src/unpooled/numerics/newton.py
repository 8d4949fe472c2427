"""Newton's method with step control. It is a generator, so one solver serves a site and a federation."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal, TypeVar

import numpy as np

from unpooled.numerics.linalg import Floats, Mask, independent, solve
from unpooled.numerics.steps import Steps, gather

Request = TypeVar("Request")

# Rounds are dearer than arithmetic, so a small fit that struggles tries several lengths of step in one.
_SEARCH = [0.25, 0.5, 1.0, 1.5, 2.0, 3.0]
_SEARCHED_PARAMETERS = 50
_RETREAT = [0.03, 0.15, 0.4, 0.7]
# Above this decrement, steps that shrink steadily may just be far from the optimum.
_DRIFT = 1e-2
# At a kink a row still costs log 2. This many logits short of it, the row costs little and still curves.
_SHORT_OF_KINK = 6


@dataclass(frozen=True)
class Point:
    """A loss with minus its gradient and its Hessian. `unit` is its scale: a dispersion, or a weight.

    A `rough` Hessian is from some of the rows. It serves for a step, but not as the last. A coefficient's
    step times its `reach` is about the share by which that step changes the Hessian.
    """

    loss: float
    score: Floats
    information: Floats
    unit: float = 1.0
    details: Any = None
    rough: bool = False
    reach: Floats | None = None

    @property
    def is_finite(self) -> bool:
        return bool(
            np.isfinite(self.loss) and np.isfinite(self.score).all() and np.isfinite(self.information).all()
        )


@dataclass(frozen=True)
class Stopping:
    """Thresholds for the Newton decrement, which is the step's squared length in standard errors.

    A fit has also converged once its step would change the Hessian by less than `settled`.
    It may end on a `rough` Hessian only if this says so.
    """

    converged: float
    separated: float
    evaluations: int
    settled: float = 0.0
    rough: bool = False


EXACT = Stopping(converged=1e-13, separated=1e-9, evaluations=60)
# A model that only predicts is done once a separated level's chance is near enough to 0 or 1.
# The step that it then takes leaves it within about a millionth of a standard error.
NUISANCE = Stopping(converged=1e-3, separated=1e-2, evaluations=40)
PRECISE = replace(NUISANCE, converged=1e-8, evaluations=EXACT.evaluations)
# For when rounds are dear: evaluate the start and go no further, or take it on trust.
CHECKED = Stopping(converged=0.0, separated=0.0, evaluations=1)
GUESSED = Stopping(converged=0.0, separated=0.0, evaluations=0)


@dataclass(frozen=True)
class Solution:
    """The coefficients are one `step` past the last point evaluated, unless they are unfinished.

    Aliased columns are not `active`.
    """

    coefficients: Floats
    point: Point
    step: Floats
    active: Mask
    status: Literal["converged", "separated", "stalled", "unfinished"]


def newton(
    evaluate: Callable[[Floats, bool], Steps[Request, Point]],
    start: Floats,
    stopping: Stopping,
    penalty: Floats | None = None,
    fallback: Floats | None = None,
) -> Steps[Request, Solution]:
    """Minimise a loss plus the ridge theta' penalty theta / 2.

    `evaluate` is told when its point is likely to be the last, so that it can ask for more in the same trip.
    `fallback` is a start where the loss is sure to be finite.
    """

    def at(theta: Floats, likely_last: bool) -> Steps[Request, Point]:
        point = yield from evaluate(theta, likely_last)
        if penalty is None:
            return point
        pull = penalty @ theta
        loss = point.loss + float(theta @ pull) / 2
        return replace(point, loss=loss, score=point.score - pull, information=point.information + penalty)

    if stopping == GUESSED:
        nothing = np.zeros_like(start)
        return Solution(
            start, Point(np.inf, nothing, np.eye(len(start))), nothing, nothing == 0, "unfinished"
        )
    theta, point = start, (yield from at(start, stopping == CHECKED))
    if not point.is_finite and fallback is not None and stopping != CHECKED:
        theta, point = fallback, (yield from at(fallback, False))
    if not point.is_finite:
        return Solution(theta, point, np.zeros_like(theta), np.ones(len(theta), bool), "stalled")
    active = independent(point.information)
    if exact := point.rough and not active.all():
        point = yield from at(theta, True)
        active = independent(point.information)
    if stopping == CHECKED:
        return Solution(theta, point, solve(point.information, point.score, active), active, "unfinished")
    if theta[~active].any():
        theta = solve(point.information, point.information @ theta, active)

    step, lengths = solve(point.information, point.score, active), [1.0]
    small = len(theta) <= _SEARCHED_PARAMETERS
    decrements = [float(step @ point.score) / point.unit]
    for _ in range(stopping.evaluations):
        if _is_drifting(decrements) and decrements[-1] < stopping.separated:
            return Solution(theta + step, point, step, active, "separated")
        if (stopping.rough or not point.rough) and _has_converged(point, step, decrements, stopping):
            return Solution(theta + step, point, step, active, "converged")
        # Rough Hessians that stop paying their way are given up.
        exact = exact or (
            point.rough and (decrements[-1] < 1e-2 or decrements[-1] > np.r_[np.inf, decrements][-2] / 20)
        )
        trials = yield from gather(
            at(theta + each * step, exact or decrements[-1] < 1e-4) for each in lengths
        )
        best = int(np.argmin([trial.loss if trial.is_finite else np.inf for trial in trials]))
        if (
            trials[best].is_finite
            and trials[best].loss - point.loss <= 1e-10 * abs(point.loss) + 1e-6 * point.unit
        ):
            theta, point = theta + lengths[best] * step, trials[best]
            step = solve(point.information, point.score, active)
            decrements.append(float(step @ point.score) / point.unit)
            struggling = decrements[-1] > max(1, decrements[-2] / 20)
            lengths = _SEARCH if struggling and small else [1.0]
        elif point.rough:
            point, exact = (yield from at(theta, True)), True
            step = solve(point.information, point.score, active)
            decrements[-1] = float(step @ point.score) / point.unit
        else:
            lengths = _retreat(point, step, lengths[0], trials[0], small)
    return Solution(theta, point, step, active, "stalled")


def _retreat(point: Point, step: Floats, length: float, failed: Point, small: bool) -> list[float]:
    """The lengths to try, from the shortest up, after a step of this `length` has raised the loss.

    A step that mispredicts one extreme row meets a kink, past which the loss exceeds its quadratic model by a
    straight line. Shorter steps can't see the kink, and only creep up to it. So one length goes to where that
    line starts, since there the row's curvature enters the Hessian.
    """
    lengths = [length * each for each in (_RETREAT if small else [0.4])]
    if not failed.is_finite:
        return lengths
    gain = float(step @ point.score)
    excess = failed.loss - point.loss + gain * length * (1 - length / 2)
    slope = gain * (1 - length) - float(step @ failed.score)
    curvature = float(step @ failed.information @ step) - gain
    sharp = slope * length > 10 * _SHORT_OF_KINK * point.unit
    if not (sharp and excess > 0 and curvature * (excess / slope) < 0.1 * slope):
        return lengths
    # From far beyond it, the quadratic model's own error would hide where the kink is.
    kink = max(length - (excess + _SHORT_OF_KINK * point.unit) / slope, _RETREAT[0] * length)
    return sorted({*lengths, kink}) if small else [kink]


def _has_converged(point: Point, step: Floats, decrements: list[float], stopping: Stopping) -> bool:
    if stopping.separated and _is_drifting(decrements):
        return False
    if (
        point.reach is not None
        and decrements[-1] < 1e-5
        and np.abs(step * point.reach).max() < stopping.settled
    ):
        return True
    return decrements[-1] < stopping.converged


def _is_drifting(decrements: list[float]) -> bool:
    """Near a finite optimum decrements shrink quadratically; toward infinity, by about 1 / e a step.

    So they do while one extreme row holds nearly all of a column's information, until its weight has gone.
    """
    steady = [0.15 * before < after < 0.7 * before for before, after in pairwise(decrements[-3:])]
    return decrements[-1] < _DRIFT and steady == [True, True]
