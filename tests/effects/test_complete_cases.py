"""An effect stops, until the user chooses, where complete cases would lose over a tenth of an arm."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.special import expit

import unpooled as up
from tests.deployments import Bench
from unpooled.analyses.calls import Call
from unpooled.cli import main

EFFECTS = {
    "ate": {"outcome": "gaussian"},
    "trial_ate": {"outcome": "gaussian"},
    "survival_effect": {"time": "days", "event": "binomial"},
}
EACH_EFFECT = pytest.mark.parametrize("kind", EFFECTS)
POLICIES = pytest.mark.parametrize("policy", [None, up.Policy()])


def effect(kind, **options):
    return Call(kind, {**EFFECTS[kind], "treatment": "treated", "covariates": "age + dose", **options})


def lacking(patients, count, column="dose", arm=1):
    """300 rows in each arm, of which `count` in one lack the column."""
    rows = patients.groupby("treated").head(300).reset_index(drop=True)
    return rows.assign(
        **{column: rows[column].mask(rows.index.isin(rows.index[rows.treated == arm][:count]))}
    )


def sites_of(rows, policy=None):
    return up.Federation.from_frame(rows, "site", policy=policy)


@POLICIES
@EACH_EFFECT
@pytest.mark.parametrize(("arm", "name"), [(0, "control"), (1, "treated")])
def test_a_tenth_passes_and_one_more_stops(patients, kind, policy, arm, name):
    assert effect(kind).on(sites_of(lacking(patients, 30, arm=arm), policy)).n == 570
    with pytest.raises(up.DataError, match=f"31 of 300 {name} rows.*'dose'.*'impute'.*'drop'") as refusal:
        effect(kind).on(sites_of(lacking(patients, 31, arm=arm), policy))
    assert "missing_outcomes" not in str(refusal.value)


@POLICIES
@EACH_EFFECT
def test_either_choice_goes_on_and_dropping_needs_no_new_approval(patients, kind, policy):
    rows = lacking(patients, 90)
    sites = sites_of(rows, policy)
    dropped = effect(kind, missing="drop")
    assert dropped.on(sites).estimate == pytest.approx(
        effect(kind).on(sites_of(rows.dropna(), policy)).estimate
    )
    assert dropped.scope(sites).digest == effect(kind).scope(sites).digest
    assert effect(kind, missing="impute", imputations=2).on(sites).n == 600


def test_missing_outcomes_count_unless_they_are_weighted_for(patients):
    sites = sites_of(lacking(patients, 60, "gaussian"))
    with pytest.raises(up.DataError, match=r"'gaussian'.*missing_outcomes='weight'"):
        effect("ate").on(sites)
    assert effect("ate", missing_outcomes="weight").on(sites).n == 600


def test_rows_that_lack_the_treatment_are_lost_from_some_arm(patients):
    with pytest.raises(up.DataError, match=r"100 of 600 rows.*'treated'"):
        effect("ate").on(sites_of(lacking(patients, 100, "treated")))


def test_a_small_loss_is_not_counted_aloud_under_a_policy(patients):
    rows = lacking(patients, 3)
    rows = rows[(rows.treated == 0) | (rows.groupby("treated").cumcount() < 25)]
    with pytest.raises(up.DataError, match="over a tenth of the treated rows") as refusal:
        effect("ate").on(sites_of(rows, up.Policy()))
    assert not any(map(str.isdigit, str(refusal.value)))


def test_real_sites_name_the_column(patients, tmp_path):
    with Bench(tmp_path, lacking(patients, 90)).connected() as sites:
        with pytest.raises(up.DataError, match=r"90 of 300 treated rows.*'dose'"):
            effect("trial_ate").on(sites)
        assert effect("trial_ate", missing="drop").on(sites).n == 510


def test_overlap_tells_of_the_loss_and_a_private_effect_never_looks(patients):
    sites = sites_of(lacking(patients, 90))
    with pytest.warns(up.UnpooledWarning, match="90 of 300 treated rows"):
        up.overlap(sites, "treated", "age + dose")
    privacy = up.Privacy(20.0, bounds={"age": (20, 100), "dose": (0, 15), "gaussian": (0, 10)})
    assert np.isfinite(effect("ate", privacy=privacy).on(sites).estimate)


@EACH_EFFECT
def test_the_command_and_a_plan_take_the_choice(patients, kind, tmp_path, capsys):
    lacking(patients, 90).to_csv(tmp_path / "rows.csv", index=False)
    options = effect(kind).options
    command = [kind.replace("_", "-"), str(tmp_path / "rows.csv"), "--site", "site"]
    command += [part for name, each in options.items() for part in (f"--{name}", each)]
    assert main(command) and "missing='drop'" in capsys.readouterr().err
    assert not main([*command, "--missing", "drop"])

    def plan(choice):
        lines = ['format = 1\ntitle = "A"\n[data]\nfiles = ["rows.csv"]\nsite = "site"\n[design]', choice]
        lines += [
            "[primary]",
            *(f'{name} = "{each}"' for name, each in {"analysis": kind, **options}.items()),
        ]
        (tmp_path / "study.toml").write_text("\n".join(lines))
        return up.run_study(tmp_path / "study.toml", report=tmp_path / "report.html")

    with pytest.raises(up.DataError, match="Complete cases"):
        plan("")
    assert not any(each["error"] for each in plan('missing = "drop"').to_dict()["analyses"])
    assert plan('missing = "impute"\nimputations = 2').primary.n == 600


@POLICIES
@pytest.mark.parametrize("kind", ["ate", "trial_ate"])
def test_on_real_covariates_imputing_finds_what_dropping_misses(data, kind, policy):
    rows = pd.read_csv(data / "rhc" / "rhc.csv", usecols=["age", "aps1"], nrows=3000)
    rng, n = np.random.default_rng(0), len(rows)
    rows = rows.assign(site=rows.index % 3, treated=rng.integers(2, size=n))
    rows["y"] = 1 * (rng.random(n) < expit(0.03 * (rows.aps1 - 70) - 0.4 * rows.treated))
    right = smf.ols("y ~ treated + age + aps1", rows).fit().params["treated"]
    sites = sites_of(
        rows.assign(aps1=rows.aps1.mask(rng.random(n) < 0.1 + 0.4 * rows.treated * rows.y)), policy
    )
    call = effect(kind, outcome="y", covariates="age + aps1")
    with pytest.raises(up.DataError, match="treated rows"):
        call.on(sites)
    dropped, imputed = (
        call.changed(missing="drop").on(sites),
        call.changed(missing="impute", imputations=5).on(sites),
    )
    assert abs(imputed.estimate - right) < 0.5 * imputed.std_error < 0.2 * abs(dropped.estimate - right)
