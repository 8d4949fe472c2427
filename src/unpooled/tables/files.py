"""The reader for each kind of file."""

from collections.abc import Callable
from pathlib import Path

from unpooled.errors import DataError
from unpooled.tables import delimited, packages, parquet, workbooks
from unpooled.tables.reading import Reading
from unpooled.tables.sources import Source

_READERS: dict[str, Callable[[Path, str, Reading], Source]] = {
    suffix: module.read for module in (parquet, workbooks, packages) for suffix in module.SUFFIXES
}


def from_file(path: Path, label: str, reading: Reading) -> Source:
    """A file of any other suffix is delimited text."""
    try:
        path.open("rb").close()
        return _READERS.get(path.suffix.lower(), delimited.read)(path, label, reading)
    except OSError as error:
        raise DataError(f"Can't read {label}: {error.strerror or 'it is damaged'}.") from None
