"""What a transport does for an analysis, and what it tells of the run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from unpooled.errors import ConvergenceError, PolicyError
from unpooled.queries.private import cost
from unpooled.queries.rounds import Analysis, Round
from unpooled.queries.scope import Scope

T = TypeVar("T")


@dataclass
class Traffic:
    """Round trips, the bytes that left all sites, and the most from one in a round.

    `spent` is privacy, as a squared mu.
    """

    scope: Scope
    progress: Callable[[int], None]
    rounds: int = 0
    bytes_sent: int = 0
    largest_reply: int = 0
    spent: float = 0.0
    masked: bool = False
    notes: list[str] = field(default_factory=list)

    def start_round(self, queries: Round) -> int:
        if self.rounds >= self.scope.max_rounds:
            raise ConvergenceError(f"The analysis did not finish within its {self.scope.max_rounds} rounds.")
        if (guarantee := self.scope.privacy) is not None:
            self.spent += cost(queries)
            if self.spent > guarantee.mu**2 * (1 + 1e-9):
                raise PolicyError("The analysis would spend more privacy than it was given.")
        self.rounds += 1
        self.progress(self.rounds)
        return self.rounds

    def count(self, total: int, largest: int) -> None:
        self.bytes_sent += total
        self.largest_reply = max(self.largest_reply, largest)


class Transport(Protocol):
    @property
    def roster(self) -> tuple[str, ...]: ...

    def run(self, analysis: Analysis[T], traffic: Traffic, plan: bytes) -> T:
        """Drive an analysis within its traffic's scope. `plan` is the same whenever the call is."""

    def close(self) -> None: ...
