"""A result shows no count that its policy hides, and a report says only what is so."""

import re
import tomllib

import numpy as np
import pandas as pd
import pytest

import unpooled as up
from tests.deployments import Bench
from tests.report.test_report import Page
from unpooled.cli import main
from unpooled.report.blocks import Text

EFFECT = {"outcome": "binomial", "treatment": "treated"}
PLAN = """format = 1
title = "A study"
data = { files = ["rows.csv"], site = "site" }
design = { treatment = "treated", covariates = ["age", "sex"] }
primary = { outcome = "binomial" }
"""


def sites(rows, guarded=False):
    return up.Federation.from_frame(rows, site="site", policy=up.Policy() if guarded else None)


def flow(report):
    return " | ".join(filter(None, (each.get_text() for each in report.figures["flow"].axes[0].texts)))


def words(report, section):
    (blocks,) = (each.blocks for each in report.sections if each.name == section)
    return [each.text for each in blocks if isinstance(each, Text)]


def rare(rows):
    """True in 2 treated patients and 30 controls."""
    arms = rows.groupby("treated").groups
    return rows.index.isin([*arms[1][:2], *arms[0][::10][:30]])


@pytest.mark.parametrize("codes", [("no", "yes"), (0, 1), (1, 0), (2, 1), (0, 2.5)])
def test_balance_hides_a_covariate_with_a_small_cell(patients, codes):
    rows = patients.assign(hiv=np.where(rare(patients), codes[1], codes[0]))
    result = up.ate(sites(rows, True), **EFFECT, covariates="age + sex + hiv")
    hidden = result.balance.index.str.startswith("hiv")
    assert (hidden == result.balance.isna().to_numpy().T).all()
    assert re.search(r"hiv(\[\w+\])? +hidden +hidden", result.summary())
    tables = result.report().tables
    assert tables["balance-table"].before.isna().tolist() == hidden.tolist()
    assert tables["checks"].set_index("Topic").Status["Balance"] != "Passed"
    assert up.ate(sites(rows), **EFFECT, covariates="age + sex + hiv").balance.notna().all(axis=None)


def test_balance_hides_the_levels_that_table_one_hides_at_real_sites_too(patients, tmp_path):
    rows = patients.assign(stage=patients.stage.astype(str).mask(rare(patients), "V"))
    result = up.overlap(sites(rows, True), "treated", "stage")
    (stage,) = up.describe(sites(rows, True), "stage", "treated").to_dict()["variables"]
    hidden = [count is None for count in stage["arms"][1]["counts"]]
    assert result.balance.before.isna().tolist() == hidden
    assert 2 <= sum(hidden) < len(hidden)
    with Bench(tmp_path, rows).connected() as federation:
        pd.testing.assert_frame_equal(up.overlap(federation, "treated", "stage").balance, result.balance)


def test_a_meta_analysis_of_some_sites_has_their_own_balance(patients):
    rows = patients.assign(site=patients.site.mask(patients.index < 12, "tiny"))
    asked = EFFECT | {"covariates": "age + sex"}
    able = up.ate(sites(rows[12:]), **asked, strategy="meta")
    with pytest.warns(up.UnpooledWarning, match="Only 3 of the 4"):
        result, guarded = (up.ate(sites(rows, each), **asked, strategy="meta-able") for each in (False, True))
    assert result.balance.before.tolist() == pytest.approx(able.balance.before.tolist())
    assert result.n_trimmed == 0
    assert guarded.balance.isna().all(axis=None)


def test_two_missing_values_are_never_counted(patients):
    patients.loc[[10, 11], "age"] = np.nan
    federation = sites(patients, True)
    for result in (up.glm(federation, "gaussian ~ age"), up.ate(federation, **EFFECT, covariates="age")):
        report = result.report()
        assert result.n_missing is result.to_dict()["n_missing"] is None
        assert result.sites.filter(like="missing").isna().all(axis=None)
        assert "fewer than 5 left out" in result.summary()
        assert "898 patients and a few more | Left out for a missing value: fewer than 5" in flow(report)
        assert "We left out fewer than 5 patients" in words(report, "methods")[0]
        assert not re.search(r"\b(2|900) patients", Page(report.html).text)


def test_a_small_count_left_out_does_not_follow_from_larger_ones(patients):
    lyon, oslo = (patients.index[patients.site == site] for site in ("lyon", "oslo"))
    patients.loc[[*lyon[:40], *oslo[:2]], "dose"] = np.nan
    result = up.glm(sites(patients, True), "gaussian ~ dose")
    assert result.n_missing == 42
    assert result.sites.missing.isna().all()

    patients.loc[oslo[:2], ["dose", "age"]] = 5, np.nan
    result = up.ate(sites(patients, True), **EFFECT, covariates="age", where="dose > 0")
    assert (result.n_missing, result.n_undecided) == (42, None)
    assert not re.search(r"\b40 (rows|patients)|: 40\b", Page(result.report().html).text)


def test_a_few_trimmed_rows_are_never_counted(patients):
    rows = patients.assign(chance=np.where(patients.index < 2, 0.05, 0.5))
    asked = {"subgroups": "sex", "sensitivity": {"trims": [0.1], "sites": False}}
    result = up.ate(sites(rows, True), **EFFECT, propensity="chance", trim=0.1, **asked)
    assert result.n_trimmed is None
    assert result.subgroups.n.isna().all()
    assert [size % 5 for size in result.effective_n.values()] == [0, 0]
    assert not re.search(r"\b898\b", result.summary())
    assert "no weight to fewer than 5 of" in Page(result.report().html).text


def test_table_one_has_the_imputed_patients_too(patients):
    patients.loc[[10, 11], "age"] = np.nan
    result = up.ate(sites(patients, True), **EFFECT, covariates="age", missing="impute", imputations=2)
    table = result.report().tables["baseline"].set_index("Characteristic")
    assert table.Overall["Patients"] == "900"
    assert table.Treated["(missing)"] == "<5"


def test_a_private_report_takes_no_noise_for_a_count(patients):
    privacy = up.Privacy(epsilon=1.0, bounds={"age": (18, 100)})
    text = Page(up.ate(sites(patients), **EFFECT, covariates="age", privacy=privacy).report().html).text
    assert not re.search(r"(?<!about )(?<![\d,])[\d,]+ patients|small counts are shown", text)
    assert "their number is not known" in text


def test_the_flow_counts_unknown_arms_and_missing_outcomes(patients):
    patients.loc[:39, "treated"] = np.nan
    patients.loc[100:159, "binomial"] = np.nan
    report = up.ate(sites(patients), **EFFECT, covariates="age", missing_outcomes="weight").report()
    assert "missing value: 40 | (40 arm unknown)" in flow(report)
    assert "missing for 60 of those analysed" in Page(report.html).text
    assert "missing for 60 patients" in words(report, "methods")[0]


def test_patients_of_unknown_eligibility_are_not_called_eligible(patients, tmp_path):
    patients.loc[:99, "age"] = np.nan
    patients.loc[100:199, "dose"] = np.nan
    older, asked = patients[patients.age >= 65], EFFECT | {"covariates": "dose", "where": "age >= 65"}
    asked["missing"] = "drop"
    expected = (
        f"Eligibility unknown: 100 | Eligible | {len(older)} patients | "
        f"Left out for a missing value: {older.dose.isna().sum()} | Analysed"
    )
    assert expected in flow(up.ate(sites(patients), **asked).report())
    with Bench(tmp_path, patients).connected() as federation:
        assert expected in flow(up.ate(federation, **asked).report())


@pytest.mark.parametrize("analysis", [up.ate, up.trial_ate])
@pytest.mark.parametrize("outcome", ["rare", "I(rare == 0)"])
def test_an_arm_with_two_events_is_refused_under_a_policy(patients, analysis, outcome):
    rows = patients.assign(rare=rare(patients).astype(int))
    with pytest.raises(up.PolicyError, match="too few patients with the outcome"):
        analysis(sites(rows, True), outcome, "treated")
    assert analysis(sites(rows), outcome, "treated").n == 900


def test_a_subgroup_or_a_negative_control_with_two_events_in_an_arm_gets_no_effect(patients):
    treated_men = patients.index[(patients.sex == "M") & (patients.treated == 1)]
    patients.loc[treated_men, "binomial"] = (np.arange(len(treated_men)) < 2).astype(int)
    rows = patients.assign(rare=rare(patients).astype(int))
    asked = {"subgroups": "sex", "sensitivity": {"negative_controls": ["rare"], "sites": False, "trims": []}}
    with pytest.warns(up.UnpooledWarning, match="Level 'M'"):
        result = up.ate(sites(rows, True), **EFFECT, covariates="sex", **asked)
    assert "min_cell" in result.sensitivity["negative_controls"][0]["reason"]
    assert result.subgroups.level.tolist() == ["F"]


def test_a_trials_methods_say_what_was_adjusted_for_and_how_sites_were_combined(patients):
    for method, combined in (("auto", "pooled fit.*intercept of its own"), ("meta-ivw", "inverse variance")):
        result = up.trial_ate(sites(patients), **EFFECT, covariates="age + sex", method=method)
        assert re.search(
            f"randomised.*adjusted for age and sex.*{combined}", words(result.report(), "methods")[0]
        )


def test_a_regressions_headline_has_only_ratios_that_stand_alone(patients):
    formula = "binomial ~ treated * sex + bs(age, df=4) + weight + I(weight**2) + dose"
    fit = up.glm(sites(patients), formula, "binomial")
    report = fit.report()
    ratios, rest = words(report, "answer")[0].split(" No one ")
    assert re.findall(r"([\d.]+) \(95%[^)]*\) for (\w+)", ratios) == [
        (f"{np.exp(fit.params['dose']):.2f}", "dose")
    ]
    assert all(name in rest for name in ("treated", "sex", "age", "weight"))
    assert not [
        each for each in report.figures["terms"].axes[0].get_yticklabels() if "bs(" in each.get_text()
    ]


@pytest.fixture
def plan(tmp_path):
    def write(rows, more=""):
        rows.to_csv(tmp_path / "rows.csv", index=False)
        (tmp_path / "study.toml").write_text(PLAN + more)
        return tmp_path / "study.toml"

    return write


def test_a_run_stops_at_an_outcome_coded_differently_unless_the_plan_accepts_it(patients, plan):
    rows = patients.assign(binomial=patients.binomial + (patients.site == "oslo"))
    with pytest.raises(up.DataError, match=r"'binomial': Has '1', '2' at 'oslo'.*recodes.*accept"):
        up.run_study(plan(rows))
    assert up.run_study(plan(rows), design_only=True).to_dict()["plan"]["findings"] == []
    with pytest.raises(up.DataError, match="not the same two"):
        up.run_study(plan(rows, 'check = { accept = ["binomial"] }'))
    scaled = patients.assign(binomial=patients.age * np.where(patients.site == "oslo", 12, 1) + patients.dose)
    accepted = up.run_study(plan(scaled, 'check = { accept = ["binomial"] }'))
    assert "The plan accepts this" in words(accepted.report(), "answer")[0]
    with pytest.raises(up.InputError, match="no analysis uses the column 'binomal'"):
        up.run_study(plan(rows, 'check = { accept = ["binomal"] }'))

    path = plan(rows)
    path.write_text(PLAN.replace("primary = {", "primary = { where = \"SITE != 'oslo'\","))
    assert up.run_study(path).primary.n == (rows.site != "oslo").sum()


def test_a_run_opens_with_what_differs_in_its_covariates(patients, plan, capsys):
    rows = patients.assign(
        age=patients.age * np.where(patients.site == "oslo", 12, 1),
        dose=patients.dose.mask(patients.index % 20 == 0, 999),
    )
    path = plan(
        rows,
        '[[secondary]]\nname = "Cox"\nanalysis = "cox"\n'
        'covariates = "sex"\ntime = "days"\nevent = "binomial"',
    )
    path.write_text(path.read_text().replace("primary = {", 'primary = { estimand = "overlap",'))
    assert main(["run", str(path)]) == 0
    terminal = capsys.readouterr().out
    for text in (terminal, Page(path.with_suffix(".html").read_text("utf-8")).text):
        assert text.index("times larger at 'oslo'") < text.index("The estimated risk")
        assert "often 999" not in text
    assert "Cox: With the model's other terms held fixed, the hazard ratio is" in terminal


def test_a_run_at_real_sites_asks_for_no_check_and_says_so(patients, plan, tmp_path):
    (tmp_path / "sites").mkdir()
    bench = Bench(tmp_path / "sites", patients)
    with bench.connected() as federation:
        study = up.run_study(plan(patients), federation=federation)
    assert len(bench.requests) == sum(each.rounds for each in study.results.values())
    assert "did not check" in study.summary()
    assert study.report().tables["checks"].set_index("Topic").Status["Agreement of the sites"] == "Assumed"


def test_init_quotes_names_that_would_read_as_expressions(patients, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"age": "=cmd|<b>", "dose": "dose(mg)", "weight": "`w`>1", "treated": "a==b", "binomial": "bs(y)"}
    patients[["site", *names]].rename(columns=names).to_csv("rows.csv", index=False)
    assert main(["init", "rows.csv", "--site", "site", "--treatment", "a==b", "--outcome", "bs(y)"]) == 0
    assert len(tomllib.loads((tmp_path / "study.toml").read_text())["design"]["covariates"]) == 3
    plain = up.ate(sites(patients), **EFFECT, covariates="age + dose + weight")
    study = up.run_study("study.toml")
    assert study.primary.estimate == pytest.approx(plain.estimate)
    assert "Not available" not in study.report().html
