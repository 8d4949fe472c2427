"""Parquet files and folders, of which only the columns in use are read, and if need be a few rows at a time.

Polars reads the rows. It drops the order of categories, and panics at a zone such as +05:30, so pyarrow
supplies those.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import numpy as np

from unpooled.data.reading import Reading
from unpooled.data.sources import Source, header_of, members, stamp
from unpooled.errors import DataError
from unpooled.formula.values import EXACT_INTEGERS, Codes, is_padded, read_number

if TYPE_CHECKING:
    import polars as pl

SUFFIXES = (".parquet", ".pq")
_ODD_OFFSET = r"Z|[+-]\d\d(?!:00):?\d\d"
_SPAN = 1 << 19
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


def read(path: Path, label: str, reading: Reading) -> Source:
    import polars as pl
    from pyarrow import ArrowException, parquet

    path = path.resolve()
    files, opened = members(path), _version(path)
    if not files or (path / "_delta_log").exists():  # Delta Lake keeps the files of deleted rows.
        raise DataError(f"Can't read {label}: it is a folder, but not one of plain Parquet files.")

    def check_unchanged() -> None:
        if _version(path) != opened:
            raise DataError(f"Can't read {label}: it changed while in use. Open it again.")

    @contextmanager
    def explained() -> Iterator[None]:
        try:
            check_unchanged()
            yield
            check_unchanged()
        except (pl.exceptions.PolarsError, ArrowException, OSError):
            whole = "a folder of whole Parquet files alone" if path.is_dir() else "a whole Parquet file"
            raise DataError(f"Can't read {label}: it is gone, or is not {whole}.") from None

    with explained():
        schemas = [parquet.read_schema(file) for file in files]
        _check_alike(schemas, label)
        scans = map(_scan, files, schemas, _partitions(path, files))
        rows = pl.concat([*scans], how="diagonal_relaxed")
        names, size = rows.collect_schema().names(), rows.select(pl.len()).collect().item()

    @cache
    def dictionaries(name: str) -> list[Any]:
        declaring = (file for file, each in zip(files, schemas, strict=True) if _declares_order(each, name))
        chunks = (each for file in declaring for each in parquet.ParquetFile(file).read([name])[0].chunks)
        return [(each.dictionary.to_pylist(), each.type.ordered) for each in chunks]

    @cache
    def order(name: str) -> list[str]:
        return [*dict.fromkeys(level for levels, _ in dictionaries(name) for level in levels)]

    def is_unranked(series: pl.Series) -> bool:
        """Whether its categories have places, but no mark that those are an order which all files share."""
        return series.dtype == pl.Enum and any(
            each != (order(series.name), True) for each in dictionaries(series.name)
        )

    def columns(frame: pl.DataFrame) -> list[Any]:
        return [each.to_pandas().cat.as_unordered() if is_unranked(each) else each for each in frame]

    def collected(some: pl.LazyFrame, places: Sequence[int]) -> pl.DataFrame:
        with explained():
            frame = some.select(pl.nth(places)).collect()
            return frame.with_columns(
                _in_order(each, order(each.name)) for each in frame if each.dtype == pl.Categorical
            )

    def pick(places: Sequence[int], wanted: Codes) -> list[Any]:
        if not len(wanted):
            return columns(collected(rows.head(0), places))
        pieces = []
        for some in np.split(wanted, np.flatnonzero(np.diff((wanted - wanted[0]) // _SPAN)) + 1):
            first, length = int(some[0]), int(some[-1] - some[0]) + 1
            piece = collected(rows.slice(first, length), places)
            pieces.append(piece if length == len(some) else piece[some - first])
        return columns(pl.concat(pieces, how="vertical_relaxed"))

    return Source(label, header_of(names), size, lambda at: columns(collected(rows, at)), pick=pick)


def _check_alike(schemas: Sequence[Any], label: str) -> None:
    """Polars would stack dates with numbers as numbers, and take Age and age for two columns with gaps."""
    from pyarrow import types

    first: dict[str, Any] = {}
    for schema in schemas:
        for ours in (each for each in schema if not types.is_null(each.type)):
            theirs = first.setdefault(ours.name.casefold(), ours)
            kinds = {
                (types.is_temporal(each.type), getattr(each.type, "tz", None)) for each in (ours, theirs)
            }
            if theirs.name not in schema.names or (theirs.name == ours.name and len(kinds) > 1):
                raise DataError(
                    f"Can't read {label}: one file has {theirs.name!r} as {theirs.type}, and another has "
                    f"{ours.name!r} as {ours.type}. Write them alike, or name the files one by one."
                )


def _version(path: Path) -> list[tuple[object, ...]]:
    """A change of permissions or tags is none to the rows."""
    return [each[:-1] for each in stamp(path)]


def _scan(file: Path, schema: Any, cells: dict[str, str | float]) -> "pl.LazyFrame":
    import polars as pl
    from pyarrow import parquet, timestamp

    partition = [pl.lit(cell).alias(name) for name, cell in cells.items() if name not in schema.names]
    zones = {each.name: getattr(each.type, "tz", None) or "" for each in schema}
    zones = {name: zone for name, zone in zones.items() if re.fullmatch(_ODD_OFFSET, zone)}
    if not zones:
        return pl.scan_parquet(file, glob=False, hive_partitioning=False).with_columns(partition)
    table = parquet.ParquetFile(file).read()
    for name in zones:
        in_utc = table[name].cast(timestamp("us"), safe=False)
        table = table.set_column(schema.get_field_index(name), name, in_utc)
    local = (
        (pl.col(name) + datetime.strptime(zone, "%z").utcoffset()).cast(pl.String) + zone
        for name, zone in zones.items()
    )
    return pl.DataFrame(table).lazy().with_columns(*local, *partition)


def _partitions(folder: Path, files: Sequence[Path]) -> list[dict[str, str | float]]:
    """Each file's columns that its folders give, as in year=2024. They are text unless all are numbers."""
    steps = (
        [each.split("=", 1) for each in file.relative_to(folder).parts[:-1] if "=" in each] for file in files
    )
    cells = [{unquote(name): unquote(cell) for name, cell in own if cell != _NO_VALUE} for own in steps]
    texts = {name for own in cells for name, cell in own.items() if not _is_number(cell)}
    return [{name: cell if name in texts else float(cell) for name, cell in own.items()} for own in cells]


def _is_number(cell: str) -> bool:
    return abs(read_number(cell)) < EXACT_INTEGERS and not is_padded(cell)


def _declares_order(schema: Any, name: str) -> bool:
    """The categories of pandas have an order even if they are not marked so, as they do in a frame."""
    is_ordered = getattr(schema.field(name).type, "ordered", None) if name in schema.names else None
    return is_ordered is not None and (is_ordered or b"pandas" in (schema.metadata or ()))


def _in_order(series: "pl.Series", order: list[str]) -> "pl.Series":
    import polars as pl

    texts = series.cast(pl.String)
    return texts.cast(pl.Enum(order)) if order and texts.is_in(order).all() else series
