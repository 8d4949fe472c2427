"""The one door between a query and the rows: the scope and the policy are checked here."""

from typing import Any, TypeVar

import numpy as np

from unpooled.design.expressions import SITE, call, evaluate
from unpooled.design.matrices import Groups
from unpooled.design.values import Labels, Mask, Values, as_numbers
from unpooled.errors import PolicyError, listing
from unpooled.queries.rounds import Query, Sample
from unpooled.queries.rows import Rows
from unpooled.queries.scope import Scope, contents
from unpooled.queries.selection import Selection, Table, Workspace
from unpooled.site.policy import Policy

T = TypeVar("T")


class Answerer:
    """Answers for the sites in a table, during one analysis. It keeps caches, and no state."""

    def __init__(self, table: Table, policy: Policy | None, scope: Scope, workspace: Workspace) -> None:
        self._policy, self._scope = policy, scope
        self._selection = Selection(table, scope.sample, workspace, policy.min_cell if policy else 0)
        self._rows = {scope.sample: Rows(self._selection)}
        if policy is not None:
            self._selection.allowance = policy.allowance(self._selection)
            self._reachable = self._sites_that_where_allows()

    def answer(self, query: Query[T]) -> T:
        self._scope.check(query)
        if self._policy is not None:
            self._check_per_site(query, self._policy)
        if query.sample not in self._rows:
            whole = self._rows[self._scope.sample]
            self._rows[query.sample] = whole.subset(self._sites_in(query.sample)[whole.site])
        with np.errstate(all="ignore"):
            return query.answer(self._rows[query.sample])

    def _among(self, names: tuple[str, ...]) -> Mask:
        wanted = set(names)
        return np.array([name in wanted for name in self._selection.table.sites])

    def _sites_in(self, sample: Sample) -> Mask:
        asked = ~self._among(sample.without)
        return asked if sample.only is None else asked & self._among(sample.only)

    def _sites_that_where_allows(self) -> Mask:
        """Judged from the sites' names alone, with every other column unknown."""
        table, where = self._selection.table, self._scope.sample.where
        count = len(table.sites)
        if where is None:
            return np.ones(count, bool)

        def column(name: str) -> Values:
            known = name in (SITE, table.site_column)
            return Labels(np.arange(count), table.sites) if known else np.full(count, np.nan)

        return np.asarray(as_numbers(evaluate(call("condition", where), column, count), "where") != 0)

    def _check_per_site(self, query: Query[Any], policy: Policy) -> None:
        """A sum over one site is per-site, whether the query names the site or leaves out all the others."""
        asked = self._reachable & self._sites_in(query.sample)
        singled = asked if asked.sum() == 1 else np.zeros_like(asked)
        for groups in (part for part in contents(query) if isinstance(part, Groups)):
            own = self._among(groups.own)
            rest = asked & ~own
            singled = singled | (asked & own) | (rest & (rest.sum() == 1) & groups.other)
        refused = singled & (self._selection.allowance < query.parameters)
        if refused.any():
            names = listing(self._selection.table.sites[code] for code in np.flatnonzero(refused))
            raise PolicyError(
                f"Site {names} refuses an output about itself alone. Its policy needs {policy.min_cell} "
                f"rows in each arm and level, and {policy.rows_per_parameter} rows a parameter. Use fewer "
                "terms, or analyse it together with other sites."
            )
