"""A deployment that a released version set up goes on working: its keys, kits, approvals, runs and ledgers.

tests/stored/store_deployment.py made each one, with that version.
"""

import json
import shutil
from pathlib import Path

import pytest

import unpooled as up
from tests.catalogue import CALLS, PRIVACY, rows
from tests.deployments import Bench
from unpooled.engine.encoding import decode, tag_of
from unpooled.engine.shapes import Split, join, leaves, size
from unpooled.report.disclosure import KINDS
from unpooled.site import approvals
from unpooled.transports.flare import kits
from unpooled.transports.messages import AnyQuery

STORED = sorted(Path(__file__).parent.glob("stored/format-*/deployment.tar.xz"))
# The first release cut its grid of times from their mean, and a trial's meat was in another form.
CHANGED_METHOD = ["cox", "trial_ate"]
# A log or a journal shows these, and a run that holds one starts again.
CHANGED_QUERIES = ["GlmClusters", "TrialSpread", "WeightedSlopes", "WeightedSpread"]
CHANGED_ANSWERS = ["GlmClusters", "CoxScores", "WeightedSpread"]


@pytest.fixture(params=STORED, ids=lambda archive: archive.parent.name)
def place(request, tmp_path):
    shutil.unpack_archive(request.param, tmp_path, filter="data")
    return tmp_path


@pytest.fixture
def expected(place):
    return json.loads((place / "expected.json").read_text())


def charged(bench):
    with bench.folders["lyon"].log() as log:
        return log.charged()


def estimates(result):
    return [each["estimate"] for each in result.get("terms") or [result]]


def test_every_kind_of_query_and_answer_still_reads(place):
    stored = decode((place / "queries.msgpack").read_bytes(), dict[str, tuple[bytes, bytes]])
    assert len(stored) >= 52
    for kind, (query, answer) in stored.items():
        shape, numbers = decode(answer, Split)
        assert kind in KINDS and [*leaves(shape)] and size(shape) == len(numbers)
        if kind not in CHANGED_QUERIES:
            assert tag_of(type(decode(query, AnyQuery))) == kind
        if kind not in CHANGED_ANSWERS:
            assert join(shape, numbers) is not None


def test_every_approval_still_holds(place, expected):
    bench = Bench.reopened(place)
    for name in expected["approved"]:
        with bench.connected(fresh=True) as sites:
            CALLS[name](sites)
    with bench.folders["lyon"].log() as log:
        assert approvals.pending(log) == []
    assert bench.site_command("lyon", "audit") == 0


def test_a_finished_run_replays_and_costs_nothing(place, expected):
    bench = Bench.reopened(place)
    for name in expected["finished"].keys() - CHANGED_METHOD:
        before = expected["finished"][name]
        with bench.connected() as sites:
            assert estimates(CALLS[name](sites).to_dict()) == pytest.approx(estimates(before))
    assert (bench.requests, charged(bench)) == ([], pytest.approx(expected["charged"]))


def test_an_unfinished_run_goes_on_and_is_charged_once(place, expected):
    bench, rehearsal = Bench.reopened(place), up.Federation.from_frame(rows(), "site", policy=up.Policy())
    for name in (name for name in expected["unfinished"] if name not in CHANGED_METHOD):
        asked = len(bench.requests)
        with bench.connected() as sites:
            result = CALLS[name](sites)
        assert len(bench.requests) - asked < result.rounds
        if not result.privacy:
            assert estimates(result.to_dict()) == pytest.approx(estimates(CALLS[name](rehearsal).to_dict()))
    assert charged(bench) == pytest.approx(expected["charged"])


@pytest.mark.parametrize("name", CHANGED_METHOD)
def test_a_run_whose_method_has_changed_starts_again_and_says_so_once(place, name, caplog):
    bench = Bench.reopened(place)
    for _ in range(2):
        with bench.connected() as sites:
            assert CALLS[name](sites).n == len(rows())
    assert caplog.text.count("starts from its first round") == 1


def test_a_private_run_that_cannot_go_on_is_not_charged_again_in_silence(place, expected):
    bench = Bench.reopened(place)
    with bench.connected() as sites, pytest.raises(up.StorageError, match="privacy budget again"):
        up.glm(sites, "died ~ age + sex", "binomial", solver=up.FedAvg(rounds=5), privacy=PRIVACY)
    assert charged(bench) == pytest.approx(expected["charged"])


def test_the_kits_for_nvflare_still_read(place, monkeypatch):
    monkeypatch.setattr(kits, "fault", lambda *_: None)  # Their certificates last two years.
    for name, role in [("server", "server"), ("analyst", "coordinator"), ("lyon", "site")]:
        assert kits.read(place / "flare" / "kits" / name / "flare", role).role == role
