"""Rows that are no patients: totals, averages and footers, known by their shape and their arithmetic.

A glance at a few lines decides whether to search all the rows, so that a clean file costs next to nothing.
"""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unpooled.data.bodies import Body
from unpooled.data.numerals import MISSING, is_numeral, plain
from unpooled.formula.values import Floats, Mask, read_number

_WORDS = r"((grand |sub-?)?totals?|totaal|totale|sum|summe|gesamt|mean|average|median)"
_TOTAL = rf"(?i)^\s*{_WORDS}\b|\btotal\s*$"
_BARE = rf"(?i)^{_WORDS}\W*$"
_LABEL = r"^\D*[^\W\d_]{2}\D*$|[^\W\d_]{2}.* | .*[^\W\d_]{2}|^[-=_]{3,}$"
_HEAD = 1 << 22
_PROBES, _SUSPECTS, _COLUMNS = 100, 5_000, 64


def find(body: Body, decimal: str | None, declared: Collection[str]) -> dict[int, str]:
    """Rows, each with the sign that it is no patient. `declared` texts are codes, and so no labels."""
    if body.width < 2 or len(body.numbers) < 4 or not _is_suspect(body, {*MISSING, *declared}):
        return {}
    return _Search(body, decimal or ".", [*MISSING, *declared]).found()


def _is_suspect(body: Body, codes: Collection[str]) -> bool:
    first, *sample = body.sample[: min(_PROBES, len(body.numbers) - 1)]
    last = [*islice(_backwards(body), min(8, len(body.numbers)))]
    usual = [
        _Usual([row[place] for row in sample], [row[place] for row in last[3:]])
        for place in range(min(body.width, _COLUMNS))
    ]
    full = sum(column.full for column in usual)

    def is_odd(cells: Sequence[str]) -> bool:
        pairs = [*zip(usual, map(str.strip, cells), strict=False)]
        gaps = sum(column.full and not cell for column, cell in pairs)
        return 4 * gaps >= max(full, 1) or any(
            column.rejects(cell) for column, cell in pairs if cell not in codes
        )

    unnamed = not last[0][0].strip() and 10 * sum(not row[0] for row in sample) < len(sample)
    if unnamed or any(map(is_odd, chain([first], last[:3], _probes(body, usual[0].numeric)))):
        return True
    return not body.numbered and bool(body.texts([0])[0].str.contains(_TOTAL).any())


class _Usual:
    """What a column's first `cells` are like.

    The `late` ones show whether it grows, as a serial number does.
    """

    def __init__(self, cells: Sequence[str], late: Sequence[str]) -> None:
        self._cells, self._late, self.full = cells, late, 3 * cells.count("") < len(cells)

    @cached_property
    def _numbers(self) -> list[float]:
        return [*map(_roughly, filter(is_numeral, self._cells))]

    @property
    def numeric(self) -> bool:
        return 2 * len(self._numbers) > len(self._cells)

    @cached_property
    def _has_digits(self) -> bool:
        codes = (re.search(r"\d", cell) and not re.search(_LABEL, cell) for cell in self._cells)
        return 2 * sum(map(bool, codes)) > len(self._cells)

    def rejects(self, cell: str) -> bool:
        if not is_numeral(cell):
            rare = 4 * self._cells.count(cell) < len(self._cells)
            return bool(rare and (re.match(_BARE, cell) or (re.search(_LABEL, cell) and self._has_digits)))
        number = _roughly(cell)
        if number % 1 > 0 and not any("." in each or "," in each for each in self._cells):
            return self.numeric
        if any(number <= 3 * _roughly(each) for each in (*self._late, self._cells[0])):
            return False
        return self.numeric and number >= 0.999 * np.nansum(self._numbers) > 3 * max(self._numbers) > 0


def _roughly(cell: str) -> float:
    return read_number(cell.replace(",", "."))


def _chance(distances: Floats) -> float:
    """That a patient comes within 1 of a target in each column, given how far the others lie from it."""
    near = np.maximum((distances <= 1).sum(0), 3 / np.sort(distances, 0)[2].clip(1))
    return float(np.prod(near / (~np.isnan(distances)).sum(0)))


def _backwards(body: Body) -> Iterator[list[str]]:
    end = len(body.content)
    while end > 0:
        start = body.content.rfind(b"\n", 0, end)
        if (line := body.content[start + 1 : end]).strip():
            yield _cells(line, body)
        end = start


def _probes(body: Body, numeric: bool) -> Iterator[list[str]]:
    """Early lines that say total or that start unlike the rest."""
    content, head = body.content, body.content[:_HEAD]
    header = len(head) - len(head.split(b"\n", body.skip)[-1])
    odd_start = rb'\n"?[^-\d"]' if numeric else b'\n("")?' + re.escape(body.separator.encode())
    patterns = [word for word in (b"otal", b"OTAL") if head.find(word, header) > 0]
    for pattern in patterns + [odd_start] * (not body.numbered):
        for hit in islice(re.compile(pattern).finditer(head, header), _PROBES):
            start = head.rfind(b"\n", 0, hit.start() + 1) + 1
            yield _cells(content[start : content.find(b"\n", start)], body)


def _cells(line: bytes, body: Body) -> list[str]:
    text = line[: csv.field_size_limit()].decode(errors="replace").replace("\r", " ")
    return next(csv.reader([text], delimiter=body.separator), []) + [""] * body.width


class _Search:
    """Each array has a row for each of the body's, and a column for each of its first columns."""

    def __init__(self, body: Body, decimal: str, codes: list[str]) -> None:
        import polars as pl

        self._texts = texts = body.texts(range(min(body.width, _COLUMNS)))
        cells = pl.concat([each.alias("") for each in texts]).str.strip_chars().fill_null("")
        self._numerals = plain(cells, "", decimal, None, False)

        def table(series: "pl.Series") -> NDArray[Any]:
            return series.to_numpy().reshape(len(texts), -1).T

        def matching(pattern: str) -> Mask:
            return np.asarray(table(cells.str.contains(pattern)) & ~coded)

        numbers, coded = table(self._numerals.cast(float, strict=False)), table(cells.is_in(codes))
        self._numbers = np.where(np.isfinite(numbers), numbers, np.nan)
        self._empty = empty = table(cells == "")
        self._known = known = ~np.isnan(self._numbers)
        labels, full = matching(_LABEL) & ~known, 3 * empty.sum(0) < len(empty)
        self._numeric = 2 * known.sum(0) > len(known)
        self._sparse = 4 * empty[:, full].sum(1) >= max(full.sum(), 1)
        self._named, self._bare = matching(_TOTAL), matching(_BARE)
        # Numbers, dates and codes such as P123 all have digits.
        self._misplaced = labels & (2 * (matching(r"\d") & ~labels | known).sum(0) > len(known))
        fractions = self._numbers % 1 > 0
        stray = (fractions & (fractions.sum(0) <= max(1, len(known) // 50))).any(1)
        self._odd = self._sparse | stray | (self._misplaced | self._named).any(1)
        self._odd[[0, -1]] = True
        # A label that a row of the usual shape also has is a level.
        usual, self._strange = ~(self._sparse | self._misplaced.any(1)), np.zeros_like(labels)
        hashes = table(cells.hash())
        for place in np.flatnonzero(labels.any(0)):
            _, levels, counts = np.unique(hashes[:, place], return_inverse=True, return_counts=True)
            self._strange[:, place] = (counts == 1)[levels] | ~np.isin(levels, levels[usual])
        self._strange &= labels

    def found(self) -> dict[int, str]:
        odd = np.flatnonzero(self._odd).tolist()
        suspects = sorted({*odd[:_SUSPECTS], *odd[-_PROBES:]})
        signs: dict[int, str] = {}
        shapes, start = set[bytes](), 0
        # Sums and counts of the rows so far: since the last summary, and in all.
        tallies = np.zeros((2, 2, len(self._texts)))
        for row in suspects:
            tallies += [np.nansum(self._numbers[start:row], 0), self._known[start:row].sum(0)]
            sign = self._label(row) or self._arithmetic(row, tallies, len(suspects), "above")
            if not sign and (row == 0 or row in self._headings):
                sign = self._arithmetic(row, self._below(row), len(suspects), "below")
            if not sign and row - 1 in signs and self._sparse[row] and self._leads(row):
                sign = "follows a summary"
            start = row + bool(sign)
            if sign:
                signs[row], tallies[0] = sign, 0
                shapes.add(self._empty[row].tobytes())
        for row in suspects:
            if self._sparse[row] and self._strange[row].any() and self._empty[row].tobytes() in shapes:
                signs.setdefault(row, "has the shape of a summary")
        return dict(sorted(signs.items()))

    @cached_property
    def _headings(self) -> list[int]:
        """The first rows that say "Total" or the like."""
        return np.flatnonzero(self._named.any(1))[:_PROBES].tolist()  # type: ignore[no-any-return]

    def _below(self, row: int) -> Floats:
        """Sums and counts of the rows below: up to the next heading, and all but the headings."""
        rest = np.setdiff1d(np.arange(row + 1, len(self._odd)), self._headings, assume_unique=True)
        end = next((each for each in self._headings if each > row), len(self._odd))
        groups = (rest[rest < end], rest)
        return np.array([[np.nansum(self._numbers[each], 0), self._known[each].sum(0)] for each in groups])

    def _leads(self, row: int) -> bool:
        """Whether a row starts with a label of its own."""
        return bool(self._strange[row, self._empty[row].argmin()])

    def _label(self, row: int) -> str:
        strange, sparse, leads = self._strange[row], self._sparse[row], self._leads(row)
        closing = len(self._odd) - row <= 10 and len(self._odd) > 5 and self._odd[row:].all()
        bare, misplaced = strange & self._bare[row], strange & self._misplaced[row]
        first = self._empty[row].argmin()
        footer = self._numeric.sum() > 1 and not self._known[row].any()
        if (misplaced & self._named[row]).any():
            place = (misplaced & self._named[row]).argmax()
        elif bare.any() and (sparse or closing or (bare[0] and self._names_patients)):
            place = bare.argmax()
        elif closing and leads and (self._named[row, first] or (sparse and (misplaced[first] or footer))):
            place = first
        else:
            return ""
        return f"says {self._texts[place][row].strip()[:40]!r}"

    @cached_property
    def _names_patients(self) -> bool:
        return 2 * self._texts[0].n_unique() > len(self._odd)

    def _arithmetic(self, row: int, tallies: Floats, suspects: int, side: str) -> str:
        """A match counts only if chance would hardly give one to any of the suspects."""
        places = np.flatnonzero(self._known[row] & self._numeric)
        own, (sums, counts) = self._numbers[row, places], tallies[:, :, places].swapaxes(0, 1)
        averages = sums / np.maximum(counts, 1)
        if not (np.abs(own - [*sums, *averages]) <= 0.5).any():
            return ""
        decimals = [
            len(self._numerals[int(place) * len(self._odd) + row].partition(".")[2]) for place in places
        ]
        slack = 0.5 * 0.1 ** np.array(decimals) + 1e-9 * np.abs(own)
        adds = (counts > 2) & (np.abs(own - sums) <= slack)
        means = (counts > 2) & (np.abs(own - averages) <= slack)
        for added, averaged, count in zip(adds, means, counts, strict=True):
            hits = added | averaged
            most, long = 3 * hits.sum() > 2 * len(places), added & (count >= 10) & (own > 0)
            if not most and not long.any():
                continue
            others = np.delete(self._numbers[:, places[hits]], row, 0)
            if (long[hits] & (own[hits] > 3 * np.nanmax(others, 0))).any():
                return f"adds up the rows {side} it"
            chance = _chance(np.abs(others - own[hits]) / slack[hits])
            labelled = (
                self._sparse[row] and (self._strange[row] & (self._named[row] | self._misplaced[row])).any()
            )
            if most and chance * (0.01 if labelled else suspects) < 1e-3:
                return f"{'adds up' if added.sum() >= averaged.sum() else 'averages'} the rows {side} it"
        return ""
