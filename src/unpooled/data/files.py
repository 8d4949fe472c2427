"""The reader for each kind of file."""

from collections.abc import Callable
from pathlib import Path

from unpooled.data import delimited, parquet, stata_spss_sas, workbooks
from unpooled.data.reading import Reading
from unpooled.data.sources import Source
from unpooled.errors import DataError

_READERS: dict[str, Callable[[Path, str, Reading], Source]] = {
    suffix: module.read for module in (parquet, workbooks, stata_spss_sas) for suffix in module.SUFFIXES
}


def site_name(path: Path) -> str:
    """A file's stem: lyon, for lyon.csv or lyon.csv.gz."""
    return Path(path.stem).stem if path.suffix.lower() == delimited.GZIP else path.stem


def from_file(path: Path, label: str, reading: Reading) -> Source:
    """A folder is Parquet, and a file of any other suffix is delimited text."""
    try:
        if path.is_dir():
            return parquet.read(path, label, reading)
        path.open("rb").close()
        return _READERS.get(path.suffix.lower(), delimited.read)(path, label, reading)
    except OSError as error:
        raise DataError(f"Can't read {label}: {error.strerror or 'it is damaged'}.") from None
