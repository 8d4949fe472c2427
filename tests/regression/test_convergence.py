"""Fits that have a finite optimum reach it: with one extreme value, and with few events."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit, log_ndtr

import unpooled as up
from unpooled.numerics.families import FAMILIES, residuals

POLICIES = pytest.mark.parametrize("policy", [None, up.Policy()])


def one_extreme(seed, n=900, sites=3, slope=1.0, spread=1.0):
    rng = np.random.default_rng(seed)
    site = np.arange(n) % sites
    z = rng.normal(size=n) + 0.3 * (site % 3)
    rows = pd.DataFrame({"site": site, "x": spread * z, "age": rng.normal(size=n)})
    rows = rows.assign(
        treated=1 * (rng.random(n) < expit(slope * z)),
        y=1 * (rng.random(n) < expit(slope * z - 1)),
        count=rng.poisson(np.exp(2 + slope * z / 2)),
    )
    rows.loc[0, "x"] = 99999
    return rows


@pytest.mark.parametrize(
    ("family", "link", "y", "eta", "right"),
    [
        ("binomial", "logit", 1, -2000, 4000),
        ("binomial", "logit", 0, 2000, 4000),
        ("binomial", "logit", 1, 2000, 0),
        ("binomial", "probit", 0, 40, -2 * log_ndtr(-40)),
        ("binomial", "cloglog", 1, -2000, 4000),
        ("poisson", "log", 1, -2000, 3998),
    ],
)
def test_the_deviance_goes_on_past_a_link_s_limits(family, link, y, eta, right):
    y = np.array([y], float)
    fit = residuals(family, link, np.array([eta], float), y)
    assert FAMILIES[family].deviance(y, fit.mean) + fit.excess == pytest.approx([right], rel=1e-3)


@POLICIES
@pytest.mark.parametrize("slope", [-1, 0, 1])
@pytest.mark.parametrize(
    ("outcome", "family", "link"),
    [("y", "binomial", "logit"), ("y", "binomial", "cloglog"), ("count", "poisson", "log")],
)
def test_a_regression_with_one_extreme_value_solves_its_score_equations(outcome, family, link, slope, policy):
    rows = one_extreme(1, 30_000, slope=slope, spread=10)
    fit = up.glm(
        up.Federation.from_frame(rows, "site", policy=policy), f"{outcome} ~ x + age", family, link=link
    )
    x = sm.add_constant(rows[["x", "age"]]).to_numpy()
    eta, y = x @ fit.params.to_numpy(), rows[outcome].to_numpy()
    hazard = np.exp(np.clip(eta, -700, 700))
    with np.errstate(over="ignore"):
        score = {
            "logit": y - expit(eta),
            "log": y - hazard,
            "cloglog": y * hazard / np.expm1(hazard) - (1 - y) * hazard,
        }
    step = fit.cov_params().to_numpy() @ (score[link] @ x)
    assert (abs(step) < 1e-3 * fit.bse).all()


@POLICIES
@pytest.mark.parametrize("options", [{}, {"propensity_model": "logistic"}, {"weights": "membership"}])
@pytest.mark.parametrize(
    ("seed", "sites", "slope"), [(0, 3, 0), (1, 3, 0.3), (2, 20, 0), (3, 20, 1), (4, 60, 0.3)]
)
def test_the_propensity_and_membership_models_bear_one_extreme_value(seed, sites, slope, options, policy):
    rows = one_extreme(seed, 3000, sites, slope, 0.1)
    found = up.ate(
        up.Federation.from_frame(rows, "site", policy=policy), "y", "treated", "x + age", **options
    )
    assert np.isfinite(found.conf_int()).all()


def test_a_plain_propensity_model_takes_no_extreme_value_for_separation():
    rows = one_extreme(0, sites=1, slope=-0.2, spread=0.001)
    rows.loc[0, "treated"] = 1
    sites = up.Federation.from_frame(rows)
    found = up.ate(sites, "y", "treated", "x", estimator="ipw", propensity_model="logistic")
    # The extreme row holds the slope near zero, so the weights are equal in all others.
    arm, chance = rows.treated == 1, np.r_[1, np.full(len(rows) - 1, rows.treated[1:].mean())]
    right = np.average(rows.y[arm], weights=1 / chance[arm]) - rows.y[~arm].mean()
    assert found.estimate == pytest.approx(right, abs=1e-5)


def rare_events(x, seed):
    """A risk near 3%, which the treatment doesn't change."""
    rng, z = np.random.default_rng(seed), ((x - x.mean()) / x.std()).iloc[:, 0]
    return x.assign(
        site=x.index % 3,
        treated=1 * (rng.random(len(x)) < expit(0.4 * z - 0.8)),
        y=1 * (rng.random(len(x)) < expit(0.6 * z - 3.6)),
    )


@POLICIES
def test_an_effect_on_few_events_is_not_refused_for_separation(policy):
    x = pd.DataFrame(np.random.default_rng(0).normal(size=(900, 40))).add_prefix("x")
    for seed in range(3):
        sites = up.Federation.from_frame(rare_events(x, seed), "site", policy=policy)
        found = up.ate(sites, "y", "treated", list(x))
        assert abs(found.estimate) < 2.5 * found.std_error and found.rounds <= 15


@POLICIES
def test_nor_is_one_on_real_covariates(data, policy):
    x = pd.read_csv(data / "rhc" / "rhc.csv", nrows=900).loc[:, "cardiohx":"wtkilo1"].select_dtypes("number")
    x = x.drop(columns="t3d30", errors="ignore")
    x = x[["aps1", *x.columns.drop("aps1")]]
    for seed in range(3):
        sites = up.Federation.from_frame(rare_events(x, seed), "site", policy=policy)
        found = up.ate(sites, "y", "treated", list(x))
        assert abs(found.estimate) < 2.5 * found.std_error and found.rounds <= 15
