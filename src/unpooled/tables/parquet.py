"""Parquet files, of which only the columns in use are read."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from unpooled.errors import DataError
from unpooled.tables.reading import Reading
from unpooled.tables.sources import Source, header_of

SUFFIXES = (".parquet", ".pq")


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

    with scan() as rows:
        return Source(
            label, header_of(rows.collect_schema()), rows.select(pl.len()).collect().item(), columns
        )


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
