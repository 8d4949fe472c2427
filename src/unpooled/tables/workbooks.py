"""Excel and OpenDocument workbooks."""

from pathlib import Path
from typing import Any

from unpooled.errors import DataError, listing
from unpooled.tables import delimited
from unpooled.tables.reading import Reading
from unpooled.tables.sources import Source

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def read(path: Path, label: str, reading: Reading) -> Source:
    from python_calamine import CalamineError, CalamineWorkbook, CellError

    def text(cell: Any) -> str:
        return cell.value if isinstance(cell, CellError) else delimited.spelled(cell, reading.decimal)

    try:
        with CalamineWorkbook.from_path(path) as book:
            sheet = book.get_sheet_by_name(_sheet(book, label, reading.sheet), load_merged_cells=False)
            cells: Any = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    except CalamineError:
        raise DataError(f"Can't read {label}: it is not a workbook, or it has a password.") from None
    rows = ((number, [*map(text, row)]) for number, row in enumerate(cells, 1))
    return delimited.from_rows(rows, label, reading, len(cells), "row")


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
