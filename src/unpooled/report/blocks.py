"""What a report is made of. All text in these is plain, and is escaped where it is written out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Text:
    """`style` is lead, caution, absent, prompt (for what only the authors can supply), quote or code."""

    text: str
    style: str = ""
    title: str = ""


@dataclass(frozen=True)
class Marked:
    """A table's cell that stands out, in a style that the page knows."""

    text: str
    style: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Table:
    """A cell of None is hidden. The first `words` columns hold text, and the rest figures.

    `records` are the same figures unrounded, for CSV. Rows past `most` are folded away and not printed;
    with 0, the table only backs the figure before it.
    """

    name: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    note: str = ""
    records: Sequence[Mapping[str, Any]] = ()
    words: int = 1
    most: int | None = None

    def unrounded(self) -> tuple[list[str], list[list[object]]]:
        if not self.records:
            rows = [[str(cell) if isinstance(cell, Marked) else cell for cell in row] for row in self.rows]
            return list(self.header), rows
        header = list(dict.fromkeys(name for record in self.records for name in record))
        return header, [[record.get(name, "") for name in header] for record in self.records]


@dataclass(frozen=True)
class Plot:
    name: str
    caption: str
    draw: Callable[[], "Figure"]
    note: str = ""


Block: TypeAlias = Text | Table | Plot


@dataclass(frozen=True)
class Section:
    name: str
    title: str
    blocks: Sequence[Block] = field(default_factory=list)
