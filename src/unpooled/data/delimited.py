"""Delimited text. Polars parses a regular file as it stands, and any other once it has been written anew."""

import codecs
import csv
import gzip
import io
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import Any

from unpooled.data import layout, total_rows
from unpooled.data.bodies import Body, regular
from unpooled.data.layout import SAMPLE, Line
from unpooled.data.numerals import decimal_shown, is_gap, is_numeral
from unpooled.data.reading import Reading
from unpooled.data.sources import Source, header_of
from unpooled.errors import DataError

GZIP = ".gz"
_SEPARATORS = "\t;|,"
_CHUNK = 1 << 18


def read(path: Path, label: str, reading: Reading) -> Source:
    content = _as_utf8(_unpacked(path, label), label, reading.encoding)
    separator = reading.separator or _separator(content)
    lines = _lines(content, separator, label)
    sample = [*islice(lines, SAMPLE + (reading.header_line or 0))]
    if not reading.skip_lines and separator != " ":
        header = layout.find_header(sample, label, reading)
        rows = [line for line in sample if line[0] > header.line]
        if body := regular(content, separator, header, rows):
            layout.check_units(rows, label, reading, "line")
            return _source(body, header.names, label, reading, "line", patients_only=False)
    count = len(content.rstrip().splitlines()) if min(reading.skip_lines or [0]) < 0 else 0
    return from_rows(chain(sample, lines), label, reading, count, "line", separator)


def from_rows(
    lines: Iterable[Line], label: str, reading: Reading, count: int, word: str, separator: str = ","
) -> Source:
    """The table among any rows of text. `count` is the last row's number, and `word` names a row."""
    skipped = layout.skipped(reading, count)
    lines = (line for line in lines if line[0] not in skipped)
    sample = [*islice(lines, SAMPLE + (reading.header_line or 0))]
    header = layout.find_header(sample, label, reading)
    rows = layout.patients(chain(sample, lines), header, label, reading, word)
    first = [*islice(rows, SAMPLE)]
    layout.check_units(first, label, reading, word)
    return rewritten(header.names, chain(first, rows), label, reading, word, separator, patients_only=False)


def rewritten(
    names: Sequence[str],
    rows: Iterable[Line],
    label: str,
    reading: Reading,
    word: str,
    separator: str = ",",
    patients_only: bool = True,
) -> Source:
    """Rows of one width, kept as compact text."""
    separator, numbers, sample = separator.replace(" ", ","), array("q"), list[list[str]]()
    text = io.TextIOWrapper(content := io.BytesIO(), "utf-8", "replace", newline="")
    writer = csv.writer(text, delimiter=separator)
    writer.writerow(range(len(names)))
    for number, cells in rows:
        writer.writerow(cells)
        numbers.append(number)
        if len(sample) < SAMPLE:
            sample.append(cells)
    text.flush()
    body = Body(content.getvalue(), separator, 1, len(names), numbers, sample)
    return _source(body, header_of(names), label, reading, word, patients_only)


def spelled(cell: object, decimal: str | None) -> str:
    """A typed cell, as a file would hold it."""
    if isinstance(cell, timedelta):
        cell = cell / timedelta(days=1)
    if isinstance(cell, float | Decimal):
        return str(cell).removesuffix(".0").replace(".", decimal or ".")
    return "" if cell is None else str(int(cell) if isinstance(cell, bool) else cell)


def _source(
    body: Body, names: list[str], label: str, reading: Reading, word: str, patients_only: bool
) -> Source:
    decimal = decimal_shown(chain.from_iterable(body.sample), body.separator)

    def columns(places: Sequence[int]) -> Sequence[Any]:
        return body.columns(places, reading.decimal, decimal)

    if not patients_only and reading.skip_lines != []:
        signs = total_rows.find(body, reading.decimal or decimal, reading.codes)
        if signs:
            numbers = [body.numbers[row] for row in signs]
            raise layout.not_patients(label, word, numbers, next(iter(signs.values())), reading)
    return Source(
        label, names, len(body.numbers), columns, word, body.numbers, True, decimal, verbatim=body.texts
    )


def _unpacked(path: Path, label: str) -> bytes:
    try:
        return gzip.decompress(path.read_bytes()) if path.suffix.lower() == GZIP else path.read_bytes()
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise DataError(f"Can't read {label}: it is not a whole gzip file.") from None


def _as_utf8(content: bytes, label: str, encoding: str | None) -> bytes:
    try:
        if encoding or not content.isascii():
            content = content.decode(encoding or "utf-8").encode()
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise DataError(
            f"Can't read {label}: line {line} is not {encoding or 'UTF-8'} text. Name its encoding, as in "
            "encoding='cp1252' or encoding='utf-16'."
        ) from None
    if (at := content.find(b"\0", 0, _CHUNK)) >= 0:
        line = content.count(b"\n", 0, at) + 1
        raise DataError(
            f"Can't read {label}: line {line} holds a NUL, which text never does. Remove it, or name an "
            "encoding such as 'utf-16-le'."
        )
    return content.removeprefix(codecs.BOM_UTF8)


def _reader(content: bytes, separator: str) -> Any:
    text = io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="")
    return csv.reader(text, delimiter=separator, skipinitialspace=True)


def _separator(content: bytes) -> str:
    """The one that gives most lines the same number of fields."""

    def agreeing(separator: str) -> int:
        try:
            rows = [*islice(_reader(content, separator), SAMPLE)]
        except csv.Error:
            return 0
        return layout.agreeing(rows)

    best = max(_SEPARATORS, key=agreeing)
    return best if agreeing(best) else ","


def _lines(content: bytes, separator: str, label: str) -> Iterator[Line]:
    reader, number = _reader(content, separator), 1
    try:
        for cells in reader:
            if reader.line_num > number and any(_holds_rows(cell, separator, cells) for cell in cells):
                break
            yield number, cells
            number = reader.line_num + 1
        else:
            return
    except csv.Error:
        pass
    raise DataError(
        f"Can't read {label}: a quotation mark in line {number} swallows later rows, or a cell there is past "
        f"the limit of {csv.field_size_limit():,} characters. Close the quotation, or double the mark."
    )


def _holds_rows(cell: str, separator: str, row: Sequence[str]) -> bool:
    """Whether a line in a cell has a row's fields, with numbers where its own row has them."""
    places = [place for place, each in enumerate(row) if is_numeral(each)]
    lines = ([each.strip(' "') for each in line.split(separator)] for line in cell.splitlines()[1:])
    return any(
        2 * sum(is_numeral(fields[place]) or is_gap(fields[place]) for place in places) >= len(places)
        for fields in lines
        if len(fields) >= max(len(row), 2)
    )
