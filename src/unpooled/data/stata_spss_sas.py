"""The files of Stata, SPSS and SAS, with their value labels."""

from pathlib import Path
from typing import Any

from unpooled.data.epochs import as_shown
from unpooled.data.precision import as_typed
from unpooled.data.reading import Reading
from unpooled.data.sources import Source, header_of
from unpooled.errors import DataError

_FORMATS = {
    ".dta": "dta",
    ".sav": "sav",
    ".zsav": "sav",
    ".por": "por",
    ".sas7bdat": "sas7bdat",
    ".xpt": "xport",
}
_PACKAGES = {"dta": "Stata", "sav": "SPSS", "por": "SPSS", "sas7bdat": "SAS", "xport": "SAS"}
SUFFIXES = tuple(_FORMATS)


def read(path: Path, label: str, reading: Reading) -> Source:
    import polars as pl

    try:
        import pyreadstat
    except ImportError:
        raise DataError(f"Reading {label} needs an extra: pip install 'unpooled[stats]'.") from None

    kind = _FORMATS[path.suffix.lower()]
    package = _PACKAGES[kind]
    options = {"encoding": reading.encoding} if reading.encoding and kind != "por" else {}
    # SAS keeps its labels in a catalog of formats.
    catalogs = [path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat")] * (kind == "sas7bdat")
    try:
        # pyreadstat knows few of the formats for dates, and takes some in the wrong unit.
        frame, about = getattr(pyreadstat, f"read_{kind}")(
            str(path), output_format="polars", disable_datetime_conversion=True, **options
        )
        formats = {name: _without_width(each or "") for name, each in about.original_variable_types.items()}
        labels = about.variable_value_labels
        if catalog := next(filter(Path.exists, catalogs), None):
            books = pyreadstat.read_sas7bcat(str(catalog), output_format="dict", **options)[1].value_labels
            books = {_without_width(name): book for name, book in books.items()}
            labels = {name: books[each] for name, each in formats.items() if each in books}
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError, OverflowError):
        raise DataError(
            f"Can't read {label}: it is not a whole {path.suffix} file, or it needs the option encoding."
        ) from None

    def column(place: int) -> Any:
        series, name = frame.to_series(place), frame.columns[place]
        if not series.dtype.is_numeric():
            return series
        if package == "SAS" and 2 < (width := about.variable_storage_width[name]) < 8:
            # SAS cuts a double short to the column's length. Its sign and exponent take 12 bits.
            series = pl.Series(as_typed(series.to_numpy(), 8 * width - 12), nan_to_null=True)
        return as_shown(series, package, formats[name])

    return Source(
        label,
        header_of(frame.columns),
        len(frame),
        lambda places: [*map(column, places)],
        labels={place: labels[name] for place, name in enumerate(frame.columns) if name in labels},
    )


def _without_width(form: str) -> str:
    """The name in a format of SAS or SPSS, such as DATE9., which never ends in a digit."""
    return form if form.startswith("%") else form.upper().rstrip("0123456789.")
