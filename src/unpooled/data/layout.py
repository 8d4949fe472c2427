"""Finding the table among a sheet's or a file's lines: its header, and the rows that are not patients."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import dropwhile
from typing import NamedTuple, TypeAlias

from unpooled.data.numerals import MISSING, is_numeral
from unpooled.data.reading import Reading
from unpooled.data.sources import check_width, header_of
from unpooled.errors import DataError

Line: TypeAlias = tuple[int, list[str]]
"""A row's number in its file, and its cells."""

SAMPLE = 300
_UNIT = re.compile(r"[^\d<>≤≥~+-].*|10\W.*")
_DASHES = re.compile(r"-+")
_LISTED = 200


class Header(NamedTuple):
    """`line` is 0 for a file without a header."""

    names: list[str]
    line: int


def filled(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def agreeing(rows: Iterable[Sequence[str]]) -> int:
    """How many rows have the commonest number of fields, which is above 1."""
    return max(Counter(len(cells) for cells in rows if len(cells) > 1 and filled(cells)).values(), default=0)


def find_header(sample: Sequence[Line], label: str, reading: Reading) -> Header:
    """The first line that fills most of the table's width. Titles above it fill less."""
    lines = [line for line in sample if filled(line[1])]
    if not lines:
        raise DataError(f"Can't read {label}: it is empty.")
    check_width(max(len(cells) for _, cells in lines), label)
    if reading.names is not None:
        if [cell.strip().casefold() for cell in lines[0][1]] == [name.casefold() for name in reading.names]:
            return Header(reading.names, lines[0][0])
        return Header(reading.names, 0)
    if reading.header_line is not None:
        lines = [line for line in lines if line[0] == reading.header_line]
        if not lines:
            raise DataError(f"Can't read {label}: its header_line, {reading.header_line}, is empty.")
    # A title may hold more separators than the table does.
    usual, votes = Counter(len(cells) for _, cells in lines).most_common(1)[0]
    lines = [*dropwhile(lambda line: filled(line[1]) > usual > 1 and votes > 1 and _is_prose(line[1]), lines)]
    most = max(filled(cells) for _, cells in lines)
    at = next(at for at, (_, cells) in enumerate(lines) if 2 * filled(cells) > most or _is_index(cells))
    if at and _has_numbers(lines[at][1]) and filled(lines[at - 1][1]) > 1:
        at -= 1  # A header that leaves many columns unnamed.
    while at + 2 < len(lines) and _is_title(*(cells for _, cells in lines[at : at + 3])):
        at += 1
    number, cells = lines[at]
    return Header(header_of(cells), number)


def _is_prose(cells: Sequence[str]) -> bool:
    return any(" " in cell for cell in cells)


def _is_index(cells: Sequence[str]) -> bool:
    return len(cells) == 2 and not cells[0].strip()


def _has_numbers(cells: Sequence[str]) -> bool:
    return any(map(is_numeral, cells))


def _is_title(cells: Sequence[str], header: Sequence[str], row: Sequence[str]) -> bool:
    """Whether a better header follows. One may leave its first cell empty, as pandas does."""
    return filled(header[1:]) > filled(cells[1:]) and not _has_numbers(header) and _has_numbers(row)


def check_units(rows: Sequence[Line], label: str, reading: Reading, word: str) -> None:
    """Refuse a first row that has words or dashes, and no number, over the columns of numbers."""
    if len(rows) < 3 or reading.skip_lines == []:
        return
    (number, first), rest = rows[0], [cells for _, cells in rows[1:50]]
    codes, heads = {*MISSING, *reading.codes} - {"--"}, []
    for place, head in enumerate(map(str.strip, first)):
        cells = [row[place].strip() for row in rest if row[place].strip() not in MISSING]
        if cells and all(map(is_numeral, cells)) and head not in codes:
            if is_numeral(head):
                return
            heads.append(head)
    words = [head for head in heads if not _DASHES.fullmatch(head)]
    if words and all(map(_UNIT.fullmatch, words)):
        raise not_patients(label, word, [number], f"has words ({words[0][:40]!r}) over numbers", reading)
    # One dash may be a patient's missing value.
    if heads and not words and (heads[1:] or not any(map(str.isalnum, "".join(first)))):
        raise not_patients(label, word, [number], "has dashes over numbers", reading)


def not_patients(label: str, word: str, numbers: Sequence[int], sign: str, reading: Reading) -> DataError:
    more = f", and {len(numbers) - 1:,} more like it" * (len(numbers) > 1)
    return DataError(
        f"In {label}, {word} {numbers[0]} {sign}, like a row of units, totals or notes. "
        f"Leave it out{more and more + ','} with {skipping(numbers, reading)}, or say that every row is a "
        "patient with skip_lines=[]. If it is the header, give header_line."
    )


def skipped(reading: Reading, count: int) -> set[int]:
    """The lines to leave out, of `count`."""
    return {number if number > 0 else count + 1 + number for number in reading.skip_lines or ()}


def skipping(numbers: Sequence[int], reading: Reading) -> str:
    """The option that leaves these lines out, and those that are left out already."""
    return f"skip_lines={[*(reading.skip_lines or ()), *numbers[:_LISTED]]}"


def patients(
    lines: Iterable[Line], header: Header, label: str, reading: Reading, word: str
) -> Iterator[Line]:
    """The rows under the header, each of its width, without blank rows, repeated headers or closing notes."""
    width, notes = len(header.names), list[Line]()

    def fitted(number: int, cells: list[str]) -> Line:
        if len(cells) == width:
            return number, cells
        if filled(cells[width:]) or (len(cells) < filled(header.names) and not reading.ragged):
            cure = (
                "Put quotes round a value that holds the separator, or give header_line or separator"
                if len(cells) > width
                else "If it only lacks empty cells at its end, set ragged"
            )
            raise DataError(
                f"In {label}, {word} {number} has {len(cells)} fields, but the header has {width}. {cure}. "
                f"If it is no patient, leave it out with {skipping([number], reading)}."
            )
        return number, (cells + [""] * width)[:width]

    for number, cells in lines:
        if number <= header.line or not "".join(cells).strip():
            continue
        if cells[0].strip("\ufeff ") == header.names[0] and header_of(cells[1:]) == header.names[1:]:
            continue
        if width > 1 and _is_note(cells):
            notes.append((number, cells))
            continue
        yield from (fitted(*note) for note in notes)
        notes.clear()
        yield fitted(number, cells)


def _is_note(cells: Sequence[str]) -> bool:
    """A phrase alone on its line. One word may be all that is left of a row that was cut off."""
    return " " in cells[0].strip() and len(cells) != 2 and not "".join(cells[1:]).strip()
