"""The pooled-data answer for multi-site health studies, while the rows stay home."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from unpooled.analyses import DECLARATIONS as _DECLARATIONS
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
    from unpooled.analyses.descriptions import *
    from unpooled.analyses.effects import *
    from unpooled.analyses.federation import EACH_ROW, Federation, connect, progress
    from unpooled.analyses.prediction import *
    from unpooled.analyses.regressions import *
    from unpooled.analyses.releases import *
    from unpooled.analyses.sequences import sequences
    from unpooled.analyses.survival import *
    from unpooled.data.reading import Reading
    from unpooled.disclosure.policy import Policy
    from unpooled.estimation.estimates import Estimate
    from unpooled.formula.expressions import SITE
    from unpooled.learning.fedavg import FedAvg
    from unpooled.report.document import Report
    from unpooled.study.running import StudyResult, run_study

# These load on first use, so that `unpooled --help` waits for no numerical library.
_LAZY = [
    *(f"unpooled.analyses.federation:{name}" for name in ("EACH_ROW", "Federation", "connect", "progress")),
    "unpooled.analyses.sequences:sequences",
    "unpooled.effects.sensitivity_options:Sensitivity",
    "unpooled.formula.expressions:SITE",
    "unpooled.estimation.estimates:Estimate",
    "unpooled.estimation.privacy:Privacy",
    "unpooled.learning.architectures:GRU",
    "unpooled.learning.architectures:MLP",
    "unpooled.learning.fedavg:FedAvg",
    "unpooled.report.document:Report",
    "unpooled.disclosure.policy:Policy",
    "unpooled.study.running:StudyResult",
    "unpooled.study.running:run_study",
    "unpooled.data.reading:Reading",
    *(name for each in _DECLARATIONS.values() for name in each.exports),
]
_HOMES = {name.partition(":")[2]: name for name in _LAZY} | {"simulation": "unpooled.simulation"}

__all__ = [
    "ConvergenceError",
    "DataError",
    "InputError",
    "OverlapError",
    "PolicyError",
    "SeparationError",
    "StorageError",
    "TransportError",
    "UnpooledError",
    "UnpooledWarning",
    "Waiting",
]
__all__ += sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'unpooled' has no attribute {name!r}")
    return resolve_name(_HOMES[name])


def __dir__() -> list[str]:
    return __all__
