"""Dates as they are written in different places, turned into ISO 8601."""

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from unpooled.design.calendar import parsed, read_iso, split_zone
from unpooled.design.values import BadValue, Labels, Mask, Values, as_labels
from unpooled.errors import InputError

if TYPE_CHECKING:
    import polars as pl

_EITHER_WAY = r"\d\d?[-/.]\d\d?[-/.]"
_DAY = (
    rf"\d{{4}}[-/.]\d\d?[-/.]\d\d?|{_EITHER_WAY}\d{{4}}"
    r"|\d\d?[-/. ]*[A-Za-z]{3,9}[-/., ]*\d{4}|[A-Za-z]{3,9}\.? \d\d?,? \d{4}"
)
_SHAPE = rf"^({_DAY})(?:[ T:,]+\d.*)?$"
_CLOCKS = ("%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f%p", "%I:%M%p")
_DIGITS_ALONE = re.compile(r"(%[Yymd]){3}(%[HMS])*")
_SAMPLE = 50


def are_dates(levels: Sequence[str]) -> bool:
    """Whether each level has the shape of a date."""
    return bool(levels and re.match(_SHAPE, levels[0]) and _texts(levels).str.contains(_SHAPE).all())


def dated(values: Values, name: str, form: str | None, forced: bool, infer: bool) -> Values:
    """Values as dates, if they are `forced` to be or most are. Unless it may `infer`, each is read alone."""
    origin: Any = values.origin if isinstance(values, Labels) else "text"
    is_text = isinstance(values, Labels) and origin == "text"
    if not (forced or is_text or (origin in ("text", "quoted") and _DIGITS_ALONE.fullmatch(form or ""))):
        return values
    if not (forced or (_mostly_dates(values, form) if infer else form)):
        return values
    labels = as_labels(values)
    texts = _texts(labels.levels)
    readings = _readings(texts, form)
    if not infer:
        return _relabelled(labels, readings[0].fill_null(texts), origin)
    whole = [each for each in readings if not each.has_nulls()]
    if not whole:
        doubtful = min(readings, key=lambda each: each.null_count()).is_null()
        problem = f"{name!r} holds dates, but also other values"
        cure = "Give its date_format, as in '%d/%m/%Y %H:%M', or declare those values with missing_codes."
    elif (doubtful := whole[0] != whole[-1]).any():
        problem = f"{name!r} may have the day or the month first"
        cure = "Say which, with date_format='%d/%m/%Y' or date_format='%m/%d/%Y'."
    elif (doubtful := _half_converted(texts, whole[0])).any():
        problem = (
            f"{name!r} mixes dates as text with dates whose day and month a spreadsheet may have swapped"
        )
        cure = "Import the column again, as text or in its own order, or write all of its dates one way."
    else:
        return _relabelled(labels, whole[0], "date")
    raise BadValue(_rows(labels, doubtful), problem, cure, labels)


def spellings(
    labels: Labels, name: str, codes: Iterable[str], form: str | None, infer: bool
) -> dict[str, str]:
    """The levels that are the same date as a code, each with its code. A day covers all its times."""
    if not (codes := [code for code in codes if re.match(_SHAPE, code) or form]):
        return {}
    own, usual = (_readings(_texts(codes), each) for each in (form, None))
    if not any(each.count() for each in (*own, *usual)):
        return {}
    texts = _texts(labels.levels)
    readings = _readings(texts, form)
    most = max(each.count() for each in readings)
    orders = [order for order, each in enumerate(readings) if each.count() == most or not infer]
    first, last = (readings[order].str.replace(r"[+-]\d\d:\d\d$", "") for order in (orders[0], orders[-1]))
    first, last = first.fill_null(last), last.fill_null(first)
    local = first.set(first != last, None)
    found: dict[str, str] = {}
    for at, code in sorted(enumerate(codes), key=lambda each: len(each[1])):
        meant = {own[order][at] for order in orders} - {None} or {each[at] for each in usual} - {None}
        clocks = [re.sub(r"(T00:00:00)?([+-]\d\d:\d\d)?$", "", each) for each in meant]
        same = (local.is_in(clocks) | local.str.head(10).is_in(clocks)) & ~texts.is_in(codes)
        if len(meant) == 1:
            found |= dict.fromkeys(texts.filter(same), code)
        elif infer and same.any():
            problem = f"The code {code!r} for {name!r} may have the day or the month first"
            raise BadValue(_rows(labels, same), problem, "Write it as year-month-day.", labels)
    return found


def _texts(levels: Sequence[str]) -> "pl.Series":
    import polars as pl

    return pl.Series(levels, dtype=pl.String)


def _rows(labels: Labels, levels: "pl.Series") -> Mask:
    return np.append(levels.fill_null(False).to_numpy(), False)[labels.codes]


def _relabelled(labels: Labels, names: "pl.Series", origin: Any) -> Labels:
    if names.n_unique() == len(names):
        return Labels(labels.codes, tuple(names.to_list()), origin)
    places = np.append(names.rank("dense").to_numpy().astype(np.intp) - 1, -1)
    return Labels(places[labels.codes], tuple(names.unique().sort().to_list()), origin)


def _mostly_dates(values: Values, form: str | None) -> bool:
    if not isinstance(values, Labels):
        known = values[~np.isnan(values)]
        values = as_labels(known[:: len(known) // _SAMPLE + 1])
    head = values.levels[:: len(values.levels) // _SAMPLE + 1]
    fits = np.array([bool(re.match(_SHAPE, each)) for each in head], bool)
    if form:
        fits |= _readings(_texts(head), form)[0].is_not_null().to_numpy()
    return bool(2 * fits.sum() > len(head))


def _half_converted(texts: "pl.Series", dates: "pl.Series") -> "pl.Series":
    """A spreadsheet that expects the other order swaps days up to the 12th, and leaves the rest as text."""
    written, converted = texts.str.contains(f"^{_EITHER_WAY}"), texts.str.contains(r"^\d{4}-")
    month, day = dates.str.slice(5, 2), dates.str.slice(8, 2)
    parted = written.any() and (day.filter(written) > "12").all() and (day.filter(converted) <= "12").all()
    return converted & (month != day) & bool(parted)


def _readings(texts: "pl.Series", form: str | None) -> "list[pl.Series]":
    """Texts in ISO 8601, or null: by the format, or else with the day first and with the month first.

    Typed dates arrive in ISO 8601, whatever the format of the text beside them.
    """
    if form:
        own = _written(*_by_format(texts, form))
        return [own.fill_null(_written(*read_iso(texts.set(own.is_not_null(), None))))]
    if not (iso := _written(*read_iso(texts))).has_nulls():
        return [iso, iso]
    return [iso.fill_null(each) for each in _by_shape(texts.set(iso.is_not_null(), None))]


def _written(local: "pl.Series", zones: "pl.Series") -> "pl.Series":
    zones = (zones.str.head(3) + ":" + zones.str.tail(2)).fill_null("")
    return (local.dt.to_string("%Y-%m-%dT%H:%M:%S%.f") + zones).str.strip_suffix("T00:00:00")


def _by_shape(texts: "pl.Series") -> "list[pl.Series]":
    """Days and times of day repeat far more than their pairs do, so each is read apart."""
    import polars as pl

    days = texts.set(~texts.str.contains(_SHAPE), None).str.extract(f"^(?:{_DAY})", 0)
    clocks, zones = split_zone(texts.str.strip_prefix(days).str.strip_chars_start(" T:,"))
    distinct = clocks.unique()
    times = clocks.replace_strict(distinct, _times(distinct), return_dtype=pl.Duration("us"))
    distinct = days.unique()
    words = distinct.str.replace(r"(?i)sept([^e])", "sep$1").str.extract_all(r"\d+|[A-Za-z]+").list.join(" ")
    years_first, readings = words.str.contains(r"^\d{4}"), []
    for order in ("%d %m %Y", "%m %d %Y"):
        read = parsed(words, ["%Y %m %d"]).zip_with(
            years_first, parsed(words, [order, "%d %B %Y", "%B %d %Y"])
        )
        readings.append(_written(days.replace_strict(distinct, read, return_dtype=read.dtype) + times, zones))
    return readings


def _times(clocks: "pl.Series") -> "pl.Series":
    """The time since midnight, from 23:50, 23.50, 2350, 11:50 PM or the hour alone."""
    clocks = clocks.replace("", "00").str.replace(r"(?i) ?([ap])\.?m\.?$", "${1}m").str.replace(",", ".")
    clocks = clocks.str.replace(r"^(\d\d?)([apAP]m)?$", "$1:00$2")
    clocks = clocks.str.replace(r"^(\d\d?)\.?(\d\d)([apAP]m)?$", "$1:$2$3")
    clocks = clocks.str.replace(r"^(\d\d?)\.?(\d\d)\.?(\d\d)", "$1:$2:$3")
    return parsed("1970-01-01 " + clocks, (f"%Y-%m-%d {each}" for each in _CLOCKS)).to_physical()


def _by_format(texts: "pl.Series", form: str) -> "tuple[pl.Series, pl.Series]":
    """The format is Python's, which differs from that of polars in a few directives."""
    import polars as pl

    ours, zones = form.replace("%b", "%B").replace("%f", "%.f"), texts.clear(len(texts))
    if fraction := re.search(r"([.,:])%f", form):
        ours = ours.replace(f"{fraction[1]}%.f", "%.f")
        texts = texts.str.replace(rf"(.*)[{fraction[1]}]", "$1.")
    if form.endswith("%z"):
        ours, (texts, zones) = ours.removesuffix("%z").rstrip(), split_zone(texts)
    if re.search("%[HI]", form) and "%M" not in form:
        ours, texts = f"{ours} %M", texts + " 00"
    try:
        local = parsed(texts, [ours])
    except pl.exceptions.PolarsError:
        raise InputError(f"Can't use the date_format {form!r}. Write it as in '%d/%m/%Y %H:%M'.") from None
    if "%y" in form:  # As in POSIX, 69 is the first year of the 1900s.
        return local.dt.offset_by("-100y").zip_with(local.dt.year() == 2069, local), zones
    # Polars would take 24 for the year 0024.
    short = (local.dt.year() < 100) & ~texts.str.contains(r"00\d\d")
    return local.set(short, None), zones
