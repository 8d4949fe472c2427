"""Dates and times in ISO 8601: their local clock, their zone, and the days between them."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from unpooled.design.values import BadValue, Floats, Values, as_labels, missing

if TYPE_CHECKING:
    import polars as pl

_ZONE = r"Z|UTC|GMT|[+-](?:0\d|1[0-4])(?::?[0-5]\d)?"
_MINUTE, _DAY = 60e6, 86_400e6


def parsed(texts: "pl.Series", formats: Iterable[str]) -> "pl.Series":
    """Each text by the first of the formats that fits it, or null."""
    import polars as pl

    moments = pl.Series(dtype=pl.Datetime("us")).extend_constant(None, len(texts))
    for form in formats:
        if (rest := texts.set(moments.is_not_null(), None)).count():
            moments = moments.fill_null(rest.str.to_datetime(form, time_unit="us", strict=False, cache=False))
    return moments


def split_zone(times: "pl.Series") -> "tuple[pl.Series, pl.Series]":
    """Texts that end in a time of day, without their zones. Then the zones, as in +0100, or null."""
    zones = times.str.extract(f"(?:{_ZONE})$", 0)
    local = times.str.strip_suffix(zones.fill_null("")).str.strip_chars_end()
    return local, zones.replace(["Z", "UTC", "GMT"], "+00").str.replace(":", "").str.pad_end(5, "0")


def read_iso(texts: "pl.Series") -> "tuple[pl.Series, pl.Series]":
    """The local date and time, and the zone. Each is null for a text that has none."""
    texts = texts.set(~texts.str.contains(r"^\d{4}-"), None)
    times, zones = split_zone(texts.set(~texts.str.contains(":", literal=True), None))
    local = times.str.replace(" ", "T", literal=True).fill_null(texts)
    return parsed(local, ("%Y-%m-%dT%H:%M:%S%.f", "%Y-%m-%d", "%Y-%m-%dT%H:%M")), zones


def days_between(start: Values, end: Values, start_name: str, end_name: str) -> Floats:
    """The time that passed, if both have a zone. Otherwise the difference of their local clocks."""
    clock, offset = _microseconds(end, end_name) - _microseconds(start, start_name)
    return np.asarray((clock - np.nan_to_num(offset)) / _DAY)


def year_of(values: Values, name: str) -> Floats:
    """The year of the local date."""
    days = np.floor(_microseconds(values, name)[0] / _DAY)
    years = np.nan_to_num(days).astype("datetime64[D]").astype("datetime64[Y]").astype(float)
    return np.where(np.isnan(days), np.nan, 1970 + years)


def _microseconds(values: Values, name: str) -> Floats:
    """Two rows: the local clock since 1970, and how far that is ahead of UTC, or NaN without a zone."""
    import polars as pl

    labels = as_labels(values)
    local, zones = read_iso(pl.Series([*labels.levels, None], dtype=pl.String))
    hhmm = zones.cast(float).to_numpy()
    offset = (60 * np.trunc(hhmm / 100) + np.fmod(hhmm, 100)) * _MINUTE
    moments = np.array([local.to_physical().cast(float).to_numpy(), offset])[:, labels.codes]
    if (wrong := np.isnan(moments[0]) & ~missing(values)).any():
        cure = (
            f"Say how it is written, as in date_format={{{name!r}: '%d/%m/%y'}}, or use missing_codes. "
            "If it counts days already, subtract it."
        )
        raise BadValue(wrong, f"{name!r} must be a date, but has other values", cure, values)
    return moments
