"""The result of a private count, mean or histogram."""

from typing import TYPE_CHECKING, Any

from unpooled.description.private_counts import NoisyFigures
from unpooled.estimation.plans import Plan
from unpooled.results.base import Result, Run, frame

if TYPE_CHECKING:
    import pandas as pd


class Release(Result):
    """Noisy figures. A count's error is that of its noise, and a mean's includes sampling too."""

    def __init__(self, plan: Plan, found: NoisyFigures, run: Run) -> None:
        super().__init__(plan, found, run)
        self._figures = found.figures
        self.estimate, self.std_error = found.figures.first.estimate, found.figures.first.std_error

    def conf_int(self, level: float = 0.95) -> tuple[float, float]:
        return self._figures.first.conf_int(level)

    @property
    def table(self) -> "pd.DataFrame":
        """A row for each figure, such as each bin of a histogram."""
        return frame(self._figures.records(), "name").drop(columns="p_value")

    def to_dict(self) -> dict[str, Any]:
        return {
            "title": self._run.traffic.scope.purpose,
            "terms": self._figures.records(),
        } | super().to_dict()
