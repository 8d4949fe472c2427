"""A selection too large for memory, whose numbers are read from their file a window at a time."""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol, cast

import numpy as np

from unpooled.engine.rounds import RowFilter
from unpooled.engine.selection import Selection, Table
from unpooled.formula.expressions import Expression
from unpooled.formula.values import Codes, Labels, Values

# Past this many bytes of numbers, holding them with their matrices would take over a gigabyte.
MOST_HELD = 256 << 20


class Streaming(Table, Protocol):
    def can_stream(self, name: str) -> bool: ...
    def window(self, rows: Codes | None) -> Table: ...


def should_stream(table: Table, row_filter: RowFilter) -> bool:
    """Whether the numbers exceed `MOST_HELD`. Never with folds, each of which would read the whole file."""
    if 8 * len(table.site) * len(row_filter.columns) <= MOST_HELD or row_filter.parts or not table.named:
        return False
    return 8 * len(table.site) * sum(map(cast(Streaming, table).can_stream, row_filter.columns)) > MOST_HELD


class _Columns(dict[str, Values]):
    """Columns on demand. Numbers are read each time, but text is kept, as its levels depend on all rows."""

    def __init__(self, table: Streaming, read: Callable[[Table, str], Values]) -> None:
        self._table, self._read = table, read

    def __missing__(self, name: str) -> Values:
        values = self._read(self._table.window(None), name)
        if isinstance(values, Labels):
            values = self[name] = replace(
                values, codes=values.codes.astype(np.min_scalar_type(-2 * len(values.levels) - 2))
            )
        elif not self._table.can_stream(name):
            self[name] = values
        return values


class Streamed(Selection):
    streams = True

    def _load(self, names: tuple[str, ...]) -> dict[str, Values]:
        may_lack = self.row_filter.may_lack(self.table.sites)
        return _Columns(cast(Streaming, self.table), lambda table, name: table.columns((name,), may_lack)[0])

    def values(self, expression: Expression) -> Values:
        values = super().values(expression)
        del self._cache[expression]
        return values

    def window(self, index: Codes | slice) -> Selection:
        rows = np.arange(*index.indices(len(self.site))) if isinstance(index, slice) else index
        rows = rows if isinstance(self.index, slice) else self.index[rows]
        table = cast(Streaming, self.table).window(rows)
        names = tuple(name for name in self.row_filter.columns if name not in self._columns)
        columns = {name: values[rows] for name, values in self._columns.items()}
        columns |= zip(names, table.columns(names), strict=True)
        return self._copied(Selection, table=table, index=slice(None), site=table.site, _columns=columns)
