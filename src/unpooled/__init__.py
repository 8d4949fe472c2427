"""The pooled-data answer for multi-site health studies, while the rows stay home."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from unpooled.errors import (
    ConvergenceError,
    DataError,
    InputError,
    OverlapError,
    PolicyError,
    SeparationError,
    StorageError,
    TransportError,
    UnpooledError,
    UnpooledWarning,
    Waiting,
)

if TYPE_CHECKING:
    from unpooled import simulation
    from unpooled.api.ate import AteResult, ate
    from unpooled.api.federation import EACH_ROW, Federation, connect, progress
    from unpooled.api.glm import GlmResult, glm
    from unpooled.api.inference import Estimate
    from unpooled.api.models import GRU, MLP, Model
    from unpooled.api.privacy import Privacy
    from unpooled.api.private_ate import PrivateAteResult
    from unpooled.api.releases import count, histogram, mean
    from unpooled.api.sequences import sequences
    from unpooled.api.train import Evaluation, cross_validate, evaluate, train
    from unpooled.design.expressions import SITE
    from unpooled.models.fedavg import FedAvg
    from unpooled.site.policy import Policy

# These load on first use, so that `unpooled --help` waits for no numerical library.
_HOMES = {
    "api.ate": ("AteResult", "ate"),
    "api.federation": ("EACH_ROW", "Federation", "connect", "progress"),
    "api.cox": ("CoxResult", "cox"),
    "api.curves": ("cumulative_incidence", "kaplan_meier", "log_rank"),
    "api.survival_effect": ("SurvivalEffectResult", "survival_effect"),
    "api.trials": ("TrialResult", "trial_ate"),
    "api.describe": ("describe",),
    "api.check": ("check",),
    "study.running": ("run_study",),
    "api.glm": ("GlmResult", "glm"),
    "api.inference": ("Estimate",),
    "api.models": ("GRU", "MLP", "Model"),
    "api.privacy": ("Privacy",),
    "api.private_ate": ("PrivateAteResult",),
    "api.releases": ("count", "histogram", "mean"),
    "api.sequences": ("sequences",),
    "api.train": ("Evaluation", "cross_validate", "evaluate", "train"),
    "models.fedavg": ("FedAvg",),
    "design.expressions": ("SITE",),
    "site.policy": ("Policy",),
}

__all__ = [
    "EACH_ROW",
    "GRU",
    "MLP",
    "SITE",
    "AteResult",
    "ConvergenceError",
    "DataError",
    "Estimate",
    "Evaluation",
    "FedAvg",
    "Federation",
    "GlmResult",
    "InputError",
    "Model",
    "OverlapError",
    "Policy",
    "PolicyError",
    "Privacy",
    "PrivateAteResult",
    "SeparationError",
    "StorageError",
    "TransportError",
    "UnpooledError",
    "UnpooledWarning",
    "Waiting",
    "ate",
    "connect",
    "count",
    "cross_validate",
    "evaluate",
    "glm",
    "histogram",
    "mean",
    "progress",
    "sequences",
    "simulation",
    "train",
]


def __getattr__(name: str) -> Any:
    if name == "simulation":
        return import_module("unpooled.simulation")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"unpooled.{home}"), name)
    raise AttributeError(f"module 'unpooled' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
