import hashlib
import json
import re
import sqlite3
import tomllib
from contextlib import closing, suppress
from pathlib import Path

import msgspec
import pytest

import unpooled as up
from tests.deployments import Bench
from unpooled.cli import main
from unpooled.privacy.accounting import calibrate
from unpooled.site import approvals
from unpooled.study.plans import read_plan
from unpooled.study.running import prepare

PLAN = """format = 1
title = "A study"

[data]
files = ["rows.csv"]
site = "site"

[design]
where = "dose > 1"
treatment = "treated"
covariates = ["age", "sex"]

[primary]
outcome = "binomial"

[[secondary]]
name = "Regression"
formula = "gaussian ~ treated + age"

[[sensitivity]]
name = "Older, by weighting"
estimator = "ipw"
where = "age > 50"
"""


@pytest.fixture
def plan(patients, tmp_path):
    (tmp_path / "plans").mkdir()
    patients.to_csv(tmp_path / "plans/rows.csv", index=False)
    (path := tmp_path / "plans/study.toml").write_text(PLAN)
    return path


def edit(plan, old, new):
    assert old in plan.read_text()
    plan.write_text(plan.read_text().replace(old, new, 1))


def test_a_plan_gives_what_the_same_calls_give(plan, patients, capsys):
    assert main(["run", str(plan), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    results = {each["name"]: each["result"] for each in found["analyses"]}
    federation = up.Federation.from_frame(patients, site="site")
    effect = (federation, "binomial", "treated", ["age", "sex"])
    assert found["estimate"] == pytest.approx(up.ate(*effect, where="dose > 1").estimate)
    older = up.ate(*effect, estimator="ipw", where="dose > 1 and age > 50")
    assert results["Older, by weighting"]["estimate"] == pytest.approx(older.estimate)
    fit = up.glm(federation, "gaussian ~ treated + age", where="dose > 1")
    assert [term["estimate"] for term in results["Regression"]["terms"]] == pytest.approx(fit.params.tolist())

    digest = hashlib.sha256(plan.read_bytes()).hexdigest()
    assert digest == found["plan"]["sha256"]
    assert digest in plan.with_suffix(".html").read_text("utf-8")
    assert main(["run", str(plan), "--dry-run", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["scopes"] == {
        each["name"]: each["scope"] for each in found["analyses"]
    }


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format = 1", "format = 2", "reads format 1"),
        ('estimator = "ipw"', 'estimater = "ipw"', r"\[\[sensitivity\]\] number 1.*Did you mean 'estimator'"),
        ('estimator = "ipw"', 'estimator = "magic"', "number 1: estimator must be one of"),
        ('estimator = "ipw"', 'quick = "no"', "true or false"),
        ('estimator = "ipw"', "solver = { runds = 3 }", "Did you mean 'rounds'"),
        ('estimator = "ipw"', "privacy = { epsilon = 1.0 }", "for the whole plan"),
        ('estimator = "ipw"', 'unset = ["trim"]', "can't be unset"),
        ('estimator = "ipw"', 'analysis = "train"', "analysis must be one of"),
        ('where = "age > 50"', 'where = "age >"', "Can't read"),
        ('where = "age > 50"', "where = 3", "where must be text"),
        ('where = "dose > 1"', 'eligibility = "dose > 1"', "Did you mean 'where'"),
        ('name = "Regression"', 'name = "Table 1"', "is taken"),
        ("[design]", '[design]\nfamily = "poisson"', "'family' is not an option"),
        ('name = "Regression"', "", "Give the analysis a name"),
        ('outcome = "binomial"', "", "needs 'outcome'"),
        ("[primary]", '[protocol]\ntime_zer = "x"\n[primary]', "Did you mean 'time_zero'"),
        ("[primary]", "[privacy]\ndelta = 1e-6\n[primary]", "epsilon"),
        ('files = ["rows.csv"]', 'files = ["lost.csv"]', "start from its own folder"),
        ('files = ["rows.csv"]', 'url = "postgresql://me:secret@db/x"\nquery = "SELECT 1"', "password_env"),
        ('site = "site"', 'federation = "federation.toml"', "each site sets its own"),
    ],
)
def test_a_fault_anywhere_in_a_plan_is_found_before_any_round(plan, old, new, message):
    edit(plan, old, new)
    rounds = []
    with up.progress(rounds.append), pytest.raises(up.InputError, match=message):
        up.run_study(plan)
    assert not rounds


def test_a_sensitivity_analysis_starts_from_the_primary_one_as_it_ran(plan):
    edit(
        plan,
        'outcome = "binomial"',
        'outcome = "binomial"\nunset = ["covariates", "where"]\nmeasure = "ratio"',
    )
    options = {"outcome": "binomial", "treatment": "treated", "measure": "ratio"}
    primary, _, sensitivity = (step.call.options for step in read_plan(plan).steps)
    assert primary == options
    assert sensitivity == options | {"estimator": "ipw", "where": "age > 50"}


def test_a_further_analysis_that_fails_is_named_in_the_report(plan):
    edit(plan, "age > 50", "age > 500")
    with pytest.warns(up.UnpooledWarning, match="Older, by weighting"):
        study = up.run_study(plan)
    assert "No result for “Older, by weighting”" in study.report().html
    assert "Older, by weighting" not in study.results


def test_a_design_only_run_needs_no_outcome_and_asks_for_none(plan, patients):
    patients.drop(columns=["binomial", "gaussian"]).to_csv(plan.with_name("rows.csv"), index=False)
    assert main(["run", str(plan), "--design-only"]) == 0
    page = plan.with_name("study-design.html").read_text("utf-8")
    assert 'id="figure-overlap"' in page
    assert 'id="figure-balance"' in page
    edit(plan, "dose > 1", "binomial >= 0")
    with pytest.raises(up.InputError, match="reads no outcome"):
        up.run_study(plan, design_only=True)


def test_a_private_plan_shares_one_budget_and_runs_nothing_in_the_clear(plan):
    bounds = "{ age = [18, 100], dose = [0, 20], gaussian = [0, 10], treated = [0, 1] }"
    edit(
        plan, "[primary]", f'[privacy]\nepsilon = 6.0\nbounds = {bounds}\nlevels.sex = ["F", "M"]\n[primary]'
    )
    with prepare(plan, None, None, False, False) as study:
        assert len(study.scopes) == 3
        whole = sum(scope.privacy.mu**2 for scope in study.scopes)
        assert 0.999 < whole / calibrate(6.0, 1e-6) ** 2 <= 1
        assert re.search(
            r"whole plan is differentially private with epsilon (5\.|6 )", study.run().report().html
        )
    with pytest.raises(up.InputError, match="in the clear"):
        up.run_study(plan, design_only=True)


def test_operators_approve_a_plan_once_and_its_analyses_share_each_exchange(plan, patients, tmp_path, capsys):
    bench = Bench(tmp_path, patients, policy="")

    def exchange():
        with suppress(up.Waiting):
            return up.run_study(plan, federation=bench.federation)
        for site in bench.folders:
            bench.site_command(site, "answer", bench.exchange, "--yes")
        return None

    assert exchange() is None
    capsys.readouterr()
    for site in bench.folders:
        bench.site_command(site, "approve")
        shown = capsys.readouterr().out
        assert hashlib.sha256(plan.read_bytes()).hexdigest() in shown
        assert "5 of its 5 wait" in shown
        (code,) = re.findall(r"unpooled site approve (\w+)", shown)
        assert bench.site_command(site, "approve", code) == 0
        capsys.readouterr()
    edit(plan, "A study", "A study, renamed on the way")
    exchanges = 0
    while (study := exchange()) is None:
        exchanges += 1
        assert exchanges < 30
    assert exchanges == max(result.rounds for result in study.results.values())

    assert not study.warnings
    assert "replayed" in exchange().warnings[0]

    edit(plan, 'site = "site"', 'site = "site"\npolicy = true')
    rehearsed = up.run_study(plan)
    assert study.primary.estimate == pytest.approx(rehearsed.primary.estimate, rel=1e-8)
    assert study.report().tables["baseline"].equals(rehearsed.report().tables["baseline"])


def test_a_plans_code_does_not_cover_a_scope_that_arrives_later(plan, patients, tmp_path):
    bench = Bench(tmp_path, patients, policy="")
    with bench.connected() as federation:
        with pytest.raises(up.PolicyError, match="waits for approval"):
            up.run_study(plan, federation=federation)
        with bench.folders["lyon"].log() as log:
            (seen,) = approvals.bundles(approvals.pending(log))
        with pytest.raises(up.PolicyError):
            up.glm(federation.for_plan(*msgspec.structs.astuple(seen.plan)), "poisson ~ dose")
    assert bench.site_command("lyon", "approve", seen.code) == 2
    with bench.folders["lyon"].log() as log:
        assert not approvals.standing(log)


def test_init_drafts_a_plan_that_runs_and_overwrites_nothing(patients, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    patients[["site", "age", "sex", "treated", "binomial"]].assign(**{'a "b"\n= 1': patients.dose}).to_csv(
        "rows.csv", index=False
    )
    Path("plans").mkdir()
    command = ["init", "rows.csv", "--site", "site", "--missing-codes", "age=-1", "--out"]
    assert main([*command, "plans/a.toml", "--treatment", "treated", "--outcome", "binomial"]) == 0
    draft = Path("plans/a.toml").read_text("utf-8")
    assert tomllib.loads(draft)["data"] == {
        "files": ["../rows.csv"],
        "site": "site",
        "missing_codes": {"age": ["-1"]},
    }
    assert len(tomllib.loads(draft)["design"]["covariates"]) == 3
    assert up.run_study("plans/a.toml").primary.n == 900
    assert main([*command, "plans/a.toml"]) == 2
    assert main(["run", "plans/a.toml", "--report", "plans/a.toml"]) == 2
    assert Path("plans/a.toml").read_text("utf-8") == draft
    assert main([*command, "plans/b.toml"]) == 0
    assert main(["run", "plans/b.toml"]) == 2
    assert "needs 'outcome', 'treatment'" in capsys.readouterr().err


def test_a_plan_finds_its_database_beside_itself(plan, patients):
    pytest.importorskip("sqlalchemy")
    with closing(sqlite3.connect(plan.with_name("rows.db"))) as database:
        patients.to_sql("patients", database, index=False)
    edit(plan, 'files = ["rows.csv"]', 'url = "sqlite:///rows.db"\nquery = "SELECT * FROM patients"')
    assert up.run_study(plan).primary.n == (patients.dose > 1).sum()


def test_a_plan_has_a_database_for_each_site(plan, patients, monkeypatch):
    pytest.importorskip("sqlalchemy")
    for site, rows in patients.groupby("site"):
        with closing(sqlite3.connect(plan.with_name(f"{site}.db"))) as database:
            rows.to_sql("patients", database, index=False)
    urls = ", ".join(f'{site} = "sqlite:///{site}.db"' for site in ("lyon", "oslo", "rome"))
    expected = up.run_study(plan).primary.estimate
    edit(plan, 'files = ["rows.csv"]', f'url = {{ {urls} }}\nquery = "SELECT * FROM patients"')
    assert up.run_study(plan).primary.estimate == pytest.approx(expected)
    edit(plan, "query =", 'password_env = { oslo = "OSLO_PASSWORD" }\nquery =')
    monkeypatch.delenv("OSLO_PASSWORD", raising=False)
    with pytest.raises(up.InputError, match="password_env names is not set"):
        up.run_study(plan)
