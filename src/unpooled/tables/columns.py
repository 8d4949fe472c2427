"""A column of a pandas or polars frame as numbers or labels."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from unpooled.design.values import (
    EXACT_INTEGERS,
    Codes,
    Floats,
    Labels,
    Values,
    as_labels,
    level_name,
    read_number,
)
from unpooled.errors import DataError

# "None" is left out, since it is often a real level.
MISSING = ("", "NA", "N/A", "n/a", "na", "NaN", "nan", "NAN", "NULL", "null", "#N/A", "<NA>", ".", "?")


def convert(series: Any, name: str, untyped: bool, codes: Collection[str]) -> Values:
    """`untyped` marks text from a CSV file, whose numerals are numbers. `codes` also mean missing."""
    is_polars = type(series).__module__.startswith("polars")
    values = _from_polars(series, name, untyped) if is_polars else _from_pandas(series, name)
    if isinstance(values, Labels):
        return _tidy(values, codes)
    return np.where(np.isin(values, [*map(read_number, codes)]), np.nan, values) if codes else values


def _from_pandas(series: Any, name: str) -> Values:
    if series.dtype.name == "category":
        return _labels(series.cat.codes.to_numpy(), series.cat.categories, "ordered")
    if series.dtype.kind in "Mmc":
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
    if all(isinstance(level, bool | np.bool_) for level in levels):
        return np.asarray(np.array([*levels, np.nan], float)[codes])
    quoted = any(isinstance(level, str) for level in levels)
    return _labels(codes, levels, "quoted" if quoted else "text")


def _from_polars(series: Any, name: str, untyped: bool) -> Values:
    import polars as pl

    if series.dtype.is_temporal() or series.dtype.is_nested() or series.dtype in (pl.Binary, pl.Object):
        raise _unusable(name, series.dtype)
    if untyped or series.dtype.is_numeric() or series.dtype in (pl.Boolean, pl.Null):
        numbers = series.cast(pl.Float64, strict=False)
        if numbers.null_count() > series.null_count():
            series = series.str.strip_chars().replace(list(MISSING), None)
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
    return _labels(codes, levels, declared.get(series.dtype.base_type(), "text"))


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
    return Labels(codes.astype(np.intp), tuple(str(level).strip() for level in levels), origin)


def _tidy(labels: Labels, codes: Collection[str]) -> Labels:
    """Give each level its one spelling, and drop those that mean missing."""
    names = [level_name(level) for level in labels.levels]
    absent = {*codes, *(MISSING if labels.origin in ("text", "quoted") else [""])}
    # Codes such as 250.1 and 250.10 are one number, but two levels.
    spellings = Counter(level_name(each) for each in {level.removesuffix(".0") for level in labels.levels})
    names = [
        level.removesuffix(".0") if spellings[name] > 1 and not np.isnan(read_number(name)) else name
        for level, name in zip(labels.levels, names, strict=True)
    ]
    levels = tuple(name for name in dict.fromkeys(names) if level_name(name) not in absent)
    origin = labels.origin
    if origin == "quoted" and any(np.isnan(read_number(name)) for name in names):
        origin = "text"
    return Labels(_recode(labels.codes, names, levels), levels, origin)


def _recode(codes: Codes, old: Sequence[str], new: Sequence[str]) -> Codes:
    places = {level: place for place, level in enumerate(new)}
    return np.array([*(places.get(level, -1) for level in old), -1])[codes]


def recoded(values: Values, recodes: Mapping[str, object]) -> Labels:
    """Other values stay as they are. If all end up as numerals, the column is a number."""
    labels, new = as_labels(values), {level_name(old): str(each) for old, each in recodes.items()}
    return _tidy(
        Labels(labels.codes, tuple(new.get(level_name(level), level) for level in labels.levels)), ()
    )


def concatenate(parts: Sequence[Values]) -> Values:
    """One column from several files. If any holds text all become labels, and their use decides the rest."""
    origins = {part.origin for part in parts if isinstance(part, Labels)}
    if len(parts) == 1:
        return parts[0]
    if not origins:
        return np.concatenate([part for part in parts if not isinstance(part, Labels)])
    labels = [as_labels(part) for part in parts]
    levels = tuple(dict.fromkeys(level for part in labels for level in part.levels))
    codes = np.concatenate([_recode(part.codes, part.levels, levels) for part in labels])
    return Labels(codes, levels, origins.pop() if len(origins) == 1 else "text")
