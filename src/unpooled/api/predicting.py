"""Predicting for rows in the caller's own hands."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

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


def predict(
    learner: Learner, theta: Floats, frame: Any, site: str | None, codes: Mapping[str, Any]
) -> "pd.Series[float]":
    import pandas as pd

    model, source = learner.target, sources.from_frame(frame)
    assert isinstance(model, Glm)
    used = columns_in(*expressions_in(model.design), model.offset)
    if site is None and SITE in used:
        if SITE not in source.header:
            raise InputError("The model has site effects. Name the column of sites: predict(df, site=...).")
        site = SITE
    stored = Part(source, Reading())
    known = {name: codes[name] for name in codes if name == EVERY_COLUMN or stored.has(name)}
    table = SegmentedTable(
        [("all", source)], site or Unit.EACH_ROW, Reading.of(None, {"missing_codes": known})
    )
    texts = (learner.events.column,) if learner.events else ()
    selection = Selection(table, Sample(used, texts=texts), Workspace(memory=0))
    predictor = Rows(selection).stack(lambda rows: learner.predictor(rows, theta))
    means = np.full(source.size, np.nan)
    means[selection.index] = LINKS[model.link].mean(predictor).value
    return pd.Series(means, getattr(frame, "index", None))
