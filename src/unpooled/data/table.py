"""The rows of all sites as one segmented table, whose columns are converted when first used."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from enum import Enum
from functools import cached_property
from typing import Self

import numpy as np

from unpooled.data.columns import concatenate, harmonised
from unpooled.data.parts import Part, explained, name_key
from unpooled.data.reading import EVERY_COLUMN, FILE_OPTIONS, Reading
from unpooled.data.sources import Source
from unpooled.errors import DataError, InputError, listing
from unpooled.formula.expressions import SITE
from unpooled.formula.values import BadValue, Codes, Labels, Values, as_labels, folded, in_order, level_name


class Unit(Enum):
    EACH_ROW = "each row"


class SegmentedTable:
    """`sources` come with their names, which are the sites' unless `site` is a column's name or `EACH_ROW`.

    Only the `offered` columns are listed to an analyst. `notes` are for whoever wrote the reading.
    """

    def __init__(
        self,
        sources: Sequence[tuple[str, Source]],
        site: str | Unit | None,
        reading: Reading,
        offered: Collection[str] | None = None,
    ) -> None:
        self._columns, self._offered = dict[str, Values](), offered
        self.site_column = site if isinstance(site, str) else None
        self.named = site is not Unit.EACH_ROW
        for _, source in sources:
            if not source.size:
                raise DataError(f"There are no rows in {source.label}.")
        parts = [
            Part(source, reading.at(name), name if self.named else None, self.site_column)
            for name, source in sources
        ]
        for (name, _), part in zip(sources, parts, strict=True):
            _check_columns(reading.sites.get(name, Reading()), [part])
        own = {name: each for name, each in reading.sites.items() if name not in dict(sources)}
        if own:
            parts = [*self._split(parts, own, [name for name, _ in sources])]
        _check_columns(reading, parts)
        _check_codes(reading, parts)
        verdicts = {each for part in parts for each in part.comparisons()}
        unmet = sorted(text for text, _ in verdicts if (text, True) not in verdicts)
        self.notes = [f"No row meets {text}, in derive or keep. Is it misspelt?" for text in unmet]
        self._parts = [part.kept() for part in parts]
        sizes = [part.size for part in self._parts]
        if not (all(sizes) if site is None else any(sizes)):
            raise DataError(f"No row of {parts[sizes.index(0)].source.label} meets the condition keep.")

        self.site: Codes
        if isinstance(site, str):
            self.sites, self.site = self._sites_from(site)
        elif isinstance(site, Unit):
            self.sites, self.site = tuple(map(str, range(1, sum(sizes) + 1))), np.arange(sum(sizes))
        else:
            self.sites, self.site = (
                tuple(name for name, _ in sources),
                np.repeat(np.arange(len(sizes)), sizes) if sizes[1:] else np.zeros(sizes[0], np.intp),
            )

    def columns(self, names: tuple[str, ...], may_lack: tuple[str, ...] = ()) -> list[Values]:
        """A column that a source `may_lack` is missing in its rows."""
        if SITE in names and SITE not in self._columns:
            is_site = name_key(self.site_column or "") == name_key(SITE)
            if not is_site and any(SITE in part.names for part in self._parts):
                raise DataError(f"{SITE} means the site's name, but is also a column. Use renames.")
            self._columns[SITE] = Labels(self.site, self.sites, "category")
        new = [name for name in dict.fromkeys(names) if name not in self._columns]
        gapped = {name: self._gapped(name) for name in new if name in may_lack and self._may_lack(name)}
        new = [name for name in new if name not in gapped]
        self._columns |= zip(new, self._read(new), strict=True)
        return [gapped[name] if name in gapped else self._columns[name] for name in names]

    def _may_lack(self, name: str) -> bool:
        """A name that no source has is a slip of the pen."""
        return {part.has(name) for part in self._parts} == {True, False}

    def _gapped(self, name: str) -> Values:
        parts = self._parts
        return self._joined(
            name,
            [part.columns([name])[0] if part.has(name) else np.full(part.size, np.nan) for part in parts],
        )

    def locate(self, row: int) -> str:
        """A row's line and file, for whoever holds the file."""
        for part in self._parts:
            if row < part.size:
                break
            row -= part.size
        return part.locate(row)

    @cached_property
    def by_cell(self) -> Self:
        """The same rows, with each cell read by the declared options alone, as differential privacy needs."""
        table = copy(self)
        table._columns, table._parts = {}, [replace(part, infer=False) for part in self._parts]
        return table

    def can_stream(self, name: str) -> bool:
        """Whether a column is stored where a few rows can be read at a time."""
        return all(
            part.source.pick and part.has(name) and name_key(name) not in map(name_key, part.derived)
            for part in self._parts
        )

    def window(self, rows: Codes | None) -> Self:
        """Some rows, in order, or all. What it reads is not kept here."""
        table = copy(self)
        table._columns, table._parts = {}, [replace(part) for part in self._parts]
        if rows is not None:
            starts = np.cumsum([0, *(part.size for part in self._parts)])
            pieces = zip(
                self._parts, np.split(rows, np.searchsorted(rows, starts[1:-1])), starts, strict=False
            )
            table.site, table._parts = (
                self.site[rows],
                [part.only(own - start) for part, own, start in pieces if len(own)],
            )
        return table

    def offers(self, wanted: Sequence[str]) -> Iterator[tuple[list[str], list[str]]]:
        """Sites, and the columns on offer that they have: those `wanted`, or else all."""
        spellings = {name_key(name): name for part in self._parts[::-1] for name in part.names}
        first, offered = {*self._parts[0].names}, self._offered
        stored = (
            name if name in first else spellings[name_key(name)]
            for part in self._parts
            for name in part.names
        )
        names = [
            name
            for name in dict.fromkeys(wanted or offered or stored)
            if (offered is None or name in offered)
            and name != SITE
            and name_key(name) != name_key(self.site_column or "")
        ]
        ends = np.cumsum([part.size for part in self._parts])
        for part, codes in zip(self._parts, np.split(self.site, ends[:-1]), strict=True):
            if part.size:
                sites = [self.sites[code] for code in np.unique(codes)] if self.named else [part.source.label]
                yield sites, [*filter(part.has, names)]

    def fault(self, name: str) -> str:
        """Why a column can't be read, if it can't."""
        try:
            self.columns((name,))
        except DataError as error:
            return str(error)
        return ""

    def _read(self, names: Sequence[str]) -> list[Values]:
        return [*map(self._joined, names, zip(*(part.columns(names) for part in self._parts), strict=True))]

    def _joined(self, name: str, pieces: Sequence[Values]) -> Values:
        try:
            values = concatenate(pieces, name, self._parts[0].infer)
        except BadValue as bad:
            raise explained(bad, self.locate) from None
        return harmonised(values) if pieces[1:] and self._parts[0].infer else values

    def _split(self, parts: list[Part], own: Mapping[str, Reading], files: list[str]) -> Iterator[Part]:
        """The rows of each site that has options of its own, as a part of their own."""
        column, unmet, seen = self.site_column, dict(own), dict.fromkeys(files)
        for name, options in own.items():
            if column is not None and (shared := options.given().keys() & {*FILE_OPTIONS}):
                raise InputError(
                    f"{listing(sorted(shared))} is for a whole file, but {name!r} names no file."
                )
        for part in parts if column is not None else ():
            labels, rest = as_labels(part.columns([column or ""])[0]), np.ones(part.size, bool)
            seen |= dict.fromkeys(labels.levels)
            for name, options in own.items():
                if (rows := labels.map(level_name(name).__eq__) == 1).any():
                    unmet.pop(name, None)
                    rest &= ~rows
                    piece = replace(part.only(np.flatnonzero(rows)), reading=part.reading.then(options))
                    _check_columns(options, [piece])
                    yield piece
            if rest.any():
                yield part.only(np.flatnonzero(rest))
        if unmet:
            raise InputError(f"There are options for {listing(unmet)}, but the sites are {listing(seen)}.")

    def _sites_from(self, column: str) -> tuple[tuple[str, ...], Codes]:
        labels = as_labels(self._read([column])[0])
        if (unplaced := np.flatnonzero(labels.codes < 0)).size:
            raise DataError(
                f"The site column {column!r} is missing in {len(unplaced):,} rows, the first being "
                f"{self.locate(unplaced[0])}. Give each row a site, or leave those rows out with skip_lines "
                f'or with keep="not is_missing({column})".'
            )
        places = {name: place for place, name in enumerate(in_order(labels.present()))}
        return tuple(places), np.array([places.get(level, -1) for level in labels.levels])[labels.codes]


def _check_columns(reading: Reading, parts: Sequence[Part]) -> None:
    """A misspelt name must not pass for a step that was taken."""
    stored = {name_key(name) for part in parts for name in part.source.header} if reading.renames else set()
    if absent := [name for name in reading.renames if name_key(name) not in stored]:
        raise DataError(f"There is no column {listing(absent)} to rename in {parts[0].source.label}.")
    forms = reading.date_format if isinstance(reading.date_format, dict) else {}
    for name in (*reading.missing_codes, *reading.recodes, *forms):
        if name != EVERY_COLUMN and not any(part.has(name) for part in parts):
            parts[0].find(name)


def _check_codes(reading: Reading, parts: Sequence[Part]) -> None:
    """A rule for all files must not use a code that means one thing here and another there."""
    derived, keep = reading.rules()
    for name, rule in (*derived.items(), *([("", keep)] if keep else [])):
        seen: dict[tuple[str, str], tuple[float, Part]] = {}
        for part in (part for part in parts if part.source.labels and part.derived.get(name, rule) == rule):
            for column, values in part.coded(rule, name):
                for level, code in zip(values.levels, values.stored, strict=False):
                    theirs, other = seen.setdefault((column, folded(level)), (code, part))
                    if theirs != code:
                        raise DataError(
                            f"{name or 'keep'!r} uses the codes of {column!r}, but {level!r} is "
                            f"{theirs:g} in "
                            f"{other.source.label} and {code:g} in {part.source.label}. Compare it with a "
                            f"label, as in {column} == {level!r}, or give each site its own rule."
                        )
