"""One pipeline serves means, times to an event and trials: with any number of arms, clusters
and subgroups.
"""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.optimize import root
from scipy.special import softmax

import unpooled as up

POLICIES = pytest.mark.parametrize("policy", [None, up.Policy()], ids=["open", "policy"])
DRUGS = np.array(["usual", "b", "c"])
EFFECTS = {
    "mean": lambda sites, **options: up.ate(sites, "y", "drug", "x + z", **options),
    "time": lambda sites, **options: up.survival_effect(
        sites, "time", "event", "drug", "x + z", 1.0, **options
    ),
    "trial": lambda sites, **options: up.trial_ate(sites, "y", "drug", "x + z", **options),
}
PLAIN = {"weights": "shared", "propensity_model": "logistic", "site_effects": "none"}


def drawn(seed=0, n=1800, confounding=0.5, arms=3, wards=0.0):
    """Drug b adds 0.5 to y and c adds 1, and both add 0.4 more in men.

    With `wards`, whole wards get a drug.
    """
    rng = np.random.default_rng(seed)
    site, x, z, male = rng.integers(3, size=n), rng.normal(size=n), rng.normal(size=n), rng.random(n) < 0.5
    logits = confounding * np.array([0 * x, x + 0.5 * site, z - x])[:arms]
    arm, ward = (
        (rng.random(n) > softmax(logits, axis=0).cumsum(axis=0)).sum(axis=0),
        6 * site + rng.integers(6, size=n),
    )
    arm = ward % arms if wards else arm
    y = (
        x
        + 0.5 * z
        + 0.5 * arm
        + 0.4 * (male & (arm > 0))
        + wards * rng.normal(size=18)[ward]
        + rng.normal(size=n)
    )
    time, end = rng.exponential(np.exp(-0.5 * x + 0.3 * arm * (1 + male))), rng.uniform(0.5, 3, n)
    columns = {
        "site": site,
        "ward": ward,
        "x": x,
        "z": z,
        "sex": np.where(male, "M", "F"),
        "drug": DRUGS[arm],
        "y": y,
    }
    return pd.DataFrame(columns | {"time": np.minimum(time, end), "event": 1 * (time < end)})


def sites(rows, policy=None):
    return up.Federation.from_frame(rows, "site", policy=policy)


def weighted(rows, terms="x + z"):
    """Each arm's own logistic model against the rest."""
    weights = np.zeros(len(rows))
    for drug in rows.drug.unique():
        own = rows.assign(a=1 * (rows.drug == drug))
        weights += own.a / smf.logit(f"a ~ {terms}", own).fit(disp=False).predict()
    return rows.assign(w=weights, b=1 * (rows.drug == "b"), c=1 * (rows.drug == "c"))


def weighted_cox(rows, columns):
    """Hazard ratios, and Lin and Wei's errors of their logs with the weights taken as known. No times tie."""
    rows = rows.sort_values("time", ascending=False)
    x, w, event = rows[[*columns]].to_numpy(float), rows.w.to_numpy()[:, None], rows.event.to_numpy()[:, None]

    def residuals(beta):
        risk = w * np.exp(x @ beta)[:, None]
        mean, jump = (risk * x).cumsum(axis=0) / risk.cumsum(axis=0), w * event / risk.cumsum(axis=0)
        earlier = [each[::-1].cumsum(axis=0)[::-1] for each in (jump, jump * mean)]
        return w * event * (x - mean) - risk * (x * earlier[0] - earlier[1])

    beta = root(lambda beta: residuals(beta).sum(axis=0), np.zeros(len(columns))).x
    slopes = [
        (residuals(beta + 1e-6 * step) - residuals(beta)).sum(axis=0) / 1e-6 for step in np.eye(len(beta))
    ]
    return np.exp(beta), np.linalg.norm(residuals(beta) @ np.linalg.inv(slopes), axis=0)


@POLICIES
@pytest.mark.parametrize("kind", EFFECTS)
def test_naming_the_control_of_two_arms_is_naming_the_treated(kind, policy):
    effect = partial(EFFECTS[kind], sites(drawn(arms=2), policy), subgroups="sex", cluster="ward")
    by_control, by_treated = effect(control="usual"), effect(treated="b")
    assert by_control.conf_int() == pytest.approx(by_treated.conf_int())
    pd.testing.assert_frame_equal(by_control.subgroups, by_treated.subgroups)


@POLICIES
def test_three_arms_are_weighted_as_the_pooled_rows_would_be(policy):
    rows = drawn()
    found = EFFECTS["mean"](sites(rows, policy), control="usual", estimator="ipw", **PLAIN)
    means = {drug: np.average(own.y, weights=own.w) for drug, own in weighted(rows).groupby("drug")}
    assert {arm: each.estimate for arm, each in found.means.items()} == pytest.approx(means)
    assert found.contrasts.estimate.to_dict() == pytest.approx(
        {arm: means[arm] - means["usual"] for arm in "bc"}
    )
    assert found.sites[list(DRUGS)].sum().to_dict() == rows.drug.value_counts().to_dict()


def test_three_arms_have_the_pooled_hazard_ratios_and_risks():
    rows = weighted(drawn(n=900))
    found = EFFECTS["time"](sites(rows), control="usual", **PLAIN)
    assert found.contrasts.estimate.to_numpy() == pytest.approx(weighted_cox(rows, "bc")[0], rel=1e-4)
    own = rows[rows.drug == "c"].sort_values("time", ascending=False)
    survival = np.prod(1 - (own.w * own.event / own.w.cumsum())[own.time <= 1])
    assert found.risks["c"].estimate == pytest.approx(1 - survival)


@pytest.mark.parametrize("kind", ["mean", "time"])
def test_three_arms_have_the_errors_of_a_jackknife(kind):
    """The sandwich must allow for all three propensity models."""
    rows = drawn(n=600, confounding=0.3).assign(
        ward=lambda each: each.index % 75, site=lambda each: each.index % 3
    )
    options = {"control": "usual", **PLAIN} | ({"estimator": "ipw"} if kind == "mean" else {})
    scale = np.log if kind == "time" else np.asarray
    refits = np.array(
        [
            scale(EFFECTS[kind](sites(rows[rows.ward != ward]), **options).contrasts.estimate)
            for ward in range(75)
        ]
    )
    found = EFFECTS[kind](sites(rows), cluster="ward", **options).contrasts.std_error
    assert found.to_numpy() == pytest.approx(np.sqrt(74 * refits.var(axis=0)), rel=0.08)


@POLICIES
def test_a_trial_of_three_arms_is_the_pooled_regression_in_each_subgroup(policy):
    rows = drawn(confounding=0)
    found = EFFECTS["trial"](sites(rows, policy), control="usual", subgroups="sex")
    fit = smf.ols("y ~ drug * (x + z + sex) + C(site)", rows).fit()
    for _, line in found.subgroups.iterrows():
        own = rows[rows.sex == line.level]
        gap = fit.predict(own.assign(drug=line.arm)) - fit.predict(own.assign(drug="usual"))
        assert (line.estimate, line.n) == (pytest.approx(gap.mean()), len(own))
    assert len(found.subgroups) == 4 and found.subgroups.interaction.max() < 0.05


def test_a_subgroups_hazard_ratio_is_the_weighted_cox_model_of_its_rows():
    rows = weighted(drawn(n=900, arms=2), "x + z + sex")
    found = EFFECTS["time"](sites(rows), treated="b", subgroups="sex", **PLAIN).subgroups.set_index("level")
    for level, own in rows.groupby("sex"):
        (ratio,), (error,) = weighted_cox(own, "b")
        assert found.estimate[level] == pytest.approx(ratio, rel=1e-4)
        assert found.std_error[level] == pytest.approx(error, rel=0.1)


def test_a_subgroup_with_few_events_is_left_out_and_no_size_tells_of_it():
    rows = drawn(arms=2)
    rows.loc[rows.index < 80, "sex"] = "X"
    rows.loc[(rows.index < 80) & (rows.index > 3), "event"] = 0
    found = EFFECTS["time"](sites(rows, up.Policy()), treated="b", subgroups="sex")
    assert list(found.subgroups.level) == ["F", "M"] and found.subgroups.n.isna().all()
    assert any("'X'" in note for note in found.warnings)


@POLICIES
def test_a_trial_that_randomised_wards_covers(policy):
    def covers(seed, **options):
        found = EFFECTS["trial"](sites(drawn(seed, 720, arms=2, wards=0.6), policy), treated="b", **options)
        return found.conf_int()[0] < 0.7 < found.conf_int()[1]

    assert 0.92 <= np.mean([covers(seed, cluster="ward") for seed in range(200)]) <= 0.995
    assert np.mean([covers(seed) for seed in range(50)]) < 0.7


@POLICIES
@pytest.mark.parametrize("kind", EFFECTS)
def test_arms_clusters_subgroups_and_imputation_go_together(kind, policy):
    rows = drawn(confounding=0.5 * (kind != "trial"))
    effect = partial(EFFECTS[kind], control="usual", subgroups="sex", cluster="ward")
    whole = effect(sites(rows, policy))
    rows.loc[rows.index % 8 == 0, "z"] = np.nan
    imputed = effect(sites(rows, policy), missing="impute", imputations=3)
    assert imputed.subgroups.estimate.to_numpy() == pytest.approx(
        whole.subgroups.estimate.to_numpy(), abs=0.08
    )
    assert (imputed.clusters, imputed.imputation["imputations"]) == (18, 3)
    assert all(arm in imputed.summary() for arm in DRUGS) and imputed.report().figures


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"control": "placebo"}, up.DataError, "one of them 'placebo'"),
        ({"control": "usual", "treated": "b"}, up.InputError, "treated"),
        ({"control": "usual", "estimand": "att"}, up.InputError, "control can't go with estimand='att'"),
        ({"treated": "b"}, up.DataError, "name the control"),
    ],
)
def test_arms_that_are_not_plain_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        EFFECTS["mean"](sites(drawn(n=300)), **options)


def no_effect(seed, arm, site, shift=0.0, covariates=1):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(rng.normal(size=(len(arm), covariates))).add_prefix("x")
    rows = rows.assign(arm=arm, site=site, y=rows.x0 + shift + rng.normal(size=len(arm)))
    rows = rows.assign(t=rng.exponential(np.exp(-rows.x0 / 2 - shift)), e=1)
    return up.Federation.from_frame(rows, "site", policy=up.Policy())


@pytest.mark.parametrize("apart", ["CC", "CD"])
def test_an_arm_that_no_site_compares_with_the_control_is_named(apart):
    site = np.arange(800) // 200
    sites = no_effect(0, [*"AB" * 200, *apart * 200], site, 3 * (site > 1))
    with pytest.raises(up.OverlapError, match="No site compares 'C'"):
        up.trial_ate(sites, "y", "arm", "x0", control="A")
    assert "No site compares 'C'" in " ".join(up.ate(sites, "y", "arm", "x0", control="A").warnings)
    assert up.overlap(sites, "arm", "x0", control="A").report().tables


def test_a_trials_thin_arm_covers_or_is_refused():
    def effect(seed, covariates):
        sites = no_effect(seed, [*"A" * 200, *"B" * 8], np.arange(208) % 2, covariates=covariates)
        return up.trial_ate(sites, "y", "arm", [f"x{each}" for each in range(covariates)], treated="B")

    assert np.mean([effect(seed, 3).p_value < 0.05 for seed in range(150)]) < 0.09
    for covariates in (5, 7):
        with pytest.raises(up.DataError, match="fewer covariates"):
            effect(0, covariates)


@pytest.mark.parametrize("strength", [2.5, 25])
def test_small_sites_with_one_arm_bias_no_adjusted_effect(strength):
    def sites(seed):
        rng, site = np.random.default_rng([seed, 1]), np.arange(2400) // 12
        risk = rng.normal(size=200)[site]
        chance = 1 / (1 + np.exp(-np.where(abs(risk) > 0.8, strength, 1) * risk))
        return no_effect(seed, 1 * (rng.random(2400) < chance), site, risk)

    assert abs(np.mean([up.ate(sites(seed), "y", "arm", "x0").estimate for seed in range(20)])) < 0.04
    timed = partial(up.survival_effect, sites(0), "t", "e", "arm", "x0")
    with pytest.raises(up.OverlapError, match="estimand='overlap'"):
        timed()
    assert timed(estimand="overlap").p_value > 0.01
    with pytest.raises(up.OverlapError, match="estimator='aipw'"):
        up.ate(sites(0), "y", "arm", "x0", estimator="ipw")


def test_no_estimate_rests_on_the_one_tiny_site_that_has_both_arms():
    site = np.arange(903) // 15
    effect = up.ate(no_effect(0, np.r_[site[:900] % 2, 0, 1, 1], site), "y", "arm", "x0")
    assert effect.site_effects["adjusted"] is None
    assert abs(effect.estimate) < 3 * effect.std_error < 0.3


def test_a_small_balanced_trial_of_three_arms_is_answered():
    assert len(up.trial_ate(no_effect(0, [*"ABC" * 7], 0), "y", "arm", control="A").contrasts) == 2


@pytest.mark.parametrize(("linking", "error"), [(1, up.PolicyError), (4, up.PolicyError), (6, None)])
def test_an_arm_that_few_patients_link_to_the_control_has_their_error_or_is_refused(linking, error):
    arm = [*"AB" * 100, *"C" * 80, *"A" * linking]
    effect = partial(
        up.trial_ate, no_effect(0, arm, np.minimum(np.arange(len(arm)) // 100, 2)), "y", "arm", "x0"
    )
    if error:
        with pytest.raises(error, match="Too few patients link"):
            effect(control="A")
    else:
        last = effect(control="A").to_dict()["contrasts"][-1]
        assert last["ci"][1] - last["estimate"] > 2.2 * last["std_error"] > 0.4
