"""The only path from a query to the rows, where the scope and the policy are checked."""

from functools import cached_property
from typing import Any, TypeVar, cast

import numpy as np
from msgspec.structs import replace

from unpooled.disclosure.gate import Gate
from unpooled.disclosure.policy import Policy
from unpooled.engine.guarantee import GuardedSelection
from unpooled.engine.rounds import Round, RowFilter
from unpooled.engine.rows import BLOCK, Rows
from unpooled.engine.selection import Selection, Table, Workspace
from unpooled.engine.streaming import Streamed, should_stream
from unpooled.errors import PolicyError
from unpooled.formula.expressions import SITE
from unpooled.queries.closed_list import EFFECTS
from unpooled.queries.scope import Scope, kinds
from unpooled.site.threads import threads
from unpooled.site.withholding import Without

T = TypeVar("T")


class Answerer:
    """Answers for the sites in a table, be they one or the whole roster. It keeps caches, and no state."""

    def __init__(self, table: Table, policy: Policy | None, scope: Scope, analyst: str | None = None) -> None:
        if policy is not None:
            policy.check_scope(scope, analyst, table.sites)
        self._policy = policy
        self._scope = scope
        self._sites = table.sites
        space = Workspace(threads())
        offered = policy.offered(analyst) if policy else None
        if offered is not None and (withheld := {*scope.columns} - {SITE, *offered}):
            table = cast(Table, Without(table, withheld))
        streams = {*scope.kinds} <= {*kinds(EFFECTS)} and should_stream(table, scope.row_filter)
        self._selection = (
            GuardedSelection(table, scope.row_filter, space, scope.privacy, scope.terms)
            if scope.privacy
            else (Streamed if streams else Selection)(
                table, scope.row_filter, space, policy.min_cell if policy else 0
            )
        )
        self.gate = Gate(None if scope.privacy else policy, scope, self._selection)

    @cached_property
    def _pulled_in(self) -> Selection:
        return self._selection.pulling_in()

    def answer_round(self, number: int, queries: Round) -> list[Any]:
        if self._policy is not None:
            self._policy.check_round(number, self._sites)
        answers: list[Any] = [None] * len(queries)
        passes: dict[Rows, list[int]] = {}
        with np.errstate(all="ignore"):
            for place, query in enumerate(queries):
                self._scope.check(query)
                self.gate.check_request(query)
                if query.is_blockwise:
                    passes.setdefault(self._rows(query.row_filter), []).append(place)
                else:
                    answers[place] = query.answer(self._rows(query.row_filter))
            for rows, places in passes.items():
                totals = rows.sum_each([queries[place].on_block for place in places])
                for place, total in zip(places, totals, strict=True):
                    answers[place] = queries[place].released(total, rows)
        for query, answer in zip(queries, answers, strict=True):
            self.gate.check_answer(query, answer)
        return answers

    def _rows(self, row_filter: RowFilter) -> Rows:
        recorded = row_filter.as_recorded or row_filter.arm is None or self._scope.privacy
        source = self._selection if recorded else self._pulled_in
        selection = source if row_filter.imputation is None else source.imputed.get(row_filter.imputation)
        if selection is None:
            raise PolicyError("The query asks for an imputation that its round does not define.")
        if row_filter not in selection.parts:
            whole = replace(
                self._scope.row_filter, imputation=row_filter.imputation, as_recorded=row_filter.as_recorded
            )
            selection.parts[row_filter] = (
                Rows(selection) if row_filter == whole else self._part(self._rows(whole), row_filter)
            )
        rows: Rows = selection.parts[row_filter]
        return rows

    def _part(self, whole: Rows, row_filter: RowFilter) -> Rows:
        if (fold := row_filter.fold) is not None and not fold.held and len(whole) > fold.count * BLOCK:
            others = (
                replace(fold, place=place, held=True) for place in range(fold.count) if place != fold.place
            )
            return Rows.joined([self._rows(replace(row_filter, fold=each)) for each in others])
        keep = np.ones(len(whole), bool) if fold is None else whole.in_fold(fold)
        if row_filter.only is not None or row_filter.without:
            keep &= np.array([*map(row_filter.covers, self._sites)])[whole.site]
        return whole if keep.all() else whole.subset(keep)
