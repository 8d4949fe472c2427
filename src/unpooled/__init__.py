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
    from unpooled.design.expressions import SITE
    from unpooled.site.policy import Policy

# These load on first use, so that `unpooled --help` waits for no numerical library.
_HOMES = {
    "api.ate": ("AteResult", "ate"),
    "api.federation": ("EACH_ROW", "Federation", "connect", "progress"),
    "api.glm": ("GlmResult", "glm"),
    "api.inference": ("Estimate",),
    "design.expressions": ("SITE",),
    "site.policy": ("Policy",),
}

__all__ = [
    "EACH_ROW",
    "SITE",
    "AteResult",
    "ConvergenceError",
    "DataError",
    "Estimate",
    "Federation",
    "GlmResult",
    "InputError",
    "OverlapError",
    "Policy",
    "PolicyError",
    "SeparationError",
    "StorageError",
    "TransportError",
    "UnpooledError",
    "UnpooledWarning",
    "Waiting",
    "ate",
    "connect",
    "glm",
    "progress",
    "simulation",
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
