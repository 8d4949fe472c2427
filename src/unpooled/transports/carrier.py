"""A carrier moves bytes. It is trusted with nothing: messages are signed and encrypted above it."""

from collections.abc import Sequence
from typing import Protocol

MAX_MESSAGE = 128 << 20


class Carrier(Protocol):
    def trip(self, request: bytes, sites: Sequence[str]) -> dict[str, bytes]:
        """Every site's reply, or a `TransportError`. The request may be delivered more than once."""

    def close(self) -> None: ...
