"""Design matrices: what they hold, as data, and how a block of rows fills one."""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import combinations, compress, product
from typing import Protocol, TypeAlias

import numpy as np
from msgspec.structs import replace

from unpooled.formula.expressions import Constant, Expression, Record, columns_in, count_arms
from unpooled.formula.factors import Categorical, Factor, Numeric
from unpooled.formula.values import Codes, Floats

MAX_COLUMNS = 2_000
# A free intercept for each of many sites of up to this many rows would bias an effect.
SMALL_SITE = 49
# From this many columns, a category is quicker as codes than as indicators.
_WIDE = 12

Term: TypeAlias = tuple[Factor, ...]


class Groups(Record, frozen=True):
    """Sites with a label of their own, and whether the rest share one more, "other sites"."""

    own: tuple[str, ...]
    other: bool

    def __len__(self) -> int:
        return len(self.own) + self.other

    @property
    def names(self) -> list[str]:
        return [*self.own, *["other sites"] * self.other]


class Source(Protocol):
    """The rows that a matrix is filled from."""

    def __len__(self) -> int: ...
    def numbers(self, expression: Expression) -> Floats: ...
    def arms(self, arm: Expression) -> Floats: ...

    def codes(self, factor: Categorical) -> Floats: ...
    def group(self, groups: Groups) -> Codes: ...
    def matrix(self, design: "Matrix") -> Floats: ...
    def site_means(self, design: "Design") -> Floats: ...


class Design(Record, frozen=True):
    """A formula's columns. Each may be centred and scaled, which keeps the sums well conditioned."""

    terms: tuple[Term, ...]
    centres: tuple[float, ...] = ()
    scales: tuple[float, ...] = ()
    kept: tuple[int, ...] | None = None

    @property
    def width(self) -> int:
        return sum(_widths(self)) if self.kept is None else len(self.kept)

    @property
    def names(self) -> list[str]:
        """A column that is called Intercept keeps its backticks, to tell it from the intercept."""
        names = [
            ":".join(reversed(parts))
            for term in self.terms
            for parts in product(*(factor.names for factor in reversed(term)))
        ]
        names = [{"": "Intercept", "Intercept": "`Intercept`"}.get(name, name) for name in names]
        return names if self.kept is None else [names[column] for column in self.kept]

    @property
    def uncentring(self) -> Floats:
        """The matrix that turns the centred columns' coefficients into those of the plain columns."""
        matrix = np.eye(self.width)
        if self.centres:
            matrix[self.names.index("Intercept")] -= self.centres
        return matrix

    def without(self, names: frozenset[str]) -> "Design":
        """The design less the terms that read one of these columns of the table."""
        stays = [names.isdisjoint(columns_in(*(each.expression for each in term))) for term in self.terms]
        columns = np.repeat(stays, _widths(self))
        kept = self.kept and tuple(int(columns[:place].sum()) for place in self.kept if columns[place])
        centres, scales = (tuple(compress(each, columns)) for each in (self.centres, self.scales))
        return Design(tuple(compress(self.terms, stays)), centres, scales, kept)

    def fill(self, rows: Source) -> Floats:
        widths, centres = _widths(self), self.centres
        columns, start = np.empty((sum(widths), len(rows))), 0
        for term, width in zip(self.terms, widths, strict=True):
            if len(term) == 1 and type(term[0]) is Numeric:
                np.subtract(
                    rows.numbers(term[0].expression), centres[start] if centres else 0.0, out=columns[start]
                )
            else:
                shift = np.array(centres[start : start + width])[:, None] if centres else 0.0
                np.subtract(_term_columns(term, rows), shift, out=columns[start : start + width])
            start += width
        if self.scales:
            columns *= 1 / np.array(self.scales)[:, None]
        return (
            columns if self.kept is None or self.kept == tuple(range(start)) else columns[list(self.kept)]
        ).T


class Layer(Record, frozen=True):
    """A design times some weights. If it is `hidden`, the design's columns and then the tanh of those."""

    design: "Matrix"
    weights: tuple[tuple[float, ...], ...]
    hidden: bool = False

    @classmethod
    def of(cls, design: "Matrix", weights: Floats, hidden: bool = False) -> "Layer":
        return cls(design, tuple(map(tuple, weights.tolist())), hidden)

    @property
    def width(self) -> int:
        return len(self.weights[0]) + self.hidden * self.design.width

    def fill(self, rows: Source) -> Floats:
        x = self.design.fill(rows).T
        mixed = np.array(self.weights).T @ x
        return (np.concatenate([x, np.tanh(mixed)]) if self.hidden else mixed).T


class WithOnes(Record, frozen=True):
    design: "Matrix"

    @property
    def width(self) -> int:
        return self.design.width + 1

    def fill(self, rows: Source) -> Floats:
        return np.concatenate([np.ones((1, len(rows))), self.design.fill(rows).T]).T


class Products(Record, frozen=True):
    """Each product of two columns. With an intercept, that is the columns, their squares and their pairs."""

    design: Design

    @property
    def width(self) -> int:
        return math.comb(self.design.width + 1, 2)

    def fill(self, rows: Source) -> Floats:
        x = rows.matrix(self.design).T
        columns, start = np.empty((self.width, len(rows))), 0
        for first in range(len(x)):
            np.multiply(x[first], x[first:], out=columns[start : (start := start + len(x) - first)])
        return columns.T


# A site without an arm has this share of it, which the check of overlap takes for none.
_LEAST_SHARE = 0.001


class SiteTerms(Record, frozen=True):
    """An indicator for each site with its own label and, at other sites, the site's means of some columns.

    A site works those means out for itself, so they never leave it. They are 0 if it has over SMALL_SITE
    rows. Groups in `own_effects` have a second indicator, for their rows in the treated `arm`.
    `shares` is an intercept and then arms' indicators, whose means enter as log-odds.
    """

    groups: Groups
    means: Design = Design(())
    indicators: bool = True
    arm: Expression | None = None
    own_effects: tuple[int, ...] = ()
    shares: Design = Design(())

    def under(self, arm: int) -> "SiteTerms":
        return self if self.arm is None else replace(self, arm=Constant(float(arm)))

    @property
    def width(self) -> int:
        return (
            self.indicators * (len(self.groups) - 1)
            + len(self.own_effects)
            + self.means.width
            + max(self.shares.width - 1, 0)
        )

    def fill(self, rows: Source) -> Floats:
        group = rows.group(self.groups)[:, None]
        indicators = group == np.arange(self.indicators * (len(self.groups) - 1))
        effects = (group == self.own_effects) * (1 if self.arm is None else rows.numbers(self.arm)[:, None])
        unlabelled = group == len(self.groups.own)
        means = rows.site_means(self.means) * unlabelled
        is_small, shares = np.split(rows.site_means(self.shares) * unlabelled, [1], axis=1)
        shares = np.clip(shares, _LEAST_SHARE, 1 - _LEAST_SHARE)
        log_odds = np.log(shares / (1 - shares)) * is_small
        return np.concatenate([indicators.T, effects.T, means.T, log_odds.T]).T


class Extended(Record, frozen=True):
    """A design, or a copy of it for each arm, followed by site terms that the arms share."""

    design: Design | Layer
    arm: Expression | None = None
    sites: SiteTerms | None = None

    @property
    def width(self) -> int:
        copies = 1 if self.arm is None else count_arms(self.arm)
        return self.design.width * copies + (self.sites.width if self.sites else 0)

    def fill(self, rows: Source) -> Floats:
        x = rows.matrix(self.design).T
        parts = [x] if self.arm is None else [x * each for each in rows.arms(self.arm)]
        return np.concatenate([*parts, rows.matrix(self.sites).T] if self.sites else parts).T


Matrix: TypeAlias = Design | Layer | WithOnes | Products | SiteTerms | Extended


@lru_cache(maxsize=256)
def _widths(design: Design) -> list[int]:
    return [*map(_width, design.terms)]


@lru_cache(maxsize=64)
def coded_parts(design: Matrix) -> tuple[Design, list[Categorical], Codes] | None:
    """A design without its wide categories, those categories, and where its columns lie among theirs."""
    if not isinstance(design, Design) or design.scales or design.kept is not None:
        return None
    starts, centres = np.cumsum([0, *_widths(design)]), np.array(design.centres or np.zeros(design.width))
    spans = {term: np.arange(*starts[at : at + 2]) for at, term in enumerate(design.terms)}
    wide = [
        factor
        for term, span in spans.items()
        if len(term) == 1
        and isinstance(factor := term[0], Categorical)
        and len(span) >= _WIDE
        and not centres[span].any()
    ]
    if not wide or len(spans) < len(design.terms):
        return None
    rest = tuple(term for term in design.terms if not (len(term) == 1 and term[0] in wide))
    dense = np.concatenate([np.empty(0, np.intp), *(spans[term] for term in rest)])
    places, start = np.empty(design.width, np.intp), len(dense)
    places[dense] = np.arange(start)
    for factor in wide:
        places[spans[factor,]], start = start + np.array(factor.coded), start + len(factor.levels)
    return Design(rest, tuple(centres[dense].tolist())), wide, places


def _width(term: Term) -> int:
    return math.prod(1 if isinstance(factor, Numeric) else len(factor.names) for factor in term)


def _term_columns(term: Term, rows: Source) -> Floats:
    """A term's columns, one a row of the result, with the first factor varying fastest."""
    columns = None
    for factor in term:
        x = rows.codes(factor) if isinstance(factor, Categorical) else rows.numbers(factor.expression)
        basis = factor.basis(x).T
        if columns is not None:
            basis = (basis[:, None] * columns).reshape(len(basis) * len(columns), len(rows))
        columns = basis
    return np.ones((1, len(rows))) if columns is None else columns


def full_rank(terms: Iterable[Term]) -> tuple[Term, ...]:
    """Code categories so that no term repeats what earlier terms span, as R and formulaic do.

    A term spans one piece for each subset of its categories, coded against their references. Pieces not yet
    spanned are kept, and two that differ by one category merge into one that codes all of its levels.
    """
    spanned: set[frozenset[Factor]] = set()
    coded: list[Term] = []
    for term in terms:
        categories = [factor for factor in term if isinstance(factor, Categorical)]
        pieces: list[Term] = []
        for size in range(len(categories), -1, -1):
            for absent in reversed(list(combinations(categories, size))):
                piece = tuple(factor for factor in term if factor not in absent)
                if frozenset(piece) not in spanned:
                    spanned.add(frozenset(piece))
                    pieces = _merged(pieces, piece)
        coded += pieces
    return tuple(coded)


def _merged(pieces: Sequence[Term], new: Term) -> list[Term]:
    for old in pieces:
        extra = [factor for factor in new if factor not in old]
        if len(extra) == 1 == len(new) - len(old) and getattr(extra[0], "reference", None) is not None:
            whole = tuple(replace(factor, reference=None) if factor in extra else factor for factor in new)
            return _merged([piece for piece in pieces if piece is not old], whole)
    return [*pieces, new]
