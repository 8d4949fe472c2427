"""Stores a whole deployment, and one query of each kind, as the running version writes them.

    python tests/stored/store_deployment.py FOLDER

Run it once for a release, with that release's code. What it stored is never made again.
"""

import json
import shutil
import sqlite3
import sys
import tempfile
import warnings
from contextlib import closing, suppress
from pathlib import Path
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[1]))

from catalogue import CALLS, rows
from deployments import Bench

import unpooled as up
from unpooled.engine.encoding import encode
from unpooled.engine.shapes import split
from unpooled.queries.scope import QUERIES
from unpooled.site import approvals
from unpooled.site.answering import Answerer
from unpooled.transports import network

FINISHED = ("glm", "trial_ate", "private mean")
# Each of these stops for want of one site's reply to this round.
UNFINISHED = {"glm, firth": 3, "ate": 4, "cox": 3, "private glm": 4}


def one_of_each_query():
    """The smallest request and answer of each kind. Tiny sites and a policy each bring some."""
    found, answer_round = {}, Answerer.answer_round

    def recording(answerer, number, queries):
        answers = answer_round(answerer, number, queries)
        for query, answer in zip(queries, answers, strict=True):
            pair = [encode(query), encode(split(answer))]
            kind = type(query).__name__
            found[kind] = min(found.get(kind, pair), pair, key=lambda each: len(b"".join(each)))
        return answers

    tiny = rows().assign(site=lambda each: each.index % 100)
    with patch.object(Answerer, "answer_round", recording):
        for frame, policy in [(rows(), None), (rows(), up.Policy()), (tiny, None)]:
            for call in CALLS.values():
                with suppress(up.UnpooledError):
                    call(up.Federation.from_frame(frame, "site", policy=policy))
    assert {*found} == {each.__name__ for each in QUERIES}, {each.__name__ for each in QUERIES} - {*found}
    return found


def approve(bench):
    for home in bench.homes.values():
        with home.log() as log:
            for entry in approvals.pending(log):
                approvals.decide(log, entry, True)


def deploy(place):
    """Every call is approved. Some have finished, and some are half done."""
    bench = Bench(place, rows(), "epsilon = 20.0")
    for name in bench.homes:
        bench.edit(name, bench.data(name), f"../{name}.parquet")
    results = {}
    for name, call in CALLS.items():
        for _ in range(1 + (name == "check")):  # It lists the columns, and then asks about them.
            with bench.connected() as sites, suppress(up.UnpooledError):
                call(sites)
            approve(bench)
    for name in FINISHED:
        with bench.connected() as sites:
            results[name] = CALLS[name](sites).to_dict()
    for name, last in UNFINISHED.items():
        stop = len(bench.requests) + last
        bench.meddle = lambda site, reply, stop=stop: reply[: -1 if len(bench.requests) == stop else None]
        with bench.connected() as sites, suppress(up.TransportError):
            CALLS[name](sites)
    for station in bench.stations.values():
        station.close()
    with bench.homes["lyon"].log() as log:
        return {"finished": results, "unfinished": list(UNFINISHED), "charged": log.charged()}


def store(folder):
    with tempfile.TemporaryDirectory() as name:
        place = Path(name)
        expected = deploy(place) | {"approved": list(CALLS)}
        network.create(place / "flare", "stored", "analyst", "localhost:8002")
        with (place / "flare" / "network.toml").open("a") as roster:
            print((place / "study" / "network.toml").read_text().partition("[sites]")[2], file=roster)
        network.provision(place / "flare" / "network.toml")
        for path in place.rglob("*.sqlite"):
            with closing(sqlite3.connect(path)) as database:
                database.execute("VACUUM")
        (place / "queries.msgpack").write_bytes(encode(one_of_each_query()))
        (place / "expected.json").write_text(json.dumps(expected))
        shutil.make_archive(str(folder / "deployment"), "xztar", place)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    store(Path(sys.argv[1]))
