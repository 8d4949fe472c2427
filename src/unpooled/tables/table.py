"""The rows of all sites as one segmented table, whose columns are converted when first used."""

from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from enum import Enum

import numpy as np

from unpooled.design.expressions import SITE
from unpooled.design.values import Codes, Labels, Values, as_labels, in_order, level_name
from unpooled.errors import DataError, InputError, listing
from unpooled.tables.columns import concatenate, convert, recoded
from unpooled.tables.sources import Source


class Unit(Enum):
    EACH_ROW = "each row"


class SegmentedTable:
    """`site` is a column's name, `EACH_ROW`, or the name of each source."""

    def __init__(
        self,
        sources: Sequence[Source],
        site: str | Unit | Sequence[str],
        missing_codes: Mapping[str, object] | None = None,
        recodes: Mapping[str, Mapping[str, object]] | None = None,
    ) -> None:
        self._recodes = recodes or {}
        self._sources, self._columns = sources, dict[str, Values]()
        self.missing_codes = _checked_codes(missing_codes)
        self.site_column = site if isinstance(site, str) else None
        self.named = site is not Unit.EACH_ROW
        for source in sources:
            if not source.size:
                raise DataError(f"There are no rows in {source.label}.")
        for name in (*self.missing_codes, *self._recodes):
            if not any(name in source.header for source in sources):
                _place(sources[0], name)

        sizes = [source.size for source in sources]
        self.site: Codes
        if isinstance(site, str):
            self.sites, self.site = self._sites_from(site)
        elif isinstance(site, Unit):
            self.sites, self.site = tuple(map(str, range(1, sum(sizes) + 1))), np.arange(sum(sizes))
        else:
            self.sites, self.site = tuple(site), np.repeat(np.arange(len(sizes)), sizes)

    def columns(self, names: tuple[str, ...]) -> list[Values]:
        if SITE in names and SITE not in self._columns:
            if self.site_column != SITE and any(SITE in source.header for source in self._sources):
                raise DataError(f"{SITE} means the site's name, but is also a column. Rename the column.")
            self._columns[SITE] = Labels(self.site, self.sites, "category")
        for name in names:
            if name not in self._columns:
                self._columns[name] = self._read(name)
        return [self._columns[name] for name in names]

    def _read(self, name: str) -> Values:
        codes = self.missing_codes.get(name, ())
        series = [source.read(_place(source, name)) for source in self._sources]
        pairs = zip(series, self._sources, strict=True)
        values = concatenate([convert(each, name, source.untyped, codes) for each, source in pairs])
        return recoded(values, self._recodes[name]) if name in self._recodes else values

    def _sites_from(self, column: str) -> tuple[tuple[str, ...], Codes]:
        labels = as_labels(self._read(column))
        if (unplaced := np.flatnonzero(labels.codes < 0)).size:
            raise DataError(
                f"The site column {column!r} is missing in {len(unplaced):,} rows, the first being data row "
                f"{unplaced[0] + 1}. Give each row a site, or remove those rows, as for a line of units "
                "or totals."
            )
        places = {name: place for place, name in enumerate(in_order(labels.present()))}
        return tuple(places), np.array([places.get(level, -1) for level in labels.levels])[labels.codes]


def _place(source: Source, name: str) -> int:
    if source.header.count(name) == 1:
        return source.header.index(name)
    if name in source.header:
        raise DataError(f"Column {name!r} appears twice in {source.label}. Rename one.")
    spellings = {each.casefold(): each for each in source.header}
    near = get_close_matches(name.casefold(), spellings, n=1)
    hint = (
        f"Did you mean {spellings[near[0]]!r}?" if near else f"Its columns are {listing(source.header, 12)}."
    )
    if not near and source.header.count("") > 1:
        hint = "Its first line does not look like a header. Remove any title lines."
    raise DataError(f"There is no column {name!r} in {source.label}. {hint}")


def _checked_codes(codes: Mapping[str, object] | None) -> dict[str, tuple[str, ...]]:
    if codes is not None and not isinstance(codes, Mapping):
        raise InputError(f"missing_codes maps columns to lists of values, as in {{'x': [9]}}, not {codes!r}.")
    return {
        name: tuple(
            map(level_name, each if isinstance(each, Iterable) and not isinstance(each, str) else [each])
        )
        for name, each in (codes or {}).items()
    }
