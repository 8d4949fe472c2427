"""Text, tables and plots: what results are written as, for a terminal, a notebook, a page or CSV to draw.

All text in these is plain, and is escaped where it is drawn.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Data: TypeAlias = Mapping[str, Any]
"""A result's `to_dict()`, or a piece of it."""


@dataclass(frozen=True)
class Text:
    """A paragraph, and a list of `items` beneath it.

    `style` is lead, caution, absent, prompt (for what only the authors can supply), quote or code.
    """

    text: str
    style: str = ""
    title: str = ""
    items: Sequence[str] = ()


@dataclass(frozen=True)
class Marked:
    """A table's cell that stands out, in a style that the page knows."""

    text: str
    style: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Estimated:
    """A table's cell with an estimate and its interval.

    HTML shows them `rounded` as in a journal. Plain text shows the three `values` to four digits.
    """

    rounded: str
    values: Sequence[float]

    def __str__(self) -> str:
        return self.rounded


@dataclass(frozen=True)
class Table:
    """A cell of None is hidden. The first `words` columns hold text, and the rest figures.

    `records` are the same figures unrounded, for CSV. Rows past `most` are folded away in HTML and left
    out of plain text. With 0, that is the whole table.
    """

    name: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    note: str = ""
    records: Sequence[Data] = ()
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
    """`table` takes the plot's place in a terminal or a notebook, and a page folds it away beneath the plot.

    If `table` has only some of the plot's points, `full_table` makes the one for the page.
    """

    name: str
    caption: str
    draw: Callable[[], "Figure"]
    note: str = ""
    table: Table | None = None
    full_table: Callable[[], Table] | None = None


Block: TypeAlias = Text | Table | Plot


@dataclass(frozen=True)
class Section:
    name: str
    title: str
    blocks: Sequence[Block] = field(default_factory=list)


def with_plots(blocks: Iterable[Block]) -> Iterator[Block]:
    """For a page: each plot is followed by its table, folded."""
    for block in blocks:
        if isinstance(block, Plot) and (table := block.full_table() if block.full_table else block.table):
            yield replace(block, table=None, full_table=None)
            yield replace(table, caption=f"As a table. {table.caption}", most=0)
        else:
            yield block


def without_plots(blocks: Iterable[Block]) -> Iterator[Text | Table]:
    """For a terminal or a notebook: each plot gives way to its table, if it has one."""
    for block in blocks:
        if not isinstance(block, Plot):
            yield block
        elif block.table:
            yield block.table
