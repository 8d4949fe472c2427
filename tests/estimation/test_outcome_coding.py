"""An outcome with two values is binary however it is coded, and nothing else is taken for one."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import unpooled as up
from tests.deployments import Bench
from unpooled.cli import main

ANALYSES = {
    "ate": lambda sites: up.ate(sites, "y", "treated", "age", measure="ratio"),
    "ipw": lambda sites: up.ate(sites, "y", "treated", "age", estimator="ipw"),
    "meta": lambda sites: up.ate(sites, "y", "treated", "age", strategy="meta"),
    "quick": lambda sites: up.ate(sites, "y", "treated", "age", quick=True),
    "odds": lambda sites: up.ate(sites, "y", "treated", "age", measure="odds-ratio"),
    "control": lambda sites: up.ate(
        sites, "gaussian", "treated", "age", sensitivity={"negative_controls": ["y"]}
    ),
    "trial": lambda sites: up.trial_ate(sites, "y", "treated", "age"),
    **{
        family: lambda sites, family=family: up.glm(sites, "y ~ age", family)
        for family in ("binomial", "poisson", "gamma")
    },
    "log link": lambda sites: up.glm(sites, "y ~ age", link="log"),
    "train": lambda sites: up.train(sites, "y ~ age"),
    "train a number": lambda sites: up.train(sites, "y ~ age", family="gaussian"),
    "cox": lambda sites: up.cox(sites, "age", "days", "y"),
    "survival": lambda sites: up.survival_effect(sites, "days", "y", "treated", "age"),
}
POLICIES = pytest.mark.parametrize("policy", [None, up.Policy()])


def coded(patients, values, policy=None, site="site"):
    return up.Federation.from_frame(
        patients.assign(y=np.array(values)[patients.binomial]), site, policy=policy
    )


@POLICIES
@pytest.mark.parametrize("analysis", ANALYSES)
def test_every_analysis_asks_which_of_1_and_2_is_the_event(patients, analysis, policy):
    with pytest.raises(up.DataError, match=r"'y'.*I\(y == 2\)"):
        ANALYSES[analysis](coded(patients, [1, 2], policy))


@pytest.mark.parametrize("site", ["site", up.EACH_ROW])
@pytest.mark.parametrize("values", [(-1, 1), (0, 100), (0, 0.5), (2019, 2020), (0.001, 0.0025), (-9, 0)])
def test_the_message_names_both_values(patients, values, site):
    with pytest.raises(up.DataError, match=rf"I\(y == {values[1]}\) or I\(y == {values[0]}\)"):
        up.trial_ate(coded(patients, values, site=site), "y", "treated", site_effects="none")


@POLICIES
def test_a_plain_or_a_named_event_gives_the_risk_ratio(patients, policy):
    risks = patients.groupby("treated").binomial.mean()
    for values, outcome in [([False, True], "y"), (["No", "Yes"], "y"), ([1, 2], "I(y == 2)")]:
        sites = coded(patients, values, policy)
        found = up.trial_ate(sites, outcome, "treated", measure="ratio", site_effects="none")
        assert found.estimate == pytest.approx(risks[1] / risks[0]) and found.to_dict()["binary"]


def test_a_linear_model_has_the_same_slopes_however_two_values_are_coded(patients):
    slopes = (up.glm(coded(patients, values), "y ~ age").params["age"] for values in ([0, 1], [1, 2]))
    assert next(slopes) == pytest.approx(next(slopes))


def test_labels_need_naming_too(patients, tmp_path):
    with pytest.raises(up.DataError, match=r"I\(y == 'level'\)"):
        ANALYSES["ate"](coded(patients, ["alive", "dead"]))
    rows = patients.assign(y=patients.binomial + 1)
    rows.to_stata(tmp_path / "rows.dta", value_labels={"y": {1: "alive", 2: "dead"}})
    with pytest.raises(up.DataError, match=r"I\(y == 2\)"):
        ANALYSES["ate"](up.Federation.from_files(tmp_path / "rows.dta", "site"))


def test_the_command_stops(patients, tmp_path, capsys):
    patients.assign(y=patients.binomial + 1).to_csv(tmp_path / "rows.csv", index=False)
    assert main(["ate", str(tmp_path / "rows.csv"), "--outcome", "y", "--treatment", "treated"])
    assert "I(y == 2)" in capsys.readouterr().err


def test_a_value_of_a_few_patients_is_not_named_under_a_policy(patients):
    sites = up.Federation.from_frame(
        patients.assign(y=3 + 4 * (patients.index < 2)), "site", policy=up.Policy()
    )
    with pytest.raises(up.DataError, match="only two values, so") as refusal:
        ANALYSES["poisson"](sites)
    assert not {"3", "7"} & {*str(refusal.value)}


@pytest.mark.parametrize(
    ("rome", "others", "message"),
    [((1, 1), (1, 2), "1 and 2"), ((1, 2), (0, 1), "not the same two"), ((2, 2), (0, 1), "not the same two")],
)
def test_sites_may_hold_one_value_or_differ_in_their_codes(patients, tmp_path, rome, others, message):
    y = np.where(patients.site == "rome", *(np.array(each)[patients.binomial] for each in (rome, others)))
    rows = patients.assign(y=y)
    with pytest.raises(up.DataError, match=message):
        ANALYSES["poisson"](up.Federation.from_frame(rows, "site"))
    with pytest.raises(up.DataError, match=message):
        Bench(tmp_path, rows).glm("y ~ age", "poisson" if "1" in message else "gaussian")


@pytest.mark.parametrize(
    "outcome",
    [
        lambda rows: rows.gaussian.mask(rows.index == 0, 1e9),
        lambda rows: rows.binomial.mask(rows.index == 899, 2),
        lambda rows: rows.site.map({"lyon": 1.5, "oslo": 2.5, "rome": 4}),
        lambda rows: rows.gaussian * (rows.groupby("site").cumcount() == 0),
    ],
)
def test_a_third_value_makes_a_number_and_costs_no_round(patients, outcome):
    rows = patients.assign(y=outcome(patients))
    sites = up.Federation.from_frame(rows, "site")
    fit = up.glm(sites, "y ~ age")
    assert dict(fit.params) == pytest.approx(dict(smf.ols("y ~ age", rows).fit().params))
    assert fit.rounds == up.glm(sites, "gaussian ~ age").rounds


def test_a_number_is_not_refused_because_each_site_has_two_rows(patients, tmp_path):
    rows = patients.head(12).assign(site=[f"s{row // 2}" for row in range(12)])
    fit = Bench(tmp_path, rows).glm("gaussian ~ age", "gaussian")
    assert dict(fit.params) == pytest.approx(dict(smf.ols("gaussian ~ age", rows).fit().params))
    assert up.glm(up.Federation.from_frame(patients, up.EACH_ROW), "gaussian ~ age", quick=True).n == 900


@POLICIES
def test_deaths_in_real_patients_coded_1_and_2(data, policy):
    rows = pd.read_csv(data / "nhefs" / "NHEFS.csv")
    rows = rows.assign(status=rows.death + 1, site=rows.index % 3)
    sites = up.Federation.from_frame(rows, "site", policy=policy)
    with pytest.raises(up.DataError, match=r"I\(status == 2\)"):
        up.ate(sites, "status", "qsmk", "age + sex", measure="ratio")
    named, plain = (
        up.ate(sites, y, "qsmk", "age + sex", measure="ratio") for y in ("I(status == 2)", "death")
    )
    assert named.estimate == plain.estimate
