"""What users stored in each format still opens whole. The files in tests/stored are never made again.

For a new format, `python -m tests.test_stored` adds a folder beside the old ones.
"""

import json
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import msgspec
import pandas as pd
import pytest

import unpooled as up
from tests.deployments import Bench
from unpooled.cli import main
from unpooled.engine.encoding import decode
from unpooled.report.disclosure import describe_reply, describe_scope
from unpooled.site.log import Log
from unpooled.transports.journal import Journal, Run
from unpooled.transports.messages import Heading

STORED = Path(__file__).parent / "stored"
NEW_ROWS = pd.DataFrame({"x1": [-1.0, 0.5], "x3": [0, 1]})


@pytest.fixture(params=sorted(STORED.glob("format-*")), ids=lambda folder: folder.name)
def stored(request, tmp_path):
    shutil.unpack_archive(request.param / "files.tar.xz", tmp_path, filter="data")
    return tmp_path, json.loads((request.param / "expected.json").read_text())


def test_an_audit_log_keeps_its_chain_its_answers_and_its_ledger(stored):
    folder, expected = stored
    with Log(folder / "log.sqlite") as log:
        answers = [entry for entry in log.verified() if entry.kind == "answered"]
        assert (len(answers), log.charged()) == (expected["rounds"], pytest.approx(expected["charged"]))
    for entry in answers:
        assert "Purpose" in describe_scope(entry) and f"Round {entry.round} " in describe_reply(entry, True)


def test_a_journal_keeps_its_requests_and_its_totals(stored):
    folder, expected = stored
    with closing(sqlite3.connect(folder / "journal.sqlite")) as database:
        keys = database.execute("SELECT run, number FROM rounds").fetchall()
    assert len(keys) == expected["rounds"]
    with closing(Journal(folder / "journal.sqlite")) as journal:
        for run, number in keys:
            found = journal.round(Run(run, "", ""), number, b"", b"")
            assert decode(found.request, Heading).scope.roster
            assert len(found.totals.answers) == len(msgspec.msgpack.decode(found.request)["queries"])


def test_a_model_predicts_as_it_did(stored):
    folder, expected = stored
    assert list(up.Model.load(folder / "model.json").predict(NEW_ROWS)) == pytest.approx(
        expected["predictions"]
    )


def test_a_plan_runs_to_the_same_answer(stored, capsys):
    folder, expected = stored
    assert main(["example", str(folder / "rows")]) == 0
    assert _primary(shutil.copy(folder / "study.toml", folder / "rows")) == pytest.approx(
        expected["primary"], rel=1e-3
    )


def _primary(plan):
    return next(iter(up.run_study(plan).results.values())).estimate


def store(folder):
    rows = pd.DataFrame(up.simulation.varied(0, n=900).rows.to_dict(as_series=False))
    rows = rows.assign(
        site="s" + rows.site.astype(str), died=1 * (rows.y > 1), days=(50 * rows.y.abs()).round() + 1
    )
    rows["x2"] = rows.x2.mask(rows.index % 4 == 0)
    with tempfile.TemporaryDirectory() as name:
        scratch, files = Path(name), Path(name, "files")
        files.mkdir()
        with (bench := Bench(scratch, rows)).connected() as sites:
            results = [
                up.glm(sites, "died ~ bs(x1, df=4) + C(x3)", "binomial", cov="robust"),
                up.glm(sites, "y ~ x2", missing="impute", imputations=2),
                up.ate(sites, "y", "treated", "x1", subgroups="x3"),
                up.overlap(sites, "treated", "x1", propensity_model="forest", folds=2),
                up.trial_ate(sites, "y", "treated", "x1"),
                up.cox(sites, "x1", "days", "died"),
                up.survival_effect(sites, "days", "died", "treated", "x1"),
                up.describe(sites, ["x1", "x3"], by="treated"),
                up.count(sites, privacy=up.Privacy(1.0)),
                model := up.train(sites, "died ~ x1 + C(x3)", up.MLP([2]), solver=up.FedAvg(rounds=3)),
            ]
        model.save(files / "model.json")
        with bench.folders["s1"].log() as log:
            charged = log.charged()
        for source in (next(scratch.glob("s1/**/log.sqlite")), next(scratch.glob("study/**/journal.sqlite"))):
            with closing(sqlite3.connect(source)) as database:
                database.execute("VACUUM INTO ?", [str(files / source.name)])
        main(["example", str(scratch / "example")])
        shutil.copy(scratch / "example" / "study.toml", files)
        expected = {
            "rounds": sum(each.rounds for each in results),
            "charged": charged,
            "predictions": list(model.predict(NEW_ROWS)),
            "primary": _primary(scratch / "example" / "study.toml"),
        }
        folder.mkdir()
        shutil.make_archive(str(folder / "files"), "xztar", files)
        (folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


if __name__ == "__main__":
    store(STORED / f"format-{sys.argv[1]}")
