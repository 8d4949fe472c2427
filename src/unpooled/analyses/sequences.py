"""Turning a table of events into the column of codes that a GRU reads. It runs where the rows are."""

from typing import TYPE_CHECKING, Any

from unpooled.errors import DataError, listing
from unpooled.formula.values import level_name

if TYPE_CHECKING:
    import pandas as pd


def sequences(events: Any, *, by: str, code: str, hours: str, within: float = 24) -> "pd.Series[str]":
    """For each value of `by`, its codes from the first `within` hours, in order of time.

    `hours` counts from admission. Later events are left out, since they would leak the outcome.

    >>> import pandas as pd
    >>> events = pd.DataFrame({"stay": [7, 7, 7], "drug": ["b", "a 1", "c"], "hour": [5, 2, 30]})
    >>> sequences(events, by="stay", code="drug", hours="hour")[7]
    'a_1 b'
    """
    import pandas as pd

    if absent := [name for name in (by, code, hours) if name not in events.columns]:
        raise DataError(f"The events have no column {listing(absent)}.")
    rows = pd.DataFrame({name: events[name].to_list() for name in (by, code, hours)}).dropna()
    if len(rows) and rows[hours].dtype.kind not in "iuf":
        raise DataError(f"{hours!r} must be a number of hours since admission.")
    rows = rows[rows[hours].between(0, within, inclusive="left")].sort_values(hours, kind="stable")
    codes = rows[code].map(level_name).astype(str).str.replace(r"\s+", "_", regex=True)
    return codes.groupby(rows[by]).agg(" ".join).rename("events")
