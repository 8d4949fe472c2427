"""Multiple imputation, against complete data, statsmodels and Rubin's arithmetic."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from statsmodels.imputation import mice

import unpooled as up
from unpooled.estimation.estimates import Estimates
from unpooled.estimation.pooling import rubin
from unpooled.simulation.studies import gappy

FORMULA = "y ~ treated + x1 + x2 + x3"
UCI = "age sex cp trestbps chol fbs restecg thalach exang oldpeak slope ca thal num".split()  # noqa: SIM905


def frame(study):
    return pd.DataFrame(study.rows.to_dict(as_series=False)).astype(float)


def imputed(variances, df=np.inf):
    return rubin([Estimates.of("a", [value], [[each]], df) for value, each in enumerate(variances, 1)])


def test_rubin_s_rules_by_hand():
    found = imputed([0.5, 1.0, 1.5])
    assert (found.values[0], found.covariance[0, 0]) == pytest.approx((2, 1 + 4 / 3))
    assert found.df[0] == pytest.approx(2 * (1 + 3 / 4) ** 2)


@pytest.mark.parametrize("complete", [3.0, 7.7, 100.0])
@pytest.mark.parametrize("within", [0.1, 1.0, 50.0])
def test_the_degrees_of_freedom_are_barnard_and_rubin_s(complete, within):
    """As the R package mice writes them."""
    m, b = 3, 1.0
    share = (1 + 1 / m) * b / (within + (1 + 1 / m) * b)
    old, observed = (m - 1) / share**2, (complete + 1) / (complete + 3) * complete * (1 - share)
    found = imputed([within] * 3, complete)
    assert found.df[0] == pytest.approx(old * observed / (old + observed)) and found.df[0] < complete


def test_with_nothing_imputed_the_degrees_of_freedom_stay():
    assert rubin([Estimates.of("ab", [1.0, 2.0], np.eye(2), [7.7, np.inf])]).df.tolist() == [7.7, np.inf]


@pytest.mark.parametrize("policy", [None, up.Policy()])
def test_imputing_adds_no_degrees_of_freedom_to_few_clusters(patients, policy):
    rows = patients.assign(ward=patients.index % 3, time=patients.gamma, event=1)

    def dfs(rows, **options):
        sites = up.Federation.from_frame(rows, "site", policy=policy)
        effect = up.ate(sites, "gaussian", "treated", "age + dose", cluster="ward", **options)
        timed = up.survival_effect(
            sites, "time", "event", "treated", "age + dose", 1, cluster="ward", **options
        )
        return np.array(
            [effect._effect.contrasts.first.df, effect.means["treated"].df, timed.risk_difference.df]
        )

    gappy = rows.assign(dose=rows.dose.mask(np.random.default_rng(0).random(len(rows)) < 0.4))
    assert (dfs(gappy, missing="impute", imputations=5) < dfs(rows)).all()


def test_a_regression_agrees_with_statsmodels_mice_where_complete_cases_are_biased():
    rows = frame(gappy(0, n=2000))
    federation = up.Federation.from_frame(rows, "site")
    ours, dropped = up.glm(federation, FORMULA, missing="impute", imputations=30), up.glm(federation, FORMULA)
    np.random.seed(0)
    theirs = mice.MICE(FORMULA, sm.OLS, mice.MICEData(rows.drop(columns="site"))).fit(3, 10)
    assert (abs(ours.params - theirs.params) < ours.bse).all()
    assert list(ours.bse) == pytest.approx(theirs.bse, rel=0.25)
    assert abs(ours.params["treated"] - 1) < 2.5 * ours.bse["treated"] < abs(dropped.params["treated"] - 1)
    assert (ours.n, ours.imputation["imputed"]) == (2000, rows[["x1", "x3"]].isna().sum().to_dict())


def test_every_kind_of_term_lands_near_its_value_with_no_gaps(patients):
    formula = (
        "gaussian ~ bs(age, knots=[60], lower_bound=20, upper_bound=100) + log(dose) * sex + stage + "
        "C(grade) + I(age > 70)"
    )
    holes, rng = patients.copy(), np.random.default_rng(1)
    for name in ("age", "dose", "sex", "stage", "grade"):
        holes[name] = holes[name].mask(rng.random(len(holes)) < 0.1)
    ours, whole = (
        up.glm(up.Federation.from_frame(holes, "site"), formula, missing="impute"),
        up.glm(up.Federation.from_frame(patients, "site"), formula),
    )
    assert ours.n == 900 and (abs(ours.params - whole.params) < 1.5 * ours.bse).all()


def test_with_no_gaps_nothing_is_imputed(patients):
    fit = up.glm(up.Federation.from_frame(patients, "site"), "gaussian ~ age + sex", missing="impute")
    assert dict(fit.bse) == pytest.approx(dict(smf.ols("gaussian ~ age + sex", patients).fit().bse))
    assert fit.imputation["imputations"] == 0 and fit.rounds <= 4


def test_a_file_may_lack_a_covariate_and_the_result_says_so(tmp_path):
    rows = frame(gappy(1, unrecorded=True))
    for site, own in rows.groupby("site"):
        own.dropna(axis=1, how="all").to_csv(tmp_path / f"{site:.0f}.csv", index=False)
    options = {
        "outcome": "y",
        "treatment": "treated",
        "covariates": "x1 + scale(x2) + x3",
        "missing": "impute",
        "imputations": 5,
    }
    with pytest.warns(up.UnpooledWarning, match="no value of 'x2' at site '3'"):
        result = up.ate(up.Federation.from_files(sorted(tmp_path.glob("*.csv"))), **options)
    again, other = (up.ate(up.Federation.from_frame(rows, "site"), seed=seed, **options) for seed in (0, 1))
    assert result.estimate == pytest.approx(again.estimate) != other.estimate
    assert result.n == 1500 and abs(result.estimate - 1) < 3 * result.std_error


def test_a_bad_value_is_not_taken_for_a_gap(patients):
    rows = patients.assign(dose=patients.dose.mask(patients.index < 50) - 1)
    with pytest.raises(up.DataError, match="not a finite number"):
        up.glm(up.Federation.from_frame(rows, "site"), "gaussian ~ log(dose)", missing="impute")


@pytest.mark.parametrize("policy", [None, up.Policy()])
def test_the_four_heart_hospitals_keep_all_their_rows(data, policy):
    files = sorted((data / "uci_heart").glob("*.data"))
    federation = up.Federation.from_files(
        files, names=UCI, missing_codes={"chol": [0], "trestbps": [0]}, policy=policy
    )
    formula = (
        "I(num > 0) ~ age + sex + C(cp) + trestbps + chol + fbs + thalach + exang + oldpeak + C(slope) + "
        "ca + C(thal)"
    )
    fit = up.glm(federation, formula, "binomial", missing="impute", imputations=10)
    assert (fit.n, fit.n_sites, fit.imputation["imputed"]["ca"]) == (920, 4, 611)
    assert (fit.conf_int().loc[["sex", "exang", "ca"], 0] > 0).all()
