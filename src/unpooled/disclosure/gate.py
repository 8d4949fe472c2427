"""A site's checks on each request before it reads its rows, and on each answer before that leaves."""

from functools import cached_property, partial
from itertools import compress
from typing import Any

import numpy as np

from unpooled.disclosure.limits import broken_rule, limits_of
from unpooled.disclosure.policy import Policy
from unpooled.engine.encoding import tag_of
from unpooled.engine.releases import Cells
from unpooled.engine.rounds import Query
from unpooled.engine.selection import Selection
from unpooled.engine.sums import PerSite, unmasked
from unpooled.errors import PolicyError
from unpooled.formula.expressions import SITE, Call, Expression, columns_in, walk
from unpooled.formula.matrices import Groups
from unpooled.numerics.draws import keys_of
from unpooled.queries.learning.training import Update
from unpooled.queries.learning.trees import TreeHistograms
from unpooled.queries.scope import Scope, SiteLabels, by_name, contents, expressions_in, reachable
from unpooled.queries.setup import Histogram
from unpooled.queries.survival.follow_up import MAX_INTERVALS, OnGrid

ALONE = "Under the rule min_cell, no site gives sums over time for itself alone."


def _compares_sites(expression: Expression) -> bool:
    logical = isinstance(expression, Call) and expression.operation in ("==", "not", "and", "or")
    return logical and columns_in(expression) == (SITE,)


def check_no_site_term(*parts: object) -> None:
    """Refuse sums by time interval that are split by site, which would reveal one site's event times."""
    if SITE in columns_in(*expressions_in(parts)):
        raise PolicyError(f"{ALONE} Take SITE out, or make it one of the strata.")


class Gate:
    """The checks for the sites in one selection of rows, under one scope.

    A private scope has no `policy` here: a refusal under `min_cell` would depend on the data, and noise
    protects small cells instead.
    """

    def __init__(self, policy: Policy | None, scope: Scope, selection: Selection) -> None:
        self._policy = policy
        self._scope = scope
        self._selection = selection
        self._sites = selection.table.sites
        if policy is not None:
            selection.judge = partial(limits_of, policy)
            selection.limits = selection.judge(selection)
            selection.alone = len(self._reachable) == 1

    @cached_property
    def _reachable(self) -> set[str]:
        """The sites that `where` does not rule out by name, and under a policy any here that has rows."""
        sites = reachable(self._scope, self._selection.table.site_column)
        return sites if self._policy is None else sites | {*compress(self._sites, self._selection.sizes)}

    def adding(self, query: Query[Any]) -> set[str]:
        """The sites that may add rows to an answer."""
        row_filter = query.row_filter
        sites = self._reachable - set(row_filter.without)
        if isinstance(query, Update) and not query.client_sampling.is_full:
            names = sorted(sites)
            sites = set(compress(names, query.client_sampling.surely_reports(keys_of(names))))
        return sites if row_filter.only is None else sites & set(row_filter.only)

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

    def check_request(self, query: Query[Any]) -> None:
        if self._policy is None:
            return
        cells = query.cells()
        self._check_times(query, cells)
        singled = self.singled_out(query)
        if not (codes := [code for code, site in enumerate(self._sites) if site in singled]):
            return
        alone = len(self.adding(query)) == 1
        if isinstance(query, Histogram) or (alone and isinstance(query, TreeHistograms)):
            raise PolicyError(
                f"Site {self._sites[codes[0]]!r} refuses a histogram of itself alone, under its rule "
                "min_cell. Give a spline its knots, lower_bound and upper_bound. Boosting needs more sites."
            )
        # Check the per-site cells' columns, or all columns if there are none or only one site adds rows.
        per_site = tuple((each.of, each.by) for each in cells if each.per_site)
        columns = columns_in(*expressions_in(per_site if per_site and not alone else query))
        copies = query.row_filter.fold.count if query.row_filter.fold and query.row_filter.parts else 1
        for code in codes:
            site = self._sites[code]
            if rule := broken_rule(
                self._policy, self._selection.limits, code, copies * singled[site], columns
            ):
                raise PolicyError(
                    f"Site {site!r} refuses an output about itself alone, under its rule {rule}. Use fewer "
                    "terms, or analyse it together with other sites."
                )

    def _check_times(self, query: Query[Any], cells: list[Cells]) -> None:
        if any(each.kind == "times" for each in cells):
            raise PolicyError(
                "Under the rule min_cell, no event's time may leave a site. Times go on a grid."
            )
        for each in (each for each in cells if each.kind == "intervals"):
            if self._selection.alone or query.row_filter.only is not None or query.row_filter.without:
                raise PolicyError(ALONE)
            if not isinstance(query, OnGrid) or np.bincount(query.grid.strata).max(initial=0) > MAX_INTERVALS:
                raise PolicyError(f"Under the rule min_cell, a grid has at most {MAX_INTERVALS} intervals.")
            check_no_site_term(each.of)

    def check_answer(self, query: Query[Any], answer: Any) -> None:
        """Refuse an unmasked field that is undeclared, or figures of a site that may release none."""
        if self._policy is None and self._scope.privacy is None:
            return
        for name, part in unmasked(answer):
            if name not in query.releases.unmasked:
                raise PolicyError(f"The answer holds {name!r}, which {tag_of(type(query))} does not declare.")
            if isinstance(part, PerSite) and not {*part.sites} <= self._releasing:
                raise PolicyError(f"The answer holds {name!r} of a site that releases nothing about itself.")

    @cached_property
    def _releasing(self) -> set[str]:
        return {*compress(self._sites, self._selection.limits.parameters > 0)}
