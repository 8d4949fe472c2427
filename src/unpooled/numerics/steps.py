"""Computations that need several rounds of communication, written as generators.

A generator yields a round's requests, is sent their answers in the same order, and at last returns its
result.
"""

from collections.abc import Generator, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

Request = TypeVar("Request")
T = TypeVar("T")
Steps: TypeAlias = Generator[Sequence[Request], Any, T]


def gather(analyses: Iterable[Steps[Request, T]]) -> Steps[Request, list[T]]:
    """Run independent analyses in the same rounds, and return their results in order.

    Together they take as many rounds as the longest takes alone.
    """
    running = dict(enumerate(analyses))
    results: dict[int, T] = {}
    answers: dict[int, Any] = dict.fromkeys(running)
    while True:
        asked: dict[int, Sequence[Request]] = {}
        for key, answer in answers.items():
            try:
                asked[key] = running[key].send(answer)
            except StopIteration as stop:
                results[key] = stop.value
        if not asked:
            return [results[key] for key in running]
        totals = iter((yield [query for queries in asked.values() for query in queries]))
        answers = {key: [next(totals) for _ in queries] for key, queries in asked.items()}
