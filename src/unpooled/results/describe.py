"""Table 1, as data frames and as figures."""

from copy import deepcopy
from typing import TYPE_CHECKING, Any

from unpooled.description.table_one import figures
from unpooled.description.table_one_rounds import DescriptionPlan, TableOneSums
from unpooled.report.table_one import Grid, footnotes, main_table, site_table
from unpooled.results.base import Result, Run

if TYPE_CHECKING:
    import pandas as pd


def _frame(table: Grid) -> "pd.DataFrame":
    import pandas as pd

    (index, *header), rows = table
    return pd.DataFrame([row[1:] for row in rows], pd.Index([row[0] for row in rows], name=index), header)


class TableOne(Result):
    """Table 1, as text in `table` and `by_site`, and as numbers in `to_dict()` (None if suppressed)."""

    def __init__(self, plan: DescriptionPlan, found: TableOneSums, run: Run) -> None:
        super().__init__(plan, found, run)
        by = found.arms and found.arms.label
        self._figures: dict[str, Any] = {"by": by, "where": run.arguments["where"], "min_cell": self.min_cell}
        self._figures |= figures(found)
        self.notes = footnotes(self._figures | {"n_missing": self.n_missing})

    def _site_records(self) -> list[dict[str, Any]]:
        return list(deepcopy(self._figures["sites"]))

    @property
    def table(self) -> "pd.DataFrame":
        """A column for all patients and one for each arm, ready for a paper. `notes` go beneath it."""
        return _frame(main_table(self.to_dict()))

    @property
    def by_site(self) -> "pd.DataFrame":
        """A row for each site."""
        return _frame(site_table(self.to_dict()))

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | deepcopy(self._figures) | {"notes": list(self.notes)}
