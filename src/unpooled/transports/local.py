"""The in-process transport. All sites are segments of one table, so many small ones cost no Python loop."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from os import cpu_count
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

from unpooled.errors import ConvergenceError, PolicyError
from unpooled.queries.rounds import Analysis, Round, drive
from unpooled.queries.scope import Scope
from unpooled.queries.selection import Table, Workspace
from unpooled.queries.sums import parts
from unpooled.site.answering import Answerer
from unpooled.site.policy import Policy

T = TypeVar("T")
_MAX_THREADS = 8


@dataclass
class Traffic:
    """Round trips, the bytes of numbers and names that left all sites, and the most from one in a round."""

    rounds: int = 0
    bytes_sent: int = 0
    largest_reply: int = 0

    def count(self, queries: Round, answers: list[Any], sites: int) -> None:
        from_all, from_one = 0, {"": 0}
        for query, answer in zip(queries, answers, strict=True):
            only, sizes = query.sample.only, list(parts(answer))
            asked = sites - len(query.sample.without) if only is None else len(only)
            self.bytes_sent += sum(size * (asked if senders is None else senders) for size, senders in sizes)
            reply = sum(size for size, _ in sizes)
            from_all += reply if only is None else 0
            from_one |= {site: from_one.get(site, 0) + reply for site in only or ()}
        self.rounds += 1
        self.largest_reply = max(self.largest_reply, from_all + max(from_one.values()))


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController()


@dataclass(frozen=True)
class InProcess:
    table: Table
    policy: Policy | None

    @property
    def roster(self) -> tuple[str, ...]:
        return self.table.sites

    def run(self, scope: Scope, analysis: Analysis[T], progress: Callable[[int], None]) -> tuple[T, Traffic]:
        if scope.roster != self.roster:
            raise PolicyError("The scope's roster is not this federation's.")
        traffic = Traffic()

        def exchange(queries: Round) -> list[Any]:
            if traffic.rounds >= scope.max_rounds:
                raise ConvergenceError(f"The analysis did not finish within its {scope.max_rounds} rounds.")
            progress(traffic.rounds + 1)
            answers = [sites.answer(query) for query in queries]
            traffic.count(queries, answers, len(self.roster))
            return answers

        # Blocks run side by side, which beats BLAS's own threads on matrices this small.
        with ThreadPoolExecutor(min(cpu_count() or 1, _MAX_THREADS)) as threads, _blas().limit(limits=1):
            sites = Answerer(self.table, self.policy, scope, Workspace(threads))
            return drive(analysis, exchange), traffic
