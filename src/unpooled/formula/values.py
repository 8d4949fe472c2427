"""A column's values: floats with NaN for missing, or `Labels`, which are integer codes and their levels."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
Codes: TypeAlias = NDArray[np.intp]
Mask: TypeAlias = NDArray[np.bool_]

EXACT_INTEGERS = 2**53
PADDED = r"0\d[\d.]+"
"""A code with a leading zero, such as 0389 or 038.9. Two digits, as in a month, are a plain number."""
_PADDED = re.compile(PADDED)
_MEASUREMENT = re.compile(r"[-+$£€]?\d[\d.,]*\D{0,12}")
_ANSWERS = {"yes": 1.0, "y": 1.0, "true": 1.0, "no": 0.0, "n": 0.0, "false": 0.0}
_ANSWERS |= {"checked": 1.0, "unchecked": 0.0}
_INITIALS = {"t": 1.0, "f": 0.0}
_GENOTYPE = re.compile(r"(?i)(([a-z])\2)+")
_CODE = re.compile(r"(?!.*[^\W\d_]{3}).*\d.*")


@dataclass(frozen=True, eq=False)
class Dates(Sequence[str]):
    """Dates and times. They are formatted as ISO 8601 only if they are used as text.

    `local` is the local time, or NaT if missing. `ahead` is its UTC offset in minutes, or NaN without a time
    zone.
    """

    local: NDArray[np.datetime64]
    ahead: Floats

    def __len__(self) -> int:
        return len(self.local)

    def __getitem__(self, index: Any) -> Any:
        return self._texts[index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._texts)

    @cached_property
    def _texts(self) -> tuple[str, ...]:
        import polars as pl

        offsets, places = np.unique(self.ahead, return_inverse=True)
        zones = pl.Series([*map(_zone, offsets)], dtype=pl.String).gather(places)
        clocks = pl.Series(self.local).dt.to_string("%Y-%m-%dT%H:%M:%S%.f")
        return tuple((clocks + zones).str.strip_suffix("T00:00:00").fill_null("").to_list())

    def labels(self, codes: Codes | None = None) -> "Labels":
        """A column with a level for each distinct date. Its rows are these dates, or those at `codes`."""
        known, places = np.flatnonzero(~np.isnat(self.local)), np.full(len(self) + 1, -1)
        distinct, keys = np.unique(self.local[known].view(np.int64), return_inverse=True)
        if len(zones := np.unique(self.ahead[known])) > 1:
            keys = keys * len(zones) + np.searchsorted(zones, self.ahead[known])
            distinct, keys = np.unique(keys, return_inverse=True)
        examples = np.empty(len(distinct), np.intp)
        places[known], examples[keys] = keys, known
        levels = Dates(self.local[examples], self.ahead[examples])
        return Labels(places[:-1] if codes is None else places[codes], levels, "date")


def _zone(ahead: float) -> str:
    if math.isnan(ahead):
        return ""
    hours, minutes = divmod(round(abs(ahead)), 60)
    return f"{'-' if ahead < 0 else '+'}{hours:02}:{minutes:02}"


@dataclass(frozen=True)
class Labels:
    """A column of text or categories, like a factor in R. `codes` index `levels`, and -1 is missing.

    `origin` says where the column came from, which decides whether a level such as "2" is a number:

    - "text": untyped cells, which may turn out to be numbers.
    - "quoted": a column typed as text that holds only numerals.
    - "category": declared categorical.
    - "ordered": declared categorical, with its levels in order.
    - "scale": Stata, SPSS or SAS numbers of which only some have value labels, in the order of their codes.
    - "date": dates, whose levels read as ISO 8601.

    `stored` is the number behind each value label, or NaN where files disagree on it. Recoding drops those
    numbers, and keeps the levels' order in `ranks`. The order is `disputed` if files differ, or don't mark it
    as one.
    """

    codes: Codes
    levels: tuple[str, ...] | Dates
    origin: Literal["text", "quoted", "category", "ordered", "scale", "date"] = "text"
    stored: tuple[float, ...] = ()
    ranks: tuple[float, ...] = ()
    disputed: bool = False

    def __getitem__(self, index: Any) -> "Labels":
        return replace(self, codes=self.codes[index])

    def present(self) -> list[str]:
        """The levels that some row has."""
        counts = np.bincount(self.codes + 1, minlength=len(self.levels) + 1)[1:]
        return [self.levels[code] for code in np.flatnonzero(counts)]

    def map(self, function: Callable[[str], float]) -> Floats:
        """The function of each row's level, or NaN if it is missing. It is called once for each level."""
        return np.array([*map(function, self.levels), np.nan])[self.codes]


Values: TypeAlias = Floats | Labels


class BadValue(Exception):
    """Some rows hold values that can't be used. The caller knows their sites, and makes the user's message.

    `rows` marks them, `problem` says what is wrong, and `cure` says what the user can do.
    """

    def __init__(self, rows: Mask, problem: str, cure: str, values: Values | None = None) -> None:
        self.rows, self.problem, self.cure, self.values = rows, problem, cure, values


def missing(values: Values) -> Mask:
    return values.codes < 0 if isinstance(values, Labels) else np.isnan(values)


def numeral(number: float) -> str:
    """The one spelling of a number as a level, so that 1 and 1.0 agree."""
    return str(int(number)) if number % 1 == 0 and abs(number) < EXACT_INTEGERS else repr(float(number))


def read_number(text: str) -> float:
    """The number that text spells, or NaN."""
    try:
        return math.nan if "_" in text else float(text)
    except ValueError:
        return math.nan


def read_answer(text: str) -> float:
    """Like `read_number`, but words for yes and no are 1 and 0."""
    return _ANSWERS.get(text.lower(), read_number(text))


def level_name(value: object) -> str:
    """A value's standard spelling as a level, so that 1, 1.0 and ' 1' are one level. 0389 keeps its 0."""
    text = unicodedata.normalize("NFC", str(value)).strip()
    return text if is_padded(text) else unpadded(text)


def is_padded(text: str) -> bool:
    """Whether text is a code with a leading zero, such as the ICD-9 code 0389."""
    return bool(_PADDED.fullmatch(text))


def unpadded(text: str) -> str:
    """A numeral in its one spelling, with no leading zeros. Other text stays as it is."""
    number = read_number(text)
    return numeral(number) if abs(number) < EXACT_INTEGERS else text


def treated_level(treated: object) -> str:
    """The level that a user's `treated` names. True and False stand for 1 and 0."""
    return level_name(int(treated) if isinstance(treated, bool) else treated)


def folded(level: str) -> str:
    """A level in a form for comparison, ignoring case, character width, spacing and a final full stop."""
    return re.sub(r"[\s\0]+", " ", unicodedata.normalize("NFKC", level).casefold()).rstrip(". ")


def meanings(levels: Sequence[str]) -> Callable[[str], str]:
    """A function that maps variant spellings of a level, such as "Yes", "y" and "TRUE", to one key.

    Case is kept where it carries meaning: in genotypes (AA, Aa, aa), and in codes such as G30.
    """
    genotypes = all(map(_GENOTYPE.fullmatch, levels))

    def meaning(level: str) -> str:
        if genotypes or _CODE.fullmatch(level):
            return level_name(level)
        word = folded(level)
        return ("no", "yes")[int(_ANSWERS[word])] if word in _ANSWERS else word

    return meaning


def answers(levels: Sequence[str]) -> list[float] | None:
    """The levels as 1 and 0 if each means yes or no, and otherwise None.

    F means false only beside T, since it may be a sex.
    """
    words = {level.lower() for level in levels}
    initials = _INITIALS if "t" in words else {}
    if words == {"0", "1", "n"} or any(initials.get(word, read_answer(word)) not in (0, 1) for word in words):
        return None  # Beside 0 and 1, N may be "not known".
    return [initials.get(level.lower(), read_answer(level)) for level in levels]


def in_order(levels: Sequence[str]) -> list[str]:
    """Levels in their default order: numerals by value, no before yes, and anything else by spelling."""
    levels = sorted(levels)
    ranks = answers(levels) or [*map(read_number, levels)]
    return levels if np.isnan(ranks).any() else [levels[at] for at in np.argsort(ranks, kind="stable")]


def as_labels(values: Values) -> Labels:
    """The values as a categorical column. Each distinct number becomes a level."""
    if isinstance(values, Labels):
        return replace(values, origin="ordered" if values.origin in ("ordered", "scale") else "category")
    known = ~np.isnan(values)
    codes = np.full(len(values), -1)
    numbers, codes[known] = np.unique(values[known], return_inverse=True)
    return Labels(codes, tuple(map(numeral, numbers.tolist())), "category")


def stacked(parts: Sequence[Labels]) -> Labels:
    """Concatenate columns of labels, taking the union of their levels.

    The levels are sorted by their stored codes if the parts agree on those. Otherwise they follow an ordered
    part that has them all, or else their first appearance.
    """
    dates = [part.levels for part in parts if isinstance(part.levels, Dates) and part.origin == "date"]
    if dates and sum(map(len, dates)) == sum(len(part.levels) for part in parts):
        starts = np.cumsum([0, *(len(part.levels) for part in parts[:-1])])
        codes = [
            np.where(part.codes < 0, -1, part.codes + at) for part, at in zip(parts, starts, strict=True)
        ]
        local, ahead = [each.local for each in dates], [each.ahead for each in dates]
        return Dates(np.concatenate(local), np.concatenate(ahead)).labels(np.concatenate(codes))
    levels = tuple(dict.fromkeys(level for part in parts for level in part.levels))
    whole = [part for part in parts if part.origin == "ordered" and len(part.levels) == len(levels)]
    levels = tuple(whole[0].levels) if whole else levels
    origins = {part.origin for part in whole or parts if part.levels}
    stored: dict[str, float] = {}
    for level, code in (pair for part in parts for pair in zip(part.levels, part.stored, strict=False)):
        stored[level] = code if stored.get(level, code) == code else math.nan
    ranks: dict[str, float] = {}
    for level, rank in (pair for part in parts for pair in zip(part.levels, part.ranks, strict=False)):
        ranks[level] = min(rank, ranks.get(level, rank))
    ranks = stored | ranks
    if ranked := len(ranks) == len(levels) and not np.isnan([*ranks.values()]).any():
        levels = tuple(sorted(levels, key=ranks.__getitem__))
    ordered = [part for part in parts if part.origin == "ordered"]
    disputed = not (whole or ranked) or any(part.disputed or not _follows(part, levels) for part in ordered)
    if any(part.origin == "scale" for part in parts):
        origins = {"scale"}
    return Labels(
        np.concatenate([relevelled(part.codes, part.levels, levels) for part in parts]),
        levels,
        origins.pop() if len(origins) == 1 else "text",
        tuple(map(stored.__getitem__, levels)) if len(stored) == len(levels) else (),
        disputed=bool(ordered) and disputed,
    )


def _follows(part: Labels, levels: Sequence[str]) -> bool:
    own = {*part.levels}
    return [*part.levels] == [level for level in levels if level in own]


def relevelled(codes: Codes, old: Sequence[str], new: Sequence[str]) -> Codes:
    """Translate codes from the `old` levels to the `new`. A level that is not in `new` becomes missing."""
    places = {level: place for place, level in enumerate(new)}
    return np.array([*(places.get(level, -1) for level in old), -1])[codes]


def has_two_numberings(values: Values) -> bool:
    """Whether it is ambiguous which numbers a column with value labels stands for.

    That is so if files give a label different codes, or if labels that mean 1 and 0 have other codes, as in
    1=yes, 2=no.
    """
    if not isinstance(values, Labels) or not values.stored:
        return False
    said, stored = np.array([*map(read_answer, values.levels)]), np.array(values.stored)
    return bool(np.isnan(stored).any() or ({*said} >= {0, 1} and (np.abs(said - stored) > 0).any()))


def two_numberings(labels: Labels, name: str) -> BadValue:
    """The error for a column that `has_two_numberings`."""
    pairs = [*zip(labels.stored, labels.levels, strict=True)]
    problem = (
        f"{name!r} has value labels whose codes differ between files"
        if np.isnan(labels.stored).any()
        else f"{name!r} could count as its labels say or as its codes do, which are "
        + ", ".join(f"{numeral(code)}={level[:40]}" for code, level in pairs[:4])
    )
    cure = (
        f"Compare it with a label, as in {name} == {labels.levels[0][:40]!r}, give the labels numbers with "
        "recodes, or read the codes alone with value_labels=False."
    )
    return BadValue(~missing(labels), problem, cure)


def as_operand(values: Values, name: str) -> Floats:
    """Like `as_numbers`, for arithmetic. With 1=yes and 2=no, x - 1 is ambiguous, so it is refused."""
    if isinstance(values, Labels) and has_two_numberings(values) and not missing(values).all():
        raise two_numberings(values, name)
    return as_numbers(values, name)


def as_numbers(values: Values, name: str) -> Floats:
    """Numerals as numbers, and yes and no as 1 and 0. Other text is refused."""
    if not isinstance(values, Labels):
        return values
    _refuse_dates(values, name)
    # Where labels say yes and no, those decide, since 1 for yes and 2 for no is a common coding.
    # On a scale, a label may be a code for missing, such as 99 for "refused".
    stored = () if has_two_numberings(values) or values.origin == "scale" else values.stored
    if known := answers(values.levels) or stored:
        return np.array([*known, np.nan])[values.codes]
    only_answers = all(number in (0, 1) or math.isnan(number) for number in map(read_number, values.levels))
    numbers = values.map(read_answer if only_answers else read_number)
    text = np.isnan(numbers) & ~missing(values)
    if text.any():
        cure = (
            "Give it a number with recodes, declare it with missing_codes, or compare it with a level: "
            f"I({name} == 'level')."
        )
        raise BadValue(text, f"{name!r} must be a number, but holds text", cure, values)
    return numbers


def _refuse_dates(labels: Labels, name: str) -> None:
    if labels.origin == "date" and not missing(labels).all():
        cure = f"Make a number of it, as in days(start, {name}) or year({name})."
        raise BadValue(~missing(labels), f"{name!r} holds dates", cure, labels)


def as_covariate(values: Values, name: str) -> Values:
    """Decide whether a bare column is a number or a category, and refuse where that would be a guess."""
    if not isinstance(values, Labels) or values.origin in ("category", "ordered"):
        return values
    _refuse_dates(values, name)
    numbers = values.map(read_number)
    text = np.isnan(numbers) & ~missing(values)
    if values.origin == "quoted":
        cure = f"Write C({name}) for categories, or I({name} + 0) for a number."
        raise BadValue(~missing(values), f"{name!r} holds numbers stored as text", cure, values)
    if not text.any():
        return numbers
    if not np.isnan(numbers).all():
        cure = (
            "Give it one type at every site: give the text a number with recodes, declare it with "
            f"missing_codes, or write C({name}) if these are categories."
        )
        raise BadValue(text, f"{name!r} holds numbers elsewhere, but text", cure, values)
    _check_categories(values, name)
    return values


def _check_categories(labels: Labels, name: str) -> None:
    """Refuse text that looks like measurements, or whose levels differ only in case or spacing."""
    levels = labels.present()
    if all(map(_MEASUREMENT.fullmatch, levels)) and (len(levels) > 20 or re.search(r"\d,\d", str(levels))):
        cure = f"Set decimal, take the units out of its cells, or write C({name}) if these are categories."
        raise BadValue(~missing(labels), f"{name!r} holds numbers with commas or units", cure, labels)
    spellings = Counter(map(folded, levels))
    if max(spellings.values()) > 1:
        twins = labels.map(lambda level: spellings[folded(level)]) > 1
        cure = f"Spell each level one way with recodes, or write C({name}) if they really differ."
        raise BadValue(twins, f"{name!r} has levels that differ only in letter case or spacing", cure, labels)
