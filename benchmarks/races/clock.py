"""Timing contenders in turn, and judging the result."""

import gc
import json
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_MOST_RUNS = 30


class Answer(NamedTuple):
    """`seconds` replaces the time on our clock, for a contender that times itself."""

    values: Any = ()
    errors: Any = None
    rounds: int | None = None
    seconds: float | None = None
    peak: int | None = None


class Contender(NamedTuple):
    """Only `work` is timed. `read` makes an Answer of what it returns."""

    name: str
    work: Callable[[], Any]
    read: Callable[[Any], Answer] = lambda answer: Answer(*answer)


@dataclass(frozen=True)
class Case:
    """`prepare` takes a Scratch and gives the contenders, ours first.

    `most` is the target for our time over the fastest peer's, `rounds` for our rounds, and `peak` for our
    bytes of memory. `tolerance` is how far answers may differ: in our standard errors, if there are any.
    """

    name: str
    prepare: Callable[[Any], AbstractContextManager[list[Contender]]]
    tolerance: float = 0.05
    beside: str = ""
    reach: str = ""
    most: float | None = None
    rounds: int | None = None
    peak: int | None = None


class Finish(NamedTuple):
    name: str
    seconds: float
    answer: Answer


def race(contenders, budget):
    """Each one's best time. They take turns, so that a busy spell falls on all, for `budget` seconds each."""
    spent, best = [0.0] * len(contenders), [None] * len(contenders)
    gc.collect()
    for turn in range(_MOST_RUNS):
        for place, (name, work, read) in enumerate(contenders):
            # A first run pays for late imports, so all but the slowest get a second.
            if spent[place] > budget * (3 if turn == 1 else 1):
                continue
            start = time.perf_counter()
            result = work()
            seconds = time.perf_counter() - start
            spent[place] += seconds
            answer = read(result)
            finish = Finish(name, answer.seconds or seconds, answer)
            best[place] = min(best[place] or finish, finish, key=lambda each: each.seconds)
    return best


def gap(ours, theirs):
    """The largest difference in values, and in errors if both have them."""
    if not len(theirs.values):
        return 0.0
    gaps = np.subtract(ours.values, theirs.values)
    if ours.errors is not None:
        gaps = gaps / ours.errors
        if theirs.errors is not None:
            gaps = np.r_[gaps, np.divide(theirs.errors, ours.errors) - 1]
    return float(np.abs(gaps).max(initial=0))


def python(*arguments):
    """Work that runs a whole process, which can import this package, and returns what it printed."""

    def work():
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
        if done.returncode:
            raise RuntimeError(done.stderr[-500:])
        return done.stdout

    return work


def printed_answer(text):
    return Answer(*json.loads(text))
