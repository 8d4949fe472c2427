"""No policy costs a site its adjustment, and a thin covariate does not cost it its model."""

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace
from scipy.optimize import root
from scipy.special import expit

import unpooled as up
from tests.deployments import Bench
from unpooled.engine.encoding import decode, encode
from unpooled.transports.messages import Request

WEAK = 1 / 2.5**2
X = "age + hiv"


def study(seed=0, sizes=(700, 600, 500), site_effect=0.6, hiv=(6, 6, 3), hiv_effect=0.0):
    """No effect. Sites differ in risk, in how many they treat and in whom. `hiv` counts cases in each arm."""
    rng = np.random.default_rng(seed)
    site = np.repeat(np.arange(len(sizes)), sizes)
    age, shift = rng.normal(size=len(site)), np.linspace(-1, 1, len(sizes))[site]
    treated = rng.random(len(site)) < expit(shift + 0.6 * shift * age)
    flag = np.zeros(len(site))
    for place, cases in enumerate(hiv):
        for arm, count in enumerate(np.broadcast_to(cases, 2)):
            flag[rng.choice(np.flatnonzero((site == place) & (treated == arm)), count, replace=False)] = 1
    risk = site_effect * shift + 0.7 * age + hiv_effect * flag
    days = rng.exponential(np.exp(-risk))
    return pd.DataFrame(
        {
            "site": [f"s{each}" for each in site],
            "age": age,
            "hiv": flag,
            "treated": 1 * treated,
            "y": 1 * (rng.random(len(site)) < expit(risk - 1)),
            "score": risk + rng.normal(size=len(site)),
            "days": np.minimum(days, 1.5),
            "died": 1 * (days < 1.5),
        }
    )


def federation(rows, policy=True):
    return up.Federation.from_frame(rows, "site", policy=up.Policy() if policy else None)


def pooled_with_site_terms(rows, outcome, estimator):
    """The estimate and its sandwich error, from one stack of penalised equations with a column a site."""
    w, y, sites = rows.treated.to_numpy(float), rows[outcome].to_numpy(float), pd.get_dummies(rows.site) * 1.0
    age, hiv, sites = rows.age - rows.age.mean(), rows.hiv - rows.hiv.mean(), sites.to_numpy()
    x = np.c_[np.ones(len(w)), age / age.std(ddof=0), hiv / 0.5]
    in_propensity = np.column_stack([x, *(x * each[:, None] for each in sites.T)])
    by_arm = estimator == "gformula"
    in_outcome = [np.c_[x * (1 - arm), x * arm, sites, sites[:, : 3 * by_arm] * arm] for arm in (0, 1)]
    observed, mean = np.where(w[:, None], *in_outcome[::-1]), expit if outcome == "y" else lambda eta: eta
    ridge = np.r_[0, 0, WEAK, [WEAK, 2, 2] * 3, [0] * 6, [WEAK] * (3 + 3 * by_arm), [0] * 4]

    def equations(theta):
        e, beta, means = expit(in_propensity @ theta[:12]), theta[12:-4], theta[-4:]
        parts = [in_propensity.T * (w - e), observed.T * (y - mean(observed @ beta))]
        for arm, weight in enumerate([(1 - w) / (1 - e), w / e]):
            predicted = mean(in_outcome[arm] @ beta) * (estimator != "ipw")
            residual = (y - predicted) * (estimator != "gformula")
            parts += [predicted - means[2 * arm], weight * (residual - means[2 * arm + 1])]
        return np.vstack(parts)

    def total(theta):
        return equations(theta).sum(axis=1) - ridge * theta

    theta = root(total, np.zeros(len(ridge)), tol=1e-13).x
    bread = np.transpose([(total(theta + h) - total(theta - h)) / 2e-6 for h in 1e-6 * np.eye(len(theta))])
    contrast = np.r_[np.zeros(len(theta) - 4), -1, -1, 1, 1]
    return contrast @ theta, (np.linalg.solve(bread.T, contrast) @ equations(theta)).std() * len(w) ** 0.5


@pytest.mark.parametrize("outcome", ["y", "score"])
@pytest.mark.parametrize("estimator", ["aipw", "ipw", "gformula"])
def test_coefficients_that_stay_at_their_site_give_the_pooled_fit(outcome, estimator):
    rows, options = study(), {"site_effects": "adjust", "estimator": estimator}
    ours = up.ate(federation(rows), outcome, "treated", X, propensity_model="logistic", **options)
    estimate, error = pooled_with_site_terms(rows, outcome, estimator)
    assert ours.estimate == pytest.approx(estimate, abs=1e-3 * error)
    assert ours.std_error == pytest.approx(error, rel=1e-3)


def few_events_at_a_site(rows):
    """Its outcome is thin, so it and one more site have no label."""
    events = rows.index[(rows.site == "s0") & (rows.treated == 1) & ((rows.y == 1) | (rows.died == 1))]
    return rows.drop(events[3:])


def with_a_tiny_site(rows):
    return rows.assign(site=rows.site.mask(rows.index % 600 == 1, "tiny"))


@pytest.mark.parametrize("change", [lambda rows: rows, few_events_at_a_site, with_a_tiny_site])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"estimator": "ipw"},
        {"estimand": "att", "measure": "ratio"},
        {"folds": 3, "seed": 1},
        {"weights": "shared"},
        {"subgroups": "I(age > 0)"},
        {"quick": True},
    ],
    ids=str,
)
def test_a_policy_does_not_move_the_adjusted_effect(change, options):
    rows = change(study(1))
    ours = up.ate(federation(rows), "y", "treated", X, **options)
    free = up.ate(federation(rows, False), "y", "treated", X, **options | {"folds": None})
    assert ours.site_effects["chosen"] == free.site_effects["chosen"] == "adjusted"
    assert ours.estimate == pytest.approx(free.estimate, abs=0.35 * free.std_error)
    assert ours.std_error == pytest.approx(free.std_error, rel=0.15)


@pytest.mark.parametrize("change", [lambda rows: rows, few_events_at_a_site, with_a_tiny_site])
def test_a_policy_does_not_move_the_adjusted_hazard_ratio(change):
    rows = change(study(2))
    ours, free = (
        up.survival_effect(federation(rows, each), "days", "died", "treated", X) for each in (True, False)
    )
    assert ours.site_effects["chosen"] == "adjusted"
    assert np.log(ours.estimate / free.estimate) == pytest.approx(0, abs=0.35 * free.std_error)
    assert ours.std_error == pytest.approx(free.std_error, rel=0.1)


def test_a_site_with_a_thin_covariate_keeps_its_name_and_its_model():
    result = up.ate(federation(study()), "y", "treated", X)
    assert list(result.sites.index) == list(result.site_overlap.index) == ["s0", "s1", "s2"]
    assert result.to_dict()["shared_slopes"] == ["hiv"]


def test_a_confounder_that_is_thin_at_one_site_is_still_adjusted_for():
    rows = study(3, (3000, 1500, 1500), 0, ((30, 400), (30, 300), (2, 2)), hiv_effect=2.0)
    options = {"estimator": "ipw", "site_effects": "none"}
    ours, free = (up.ate(federation(rows, each), "score", "treated", X, **options) for each in (True, False))
    blind = up.ate(federation(rows), "score", "treated", "age", **options)
    assert abs(ours.estimate) < 2 * ours.std_error < 8 * ours.std_error < blind.estimate
    assert ours.estimate == pytest.approx(free.estimate, abs=ours.std_error)


def test_real_sites_agree_and_sum_no_thin_column_by_site(tmp_path):
    rows = study()
    bench = Bench(tmp_path, rows)
    calls = [
        lambda sites: up.ate(sites, "y", "treated", X, subgroups="I(age > 0)"),
        lambda sites: up.survival_effect(sites, "days", "died", "treated", X),
    ]
    with bench.connected() as sites:
        for call in calls:
            real, rehearsed = call(sites), call(federation(rows))
            assert (real.estimate, real.std_error) == pytest.approx((rehearsed.estimate, rehearsed.std_error))
    with bench.folders["s2"].log() as log:
        requests = [decode(each.request, Request) for each in log.verified() if each.kind == "answered"]
    queries = [query for request in requests for query in request.queries]
    by_site = [each for each in queries if each.row_filter.only or type(each).__name__ == "MembershipScore"]
    assert by_site and not any(b"hiv" in encode(replace(each, row_filter=None)) for each in by_site)


def test_a_site_refuses_its_own_sums_of_a_thin_column(monkeypatch):
    monkeypatch.setattr("unpooled.effects.prepared.Prepared.without_columns", lambda cohort, _: cohort)
    with pytest.raises(
        up.PolicyError, match="'s2' refuses an output about itself alone, under its rule min_cell"
    ):
        up.ate(federation(study()), "y", "treated", X)


@pytest.mark.parametrize("change", [lambda rows: rows, few_events_at_a_site])
@pytest.mark.parametrize("hiv", [(6, 6, 3), (6, 3, 3), (2, 2, 2)])
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("score ~ treated + age + hiv + SITE", {}),
        ("y ~ treated + age + hiv + SITE", {"family": "binomial"}),
        ("y ~ treated + age + hiv + C(SITE)", {"family": "binomial", "link": "probit", "cov": "robust"}),
        ("y ~ treated + age + hiv + SITE", {"family": "poisson", "cluster": "ward"}),
    ],
)
def test_site_fixed_effects_are_the_pooled_ones_though_sites_go_unnamed(change, hiv, formula, options):
    rows = change(study(4, hiv=[(each // 2 + 1, 1) if each < 5 else each for each in hiv]))
    rows = rows.assign(ward=rows.index % 40)
    ours, free = (up.glm(federation(rows, each), formula, **options) for each in (True, False))
    slopes = ["treated", "age", "hiv"]
    assert any("rare levels" in note for note in ours.warnings)
    np.testing.assert_allclose(ours.params[slopes], free.params[slopes], atol=1e-5)
    np.testing.assert_allclose(
        ours.bse[slopes], free.bse[slopes], rtol=0.02 if "cluster" in options else 1e-3
    )


def test_a_term_for_the_site_does_not_hide_the_sites_that_share_it():
    rows = study(2, hiv=(3, 3, 3))
    ours = up.survival_effect(federation(rows), "days", "died", "treated", X + " + SITE")
    assert ours.site_effects["chosen"] == "adjusted"
    assert abs(np.log(ours.estimate)) < 2 * ours.std_error


@pytest.mark.parametrize("size", [1, 7])
def test_the_level_of_unnamed_sites_is_their_pooled_mean_and_no_one_site_s(size):
    rows = study()
    rows.loc[: size - 1, ["site", "score"]] = "small", 5.0
    rows.loc[0, "score"] = 50.0
    fit = up.glm(federation(rows), "score ~ 0 + SITE")
    assert fit.params["SITE[(rare levels)]"] == pytest.approx(
        rows.score[rows.site.isin(["small", "s2"])].mean()
    )


@pytest.mark.parametrize("hiv", [(6, 6, 6), (6, 3, 6)])
def test_a_site_of_one_patient_is_hidden_among_another_s_rows(hiv):
    """If the totals held anything of that site alone, moving its patient to the host would change them."""
    rows = study(hiv=hiv)
    rows.loc[0, "site"] = "tiny"
    rows.loc[0, "hiv"] = 0
    swapped = rows.copy()
    other = rows.index[(rows.site == "s2") & (rows.treated == rows.treated[0]) & (rows.hiv == 0)][0]
    swapped.loc[[0, other], "site"] = ["s2", "tiny"]
    first, second = (
        up.ate(federation(each), "score", "treated", X, site_effects="adjust") for each in (rows, swapped)
    )
    assert (first.estimate, first.std_error) == pytest.approx((second.estimate, second.std_error), rel=1e-5)


def test_a_large_site_with_three_treated_patients_is_adjusted_for():
    rows = study(5, (300, 900, 900), site_effect=1.5)
    rows = rows.drop(rows.index[(rows.site == "s0") & (rows.treated == 1)][3:])
    for options in ({"estimand": "att"}, {}, {"estimator": "gformula"}):
        ours, free = (
            up.ate(federation(rows, each), "score", "treated", X, **options) for each in (True, False)
        )
        assert ours.estimate == pytest.approx(free.estimate, abs=0.5 * free.std_error)


def test_a_category_that_would_merge_large_sites_never_costs_the_adjustment():
    rows = study(hiv=(2, 2, 2), site_effect=1.5)
    sites = federation(rows.assign(country=rows.site.str.upper()))
    adjusted = up.ate(sites, "score", "treated", X, site_effects="adjust")
    for term in ("SITE", "country"):
        ours = up.ate(sites, "score", "treated", f"{X} + {term}", site_effects="none")
        assert ours.estimate == pytest.approx(adjusted.estimate)
    with pytest.raises(up.PolicyError, match="'country' tells large sites apart"):
        up.glm(sites, f"score ~ treated + {X} + country")
    with pytest.raises(up.PolicyError, match="'country' tells large sites apart"):
        up.cox(sites, f"treated + {X} + country", time="days", event="died")


def test_fixed_effects_are_refused_when_many_rows_are_at_sites_too_small_for_one():
    rows = study()
    with pytest.raises(up.PolicyError, match="too small for an intercept"):
        up.glm(federation(rows.assign(site=rows.index // 4)), "score ~ treated + SITE")


@pytest.mark.parametrize(
    "call",
    [
        lambda sites: up.ate(sites, "y", "treated", X, propensity_covariates="age"),
        lambda sites: up.ate(sites, "y", "treated", X, outcome_covariates="age"),
        lambda sites: up.ate(sites, "y", "treated", X, subgroups="hiv", modifiers="age", sensitivity=True),
        lambda sites: up.ate(sites, "y", "treated", "age", sensitivity={"negative_controls": ["hiv"]}),
        lambda sites: up.ate(
            sites, "gappy", "treated", X, propensity_covariates="age", missing_outcomes="weight"
        ),
        lambda sites: up.ate(sites, "y", "treated", X + " + gappy", missing="impute", imputations=2),
        lambda sites: up.ate(sites, "y", "treated", "hiv", weights="membership", cluster="SITE"),
        lambda sites: up.ate(sites, "y", "treated", X, weights="density"),
        lambda sites: up.ate(sites, "y", "treated", X, propensity=0.5, site_effects="adjust"),
        lambda sites: up.ate(sites, "y", "treated", X, propensity_model="forest", folds=2),
        lambda sites: up.ate(sites, "y", "treated", X, target="s0"),
        lambda sites: up.survival_effect(sites, "days", "died", "treated", "age", censoring="hiv"),
        lambda sites: up.survival_effect(sites, "days", "died", "treated", X, weights="shared", trim=0.05),
    ],
)
@pytest.mark.parametrize("external", [False, True])
def test_a_thin_column_in_any_role_refuses_nothing(call, external):
    rows = study(6, hiv=(30, 30, 3)).assign(gappy=lambda rows: rows.score.mask(rows.index % 7 == 0))
    if external:
        rows = rows[(rows.site != "s1") | (rows.treated == 0)]
    ours, free = (call(federation(rows, each)) for each in (True, False))
    assert ours.estimate == pytest.approx(free.estimate, abs=0.75 * free.std_error)
