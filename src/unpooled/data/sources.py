"""A source of columns, and data frames as sources."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from unpooled.errors import DataError, InputError
from unpooled.formula.values import Codes

MAX_WIDTH = 20_000


@dataclass(frozen=True)
class Source:
    """`read` gives the series at some places in the header. `label` and `place` name it and a row in errors.

    `untyped` text may spell numbers, and `decimal` is the mark that the rest of the file shows. `labels`
    are value labels, by place. A source that can `pick` some rows, in order, need not fit in memory.
    If `read` takes cells such as NA for gaps, then `verbatim` gives them as they are written.
    """

    label: str
    header: Sequence[str]
    size: int
    read: Callable[[Sequence[int]], Sequence[Any]]
    word: str = "row"
    lines: Sequence[int] = ()
    untyped: bool = False
    decimal: str | None = None
    labels: Mapping[int, Mapping[Any, str]] = field(default_factory=dict)
    pick: Callable[[Sequence[int], Codes], Sequence[Any]] | None = None
    verbatim: Callable[[Sequence[int]], Sequence[Any]] | None = None

    def __post_init__(self) -> None:
        check_width(len(self.header), self.label)

    def place(self, row: int) -> str:
        return f"{self.word} {self.lines[row] if self.lines else row + 1}"


def check_width(width: int, label: str) -> None:
    if width > MAX_WIDTH:
        raise DataError(f"Can't read {label}: it has more than the limit of {MAX_WIDTH:,} columns.")


def members(path: Path) -> list[Path]:
    """A file, or those in a folder, through its links.

    Names that start with a point or _ are the writer's own notes, unless they are partitions such as _day=1.
    """
    if not path.is_dir():
        return [path]
    seen = {path.resolve(): path}

    def within(folder: Path) -> Iterator[Path]:
        for each in sorted(folder.iterdir()):
            if each.name[0] == "." or (each.name[0] == "_" and "=" not in each.name):
                continue
            if each.is_file():
                yield each
            elif not each.is_dir():
                raise DataError(f"Can't read {str(each)!r}: it is a broken link, or no ordinary file.")
            elif (first := seen.setdefault(each.resolve(), each)) != each:
                raise DataError(
                    f"{str(each)!r} is the same folder as {str(first)!r}, so its rows would count twice. "
                    "Remove the link."
                )
            else:
                yield from within(each)

    return [*within(path)]


def stamp(path: Path) -> list[tuple[object, ...]]:
    """What changes when a file does, or any file in a folder."""
    statuses = ((file, file.stat()) for file in members(path))
    return [(file, each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for file, each in statuses]


def header_of(names: Iterable[object]) -> list[str]:
    return [" ".join(str(name).split()) if "\n" in str(name) else str(name).strip() for name in names]


def from_frame(frame: Any, label: str = "the data frame") -> Source:
    library = type(frame).__module__.partition(".")[0]
    if library == "polars" and hasattr(frame, "to_series"):
        copy = frame.clone()
        return Source(label, header_of(copy.columns), len(copy), lambda at: [*map(copy.to_series, at)])
    if library == "pyarrow" and hasattr(frame, "schema"):
        # Polars would drop the order of categories. As floats, long whole numbers would collide.
        import pandas as pd

        whole = {kind: pd.ArrowDtype(kind) for kind in frame.schema.types if str(kind) in ("int64", "uint64")}
        frame = frame.to_pandas(types_mapper=whole.get, date_as_object=False, ignore_metadata=True)
    if hasattr(frame, "iloc") and hasattr(frame, "columns"):
        copy = frame.copy(deep=False)
        return Source(label, header_of(copy.columns), len(copy), lambda at: [copy.iloc[:, i] for i in at])
    raise InputError(f"Expected a pandas or polars DataFrame, or an Arrow table, not {type(frame).__name__}.")
