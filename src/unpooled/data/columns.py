"""A column of a pandas or polars frame as numbers or labels."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from unpooled.data.dates import are_dates, typed
from unpooled.data.numerals import DASHES, MISSING, is_gap
from unpooled.data.precision import narrowed, narrowed_texts
from unpooled.errors import DataError, listing
from unpooled.formula.values import (
    EXACT_INTEGERS,
    PADDED,
    BadValue,
    Codes,
    Floats,
    Labels,
    Values,
    answers,
    as_labels,
    as_numbers,
    in_order,
    is_padded,
    level_name,
    meanings,
    missing,
    numeral,
    read_number,
    relevelled,
    stacked,
    unpadded,
)

_IDENTIFIERS = 10_000


def convert(series: Any, name: str, untyped: bool) -> Values:
    """`untyped` marks text from a file, whose numerals are numbers."""
    values = _from_polars(series, name, untyped) if _is_polars(series) else _from_pandas(series, name)
    if not isinstance(values, Labels):
        return narrowed(values)
    return values if values.origin == "date" else _tidy(values)


def is_polars_text(series: Any) -> bool:
    return _is_polars(series) and str(series.dtype) == "String"


def _is_polars(series: Any) -> bool:
    return type(series).__module__.startswith("polars")


def _from_pandas(series: Any, name: str) -> Values:
    if series.dtype.name == "category":
        levels = series.cat.categories
        levels = narrowed(levels.to_numpy(float)) if levels.dtype.kind == "f" else levels
        labels = _labels(series.cat.codes.to_numpy(), levels, "ordered")
        return replace(labels, disputed=not series.cat.ordered) if isinstance(labels, Labels) else labels
    if series.dtype.kind in "mc":
        raise _unusable(name, series.dtype)
    if series.dtype.kind in "biuf":
        numbers: Floats = series.to_numpy(dtype=float, na_value=np.nan)
        if series.dtype.kind in "bf" or not _too_long(numbers):
            return np.ascontiguousarray(numbers)
    if series.dtype.kind == "M":
        return _from_pandas_dates(series)
    codes, levels = series.factorize()
    if all(isinstance(level, bool | np.bool_ | float) for level in levels):
        return np.asarray(np.array([*levels, np.nan], float)[codes])
    quoted = any(isinstance(level, str) for level in levels)
    return _labels(codes, levels, "quoted" if quoted else "text")


def _from_pandas_dates(series: Any) -> Labels:
    if hasattr(series.dtype, "pyarrow_dtype"):
        import pyarrow

        series = pyarrow.array(series).to_pandas(date_as_object=False)
    if series.dt.tz is None:
        return typed(series.to_numpy())
    local = series.dt.tz_localize(None).to_numpy()
    return typed(local, (local - series.dt.tz_convert(None).to_numpy()) / np.timedelta64(1, "m"))


def _from_polars(series: Any, name: str, untyped: bool) -> Values:
    import polars as pl

    if series.dtype.is_nested() or series.dtype in (pl.Binary, pl.Object, pl.Duration):
        raise _unusable(name, series.dtype)
    if series.dtype == pl.Datetime and series.dtype.time_zone:
        local = series.dt.replace_time_zone(None).to_numpy()
        return typed(local, (local - series.to_numpy()) / np.timedelta64(1, "m"))
    if series.dtype in (pl.Date, pl.Datetime):
        return typed(series.to_numpy())
    if untyped or series.dtype.is_numeric() or series.dtype in (pl.Boolean, pl.Null):
        numbers = series.cast(pl.Float64, strict=False)
        array: Floats = numbers.to_numpy()
        if series.dtype.is_float():
            return array
        exact = numbers.null_count() == series.null_count() and not _too_long(array)
        if exact and not (untyped and _are_codes(series, numbers)):
            return array
    text = series.cast(pl.String)
    levels = series.dtype.categories if series.dtype == pl.Enum else text.drop_nulls().unique().sort()
    codes = text.cast(pl.Enum(levels)).to_physical().cast(pl.Int64).fill_null(-1).to_numpy()
    declared = {pl.Enum: "ordered", pl.Categorical: "category", pl.String: "text" if untyped else "quoted"}
    return _labels(codes, levels.to_list(), declared.get(series.dtype.base_type(), "text"))


def _are_codes(text: Any, numbers: Any) -> bool:
    """Whether a numeral has a leading zero, or a column that repeats its values spells one in two ways."""
    if text.filter(text.str.starts_with("0")).str.contains(f"^{PADDED}$").any():
        return True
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
    labels = replace(labels, levels=tuple(narrowed_texts(labels.levels)))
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
    return Labels(relevelled(labels.codes, names, levels), levels, origin, disputed=labels.disputed)


def labelled(values: Values, names: Mapping[Any, str]) -> Values:
    """Values with their value labels, in the order of their codes. Where some lack one, they are a scale."""
    labels, spelled = as_labels(values), {level_name(code): name.strip() for code, name in names.items()}
    present = {*labels.present()}
    if not spelled.keys() & present:
        return values
    is_whole, is_number = spelled.keys() >= present, not isinstance(values, Labels)
    # Stata and SAS also label their kinds of missing, by letters.
    codes = [code for code in {*spelled, *present} if not (is_number and np.isnan(read_number(code)))]
    book = {code: spelled.get(code, code) for code in in_order(codes)}
    if not (is_whole and is_number):
        book = {code: level for code, level in book.items() if code in present and level not in MISSING}
    levels = tuple(dict.fromkeys(book.values()))
    stored = {level: read_number(code) for code, level in book.items()}
    has_codes = is_number and len({book[code] for code in present & book.keys()}) == len(
        present & book.keys()
    )
    stored |= {book[code]: read_number(code) for code in present & book.keys()}
    return Labels(
        relevelled(labels.codes, [book.get(code, "") for code in labels.levels], levels),
        levels,
        "ordered" if is_whole else "scale",
        tuple(stored.values()) if has_codes else (),
    )


def restored(values: Values, series: Any, spellings: Sequence[str]) -> Labels:
    """Values whose gaps are levels again, where the series has one of these spellings."""
    cells = series.cast(str).fill_null("") if _is_polars(series) else series.astype("string").fillna("")
    texts, labels = np.char.strip(np.array(cells.to_list(), str)), as_labels(values)
    codes = labels.codes.copy()
    for code, spelling in enumerate(spellings, len(labels.levels)):
        codes[(labels.codes < 0) & (texts == spelling)] = code
    return replace(labels, codes=codes, levels=(*labels.levels, *spellings))


def without(values: Values, codes: Collection[str]) -> Values:
    """Values in which these codes are missing. The code 99 also means 099, but 099 means only itself."""
    if not codes:
        return values
    if not isinstance(values, Labels):
        numbers = np.array([read_number(code) for code in codes if not is_padded(code)], float)
        return np.where(np.isin(values, narrowed(numbers)), np.nan, values)
    if values.origin == "date":
        return replace(values, codes=np.where(values.map({*codes}.__contains__) == 1, -1, values.codes))
    meaning = meanings(values.levels)
    absent = {*map(meaning, narrowed_texts(codes))}
    kept = [meaning(level) not in absent and unpadded(level) not in absent for level in values.levels]
    levels = tuple(compress(values.levels, kept))
    codes_left = relevelled(values.codes, values.levels, levels)
    return Labels(codes_left, levels, values.origin, tuple(compress(values.stored, kept)))


def recoded(values: Values, recodes: Mapping[str, object]) -> Labels:
    """Other values stay, and so does a declared order. If all end up as numerals, the column is a number."""
    labels = as_labels(values)
    meaning = meanings([level for level in labels.levels if not is_gap(level)])
    olds = map(level_name, narrowed_texts(recodes))
    exact = {old: str(new).strip() for old, new in zip(olds, recodes.values(), strict=True)}
    exact = {old: "" if new in MISSING else new for old, new in exact.items()}
    near = {meaning(old): new for old, new in exact.items()}
    stored = dict(zip(labels.levels, map(numeral, labels.stored), strict=False))
    names = tuple(
        exact.get(
            level_name(level), near.get(meaning(level), exact.get(stored.get(level, unpadded(level)), level))
        )
        for level in labels.levels
    )
    if not isinstance(values, Labels) or labels.origin != "ordered":
        return _tidy(Labels(labels.codes, names))
    result = _tidy(Labels(labels.codes, names, "ordered", disputed=labels.disputed))
    present = result.present()
    numerals = {level for level in present if not np.isnan(read_number(level))}
    if numerals and (len(numerals) == len(present) or answers(present)):
        return Labels(relevelled(result.codes, result.levels, present), tuple(present))
    # A word that is left among new numbers may have been overlooked, so only C() takes them for levels.
    is_scale = numerals if values.origin == "scale" else numerals & {*map(level_name, exact.values())}
    codes = [*zip(map(level_name, names), labels.stored or labels.ranks, strict=False)]
    ranks = dict(reversed(codes))  # Merged levels take the place of their first.
    last = max(ranks.values(), default=0) + 1
    return replace(
        result,
        origin="scale" if is_scale else "ordered",
        ranks=tuple(ranks.get(level, last) for level in result.levels if ranks),
    )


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
    is_scale = any(book.origin == "scale" for book in books)

    def shared(at: int, part: Values) -> Values:
        labels = as_labels(part)
        if labels.stored:
            levels = tuple(spelled[meaning(level)] for level in labels.levels)
            return replace(labels, levels=levels) if len({*levels}) == len(levels) else part
        present = labels.present()
        if not present or any(np.isnan(read_number(level)) for level in present):
            return part
        if is_scale and {*present} & names.keys() <= agreed.keys():
            return labelled(labels.map(read_number), {code: code for code in present} | agreed)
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
    are_words = {*keys} <= {"yes", "no"} or {*keys} <= {"t", "f"}
    if answers(values.levels) and not are_words and not any(map(is_padded, values.levels)):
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
