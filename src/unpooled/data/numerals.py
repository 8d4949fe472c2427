"""Numbers as they are written in different places, and the spellings of missing."""

import re
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from unpooled.formula.values import BadValue, Labels

if TYPE_CHECKING:
    import polars as pl

# "None" and "unknown" are left out, since they are often real levels.
MISSING = (
    *("", "NA", "N/A", "n/a", "N/a", "na", "n.a.", "N.A.", "NaN", "nan", "NAN", "NULL", "null", "Null"),
    *("\\N", "<NA>", "NaT", ".", "?", "--", "#N/A", "#NULL!", "#DIV/0!", "#VALUE!", "#NUM!"),
)
DASHES = ("-", "\u2013", "\u2014")
_AMONG_NUMBERS = (*DASHES, "missing")

_FORM = r"^[+-]?(([1-9]\d{{0,2}}({group}\d{{3}})+|\d+)({mark}\d*)?|{mark}\d+)([eE][+-]?\d+)?$"
_WRITTEN = {".": _FORM.format(group=",", mark=r"\."), ",": _FORM.format(group=r"\.", mark=",")}
_GAPS = "[ '\u2019\u00a0\u2009\u202f]"
_SPACED = rf"^[+-]?[1-9]\d{{0,2}}({_GAPS}\d{{3}})+([.,]\d+)?$"
_POINT, _COMMA = map(re.compile, _WRITTEN.values())
_GROUPED = r"^[+-]?[1-9]\d{0,2}\.\d{3}$"
# Codes such as 434.9 and 250.01 look like decimals, but have no sign, no lone zero and no third decimal.
_NO_CODE = re.compile(r"-|0?\.|.*\.\d{3}")


def is_numeral(cell: str) -> bool:
    return bool(_POINT.match(cell.strip()) or _COMMA.match(cell.strip()))


def is_gap(cell: str) -> bool:
    """Whether a cell may be read as missing."""
    return cell in MISSING or cell.lower() in _AMONG_NUMBERS


def may_be_codes(numerals: Iterable[str]) -> bool:
    return not any(map(_NO_CODE.match, numerals))


def decimal_shown(cells: Iterable[str], separator: str) -> str | None:
    """The decimal mark that a file's first cells show. Between commas, 1,2 may well be a list."""
    marked = {cell.strip() for cell in cells if "," in cell or "." in cell}
    forms = {(bool(_POINT.match(cell)), bool(_COMMA.match(cell))) for cell in marked}
    point, comma = (True, False) in forms, (False, True) in forms
    if separator == ",":
        return None if comma and not point else "."
    if comma:
        return None if point else ","
    sure = any(_NO_CODE.match(cell) and _POINT.match(cell) and not _COMMA.match(cell) for cell in marked)
    return "." if sure else None


def has_decimal_points(sample: Collection[str], shown: str | None) -> bool:
    """Whether the points in a column's first numerals can't be marks of thousands."""
    pointed = [cell for cell in sample if "." in cell]
    return not all(map(_COMMA.match, pointed)) or (shown == "." and len(pointed) == len(sample))


def are_plain(cells: "pl.Series", declared: str | None, shown: str | None) -> bool:
    """Whether cells are numbers as they stand, with no point that may mark thousands."""
    if cells.dtype.is_float():
        return True
    if (declared or shown) == "," or cells.cast(float, strict=False).null_count() > cells.null_count():
        return False
    if declared or not (cells.str.len_bytes() > 4).any():
        return True
    pointed = cells.filter(cells.str.contains(".", literal=True))
    return pointed.is_empty() or not all(
        each.str.contains(_GROUPED).all() for each in (pointed[:50], pointed)
    )


def plain(cells: "pl.Series", name: str, declared: str | None, shown: str | None, infer: bool) -> "pl.Series":
    """Cells with their numerals as Python writes them. Unless it may `infer`, each cell is read alone."""
    cells = cells.str.strip_chars().replace(list(MISSING), None)
    text = cells.str.replace("^\u2212", "-")
    text = text.str.replace_all(_GAPS, "").zip_with(text.str.contains(_SPACED).fill_null(False), text)
    fits = {mark: text.str.contains(form).fill_null(False) for mark, form in _WRITTEN.items()}
    numeral, mark = fits["."] | fits[","], declared
    if infer:
        words = cells.filter(~numeral).drop_nulls()
        if 2 * numeral.sum() <= cells.count() - words.is_in(DASHES).sum():
            return cells
        if words.str.to_lowercase().is_in(_AMONG_NUMBERS).all():
            cells = cells.set(~numeral, None)
        mark = _mark(text, name, fits, declared, shown)
    if mark is None:
        return cells
    numbers = text.str.replace_all("," if mark == "." else ".", "", literal=True).str.replace(",", ".")
    return numbers.zip_with(fits[mark], cells)


def _mark(
    text: "pl.Series", name: str, fits: "dict[str, pl.Series]", declared: str | None, shown: str | None
) -> str:
    only_point, only_comma = fits["."] & ~fits[","], fits[","] & ~fits["."]
    commas, points = (
        (fits["."] | fits[","]) & text.str.contains(each, literal=True).fill_null(False) for each in ",."
    )

    def doubt(rows: "pl.Series", problem: str, cure: str) -> BadValue:
        mask = rows.to_numpy()
        return BadValue(mask, f"{name!r} {problem}", cure, Labels(mask - 1, (text.filter(rows)[0],)))

    if declared == ".":
        return "."
    if only_point.any() and only_comma.any():
        rarer = min(only_point, only_comma, key=lambda rows: rows.sum())
        if declared and not (points & fits[","]).any():
            return ","
        raise doubt(rarer, "mixes decimal points and commas", "Correct it, or set decimal=','.")
    if only_point.any() and (not commas.any() or (commas & only_point).any()):
        return "."
    if declared:
        return declared
    if only_comma.any() and (shown == "," or text.n_unique() > 20):
        return ","
    unclear = commas if commas.any() else points
    if not unclear.any():
        return shown or "."
    is_decimal = shown == ("," if commas.any() else ".") and not only_point.any()
    if is_decimal and not _look_grouped(text.filter(unclear), text.filter(fits["."] & ~unclear)):
        return shown or "."
    raise doubt(unclear, "can be read in two ways", "Name the decimal mark, with decimal=',' or decimal='.'.")


def _look_grouped(marked: "pl.Series", others: "pl.Series") -> bool:
    """Whoever writes 900 for 900.000 would write 2.89 for 2.890.

    So beside 900, that mark is for thousands.
    """
    whole = others.cast(float, strict=False).abs()
    whole = whole.filter(whole.is_between(1, 999) & ~others.str.contains(r"^-?9+$|^-1$"))
    if whole.is_empty():
        return False
    largest = marked.str.replace(",", ".").cast(float, strict=False).abs().max()
    return bool(marked.str.ends_with("0").any() or (whole / 10 > largest).any())
