"""Model formulas to terms. `wilkinson` expands the operators, and this reads each variable and its basis."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from unpooled.errors import InputError
from unpooled.formula.expressions import Column, Expression, call
from unpooled.formula.parsing import (
    check_functions,
    check_text,
    convert,
    function_name,
    parse_variable,
    syntax_tree,
)
from unpooled.formula.values import level_name
from unpooled.formula.wilkinson import Term, expand

MAX_DEGREE = 10
_ARGUMENTS = {
    "C": ("contrasts", "levels"),
    "bs": ("df", "knots", "degree", "include_intercept", "lower_bound", "upper_bound"),
    "cr": ("df", "knots", "lower_bound", "upper_bound"),
    "poly": ("degree", "raw"),
}


@dataclass(frozen=True)
class Variable:
    """A variable of a formula as the user wrote it, before the sites agree on its levels or knots.

    `label` names its coefficients. `basis` is "C", "bs", "cr", "poly", or "" for a plain column or
    expression. The other fields are that basis's options.
    """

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
    """The distinct variables, in order of first appearance."""
    return list(dict.fromkeys(variable for terms in formulas for term in terms for variable in term))


def written(terms: Terms) -> str:
    """The terms as the right side of a formula, with the intercept left implicit."""
    return " + ".join(":".join(variable.label for variable in term) for term in terms if term) or "1"


def parse_regression(formula: str) -> tuple[Variable, Terms]:
    """The outcome and the terms of "y ~ a + b". The outcome may be a category, C(y) or C(y, levels=[...]).

    >>> outcome, terms = parse_regression("C(pain, levels=['mild', 'severe']) ~ age * sex")
    >>> outcome.levels, written(terms)
    (('mild', 'severe'), 'age + sex + age:sex')
    """
    left, right = _split(check_text(formula, "The formula"))
    if left is None or len(left) != 1 or len(left[0]) != 1:
        raise _no_outcome(formula)
    outcome = left[0][0]
    if outcome.basis not in ("", "C") or outcome.reference is not None:
        raise _no_outcome(formula)
    if not right:
        raise InputError(f"The formula {formula!r} has no terms.")
    return outcome, right


def parse_formula(formula: str) -> tuple[Expression, Terms]:
    """The outcome and the terms of "y ~ a + b", for a model whose outcome is a number."""
    outcome, terms = parse_regression(formula)
    if outcome.basis:
        raise _no_outcome(formula)
    return outcome.expression, terms


def _no_outcome(formula: str) -> InputError:
    return InputError(f"The formula needs one outcome before a ~, as in 'y ~ a + b', not {formula!r}.")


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
    """The terms before the ~, if there are any, and those after it."""
    check_functions(text)
    left, right = expand(text)
    return None if left is None else _terms(left), _terms(right)


def _terms(terms: list[Term]) -> Terms:
    factors = dict.fromkeys(factor for term in terms for factor in term)
    variables = {
        text: Variable(text, Column(text)) if kind == "name" else _variable(text) for kind, text in factors
    }
    return tuple(tuple(variables[factor.text] for factor in term) for term in terms)


def _variable(text: str) -> Variable:
    """Read code such as log(x), a category C(x, ...), or a spline or polynomial basis with its options."""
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
    """The reference level in Treatment('a')."""
    if isinstance(node, ast.Call) and function_name(node) in ("Treatment", "contr.treatment"):
        for value in [*node.args, *(keyword.value for keyword in node.keywords)]:
            return level_name(ast.literal_eval(value))
    raise ValueError("the only contrast is a reference level, as in C(x, Treatment('a'))")


def _curve(text: str, expression: Expression, basis: str, options: dict[str, Any]) -> Variable:
    """A spline or polynomial variable, with its options checked."""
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
