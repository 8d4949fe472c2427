"""The formula parser against formulaic, whose order of terms and whose labels it must keep."""

import re
import time

import pytest
from formulaic import Formula
from hypothesis import given, settings
from hypothesis import strategies as st

from unpooled import InputError
from unpooled.formula.expressions import Column, Constant, call
from unpooled.formula.formulas import parse_covariates, parse_formula, parse_regression, written
from unpooled.formula.matrices import MAX_COLUMNS

FACTORS = [
    *["a", "B_2", "_c", "d.e", "2f", "é", "class", "None", "SITE", "C", "`body mass`", "`a:b`", "`0`"],
    *["C(a)", 'C( g,Treatment("x") )', "C(g,levels=[2,1])", "log( B_2 )", "np.log(a)", "bs(a,df=4)"],
    *["I(a**2)", "I((a+b)/1e3)", "I(a in {1,2})", "{a*b}", "I(`body mass`/2)", "I(`dose (mg)`+`a-b`)"],
]
spaces = st.sampled_from(["", " ", "  ", "\n"])


def joined(*parts):
    return st.tuples(*(st.just(part) if isinstance(part, str) else part for part in parts)).map("".join)


def grown(parts):
    operators = st.sampled_from(["+", "+", "+", "-", "+ -", "*", ":", "/", "%in%"])
    powers = st.sampled_from(["**1", "**2", " ^ 2", "**(3)"])
    return st.one_of(
        joined(parts, spaces, operators, spaces, parts),
        joined("(", parts, ")", spaces, operators, spaces, "(", parts, ")"),
        joined("(", parts, " + ", parts, ")", powers),
    )


sums = st.recursive(st.sampled_from(FACTORS), grown, max_leaves=8)
intercepts = st.sampled_from([("", ""), ("0 + ", ""), ("-1+", ""), ("", " - 1"), ("", "+0"), ("0+", "+1")])


def labels(terms):
    return [tuple(variable.label for variable in term) for term in terms]


def formulaic_labels(terms):
    return [tuple(factor.expr for factor in term.factors if factor.expr != "1") for term in terms]


def names(count, operator):
    return operator.join(f"x{number}" for number in range(count))


@settings(max_examples=600)
@given(sums, intercepts)
def test_terms_and_labels_are_formulaic_s(terms, intercept):
    formula = "y ~ " + terms.join(intercept)
    try:
        _, ours = parse_formula(formula)
    except InputError as error:
        assert re.search("by itself|has no terms", str(error))
        return
    try:
        theirs = Formula(formula).rhs
    except TypeError:  # formulaic fails on nesting within no terms, as in (a - a) / b.
        return
    assert labels(ours) == formulaic_labels(theirs)


@settings(max_examples=600)
@given(st.lists(st.sampled_from([*"ab012 ()[]{}+-*/:^~|.,%`'\\", "**", "%in%", "I(", "C("]), max_size=10))
def test_any_text_is_read_as_formulaic_reads_it_or_is_refused(pieces):
    formula = "y ~ " + "".join(pieces)
    try:
        _, ours = parse_formula(formula)
    except InputError:
        return
    assert labels(ours) == formulaic_labels(Formula(formula).rhs)


@pytest.mark.parametrize(
    ("terms", "expanded"),
    [
        ("b:a + a*b", "a + b + b:a"),
        ("(a + b + c)**2 - a:c", "a + b + c + a:b + b:c"),
        ("(a + b)/c", "a + b + a:b:c"),
        ("c %in% a", "a + a:c"),
        ("~ a", "a"),
        ("C( a,Treatment(\"x\") ) + C(a, Treatment('x'))", "C(a, Treatment('x'))"),
    ],
)
def test_operators_expand_as_in_r(terms, expanded):
    assert written(parse_covariates(terms)) == expanded


@pytest.mark.parametrize(
    ("term", "expression"),
    [
        ("log(`g`)", call("log", Column("g"))),
        ("I(`class`)", Column("class")),
        ("I(`\N{MICRO SIGN}g`)", Column("\N{MICRO SIGN}g")),
        ("I(`a` * ab)", call("*", Column("a"), Column("ab"))),
        ("I(`arm` == 'arm 1')", call("==", Column("arm"), Constant("arm 1"))),
        ("I(a == '(')", call("==", Column("a"), Constant("("))),
    ],
)
def test_backticks_and_quotes_keep_their_text(term, expression):
    """formulaic garbles or refuses each of these."""
    _, (variable,) = parse_covariates(term)
    assert (variable.label, variable.expression) == (term, expression)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ a +", "needs a term at the end"),
        ("y ~ a b", "needs an operator in place of 'b'"),
        ("y ~ a ~ b", "needs an operator in place of '~'"),
        ("y ~ a - * b", "needs a term in place of '*'"),
        ("y ~ (a + b", "needs an operator or ')'"),
        ("y ~ log(a", "'(' is not closed"),
        ("y ~ (a + b)**0.5", "whole number"),
        ("y ~ a * a", "I(x**2)"),
        ("y ~ .", "Name them"),
        ("y ~ 2:a", "I(2 * x)"),
        ("y ~ factor(a)", "C(x)"),
        ("y ~ log(a) + `log(a)`", "name of another term"),
        ("y ~ 0", "has no terms"),
        ("~ a", "one outcome"),
        ("y + z ~ a", "one outcome"),
        ("y:z ~ a", "one outcome"),
        ("bs(y, df=4) ~ a", "one outcome"),
        ("C(y, Treatment('a')) ~ a", "one outcome"),
    ],
)
@pytest.mark.parametrize("parse", [parse_formula, parse_regression])
def test_a_refusal_names_its_cause(parse, formula, message):
    with pytest.raises(InputError, match=re.escape(message)):
        parse(formula)


@pytest.mark.parametrize(("outcome", "levels"), [("C(y)", None), ("C(y, levels=[3, 'a'])", ("3", "a"))])
def test_only_parse_regression_takes_a_category_as_outcome(outcome, levels):
    variable, terms = parse_regression(f"{outcome} ~ a")
    assert (variable.label, variable.basis, variable.levels) == (outcome, "C", levels)
    assert terms == parse_covariates("a")
    with pytest.raises(InputError, match="one outcome"):
        parse_formula(f"{outcome} ~ a")


@pytest.mark.parametrize(
    "terms",
    [names(MAX_COLUMNS, "+"), names(500, "*"), f"({names(900, '+')})**9", "(" * 5000 + "a" + ")" * 5000],
    ids=["sum", "product", "power", "brackets"],
)
def test_a_formula_past_the_limits_is_refused_quickly(terms):
    start = time.process_time()
    with pytest.raises(InputError, match="limit"):
        parse_covariates(terms)
    assert time.process_time() - start < 2


@pytest.mark.parametrize(
    ("terms", "count"),
    [(names(MAX_COLUMNS - 1, "+"), MAX_COLUMNS), (names(10, "*"), 1024), (f"({names(62, '+')})**2", 1954)],
    ids=["sum", "product", "power"],
)
def test_a_formula_within_the_limit_is_read(terms, count):
    assert len(parse_covariates(terms)) == count
