"""Table 1: `describe` and its result."""

from collections.abc import Iterable
from copy import deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from unpooled.api.calls import remembered
from unpooled.api.federation import Federation, run
from unpooled.api.inference import Result
from unpooled.design.expressions import Call, call
from unpooled.design.formulas import Variable, parse_covariates, variables_in
from unpooled.design.parsing import check_text, parse_where
from unpooled.models.description import DescriptionPlan, Gathered, analyse, plain
from unpooled.models.table_one import figures
from unpooled.report.table_one import Grid, footnotes, main_table, site_table
from unpooled.transports.traffic import Traffic

if TYPE_CHECKING:
    import pandas as pd


@remembered
def describe(
    federation: Federation, columns: str | Iterable[str], by: str | None = None, *, where: str | None = None
) -> "TableOne":
    """Describe patients overall, by arm and by site. docs/describe.md explains each figure.

    >>> import pandas as pd
    >>> import unpooled as up
    >>> rows = pd.DataFrame({"site": [*"aabb"], "aspirin": [0, 1, 0, 1], "age": [50, 60, 70, None]})
    >>> result = up.describe(up.Federation.from_frame(rows, site="site"), ["age"], by="aspirin")
    >>> result.table["Overall"].tolist()
    ['4', '60.0 (10.0)', '60.0 [55.0, 65.0]', '1 (25.0)']
    """
    variables = {each.label: each for each in map(plain, variables_in(parse_covariates(columns)))}
    plan = DescriptionPlan(tuple(variables.values()), None if by is None else _arms(by), parse_where(where))
    found, traffic = run(federation, plan, analyse)
    return TableOne(found, traffic, where)


def _arms(by: str) -> Variable:
    (variable,) = map(plain, variables_in(parse_covariates([check_text(by, "by")])))
    is_category = isinstance(variable.expression, Call) and variable.expression.operation == "C"
    return variable if is_category else replace(variable, expression=call("C", variable.expression))


def _frame(table: Grid) -> "pd.DataFrame":
    import pandas as pd

    (index, *header), rows = table
    return pd.DataFrame([row[1:] for row in rows], pd.Index([row[0] for row in rows], name=index), header)


class TableOne(Result):
    """Figures as text in `table` and `by_site`, and as numbers in `to_dict()`, where a hidden one is None."""

    _kind = "describe"

    def __init__(self, found: Gathered, traffic: Traffic, where: str | None) -> None:
        super().__init__(found.flow, traffic, found.flow.notes, None, arms=False)
        self._figures: dict[str, Any] = {
            "by": found.arms and found.arms.label,
            "where": where,
            "min_cell": self.min_cell,
        }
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
