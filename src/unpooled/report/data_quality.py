"""Data-quality checks: the sites' columns, and where the sites differ in them."""

from collections.abc import Iterator, Sequence

from unpooled.errors import listing
from unpooled.report.blocks import Block, Data, Table, Text
from unpooled.report.estimates import folded_records
from unpooled.report.material import Material, Part

_HEADINGS = {
    "unreadable": "Can't be read",
    "absent": "Absent columns",
    "type": "Types",
    "spelling": "Spellings",
    "units": "Units",
    "constant": "Constants",
    "code": "Likely codes for missing",
    "outlier": "Far values",
    "missing": "Missing values",
}


def findings(material: Material, part: Part) -> Iterator[Block]:
    columns, found = part.data["columns"], part.data["findings"]
    yield Text(f"Sites: {part.n_sites:,}. Rows: {part.data['n']:,}. Columns at every site: {len(columns):,}.")
    if columns:
        rows = [[each["name"], each["kind"], f"{each['missing']:.0%}", _levels(each)] for each in columns]
        yield Table("kinds", "Each column's kind", ["Column", "Kind", "Missing", "Levels"], rows, words=2)
    yield from folded_records("columns", "The columns in full", columns)
    for kind, heading in _HEADINGS.items():
        if items := [*_items([each for each in found if each["kind"] == kind])]:
            yield Text("", title=heading, items=items)
    if found:
        yield Text(f"Differences to look into: {len(found):,}.")
    else:
        yield Text("No difference between the sites stands out.")
    yield from folded_records("findings", "The findings as a table", found)


def _levels(column: Data) -> str:
    return listing((level if len(level) < 14 else level[:11] + "..." for level in column["levels"]), 3)


def _items(found: Sequence[Data]) -> Iterator[str]:
    """Columns with the same finding share a line, and findings with the same cure share that."""
    cures: dict[str, dict[str, list[str]]] = {}
    for each in found:
        cures.setdefault(each["cure"], {}).setdefault(each["text"], []).append(each["column"])
    for cure, texts in cures.items():
        yield from (f"{', '.join(names)}: {text}" for text, names in texts.items())
        if cure:
            yield f"Cure: {cure}"
