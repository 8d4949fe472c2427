"""Blocks drawn as plain text, for a terminal."""

from collections.abc import Iterable, Sequence

from unpooled.report.blocks import Block, Estimated, Marked, Table, Text, without_plots
from unpooled.report.layout import number, paragraph, table


def as_text(blocks: Iterable[Block]) -> str:
    drawn = (_text(each) if isinstance(each, Text) else _table(each) for each in without_plots(blocks))
    return "\n\n".join(filter(None, drawn))


def _text(block: Text) -> str:
    opening = f"{block.title}: {block.text}" if block.title else block.text
    return "\n".join([paragraph(opening), *("  " + paragraph(each, "    ").lstrip() for each in block.items)])


def _table(block: Table) -> str:
    if block.most == 0:
        return ""
    shown = block.rows[: block.most]
    columns = [_column(cells) for cells in zip(*shown, strict=True)]
    lines = [paragraph(block.caption), table(block.header, zip(*columns, strict=True), block.words)]
    if rest := len(block.rows) - len(shown):
        lines.append(f"  ({rest:,} more in the result, and in its report)")
    if block.note:
        lines.append(paragraph(block.note, "  "))
    return "\n".join(lines)


def _column(cells: Sequence[object]) -> list[object]:
    """Estimates get four digits and stand one above another, and a variable's levels are indented."""
    intervals = {
        place: "({} to {})".format(*map(number, each.values[1:]))
        for place, each in enumerate(cells)
        if isinstance(each, Estimated)
    }
    width = max(map(len, intervals.values()), default=0)
    drawn = list(cells)
    for place, each in enumerate(cells):
        if isinstance(each, Estimated):
            drawn[place] = f"{number(each.values[0])} {intervals[place]:>{width}}"
        elif isinstance(each, Marked) and each.style == "level":
            drawn[place] = f"  {each}"
    return drawn
