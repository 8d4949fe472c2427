"""Predicting for rows in the caller's own hands."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from msgspec.structs import replace

from unpooled.design.expressions import SITE, columns_in
from unpooled.design.values import Floats
from unpooled.errors import InputError
from unpooled.numerics.families import LINKS
from unpooled.queries.glm import Glm
from unpooled.queries.learners import Learner
from unpooled.queries.rounds import Sample
from unpooled.queries.rows import Rows
from unpooled.queries.scope import expressions_in
from unpooled.queries.selection import Selection, Workspace
from unpooled.tables import sources
from unpooled.tables.parts import Part
from unpooled.tables.reading import EVERY_COLUMN, Reading
from unpooled.tables.table import SegmentedTable, Unit

if TYPE_CHECKING:
    import pandas as pd

T = TypeVar("T")


def predict(
    learner: Learner, theta: Floats, frame: Any, site: str | None, reading: Reading | Mapping[str, Any]
) -> "pd.Series[float]":
    import pandas as pd

    model, source = learner.target, sources.from_frame(frame)
    assert isinstance(model, Glm)
    used = columns_in(*expressions_in(model.design), model.offset)
    if site is None and SITE in used:
        if SITE not in source.header:
            raise InputError("The model has site effects. Name the column of sites: predict(df, site=...).")
        site = SITE
    table = SegmentedTable([("all", source)], site or Unit.EACH_ROW, _for_new_rows(reading, source))
    texts = (learner.events.column,) if learner.events else ()
    selection = Selection(table, Sample(used, texts=texts), Workspace(memory=0))
    predictor = Rows(selection).stack(lambda rows: learner.predictor(rows, theta))
    means = np.full(source.size, np.nan)
    means[selection.index] = LINKS[model.link].mean(predictor).value
    return pd.Series(means, getattr(frame, "index", None))


def _for_new_rows(reading: Reading | Mapping[str, Any], source: sources.Source) -> Reading:
    """The steps that all sites took, as far as these rows have the columns for them. No row is dropped."""
    steps = reading if isinstance(reading, Reading) else Reading.of(None, {"missing_codes": reading})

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
