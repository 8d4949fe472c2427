"""Formulas to terms. formulaic would evaluate any Python, so it only splits the text."""

import ast
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from unpooled.design.expressions import Column, Expression, call
from unpooled.design.matrices import MAX_COLUMNS
from unpooled.design.parsing import (
    check_functions,
    check_text,
    convert,
    function_name,
    parse_variable,
    syntax_tree,
)
from unpooled.design.values import level_name
from unpooled.errors import InputError

MAX_DEGREE = 10
_ARGUMENTS = {
    "C": ("contrasts", "levels"),
    "bs": ("df", "knots", "degree", "include_intercept", "lower_bound", "upper_bound"),
    "cr": ("df", "knots", "lower_bound", "upper_bound"),
    "poly": ("degree", "raw"),
}
_SUMMAND = re.compile(r"[A-Za-z_]\w*(\([A-Za-z_]\w*\))?", re.ASCII)


@dataclass(frozen=True)
class Variable:
    """A factor of a term as the user wrote it, before the sites agree its levels or knots."""

    label: str
    expression: Expression
    basis: str = ""
    degree: int = 3
    df: int | None = None
    knots: tuple[float, ...] | None = None
    bounds: tuple[float | None, float | None] = (None, None)
    raw: bool = False
    levels: tuple[str, ...] | None = None
    reference: str | None = None


Terms = tuple[tuple[Variable, ...], ...]
"""Each term is a product of variables. The empty product is the intercept."""


def variables_in(*formulas: Terms) -> list[Variable]:
    return list(dict.fromkeys(variable for terms in formulas for term in terms for variable in term))


def written(terms: Terms) -> str:
    return " + ".join(":".join(variable.label for variable in term) for term in terms if term) or "1"


def parse_formula(formula: str) -> tuple[Expression, Terms]:
    """The outcome and the terms of "y ~ a + b"."""
    left, right = _split(check_text(formula, "The formula"))
    if left is None or len(left) != 1 or len(left[0]) != 1 or left[0][0].basis:
        raise InputError(f"The formula needs one outcome before a ~, as in 'y ~ a + b', not {formula!r}.")
    if not right:
        raise InputError(f"The formula {formula!r} has no terms.")
    return left[0][0].expression, right


def parse_covariates(covariates: str | Iterable[str] | None) -> Terms:
    """The terms of a formula's right side or of a list of names, with an intercept."""
    if covariates is None or (isinstance(covariates, str) and not covariates.strip()):
        return ((),)
    if isinstance(covariates, str):
        left, terms = _split(check_text(covariates, "covariates"))
        if left is not None:
            raise InputError(f"covariates is the right side of a formula, with no ~, not {covariates!r}.")
    elif isinstance(covariates, Iterable):
        terms = tuple((_listed(name),) for name in covariates)
    else:
        raise InputError(f"covariates must be a formula's right side or a list of names, not {covariates!r}.")
    return tuple(dict.fromkeys(((), *terms)))


def _listed(name: str) -> Variable:
    name = check_text(name, "A covariate")
    if name.startswith(tuple(f"{basis}(" for basis in _ARGUMENTS)):
        return _variable(name)
    return Variable(name, parse_variable(name, "A covariate"))


@lru_cache(maxsize=256)
def _split(text: str) -> tuple[Terms | None, Terms]:
    check_functions(text)
    _check_expansion(text)
    return _split_sum(text) or _split_any(text)


def _split_sum(text: str) -> tuple[Terms | None, Terms] | None:
    """Most formulas only add names and calls such as C(x). They need not wait for formulaic's imports."""
    left, tilde, right = text.rpartition("~")
    outcome, summands = left.strip(" "), [each.strip(" ") for each in right.split("+")]
    if not all(map(_SUMMAND.fullmatch, [outcome, *summands] if tilde else summands)):
        return None

    def term(summand: str) -> tuple[Variable]:
        return (_variable(summand) if "(" in summand else Variable(summand, Column(summand)),)

    return (term(outcome),) if tilde else None, ((), *map(term, dict.fromkeys(summands)))


def _split_any(text: str) -> tuple[Terms | None, Terms]:
    from formulaic import Formula
    from formulaic.errors import FormulaicError
    from formulaic.parser import DefaultFormulaParser

    parser = DefaultFormulaParser(feature_flags={"twosided"})
    try:
        _check_tree(parser.get_ast(text))
        parsed: Any = Formula(text, _parser=parser)
    except InputError:
        raise
    except (FormulaicError, SyntaxError, ValueError, RecursionError, MemoryError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(
            f"Can't read the formula {text[:200]!r}: {reason} Join terms with +, and put arithmetic in I()."
        ) from None
    if hasattr(parsed, "lhs"):
        return _terms(parsed.lhs), _terms(parsed.rhs)
    return None, _terms(parsed)


def _check_tree(tree: Any) -> None:
    """Refuse what formulaic would silently take for less than was written, and the dot."""
    kinds: dict[str, Any] = {}

    def variables(node: Any) -> set[str]:
        if not hasattr(node, "operator"):
            if kinds.setdefault(node.token, node.kind) != node.kind:
                raise InputError(f"The column {node.token!r} has the name of another term. Use renames.")
            return set() if node.kind.value == "value" else {node.token}
        symbol, sides = node.operator.symbol, [*map(variables, node.args)]
        if symbol == ".":
            raise InputError("A formula can't use a dot for all other columns. Name them, as in a + b.")
        for side, argument in enumerate(node.args):
            squared = symbol in ("**", "^") or (symbol in ("*", ":", "/") and sides[side] <= sides[1 - side])
            if squared and sides[side] and not hasattr(argument, "operator"):
                raise InputError(
                    f"The formula multiplies {argument.token!r} by itself, but there x**2, x^2, x*x and x:x "
                    "would all mean x alone. For a square, write I(x**2)."
                )
        return set().union(*sides)

    if tree is not None:
        variables(tree)


def _check_expansion(text: str) -> None:
    """Refuse a formula that would expand past the limit, before the time is spent on expanding it."""
    calls = re.compile(r"""`[^`]*`|'[^']*'|"[^"]*"|\{[^{}]*\}|[\w.]+\([^()]*\)""")
    groups = re.compile(r"([\w.]*)\(([^()]*)\)")

    def count(flat: str) -> float:
        total = 0.0
        for summand in re.split(r"[-+~]", flat):
            product = 1.0
            for operator, part in re.findall(r"(^|[*:/])((?:[^*:/]|\*\*)+)", summand):
                match = re.match(r"\s*(?:#([\d.]+))?[^*^]*(?:(?:\*\*|\^)\s*(\d+))?", part)
                size, power = (float(group or 1) for group in match.groups()) if match else (1.0, 1.0)
                size = max(size ** min(power, 20), power)
                product = (product + 1) * (size + 1) - 1 if operator == "*" else product * size
            total += product
        if total > 50 * MAX_COLUMNS:
            raise InputError(f"The formula expands to more than the limit of {MAX_COLUMNS:,} columns.")
        return total

    flat = calls.sub("x", text)
    while groups.search(flat):
        flat = groups.sub(lambda match: "x" if match[1] else f"#{count(match[2]):.0f}", flat)
    count(flat)


def _terms(terms: Any) -> Terms:
    def variable(factor: Any) -> Variable:
        if factor.eval_method.value == "literal":
            raise InputError(f"A formula can't use {factor.expr} outside I(). Write I(2 * x), not 2:x.")
        if factor.eval_method.value == "lookup":
            return Variable(factor.expr, Column(factor.expr))
        return _variable(factor.expr)

    return tuple(() if str(term) == "1" else tuple(map(variable, term.factors)) for term in terms)


def _variable(text: str) -> Variable:
    node = syntax_tree(text)
    basis = function_name(node)
    if basis not in _ARGUMENTS or not isinstance(node, ast.Call) or not node.args:
        return Variable(text, convert(node))
    expression = convert(node.args[0])
    names = _ARGUMENTS[basis]
    try:
        given = dict(zip(names[: len(node.args) - 1], node.args[1:], strict=True))
        given |= {str(keyword.arg): keyword.value for keyword in node.keywords}
        if unknown := given.keys() - {*names} | given.keys() & {"include_intercept"}:
            raise ValueError(f"it takes no {unknown.pop()}")
        reference = _reference(given.pop("contrasts")) if "contrasts" in given else None
        options = {name: ast.literal_eval(value) for name, value in given.items()}
        if basis != "C":
            return _curve(text, expression, basis, options)
        levels = tuple(dict.fromkeys(map(level_name, options["levels"]))) if "levels" in options else None
        return Variable(text, call("C", expression), basis, levels=levels, reference=reference)
    except (ValueError, TypeError, OverflowError) as error:
        reason = "its options must be plain numbers, text or lists" if "malformed" in str(error) else error
        raise InputError(f"Can't use {text!r}: {reason}.") from None


def _reference(node: ast.expr) -> str:
    if isinstance(node, ast.Call) and function_name(node) in ("Treatment", "contr.treatment"):
        for value in [*node.args, *(keyword.value for keyword in node.keywords)]:
            return level_name(ast.literal_eval(value))
    raise ValueError("the only contrast is a reference level, as in C(x, Treatment('a'))")


def _curve(text: str, expression: Expression, basis: str, options: dict[str, Any]) -> Variable:
    degree, df = options.get("degree", 1 if basis == "poly" else 3), options.get("df")
    if not isinstance(degree, int) or not 1 <= degree <= MAX_DEGREE:
        raise ValueError(f"degree must be a whole number from 1 to {MAX_DEGREE}")
    if df is not None and (not isinstance(df, int) or not degree <= df <= 100 or "knots" in options):
        raise ValueError(f"df must be a whole number from {degree} to 100, and can't go with knots")
    if basis == "cr" and df is None and "knots" not in options:
        raise ValueError("it needs df or knots")
    knots = tuple(sorted(set(map(float, options["knots"])))) if "knots" in options else None
    low, high = (float(options[name]) if name in options else None for name in ("lower_bound", "upper_bound"))
    return Variable(
        text,
        call("number", expression),
        basis,
        degree,
        df,
        knots,
        (low, high),
        "raw" in options and bool(options["raw"]),
    )
