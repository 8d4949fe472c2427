"""GLMs against statsmodels on the pooled rows."""

from types import SimpleNamespace

import formulaic
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import unpooled as up
from unpooled.numerics.families import FAMILIES

LINKS = {
    "identity": "Identity",
    "log": "Log",
    "inverse": "InversePower",
    "logit": "Logit",
    "probit": "Probit",
    "cloglog": "CLogLog",
    "sqrt": "Sqrt",
}
MODELS = [(family, link) for family, each in FAMILIES.items() for link in each.links]
FORMULAS = [
    "age + sex",
    "center(age) * sex + stage + log(dose)",
    "poly(age, 2) + C(grade) + I(dose > 4) + site",
]


LINEAR = dict.fromkeys(FAMILIES) | {"gaussian": sm.families.links.Identity}


def by_cluster(fit, clusters):
    """The one-step jackknife, with each cluster taken out of the information in turn."""
    model, x = fit.model, fit.model.exog
    parts = [
        (
            x[own].T @ model.score_factor(fit.params, 1)[own],
            x[own].T * model.hessian_factor(fit.params, 1, False)[own] @ x[own],
        )
        for own in (np.asarray(clusters == each) for each in set(clusters))
    ]
    information = -model.hessian(fit.params, 1)
    steps = np.array([np.linalg.solve(information - own, score) for score, own in parts])
    inverse = np.linalg.inv(information)
    shares = np.array([np.diag(inverse @ own @ inverse) for _, own in parts])
    effective = shares.sum(axis=0) ** 2 / (shares**2).sum(axis=0)
    bse = np.sqrt((steps**2).sum(axis=0) * (1 - 1 / effective))
    return SimpleNamespace(
        params=fit.params,
        bse=bse,
        pvalues=2 * stats.t.sf(np.abs(fit.params / bse), effective - 1),
        conf_int=lambda alpha: np.transpose(stats.t.interval(1 - alpha, effective - 1, fit.params, bse)),
        fittedvalues=fit.fittedvalues,
        deviance=fit.deviance,
    )


def pooled(rows, formula, family, link=None, cov="model", **options):
    y, x = formulaic.model_matrix(formula, rows)
    link = getattr(sm.families.links, LINKS[link or FAMILIES[family].links[0]])()
    model = sm.GLM(
        y, x.astype(float), getattr(sm.families, family.capitalize())(link, check_link=False), **options
    )
    errors = {"cov_type": "HC0"} if cov == "robust" else {}
    fit = model.fit(
        tol=1e-12, tol_criterion="params", maxiter=300, use_t=type(link) is LINEAR[family], **errors
    )
    return by_cluster(fit, rows.ward) if cov == "cluster" else fit


def assert_same(ours, theirs, rtol=1e-6):
    assert list(ours.params.index) == list(theirs.params.index)
    np.testing.assert_allclose(ours.params, theirs.params, rtol=rtol)
    np.testing.assert_allclose(ours.bse, theirs.bse, rtol=rtol)


@pytest.mark.parametrize("cov", ["model", "robust", "cluster"])
@pytest.mark.parametrize("terms", FORMULAS)
@pytest.mark.parametrize(("family", "link"), MODELS)
def test_matches_statsmodels_in_ten_rounds(patients, family, link, terms, cov):
    formula = f"{family} ~ {terms}"
    theirs = pooled(patients, formula, family, link, cov)
    errors = {"cluster": "ward"} if cov == "cluster" else {"cov": cov}
    for site in ("site", "ward", None) if cov == "cluster" else ("site", None, up.EACH_ROW):
        ours = up.glm(up.Federation.from_frame(patients, site), formula, family, link=link, **errors)
        assert_same(ours, theirs)
        assert ours.rounds <= 10
    np.testing.assert_allclose(ours.pvalues, theirs.pvalues, rtol=1e-4, atol=1e-12)
    np.testing.assert_allclose(ours.conf_int(0.9), theirs.conf_int(0.1), rtol=1e-5, atol=1e-9)
    np.testing.assert_allclose(ours.predict(patients), theirs.fittedvalues, rtol=1e-6)
    assert ours.deviance == pytest.approx(theirs.deviance)


@pytest.mark.parametrize("cov", ["model", "robust", "cluster"])
@pytest.mark.parametrize("family", FAMILIES)
def test_offsets_and_weights(patients, family, cov):
    formula, errors = f"{family} ~ age + sex", {"cluster": "ward"} if cov == "cluster" else {"cov": cov}
    federation = up.Federation.from_frame(patients, "site")
    ours = up.glm(federation, formula, family, offset="I(log(days) / 5)", weights="weight", **errors)
    theirs = pooled(
        patients, formula, family, None, cov, offset=np.log(patients.days) / 5, var_weights=patients.weight
    )
    assert_same(ours, theirs)
    np.testing.assert_allclose(ours.predict(patients), theirs.fittedvalues, rtol=1e-6)


@given(st.integers(0, 10_000), st.integers(1, 60), st.sampled_from(list(FAMILIES)))
def test_the_split_into_sites_changes_nothing(seed, sites, family):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame({"x": rng.normal(size=400), "g": rng.choice(list("abc"), 400)})
    outcomes = {
        "gaussian": rng.normal(rows.x),
        "binomial": rng.random(400) < expit(rows.x),
        "poisson": rng.poisson(2, 400),
    }
    rows["y"] = outcomes.get(family, rng.gamma(9, size=400))
    formula = "y ~ bs(x, df=4) + g * scale(x)"
    split = rows.assign(site=(rows.x.rank(pct=True) ** 2 * sites).astype(int)).sample(
        frac=1, random_state=seed
    )
    whole = up.glm(up.Federation.from_frame(rows), formula, family, cov="robust")
    parts = up.glm(up.Federation.from_frame(split, "site"), formula, family, cov="robust")
    np.testing.assert_allclose(parts.params, whole.params, rtol=1e-6, atol=1e-9)
    np.testing.assert_allclose(parts.bse, whole.bse, rtol=1e-6)


def test_many_blocks_on_threads_with_a_rare_outcome_and_missing_rows():
    rng = np.random.default_rng(1)
    rows = pd.DataFrame(rng.normal(size=(60_000, 3)), columns=list("abc"))
    rows = rows.assign(site=rng.integers(4, size=len(rows)), year=rng.integers(2000, 2020, len(rows)))
    rows["y"] = (rng.random(len(rows)) < expit(-6 + rows.a + 3 * (rows.b > 2))).astype(int)
    rows.loc[::97, "c"] = np.nan
    formula = "y ~ a + I(b > 2) + c + year + I(year**2)"
    ours = up.glm(up.Federation.from_frame(rows, "site"), formula, "binomial")
    theirs = pooled(rows.dropna().assign(year=rows.year - 2010), formula, "binomial")
    same = ["a", "c", "I(year ** 2)"]
    np.testing.assert_allclose(ours.params[same], theirs.params[same], rtol=1e-6)
    np.testing.assert_allclose(ours.bse[same], theirs.bse[same], rtol=1e-6)
    assert ours.rounds <= 10
    assert ours.n_missing == rows.c.isna().sum()


def test_ridge_matches_scikit_learn(patients):
    ours = up.glm(
        up.Federation.from_frame(patients, "site"), "binomial ~ age + dose", "binomial", penalty=0.3
    )
    theirs = LogisticRegression(C=1 / (0.3 * len(patients)), solver="newton-cholesky", tol=1e-12)
    theirs.fit(patients[["age", "dose"]], patients.binomial)
    np.testing.assert_allclose(ours.params, [*theirs.intercept_, *theirs.coef_[0]], rtol=1e-6)


@pytest.mark.parametrize("outcome", ["binomial", "I(age > 60)", "I(binomial * (stage != 'IV'))"])
def test_firth_maximises_the_penalised_likelihood(patients, outcome):
    rows = patients[:150].assign(z=lambda rows: (rows.age - 60) / 10)
    y, x = (np.asarray(each, float) for each in formulaic.model_matrix(f"{outcome} ~ z + stage", rows))

    def information(beta):
        return (x.T * expit(x @ beta) * expit(-x @ beta)) @ x

    def loss(beta):
        return (
            np.logaddexp(0, x @ beta).sum() - y[:, 0] @ x @ beta - np.linalg.slogdet(information(beta))[1] / 2
        )

    ours = up.glm(up.Federation.from_frame(rows, "site"), f"{outcome} ~ z + stage", "binomial", firth=True)
    best = minimize(loss, ours.params + 0.05, jac="3-point", options={"gtol": 1e-9}).x
    np.testing.assert_allclose(ours.params, best, rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(ours.bse, np.sqrt(np.diag(np.linalg.inv(information(best)))), rtol=1e-5)
    assert ours.rounds <= 20


def test_firth_adds_a_half_to_each_cell_of_a_table():
    rows = pd.DataFrame({"x": [0] * 10 + [1] * 10, "y": [1] * 3 + [0] * 17})
    federation = up.Federation.from_frame(rows, up.EACH_ROW)
    odds_ratio = np.exp(up.glm(federation, "y ~ x", "binomial", firth=True).params["x"])
    assert odds_ratio == pytest.approx((0.5 / 10.5) / (3.5 / 7.5))
    assert np.exp(up.glm(federation, "y ~ x", "poisson", firth=True).params["x"]) == pytest.approx(0.5 / 3.5)


def test_aliased_columns_are_dropped_by_name(patients):
    federation = up.Federation.from_frame(patients.assign(months=12 * patients.age, one=0.1), "site")
    with pytest.warns(up.UnpooledWarning, match="'months', 'one'"):
        ours = up.glm(federation, "binomial ~ age + months + one + sex", "binomial")
    assert ours.aliased == ["months", "one"]
    assert_same(ours, pooled(patients, "binomial ~ age + sex", "binomial"))


@pytest.mark.parametrize(
    ("formula", "family", "link", "named"),
    [
        ("I(age > 60) ~ age", "binomial", "logit", "by 'age',"),
        ("I(binomial * (stage != 'IV')) ~ age + stage", "binomial", "logit", r"by 'stage\[T.IV\]', so"),
        ("I(binomial * (stage != 'IV')) ~ age + stage", "binomial", "probit", r"by 'stage\[T.IV\]', so"),
        ("I(poisson * (sex == 'F')) ~ age + sex", "poisson", "log", r"by 'sex\[T.M\]', so"),
    ],
)
def test_separation_is_named(patients, formula, family, link, named):
    with pytest.raises(up.SeparationError, match=named):
        up.glm(up.Federation.from_frame(patients, "site"), formula, family, link=link)


def test_a_fit_at_the_edge_of_the_valid_means_is_not_returned(patients):
    with pytest.raises(up.ConvergenceError):
        up.glm(up.Federation.from_frame(patients, "site"), "I(age + dose > 60) ~ age", "binomial", link="log")


def test_a_perfect_linear_fit_converges(patients):
    fit = up.glm(up.Federation.from_frame(patients, "site"), "I(3 * age + 1e6) ~ age")
    np.testing.assert_allclose(fit.params, [1e6, 3])


def test_site_fixed_effects_predict_by_site(patients):
    ours = up.glm(up.Federation.from_frame(patients, "site"), "gaussian ~ age + SITE")
    theirs = pooled(patients, "gaussian ~ age + site", "gaussian")
    np.testing.assert_allclose(ours.predict(patients, site="site"), theirs.fittedvalues)


def test_prediction_keeps_missing_rows_and_refuses_new_levels(patients):
    fit = up.glm(up.Federation.from_frame(patients, "site"), "gaussian ~ age + stage")
    new = pd.DataFrame({"age": [50, None], "stage": ["I", "II"]}, index=[7, 9])
    assert fit.predict(new).isna().to_dict() == {7: False, 9: True}
    with pytest.raises(up.DataError, match="such as 'V'"):
        fit.predict(new.assign(stage="V"))


def test_clusters_are_within_sites(patients):
    federation = up.Federation.from_frame(patients.assign(number=patients.ward.str[4:].astype(int)), "site")
    with pytest.warns(up.UnpooledWarning, match="recur across sites"):
        ours = up.glm(federation, "gaussian ~ age", cluster="number")
    assert_same(ours, pooled(patients, "gaussian ~ age", "gaussian", cov="cluster"))


@pytest.mark.parametrize("family", ["binomial", "poisson"])
@pytest.mark.parametrize("formula", ["x + rare", "x + ward + C(team, Treatment(3)) + x:rare", "0 + ward + x"])
def test_large_data_take_short_cuts_and_lose_nothing(family, formula):
    """Sites start from some of their rows, and wide categories stay as codes."""
    rng, n = np.random.default_rng(2), 30_000
    rows = pd.DataFrame(
        {"site": rng.integers(3, size=n), "x": rng.normal(size=n), "team": rng.integers(14, size=n)}
    )
    rows = rows.assign(ward=rng.choice([*"abcdefghijklmnop"], n), rare=1.0 * (rng.random(n) < 0.001))
    rows["y"] = 1 * (rng.random(n) < 0.2 + 0.3 * (rows.x > 0))
    ours = up.glm(up.Federation.from_frame(rows, "site"), f"y ~ {formula}", family, cov="robust")
    x = pd.DataFrame(formulaic.model_matrix(formula, rows))
    theirs = sm.GLM(rows.y, x, getattr(sm.families, family.title())()).fit(tol=1e-12, cov_type="HC0")
    assert list(ours.params) == pytest.approx(list(theirs.params), rel=1e-6, abs=1e-9)
    assert list(ours.bse) == pytest.approx(list(theirs.bse), rel=1e-6)


def rare_carriers(seed, n=60_000):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(
        {"site": np.arange(n) % 3, "x": rng.normal(size=n), "b": 1 * (rng.permutation(n) < 20)}
    )
    return rows.assign(y=1 * (rng.random(n) < expit(rows.x - 1 + rows.b)), cycle=np.arange(n) % 4)


@pytest.mark.parametrize("seed", range(3))
def test_short_cuts_cost_rare_columns_few_rounds_and_long_tails_no_accuracy(seed):
    rows = rare_carriers(seed)
    rows = rows.assign(tail=np.exp(2.5 * rows.x), count=np.random.default_rng(seed).poisson(1, len(rows)))
    federation = up.Federation.from_frame(rows, "site")
    assert up.glm(federation, "y ~ x + b + cycle", "binomial").rounds <= 11
    theirs = sm.GLM(rows["count"], sm.add_constant(rows[["tail"]]), sm.families.Poisson()).fit(
        method="newton", tol=1e-14, cov_type="HC0"
    )
    assert list(up.glm(federation, "count ~ tail", "poisson", cov="robust").bse) == pytest.approx(
        list(theirs.bse), rel=1e-6
    )
    with pytest.raises(up.SeparationError, match="'b'"):
        up.glm(federation, "I(y * (1 - b)) ~ x + b", "binomial")


def test_under_a_policy_no_sum_is_over_some_of_the_rows(monkeypatch):
    """One in twenty of a level's few patients could be a single one."""
    monkeypatch.setattr("unpooled.engine.rows.Rows.chances", lambda rows: pytest.fail("Rows were thinned."))
    federation = up.Federation.from_frame(
        rare_carriers(0).assign(w=lambda rows: 1 * (rows.cycle > 1)), "site", policy=up.Policy()
    )
    assert up.glm(federation, "y ~ x + b", "binomial").n == up.ate(federation, "y", "w", "x").n == 60_000


def test_a_policy_refuses_a_model_that_would_count_a_few_events(patients):
    rows = patients.assign(
        rare=1 * (patients.groupby("treated").cumcount() < 2 + 30 * patients.treated),
        rarer=1 * (patients.index < 3),
    )
    federation = up.Federation.from_frame(rows, "site", policy=up.Policy())
    for formula in ("rare ~ treated", "rare ~ C(treated) + sex", "rarer ~ age"):
        with pytest.raises(up.PolicyError, match="too few patients"):
            up.glm(federation, formula, "binomial")
    assert up.glm(federation, "binomial ~ treated * sex", "binomial").n == 900
