"""Dates as they are written in different places, turned into ISO 8601."""

import re
from collections.abc import Callable, Iterable
from datetime import datetime, time
from typing import Any, TypeAlias

import numpy as np

from unpooled.design.values import BadValue, Labels, relevelled

_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_NUMBERS = {name[:length]: str(at) for at, name in enumerate(_MONTHS, 1) for length in (3, 4, 9)}
_CLOCK = r"(?:[ T:]+(?P<clock>\d.*))?"
_FORMS = [
    re.compile(form + _CLOCK)
    for form in (
        r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
        r"(?P<first>\d\d?)[-/.](?P<second>\d\d?)[-/.](?P<year>\d{4})",
        r"(?P<day>\d\d?)[-/. ]*(?P<month>[A-Za-z]{3,9})[-/., ]*(?P<year>\d{4})",
        r"(?P<month>[A-Za-z]{3,9})\.? (?P<day>\d\d?),? (?P<year>\d{4})",
    )
]

_Reader: TypeAlias = Callable[[str], datetime | None]


def dated(labels: Labels, name: str, form: str | None, forced: bool, infer: bool) -> Labels:
    """Labels as dates, if they are `forced` to be or most are. Unless it may `infer`, each is read alone."""
    levels, readers = labels.levels, _readers(form)
    if not infer:
        return _labels(labels, [*map(readers[0], levels)], labels.origin) if form else labels
    head = levels[:: len(levels) // 50 + 1]
    if not forced and 2 * sum(bool(_shape(each) or readers[0](each)) for each in head) <= len(head):
        return labels
    readings = [[*map(reader, levels)] for reader in readers]
    whole = [each for each in readings if all(each)]
    if whole and whole[0] == whole[-1]:
        return _labels(labels, whole[0], "date")
    if whole:
        doubtful = [ours != theirs for ours, theirs in zip(*whole, strict=True)]
        problem = f"{name!r} may have the day or the month first"
        cure = "Say which, with date_format='%d/%m/%Y' or date_format='%m/%d/%Y'."
    else:
        doubtful = min(([each is None for each in reading] for reading in readings), key=sum)
        problem = f"{name!r} holds dates, but also other values"
        cure = "Give its date_format, as in '%d/%m/%Y %H:%M', or declare those values with missing_codes."
    raise BadValue(np.array([*doubtful, False])[labels.codes], problem, cure, labels)


def spellings(
    labels: Labels, name: str, codes: Iterable[str], form: str | None, infer: bool
) -> dict[str, str]:
    """The levels that are the same date as a code, each with its code. A day covers all its times."""
    readers = _readers(form)
    if not (codes := [code for code in codes if _shape(code) or readers[0](code)]):
        return {}
    if infer:
        counts = [sum(map(bool, map(reader, labels.levels))) for reader in readers]
        readers = [reader for reader, count in zip(readers, counts, strict=True) if count == max(counts)]

    def moments(text: str, by: list[_Reader]) -> set[datetime]:
        return {each.replace(tzinfo=None) for reader in by if (each := reader(text))}

    wanted = {code: moments(code, readers) or moments(code, _readers(None)) for code in codes}
    meant = {moment: code for code, each in wanted.items() for moment in each}
    found = {}
    for level in labels.levels:
        if level in wanted or len(own := moments(level, readers)) != 1:
            continue
        moment = own.pop()
        if (code := meant.get(moment) or meant.get(datetime.combine(moment, time()))) is None:
            continue
        if len(wanted[code]) == 1:
            found[level] = code
        elif infer:
            problem = f"The code {code!r} for {name!r} may have the day or the month first"
            raise BadValue(labels.map(level.__eq__) == 1, problem, "Write it as year-month-day.", labels)
    return found


def _readers(form: str | None) -> list[_Reader]:
    return [_by_format(form)] if form else [_by_shape(True), _by_shape(False)]


def _labels(labels: Labels, moments: list[datetime | None], origin: Any) -> Labels:
    names = [
        each.isoformat().removesuffix("T00:00:00") if each else level
        for each, level in zip(moments, labels.levels, strict=True)
    ]
    levels = tuple(dict.fromkeys(names))
    return Labels(relevelled(labels.codes, names, levels), levels, origin)


def _shape(text: str) -> dict[str, str] | None:
    return next((match.groupdict() for form in _FORMS if (match := form.fullmatch(text))), None)


def _by_shape(day_first: bool) -> _Reader:
    def read(text: str) -> datetime | None:
        if (parts := _shape(text)) is None:
            return None
        if "first" in parts:
            parts["day"], parts["month"] = (parts["first"], parts["second"])[:: 1 if day_first else -1]
        month, clock = _NUMBERS.get(parts["month"].lower(), parts["month"]), parts["clock"] or "00"
        try:
            day = datetime(int(parts["year"]), int(month), int(parts["day"]))
            return datetime.combine(day, time.fromisoformat("0" * (clock[1:2] == ":") + clock))
        except ValueError:
            return None

    return read


def _by_format(form: str) -> _Reader:
    """Typed dates arrive in ISO 8601, whatever the format of the text beside them."""

    def read(text: str) -> datetime | None:
        try:
            return datetime.strptime(text, form)
        except (ValueError, re.error):
            return _by_shape(True)(text) if _FORMS[0].fullmatch(text) else None

    return read
