"""A recursive-descent parser of model formulas in Wilkinson and Rogers' notation, as in R.

    formula     = [[sum] "~"] [sum]
    sum         = [signs] product {signs product}
    product     = interaction {("*" | "/" | "%in%") interaction}
    interaction = power {":" power}
    power       = group [("**" | "^") whole number]
    group       = "(" sum ")" | "[" sum "]" | name | `name` | call(...) | {code} | literal

Each rule returns its terms already expanded. The order of terms and the labels of calls name coefficients and
enter the hashes of approved scopes, so they must not change. The tests hold them equal to formulaic's.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from unpooled.errors import InputError
from unpooled.formula.matrices import MAX_COLUMNS
from unpooled.formula.parsing import MAX_DEPTH, standard_form


class Token(NamedTuple):
    """A column's name, code such as log(x), a number or quoted text, or an operator or bracket."""

    kind: Literal["name", "code", "literal", "symbol"]
    text: str


Term = tuple[Token, ...]
"""An interaction of factors, in the order written."""

_TermSet = dict[frozenset[Token], Term]
"""Terms in order of first appearance, keyed so that a:b and b:a are one term."""

_ONE = Token("literal", "1")
_END = Token("symbol", "the end")
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_TEXT = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*" """
_TOKEN = re.compile(
    rf"""\s*(?: (?P<literal> [0-9.]+(?![\w.]) | {_TEXT})
              | (?P<code> [\w.]+(?=[(\[]) | (?=\{{))
              | (?P<name> [\w.]+)
              | `(?P<backticked> (?:\\.|[^`\\])+)`
              | (?P<symbol> \*\s*\* | %in% | \S))""",
    re.VERBOSE | re.DOTALL,
)
_BRACKET_OR_QUOTED = re.compile(rf"[][(){{}}] | `[^`]*` | {_TEXT}", re.VERBOSE | re.DOTALL)
# The most factors that a formula's products may write out, repeats included. It bounds time and memory, and
# leaves room for a formula that passes MAX_COLUMNS before it subtracts terms.
_MAX_WORK = 250 * MAX_COLUMNS


def expand(formula: str) -> tuple[list[Term] | None, list[Term]]:
    """The terms before the ~, or None, and those after it, each sorted by degree. () is the intercept.

    >>> [":".join(factor.text for factor in term) for term in expand("y ~ a*log( b ) + c - 1")[1]]
    ['a', 'log(b)', 'c', 'a:log(b)']
    """
    return _Parser(formula).formula()


def _tokens(formula: str) -> Iterator[Token]:
    at = 0
    while match := _TOKEN.match(formula, at):
        kind, at = str(match.lastgroup), match.end()
        text = match[kind]
        if kind == "code":
            at = _end_of_brackets(formula, at)
            code = formula[match.start(kind) : at]
            yield Token("code", standard_form(code if text else code[1:-1]))
        elif kind == "symbol":
            yield Token("symbol", "".join(text.split()))
        elif kind != "literal":
            yield Token("name", text)
        elif text == ".":
            raise InputError("A formula can't use a dot for all other columns. Name them, as in a + b.")
        elif text == "0":  # Adding 0 is subtracting the intercept.
            yield from (Token("symbol", "-"), _ONE)
        else:
            yield Token("literal", text)


def _end_of_brackets(formula: str, start: int) -> int:
    """Where the bracket at `start` has closed. Brackets within quotes don't count."""
    awaited: list[str] = []
    for match in _BRACKET_OR_QUOTED.finditer(formula, start):
        if match[0] in _CLOSERS:
            awaited.append(_CLOSERS[match[0]])
        elif match[0] in _CLOSERS.values() and match[0] != awaited.pop():
            break
        if not awaited:
            return match.end()
    raise _unreadable(formula, f"a {formula[start]!r} is not closed")


@dataclass(frozen=True)
class _Part:
    """Part of a formula: its terms, the variables it mentions, and its variable if it is just one."""

    terms: _TermSet
    variables: frozenset[Token]
    alone: Token | None = None


class _Parser:
    """One method for each rule of the grammar."""

    def __init__(self, formula: str) -> None:
        self._text = formula
        self._unread = [*_tokens(formula), _END][::-1]
        self._factors = {_ONE.text: _ONE}
        self._depth = 0
        self._work = 0

    def formula(self) -> tuple[list[Term] | None, list[Term]]:
        left = None
        if Token("symbol", "~") in self._unread and not self._take("~"):
            left = self._sum().terms
            self._expect("~")
        right = _term_set([(_ONE,)])
        if self._unread[-1] != _END:
            right = self._sum(right).terms
        self._expect(_END.text)
        return None if left is None else _by_degree(left), _by_degree(right)

    def _sum(self, implied: _TermSet | None = None) -> _Part:
        sign = self._sign()
        part = self._product()
        terms, variables = dict(implied or {}), set[Token]()
        alone = None if sign else part.alone
        while True:
            variables |= part.variables
            for key, term in part.terms.items():
                if sign == "-":
                    terms.pop(key, None)
                else:
                    terms.setdefault(key, term)
            if not (sign := self._sign()):
                return _Part(terms, frozenset(variables), alone)
            part, alone = self._product(), None

    def _sign(self) -> str:
        """The net sign of a run such as "+ -", or "" if there is none."""
        signs = list(iter(lambda: self._take("+", "-"), ""))
        if not signs:
            return ""
        return "-" if signs.count("-") % 2 else "+"

    def _product(self) -> _Part:
        """a*b is a + b + a:b. Both (a + b)/c and c %in% (a + b) are a + b + a:b:c."""
        left = self._interaction()
        while operator := self._take("*", "/", "%in%"):
            right = self._interaction()
            if operator == "%in%":
                left, right = right, left
            else:
                _check_no_square(left, right)
            if operator == "*":
                added = [*right.terms.values(), *self._cross(left.terms, right.terms).values()]
            else:
                whole = tuple(dict.fromkeys(factor for term in left.terms.values() for factor in term))
                added = [*self._cross(_term_set([whole]), right.terms).values()]
            left = _Part(_term_set([*left.terms.values(), *added]), left.variables | right.variables)
        return left

    def _interaction(self) -> _Part:
        left = self._power()
        while self._take(":"):
            right = self._power()
            _check_no_square(left, right)
            left = _Part(self._cross(left.terms, right.terms), left.variables | right.variables)
        return left

    def _power(self) -> _Part:
        """(a + b + c)**n is the main effects and their interactions up to order n."""
        base = self._group()
        if not self._take("**", "^"):
            return base
        _check_no_square(base, base)
        terms = base.terms
        for _ in range(min(self._exponent(), len(base.terms)) - 1):
            terms = self._cross(terms, base.terms)
        return _Part(terms, base.variables)

    def _exponent(self) -> int:
        brackets = list(iter(lambda: self._take("("), ""))
        kind, text = self._unread.pop()
        if kind != "literal" or not re.fullmatch(r"[1-9]\d{0,8}", text):
            raise _unreadable(self._text, "a power must be a whole number above 0, as in (a + b)**2")
        for _ in brackets:
            self._expect(")")
        return int(text)

    def _group(self) -> _Part:
        if bracket := self._take("(", "["):
            self._depth += 1
            if self._depth > MAX_DEPTH:
                raise InputError(f"The formula is nested deeper than the limit of {MAX_DEPTH}.")
            part = self._sum()
            self._expect(_CLOSERS[bracket])
            self._depth -= 1
            return part
        if self._unread[-1].kind == "symbol":
            raise self._unexpected("a term")
        factor = self._unread.pop()
        if self._factors.setdefault(factor.text, factor) != factor:
            raise InputError(f"The column {factor.text!r} has the name of another term. Use renames.")
        if factor.kind == "literal":
            return _Part(_term_set([(factor,)]), frozenset())
        return _Part(_term_set([(factor,)]), frozenset([factor]), factor)

    def _cross(self, left: _TermSet, right: _TermSet) -> _TermSet:
        """The interaction of each term on the left with each on the right."""
        self._work += (len(right) or 1) * sum(map(len, left)) + len(left) * sum(map(len, right))
        if self._work > _MAX_WORK:
            raise _too_large()
        return _term_set(tuple(dict.fromkeys(a + b)) for a in left.values() for b in right.values())

    def _take(self, *symbols: str) -> str:
        """Read the next token if it is one of these symbols. Otherwise give ""."""
        kind, text = self._unread[-1]
        return self._unread.pop().text if kind == "symbol" and text in symbols else ""

    def _expect(self, symbol: str) -> None:
        if not self._take(symbol):
            raise self._unexpected("an operator" if symbol == _END.text else f"an operator or {symbol!r}")

    def _unexpected(self, wanted: str) -> InputError:
        found = self._unread[-1]
        place = "at the end" if found == _END else f"in place of {found.text[:50]!r}"
        return _unreadable(self._text, f"it needs {wanted} {place}")


def _term_set(terms: Iterable[Term]) -> _TermSet:
    found: _TermSet = {}
    for term in terms:
        found.setdefault(frozenset(term), term)
    return found


def _by_degree(terms: _TermSet) -> list[Term]:
    if len(terms) > MAX_COLUMNS:
        raise _too_large()
    ordered = sorted((() if term == (_ONE,) else term for term in terms.values()), key=len)
    for term in ordered:
        for kind, text in term:
            if kind == "literal":
                raise InputError(f"A formula can't use {text} outside I(). Write I(2 * x), not 2:x.")
    return ordered


def _check_no_square(left: _Part, right: _Part) -> None:
    """Refuse x*x and its like. The algebra would reduce them to x, where the user meant a square."""
    for part, other in ((left, right), (right, left)):
        if part.alone and part.alone in other.variables:
            raise InputError(
                f"The formula multiplies {part.alone.text!r} by itself, but there x**2, x^2, x*x and x:x "
                "would all mean x alone. For a square, write I(x**2)."
            )


def _too_large() -> InputError:
    return InputError(f"The formula expands to more than the limit of {MAX_COLUMNS:,} columns.")


def _unreadable(formula: str, reason: str) -> InputError:
    return InputError(
        f"Can't read the formula {formula[:200]!r}: {reason}. Join terms with +, and put arithmetic in I()."
    )
