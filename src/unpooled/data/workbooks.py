"""Excel and OpenDocument workbooks."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

from unpooled.data import delimited, layout, styles
from unpooled.data.reading import Reading
from unpooled.data.sources import Source
from unpooled.data.styles import Span
from unpooled.errors import DataError, listing

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def read(path: Path, label: str, reading: Reading) -> Source:
    from python_calamine import CalamineError, CalamineWorkbook, CellError

    def text(cell: Any) -> str:
        return cell.value if isinstance(cell, CellError) else delimited.spelled(cell, reading.decimal)

    suffix, percentages, uncomputed = path.suffix.lower(), list[Span](), list[Span]()
    try:
        with CalamineWorkbook.from_path(path) as book:
            name = _sheet(book, label, reading.sheet)
            sheet = book.get_sheet_by_name(name, load_merged_cells=suffix != ".ods")
            cells: Any = sheet.to_python(skip_empty_area=False, preserve_errors=True)
        if suffix == ".ods":
            merged, percentages = styles.open_document(path, name)
        else:
            merged = [Span(column, top, bottom) for (top, column), (bottom, _) in sheet.merged_cell_ranges]
        if suffix in (".xlsx", ".xlsm"):
            percentages, uncomputed = styles.excel(path, name)
    except (CalamineError, BadZipFile, ParseError, KeyError):
        raise DataError(f"Can't read {label}: it is not a workbook, or it has a password.") from None
    _fill_down(cells, merged, label, reading)
    rows = ((number, [*map(text, row)]) for number, row in enumerate(cells, 1))
    source = delimited.from_rows(rows, label, reading, len(cells), "row")
    doubts = _mixed_percentages(source, cells, percentages)
    lines = {*source.lines}
    for column, row, _ in reversed(uncomputed):
        if row + 1 in lines and column < len(source.header):
            doubts[column] = (
                f"In {label}, {source.header[column]!r} has a formula without a result in row {row + 1}. "
                "Open the workbook in a spreadsheet program, and save it."
            )

    def columns(places: Sequence[int]) -> Sequence[Any]:
        if doubt := next(filter(None, map(doubts.get, places)), None):
            raise DataError(doubt)
        return source.read(places)

    return replace(source, read=columns)


def _fill_down(cells: list[list[Any]], merged: list[Span], label: str, reading: Reading) -> None:
    """A merged cell holds for each of its rows. A row with nothing of its own only makes another taller."""
    inherited = defaultdict[int, dict[int, Any]](dict)
    for column, top, bottom in merged:
        for row in range(top + 1, min(bottom + 1, len(cells))):
            if column < len(cells[top]) and cells[top][column] != "":
                inherited[row][column] = cells[top][column]
    skipped, continued = layout.skipped(reading, len(cells)), []
    for row, values in sorted(inherited.items()):
        own = sum(cell != "" for column, cell in enumerate(cells[row]) if column not in values)
        if 0 < own < len(values) and any(map(_is_number, values.values())) and row + 1 not in skipped:
            continued.append(row + 1)
        cells[row] = [values.get(column, cell) if own else "" for column, cell in enumerate(cells[row])]
    if continued and reading.skip_lines != []:
        raise DataError(
            f"In {label}, row {continued[0]} is mostly merged with the row above, so the two may be one "
            f"patient. Leave such rows out with {layout.skipping(continued, reading)}, or say that every row "
            "is a patient with skip_lines=[]."
        )


def _mixed_percentages(source: Source, cells: list[list[Any]], percentages: list[Span]) -> dict[int, str]:
    """For each column that has both, why 55% beside 55 can't be read."""
    shown, doubts = defaultdict[int, set[int]](set), {}
    for column, top, bottom in percentages:
        shown[column].update(range(top + 1, min(bottom + 1, len(cells)) + 1))
    for column in shown.keys() & range(min(len(source.header), len(cells[0]))):
        numbers = {
            line: cell for line in source.lines if _is_number(cell := cells[line - 1][column]) and cell
        }
        ours, plain = (sorted(numbers.keys() & shown[column]), sorted(numbers.keys() - shown[column]))
        if ours and plain:
            doubts[column] = (
                f"In {source.label}, {source.header[column]!r} shows {100 * numbers[ours[0]]:g}% in row "
                f"{ours[0]}, which is stored as {numbers[ours[0]]:g}, but a plain {numbers[plain[0]]:g} in "
                f"row {plain[0]}. Put the column on one scale in the workbook, and give it one format."
            )
    return doubts


def _is_number(cell: object) -> bool:
    return type(cell) in (int, float)


def _sheet(book: Any, label: str, chosen: str | int | None) -> str:
    names: list[str] = book.sheet_names
    if chosen is None:
        widths = {name: book.get_sheet_by_name(name, load_merged_cells=False).width for name in names}
        # Notes take a column or two, beside a table of many.
        filled = [name for name in names if widths[name] > 2 or 2 * widths[name] >= max(widths.values())]
        if len(filled) == 1:
            return filled[0]
        raise DataError(f"There are several sheets in {label}: {listing(filled)}. Name one with sheet.")
    numbered = {str(number): name for number, name in enumerate(names, 1)} | {name: name for name in names}
    if str(chosen) not in numbered:
        raise DataError(f"There is no sheet {chosen!r} in {label}, only {listing(names)}.")
    return numbered[str(chosen)]
