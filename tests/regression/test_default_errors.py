"""`glm`'s default errors for counts and with weights, whether many rows inform a coefficient or few."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy.special import expit

import unpooled as up
from tests.deployments import Bench
from unpooled.numerics.shrunk_sandwich import leverages, sandwich_sums, shrunk_sandwich

either_way = pytest.mark.parametrize("policy", [None, up.Policy()])


def sites(rows, policy=None):
    return up.Federation.from_frame(rows.assign(site=np.arange(len(rows)) % 3), "site", policy=policy)


def cohort(seed, n=600, rare=5):
    """Neither `a`, `arm` nor the `rare` level does anything."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n)
    mean, chance = np.exp(1.5 + 0.3 * x), expit(0.8 * x)
    arm = 1 * (rng.random(n) < chance)
    return pd.DataFrame(
        {"x": x, "a": np.arange(n) % 2, "rare": 1 * (np.arange(n) < rare), "arm": arm}
        | {"count": rng.poisson(mean), "spread": rng.negative_binomial(1, 1 / (1 + mean))}
        | {"died": 1 * (rng.random(n) < expit(x / 2)), "w": 1 / np.where(arm, chance, 1 - chance)}
    )


def table(seed, bands=6):
    rng = np.random.default_rng(seed)
    years = 30 * np.exp(rng.normal(size=2 * bands))
    band, a = np.divmod(np.arange(2 * bands), 2)
    return pd.DataFrame({"band": band, "a": a, "years": years, "cases": rng.poisson(years)})


CASES = {
    "table": (table, "cases ~ C(band) + a", "poisson", {"offset": "log(years)"}),
    "rates": (table, "I(cases / years) ~ C(band) + a", "poisson", {"weights": "years"}),
    "two rows": (lambda seed: cohort(seed, 200, 2), "count ~ x + rare", "poisson", {}),
    "overdispersed": (cohort, "spread ~ x + a", "poisson", {}),
    "weighted": (cohort, "died ~ x + arm", "binomial", {"weights": "w"}),
}


@pytest.mark.parametrize("name", CASES)
def test_intervals_cover(name):
    draw, formula, family, options = CASES[name]
    fits = (up.glm(sites(draw(seed)), formula, family, **options) for seed in range(400))
    assert 0.92 <= np.mean([fit.conf_int().iloc[-1].prod() < 0 for fit in fits]) < 0.99


@either_way
@pytest.mark.parametrize(
    ("outcome", "family", "weights"),
    [
        ("spread", "poisson", None),
        ("died", "poisson", None),
        ("died", "binomial", "w"),
        ("count", "gaussian", "w"),
    ],
)
def test_many_rows_give_hc0_in_as_many_rounds(outcome, family, weights, policy):
    rows, formula = cohort(0, 3000), f"{outcome} ~ x + a + arm"
    ours, plain = (
        up.glm(sites(rows, policy), formula, family, weights=weights, cov=cov) for cov in (None, "robust")
    )
    kind = getattr(sm.families, family.title())()
    theirs = smf.glm(formula, rows, family=kind, var_weights=weights and rows.w).fit(
        cov_type="HC0", tol=1e-12
    )
    np.testing.assert_allclose(plain.bse, theirs.bse, 1e-5)
    np.testing.assert_allclose(ours.bse, theirs.bse, 0.01)
    assert ours.rounds == plain.rounds and ours.to_dict()["cov"] == "robust"
    assert "HC0" in plain.summary() and "HC0" not in ours.summary()


def test_a_level_of_one_row_has_the_models_error():
    rows = cohort(0, rare=1)
    ours, model = (up.glm(sites(rows), "count ~ x + rare", "poisson", cov=cov) for cov in (None, "model"))
    assert ours.bse["rare"] == pytest.approx(model.bse["rare"], rel=0.05)


@either_way
@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("n", [900, 9000])
def test_the_sums_are_those_of_the_pooled_rows_scores_and_roots(n, weights, policy):
    """Among many rows, wide categories stay as codes."""
    rows = cohort(1, n).assign(ward=np.arange(n) % 13, month=np.arange(n) // 3 % 14)
    formula, w = "spread ~ C(ward) + C(month) + x", rows.w.to_numpy() if weights else np.ones(n)
    pooled = smf.glm(formula, rows, family=sm.families.Poisson(), var_weights=w).fit(tol=1e-12)
    # With the other columns tiny, the dispersion is the intercept's.
    scale = np.r_[1, np.full(len(pooled.params) - 1, 1e-5)]
    x = pooled.model.exog * scale
    scores, roots = x * (w * (pooled.model.endog - pooled.mu))[:, None], x * np.sqrt(w * pooled.mu)[:, None]
    inverse = np.linalg.inv(roots.T @ roots)
    sums = sandwich_sums(scores, roots, leverages(roots, inverse), w if weights else None)
    covariance, _ = shrunk_sandwich(*sums, inverse, pooled.df_resid)
    ours = up.glm(sites(rows, policy), formula, "poisson", weights=weights)
    np.testing.assert_allclose(ours.bse[pooled.params.index], scale * np.sqrt(covariance.diagonal()), 1e-4)


def test_neither_the_weights_unit_nor_an_aliased_column_matters():
    rows = cohort(0, 100).assign(twice=lambda rows: 2 * rows.x)
    fit = up.glm(sites(rows), "count ~ x + rare", "poisson", weights="w")
    for unit in (1e-4, 1e4):
        with pytest.warns(up.UnpooledWarning, match="aliased"):
            other = up.glm(
                sites(rows.assign(w=rows.w * unit)), "count ~ x + twice + rare", "poisson", weights="w"
            )
        np.testing.assert_allclose(other.conf_int(), fit.conf_int(), 1e-3)


@either_way
@pytest.mark.filterwarnings("ignore::unpooled.UnpooledWarning")
@pytest.mark.parametrize(
    "options", [{"quick": True}, {"solver": up.FedAvg()}, {"penalty": 1e-4}, {"firth": True, "weights": "w"}]
)
def test_other_ways_of_fitting_have_them_too(options, policy):
    federation, formula = sites(cohort(0, rare=60), policy), "spread ~ x + rare"
    usual = up.glm(federation, formula, "poisson", weights=options.get("weights"))
    np.testing.assert_allclose(up.glm(federation, formula, "poisson", **options).bse, usual.bse, 0.05)


def test_real_sites_give_the_same(tmp_path):
    rows = cohort(0).assign(site=[f"s{each % 3}" for each in range(600)])
    with Bench(tmp_path, rows).connected() as real:
        fit = up.glm(real, "spread ~ x + a", "poisson", weights="w")
    local = up.glm(sites(rows, up.Policy()), "spread ~ x + a", "poisson", weights="w")
    np.testing.assert_allclose(fit.conf_int(), local.conf_int(), 1e-6)
