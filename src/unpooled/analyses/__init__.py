"""The public analyses, each declared once, and the federations that they run on."""

from unpooled.analyses import descriptions, effects, prediction, regressions, releases, survival  # noqa: F401
from unpooled.analyses.declaration import DECLARATIONS

__all__ = ["DECLARATIONS"]
