"""Dates and times in ISO 8601: their local clock, their zone, and the days between them."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from unpooled.formula.values import BadValue, Dates, Floats, Values, as_labels, missing

if TYPE_CHECKING:
    import polars as pl

ZONE = r"Z|UTC|GMT|[+-](?:0\d|1[0-4])(?::?[0-5]\d|:[0-5]\d:\d\d)?"
# Polars is quickest with formats of a fixed width, so those come first.
_ISO = ("%Y-%m-%dT%H:%M:%S", "%Y-%m-%d", "%Y-%m-%dT%H:%M", "%Y-%m-%dT%H:%M:%S%.f")
_MINUTE, _DAY = 60e6, 86_400e6


def parsed(texts: "pl.Series", formats: Iterable[str]) -> "pl.Series":
    """Each text as a date and time, by the first of the formats that fits it. Null if none fits."""
    import polars as pl

    moments = pl.Series(dtype=pl.Datetime("us")).extend_constant(None, len(texts))
    for form in formats:
        if (rest := texts.set(moments.is_not_null(), None)).count():
            moments = moments.fill_null(rest.str.to_datetime(form, time_unit="us", strict=False, cache=False))
    return moments


def split_zone(times: "pl.Series") -> "tuple[pl.Series, Floats]":
    """Split times such as 09:30+02:00 into the local time and the UTC offset in minutes, or NaN."""
    zones = times.str.extract(f"(?:{ZONE})$", 0)
    if not zones.count():
        return times, np.full(len(times), np.nan)
    distinct = zones.unique()
    digits = distinct.replace(["Z", "UTC", "GMT"], "+00").str.replace(":", "").str.pad_end(5, "0")
    hhmm = digits.str.head(5).cast(float)
    hours = (hhmm / 100).cast(int)
    minutes = 60 * hours + (hhmm - 100 * hours)
    local = times.str.strip_suffix(zones.fill_null("")).str.strip_chars_end()
    return local, zones.replace_strict(distinct, minutes).to_numpy()


def read_iso(texts: "pl.Series") -> Dates:
    """Texts in ISO 8601, as dates. Any other text becomes missing."""
    texts = texts.set(~texts.str.contains(r"^\d{4}-"), None)
    times, ahead = split_zone(texts.set(~texts.str.contains(":", literal=True), None))
    local = times.str.replace(" ", "T", literal=True).fill_null(texts)
    return Dates(parsed(local, _ISO).to_numpy(), ahead)


def days_between(start: Values, end: Values, start_name: str, end_name: str) -> Floats:
    """Days from start to end: elapsed time if both have a time zone, and else by their local clocks."""
    last, first = _by_row(end, end_name), _by_row(start, start_name)
    clock = (last.local - first.local) / np.timedelta64(1, "us")
    return np.asarray((clock - np.nan_to_num(last.ahead - first.ahead) * _MINUTE) / _DAY)


def year_of(values: Values, name: str) -> Floats:
    """The year of the local date."""
    years = _by_row(values, name).local.astype("datetime64[Y]")
    return np.where(np.isnat(years), np.nan, 1970 + years.astype(float))


def _by_row(values: Values, name: str) -> Dates:
    """Each row's date. A value that is neither a date nor missing is refused."""
    import polars as pl

    labels = as_labels(values)
    dates = labels.levels
    if not isinstance(dates, Dates):
        dates = read_iso(pl.Series(dates, dtype=pl.String))
    local = np.append(dates.local, np.datetime64("NaT", "us"))[labels.codes]
    if (wrong := np.isnat(local) & ~missing(values)).any():
        cure = (
            f"Say how it is written, as in date_format={{{name!r}: '%d/%m/%y'}}, or use missing_codes. "
            "If it counts days already, subtract it."
        )
        raise BadValue(wrong, f"{name!r} must be a date, but has other values", cure, values)
    return Dates(local, np.append(dates.ahead, np.nan)[labels.codes])
