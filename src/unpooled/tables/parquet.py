"""Parquet files, of which only the columns in use are read, and if need be a few rows at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from unpooled.design.values import Codes
from unpooled.errors import DataError
from unpooled.tables.reading import Reading
from unpooled.tables.sources import Source, header_of

SUFFIXES = (".parquet", ".pq")
_SPAN = 1 << 19


def read(path: Path, label: str, reading: Reading) -> Source:
    import polars as pl

    path = path.resolve()
    opened = _stamp(path)

    @contextmanager
    def scan() -> Iterator[pl.LazyFrame]:
        try:
            with path.open("rb") as file:  # polars would take a path for a pattern or an address.
                yield pl.scan_parquet(file)
            if _stamp(path) != opened:
                raise DataError(f"Can't read {label}: it changed while in use. Open it again.")
        except (pl.exceptions.PolarsError, OSError):
            raise DataError(f"Can't read {label}: it is gone, or is not a whole Parquet file.") from None

    def columns(places: Sequence[int]) -> list[Any]:
        with scan() as rows:
            return rows.select(pl.nth(places)).collect().get_columns()

    def pick(places: Sequence[int], wanted: Codes) -> list[Any]:
        if not len(wanted):
            with scan() as rows:
                return rows.select(pl.nth(places)).head(0).collect().get_columns()
        pieces = []
        for some in np.split(wanted, np.flatnonzero(np.diff((wanted - wanted[0]) // _SPAN)) + 1):
            first, length = int(some[0]), int(some[-1] - some[0]) + 1
            with scan() as rows:
                piece = rows.select(pl.nth(places)).slice(first, length).collect()
            pieces.append(piece if length == len(some) else piece[some - first])
        return pl.concat(pieces).get_columns()

    with scan() as rows:
        return Source(
            label,
            header_of(rows.collect_schema()),
            rows.select(pl.len()).collect().item(),
            columns,
            pick=pick,
        )


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
