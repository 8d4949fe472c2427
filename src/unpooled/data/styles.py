"""What a sheet shows that its cells' values do not: merged cells, percentages and formulas."""

import posixpath
import re
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path
from typing import IO, NamedTuple
from xml.etree.ElementTree import Element, fromstring, iterparse
from zipfile import ZipFile

_LITERALS = re.compile(r'"[^"]*"|[\\_*].|\[[^]]*]')
_UNCOMPUTED = re.compile(rb"</f>(<v ?/>|<v></v>)?</c>")
_BUILT_IN = {"9": "0%", "10": "0.00%"}


class Span(NamedTuple):
    """Cells of one column, from the `top` row to the `bottom` one. All count from 0."""

    column: int
    top: int
    bottom: int


def excel(path: Path, sheet: str) -> tuple[list[Span], list[Span]]:
    """The percentages, and the formulas that were saved without a result."""
    with ZipFile(path) as archive:
        book = _links(archive, "")["officeDocument"]
        parts, sheets = _links(archive, book), fromstring(archive.read(book)).iterfind("{*}sheets/{*}sheet")
        content = archive.read(parts[{each.get("name"): _attributes(each)["id"] for each in sheets}[sheet]])
        has_styles = parts.get("styles") in archive.namelist()
        shown = _percent_styles(fromstring(archive.read(parts["styles"]))) if has_styles else set()
    percentages, uncomputed, row = list[Span](), list[Span](), -1
    for element in _elements(BytesIO(content), "row") if shown or _UNCOMPUTED.search(content) else ():
        row, column = int(element.get("r", row + 2)) - 1, -1
        for cell in element:
            column = _column(cell.attrib["r"]) if "r" in cell.attrib else column + 1
            if cell.get("s", "0") in shown:
                percentages.append(Span(column, row, row))
            if (
                cell.get("t", "n") == "n"
                and len(cell)
                and not cell.findtext("{*}v")
                and _local(cell[0].tag) == "f"
            ):
                uncomputed.append(Span(column, row, row))
    return percentages, uncomputed


def _percent_styles(styles: Element) -> set[str]:
    codes = _BUILT_IN | {
        each.get("numFmtId", ""): each.get("formatCode", "")
        for each in styles.iterfind("{*}numFmts/{*}numFmt")
    }
    return {
        str(number)
        for number, style in enumerate(styles.iterfind("{*}cellXfs/{*}xf"))
        if "%" in _LITERALS.sub("", codes.get(style.get("numFmtId", ""), ""))
    }


def open_document(path: Path, sheet: str) -> tuple[list[Span], list[Span]]:
    """The merged cells, and the percentages."""
    with ZipFile(path) as archive, archive.open("content.xml") as file:
        merged, percentages, row = list[Span](), list[Span](), 0
        for element in _elements(file, "table-row", "table"):
            if _local(element.tag) == "table":
                if _attributes(element).get("name") == sheet:
                    break
                merged, percentages, row = [], [], 0
                continue
            height, column = int(_attributes(element).get("number-rows-repeated", 1)), 0
            for cell in map(_attributes, element):
                width = int(cell.get("number-columns-repeated", 1))
                if (spanned := int(cell.get("number-rows-spanned", 1))) > 1:
                    merged.append(Span(column, row, row + spanned - 1))
                if cell.get("value-type") == "percentage":
                    percentages += (Span(column + each, row, row + height - 1) for each in range(width))
                column += width
            row += height
        return merged, percentages


def _links(archive: ZipFile, part: str) -> dict[str, str]:
    """The parts that one refers to, both by their id and by their type. The archive itself is the part ""."""
    folder, name = posixpath.split(part)
    return {
        key: posixpath.normpath(posixpath.join("/", folder, each.attrib["Target"])).lstrip("/")
        for each in fromstring(archive.read(posixpath.join(folder, "_rels", f"{name}.rels")))
        for key in (each.attrib["Id"], posixpath.basename(each.attrib["Type"]))
    }


def _elements(file: IO[bytes], *tags: str) -> Iterator[Element]:
    for _, element in iterparse(file):
        if _local(element.tag) in tags:
            yield element
            element.clear()


def _local(name: str) -> str:
    return name.rpartition("}")[2]


def _attributes(element: Element) -> dict[str, str]:
    return {_local(name): value for name, value in element.attrib.items()}


def _column(reference: str) -> int:
    """The place of a cell such as AB12."""
    letters = reference.rstrip("0123456789").upper()
    return sum((ord(letter) - 64) * 26**power for power, letter in enumerate(letters[::-1])) - 1
