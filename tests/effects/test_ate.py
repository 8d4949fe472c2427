"""Treatment effects against a second implementation, and against known truths."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from statsmodels.stats.meta_analysis import combine_effects

import unpooled as up
from tests.pooled import Pooled

X = ["x1", "x2", "x3"]
PLAIN = {"propensity_model": "logistic", "site_effects": "none"}


def study(seed=0, n=1800, binary=False, external=False, shift=0.0):
    """The effect is 1 + x1, and sites differ in covariates and in how they treat."""
    rng = np.random.default_rng(seed)
    site = rng.choice(3, n, p=[0.4, 0.3, 0.3])
    x = rng.normal(np.array([0, 0.4, -0.3])[site, None], np.array([1, 0.8, 1.1])[site, None], (n, 3))
    chance = expit(np.array([-0.8, 0, 0.8])[site] + 0.5 * x[:, 0] - 0.3 * site * x[:, 1])
    treated = (rng.random(n) < chance) & ~(external & (site == 1))
    y = x.sum(axis=1) + 0.3 * x[:, 1] ** 2 + treated * (1 + x[:, 0]) + shift * (site - 1) + rng.normal(size=n)
    return pd.DataFrame(x, columns=X).assign(site=site, treated=treated * 1, y=1.0 * (y > 1) if binary else y)


def ate(rows, site="site", covariates=X, **options):
    return up.ate(up.Federation.from_frame(rows, site), "y", "treated", covariates, **options)


def assert_same(ours, theirs):
    assert ours.estimate == pytest.approx(theirs.estimate, rel=1e-6)
    assert ours.std_error == pytest.approx(theirs.std_error, rel=2e-5)
    assert [mean.estimate for mean in ours.means.values()] == pytest.approx(theirs.means, rel=1e-6)


@pytest.mark.parametrize("estimand", ["ate", "att", "atc", "overlap"])
@pytest.mark.parametrize("estimator", ["aipw", "ipw", "gformula"])
@pytest.mark.parametrize("weights", ["membership", "density"])
def test_matches_the_pooled_implementation_in_fifteen_rounds(weights, estimator, estimand):
    options = {"weights": weights, "estimator": estimator, "estimand": estimand}
    for rows, more in ((study(external=True), {}), (study(binary=True), {"normalize": False, "trim": 0.2})):
        ours = ate(rows, **options, **more, **PLAIN)
        assert_same(ours, Pooled(rows, X, **options, **more))
        assert ours.rounds <= 15


@pytest.mark.parametrize("weights", ["membership", "density"])
def test_matches_the_pooled_implementation_on_design_a(weights):
    design = up.simulation.design_a("none", seed=3, n=9000)
    rows = pd.DataFrame(design.rows.to_dict(as_series=False))
    ours = ate(rows, covariates=design.covariates, weights=weights, **PLAIN)
    assert ours.estimate == pytest.approx(Pooled(rows, design.covariates, weights).estimate, rel=1e-6)
    assert ours.rounds <= 15


def test_adjusted_ipw_takes_each_row_s_own_propensity():
    rows = study(shift=1)
    ours = ate(rows, estimator="ipw", site_effects="adjust", propensity_model="logistic")
    assert_same(ours, Pooled(rows, X, "own", "ipw"))


@pytest.mark.parametrize(
    ("measure", "scale"), [("ratio", np.log), ("odds-ratio", lambda p: np.log(p / (1 - p)))]
)
def test_ratios_without_covariates_are_the_two_by_two_table_s(measure, scale):
    rows = study(binary=True)
    ours = ate(rows, covariates=None, measure=measure, weights="shared", **PLAIN)
    table = sm.stats.Table2x2(pd.crosstab(rows.treated, rows.y).to_numpy()[::-1, ::-1])
    name = "riskratio" if measure == "ratio" else "oddsratio"
    assert ours.estimate == pytest.approx(getattr(table, name))
    assert ours.std_error == pytest.approx(getattr(table, f"log_{name}_se"))
    assert ours.conf_int() == pytest.approx(getattr(table, f"{name}_confint")())
    assert np.log(ours.estimate) == pytest.approx(
        np.diff([scale(mean.estimate) for mean in ours.means.values()])[0]
    )


@pytest.mark.parametrize("weights", ["membership", "density"])
def test_default_errors_are_near_the_full_jackknife_s(weights):
    rows = study(seed=2, n=240)
    options = {"weights": weights, "site_effects": "none", "covariates": X[:2]}
    left_out = [ate(rows.drop(row), **options).estimate for row in rows.index]
    assert ate(rows, **options).std_error == pytest.approx(
        np.std(left_out) * np.sqrt(len(rows) - 1), rel=0.04
    )


def test_meta_analyses_combine_each_site_s_own_estimate():
    rows = study()
    local = [Pooled(part, X, "own") for _, part in rows.groupby("site")]
    values, variances = np.array([(each.estimate, each.std_error**2) for each in local]).T
    theirs, shares = (
        combine_effects(values, variances, "dl"),
        rows.site.value_counts(normalize=True).sort_index(),
    )
    expected = {
        "meta": (shares @ values, np.sqrt(shares**2 @ variances)),
        "meta-ivw": (theirs.mean_effect_fe, theirs.sd_eff_w_fe),
        "meta-random": (theirs.mean_effect_re, theirs.sd_eff_w_re),
    }
    for strategy, figures in expected.items():
        ours = ate(rows, strategy=strategy, **PLAIN)
        assert (ours.estimate, ours.std_error) == pytest.approx(figures, rel=1e-5)
    spread = [ours.heterogeneity[name] for name in ("q", "i_squared", "tau_squared")]
    assert spread == pytest.approx([theirs.q, theirs.i2, theirs.tau2], rel=1e-5)
    assert ours.site_estimates.estimate.tolist() == pytest.approx(values)


@pytest.mark.parametrize("overlap", ["none", "poor"])
def test_meta_analysis_names_the_site_where_overlap_fails(overlap):
    design = up.simulation.design_a(overlap, seed=0)
    with pytest.raises(up.OverlapError, match="Local overlap fails at site '2'"):
        ate(design.rows, covariates=design.covariates, strategy="meta")


def test_with_a_known_propensity_the_federated_estimate_is_the_pooled_one():
    rows = up.simulation.design_b("poor", seed=0).rows
    w, y, e = (rows[name].to_numpy() for name in ("treated", "y", "propensity"))
    scores = w * y / e - (1 - w) * y / (1 - e)
    ours = ate(rows, propensity="propensity", estimator="ipw", normalize=False)
    assert (ours.estimate, ours.std_error) == pytest.approx((scores.mean(), scores.std() / np.sqrt(len(y))))


@pytest.mark.parametrize("weights", ["auto", "quadratic", "mixture"])
def test_other_weights_find_the_truth(weights):
    rows = study(n=12_000, external=True)
    ours = ate(rows, weights=weights)
    assert abs(ours.estimate - 1 - rows.x1.mean()) < 3 * ours.std_error < 0.12
    assert ours.rounds <= 25


def test_a_mixture_fits_sites_that_one_gaussian_cannot():
    rng = np.random.default_rng(0)
    site = np.repeat([0, 1], 2000)
    x = rng.normal(np.where(site, 0, rng.choice([-2, 2], 4000)), np.where(site, 2.1, 0.7))
    treated = rng.random(4000) < np.where(site, 0.2, 0.8)
    rows = pd.DataFrame(
        {"site": site, "x": x, "treated": treated, "y": 3 * np.cos(1.5 * x) + rng.normal(size=4000)}
    )
    options = {"covariates": ["x"], "estimator": "ipw", **PLAIN}
    mixture, single = (ate(rows, weights=weights, **options) for weights in ("mixture", "density"))
    assert abs(mixture.estimate) < 3 * mixture.std_error < abs(single.estimate)
    resampled = [
        ate(rows.sample(frac=1, replace=True, random_state=seed), weights="mixture", **options).estimate
        for seed in range(50)
    ]
    assert mixture.std_error == pytest.approx(np.std(resampled), rel=0.25)


def test_auto_chooses_the_weights_that_suit_the_design():
    for design, weights in ((up.simulation.design_a, "density"), (up.simulation.design_b, "membership")):
        simulated = design("none", seed=0)
        assert ate(simulated.rows, covariates=simulated.covariates).weights == weights


@pytest.mark.parametrize("external", [False, True])
def test_site_effects_are_found_and_adjusted_for(external):
    rows = study(n=6000, shift=1.0, external=external)
    ours, truth = ate(rows), 1 + rows.x1.mean()
    assert (ours.site_effects["status"], ours.site_effects["chosen"]) == ("rejected", "adjusted")
    assert (
        abs(ours.estimate - truth)
        < 3 * ours.std_error
        < abs(ours.site_effects["unadjusted"]["estimate"] - truth)
    )
    assert any("can't settle" in note for note in ours.warnings) == external


def test_the_adjusted_g_formula_lets_the_effect_differ_by_site():
    rows = study(n=9000)
    rows["y"] += 3 * rows.treated * (rows.site == 0)
    ours = ate(rows, covariates="x1 + x2 + x3 + I(x2**2)", estimator="gformula")
    assert ours.estimate == pytest.approx(1 + rows.x1.mean() + 3 * (rows.site == 0).mean(), abs=0.08)


def test_small_one_arm_sites_are_adjusted_for():
    rows = study(n=3000).assign(site=0)
    rows.loc[1500:, "site"] = 1 + 2 * (rows.index[1500:] % 60) + rows.treated[1500:]
    rows["y"] += (rows.site > 0) * (rows.treated - 0.5)
    assert ate(rows).estimate == pytest.approx(1 + rows.x1.mean(), abs=0.15)


def test_an_arm_without_events_keeps_an_interval():
    rows = study(binary=True)
    with pytest.warns(up.UnpooledWarning, match="only rough"):
        risk = ate(rows.assign(y=rows.y * (1 - rows.treated))).means["treated"]
    exact = sm.stats.proportion_confint(0, rows.treated.sum(), method="beta")[1]
    assert (risk.estimate, risk.conf_int()[1]) == pytest.approx((0, exact), rel=1e-3)


def test_external_controls_are_compared_with_internal_ones():
    rows = study(n=6000, external=True)
    low, high = ate(rows.assign(y=rows.y + 2 * (rows.site == 1))).site_effects["external_controls"]["ci"]
    assert 1.7 < low < 2 < high < 2.3


def test_two_one_arm_sites_are_untestable():
    rows = study().assign(site=lambda rows: rows.treated)
    with pytest.warns(up.UnpooledWarning, match="can't be told apart"):
        found = ate(rows).site_effects
    assert (found["status"], found["adjusted"]) == ("untestable", None)
    with pytest.raises(up.OverlapError, match="no site-adjusted estimate"):
        ate(rows, site_effects="adjust")


def test_one_row_units_give_the_single_site_answer():
    rows = study()
    assert ate(rows, up.EACH_ROW).estimate == pytest.approx(ate(rows, None).estimate, rel=1e-7)


@given(st.integers(0, 1000), st.permutations(["a", "b", "c"]), st.sampled_from([1e-4, 1, 1e5]))
def test_names_order_and_units_change_nothing(seed, names, unit):
    rows = study(seed, n=900)
    other = rows.assign(
        site=np.array(names)[rows.site], x1=unit * (rows.x1 + 50), y=unit * rows.y, treated=1 - rows.treated
    )
    ours, theirs = ate(rows), ate(other.sample(frac=1, random_state=seed))
    assert (-theirs.estimate / unit, theirs.std_error / unit) == pytest.approx(
        (ours.estimate, ours.std_error), rel=1e-4
    )


def test_diagnostics_match_the_pooled_rows():
    rows = study(external=True)
    ours, theirs = ate(rows, weights="membership", **PLAIN), Pooled(rows, X, "membership")
    e, treated = theirs.propensity(theirs.theta), rows.treated == 1
    weight = pd.Series(np.where(treated, 1 / e, 1 / (1 - e)))
    local = expit(theirs.x[rows.site == 0] @ theirs.theta["local", 0])
    spread = np.sqrt(rows.groupby("treated").x1.var().mean())
    weighted = (rows.x1 * weight).groupby(treated).sum() / weight.groupby(treated).sum()
    assert ours.overlap == pytest.approx(np.mean(1 / (e * (1 - e))))
    assert ours.site_overlap.overlap[:2].tolist() == pytest.approx(
        [np.mean(1 / (local * (1 - local))), np.inf]
    )
    assert ours.effective_n["treated"] == pytest.approx(
        weight[treated].sum() ** 2 / (weight[treated] ** 2).sum()
    )
    differences = [rows.groupby("treated").x1.mean().diff().iloc[1], weighted.diff().iloc[1]]
    assert ours.balance.loc["x1"].tolist() == pytest.approx(np.array(differences) / spread)


def test_missing_rows_are_counted_by_site_and_arm():
    rows = study().astype({"treated": float})
    rows.loc[:49, "x1"], rows.loc[50:59, "treated"] = np.nan, np.nan
    rows = pd.concat([rows, rows[:2].assign(site=9)])
    with pytest.warns(up.UnpooledWarning, match="site '9'"):
        ours = ate(rows)
    assert (ours.n, ours.n_missing, ours.n_sites, ours.sites.missing_arm.sum()) == (1740, 62, 3, 10)
    assert ours.sites.missing_treated["0"] == ((rows.site == 0) & (rows.treated == 1) & rows.x1.isna()).sum()


def test_a_category_without_an_arm_is_refused_with_its_cure():
    rows = study().assign(stage=lambda rows: np.where(rows.index < 60, "IV", "I"))
    rows.loc[:59, "treated"] = 0
    with pytest.raises(up.OverlapError, match=r"stage\[IV\].*estimand='att'"):
        ate(rows, covariates="x1 + stage")
    assert ate(rows, covariates="x1 + stage", estimand="att").n == len(rows)
    assert ate(rows, covariates="x1 + stage", where="stage != 'IV'").n == len(rows) - 60


def test_a_separated_site_is_named_by_the_plain_model_and_survived_by_the_default():
    rows = study()
    rows.loc[rows.site == 1, "treated"] = 1 * (rows.x1 > 0.4)
    with pytest.raises(up.SeparationError, match="at site '1'"):
        ate(rows, **PLAIN)
    assert ate(rows).rounds <= 25


@pytest.mark.parametrize(
    ("labels", "treated"),
    [(["No", "YES"], None), (["n", "y"], None), ([False, True], None), (["b", "a"], "a"), ([2, 1], 1)],
)
def test_spellings_of_the_treatment(labels, treated):
    rows = study()
    assert ate(
        rows.assign(treated=np.array(labels)[rows.treated]), treated=treated
    ).estimate == pytest.approx(ate(rows).estimate)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"treated": lambda rows: rows.treated * (1 + (rows.site == 2))}, {}, "at site '2'.*must be binary"),
        ({"treated": lambda rows: rows.treated * (1 + (rows.site == 2))}, {"treated": 1}, "must be binary"),
        ({"treated": lambda rows: np.array(["a", "b"])[rows.treated]}, {}, "treated="),
        ({"treated": lambda rows: np.array(["a", "b"])[rows.treated]}, {"treated": "c"}, "no level 'c'"),
        ({"treated": 0}, {}, "No treated rows"),
        ({"y": 1}, {}, "same in every row"),
        ({"x1": lambda rows: rows.x1.where(rows.site != 1)}, {}, "'x1' has no values at site '1'"),
        ({}, {"covariates": "x1 + treated"}, "also among the covariates"),
        ({}, {"measure": "odds-ratio"}, "between 0 and 1"),
        ({"y": lambda rows: (rows.y > 0) * rows.treated}, {"measure": "ratio"}, "no events"),
        ({}, {"weights": "densty"}, "weights must be one of"),
        ({}, {"trim": 0.7}, "trim must be"),
        ({}, {"propensity": 1.5}, "propensity must be"),
    ],
)
def test_bad_input_names_its_cause(change, options, message):
    with pytest.raises(up.UnpooledError, match=message):
        ate(study().assign(**change), **options)


@pytest.mark.parametrize("policy", [None, up.Policy()])
def test_a_few_patients_of_a_category_in_one_arm_are_no_failure_of_overlap(policy):
    rows = study(n=600)
    rows = rows.assign(treated=rows.treated * (rows.index % 3 == 0))
    treated = rows.index[rows.treated == 1]

    def effect(size):
        flagged = rows.assign(flag=1 * rows.index.isin(treated[:size]))
        return up.ate(up.Federation.from_frame(flagged, "site", policy=policy), "y", "treated", [*X, "flag"])

    assert any("No row with flag = 1 is in the control arm" in note for note in effect(3).warnings)
    with pytest.raises(up.OverlapError, match="No row with flag = 1"):
        effect(30)


def test_arms_with_no_level_in_common_are_not_balanced(tmp_path):
    rows = study()
    rows = rows.assign(unit=np.where(rows.treated, "icu", np.where(rows.x1 > 0, "ward", "home")), one=1.0)
    result = up.overlap(up.Federation.from_frame(rows, "site"), "treated", "unit + one")
    assert list(result.balance.loc["unit[icu]"]) == [np.inf, np.inf]
    assert list(result.balance.loc["one"]) == [0, 0]
    assert re.search(r"unit\[icu\] +inf +inf", result.summary())
    assert '"disjoint": true' in json.dumps(result.to_dict(), allow_nan=False)
    result.report(tmp_path / "report.html")
    assert "between the arms is inf" in (tmp_path / "report.html").read_text()
