"""Rows of one source, prepared as one `Reading` says. A column is worked out when it is first used."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from unpooled.data import numerals
from unpooled.data.columns import convert, harmonised, is_polars_text, labelled, recoded, restored, without
from unpooled.data.dates import dated, plain_dates, spellings
from unpooled.data.reading import EVERY_COLUMN, Reading
from unpooled.data.sources import Source
from unpooled.errors import DataError, InputError, listing
from unpooled.formula.expressions import (
    SITE,
    Constant,
    Expression,
    call,
    coded_in,
    columns_in,
    evaluate,
    text_comparisons,
)
from unpooled.formula.values import BadValue, Codes, Labels, Values, as_labels, folded, level_name, numeral

MAX_CHAIN = 20


@lru_cache(maxsize=1 << 16)
def name_key(name: str) -> str:
    """What two spellings of a column's name share."""
    return re.sub(r"[\s_]+", "_", folded(name))


@dataclass(frozen=True)
class Part:
    """`rows` are places in the source, or None for all. `site` is the site's name, or its column's.

    Unless it may `infer`, no cell's reading depends on another's, and one that can't be read is missing.
    """

    source: Source
    reading: Reading
    site: str | None = None
    site_column: str | None = None
    rows: Codes | None = None
    infer: bool = True
    _known: dict[int | str, Values] = field(default_factory=dict, init=False)

    @property
    def size(self) -> int:
        return self.source.size if self.rows is None else len(self.rows)

    @cached_property
    def header(self) -> list[str]:
        header = list(self.source.header)
        for old, new in self.reading.renames.items():
            for place in _matches(old, self.source.header):
                header[place] = new
        return header

    @cached_property
    def derived(self) -> dict[str, Expression]:
        constants = self.reading.constants.items()
        fixed = {name: Constant(each if isinstance(each, str) else float(each)) for name, each in constants}
        return {**fixed, **self.reading.rules()[0]}

    @property
    def names(self) -> list[str]:
        return [*filter(None, dict.fromkeys([*self.header, *self.derived]))]

    @cached_property
    def _keys(self) -> set[str]:
        return {*map(name_key, self.names)}

    def has(self, name: str) -> bool:
        return name_key(name) in self._keys

    def locate(self, row: int) -> str:
        return (
            f"{self.source.place(row if self.rows is None else int(self.rows[row]))} of {self.source.label}"
        )

    def only(self, rows: Codes) -> "Part":
        return replace(self, rows=rows if self.rows is None else self.rows[rows])

    def kept(self) -> "Part":
        """The rows for which the filter is true."""
        if (condition := self.reading.rules()[1]) is None:
            return self
        return self.only(np.flatnonzero(self._evaluate(call("condition", condition), "keep", ()) == 1))

    def comparisons(self) -> Iterator[tuple[str, bool]]:
        """Each comparison with a text in the rules, and whether any row meets it."""
        for name, rule in (*self.derived.items(), ("", self.reading.rules()[1])):
            for each in text_comparisons(rule):
                with suppress(DataError):  # It is reported if the column is used.
                    yield str(each), bool(np.any(self._evaluate(each, "", (name,)) == 1))

    def coded(self, rule: Expression, deriving: str) -> Iterator[tuple[str, Labels]]:
        """The columns with value labels whose codes a rule uses."""

        def column(name: str) -> Values | None:
            with suppress(DataError):  # It is reported if the rule is used.
                return self.columns([name], (deriving,))[0]
            return None

        return coded_in(rule, column)

    def columns(self, names: Sequence[str], chain: tuple[str, ...] = ()) -> list[Values]:
        """`chain` holds the derived columns that wait for these."""
        keys = [self.find(name, chain[-1] if chain else None) for name in names]
        places = sorted({key for key in keys if isinstance(key, int)} - self._known.keys())
        for place, series in zip(places, self._read(places) if places else (), strict=True):
            with self._explained():
                self._known[place] = self._stored(place, series)
        for key in keys:
            if key not in self._known:
                self._known[key] = self._derive(str(key), chain)
        return [self._known[key] for key in keys]

    def _read(self, places: Sequence[int]) -> Sequence[Any]:
        if self.rows is None:
            return self.source.read(places)
        if self.source.pick is not None:
            return self.source.pick(places, self.rows)
        return [getattr(series, "iloc", series)[self.rows] for series in self.source.read(places)]

    def find(self, name: str, deriving: str | None = None) -> int | str:
        """A place in the header, or a derived column. In its own rule, a name is the file's column."""
        derived = [each for each in self.derived if each != deriving]
        if name in derived:
            return name
        if name not in self.header and len(found := _matches(name, derived)) == 1:
            return derived[found[0]]
        places = _matches(name, self.header)
        if len(places) > 1:
            raise DataError(f"Column {name!r} appears twice in {self.source.label}. Rename one in the file.")
        if not places:
            raise DataError(f"There is no column {name!r} in {self.source.label}. {self._hint(name)}")
        return places[0]

    def _hint(self, name: str) -> str:
        names = {each.casefold(): each for each in self.names}
        if near := get_close_matches(name.casefold(), names, n=1):
            return f"Did you mean {names[near[0]]!r}? If so, use renames."
        hint = f"Its columns are {listing(self.header, 12)}."
        if any(map(numerals.is_numeral, self.header)) or self.header.count("") > 1:
            hint += " If that is not its header, give header_line, or names if it has none."
        return hint

    def _stored(self, place: int, series: Any) -> Values:
        name, source, decimal = self.header[place], self.source, self.reading.decimal
        is_relabelled = place in source.labels or self._meant(self.reading.recodes, place)
        if self.infer and is_polars_text(series) and not is_relabelled:
            dates = plain_dates(series, self._codes(place), self._date_format(place)[0])
            if dates is not None:
                return self._cleaned(dates, place, name)
        if source.untyped and not numerals.are_plain(series, decimal, source.decimal):
            series = numerals.plain(series, name, decimal, source.decimal, self.infer)
        values = convert(series, name, source.untyped)
        if (
            decimal
            and not source.untyped
            and isinstance(values, Labels)
            and values.origin in ("text", "quoted")
        ):
            import polars as pl

            levels = numerals.plain(pl.Series(values.levels, dtype=pl.String), name, decimal, None, False)
            values = Labels(values.codes, tuple(levels))
        if place in source.labels and self.reading.value_labels is not False:
            values = labelled(without(values, self._codes(place)), source.labels[place])
        return self._cleaned(self._with_recoded_gaps(values, place), place, name)

    def _with_recoded_gaps(self, values: Values, place: int) -> Values:
        """A spelling of missing, such as NA for North America, is a value if it is recoded."""
        recodes = self.reading.recodes
        olds = [old.strip() for column in self._meant(recodes, place) for old in recodes[column]]
        if not (olds := [*filter(numerals.is_gap, olds)]):
            return values
        source = replace(self.source, read=self.source.verbatim or self.source.read)
        return restored(values, replace(self, source=source)._read([place])[0], olds)

    def _derive(self, name: str, chain: tuple[str, ...]) -> Values:
        if name in chain or len(chain) >= MAX_CHAIN:
            raise InputError(
                f"The derived columns {listing(chain)} go round in a circle, or past the limit of "
                f"{MAX_CHAIN} that rest on one another."
            )
        values = self._evaluate(self.derived[name], f"the derived column {name!r}", (*chain, name))
        with self._explained():
            return self._cleaned(values, name, name)

    def _evaluate(self, expression: Expression, role: str, chain: tuple[str, ...]) -> Values:
        names = [name for name in columns_in(expression) if name != SITE]
        try:
            columns = dict(zip(names, self.columns(names, chain), strict=True))
            if SITE in columns_in(expression):
                columns[SITE] = self._sites(chain)
        except DataError as error:
            raise DataError(f"{error} It is needed for {role}.") from None
        good = np.arange(self.size)
        with self._explained():
            while True:
                try:
                    values = evaluate(expression, lambda name: columns[name][good], len(good))  # noqa: B023
                    break
                except BadValue as bad:
                    if self.infer:
                        raise
                    good = good[~bad.rows]
        spread = np.full(self.size, -1 if isinstance(values, Labels) else np.nan)
        spread[good] = values.codes if isinstance(values, Labels) else values
        return replace(values, codes=spread) if isinstance(values, Labels) else spread

    def _sites(self, chain: tuple[str, ...]) -> Values:
        if self.site_column is not None:
            return as_labels(self.columns([self.site_column], chain)[0])
        if self.site is None:
            raise InputError(f"Here each row is a site, so derive and keep can't use {SITE}.")
        return Labels(np.zeros(self.size, np.intp), (self.site,))

    def _cleaned(self, values: Values, key: int | str, name: str) -> Values:
        form, is_own = self._date_format(key)
        are_dates = isinstance(values, Labels) and values.origin == "date"
        if isinstance(values, Labels) and are_dates and not self.infer:
            # One cell past the calendar would make them text, so they are text in any case.
            values, are_dates = replace(values, origin="text"), False

        def dates_among(codes: Iterable[str]) -> dict[str, str]:
            return spellings(values, name, codes, form, self.infer) if isinstance(values, Labels) else {}

        if is_own and not are_dates:
            values = as_labels(values)
        codes = self._codes(key)
        values = without(values, [*dates_among(codes), *(() if are_dates else codes)])
        for column in self._meant(self.reading.recodes, key):
            recodes = self.reading.recodes[column]
            values = recoded(
                values, {**{at: recodes[old] for at, old in dates_among(recodes).items()}, **recodes}
            )
        values = dated(values, name, form, is_own, self.infer)
        return harmonised(values) if self.infer else values

    def _date_format(self, key: int | str) -> tuple[str | None, bool]:
        """A column's format, and whether that is the column's own."""
        forms = self.reading.date_format
        if not isinstance(forms, dict):
            return forms, False
        return next(((forms[column], True) for column in self._meant(forms, key)), (None, False))

    def _codes(self, key: int | str) -> list[str]:
        codes = self.reading.missing_codes
        columns = [*self._meant(codes, key), *[EVERY_COLUMN] * isinstance(key, int)]
        return [level_name(code) for column in columns for code in codes.get(column, ())]

    def _meant(self, names: Iterable[str], key: int | str) -> list[str]:
        """The names that mean a column. A step applies once: to the file's column, if there is one."""
        if isinstance(key, int):
            own = name_key(self.header[key])
            return [name for name in names if name_key(name) == own and key in _matches(name, self.header)]
        return [name for name in names if _matches(name, [key]) and not _matches(name, self.header)]

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except BadValue as bad:
            raise explained(bad, self.locate) from None


def explained(bad: BadValue, locate: Callable[[int], str]) -> DataError:
    row, values, example = int(bad.rows.argmax()), bad.values, ""
    if values is not None:
        text = values.levels[values.codes[row]] if isinstance(values, Labels) else numeral(values[row])
        example = f" (such as {text[:40]!r})"
    return DataError(f"{bad.problem}{example}, in {locate(row)}. {bad.cure}")


def _matches(name: str, names: Sequence[str]) -> list[int]:
    """The places of a name, or failing that of its other spellings."""
    exact = [place for place, each in enumerate(names) if each == name]
    key = name_key(name)
    return exact or [place for place, each in enumerate(names) if name_key(each) == key]
