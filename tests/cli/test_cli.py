"""The command line."""

import csv
import json

import pytest

import unpooled as up
from unpooled.cli import main


@pytest.fixture
def file(patients, tmp_path):
    patients.to_csv(tmp_path / "all.csv", index=False)
    return str(tmp_path / "all.csv")


def test_the_demo_finds_the_truth_that_meta_analysis_cannot(capsys):
    assert main(["demo", "--json"]) == 0
    demo = json.loads(capsys.readouterr().out)
    assert demo["ci"][0] < demo["true_effect"] < demo["ci"][1]
    assert "registry" in demo["meta_analysis"]["error"]
    assert main(["demo"]) == 0
    assert "true effect" in capsys.readouterr().out


def test_commands_give_python_s_results(patients, file, capsys):
    federation = up.Federation.from_frame(patients, "site")
    effect = ["ate", file, "--site", "site", "--outcome", "binomial", "--treatment", "treated"]
    assert main([*effect, "--covariates", "age + sex", "--measure", "ratio", "--no-normalize", "--json"]) == 0
    ours = up.ate(federation, "binomial", "treated", "age + sex", measure="ratio", normalize=False)
    assert json.loads(capsys.readouterr().out)["ci"] == pytest.approx(ours.conf_int())

    assert main(["glm", file, "--formula", "poisson ~ age", "--family", "poisson", "--json"]) == 0
    terms = json.loads(capsys.readouterr().out)["terms"]
    expected = up.glm(federation, "poisson ~ age", "poisson").bse.to_dict()
    assert {term["name"]: term["std_error"] for term in terms} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--formula", "gaussian ~ agee"], "Did you mean 'age'"),
        (["--formula", "gaussian ~ I(open('x'))"], "not allowed"),
        (["--formula", "gaussian ~ age", "--missing-codes", "age"], "COLUMN=VALUE"),
        (["--formula", "gaussian ~ age", "absent.csv"], "absent.csv"),
        ([], "--formula"),
    ],
)
def test_bad_input_exits_with_two(file, capsys, options, message):
    assert main(["glm", file, *options]) == 2
    printed = capsys.readouterr()
    assert message in printed.err
    assert not printed.out


def test_a_level_cannot_steer_the_terminal(patients, tmp_path, capsys):
    patients.replace({"sex": {"M": "M\x1b[2J"}}).to_csv(path := tmp_path / "all.csv")
    assert main(["glm", str(path), "--formula", "gaussian ~ sex"]) == 0
    assert "M\\x1b[2J" in capsys.readouterr().out


def test_simulate_writes_a_table_and_box_plots(tmp_path):
    assert main(["simulate", "--runs", "3", "--overlap", "none", "--out", str(tmp_path)]) == 0
    with (tmp_path / "table.csv").open() as table:
        refused = {(row["design"], row["estimator"]): row["refused"] for row in csv.DictReader(table)}
    assert (len(refused), refused["A", "meta"], refused["B", "default"]) == (10, "3", "0")
    assert (tmp_path / "boxplots.png").read_bytes().startswith(b"\x89PNG")
