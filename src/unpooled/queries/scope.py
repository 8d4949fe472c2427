"""A scope: all that an analysis may ask. A site approves its digest, and checks each query against it."""

import hashlib
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import msgspec

from unpooled.design.expressions import (
    SITE,
    Call,
    Column,
    Constant,
    Expression,
    Record,
    as_written,
    call,
    walk,
)
from unpooled.design.factors import RARE, Categorical
from unpooled.design.matrices import MAX_COLUMNS, Design, Groups
from unpooled.errors import PolicyError
from unpooled.queries import diagnostics, effects, glm, influence, membership, schema, site_effects
from unpooled.queries.rounds import Query, Sample

MAX_ROUNDS = 100

REGRESSION = (
    *(schema.Describe, schema.Powers, schema.Histogram, schema.Census, schema.Cells),
    *(glm.GlmStart, glm.GlmScore, glm.GlmInformation, glm.GlmClusters, glm.FirthTerms),
)
QUERIES = (
    *REGRESSION,
    *(schema.CrossProducts, membership.MembershipScore, membership.Density, membership.DensityLoss),
    *(effects.EffectScores, influence.Influence, influence.Equations, diagnostics.Overlap),
    *(site_effects.SiteResiduals, site_effects.ResidualPairs),
)
"""The closed list. A site answers nothing else."""


class Scope(Record, frozen=True):
    """The sample names the columns and the `where`; `terms` are the expressions that models may use.

    `purpose` is the analyst's own account of the model. A site can check all but that.
    """

    sample: Sample
    terms: tuple[Expression, ...]
    kinds: tuple[str, ...]
    purpose: str = ""
    roster: tuple[str, ...] = ()
    max_rounds: int = MAX_ROUNDS

    @property
    def digest(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self)).hexdigest()

    def check(self, query: Query[Any]) -> None:
        kind = type(query).__name__
        if type(query) not in QUERIES or kind not in self.kinds:
            raise PolicyError(f"The scope does not allow {kind} queries.")
        if query.sample is not self.sample and whole(query.sample) != self.sample:
            raise PolicyError("The query's columns or its where differ from the scope's.")
        used = {part for part in contents(query) if not isinstance(part, Groups)}
        if outside := used - _allowed(self.terms):
            raise PolicyError(f"The scope does not allow the term {str(outside.pop())!r}.")


def cap(quick: bool) -> int:
    return 3 if quick else MAX_ROUNDS


def kinds(queries: tuple[type, ...]) -> tuple[str, ...]:
    return tuple(query.__name__ for query in queries)


def whole(sample: Sample) -> Sample:
    return msgspec.structs.replace(sample, only=None, without=())


def contents(record: Any) -> Iterator[Expression | Groups]:
    """The expressions and the groups anywhere in a query, apart from its sample."""
    if isinstance(record, Column | Constant | Call):
        yield as_written(record)
    elif isinstance(record, Groups):
        yield record
    elif isinstance(record, Design):
        yield from _design_contents(record)
    elif isinstance(record, Record) and not isinstance(record, Sample):
        for field in msgspec.structs.astuple(record):
            if isinstance(field, Record):
                yield from contents(field)


@lru_cache(maxsize=64)
def _design_contents(design: Design) -> frozenset[Expression | Groups]:
    factors = [factor for term in design.terms for factor in term]
    if design.width > MAX_COLUMNS:
        raise PolicyError(f"A design has more than the limit of {MAX_COLUMNS:,} columns.")
    # The site as a category gives sites labels, just as groups do.
    labels = (
        Groups(tuple(level for level in factor.levels if level != RARE), RARE in factor.levels)
        for factor in factors
        if isinstance(factor, Categorical) and factor.expression in (Column(SITE), call("C", Column(SITE)))
    )
    return frozenset([*(as_written(factor.expression) for factor in factors), *labels])


@lru_cache(maxsize=64)
def _allowed(terms: tuple[Expression, ...]) -> frozenset[Expression]:
    return frozenset(part for term in terms for part in walk(term))
