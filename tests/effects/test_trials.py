"""Several randomised trials, against fits to the pooled rows."""

import json
from functools import partial

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import unpooled as up
from tests.deployments import Bench
from tests.transports.test_contract import assert_same
from unpooled.cli import main
from unpooled.study.simulate import TRIAL_ESTIMATORS, repeat, summarise

TERMS = "age + dose + sex"


@pytest.fixture
def rows(patients):
    """Sites differ in their allocation, their patients and their outcomes, and age changes the effect."""
    rng, place = np.random.default_rng(3), patients.site.map({"lyon": 0, "oslo": 1, "rome": 2})
    w, age = 1 * (rng.random(len(place)) < 0.3 + 0.2 * place), patients.age + 4 * place
    y = place + 0.05 * age + w * (1 + 0.03 * (age - 60)) + (1 + w) * rng.normal(size=len(w))
    return patients.assign(w=w, age=age, y=y, died=1 * (y > 4.5))


def effect(rows, outcome="y", covariates=TERMS, policy=None, **options):
    return up.trial_ate(
        up.Federation.from_frame(rows, "site", policy=policy), outcome, "w", covariates, **options
    )


def standardised(rows, formula):
    """Each arm's mean prediction, and the variance of their difference: HC2, plus that of the covariates."""
    from patsy import dmatrix

    fit = smf.ols(formula, rows).fit()
    x = [
        np.asarray(dmatrix(formula.split("~")[1], pd.concat([rows.assign(w=w), rows])))[: len(rows)]
        for w in (0, 1)
    ]
    bread, own = fit.normalized_cov_params.to_numpy(), fit.model.exog
    room = 1 - ((own @ bread) * own).sum(axis=1)
    through = (
        own @ bread @ (x[1] - x[0]).sum(axis=0) * fit.resid / np.sqrt(np.where(room > 1e-8, room, np.inf))
    )
    gaps = (x[1] - x[0]) @ fit.params
    return [(each @ fit.params).mean() for each in x], ((through + gaps - gaps.mean()) ** 2).sum() / len(
        rows
    ) ** 2


@pytest.mark.parametrize(
    ("method", "site_effects", "sites", "slack"),
    [
        ("auto", None, "+ site", 1e-10),
        ("auto", "none", "", 1e-10),
        ("one-shot-ivw", None, "", 1e-10),
        ("one-shot-ivw", "adjust", "+ w * site", 1e-10),
        ("gd", None, "", 1e-5),
        ("gd", "adjust", "+ site", 1e-5),
    ],
)
def test_shared_fits_equal_the_pooled_fit(rows, method, site_effects, sites, slack):
    ours = effect(rows, covariates=f"{TERMS} + stage", method=method, site_effects=site_effects)
    means, variance = standardised(rows, f"y ~ w * ({TERMS} + stage) {sites}")
    assert ours.estimate == pytest.approx(means[1] - means[0], abs=slack)
    assert [each.estimate for each in ours.means.values()] == pytest.approx(means, abs=slack)
    assert ours.std_error == pytest.approx(variance**0.5, abs=slack)
    assert ours.rounds == 3 or method == "gd"
    assert any("different shares" in note for note in ours.warnings) == (not sites)


def test_meta_analyses_average_the_local_fits(rows):
    local = {site: standardised(own, f"y ~ w * ({TERMS})") for site, own in rows.groupby("site")}
    values, variances = np.array([(means[1] - means[0], variance) for means, variance in local.values()]).T
    by_size, by_precision = (effect(rows, method=method) for method in ("meta-sw", "meta-ivw"))
    assert by_size.site_estimates.estimate.tolist() == pytest.approx(values)
    assert by_size.site_estimates.std_error.tolist() == pytest.approx(variances**0.5)
    assert by_size.estimate == pytest.approx(np.average(values, weights=rows.groupby("site").size()))
    assert by_precision.estimate == pytest.approx(np.average(values, weights=1 / variances))
    assert by_precision.std_error == pytest.approx((1 / variances).sum() ** -0.5)
    assert by_size.rounds == by_precision.rounds == 2


@pytest.mark.parametrize("site_effects", ["none", "adjust"])
def test_one_shot_averages_the_local_coefficients(rows, site_effects):
    x, means = rows[["age", "dose"]], []
    for _, arm in rows.groupby("w"):
        fits = [len(own) * smf.ols("y ~ age + dose", own).fit().params for _, own in arm.groupby("site")]
        intercept, *slopes = sum(fits) / len(arm)
        if site_effects == "adjust":
            intercept = rows.site.map((arm.y - x @ slopes).groupby(arm.site).mean())
        means.append((intercept + x @ slopes).mean())
    ours = effect(rows, covariates="age + dose", method="one-shot-sw", site_effects=site_effects)
    assert ours.estimate == pytest.approx(means[1] - means[0], abs=1e-10)


@pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")
@pytest.mark.parametrize("seed", range(4))
def test_tiny_sites_one_arm_sites_and_awkward_columns(rows, seed):
    rng = np.random.default_rng(seed)
    site = rng.integers(300, size=len(rows))
    rows = rows.assign(site=site.astype(str), w=rows.w * (site > 30), beds=0.1 * site)
    means, variance = standardised(rows, "y ~ w * (age + beds) + site")
    for policy in (None, up.Policy()):
        ours = effect(rows, covariates="I(1e6 + age) + I(age / 1e9) + beds", policy=policy)
        assert (ours.estimate, ours.std_error**2) == pytest.approx((means[1] - means[0], variance), rel=1e-6)
        assert not ours.warnings


def test_ratios_of_a_binary_outcome(rows):
    (control, treated), _ = standardised(rows, f"died ~ w * ({TERMS}) + site")
    assert effect(rows, "died", measure="ratio").estimate == pytest.approx(treated / control)
    odds = effect(rows, "died", measure="odds-ratio")
    assert odds.estimate == pytest.approx(treated * (1 - control) / (control * (1 - treated)))
    assert odds.to_dict()["binary"]
    none = rows.assign(died=rows.died * rows.w)
    control = effect(none, "died", site_effects="none").means["control"]
    assert control.conf_int()[1] == pytest.approx(3.69 / (1 - rows.w).sum(), rel=0.01)
    with pytest.raises(up.DataError, match="no events"):
        effect(none, "died", measure="ratio")


def test_a_level_in_one_arm_is_flagged(rows):
    rows.loc[rows.index[rows.w == 1][:9], "sex"] = "X"
    assert "one arm only" in effect(rows).warnings[0]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"method": "pooled"}, "method must be one of"),
        ({}, {"covariates": "age + w"}, "treatment's column"),
        ({}, {"covariates": "SITE"}, "Take SITE out"),
        ({}, {"method": "meta-sw", "site_effects": "none"}, "with itself"),
        ({}, {"where": "w == 1"}, "No control rows"),
        ({}, {"measure": "odds-ratio"}, "between 0 and 1"),
        ({"w": lambda r: r.stage}, {"treated": "I"}, "must be binary"),
        ({"w": lambda r: r.sex}, {"treated": "X"}, "no level 'X'"),
        ({"w": lambda r: r.site == "lyon"}, {}, "No site has both arms"),
        ({"w": lambda r: r.w * (r.site != "rome")}, {"method": "meta-sw"}, "1 of 3 lack them"),
        ({}, {"method": "one-shot-sw", "covariates": "stage"}, "lacks a level"),
        ({"y": 1}, {}, "same in every row"),
        ({}, {"covariates": "C(days)", "where": "age > 80"}, "as many coefficients"),
    ],
)
def test_bad_input_names_its_cause(rows, change, options, message):
    with pytest.raises(up.UnpooledError, match=message):
        effect(rows.assign(**change), **options)


def test_a_policy_guards_small_sites(rows):
    rows = pd.concat([rows, rows[:8].assign(site="tiny", w=[0, 1] * 4)], ignore_index=True)
    with pytest.raises(up.PolicyError, match="'tiny'"):
        effect(rows, covariates=None, method="meta-sw", policy=up.Policy())
    alone = rows.assign(w=rows.w.where(rows.site == "tiny", rows.site == "lyon").astype(int))
    with pytest.raises(up.PolicyError, match="would rest on them"):
        effect(alone, policy=up.Policy())


def test_real_sites_give_the_same_results(rows, tmp_path):
    rows = pd.concat([rows, rows[:2].assign(site="tiny")], ignore_index=True)
    reference = up.Federation.from_frame(rows, "site", policy=up.Policy())
    with Bench(tmp_path, rows).connected() as federation:
        for name in ("auto", "meta-ivw", "one-shot-sw adjusted", "gd adjusted"):
            where = None if name in ("auto", "gd adjusted") else "SITE != 'tiny'"
            options = TRIAL_ESTIMATORS[name] | {"where": where, "treated": 1}
            assert_same(
                *(up.trial_ate(each, "y", "w", "age + sex", **options) for each in (federation, reference))
            )


def test_the_authors_design_shows_its_biases_and_its_order_of_variances():
    def figures(scenario, *names):
        estimators = {name: TRIAL_ESTIMATORS[name] for name in names}
        studies = list(repeat(partial(up.simulation.trials, scenario), estimators, range(60)))
        return [summarise(studies, name) for name in names]

    ignoring, auto, meta = figures("centres", "one-shot-ivw", "auto", "meta-sw")
    assert ignoring["bias"] < -5
    assert max(abs(auto["bias"]), abs(meta["bias"])) < 0.02
    assert min(auto["coverage"], meta["coverage"]) > 0.88
    assert abs(figures("shift", "meta-ivw")[0]["bias"]) > 0.05
    pooled, meta = figures("allocation", "one-shot-ivw", "meta-sw")
    assert pooled["sd"] < meta["sd"]
    assert pooled["std_error"] ** 2 == pytest.approx((1 / (0.58 * 0.42) + 4.2625) / 5000, rel=0.03)


def test_the_commands(rows, tmp_path, capsys):
    rows.to_csv(path := tmp_path / "rows.csv", index=False)
    options = ["trial-ate", str(path), "--site", "site", "--outcome", "y", "--treatment", "w"]
    assert not main([*options, "--covariates", TERMS, "--json"])
    assert json.loads(capsys.readouterr().out)["estimate"] == pytest.approx(effect(rows).estimate)
    assert not main([*options, "--method", "meta-ivw"])
    assert "Heterogeneity" in capsys.readouterr().out
    assert not main(["simulate", "--scenario", "small", "--runs", "3", "--out", str(tmp_path)])
    assert len(pd.read_csv(tmp_path / "table.csv")) == len(TRIAL_ESTIMATORS)
    assert main(["simulate", "--design", "A", "--scenario", "small"]) == 2


@pytest.mark.parametrize("policy", [None, up.Policy()])
def test_real_trials(data, policy):
    path = data / "ist" / "IST.csv"
    federation = up.Federation.from_files([path], "HOSPNUM", missing_codes={"OCCODE": [0, 9]}, policy=policy)
    crude = up.trial_ate(federation, "I(OCCODE <= 2)", "RXASP", site_effects="none")
    assert (crude.estimate, crude.std_error) == pytest.approx((-0.012507, 0.006958), abs=1e-6)
    ours = up.trial_ate(federation, "I(OCCODE <= 2)", "RXASP", "AGE + RCONSC")
    assert ours.rounds == 3
    assert abs(ours.estimate - crude.estimate) < ours.std_error < crude.std_error

    rows = pd.read_csv(data / "indo_rct" / "indo_rct.csv")
    rows = rows.assign(w=1 * (rows.rx == "1_indomethacin"), y=1 * (rows.outcome == "1_yes"))
    crude = effect(rows, covariates=None, site_effects="none", measure="ratio", policy=policy)
    assert (crude.estimate, *crude.conf_int()) == pytest.approx((0.5404, 0.3492, 0.8362), abs=1e-3)
    (control, treated), _ = standardised(rows, "y ~ w * risk + site")
    assert effect(rows, covariates="risk", measure="ratio", policy=policy).estimate == pytest.approx(
        treated / control
    )
