"""Delimited rows that all have the same fields, which polars can parse a few columns at a time."""

import csv
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from unpooled.data.layout import SAMPLE, Header, Line, filled
from unpooled.data.numerals import MISSING, has_decimal_points, may_be_codes
from unpooled.formula.values import EXACT_INTEGERS, PADDED, read_number

if TYPE_CHECKING:
    import polars as pl

_CHUNK = 1 << 18
_NEWLINE, _RETURN, _QUOTE = b'\n\r"'
_NUMERAL_STARTS = np.isin(np.arange(256), [*b"-0123456789"])


@dataclass(frozen=True)
class Body:
    """The rows after `skip` lines. `numbers` are their lines in the file, and `sample` is the first few.

    If they are `numbered`, each starts as a number does, and so none is blank, a header or named a total.
    """

    content: bytes
    separator: str
    skip: int
    width: int
    numbers: Sequence[int]
    sample: Sequence[Sequence[str]]
    numbered: bool = False

    def columns(self, places: Sequence[int], declared: str | None, shown: str | None) -> "list[pl.Series]":
        """Text, or numbers for the columns that hold nothing but measurements with no decimal comma."""
        types = {place: self._type(place, declared, shown) for place in places if (declared or shown) != ","}
        measured = {place: each for place, each in types.items() if each}
        return (measured and self._mixed(places, measured)) or self.texts(places)

    def texts(self, places: Sequence[int]) -> "list[pl.Series]":
        return self._scan(places, {}).collect().head(len(self.numbers)).get_columns() if places else []

    def _type(self, place: int, declared: str | None, shown: str | None) -> type | None:
        """A number's, if the sample holds many distinct plain numbers, as a column of codes would not."""
        cells = {row[place] for row in self.sample} - {*MISSING}
        if len(cells) <= SAMPLE // 2 or not all(abs(read_number(cell)) < EXACT_INTEGERS for cell in cells):
            return None
        if may_be_codes(cells) and self._has_padding:
            return None
        if declared or has_decimal_points(cells, shown):
            return float
        # Further down, 999 may be followed by 1.000.
        return None if any("." in cell for cell in cells) else int

    @cached_property
    def _has_padding(self) -> bool:
        """Whether any cell starts as a code with a leading zero does. A pattern with one start is quick."""
        starts = (each.encode() for each in {self.separator, "\n", '"'})
        return any(re.search(re.escape(each) + PADDED.encode(), self.content) for each in starts)

    def _scan(self, places: Sequence[int], measured: Mapping[int, type]) -> "pl.LazyFrame":
        import polars as pl

        schema: dict[str, Any] = {str(place): measured.get(place, str) for place in range(self.width)}
        absent = {row[place] for place in measured for row in self.sample} & {*MISSING} - {""}
        return pl.scan_csv(
            self.content,
            has_header=False,
            separator=self.separator,
            skip_lines=self.skip,
            schema=pl.Schema(schema),
            null_values=sorted(absent) or None,
        ).select(map(str, places))

    def _mixed(self, places: Sequence[int], measured: Mapping[int, type]) -> "list[pl.Series] | None":
        """None if text or a long identifier turns up further down. Batches keep one copy in memory."""
        import polars as pl

        size, start = len(self.numbers), 0
        numbers = {place: np.full(size, np.nan) for place in measured}
        texts: dict[int, list[pl.Series]] = {place: [] for place in places if place not in numbers}
        try:
            for batch in self._scan(places, measured).collect_batches():
                for place, series in zip(places, batch.head(size - start), strict=True):
                    if place in texts:
                        texts[place].append(series)
                        continue
                    numbers[place][start : start + len(series)] = piece = series.to_numpy()
                    if (np.abs(piece) >= EXACT_INTEGERS).any():
                        return None
                start = min(start + len(batch), size)
        except pl.exceptions.PolarsError:
            return None
        return [pl.concat(texts[place]) if place in texts else pl.Series(numbers[place]) for place in places]


def regular(content: bytes, separator: str, header: Header, rows: Sequence[Line]) -> Body | None:
    """A file's rows, if each is one line of the header's width, and none is blank, a note or a header."""
    width, start, end = len(header.names), 0, len(content)
    if width < 2 or not rows or any(len(cells) != width for _, cells in rows):
        return None
    first = rows[0][0]
    for _ in range(first - 1):
        start = content.find(b"\n", start) + 1
    while content[end - 1] in b"\r\n":
        end -= 1
    if b"\r" in content[:start].replace(b"\r\n", b"") or (not start and first > 1):
        return None
    text = np.frombuffer(content, np.uint8)[start:end]
    starts = _line_starts(text, ord(separator), width, quoted=content.find(b'"', start) >= 0)
    if starts is None:
        return None
    last = content[start + starts[-1] : end].decode().replace("\r", " ")
    if len(last) > csv.field_size_limit() or filled(next(csv.reader([last], delimiter=separator))) < 2:
        return None
    lines, numbered = range(first, first + len(starts)), bool(_NUMERAL_STARTS[text[starts]].all())
    body = Body(content, separator, first - 1, width, lines, [cells for _, cells in rows], numbered)
    return body if numbered or _all_are_rows(body, header.names[0], start) else None


def _all_are_rows(body: Body, heading: str, start: int) -> bool:
    import polars as pl

    try:
        cells = body.texts([0])[0].str.strip_chars(" \t\ufeff").fill_null("")
    except pl.exceptions.PolarsError:
        return False
    blank = re.compile(rb'(?m)^[ \t"' + re.escape(body.separator).encode() + rb"]+\r?$")
    if (cells == "").any() and blank.search(body.content, start):
        return False
    return len(cells) == len(body.numbers) and not (heading and (cells == heading).any())


def _line_starts(text: NDArray[np.uint8], separator: int, width: int, quoted: bool) -> NDArray[Any] | None:
    """None unless each line has `width` fields, with quotes only round whole fields within a line."""
    starts, start = [np.zeros(1, np.intp)], 0
    while start < len(text):
        chunk = text[start : start + _CHUNK]
        ends = np.flatnonzero(chunk == _NEWLINE)
        if start + len(chunk) == len(text):
            ends = np.append(ends, len(chunk))
        if not len(ends) or not ends[0]:
            return None
        chunk = chunk[: ends[-1]]
        marks = chunk == separator
        if quoted:
            quotes = chunk == _QUOTE
            inside = np.logical_xor.accumulate(quotes)
            places, framed = np.flatnonzero(quotes), np.pad(chunk, 1, constant_values=_NEWLINE)
            beside = np.concatenate([framed[places[::2]], framed[places[1::2] + 2]])
            if inside[ends - 1].any() or not np.isin(beside, (separator, _NEWLINE, _RETURN, _QUOTE)).all():
                return None
            marks &= ~inside
        counts = np.add.reduceat(marks.view(np.uint8), np.append(0, ends[:-1]), dtype=np.uint8)
        # Counting in single bytes is quick, and the total catches a line that is out by 256.
        if (counts != (width - 1) % 256).any() or np.count_nonzero(marks) != len(ends) * (width - 1):
            return None
        starts.append(start + ends + 1)
        start += len(chunk) + 1
    return np.concatenate(starts)[:-1]
