"""A column of a pandas or polars frame as numbers or labels."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from unpooled.design.values import (
    EXACT_INTEGERS,
    BadValue,
    Codes,
    Floats,
    Labels,
    Values,
    answers,
    as_labels,
    as_numbers,
    level_name,
    meanings,
    missing,
    numeral,
    read_number,
    relevelled,
    stacked,
)
from unpooled.errors import DataError, listing
from unpooled.tables.dates import are_dates
from unpooled.tables.numerals import DASHES, MISSING

_IDENTIFIERS = 10_000


def convert(series: Any, name: str, untyped: bool) -> Values:
    """`untyped` marks text from a file, whose numerals are numbers."""
    is_polars = type(series).__module__.startswith("polars")
    values = _from_polars(series, name, untyped) if is_polars else _from_pandas(series, name)
    return _tidy(values) if isinstance(values, Labels) else values


def _from_pandas(series: Any, name: str) -> Values:
    if series.dtype.name == "category":
        return _labels(series.cat.codes.to_numpy(), series.cat.categories, "ordered")
    if series.dtype.kind in "mc":
        raise _unusable(name, series.dtype)
    if series.dtype.kind in "biuf":
        numbers: Floats = series.to_numpy(dtype=float, na_value=np.nan)
        if series.dtype.kind in "bf" or not _too_long(numbers):
            return (
                _as_typed(numbers)
                if series.dtype.name.lower() == "float32"
                else np.ascontiguousarray(numbers)
            )
    codes, levels = series.factorize()
    if series.dtype.kind == "M":
        return _labels(codes, levels.astype(str).tolist(), "text")
    if all(isinstance(level, bool | np.bool_) for level in levels):
        return np.asarray(np.array([*levels, np.nan], float)[codes])
    quoted = any(isinstance(level, str) for level in levels)
    return _labels(codes, levels, "quoted" if quoted else "text")


def _from_polars(series: Any, name: str, untyped: bool) -> Values:
    import polars as pl

    if series.dtype.is_nested() or series.dtype in (pl.Binary, pl.Object, pl.Duration):
        raise _unusable(name, series.dtype)
    if untyped or series.dtype.is_numeric() or series.dtype in (pl.Boolean, pl.Null):
        numbers = series.cast(pl.Float64, strict=False)
        array: Floats = numbers.to_numpy()
        if series.dtype.is_float():
            return _as_typed(array) if series.dtype == pl.Float32 else array
        exact = numbers.null_count() == series.null_count() and not _too_long(array)
        if exact and not (untyped and _has_twin_codes(series, numbers)):
            return array
    text = series.cast(pl.String)
    levels = series.dtype.categories if series.dtype == pl.Enum else text.drop_nulls().unique().sort()
    codes = text.cast(pl.Enum(levels)).to_physical().cast(pl.Int64).fill_null(-1).to_numpy()
    declared = {pl.Enum: "ordered", pl.Categorical: "category", pl.String: "text" if untyped else "quoted"}
    return _labels(codes, levels.to_list(), declared.get(series.dtype.base_type(), "text"))


def _as_typed(numbers: Floats) -> Floats:
    """Single-precision numbers as the decimals that they stand for, so that 0.7 >= 0.7."""
    with np.errstate(all="ignore"):
        scale = 10 ** np.clip(6 - np.floor(np.log10(np.abs(numbers))), 0, 22)
        short = np.round(numbers * scale) / scale
    return np.where(short.astype(np.float32) == numbers, short, numbers)


def _has_twin_codes(text: Any, numbers: Any) -> bool:
    """Whether a column that repeats its values, as codes do, spells one number in two ways."""
    return bool(numbers.head(2000).n_unique() <= 1000 and text.n_unique() > numbers.n_unique())


def _too_long(numbers: Floats) -> bool:
    """Long identifiers would collide as floats."""
    return bool((np.abs(numbers) >= EXACT_INTEGERS).any())


def _unusable(name: str, dtype: object) -> DataError:
    return DataError(f"Column {name!r} has the type {dtype}. Turn it into numbers, such as days, or text.")


def _labels(codes: Codes, levels: Iterable[object], origin: Any) -> Labels:
    return Labels(codes.astype(np.intp), tuple(map(str.strip, map(str, levels))), origin)


def _tidy(labels: Labels) -> Labels:
    """Give each level its one spelling, and drop those that mean missing."""
    if labels.origin in ("text", "quoted") and are_dates(labels.levels):
        return replace(labels, origin="text")
    names = [level_name(level) for level in labels.levels]
    absent = {*MISSING} if labels.origin in ("text", "quoted") else {""}
    # Codes such as 250.1 and 250.10 are one number, but two levels.
    spellings = Counter(
        {level.removesuffix(".0"): name for level, name in zip(labels.levels, names, strict=True)}.values()
    )
    names = [
        level.removesuffix(".0") if spellings[name] > 1 and not np.isnan(read_number(name)) else name
        for level, name in zip(labels.levels, names, strict=True)
    ]
    levels = tuple(name for name in dict.fromkeys(names) if name not in absent)
    origin = labels.origin
    if origin == "quoted" and any(np.isnan(read_number(name)) for name in names):
        origin = "text"
    return Labels(relevelled(labels.codes, names, levels), levels, origin)


def labelled(values: Values, names: Mapping[Any, str]) -> Values:
    """Values with their value labels. Where some lack one, labels are text among numbers."""
    labels, spelled = as_labels(values), {level_name(code): name.strip() for code, name in names.items()}
    present = labels.present()
    if not spelled.keys() & {*present}:
        return values
    texts = [spelled.get(level, level) for level in labels.levels]
    if not spelled.keys() >= {*present} or isinstance(values, Labels) or len({*texts}) < len(texts):
        return _tidy(Labels(labels.codes, tuple(texts)))
    stored = {name: read_number(code) for code, name in spelled.items() if not np.isnan(read_number(code))}
    levels = tuple(sorted(stored, key=stored.__getitem__))
    return Labels(relevelled(labels.codes, texts, levels), levels, "ordered", tuple(sorted(stored.values())))


def without(values: Values, codes: Collection[str]) -> Values:
    """Values in which these codes are missing."""
    if not codes:
        return values
    if not isinstance(values, Labels):
        return np.where(np.isin(values, [*map(read_number, codes)]), np.nan, values)
    meaning = meanings(values.levels)
    absent = {*map(meaning, codes)}
    kept = [meaning(level) not in absent for level in values.levels]
    levels = tuple(compress(values.levels, kept))
    codes_left = relevelled(values.codes, values.levels, levels)
    return Labels(codes_left, levels, values.origin, tuple(compress(values.stored, kept)))


def recoded(values: Values, recodes: Mapping[str, object]) -> Labels:
    """Other values stay as they are. If all end up as numerals, the column is a number."""
    labels = as_labels(values)
    meaning = meanings(labels.levels)
    exact = {level_name(old): str(new) for old, new in recodes.items()}
    near = {meaning(old): new for old, new in exact.items()}
    stored = dict(zip(labels.levels, map(numeral, labels.stored), strict=False))
    levels = (
        exact.get(level_name(level), near.get(meaning(level), exact.get(stored.get(level, level), level)))
        for level in labels.levels
    )
    return _tidy(Labels(labels.codes, tuple(levels)))


def concatenate(parts: Sequence[Values], name: str, infer: bool) -> Values:
    """One column from several files. If any holds text all become labels, and their use decides the rest."""
    if len(parts) == 1:
        return parts[0]
    if not (texts := [part for part in parts if isinstance(part, Labels)]):
        return np.concatenate(parts)  # type: ignore[arg-type]
    if any(part.stored for part in texts):
        parts = _with_shared_labels(parts, name, infer)
    origin: Any = "text" if len({part.origin for part in texts}) > 1 else texts[0].origin
    labels = (part if isinstance(part, Labels) else replace(as_labels(part), origin=origin) for part in parts)
    return stacked([*labels])


def _with_shared_labels(parts: Sequence[Values], name: str, infer: bool) -> list[Values]:
    """Bare codes take the value labels of the other files, if those agree on them."""
    books = [part for part in parts if isinstance(part, Labels) and part.stored]
    meaning = meanings([level for book in books for level in book.levels])
    spelled = {meaning(level): level for book in books[::-1] for level in book.levels}
    names = defaultdict[str, set[str]](set)
    for book in books:
        for code, level in zip(book.stored, book.levels, strict=True):
            names[numeral(code)].add(spelled[meaning(level)])
    agreed = {code: min(levels) for code, levels in names.items() if len(levels) == 1}

    def shared(at: int, part: Values) -> Values:
        labels = as_labels(part)
        if labels.stored:
            levels = tuple(spelled[meaning(level)] for level in labels.levels)
            return replace(labels, levels=levels) if len({*levels}) == len(levels) else part
        present = labels.present()
        if not present or any(np.isnan(read_number(level)) for level in present):
            return part
        if infer and (unknown := {*present} - agreed.keys()):
            rows = [np.zeros(len(missing(each)), bool) for each in parts]
            rows[at] = labels.map(unknown.__contains__) == 1
            code = labels.levels[labels.codes[rows[at].argmax()]]
            verdict = (
                f"label differently ({listing(sorted(names[code]))})"
                if code in names
                else "have no label for"
            )
            raise BadValue(
                np.concatenate(rows),
                f"{name!r} has the bare code {code}, which the other files {verdict}",
                "Give this file's codes their labels with recodes, under sites, or use value_labels=False.",
            )
        return labelled(
            np.where(labels.map(agreed.__contains__) == 1, labels.map(read_number), np.nan), agreed
        )

    return [*map(shared, range(len(parts)), parts)]


def harmonised(values: Values) -> Values:
    """Each level in its commonest spelling. Yes and no become numbers if they are mixed with 1 and 0."""
    if not isinstance(values, Labels) or values.origin != "text" or len(values.levels) > _IDENTIFIERS:
        return values
    meaning, counts = meanings(values.levels), np.bincount(values.codes + 1, minlength=len(values.levels) + 1)
    keys = [*map(meaning, values.levels)]
    if answers(values.levels) and not {*keys} <= {"yes", "no"} and not {*keys} <= {"t", "f"}:
        return as_numbers(values, "")
    commonest = {keys[code]: values.levels[code] for code in np.argsort(-counts[1:], kind="stable")[::-1]}
    names = [
        level if key[:1].isdigit() and not np.isnan(read_number(key)) else commonest[key]
        for level, key in zip(values.levels, keys, strict=True)
    ]
    # A dash among words is a gap, unless it stands against a plus.
    signs = len(commonest) < 3 or any("+" in key or key.startswith("pos") for key in keys)
    levels = tuple(name for name in dict.fromkeys(names) if signs or name not in DASHES)
    return Labels(relevelled(values.codes, names, levels), levels)
