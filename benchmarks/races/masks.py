"""One secure sum over NVFlare, beside the same round without the ring and the masks.

The product can't turn masks off, so this patches its own rehearsal. Every round is still signed, encrypted,
logged and journalled. Sites answer with ready numbers, so no time goes on rows.
"""

import os
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl

import unpooled as up
from races.clock import Answer, Contender
from unpooled.engine.rounds import RowFilter
from unpooled.engine.shapes import Split
from unpooled.formula.matrices import Design
from unpooled.queries.scope import Scope
from unpooled.queries.setup import ColumnSums
from unpooled.site.answering import Answerer
from unpooled.study.rehearsal import Rehearsal
from unpooled.transports import secure_sum
from unpooled.transports.messages import PlanLabel, Reply
from unpooled.transports.traffic import Traffic

NUMBERS, SITES = 100_000, 10
MASKED, CLEAR, PADDED = "masked", "float64", "padded float64"
_contribute, _totals = secure_sum.contribute, secure_sum.totals


@cache
def _numbers(site):
    return np.random.default_rng([*site.encode()]).normal(0, 1000, NUMBERS)


def at_a_site():
    def contribute(request, digest, answers, *rest):
        if request.plan.title == MASKED:
            return _contribute(request, digest, answers, *rest)
        ((shape, numbers),) = answers
        width = secure_sum.ring.BYTES if request.plan.title == PADDED else 8
        return Reply(digest, (shape,), numbers.tobytes().ljust(width * NUMBERS, b"\0"))

    secure_sum.contribute = contribute
    Answerer.answer_round = lambda answerer, *_: [_numbers(answerer._sites[0])]


def _add(request, replies):
    if request.plan.title == MASKED:
        return _totals(request, replies)
    total = sum(np.frombuffer(reply.masked, count=NUMBERS) for reply in replies.values())
    return [Split(next(iter(replies.values())).shapes[0], total)]


def _round(remote, title):
    def analysis():
        return (yield [ColumnSums(RowFilter(("x",)), Design(((),)))])[0]

    scope = Scope(RowFilter(("x",)), (), ("ColumnSums",), roster=remote.roster)
    labelled = replace(remote, label=PlanLabel(title, "0" * 64, 1))
    return labelled.run(analysis(), Traffic(scope, lambda _: None), b"")


@contextmanager
def contenders(baseline, _):
    here, rows = Path(__file__).parent, pl.DataFrame({"x": np.arange(20.0)})
    paths = os.pathsep.join([str(here / "unmasked"), str(here.parent), os.environ["PYTHONPATH"]])
    with (
        patch.dict(os.environ, PYTHONPATH=paths),
        patch.object(secure_sum, "totals", _add),
        tempfile.TemporaryDirectory() as folder,
        Rehearsal(Path(folder), {f"site{place}": rows for place in range(SITES)}, "nvflare") as rehearsal,
        up.connect(rehearsal.federation, fresh=True) as federation,
    ):
        _round(federation._transport, MASKED)
        yield [
            Contender(title, partial(_round, federation._transport, title), Answer)
            for title in (MASKED, baseline)
        ]
