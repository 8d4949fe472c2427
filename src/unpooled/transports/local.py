"""The in-process transport. All sites are segments of one table, so many small ones cost no Python loop."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from unpooled.disclosure.policy import Policy
from unpooled.engine.rounds import Analysis, Round, drive
from unpooled.engine.selection import Table
from unpooled.engine.sums import parts
from unpooled.site.answering import Answerer
from unpooled.site.threads import one_blas_thread
from unpooled.transports.traffic import Traffic

T = TypeVar("T")


@dataclass(frozen=True)
class InProcess:
    table: Table
    policy: Policy | None

    @property
    def roster(self) -> tuple[str, ...]:
        return self.table.sites

    def run(self, analysis: Callable[[], Analysis[T]], traffic: Traffic, call: str) -> T:
        def exchange(queries: Round) -> list[Any]:
            answers = sites.answer_round(traffic.start_round(queries), queries)
            traffic.count(*_sizes(queries, answers, len(self.roster)))
            traffic.record(queries, answers)
            return [query.finish(answer) for query, answer in zip(queries, answers, strict=True)]

        traffic.guarded = self.policy is not None
        sites = Answerer(self.table, self.policy, traffic.scope)
        with one_blas_thread():
            return drive(analysis(), exchange)

    def close(self) -> None:
        """Nothing is open between analyses."""


def _sizes(queries: Round, answers: list[Any], sites: int) -> tuple[int, int]:
    """The bytes of numbers and names that would leave all sites, and the most that would leave one."""
    total, from_all, from_one = 0, 0, {"": 0}
    for query, answer in zip(queries, answers, strict=True):
        only, sizes = query.row_filter.only, list(parts(answer))
        asked = sites - len(query.row_filter.without) if only is None else len(only)
        total += sum(size * (asked if senders is None else senders) for size, senders in sizes)
        reply = sum(size for size, _ in sizes)
        from_all += reply if only is None else 0
        from_one |= {site: from_one.get(site, 0) + reply for site in only or ()}
    return total, from_all + max(from_one.values())
