"""Subgroups, projections, target sites, missing outcomes, clusters and sensitivity, against pooled
arithmetic.
"""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from scipy.special import expit, softmax

import unpooled as up
from unpooled.cli import main
from unpooled.simulation.designs import design_a
from unpooled.simulation.studies import clustered, varied

PLAIN = {"weights": "membership", "propensity_model": "logistic", "site_effects": "none"}
X = ["x1", "x2", "x3"]


def frame(study):
    return pd.DataFrame(study.rows.to_dict(as_series=False))


def ate(rows, covariates=X, policy=None, **options):
    return up.ate(
        up.Federation.from_frame(rows, "site", policy=policy), "y", "treated", covariates, **options
    )


def stacked(rows, basis, target=False):
    """The projection on a basis, by solving every estimating equation at once, with a numerical sandwich."""
    x, site = sm.add_constant(rows[X].to_numpy()), np.eye(3)[rows.site - 1]
    studied, seen = rows.treated.notna().to_numpy(), rows.y.notna().to_numpy()
    w, y, d = rows.treated.fillna(0).to_numpy(), rows.y.fillna(0).to_numpy(), basis.shape[1]
    arms, lost = np.c_[1 - w, w] * studied[:, None], (seen != studied).any()

    def equations(theta):
        member, local, mu, kept, predicted, residual = np.split(theta, np.cumsum([8, 12, 8, 8, 2 * d]))
        shares, e = (
            softmax(np.c_[np.zeros(len(x)), x @ member.reshape(4, 2)], axis=1),
            expit(x @ local.reshape(4, 3)),
        )
        mu, pi = x @ mu.reshape(4, 2), expit(x @ kept.reshape(4, 2)) if lost else np.ones((len(x), 2))
        active = shares * (site.T @ studied > 0)
        chances = np.c_[(active * (1 - e)).sum(axis=1), (active * e).sum(axis=1)]
        weights = arms * seen[:, None] / chances / pi * (shares[:, :1] if target else 1)
        parts = [
            (x, (site - shares)[:, 1:]),
            (x, site * studied[:, None] * (w[:, None] - e)),
            (x, arms * seen[:, None] * (y[:, None] - mu)),
            (x, arms * (seen[:, None] - pi)),
            (basis, (site[:, :1] if target else 1) * (mu - basis @ predicted.reshape(d, 2))),
            (basis, weights * (y[:, None] - mu - basis @ residual.reshape(d, 2))),
        ]
        return np.hstack([(a[:, :, None] * b[:, None]).reshape(len(x), -1) for a, b in parts])

    theta = np.zeros(36 + 4 * d)
    for _ in range(9):
        steps = 1e-6 * np.eye(len(theta))
        bread = np.linalg.pinv(
            np.transpose([(equations(theta + h) - equations(theta - h)).sum(axis=0) / 2e-6 for h in steps])
        )
        theta = theta - bread @ equations(theta).sum(axis=0)
    pick = np.hstack([np.zeros((d, 36)), *[np.kron(np.eye(d), [-1, 1])] * 2])
    influence = equations(theta) @ (pick @ bread).T
    return pick @ theta, influence.T @ influence


@pytest.mark.parametrize(
    ("design", "options"),
    [
        ({}, {}),
        ({}, {"target": "1"}),
        ({"target_site": True}, {"target": "1"}),
        ({"lost": True}, {"missing_outcomes": "weight"}),
        ({"lost": True, "target_site": True}, {"missing_outcomes": "weight", "target": "1"}),
    ],
)
def test_the_effect_and_its_projection_match_a_numerical_sandwich(design, options):
    rows = frame(varied(0, n=600, **design))
    result = ate(rows, modifiers="x1 + x3", **PLAIN, **options)
    for basis, estimates, errors in (
        (np.ones((len(rows), 1)), [result.estimate], [result.std_error]),
        (
            sm.add_constant(rows[["x1", "x3"]].to_numpy()),
            result.projection.estimate,
            result.projection.std_error,
        ),
    ):
        values, covariance = stacked(rows, basis, "target" in options)
        assert list(estimates) == pytest.approx(values, rel=1e-5)
        assert list(errors) == pytest.approx(np.sqrt(np.diag(covariance)), rel=1e-3)


def test_subgroups_and_their_test_match_a_numerical_sandwich():
    rows = frame(varied(1, n=600))
    found = ate(rows, subgroups="I(x2 > 0)", **PLAIN).subgroups
    values, covariance = stacked(rows, np.eye(2)[1 * (rows.x2 > 0)])
    assert list(found.estimate) == pytest.approx(values, rel=1e-5)
    assert list(found.n) == [(rows.x2 <= 0).sum(), (rows.x2 > 0).sum()]
    z = np.diff(values)[0] / np.sqrt([-1, 1] @ covariance @ [-1, 1])
    assert found.interaction.iloc[0] == pytest.approx(2 * stats.norm.sf(abs(z)), rel=1e-2)


def test_a_tiny_subgroup_gets_no_effect_and_no_count_under_a_policy():
    rows = frame(varied(1))
    rows["group"] = np.where(rows.index < 14, "rare", np.where(rows.x2 > 0, "a", "b"))
    rows.loc[:13, "site"] = 1
    with pytest.warns(up.UnpooledWarning, match="too few rows"):
        found = ate(rows, subgroups="group", policy=up.Policy()).subgroups
    assert list(found.level) == ["a", "b"] and found.n.isna().all()


def test_a_target_file_may_lack_the_treatment_and_the_outcome(tmp_path):
    rows = frame(varied(2, target_site=True))
    for site, own in rows.groupby("site"):
        own.dropna(axis=1).drop(columns="site").to_csv(tmp_path / f"{site}.csv", index=False)
    result = up.ate(up.Federation.from_files(sorted(tmp_path.glob("*.csv"))), "y", "treated", X, target="1")
    assert result.estimate == pytest.approx(ate(rows, target="1").estimate)
    assert (
        result.sites.loc["1"].to_dict().items()
        >= {"control": 0, "covariates_only": (rows.site == 1).sum()}.items()
    )
    assert "'1'" in result.population


def test_clustered_errors_are_those_of_leaving_each_cluster_out():
    rows = frame(clustered(0, clusters=12, size=20))
    result = ate(rows, None, propensity=0.5, cluster="patient")
    variance = 0
    for _, arm in rows.groupby("treated"):
        moves = np.array([arm.y[arm.patient != each].mean() - arm.y.mean() for each in arm.patient.unique()])
        variance += moves @ moves * (1 - (arm.patient.value_counts(normalize=True) ** 2).sum())
    assert (result.std_error**2, result.clusters) == (pytest.approx(variance), 12)
    low, high = result.conf_int()
    assert stats.t.ppf(0.975, 11) <= (high - low) / 2 / result.std_error < stats.t.ppf(0.975, 4)


def test_sites_with_one_arm_each_are_taken_for_clusters():
    rows = frame(clustered(0, clusters=10, size=40, by_site=True))
    result, asked = ate(rows, "x1 + x2"), ate(rows, "x1 + x2", cluster="SITE")
    assert (result.clusters, result.std_error) == (10, pytest.approx(asked.std_error))
    assert result.std_error > 2 * ate(rows, "x1 + x2", site_effects="none").std_error


def test_each_sensitivity_analysis_equals_the_same_analysis_run_alone():
    rows = frame(varied(3))
    rows.loc[rows.index % 9 == 0, "placebo"] = np.nan
    probes = up.Sensitivity(trims=[0.25], negative_controls=["placebo"])
    result, plain = ate(rows, sensitivity=probes, **PLAIN), ate(rows, **PLAIN)
    found = result.sensitivity
    assert result.estimate == pytest.approx(plain.estimate) and result.rounds <= 2 * plain.rounds + 2
    pairs = [(each, ate(rows, where=f"SITE != '{each['site']}'", **PLAIN)) for each in found["leave_one_out"]]
    pairs += [(found["trimming"][0], ate(rows, trim=0.25, **PLAIN))]
    pairs += [
        (found["negative_controls"][0], ate(rows.assign(y=rows.placebo), missing_outcomes="weight", **PLAIN))
    ]
    assert len(pairs) == 5
    for ours, alone in pairs:
        assert (ours["estimate"], ours["std_error"]) == pytest.approx(
            (alone.estimate, alone.std_error), rel=1e-4
        )


def test_the_e_value_is_the_published_one():
    """VanderWeele and Ding's example has a risk ratio of 3.9, and an E-value of 7.26."""
    rows = pd.DataFrame(
        {
            "site": 1,
            "treated": np.repeat([0, 1], 1000),
            "y": 1 * (np.arange(2000) % 1000 < np.repeat([10, 39], 1000)),
        }
    )
    result = ate(rows, None, measure="ratio")
    low = result.conf_int()[0]
    assert result.e_value == pytest.approx(
        {"risk_ratio": 3.9, "estimate": 7.26, "limit": low + (low * (low - 1)) ** 0.5}, abs=0.005
    )


def test_bounds_and_tipping_points_for_missing_outcomes_are_those_of_filling_them_in():
    rows = frame(varied(4, lost=True))
    rows["y"] = rows.y.where(rows.y.isna(), 1.0 * (rows.y > 1))
    options = {"covariates": None, "propensity": 0.5}
    result = ate(rows, missing_outcomes="weight", sensitivity=True, **options)
    found = result.sensitivity["missing_outcomes"]
    for end, value in (("lowest", 1 - rows.treated), ("highest", rows.treated)):
        assert found["bounds"][end]["estimate"] == pytest.approx(
            ate(rows.assign(y=rows.y.fillna(value)), **options).estimate
        )
    guess = (
        rows.groupby("treated").y.transform("mean") + rows.treated * found["tipping"]["treated"]["to_null"]
    )
    assert ate(rows.assign(y=rows.y.fillna(guess)), **options).estimate == pytest.approx(0, abs=1e-6)


def test_the_tipping_point_for_external_controls_erases_the_effect():
    study = design_a("none", 0)
    rows, options = frame(study), {"estimator": "ipw", "site_effects": "none", "weights": "density"}
    found = ate(
        rows, study.covariates, sensitivity={"external_bias": 2, "sites": False}, **options
    ).sensitivity["external_bias"]
    for bias, expected in ((found["to_null"], 0), (2, found["bounds"]["highest"]["estimate"])):
        mended = rows.assign(y=rows.y - bias * (rows.site == 2))
        assert ate(mended, study.covariates, **options).estimate == pytest.approx(expected, abs=1e-8)


def test_overlap_reads_no_outcome_and_rounds_its_counts_under_a_policy():
    rows = frame(varied(5)).drop(columns="y")
    exact, rounded = (
        up.overlap(up.Federation.from_frame(rows, "site", policy=each), "treated", X)
        for each in (None, up.Policy())
    )
    assert exact.overlap == pytest.approx(ate(rows.assign(y=rows.placebo), site_effects="none").overlap)
    assert sum(exact.propensities["treated"]) == rows.treated.sum()
    assert {count % 5 for site in rounded.propensities["sites"] for count in site["control"]} == {0}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "9"}, "no site '9'"),
        ({"target": "1", "estimand": "att"}, "estimand"),
        ({"subgroups": "x1"}, "Band a number|limit of"),
        ({"subgroups": "SITE"}, "target="),
        ({"modifiers": "x1 + I(2 * x1)"}, "follows from"),
        ({"folds": 3, "cluster": "SITE"}, "whole sites"),
        ({"folds": 1}, "from 2 to"),
        ({"cluster": "x3", "quick": True}, "can't go with cluster"),
        ({"cluster": "treated", "where": "SITE == '1'"}, "one cluster"),
        ({"subgroups": "x3", "strategy": "meta"}, "can't go with subgroups"),
        ({"outcome_model": "boosting", "estimator": "gformula"}, "would not cover"),
        ({"sensitivity": {"trim": [0.1]}}, "'trims'"),
        ({"sensitivity": {"trims": [0.6]}}, "up to 0.5"),
        ({"sensitivity": {"sites": ["9"]}}, "no site '9'"),
        ({"missing": "impute", "privacy": up.Privacy(1.0)}, "can't be made private"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(up.UnpooledError, match=message):
        ate(frame(varied(0, n=600)), **options)


def test_the_command_takes_every_option(tmp_path, capsys):
    (rows := frame(varied(6, lost=True))).to_csv(path := tmp_path / "rows.csv", index=False)
    command = f"ate {path} --site site --outcome y --treatment treated --covariates x1+x2+x3 --subgroups x3"
    command += " --missing-outcomes weight --leave-out 2 --negative-controls placebo --outcome-range -9 20"
    assert main(command.split()) == 0 and "Negative control" in capsys.readouterr().out
    assert main([*command.split(), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["estimate"] == pytest.approx(ate(rows, missing_outcomes="weight").estimate)
    assert [each["site"] for each in found["sensitivity"]["leave_one_out"]] == ["2"]


def test_trimming_can_t_leave_a_few_patients_or_count_a_few_missing_outcomes():
    rows, policy = frame(varied(7)), up.Policy()
    with pytest.raises(up.OverlapError, match="min_cell"):
        ate(rows, policy=policy, trim=0.4995)
    rows.loc[:1, "y"] = np.nan
    result = ate(
        rows, policy=policy, missing_outcomes="weight", subgroups="x3", sensitivity={"trims": [0.4995]}
    )
    assert [*result.sensitivity["missing_outcomes"]] == ["reason"] and "estimate" not in result.sensitivity[
        "trimming"
    ][0]
    assert result.subgroups.n.sum() == result.n


def test_a_target_with_covariates_only_keeps_its_clusters_or_needs_none():
    rows = frame(varied(8, target_site=True)).assign(patient=lambda rows: rows.index // 2)
    plain = ate(rows, target="1").std_error
    for each in (rows, rows.assign(patient=rows.patient.where(rows.site > 1))):
        assert ate(each, target="1", cluster="patient", folds=3).std_error == pytest.approx(plain, rel=0.25)


def test_a_small_site_does_not_unsettle_cross_fitting(data):
    rows = pd.read_csv(next((data / "indo_rct").glob("*.csv")))
    federation = up.Federation.from_frame(rows, "site")
    options = {
        "outcome": "I(outcome == '1_yes')",
        "treatment": "rx",
        "covariates": "age + risk",
        "treated": "1_indomethacin",
    }
    errors = [up.ate(federation, folds=5, seed=seed, **options).std_error for seed in range(6)]
    assert max(errors) < 1.15 * up.ate(federation, **options).std_error
