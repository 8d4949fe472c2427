"""The files of Stata, SPSS and SAS, with their value labels."""

from dataclasses import replace
from pathlib import Path

from unpooled.errors import DataError
from unpooled.tables.reading import Reading
from unpooled.tables.sources import Source, from_frame

_FORMATS = {
    ".dta": "dta",
    ".sav": "sav",
    ".zsav": "sav",
    ".por": "por",
    ".sas7bdat": "sas7bdat",
    ".xpt": "xport",
}
SUFFIXES = tuple(_FORMATS)


def read(path: Path, label: str, reading: Reading) -> Source:
    try:
        import pyreadstat
    except ImportError:
        raise DataError(f"Reading {label} needs an extra: pip install 'unpooled[stats]'.") from None

    kind = _FORMATS[path.suffix.lower()]
    options = {"encoding": reading.encoding} if reading.encoding and kind != "por" else {}
    # SAS keeps its labels in a catalog of formats.
    catalogs = [path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat")] * (kind == "sas7bdat")
    try:
        frame, about = getattr(pyreadstat, f"read_{kind}")(str(path), output_format="polars", **options)
        labels = about.variable_value_labels
        if catalog := next(filter(Path.exists, catalogs), None):
            formats = pyreadstat.read_sas7bcat(str(catalog), output_format="dict", **options)[1].value_labels
            labels = {
                name: formats[each] for name, each in about.variable_to_label.items() if each in formats
            }
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError, OverflowError):
        raise DataError(
            f"Can't read {label}: it is not a whole {path.suffix} file, or it needs the option encoding."
        ) from None
    by_place = {place: labels[name] for place, name in enumerate(frame.columns) if name in labels}
    return replace(from_frame(frame, label), labels=by_place)
