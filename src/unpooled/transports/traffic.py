"""What a transport does for an analysis, and what it tells of the run."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from unpooled.engine.rounds import Analysis, Round
from unpooled.engine.sums import PerSite, unmasked
from unpooled.errors import ConvergenceError, PolicyError
from unpooled.formula.matrices import Groups
from unpooled.queries.private import cost
from unpooled.queries.scope import Scope, contents

T = TypeVar("T")


@dataclass
class Traffic:
    """Round trips, the bytes that left all sites, and the most from one in a round.

    `spent` is privacy, as a squared mu, and `guarded` says that a site policy was in force. `outputs` counts
    the queries by their words, and `named` has the sites that each kind told apart from the rest.
    Real sites also have `site_bytes`, the time that the run `began`, and whether it was all `replayed`.
    """

    scope: Scope
    progress: Callable[[int], None] | None
    rounds: int = 0
    bytes_sent: int = 0
    largest_reply: int = 0
    spent: float = 0.0
    masked: bool = False
    guarded: bool = False
    began: str = ""
    replayed: bool = False
    notes: list[str] = field(default_factory=list)
    outputs: Counter[str] = field(default_factory=Counter)
    named: dict[str, set[str]] = field(default_factory=dict)
    site_bytes: Counter[str] = field(default_factory=Counter)

    def start_round(self, queries: Round) -> int:
        if self.rounds >= self.scope.max_rounds:
            raise ConvergenceError(f"The analysis did not finish within its {self.scope.max_rounds} rounds.")
        if (guarantee := self.scope.privacy) is not None:
            self.spent += cost(queries)
            if self.spent > guarantee.mu**2 * (1 + 1e-9):
                raise PolicyError("The analysis would spend more privacy than it was given.")
        self.rounds += 1
        if self.progress is not None:
            self.progress(self.rounds)
        return self.rounds

    def include(self, earlier: "Traffic") -> None:
        """Count an earlier stage of the same analysis too."""
        self.rounds += earlier.rounds
        self.count(earlier.bytes_sent, earlier.largest_reply)
        self.notes = [*dict.fromkeys([*earlier.notes, *self.notes])]

    def count(self, total: int, largest: int) -> None:
        self.bytes_sent += total
        self.largest_reply = max(self.largest_reply, largest)

    def record(self, queries: Round, answers: Sequence[Any]) -> None:
        for query, answer in zip(queries, answers, strict=True):
            self.outputs[query.releases.words] += 1
            named, chosen = (
                self.named.setdefault(query.releases.words, set()),
                query.row_filter.only or query.row_filter.without,
            )
            named.update(_own_rows(answer), chosen if len(chosen) == 1 else ())
            named.update(*(part.own for part in contents(query) if isinstance(part, Groups)))


def _own_rows(answer: Any) -> Iterator[str]:
    return (site for _, part in unmasked(answer) if isinstance(part, PerSite) for site in part.sites)


class Transport(Protocol):
    @property
    def roster(self) -> tuple[str, ...]: ...

    def run(self, analysis: Callable[[], Analysis[T]], traffic: Traffic, call: str) -> T:
        """Drive an analysis within its traffic's scope. `call` is its public name and options."""

    def close(self) -> None: ...
