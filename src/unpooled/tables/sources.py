"""Frames and files as sources of columns."""

import csv
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from unpooled.errors import DataError, InputError, listing

_SEPARATORS = ",;\t|"


@dataclass(frozen=True)
class Source:
    """`read` gives the series at a place in the header. `label` names the source in errors."""

    label: str
    header: Sequence[str]
    size: int
    read: Callable[[int], Any]
    untyped: bool = False


def from_frame(frame: Any, label: str = "the data frame") -> Source:
    library = type(frame).__module__.partition(".")[0]
    if library == "polars" and hasattr(frame, "to_series"):
        copy = frame.clone()
        return Source(label, _header(copy.columns), len(copy), copy.to_series)
    if hasattr(frame, "iloc") and hasattr(frame, "columns"):
        copy = frame.copy(deep=False)
        return Source(label, _header(copy.columns), len(copy), lambda place: copy.iloc[:, place])
    raise InputError(f"Expected a pandas or polars DataFrame, not {type(frame).__name__}.")


def from_file(path: Path, label: str) -> Source:
    import polars as pl

    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".dta", ".sav", ".sas7bdat"):
        raise DataError(f"Can't read {label}: save it as CSV or Parquet.")
    try:
        with path.open("rb") as file:  # polars would take a path for a pattern or an address.
            if path.suffix.lower() in (".parquet", ".pq"):
                return from_frame(pl.read_parquet(file), label)
        return _from_csv(path, label)
    except OSError as error:
        raise DataError(f"Can't read {label}: {error.strerror or error}.") from None
    except (UnicodeError, csv.Error, pl.exceptions.PolarsError) as error:
        raise DataError(f"Can't read {label}: {_reason(error)}") from None


def renamed(source: Source, renames: Mapping[str, str]) -> Source:
    if absent := [name for name in renames if name not in source.header]:
        raise DataError(f"There is no column {listing(absent)} to rename in {source.label}.")
    return replace(source, header=[renames.get(name, name) for name in source.header])


def _from_csv(path: Path, label: str) -> Source:
    import polars as pl

    with path.open(encoding="utf-8-sig", newline="") as text:
        lines = enumerate(text)
        skipped, first = next(
            ((at, line) for at, line in lines if line.strip(f"{_SEPARATORS} \r\n")), (0, "")
        )
    if not first:
        raise DataError(f"Can't read {label}: it is empty.")
    separator = max(_SEPARATORS, key=lambda each: len(next(csv.reader([first], delimiter=each))))
    content, end = path.read_bytes(), "\r" if first.endswith("\r") else "\n"
    frame = pl.read_csv(
        content, has_header=False, infer_schema=False, separator=separator, skip_lines=skipped, eol_char=end
    )
    if b'"' in content and frame.width > 2:
        whole_row = f"{end}([^{end}{separator}]*[{separator}]){{{min(frame.width - 1, 50)}}}[^{end}]*{end}"
        swallowing = frame.select(pl.any_horizontal(pl.all().str.contains(whole_row))).to_series().arg_true()
        if len(swallowing):
            raise DataError(
                f"Can't read {label}: a quotation mark in data row {swallowing[0]} swallows later rows."
            )
    header, frame = _header(name or "" for name in frame.row(0)), frame.slice(1)
    if (frame.to_series().str.strip_chars().fill_null("") == "").any():
        frame = frame.filter(~pl.all_horizontal(pl.all().str.strip_chars().fill_null("") == ""))
    return Source(label, header, len(frame), frame.to_series, untyped=True)


def _header(names: Any) -> list[str]:
    return [str(name).strip() for name in names]


def _reason(error: Exception) -> str:
    """Libraries' messages may quote a row, so they are never passed on."""
    if isinstance(error, UnicodeError) or "utf-8" in str(error).lower():
        return "it is not UTF-8 text. Save it as CSV UTF-8."
    if "more fields" in str(error):
        return "a row has more fields than the first line. Remove any title lines above the header."
    return "it is not a well-formed CSV or Parquet file. Look for a stray quotation mark."
