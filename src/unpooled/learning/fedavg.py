"""Federated averaging (McMahan et al.), with a server optimiser and clipping, as Sadilek et al. use it."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from unpooled.engine.rounds import Analysis, RowFilter, ask, done, together
from unpooled.errors import ConvergenceError, InputError, PolicyError, TransportError, check_choice
from unpooled.estimation.budget import Budget
from unpooled.formula.matrices import Layer, Matrix, WithOnes
from unpooled.formula.values import Floats
from unpooled.numerics import draws
from unpooled.numerics.linalg import independent
from unpooled.numerics.optimisers import OPTIMISERS, Optimiser
from unpooled.queries.learning.learners import Learner
from unpooled.queries.learning.training import MAX_LOCAL_STEPS, ClientSampling, Update
from unpooled.queries.private_statistics import Gradient, Lengths
from unpooled.queries.setup import CrossProducts

MOST_ROUNDS = 100_000
_WINDOW = 8
_FEWEST_SITES = 3


@dataclass(frozen=True)
class FedAvg:
    """How to train by federated averaging. docs/training.md explains each option.

    >>> FedAvg(rounds=300, participation=0.02).server_optimizer
    'nadam'
    """

    rounds: int | None = None
    participation: float = 1.0
    local_steps: int = 1
    batch_size: int | None = None
    client_lr: float = 0.3
    server_optimizer: str = "nadam"
    server_lr: float | None = None
    l2: float | None = None
    clip: float | Literal["adaptive"] | None = None
    clip_quantile: float = 0.9
    dropout: float | tuple[float, float] = 0.0
    tolerance: float = 1e-4
    masked: bool = False

    def __post_init__(self) -> None:
        check_choice("server_optimizer", self.server_optimizer, OPTIMISERS)
        wholes = {"rounds": MOST_ROUNDS, "local_steps": MAX_LOCAL_STEPS, "batch_size": 10**9}
        for name, most in wholes.items():
            value = getattr(self, name)
            if (value is not None or name == "local_steps") and not (
                isinstance(value, int) and 1 <= value <= most
            ):
                raise InputError(f"FedAvg's {name} must be a whole number from 1 to {most:,}, not {value!r}.")
        ranges = {"participation": 1, "clip_quantile": 1, "client_lr": 1e6, "server_lr": 1e6, "clip": 1e12}
        for name, top in (ranges | {"l2": 1e12, "tolerance": 1e12}).items():
            value, optional = getattr(self, name), name in ("server_lr", "clip", "l2")
            if (optional and value is None) or (name, value) == ("clip", "adaptive"):
                continue
            if not isinstance(value, int | float) or not 0 <= value <= top or (not value and name in ranges):
                raise InputError(f"FedAvg's {name} must be a number above 0, up to {top:g}, not {value!r}.")
        if len(self.dropouts) != 2 or not all(
            isinstance(p, int | float) and 0 <= p < 1 for p in self.dropouts
        ):
            raise InputError(
                "FedAvg's dropout must be a chance, or a pair of them: without and with the event."
            )

    @property
    def dropouts(self) -> tuple[float, float]:
        return tuple(self.dropout) if isinstance(self.dropout, tuple | list) else (self.dropout,) * 2  # type: ignore[return-value]

    @property
    def most_rounds(self) -> int:
        return self.rounds or 600

    def check_private(self) -> None:
        if self.local_steps > 1 or self.batch_size or self.masked or len({*self.dropouts}) > 1:
            raise InputError(
                "Under privacy each row's gradient is clipped, so FedAvg can't take local_steps, "
                "batch_size, masked, or drop-outs tied to the outcome."
            )


@dataclass(frozen=True)
class Setting:
    """What training knows of the federation.

    `mean` is the outcome's. With a `budget`, every sum is private.
    """

    row_filter: RowFilter
    roster: tuple[str, ...]
    n: float
    mean: float
    seed: int
    min_cell: int = 0
    budget: Budget | None = None


class Trained(NamedTuple):
    """The result of training. `settled` is whether the loss converged, or None if it is noisy or private."""

    theta: Floats
    history: list[dict[str, float]]
    settled: bool | None
    notes: list[str]


def whitened(row_filter: RowFilter, design: Matrix, n: float) -> Analysis[tuple[Layer, Floats]]:
    """A whitened design, and the least-squares coefficients of a column of ones on it."""
    products = yield from ask(CrossProducts(row_filter, WithOnes(design)))
    active = independent(products[1:, 1:])
    transform = np.zeros((design.width, active.sum()))
    transform[active] = np.linalg.inv(np.linalg.cholesky(products[1:, 1:][np.ix_(active, active)] / n)).T
    return Layer.of(design, transform), products[0, 1:] @ transform / n


def average(
    solver: FedAvg, learner: Learner, theta: Floats, setting: Setting, free: Floats
) -> Analysis[Trained]:
    """Run FedAvg from `theta`. The L2 penalty leaves out the direction `free`, the output's intercept."""
    budget, network = setting.budget, not learner.is_linear
    partial = not ClientSampling(solver.participation, solver.dropouts).is_full
    noisy = partial or solver.batch_size is not None or budget is not None
    rounds = solver.rounds or (60 if budget else 600 if noisy else 300)
    sgd = solver.server_optimizer == "sgd"
    rate = solver.server_lr or (1.0 if sgd else 0.03 if learner.events else 0.1 if network or noisy else 0.2)
    l2 = solver.l2 if solver.l2 is not None else min(3 / setting.n, 0.002 if learner.events else 1) * network
    floor = 1e-12 if network else rate * (0.1 if getattr(learner.target, "link", "logit") == "logit" else 0.5)
    adaptive = solver.clip == "adaptive"
    clip = float(solver.clip) if isinstance(solver.clip, int | float) else 1.0 if adaptive else None
    if budget is not None and solver.clip is None:
        # Clipping biases the risks, so clip less when there are many rows.
        columns = learner.widths[0]
        clip = math.sqrt(columns) * float(
            np.clip(0.1 * math.sqrt(setting.n / columns) / budget.sigma(), 0.3, 2)
        )
    keys = draws.keys_of(setting.roster if partial and (budget or setting.min_cell) else ())
    _check_client_sampling(solver, setting)

    optimiser = Optimiser(solver.server_optimizer, len(theta), floor)
    history = []
    mean = theta
    settled = None
    for number in range(rounds):
        client_sampling = ClientSampling(solver.participation, solver.dropouts, setting.seed, number)
        if budget is not None:
            _check_survivors(budget, client_sampling, keys)
            gradient, record = yield from _private(
                solver, learner, theta, client_sampling, clip or 1.0, setting, 1 / rounds
            )
        elif len(keys) and client_sampling.surely_reports(keys).sum() < _FEWEST_SITES:
            continue
        else:
            gradient, record = yield from _open(
                solver, learner, theta, client_sampling, clip, setting.row_filter
            )
        if not np.isfinite(gradient).all():
            raise ConvergenceError("FedAvg diverged. Lower server_lr or client_lr, or set clip.")
        history.append({"round": number + 1, **record} | ({} if clip is None else {"clip": clip}))
        if adaptive and clip and "within" in record:
            clip *= math.exp(-0.2 * (record["within"] - solver.clip_quantile))
        decay = 1 - 0.9 * number / rounds if noisy or network or solver.local_steps > 1 else 1.0
        theta = theta - rate * decay * optimiser.direction(
            gradient + l2 * (theta - free * (free @ theta)) if l2 else gradient
        )
        # A noisy run returns the mean of its last two thirds of iterates (Polyak averaging).
        mean = mean + (theta - mean) / max(number - rounds // 3, 1) if noisy else theta
        if not noisy:
            recent = [each["loss"] for each in history[-_WINDOW:]]
            settled = len(recent) == _WINDOW and (max(recent) - min(recent)) * setting.n < solver.tolerance
            if settled:
                break
    if not budget and not any(each["rows"] for each in history):
        raise ConvergenceError("No unit reported in any round. Raise FedAvg's participation.")
    return Trained(mean, history, settled, _dropout_notes(history, setting) if partial and not budget else [])


def _open(
    solver: FedAvg,
    learner: Learner,
    theta: Floats,
    client_sampling: ClientSampling,
    clip: float | None,
    row_filter: RowFilter,
) -> Analysis[tuple[Floats, dict[str, float]]]:
    options = (solver.local_steps, solver.batch_size, float(solver.client_lr), clip, solver.masked)
    sums = yield from ask(Update(row_filter, learner, theta, client_sampling, *options))
    record = (
        {"rows": sums.n, "loss": sums.loss / sums.n, "outcome": sums.outcomes / sums.n}
        if sums.n
        else {"rows": 0}
    )
    return sums.update / max(sums.n, 1), record | ({"within": sums.within / sums.units} if sums.units else {})


def _private(
    solver: FedAvg,
    learner: Learner,
    theta: Floats,
    client_sampling: ClientSampling,
    clip: float,
    setting: Setting,
    share: float,
) -> Analysis[tuple[Floats, dict[str, float]]]:
    assert setting.budget is not None
    gradient = Gradient(learner, theta)
    adaptive = solver.clip == "adaptive"
    release = setting.budget.release
    expected = setting.n * client_sampling.participation * (1 - client_sampling.dropout[0])
    total, counts = yield from together(
        release(gradient, share * (1 - 0.1 * adaptive), clip, client_sampling),
        release(Lengths(gradient, (clip,)), share * 0.1, 1.0, client_sampling) if adaptive else done(None),
    )
    if counts is None:
        return total / expected, {}
    return total / expected, {"within": float(np.clip(0.5 + (counts[0] - counts[1]) / expected / 2, -1, 2))}


def _check_client_sampling(solver: FedAvg, setting: Setting) -> None:
    share = solver.participation * (1 - max(solver.dropouts))
    few = share * len(setting.roster) < _FEWEST_SITES or share * setting.n < 4 * setting.min_cell
    if share < 1 and setting.min_cell and few:
        raise PolicyError(
            "So few take part in a round that its total would describe them. Raise participation."
        )


def _check_survivors(budget: Budget, client_sampling: ClientSampling, keys: draws.Keys) -> None:
    needed = budget.guarantee.shares(len(budget.scope.roster))
    if len(keys) and (left := int(client_sampling.stays(keys).sum())) < needed:
        raise TransportError(
            f"Only {left:,} sites remain, and the guarantee needs the noise of {needed:,}. Nothing more was "
            "released. To allow for more drop-outs, lower Privacy's honest."
        )


def _dropout_notes(history: list[dict[str, float]], setting: Setting) -> list[str]:
    """Warn of informative drop-out: a mean outcome among those who report that differs from everyone's."""
    gaps = np.array([each["rows"] * (each["outcome"] - setting.mean) for each in history if each["rows"]])
    if len(gaps) < 10 or abs(gaps.mean()) <= 4 * gaps.std(ddof=1) / math.sqrt(len(gaps)) + 1e-9:
        return []
    seen = setting.mean + gaps.sum() / sum(each["rows"] for each in history)
    return [
        f"Drop-outs depend on the outcome: its mean is {seen:.3g} among those who reported, and "
        f"{setting.mean:.3g} in all. The model is biased toward those who reported."
    ]
