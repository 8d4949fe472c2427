"""Saving a round by asking early what an analysis will ask later."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeVar

from unpooled.engine.encoding import encode
from unpooled.engine.rounds import Analysis, Round
from unpooled.errors import UnpooledError

T = TypeVar("T")


def with_look_ahead(analysis: Analysis[T], look_aheads: Sequence[Analysis[Any]]) -> Analysis[T]:
    """Run an analysis, and ask the look-ahead analyses' queries in the same rounds.

    The results of those `look_aheads` are dropped. Answers are cached, so no query is asked twice.
    """
    known: dict[bytes, Any] = {}
    waiting: dict[Analysis[Any], Round] = {}

    def advance(runner: Analysis[Any]) -> None:
        queries = waiting.pop(runner) if runner in waiting else next(runner)
        while all(encode(query) in known for query in queries):
            queries = runner.send([known[encode(query)] for query in queries])
        waiting[runner] = queries

    while True:
        try:
            advance(analysis)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        for scout in look_aheads:
            with suppress(StopIteration, UnpooledError):
                advance(scout)
        asked = {encode(query): query for queries in waiting.values() for query in queries}
        new = {key: query for key, query in asked.items() if key not in known}
        known |= zip(new, (yield list(new.values())), strict=True)
