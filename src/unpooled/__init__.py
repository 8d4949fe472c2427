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
    from unpooled.api.check import CheckResult, check
    from unpooled.api.cox import CoxResult, cox
    from unpooled.api.curves import CurvesResult, LogRankResult, cumulative_incidence, kaplan_meier, log_rank
    from unpooled.api.describe import TableOne, describe
    from unpooled.api.federation import EACH_ROW, Federation, connect, progress
    from unpooled.api.glm import GlmResult, glm
    from unpooled.api.inference import Estimate
    from unpooled.api.models import GRU, MLP, Model
    from unpooled.api.overlap import OverlapResult, overlap
    from unpooled.api.privacy import Privacy
    from unpooled.api.private_ate import PrivateAteResult
    from unpooled.api.releases import count, histogram, mean
    from unpooled.api.sensitivity import Sensitivity
    from unpooled.api.sequences import sequences
    from unpooled.api.train import Evaluation, cross_validate, evaluate, train
    from unpooled.api.trials import TrialResult, trial_ate
    from unpooled.design.expressions import SITE
    from unpooled.models.fedavg import FedAvg
    from unpooled.report.document import Report
    from unpooled.site.policy import Policy
    from unpooled.study.running import StudyResult, run_study
    from unpooled.tables.reading import Reading

# These load on first use, so that `unpooled --help` waits for no numerical library.
_HOMES = {
    "api.ate": ("AteResult", "ate"),
    "api.check": ("CheckResult", "check"),
    "api.cox": ("CoxResult", "cox"),
    "api.curves": ("CurvesResult", "LogRankResult", "cumulative_incidence", "kaplan_meier", "log_rank"),
    "api.describe": ("TableOne", "describe"),
    "api.federation": ("EACH_ROW", "Federation", "connect", "progress"),
    "api.glm": ("GlmResult", "glm"),
    "api.inference": ("Estimate",),
    "api.models": ("GRU", "MLP", "Model"),
    "api.overlap": ("OverlapResult", "overlap"),
    "api.privacy": ("Privacy",),
    "api.private_ate": ("PrivateAteResult",),
    "api.releases": ("count", "histogram", "mean"),
    "api.sensitivity": ("Sensitivity",),
    "api.sequences": ("sequences",),
    "api.survival_effect": ("SurvivalEffectResult", "survival_effect"),
    "api.train": ("Evaluation", "cross_validate", "evaluate", "train"),
    "api.trials": ("TrialResult", "trial_ate"),
    "design.expressions": ("SITE",),
    "models.fedavg": ("FedAvg",),
    "report.document": ("Report",),
    "site.policy": ("Policy",),
    "study.running": ("StudyResult", "run_study"),
    "tables.reading": ("Reading",),
}

__all__ = [
    "EACH_ROW",
    "GRU",
    "MLP",
    "SITE",
    "AteResult",
    "CheckResult",
    "ConvergenceError",
    "CoxResult",
    "CurvesResult",
    "DataError",
    "Estimate",
    "Evaluation",
    "FedAvg",
    "Federation",
    "GlmResult",
    "InputError",
    "LogRankResult",
    "Model",
    "OverlapError",
    "OverlapResult",
    "Policy",
    "PolicyError",
    "Privacy",
    "PrivateAteResult",
    "Reading",
    "Report",
    "Sensitivity",
    "SeparationError",
    "StorageError",
    "StudyResult",
    "TableOne",
    "TransportError",
    "TrialResult",
    "UnpooledError",
    "UnpooledWarning",
    "Waiting",
    "ate",
    "check",
    "connect",
    "count",
    "cox",
    "cross_validate",
    "cumulative_incidence",
    "describe",
    "evaluate",
    "glm",
    "histogram",
    "kaplan_meier",
    "log_rank",
    "mean",
    "overlap",
    "progress",
    "run_study",
    "sequences",
    "simulation",
    "train",
    "trial_ate",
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
