"""Dates as they are written in different places, and as frames and packages type them."""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from unpooled.data.numerals import MISSING
from unpooled.errors import InputError
from unpooled.formula.calendar import ZONE, parsed, read_iso, split_zone
from unpooled.formula.values import (
    BadValue,
    Codes,
    Dates,
    Floats,
    Labels,
    Mask,
    Values,
    as_labels,
    relevelled,
)

if TYPE_CHECKING:
    import polars as pl

_EITHER_WAY = r"\d\d?[-/.]\d\d?[-/.]"
_DAY = (
    rf"\d{{4}}[-/.]\d\d?[-/.]\d\d?|{_EITHER_WAY}\d{{4}}"
    r"|\d\d?[-/. ]*[A-Za-z]{3,9}[-/., ]*\d{4}|[A-Za-z]{3,9}\.? \d\d?,? \d{4}"
)
_SHAPE = rf"^({_DAY})(?:[ T:,]+\d.*)?$"
_CLOCKS = ("%H:%M:%S", "%H:%M", "%H:%M:%S%.f", "%I:%M:%S%.f%p", "%I:%M%p")
_DIGITS_ALONE = re.compile(r"(%[Yymd]){3}(%[HMS])*")
# What Python takes for a year, a month or a day that a format has no directive for.
_DEFAULTS = (("YyGcxF", "%Y", "1900"), ("mbBjUWVcxF", "%m", "01"), ("djUWVcxF", "%d", "01"))
_SAMPLE = 50
_NO_DATE = np.datetime64("NaT", "us")
_CALENDAR = np.datetime64("0001-01-01"), np.datetime64("10000-01-01")


def are_dates(levels: Sequence[str]) -> bool:
    """Whether each level has the shape of a date."""
    return bool(levels and re.match(_SHAPE, levels[0]) and _texts(levels).str.contains(_SHAPE).all())


def typed(local: NDArray[np.datetime64], ahead: Floats | None = None) -> Labels:
    """Dates that a frame has typed. One past the calendar makes them text, to be judged by `dated`."""
    days = local.astype("datetime64[D]")
    stray = (days < _CALENDAR[0]) | (days >= _CALENDAR[1])
    clock = np.where(stray, _NO_DATE, local.astype(_NO_DATE.dtype))
    labels = Dates(clock, np.full(len(local), np.nan) if ahead is None else ahead).labels()
    if not stray.any():
        return labels
    others, places = np.unique(days[stray], return_inverse=True)
    labels.codes[stray] = len(labels.levels) + places
    return Labels(labels.codes, (*labels.levels, *others.astype(str).tolist()))


def plain_dates(cells: "pl.Series", codes: Collection[str], form: str | None) -> Labels | None:
    """A column of text as dates, if nothing in it or in its missing `codes` is in doubt.

    Times are nearly all distinct, so this spares making a level of each text. `dated` judges the rest.
    """
    if not _mostly_dates(cells.drop_nulls(), form):
        return None
    first, last = _readings(_texts([*codes]), form)
    if _differ(first, last).any():
        return None
    texts = cells.str.strip_chars()
    texts = texts.set(texts.is_in([*MISSING, *codes]), None)
    dates, doubt = _judged(texts, form)
    return None if doubt else dates.labels()


def dated(values: Values, name: str, form: str | None, forced: bool, infer: bool) -> Values:
    """Values as dates, if they are `forced` to be or most are. Unless it may `infer`, each is read alone."""
    origin: Any = values.origin if isinstance(values, Labels) else "text"
    is_text = isinstance(values, Labels) and origin == "text"
    if origin == "date":
        return values
    if not (forced or is_text or (origin in ("text", "quoted") and _DIGITS_ALONE.fullmatch(form or ""))):
        return values
    if not (forced or (_mostly_dates(_some_levels(values), form) if infer else form)):
        return values
    labels = as_labels(values)
    texts = _texts(labels.levels)
    if not infer:
        names = [date or level for date, level in zip(_readings(texts, form)[0], labels.levels, strict=True)]
        levels = tuple(dict.fromkeys(names))
        return Labels(relevelled(labels.codes, names, levels), levels, origin)
    dates, doubt = _judged(texts, form)
    if doubt:
        raise BadValue(_rows(labels.codes, doubt.rows), f"{name!r} {doubt.problem}", doubt.cure, labels)
    return dates.labels(labels.codes)


def _judged(texts: "pl.Series", form: str | None) -> tuple[Dates, BadValue | None]:
    """The reading that fits most texts, and what stands against it."""
    first, last = _readings(texts, form)
    dates = max(first, last, key=_count)
    if (doubtful := np.isnat(dates.local) & texts.is_not_null().to_numpy()).any():
        problem = "holds dates, but also other values"
        cure = "Give its date_format, as in '%d/%m/%Y %H:%M', or declare those values with missing_codes."
    elif _count(first) == _count(last) and (doubtful := _differ(first, last)).any():
        problem = "may have the day or the month first"
        cure = "Say which, with date_format='%d/%m/%Y' or date_format='%m/%d/%Y'."
    elif (doubtful := _half_converted(texts, dates)).any():
        problem = "mixes dates as text with dates whose day and month a spreadsheet may have swapped"
        cure = "Import the column again, as text or in its own order, or write all of its dates one way."
    else:
        return dates, None
    return dates, BadValue(doubtful, problem, cure)


def spellings(
    labels: Labels, name: str, codes: Iterable[str], form: str | None, infer: bool
) -> dict[str, str]:
    """The levels that are the same date as a code, each with its code. A day covers all its times."""
    if not (codes := sorted((code for code in codes if re.match(_SHAPE, code) or form), key=len)):
        return {}
    own, usual = (_readings(_texts(codes), each) for each in (form, None))
    if not any(map(_count, (*own, *usual))):
        return {}
    levels = labels.levels
    is_read = isinstance(levels, Dates) and labels.origin == "date"
    readings: Any = (levels, levels) if is_read else _readings(_texts(levels), form)
    most = max(map(_count, readings))
    orders = [order for order, each in enumerate(readings) if _count(each) == most or not infer]
    first, last = readings[orders[0]], readings[orders[-1]]
    local = np.where(_differ(first, last), _NO_DATE, np.fmax(first.local, last.local))
    if not is_read:  # A level that is itself a code needs no reading.
        local[_texts(levels).is_in(codes).to_numpy()] = _NO_DATE
    days = local.astype("datetime64[D]").astype(local.dtype)
    found: dict[str, str] = {}
    for at, code in enumerate(codes):
        if not (meant := _dates_at(at, [own[order] for order in orders]) or _dates_at(at, usual)):
            continue
        same = np.isin(local, meant) | np.isin(days, meant)
        if len(meant) == 1:
            found |= {levels[place]: code for place in np.flatnonzero(same).tolist()}
        elif infer and same.any():
            problem = f"The code {code!r} for {name!r} may have the day or the month first"
            raise BadValue(_rows(labels.codes, same), problem, "Write it as year-month-day.", labels)
    return found


def _dates_at(place: int, readings: Iterable[Dates]) -> list[np.datetime64]:
    return [*{each.local[place] for each in readings if not np.isnat(each.local[place])}]


def _texts(levels: Sequence[str]) -> "pl.Series":
    import polars as pl

    return pl.Series(tuple(levels), dtype=pl.String)


def _rows(codes: Codes, levels: Mask) -> Mask:
    return np.append(levels, False)[codes]


def _count(dates: Dates) -> int:
    return int(np.count_nonzero(~np.isnat(dates.local)))


def _differ(first: Dates, last: Dates) -> Mask:
    """Where both are dates, but not the same."""
    return (first.local < last.local) | (first.local > last.local)


def _some_levels(values: Values) -> Sequence[str]:
    if isinstance(values, Labels):
        return values.levels
    known = values[~np.isnan(values)]
    return as_labels(known[:: len(known) // _SAMPLE + 1]).levels


def _mostly_dates(texts: "Sequence[str] | pl.Series", form: str | None) -> bool:
    some = [*texts[:: len(texts) // _SAMPLE + 1]]
    fits = np.array([bool(re.match(_SHAPE, each)) for each in some], bool)
    if form:
        fits |= ~np.isnat(_readings(_texts(some), form)[0].local)
    return bool(2 * fits.sum() > len(some))


def _half_converted(texts: "pl.Series", dates: Dates) -> Mask:
    """A spreadsheet that expects the other order swaps days up to the 12th, and leaves the rest as text."""
    import polars as pl

    written, converted = texts.str.contains(f"^{_EITHER_WAY}"), texts.str.contains(r"^\d{4}-")
    if not (written.any() and converted.any()):
        return np.zeros(len(texts), bool)
    month, day = pl.Series(dates.local).dt.month(), pl.Series(dates.local).dt.day()
    parted = (day.filter(written) > 12).all() and (day.filter(converted) <= 12).all()
    return (converted & (month != day) & bool(parted)).fill_null(False).to_numpy()


def _readings(texts: "pl.Series", form: str | None) -> tuple[Dates, Dates]:
    """Texts as dates, with the day first and with the month first. A format makes the two alike.

    A date that starts with its year needs no format. A workbook's typed dates arrive so, beside its text.
    """
    import polars as pl

    sure = _by_format(texts, form) if form else read_iso(texts)
    if not (rest := texts.set(pl.Series(~np.isnat(sure.local)), None)).count():
        return sure, sure
    first, last = _by_shape(rest.set(~rest.str.contains(r"^\d{4}[-/.]"), None) if form else rest)
    return _either(sure, first), _either(sure, last)


def _either(first: Dates, second: Dates) -> Dates:
    unread = np.isnat(first.local)
    return Dates(np.where(unread, second.local, first.local), np.where(unread, second.ahead, first.ahead))


def _by_shape(texts: "pl.Series") -> list[Dates]:
    """Days and times of day repeat far more than their pairs do, so each is read apart."""
    import polars as pl

    days = texts.set(~texts.str.contains(_SHAPE), None).str.extract(f"^(?:{_DAY})", 0)
    clocks, ahead = split_zone(texts.str.strip_prefix(days).str.strip_chars_start(" T:,"))
    distinct = clocks.unique()
    times = clocks.replace_strict(distinct, _times(distinct), return_dtype=pl.Duration("us"))
    distinct = days.unique()
    places = days.replace_strict(distinct, range(len(distinct)), return_dtype=pl.UInt32)
    words = distinct.str.replace(r"(?i)sept([^e])", "sep$1").str.extract_all(r"\d+|[A-Za-z]+").list.join(" ")
    years_first, readings = words.str.contains(r"^\d{4}"), []
    for order in ("%d %m %Y", "%m %d %Y"):
        read = parsed(words, ["%Y %m %d"]).zip_with(
            years_first, parsed(words, [order, "%d %B %Y", "%B %d %Y"])
        )
        readings.append(Dates((read.gather(places) + times).to_numpy(), ahead))
    return readings


def _times(clocks: "pl.Series") -> "pl.Series":
    """The time since midnight, from 23:50, 23.50, 2350, 11:50 PM or the hour alone."""
    clocks = clocks.replace("", "00").str.replace(r"(?i) ?([ap])\.?m\.?$", "${1}m").str.replace(",", ".")
    clocks = clocks.str.replace(r"^(\d\d?)([apAP]m)?$", "$1:00$2")
    clocks = clocks.str.replace(r"^(\d\d?)\.?(\d\d)([apAP]m)?$", "$1:$2$3")
    clocks = clocks.str.replace(r"^(\d\d?)\.?(\d\d)\.?(\d\d)", "$1:$2:$3")
    return parsed("1970-01-01 " + clocks, (f"%Y-%m-%d {each}" for each in _CLOCKS)).to_physical()


def _unusable(form: str) -> InputError:
    return InputError(f"Can't use the date_format {form!r}. Write it as in '%d/%m/%Y %H:%M'.")


def _zone_last(texts: "pl.Series", form: str) -> "pl.Series":
    """Texts with their zones moved to the end. The format's marks tell a zone from a month such as -08."""
    import polars as pl

    def shape(part: str) -> str:
        marks = (r"\s+".join(map(pl.escape_regex, re.split(r"\s+", each))) for each in re.split("%.", part))
        return ".+?".join(marks)

    before, _, after = form.partition("%z")
    if not after:
        return texts
    pattern = rf"^((?i:{shape(before.rstrip())}))\s*({ZONE})((?i:{shape(after)}))$"
    return texts.str.replace(pattern, "${1}${3} ${2}").str.strip_chars_start()


def _by_format(texts: "pl.Series", form: str) -> Dates:
    """The format is Python's, which differs from that of polars in a few directives."""
    import polars as pl

    if "%" not in form:
        raise _unusable(form)
    ours, ahead = form.replace("%b", "%B").replace("%f", "%.f"), np.full(len(texts), np.nan)
    if "%z" in form:
        before, _, after = ours.partition("%z")
        ours, (texts, ahead) = (before.rstrip() + after).strip(), split_zone(_zone_last(texts, form))
    if fraction := re.search(r"([.,:])%f", form):
        ours = ours.replace(f"{fraction[1]}%.f", "%.f")
        texts = texts.str.replace(rf"(.*)[{fraction[1]}]", "$1.")
    if "%p" not in form:
        ours = ours.replace("%I", "%H")
    if form in ("%d%m%Y", "%m%d%Y"):  # Stored as a number, 01082024 has lost its zero.
        texts = texts.str.replace(r"^\d{7}$", "0$0")
    for directives, directive, default in _DEFAULTS:
        if not re.search(f"%[{directives}]", form):
            ours, texts = f"{directive} {ours}", f"{default} " + texts
    if re.search("%[HI]", form) and "%M" not in form:
        ours, texts = f"{ours} %M", texts + " 00"
    try:
        local = parsed(texts, [ours])
    except pl.exceptions.PolarsError:
        raise _unusable(form) from None
    if "%y" in form:  # As in POSIX, 69 is the first year of the 1900s.
        return Dates(local.dt.offset_by("-100y").zip_with(local.dt.year() == 2069, local).to_numpy(), ahead)
    # Polars would take 24 for the year 0024.
    short = (local.dt.year() < 100) & ~texts.str.contains(r"00\d\d")
    return Dates(local.set(short, None).to_numpy(), ahead)
