"""The one door between a query and the rows: the scope and the policy are checked here."""

from functools import cached_property
from itertools import compress
from typing import Any, TypeVar, cast

import numpy as np
from msgspec.structs import replace

from unpooled.design.expressions import SITE, Call, Expression, columns_in, walk
from unpooled.design.matrices import Groups
from unpooled.errors import PolicyError, listing
from unpooled.numerics.draws import keys_of
from unpooled.queries.guarantee import GuardedSelection
from unpooled.queries.rounds import Query, Round, Sample
from unpooled.queries.rows import BLOCK, Rows
from unpooled.queries.schema import Histogram
from unpooled.queries.scope import (
    EFFECTS,
    Scope,
    SiteLabels,
    by_name,
    contents,
    expressions_in,
    kinds,
    reachable,
)
from unpooled.queries.selection import Selection, Table, Workspace
from unpooled.queries.streaming import Streamed, should_stream
from unpooled.queries.training import Update
from unpooled.queries.trees import TreeHistograms
from unpooled.site.policy import Policy
from unpooled.site.threads import threads
from unpooled.site.withholding import Without

T = TypeVar("T")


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
        self._capping, space = policy, Workspace(threads())
        offered = policy.offered(analyst) if policy else None
        if offered is not None and (withheld := {*scope.columns} - {SITE, *offered}):
            table = cast(Table, Without(table, withheld))
        streams = {*scope.kinds} <= {*kinds(EFFECTS)} and should_stream(table, scope.sample)
        self._selection = (
            GuardedSelection(table, scope.sample, space, scope.privacy, scope.terms)
            if scope.privacy
            else (Streamed if streams else Selection)(
                table, scope.sample, space, policy.min_cell if policy else 0
            )
        )
        if (rules := self._policy) is not None:
            self._selection.limits, self._selection.judge = rules.limits(self._selection), rules.limits
            self._selection.alone = len(self._reachable) == 1

    @cached_property
    def _reachable(self) -> set[str]:
        """The sites that the condition may reach. One that has rows is among them, whatever its name says."""
        sites = reachable(self._scope, self._selection.table.site_column)
        return sites if self._policy is None else sites | {*compress(self._sites, self._selection.sizes)}

    @cached_property
    def _pulled_in(self) -> Selection:
        return self._selection.pulling_in()

    def answer_round(self, number: int, queries: Round) -> list[Any]:
        if self._capping is not None:
            self._capping.check_round(number, self._sites)
        answers: list[Any] = [None] * len(queries)
        passes: dict[Rows, list[int]] = {}
        with np.errstate(all="ignore"):
            for place, query in enumerate(queries):
                self._scope.check(query)
                if self._policy is not None:
                    self._check_per_site(query, self._policy)
                if query.is_blockwise:
                    passes.setdefault(self._rows(query.sample), []).append(place)
                else:
                    answers[place] = query.answer(self._rows(query.sample))
            for rows, places in passes.items():
                totals = rows.sum_each([queries[place].on_block for place in places])
                for place, total in zip(places, totals, strict=True):
                    answers[place] = queries[place].released(total, rows)
        return answers

    def _rows(self, sample: Sample) -> Rows:
        recorded = sample.as_recorded or sample.arm is None or self._scope.privacy
        source = self._selection if recorded else self._pulled_in
        selection = source if sample.imputation is None else source.imputed.get(sample.imputation)
        if selection is None:
            raise PolicyError("The query asks for an imputation that its round does not define.")
        if sample not in selection.parts:
            whole = replace(self._scope.sample, imputation=sample.imputation, as_recorded=sample.as_recorded)
            selection.parts[sample] = (
                Rows(selection) if sample == whole else self._part(self._rows(whole), sample)
            )
        rows: Rows = selection.parts[sample]
        return rows

    def _part(self, whole: Rows, sample: Sample) -> Rows:
        if (fold := sample.fold) is not None and not fold.held and len(whole) > fold.count * BLOCK:
            others = (
                replace(fold, place=place, held=True) for place in range(fold.count) if place != fold.place
            )
            return Rows.joined([self._rows(replace(sample, fold=each)) for each in others])
        keep = np.ones(len(whole), bool) if fold is None else whole.in_fold(fold)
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
        lone_trees = isinstance(query, TreeHistograms) and len(self.adding(query)) == 1
        if codes and (isinstance(query, Histogram) or lone_trees):
            raise PolicyError(
                f"Site {self._sites[codes[0]]!r} refuses a histogram of itself alone, under its rule "
                "min_cell. Give a spline its knots, lower_bound and upper_bound. Boosting needs more sites."
            )
        copies = query.sample.fold.count if query.sample.fold and query.sample.parts else 1
        # A total of one site's rows is its own in every column.
        parts = (query,) if len(self.adding(query)) == 1 else query.by_site
        columns = columns_in(*expressions_in(parts))
        rules = {
            site: policy.broken_rule(self._selection.limits, code, copies * singled[site], columns)
            for code, site in ((code, self._sites[code]) for code in codes)
        }
        if refused := [site for site, rule in rules.items() if rule]:
            raise PolicyError(
                f"Site {listing(refused)} refuses an output about itself alone, under its rule "
                f"{rules[refused[0]]}. Use fewer terms, or analyse it together with other sites."
            )
