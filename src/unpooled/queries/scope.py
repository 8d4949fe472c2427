"""A scope: all that an analysis may ask. A site approves its digest, and checks each query against it."""

import hashlib
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from unpooled.engine.encoding import canonical, tag_of
from unpooled.engine.guarantee import Guarantee
from unpooled.engine.rounds import Query, RowFilter
from unpooled.errors import PolicyError
from unpooled.formula.expressions import (
    SITE,
    Call,
    Column,
    Constant,
    Expression,
    Record,
    as_written,
    call,
    columns_in,
    evaluate,
    walk,
)
from unpooled.formula.factors import RARE, is_site
from unpooled.formula.matrices import MAX_COLUMNS, Design, Groups
from unpooled.formula.values import Labels, Values, as_numbers
from unpooled.models.site_coefficients import SiteCoefficients
from unpooled.numerics.draws import keys_of
from unpooled.queries import private
from unpooled.queries.closed_list import QUERIES

MAX_ROUNDS = 100


class SiteLabels(Groups, frozen=True):
    """Sites as the levels of a category, with this many coefficients each."""

    parameters: int


class Scope(Record, frozen=True):
    """The row filter names the columns and the `where`; `terms` are the expressions that models may use.

    `purpose` is the analyst's own account of the model. A site can check all but that. Only `own_terms` may
    be summed over one named site. Under `privacy`, only private queries are answered. An analysis that
    will take many rounds says so in `planned_rounds`, so that a site can refuse before the first.
    """

    row_filter: RowFilter
    terms: tuple[Expression, ...]
    kinds: tuple[str, ...]
    purpose: str = ""
    roster: tuple[str, ...] = ()
    max_rounds: int = MAX_ROUNDS
    own_terms: tuple[Expression, ...] = ()
    privacy: Guarantee | None = None
    planned_rounds: int = 0

    @property
    def columns(self) -> tuple[str, ...]:
        unit = self.privacy and self.privacy.unit
        return tuple(dict.fromkeys([*self.row_filter.every_column, *([unit] if unit else [])]))

    @property
    def digest(self) -> str:
        return hashlib.sha256(canonical(self)).hexdigest()

    def check(self, query: Query[Any]) -> None:
        kind = tag_of(type(query))
        if type(query) not in QUERIES or kind not in self.kinds:
            raise PolicyError(f"The scope does not allow {kind} queries.")
        if query.row_filter is not self.row_filter and whole(query.row_filter) != self.row_filter:
            raise PolicyError("The query's columns or its where differ from the scope's.")
        if (fold := query.row_filter.fold) and (
            self.row_filter.parts or fold.cluster or query.row_filter.only
        ):
            agreed = self.row_filter.parts
            if agreed is None or agreed != replace(fold, place=agreed.place, held=agreed.held):
                raise PolicyError("The query's folds differ from the scope's.")
        if isinstance(query, private.Private) != (self.privacy is not None):
            raise PolicyError("A private scope allows private queries alone, and no other scope allows them.")
        if isinstance(query, private.Private) and self.privacy is not None:
            whole_roster = query.row_filter == self.row_filter == whole(self.row_filter)
            shares = self.privacy.shares(len(self.roster))
            if not whole_roster or query.shares != shares or not self._has_enough_noise(query):
                raise PolicyError("The query's noise would fall short of the scope's guarantee.")
        used = set(expressions_in(query))
        if outside := used - _allowed(self.terms if query.row_filter.only is None else self.own_terms):
            raise PolicyError(f"The scope does not allow the term {str(outside.pop())!r}.")

    def _has_enough_noise(self, query: private.Private) -> bool:
        """A site that drops out adds no share of the noise. Every party can work out who does."""
        client_sampling = query.client_sampling
        return (
            not any(client_sampling.dropout)
            or client_sampling.stays(_keys_of(self.roster)).sum() >= query.shares
        )


def cap(quick: bool, training: int = 0) -> int:
    return 3 if quick else MAX_ROUNDS + training


def kinds(queries: Iterable[type[Query[Any]]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(tag_of, queries)))


def whole(row_filter: RowFilter) -> RowFilter:
    return replace(row_filter, only=None, without=(), fold=None, imputation=None, as_recorded=False)


def by_name(expression: Expression, sites: Sequence[str], alias: str | None = None) -> dict[str, float]:
    """An expression at each site, judged from the site's name alone, with every other column unknown."""
    unknown = np.full(len(sites), np.nan)
    known: dict[str, Values] = dict.fromkeys(
        (SITE, alias or SITE), Labels(np.arange(len(sites)), tuple(sites))
    )

    def value(node: Expression) -> Values:
        return evaluate(node, lambda name: known.get(name, unknown), len(sites))

    def blinded(node: Expression) -> Expression:
        """An unknown value is not a missing one, so a test for missingness is unknown too."""
        if not isinstance(node, Call):
            return node
        if node.operation in ("missing", "coalesce") and (others := {*columns_in(node)} - {SITE, alias}):
            return Column(min(others))
        parts = tuple(map(blinded, node.arguments))
        if node.operation != "ifelse":
            return replace(node, arguments=parts)
        # Where both branches agree, an unknown condition does not matter.
        condition, yes, no = parts
        settled = call("coalesce", condition, call("or", condition, call("==", yes, no)))
        known[str(node)] = value(call("ifelse", settled, yes, no))
        return Column(str(node))

    values = as_numbers(value(blinded(expression)), "")
    return dict(zip(sites, values.tolist(), strict=True))


def reachable(scope: Scope, alias: str | None = None) -> set[str]:
    """The sites that the scope's where does not rule out."""
    rows = scope.row_filter
    if rows.where is None:
        return set(scope.roster)
    required = {Column(name) for name in rows.columns if name not in rows.may_lack(scope.roster)}

    def among_rows_used(node: Expression) -> Expression:
        """A row that lacks a required column is left out, so there a test for a gap is false."""
        if not isinstance(node, Call):
            return node
        parts = tuple(map(among_rows_used, node.arguments))
        if node.operation == "missing" and parts[0] in required:
            return Constant(0.0)
        return replace(node, arguments=parts)

    return {site for site, met in by_name(among_rows_used(rows.where), scope.roster, alias).items() if met}


def contents(record: object) -> set[Expression | Groups]:
    """The expressions and the groups anywhere in a query, apart from its row filter."""
    found: set[Expression | Groups] = set()
    pending: list[Any] = [record]
    while pending:
        part = pending.pop()
        if (kind := type(part)) in _INERT:
            continue
        if kind is Design:
            found |= _design_contents(part)
        elif kind in (Column, Constant, Call):
            found.add(_as_written(part))
        elif kind is Groups or kind is SiteLabels:
            found.add(part)
        elif kind is SiteCoefficients:
            labels = SiteLabels(part.groups.own, part.groups.other, len(part.precisions))
            pending += [labels, part.design, part.arm, part.fold]
        elif kind is tuple:
            pending += part
        elif (base := getattr(part, "base", None)) is not None:
            # An offset averages its groups' models at each row's covariates, and so tells no group apart.
            pending += [each for each in msgspec.structs.astuple(part) if each is not base]
            pending.append(replace(base, groups=Groups((), True)))
        elif isinstance(part, Record):
            pending += msgspec.structs.astuple(part)
    return found


_INERT = frozenset([np.ndarray, type(None), str, float, int, bool, RowFilter])
_keys_of = lru_cache(maxsize=1)(keys_of)
_as_written = lru_cache(maxsize=1024)(as_written)


def expressions_in(record: object) -> list[Expression]:
    return [part for part in contents(record) if not isinstance(part, Groups)]


@lru_cache(maxsize=64)
def _design_contents(design: Design) -> frozenset[Expression | Groups]:
    factors = [factor for term in design.terms for factor in term]
    if design.width > MAX_COLUMNS:
        raise PolicyError(f"A design has more than the limit of {MAX_COLUMNS:,} columns.")
    # The site as a category gives sites labels, just as groups do.
    sites = [*filter(is_site, factors)]
    others = (
        tuple(each for each in term if each not in sites) for term in design.terms if {*term} & {*sites}
    )
    own = Design(tuple(others)).width
    labels = (
        SiteLabels(tuple(level for level in factor.levels if level != RARE), RARE in factor.levels, own)
        for factor in sites
    )
    return frozenset([*(as_written(factor.expression) for factor in factors), *labels])


@lru_cache(maxsize=64)
def _allowed(terms: tuple[Expression, ...]) -> frozenset[Expression]:
    return frozenset(part for term in terms for part in walk(term))
