"""Predictions for a local data frame."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from msgspec.structs import replace

from unpooled.data import sources
from unpooled.data.parts import Part
from unpooled.data.reading import EVERY_COLUMN, Reading
from unpooled.data.table import SegmentedTable, Unit
from unpooled.engine.rounds import RowFilter
from unpooled.engine.rows import Rows
from unpooled.engine.selection import Selection, Workspace
from unpooled.errors import InputError
from unpooled.formula.expressions import SITE, columns_in
from unpooled.formula.values import Floats
from unpooled.models.equations import Equations
from unpooled.queries.scope import expressions_in

if TYPE_CHECKING:
    import pandas as pd

T = TypeVar("T")


def predict(
    model: Equations,
    means: Callable[[Rows], Floats],
    frame: Any,
    site: str | None,
    reading: Reading,
    texts: tuple[str, ...] = (),
) -> "pd.Series[float] | pd.DataFrame":
    """The `means` of a frame's rows, with a column for each level if the model's outcome has levels."""
    import pandas as pd

    source = sources.from_frame(frame)
    used = columns_in(*expressions_in(model.design), model.offset)
    if site is None and SITE in used:
        if SITE not in source.header:
            raise InputError("The model has site effects. Name the column of sites: predict(df, site=...).")
        site = SITE
    table = SegmentedTable([("all", source)], site or Unit.EACH_ROW, _for_new_rows(reading, source))
    selection = Selection(table, RowFilter(used, texts=texts), Workspace(memory=0))
    found, index = Rows(selection).stack(means), getattr(frame, "index", None)
    everyone = np.full((source.size, *found.shape[1:]), np.nan)
    everyone[selection.index] = found
    return pd.DataFrame(everyone, index, list(model.levels)) if model.levels else pd.Series(everyone, index)


def _for_new_rows(steps: Reading, source: sources.Source) -> Reading:
    """The sites' shared reading steps, as far as these rows have the columns for them. No row is dropped."""

    def within(step: Mapping[str, T], so_far: Reading) -> dict[str, T]:
        part = Part(source, so_far)
        return {name: each for name, each in step.items() if name == EVERY_COLUMN or part.has(name)}

    ours = Reading(renames=within(steps.renames, Reading()), decimal=steps.decimal)
    stored, rules = Part(source, ours), steps.rules()[0]
    ours = replace(
        ours,
        constants={name: each for name, each in steps.constants.items() if not stored.has(name)},
        derive={
            name: text
            for name, text in steps.derive.items()
            if not stored.has(name)
            or all(stored.has(each) or each in rules for each in columns_in(rules[name]))
        },
    )
    forms = steps.date_format
    return replace(
        ours,
        missing_codes=within(steps.missing_codes, ours),
        recodes=within(steps.recodes, ours),
        date_format=within(forms, ours) if isinstance(forms, dict) else forms,
    )
