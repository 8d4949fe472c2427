"""Text to expression trees, on the machine where it was typed. Python parses the text, and never runs it."""

import ast
import re
from functools import reduce
from itertools import pairwise

from unpooled.errors import InputError
from unpooled.formula.expressions import (
    FUNCTIONS,
    STANDARDISERS,
    Call,
    Column,
    Constant,
    Expression,
    call,
    walk,
)
from unpooled.formula.values import level_name, numeral

MAX_CHARACTERS = 20_000
MAX_DEPTH = 100

_OPERATORS: dict[type, str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Pow: "**",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.And: "and",
    ast.Or: "or",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
}
_ARITIES = {"ifelse": 3, "days": 2, "year": 1, "is_missing": 1, **dict.fromkeys(STANDARDISERS, 1)} | {
    name: function.nin for name, function in FUNCTIONS.items()
}
_PAIRWISE = {"max": "maximum", "min": "minimum", "coalesce": "coalesce"}
_QUOTED = re.compile(r"""'[^']*'|"[^"]*"|`([^`]*)`""")
# Functions of R's formulas, and what to write instead.
_INSTEAD = {
    **dict.fromkeys(("factor", "as.factor"), "For a category, write C(x)."),
    "relevel": "For a reference level, write C(x, Treatment('a')).",
    **dict.fromkeys(("ns", "rcs"), "For a natural cubic spline, write cr(x, df=4)."),
    "offset": "Give it as an option, as in offset='log(t)'.",
    "strata": "Give it as an option, as in strata='stage'.",
    "cluster": "Give it as an option, as in cluster='ward'.",
    "Surv": "Give the terms alone, with the options time= and event=.",
}


def check_functions(text: str) -> None:
    """Refuse the functions of R's formulas that have another spelling here, and name it."""
    for name in re.findall(r"([\w.]+)\(", _QUOTED.sub(" ", text)):
        if name in _INSTEAD:
            raise InputError(f"{name}() is not offered here. {_INSTEAD[name]}")


def check_text(text: object, role: str) -> str:
    """The text without outer spaces, if it is neither empty nor too long. `role` names it in errors."""
    if not isinstance(text, str) or not text.strip():
        raise InputError(f"{role} must be text that is not empty, not {text!r}.")
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{role} is longer than the limit of {MAX_CHARACTERS:,} characters.")
    return text.strip()


def parse_expression(text: str, role: str = "An expression") -> Expression:
    """Read a condition or a sum such as "age >= 18 and stage != 'IV'"."""
    return convert(syntax_tree(check_text(text, role)))


def parse_rule(text: str, role: str) -> Expression:
    """Read a rule for eligibility or a derived column. Unlike a term, it may test for missing values."""
    return _convert(syntax_tree(check_text(text, role)), 0)


def parse_where(where: str | None) -> Expression | None:
    return None if where is None else parse_rule(where, "where")


def parse_variable(text: str, role: str) -> Expression:
    """Read a column's name, which may be any text, or a call such as "I(status <= 2)"."""
    text = check_text(text, role)
    if re.search(r"^[\w.]+\(.*\)$|^`|[<>]|[=!]=", text):
        return parse_expression(text)
    return Column(text)


def syntax_tree(text: str) -> ast.expr:
    """Python's tree for the text, in which a backticked `name` has become Q('name')."""
    check_functions(text)
    source = _QUOTED.sub(lambda match: match[0] if match[1] is None else f"Q({match[1]!r})", text)
    return _parse(source, text)


def standard_form(code: str) -> str:
    """Code with Python's own spacing and quotes, so that one term has one label however it was typed.

    >>> standard_form('I( `body mass`/2>=a )')
    'I(`body mass` / 2 >= a)'
    """
    # Python can't read backticks, so each such name is swapped for an identifier that the code lacks.
    stem = "_" * (len(max(re.findall("_*", code), key=len)) + 1) + "name"
    stand_ins: dict[str, str] = {}

    def stand_in(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0]
        return stand_ins.setdefault(match[1], f" {stem}{len(stand_ins)} ")

    tree = _parse(_QUOTED.sub(stand_in, code), code)
    # A column that has backticks once has them throughout.
    labels = {key: f"`{name}`" for name, alias in stand_ins.items() for key in (name, alias.strip())}
    functions = {node.func for node in ast.walk(tree) if isinstance(node, ast.Call)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and (node not in functions or node.id.startswith(stem)):
            node.id = labels.get(node.id, node.id)
    try:
        return ast.unparse(tree)
    except (RecursionError, ValueError):
        raise InputError(f"{code[:200]!r} is too long, or is nested too deeply.") from None


def _parse(source: str, text: str) -> ast.expr:
    try:
        return ast.parse(f"({source}\n)", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise InputError(
            f"Can't read {text[:200]!r}. Compare with ==, join conditions with 'and' and 'or', "
            "put text in quotes, and put `backticks` round a name with spaces."
        ) from None


def function_name(node: ast.expr) -> str:
    """The name in a call, without numpy's prefix, or "" for anything else."""
    return re.sub(r"^(np|numpy)\.", "", _dotted(node.func)) if isinstance(node, ast.Call) else ""


def _dotted(node: ast.expr, depth: int = 0) -> str:
    if isinstance(node, ast.Attribute) and depth < MAX_DEPTH and (owner := _dotted(node.value, depth + 1)):
        return f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def convert(node: ast.expr) -> Expression:
    """A model's term as an expression. Any operation that is not on the fixed list is refused."""
    expression = _convert(node, 0)
    for part in walk(expression):
        if isinstance(part, Call) and part.operation in ("missing", "coalesce"):
            raise InputError(
                f"A model never sees the rows that lack one of its columns, so {part} would do nothing. "
                "Make it a column with derive."
            )
    return expression


def _convert(node: ast.expr, depth: int) -> Expression:
    if depth > MAX_DEPTH:
        raise InputError(f"An expression is nested deeper than the limit of {MAX_DEPTH}.")

    def inner(*nodes: ast.expr) -> list[Expression]:
        return [_convert(each, depth + 1) for each in nodes]

    name = function_name(node)
    match node:
        case ast.Name() | ast.Attribute() if _dotted(node):
            return Column(_dotted(node))
        case ast.Constant(str(text)):
            return Constant(text)
        case ast.Constant(int(number) | float(number)) if abs(number) < 1e300:
            return Constant(float(number))
        case ast.UnaryOp(ast.USub(), ast.Constant(int(number) | float(number))) if abs(number) < 1e300:
            return Constant(-float(number))
        case ast.UnaryOp(ast.USub(), operand):
            return call("-", Constant(0.0), *inner(operand))
        case ast.UnaryOp(ast.Not() | ast.Invert(), operand):
            return call("not", *inner(operand))
        case ast.BinOp(_, ast.BitXor(), _):
            raise InputError("Write a power with **, not ^.")
        case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
            return call(_OPERATORS[type(operator)], *inner(left, right))
        case ast.BoolOp(connective, operands):
            return call(_OPERATORS[type(connective)], *inner(*operands))
        case ast.Compare(left, operators, rights):
            pairs = zip(operators, pairwise([left, *rights]), strict=True)
            tests = [_compare(operator, *pair, depth + 1) for operator, pair in pairs]
            return tests[0] if len(tests) == 1 else call("and", *tests)
        case ast.Call(_, [ast.Constant(str(text))], []) if name == "Q":
            return Column(text)
        case ast.Call(_, [argument], []) if name == "I":
            return inner(argument)[0]
        case ast.IfExp(condition, yes, no):
            return call("ifelse", *inner(condition, yes, no))
        case ast.Call(_, arguments, []) if len(arguments) == _ARITIES.get(name):
            return call(name.removeprefix("is_"), *inner(*arguments))
        case ast.Call(_, arguments, []) if name in _PAIRWISE and 1 < len(arguments) <= MAX_DEPTH - depth:
            parts = [_convert(each, depth + len(arguments)) for each in arguments]
            return reduce(lambda left, right: call(_PAIRWISE[name], left, right), parts)
        case ast.Call(_, [argument, *options], keywords) if name == "cut":
            return _cut(inner(argument)[0], options, keywords)
    raise InputError(
        f"{ast.unparse(node)[:200]!r} is not allowed. Expressions may use arithmetic, comparisons, "
        f"and, or, not, in, if-else, and the functions {', '.join(['I', 'cut', *_PAIRWISE, *_ARITIES])}. "
        "C, bs, cr and poly may stand as terms of a formula."
    )


def _cut(number: Expression, options: list[ast.expr], keywords: list[ast.keyword]) -> Expression:
    """cut(x, edges, labels, right), which groups a number into intervals, as R's cut does."""

    def bands(edges: list[float], labels: list[str] | None = None, right: bool = True) -> Expression:
        if labels is None:
            first, last = ("<=", ">") if right else ("<", ">=")
            ends = [numeral(edge) for edge in edges]
            labels = [first + ends[0], *map("-".join, pairwise(ends)), last + ends[-1]]
        names, rising = [*map(level_name, labels)], sorted({*map(float, edges)})
        if rising != list(edges) or not len({*names}) == len(names) == len(edges) + 1:
            raise ValueError
        return call("cut" if right else "cut_left", number, *map(Constant, rising), *map(Constant, names))

    try:
        named = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in keywords}
        return bands(*map(ast.literal_eval, options), **named)
    except (ValueError, TypeError, IndexError, OverflowError):
        raise InputError(
            "cut takes a number, its rising edges, and perhaps a name for each band, which is one more: "
            "cut(size, [20, 50], ['small', 'medium', 'large']). With right=False, an edge starts its band."
        ) from None


def _compare(operator: ast.cmpop, left: ast.expr, right: ast.expr, depth: int) -> Expression:
    if any(isinstance(getattr(side, "op", None), ast.BitAnd | ast.BitOr) for side in (left, right)):
        raise InputError("& and | bind tighter than a comparison. Write 'and' and 'or' instead.")
    match operator, right:
        case ast.NotEq(), _:
            return call("not", _compare(ast.Eq(), left, right, depth))
        case ast.NotIn(), _:
            return call("not", _compare(ast.In(), left, right, depth))
        case ast.In(), ast.List(items) | ast.Tuple(items) | ast.Set(items) if items:
            return call("or", *(_compare(ast.Eq(), left, item, depth) for item in items))
    if type(operator) not in _OPERATORS:
        raise InputError("Compare with ==, !=, <, <=, > or >=, or with 'in' and a list, as in x in [1, 2].")
    return call(_OPERATORS[type(operator)], _convert(left, depth), _convert(right, depth))
