"""The one door between a query and the rows: the scope and the policy are checked here."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from unpooled.design.expressions import SITE, call, evaluate
from unpooled.design.matrices import Groups
from unpooled.design.values import Labels, Values, as_numbers, level_name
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


class Answerer:
    """Answers for the sites in a table, which may be all of the roster or one. It keeps caches, and no state."""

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
        for groups in (part for part in contents(query) if isinstance(part, Groups)):
            rest = asked - set(groups.own)
            singled |= asked if len(rest) == 1 and groups.other else asked - rest
        return singled

    def _sites_that_where_allows(self) -> set[str]:
        """Judged from the sites' names alone, with every other column unknown."""
        roster, where = self._scope.roster, self._scope.sample.where
        if where is None:
            return set(roster)

        def column(name: str) -> Values:
            if name in (SITE, self._selection.table.site_column):
                return Labels(np.arange(len(roster)), tuple(map(level_name, roster)))
            return np.full(len(roster), np.nan)

        verdicts = as_numbers(evaluate(call("condition", where), column, len(roster)), "where")
        return {site for site, verdict in zip(roster, verdicts, strict=True) if verdict != 0}

    def _check_per_site(self, query: Query[Any], policy: Policy) -> None:
        if not (singled := self.singled_out(query)):
            return
        codes = [code for code, site in enumerate(self._sites) if site in singled]
        if codes and isinstance(query, Histogram):
            raise PolicyError(
                f"Site {self._sites[codes[0]]!r} refuses a histogram of itself alone, under its rule min_cell. "
                "Give the spline its knots, lower_bound and upper_bound."
            )
        if refused := [code for code in codes if self._selection.allowance[code] < query.parameters]:
            raise PolicyError(
                f"Site {listing(self._sites[code] for code in refused)} refuses an output about itself alone, "
                f"under its rule {policy.wording(self._rules[refused[0]])}. Use fewer terms, or analyse it "
                "together with other sites."
            )
