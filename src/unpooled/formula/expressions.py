"""Expressions as trees over a closed list of operations, and their evaluation."""

import math
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, TypeAlias

import msgspec
import numpy as np

from unpooled.errors import InputError
from unpooled.formula.calendar import days_between, year_of
from unpooled.formula.values import (
    BadValue,
    Floats,
    Labels,
    Values,
    answers,
    as_labels,
    as_numbers,
    as_operand,
    folded,
    has_two_numberings,
    is_padded,
    level_name,
    meanings,
    missing,
    numeral,
    read_answer,
    read_number,
    stacked,
    two_numberings,
)

SITE = "SITE"
# Fields that Python knows by another name than messages, hashes and stored files do.
_ON_THE_WIRE = {
    "row_filter": "sample",
    "target_site": "bystander",
    "weight_model": "weigher",
    "incomplete": "unknowns",
    "client_sampling": "turnout",
    "subgroup_basis": "lens",
    "bread_gradient": "toward",
    "grid": "axis",
    "site_bread": "home_bread",
}


class Record(
    msgspec.Struct,
    rename=_ON_THE_WIRE,
    frozen=True,
    cache_hash=True,
    tag=True,
    omit_defaults=True,
    forbid_unknown_fields=True,
):
    """Immutable data that may cross to a site.

    A field at its default is not sent, and a site refuses one that it does not know. So a new optional field
    works with older sites until it is used, and is never ignored.
    """


class Column(Record, frozen=True):
    name: str

    def __str__(self) -> str:
        return self.name


class Constant(Record, frozen=True):
    value: float | str

    def __str__(self) -> str:
        return repr(self.value) if isinstance(self.value, str) else numeral(self.value)


class Call(Record, frozen=True):
    """An operation on some expressions.

    `fitted` holds the numbers that the federation agreed for it: a centre and a scale, or for "arm" the
    number of the arm that each of the treatment's `levels` belongs to.
    """

    operation: str
    arguments: tuple["Expression", ...]
    fitted: tuple[float, ...] = ()
    levels: tuple[str, ...] = ()

    def __str__(self) -> str:
        if self.operation in REQUIREMENTS:
            return str(self.arguments[0])
        if self.operation in (*FUNCTIONS, *_WORDS) or len(self.arguments) == 1:
            return f"{self.operation}({', '.join(map(str, self.arguments))})"
        return "(" + f" {self.operation} ".join(map(str, self.arguments)) + ")"


Expression: TypeAlias = Column | Constant | Call

FUNCTIONS: dict[str, np.ufunc] = {
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
    "exp": np.exp,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "minimum": np.minimum,
    "maximum": np.maximum,
}
_ARITHMETIC: dict[str, np.ufunc] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "//": np.floor_divide,
    "%": np.mod,
    "**": np.power,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    **FUNCTIONS,
}
STANDARDISERS = ("center", "scale")
_WORDS = ("ifelse", "coalesce", "days", "cut", "cut_left")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d.*")

# What a role asks of its values: the test, its wording and the cure.
REQUIREMENTS: dict[str, tuple[Callable[[Floats], Any], str, str]] = {
    "number": (np.isfinite, "a finite number", "Correct it, or declare it with missing_codes."),
    "condition": (
        lambda x: (x == 0) | (x == 1),
        "true or false",
        "Compare it with a value, as in I({name} == 2).",
    ),
    "proportion": (
        lambda x: (x >= 0) & (x <= 1),
        "between 0 and 1",
        "Declare unknown values with missing_codes, or name the event, as in I({name} == 2).",
    ),
    "chance": (lambda x: (x >= 0) & (x <= 1), "a probability", "Correct it."),
    "nonnegative": (lambda x: x >= 0, "zero or more", "Declare unknown values with missing_codes."),
    "positive": (lambda x: x > 0, "above zero", "Leave those rows out with where, or with missing_codes."),
}
_TREATMENT_CURE = (
    "The treatment must be binary. If it has two levels, name the treated one with treated=. "
    "For more arms, name the control with control=. "
    "If it has more, keep two with where, or declare unknown values with missing_codes."
)
REQUIREMENTS["treatment"] = (REQUIREMENTS["condition"][0], "0/1, true/false or yes/no", _TREATMENT_CURE)


def call(operation: str, *arguments: Expression) -> Call:
    return Call(operation, arguments)


def count_arms(arm: Expression) -> int:
    """How many arms an expression numbers, from 0 for the control. A plain 0/1 treatment has two."""
    return len({*arm.fitted}) if isinstance(arm, Call) and arm.operation == "arm" else 2


def is_standardiser(expression: Expression) -> bool:
    return isinstance(expression, Call) and expression.operation in STANDARDISERS


def is_fixed(expression: Expression) -> bool:
    """Whether a site can work it out before the federation has agreed any centre or scale."""
    return not any(map(is_standardiser, walk(expression)))


def walk(expression: Expression) -> Iterator[Expression]:
    """An expression and every expression inside it."""
    yield expression
    if isinstance(expression, Call):
        for argument in expression.arguments:
            yield from walk(argument)


def columns_in(*expressions: Expression | None) -> tuple[str, ...]:
    parts = (part for each in expressions if each is not None for part in walk(each))
    return tuple(dict.fromkeys(part.name for part in parts if isinstance(part, Column)))


@lru_cache(maxsize=256)
def text_comparisons(*expressions: Expression | None) -> tuple[Call, ...]:
    """Comparisons with a text, which match nothing if the text is misspelt."""
    parts = (part for each in expressions if each is not None for part in walk(each))
    return tuple(
        part
        for part in dict.fromkeys(parts)
        if isinstance(part, Call) and part.operation == "=="
        if any(isinstance(side, Constant) and isinstance(side.value, str) for side in part.arguments)
    )


def coded_in(expression: Expression, column: Callable[[str], Values | None]) -> Iterator[tuple[str, Labels]]:
    """The columns with value labels whose codes an expression uses. An outcome's yes and no need none."""
    for part in walk(expression):
        if not isinstance(part, Call):
            continue
        operation, arguments = part.operation, part.arguments
        if operation == "==" and not any(isinstance(getattr(each, "value", ""), float) for each in arguments):
            continue
        is_role = operation in (*REQUIREMENTS, "not", "and", "or", "ifelse")
        if not (is_role or operation in (*_ARITHMETIC, *STANDARDISERS, "==", "cut", "cut_left")):
            continue
        for argument in arguments[:1] if operation == "ifelse" else arguments:
            values = column(argument.name) if isinstance(argument, Column) else None
            if isinstance(values, Labels) and values.stored and not (is_role and answers(values.levels)):
                yield str(argument), values


def as_written(expression: Expression) -> Expression:
    """An expression without the centres and scales that were fitted for it."""
    if isinstance(expression, Call):
        return Call(expression.operation, tuple(map(as_written, expression.arguments)))
    return expression


def evaluate(expression: Expression, column: Callable[[str], Values], size: int) -> Values:
    """An expression's value in each of `size` rows. Missing stays missing, unless logic settles it anyway."""

    def value(node: Expression) -> Values:
        match node:
            case Column(name):
                return column(name)
            case Constant(str(text)):
                return Labels(np.zeros(size, np.intp), (level_name(text),))
            case Constant(float(number)):
                return np.full(size, number)
            case Call("C", (argument,)):
                return as_labels(value(argument))
            case Call("==", (left, Constant(constant))) | Call("==", (Constant(constant), left)):
                return _equals_constant(value(left), constant, str(left))
            case Call("==", (left, right)):
                return _equals(value(left), value(right), str(left), str(right))
            case Call(operation, (argument,)) if operation in REQUIREMENTS:
                return _require(operation, value(argument), str(argument))
            case Call("not", (argument,)):
                return 1 - truth(argument)
            case Call("and" | "or" as operation, arguments):
                truths = np.array([truth(argument) for argument in arguments])
                deciding = float(operation == "or")
                return np.where((truths == deciding).any(axis=0), deciding, truths.max(axis=0))
            case Call("center" | "scale", (argument,), (centre, scale)):
                return (numbers(argument) - centre) / scale
            case Call("arm", (argument,), arms, levels) if len(arms) == len(levels):
                arm_of = dict(zip(levels, arms, strict=True))
                return as_labels(value(argument)).map(lambda level: arm_of.get(level, np.nan))
            case Call("missing", (argument,)):
                return missing(value(argument)).astype(float)
            case Call("ifelse", (condition, yes, no)):
                return _choose(truth(condition), value(yes), value(no))
            case Call("coalesce", (first, second)):
                preferred = value(first)
                return _choose(np.where(missing(preferred), 0.0, 1.0), preferred, value(second))
            case Call("days", (start, end)):
                return days_between(value(start), value(end), str(start), str(end))
            case Call("year", (argument,)):
                return year_of(value(argument), str(argument))
            case Call("cut" | "cut_left" as operation, (argument, *rest)) if _are_bands(rest):
                return _bands(numbers(argument), rest, operation == "cut")
            case Call(operation, arguments) if operation in _ARITHMETIC:
                given = [value(argument) for argument in arguments]
                if operation[0] in "<>" and any(map(_is_date, arguments, given)):
                    inputs = [np.zeros(size), days_between(given[0], given[1], *map(str, arguments))]
                else:
                    inputs = [*map(as_operand, given, map(str, arguments))]
                return np.where(np.isnan(inputs).any(axis=0), np.nan, _ARITHMETIC[operation](*inputs))
        raise InputError(f"{node} is not an operation that a site can evaluate.")

    def numbers(node: Expression) -> Floats:
        return as_operand(value(node), str(node))

    def truth(node: Expression) -> Floats:
        return _require("condition", value(node), str(node))

    with np.errstate(all="ignore"):
        return value(expression)


def _is_date(node: Expression, values: Values) -> bool:
    written = isinstance(node, Constant) and _ISO_DATE.fullmatch(str(node.value))
    return bool(written) or (isinstance(values, Labels) and values.origin == "date")


def _choose(condition: Floats, yes: Values, no: Values) -> Values:
    if not isinstance(yes, Labels) and not isinstance(no, Labels):
        return np.where(np.isnan(condition), np.nan, np.where(condition == 1, yes, no))
    both = stacked([each if isinstance(each, Labels) else as_labels(each) for each in (yes, no)])
    codes = np.where(condition == 1, *np.split(both.codes, 2))
    origin = both.origin if both.origin in ("date", "ordered") else "text"
    return Labels(np.where(np.isnan(condition), -1, codes), both.levels, origin)


def _are_bands(parts: list[Expression]) -> bool:
    """Edges, and then one name more."""
    kinds = [type(part.value) if isinstance(part, Constant) else None for part in parts]
    return kinds == [float] * (len(parts) // 2) + [str] * (len(parts) // 2 + 1)


def _bands(numbers: Floats, parts: list[Any], right: bool) -> Labels:
    values, count = [part.value for part in parts], len(parts) // 2
    codes = np.searchsorted(values[:count], numbers, "left" if right else "right")
    return Labels(np.where(np.isnan(numbers), -1, codes), tuple(values[count:]), "ordered")


def _require(role: str, values: Values, name: str) -> Floats:
    test, wording, cure = REQUIREMENTS[role]
    problem = f"{name!r} must be {wording}, but has other values"
    try:
        numbers = as_numbers(values, name)
    except BadValue as bad:
        if role != "treatment":
            raise
        raise BadValue(bad.rows, problem, cure, values) from None
    wrong = ~test(numbers) & ~np.isnan(numbers)
    if wrong.any():
        raise BadValue(wrong, problem, cure.format(name=name), numbers)
    return numbers


def _equals_constant(values: Values, constant: float | str, name: str) -> Floats:
    level = level_name(constant)
    if not isinstance(values, Labels):
        return np.where(np.isnan(values), np.nan, (values == read_answer(level)) & (not is_padded(level)))
    if values.origin == "date" and _ISO_DATE.fullmatch(level):
        return _equals(values, Labels(np.zeros_like(values.codes), (level,), "date"), name, level)
    if not isinstance(constant, str) and values.stored:
        by_code = [code == constant for code in values.stored]
        by_label = [read_answer(each) == constant for each in values.levels]
        doubtful = np.isnan(values.stored).any() or (any(by_label) and by_label != by_code)
        if doubtful and has_two_numberings(values) and not missing(values).all():
            raise two_numberings(values, name)
        return np.array([*by_code, np.nan])[values.codes]
    if not isinstance(constant, str) and all(math.isnan(read_number(each)) for each in values.levels):
        return _equals_constant(as_numbers(values, name), constant, name)
    if not isinstance(constant, str):
        return values.map(lambda each: read_number(each) == constant)
    if constant in values.levels and not math.isnan(read_number(level)):
        return values.map(lambda each: each == constant)
    meaning = meanings(values.levels)
    matches = values.map(lambda each: meaning(each) == meaning(level))
    twins = values.map(lambda each: level_name(each) != level and folded(each) == folded(level)) == 1
    if twins.any() and not (matches == 1).any():
        problem = f"{name!r} is compared with {level!r}, but has it in another letter case or spacing"
        raise BadValue(twins, problem, "Spell it one way, with recodes.", values)
    return matches


def _equals(left: Values, right: Values, *names: str) -> Floats:
    unknown = missing(left) | missing(right)
    texts = [side for side in (left, right) if isinstance(side, Labels)]
    if [side.origin for side in texts] == ["date", "date"]:
        return np.where(unknown, np.nan, days_between(left, right, *names) == 0)
    if len(texts) == 1 and (texts[0].stored or answers(texts[0].levels)):
        left, right = map(as_operand, (left, right), names)
    elif len(texts) == 1:
        left, right = (side.map(read_number) if isinstance(side, Labels) else side for side in (left, right))
    if isinstance(left, Labels) and isinstance(right, Labels):
        codes = {level: code for code, level in enumerate(right.levels)}
        return np.where(unknown, np.nan, left.map(lambda level: codes.get(level, -2)) == right.codes)
    return np.where(unknown, np.nan, left == right)
