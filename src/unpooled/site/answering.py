"""The one door between a query and the rows: the scope and the policy are checked here."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from unpooled.design.expressions import SITE, Call, Expression, columns_in, evaluate
from unpooled.design.matrices import Groups
from unpooled.design.values import Labels, Values, as_numbers
from unpooled.errors import PolicyError, listing
from unpooled.queries.rounds import Query, Round
from unpooled.queries.rows import Rows
from unpooled.queries.schema import Histogram
from unpooled.queries.scope import Scope, contents
from unpooled.queries.selection import Selection, Table, Workspace
from unpooled.site.policy import Policy

T = TypeVar("T")
_MAX_THREADS = 8


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController()


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    """Threads don't survive a fork, so each process has its own."""
    return ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS))


def one_blas_thread() -> AbstractContextManager[object]:
    """Blocks run side by side, which beats BLAS's own threads on matrices this small."""
    return _blas().limit(limits=1)  # type: ignore[no-any-return]


def _compares_sites(expression: Expression) -> bool:
    logical = isinstance(expression, Call) and expression.operation in ("==", "not", "and", "or")
    return logical and columns_in(expression) == (SITE,)


class Answerer:
    """Answers for the sites in a table, be they one or the whole roster. It keeps caches, and no state."""

    def __init__(self, table: Table, policy: Policy | None, scope: Scope, analyst: str | None = None) -> None:
        if policy is not None:
            policy.check_columns(scope.sample, analyst, table.sites)
        self._policy, self._scope, self._sites = policy, scope, table.sites
        space = Workspace(_threads(os.getpid()))
        self._selection = Selection(table, scope.sample, space, policy.min_cell if policy else 0)
        self._rows = {scope.sample: Rows(self._selection)}
        if policy is not None:
            self._selection.allowance, self._rules = policy.allowance(self._selection)
            self._reachable = self._sites_that_where_allows()

    def answer_round(self, number: int, queries: Round) -> list[Any]:
        if self._policy is not None:
            self._policy.check_round(number, self._sites)
        return [self.answer(query) for query in queries]

    def answer(self, query: Query[T]) -> T:
        self._scope.check(query)
        if self._policy is not None:
            self._check_per_site(query, self._policy)
        if query.sample not in self._rows:
            whole = self._rows[self._scope.sample]
            asked = np.array([*map(query.sample.covers, self._sites)])
            self._rows[query.sample] = whole if asked.all() else whole.subset(asked[whole.site])
        with np.errstate(all="ignore"):
            return query.answer(self._rows[query.sample])

    def singled_out(self, query: Query[Any]) -> set[str]:
        """The sites that an answer describes alone: by a label of their own, or as the only one left."""
        sample = query.sample
        asked = self._reachable - set(sample.without)
        asked = asked if sample.only is None else asked & set(sample.only)
        singled = set(asked if len(asked) == 1 else ())
        for part in contents(query):
            if isinstance(part, Groups):
                rest = asked - set(part.own)
                singled |= asked if len(rest) == 1 and part.other else asked - rest
            elif _compares_sites(part):
                classes = self._by_name(part, sorted(asked))
                singled |= {site for site, its in classes.items() if [*classes.values()].count(its) == 1}
        return singled

    def _by_name(self, expression: Expression, sites: Sequence[str]) -> dict[str, float]:
        """An expression at each site, judged from the site's name alone, with every other column unknown."""

        def column(name: str) -> Values:
            if name in (SITE, self._selection.table.site_column):
                return Labels(np.arange(len(sites)), tuple(sites))
            return np.full(len(sites), np.nan)

        return dict(
            zip(sites, as_numbers(evaluate(expression, column, len(sites)), "").tolist(), strict=True)
        )

    def _sites_that_where_allows(self) -> set[str]:
        roster, where = self._scope.roster, self._scope.sample.where
        if where is None:
            return set(roster)
        return {site for site, verdict in self._by_name(where, roster).items() if verdict != 0}

    def _check_per_site(self, query: Query[Any], policy: Policy) -> None:
        if not (singled := self.singled_out(query)):
            return
        codes = [code for code, site in enumerate(self._sites) if site in singled]
        if codes and isinstance(query, Histogram):
            raise PolicyError(
                f"Site {self._sites[codes[0]]!r} refuses a histogram of itself alone, under its rule "
                "min_cell. Give the spline its knots, lower_bound and upper_bound."
            )
        if refused := [code for code in codes if self._selection.allowance[code] < query.parameters]:
            raise PolicyError(
                f"Site {listing(self._sites[code] for code in refused)} refuses an output about itself "
                f"alone, under its rule {policy.wording(self._rules[refused[0]])}. Use fewer terms, or "
                "analyse it together with other sites."
            )
