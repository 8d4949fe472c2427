"""Columns that a scope may do without, and that a site does not offer."""

from typing import Any, cast

import numpy as np

from unpooled.engine.selection import Table
from unpooled.engine.streaming import Streaming
from unpooled.formula.values import Codes, Values


class Without:
    """A table in which the optional columns that a site does not offer are empty."""

    def __init__(self, table: Table, withheld: set[str]) -> None:
        self._table, self._withheld = table, withheld

    def __getattr__(self, name: str) -> Any:
        return getattr(self._table, name)

    def window(self, rows: Codes | None) -> "Without":
        return Without(cast(Streaming, self._table).window(rows), self._withheld)

    def columns(self, names: tuple[str, ...], may_lack: tuple[str, ...] = ()) -> list[Values]:
        read = iter(
            self._table.columns(tuple(name for name in names if name not in self._withheld), may_lack)
        )
        return [
            np.full(len(self._table.site), np.nan) if name in self._withheld else next(read) for name in names
        ]
