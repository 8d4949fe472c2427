"""The one door between a query and the rows: the scope and the policy are checked here."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache, cached_property
from itertools import compress
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from unpooled.design.expressions import SITE, Call, Expression, columns_in, walk
from unpooled.design.matrices import Groups
from unpooled.errors import PolicyError, listing
from unpooled.numerics.draws import keys_of
from unpooled.queries.guarantee import GuardedSelection
from unpooled.queries.rounds import Query, Round, Sample
from unpooled.queries.rows import Rows
from unpooled.queries.schema import Histogram
from unpooled.queries.scope import Scope, SiteLabels, by_name, contents, reachable
from unpooled.queries.selection import Selection, Table, Workspace
from unpooled.queries.training import Update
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
            policy.check_scope(scope, analyst, table.sites)
        # Rules on cells would make a refusal depend on the rows, and noise does their job.
        self._policy, self._scope, self._sites = None if scope.privacy else policy, scope, table.sites
        self._capping, space = policy, Workspace(_threads(os.getpid()))
        self._selection = (
            GuardedSelection(table, scope.sample, space, scope.privacy, scope.terms)
            if scope.privacy
            else Selection(table, scope.sample, space, policy.min_cell if policy else 0)
        )
        self._rows = {scope.sample: Rows(self._selection)}
        if self._policy is not None:
            self._selection.allowance, self._rules = self._policy.allowance(self._selection)

    @cached_property
    def _reachable(self) -> set[str]:
        return reachable(self._scope, self._selection.table.site_column)

    def answer_round(self, number: int, queries: Round) -> list[Any]:
        if self._capping is not None:
            self._capping.check_round(number, self._sites)
        return [self.answer(query) for query in queries]

    def answer(self, query: Query[T]) -> T:
        self._scope.check(query)
        if self._policy is not None:
            self._check_per_site(query, self._policy)
        if query.sample not in self._rows:
            self._rows[query.sample] = self._part(query.sample)
        with np.errstate(all="ignore"):
            return query.answer(self._rows[query.sample])

    def _part(self, sample: Sample) -> Rows:
        whole = self._rows[self._scope.sample]
        keep = np.ones(len(whole), bool) if sample.fold is None else whole.in_fold(sample.fold)
        if sample.only is not None or sample.without:
            keep &= np.array([*map(sample.covers, self._sites)])[whole.site]
        return whole if keep.all() else whole.subset(keep)

    def adding(self, query: Query[Any]) -> set[str]:
        """The sites that may add rows to an answer."""
        sample, sites = query.sample, self._reachable - set(query.sample.without)
        if isinstance(query, Update) and not query.turnout.is_full:
            names = sorted(sites)
            sites = set(compress(names, query.turnout.surely_reports(keys_of(names))))
        return sites if sample.only is None else sites & set(sample.only)

    def singled_out(self, query: Query[Any]) -> dict[str, int]:
        """The sites that an answer describes alone, and with how many parameters."""
        asked = self.adding(query)
        if len(asked) == 1:
            return dict.fromkeys(asked, query.parameters)
        singled: dict[str, int] = {}
        for part in contents(query):
            for each in [part] if isinstance(part, Groups) else filter(_compares_sites, walk(part)):
                if isinstance(each, Groups):
                    rest = asked - set(each.own)
                    sites = asked if len(rest) == 1 and each.other else asked - rest
                else:
                    classes = by_name(each, sorted(asked))
                    sites = {site for site, its in classes.items() if [*classes.values()].count(its) == 1}
                parameters = each.parameters if isinstance(each, SiteLabels) else query.parameters
                singled |= {site: max(parameters, singled.get(site, 0)) for site in sites}
        return singled

    def _check_per_site(self, query: Query[Any], policy: Policy) -> None:
        if not (singled := self.singled_out(query)):
            return
        codes = [code for code, site in enumerate(self._sites) if site in singled]
        if codes and isinstance(query, Histogram):
            raise PolicyError(
                f"Site {self._sites[codes[0]]!r} refuses a histogram of itself alone, under its rule "
                "min_cell. Give the spline its knots, lower_bound and upper_bound."
            )
        if refused := [
            code for code in codes if self._selection.allowance[code] < singled[self._sites[code]]
        ]:
            raise PolicyError(
                f"Site {listing(self._sites[code] for code in refused)} refuses an output about itself "
                f"alone, under its rule {policy.wording(self._rules[refused[0]])}. Use fewer terms, or "
                "analyse it together with other sites."
            )
