"""Default standard errors cover: for counts, with weights, in small samples and with few clusters."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats

import unpooled as up


def federation(rows, policy=None):
    return up.Federation.from_frame(rows, "site", policy=policy)


@pytest.mark.parametrize("policy", [None, up.Policy()])
@pytest.mark.parametrize(
    ("family", "options", "cov"),
    [
        ("poisson", {}, "robust"),
        ("binomial", {"weights": "weight"}, "robust"),
        ("gaussian", {"weights": "weight"}, "robust"),
        ("poisson", {"firth": True}, "model"),
        ("binomial", {}, "model"),
    ],
)
def test_the_default_is_robust_for_counts_and_with_weights(patients, policy, family, options, cov):
    fits = {
        each: up.glm(federation(patients, policy), f"{family} ~ age", family, cov=each, **options)
        for each in (None, "model", "robust")
    }
    assert fits[None].to_dict()["cov"] == cov
    np.testing.assert_allclose(fits[None].bse, fits[cov].bse, 0.01 * (cov == "robust"))
    assert list(fits["model"].bse) != list(fits["robust"].bse)


def test_a_small_linear_model_has_the_intervals_of_least_squares(patients):
    rows, formula = patients[:12], "gaussian ~ age + dose"
    ours, theirs = up.glm(federation(rows), formula), smf.ols(formula, rows).fit()
    np.testing.assert_allclose(ours.conf_int(), theirs.conf_int(), rtol=1e-8)
    np.testing.assert_allclose(ours.pvalues, theirs.pvalues, rtol=1e-8)


def balanced(sites, seed=0):
    """Each site has its own effect, and 60 patients in each arm."""
    rng = np.random.default_rng(seed)
    site, treated = np.repeat(np.arange(sites), 120), np.tile([0, 1], 60 * sites)
    y = rng.normal(size=len(site)) + rng.normal(0, 0.4, (sites, 2))[site, treated]
    return pd.DataFrame({"site": site, "treated": treated, "y": y})


@pytest.mark.parametrize("policy", [None, up.Policy()])
@pytest.mark.parametrize("sites", [3, 6])
def test_equal_clusters_give_the_t_test_on_their_means_in_every_analysis(sites, policy):
    rows = balanced(sites)
    means = rows.groupby(["site", "treated"]).y.mean().unstack()
    expected = stats.ttest_rel(means[1], means[0]).confidence_interval()
    sites = federation(rows, policy)
    for formula, options in [
        ("y ~ treated", {}),
        ("y ~ treated + SITE", {}),
        ("y ~ treated", {"quick": True}),
    ]:
        fit = up.glm(sites, formula, cluster="SITE", **options)
        assert tuple(fit.conf_int().loc["treated"]) == pytest.approx(expected)
    effect = up.ate(sites, "y", "treated", propensity=0.5, cluster="SITE")
    assert effect.conf_int() == pytest.approx(expected)


@pytest.mark.parametrize("sites", [4, 6])
def test_a_trial_of_few_clusters_covers(sites):
    def covers(seed):
        rows = balanced(sites, seed)
        fit = up.glm(federation(rows.assign(treated=rows.site % 2)), "y ~ treated", cluster="SITE")
        return fit.pvalues["treated"] > 0.05

    assert np.mean([*map(covers, range(300))]) > 0.91


@pytest.mark.parametrize("df", [1.5, 30, 200, 1234.5, 1e6])
@pytest.mark.parametrize("t", [0, 0.3, 2, 6, 15])
def test_student_s_t_is_scipy_s_at_any_degrees_of_freedom(df, t):
    ours = up.Estimate(t, 1.0, df=df)
    assert ours.p_value == pytest.approx(2 * stats.t.sf(t, df), rel=1e-8, abs=1e-25)
    for level in (0.5, 0.95, 0.99999):
        assert ours.conf_int(level) == pytest.approx(stats.t.interval(level, df, t), rel=1e-9, abs=1e-9)
