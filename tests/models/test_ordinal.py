"""Ordinal regression, which has no code of its own for clusters, imputation, a policy, plans or reports."""

import json

import numpy as np
import pandas as pd
import pytest
from statsmodels.miscmodels.ordinal_model import OrderedModel

import unpooled as up
from unpooled.cli import main

POLICIES = pytest.mark.parametrize("policy", [None, up.Policy()], ids=["open", "policy"])
WORDS = ["none", "mild", "moderate", "severe"]


def graded(n=1500, seed=0):
    rng = np.random.default_rng(seed)
    site, ward = rng.integers(3, size=n), rng.integers(20, size=n)
    age, male = rng.normal(65, 10, n), 1 * (rng.random(n) < 0.5)
    latent = 0.04 * age + 0.5 * male + 0.4 * site + rng.logistic(size=n)
    grade = np.digitize(latent, [2.2, 3.2, 4.5])
    return pd.DataFrame({"site": site, "ward": ward + 20 * site, "age": age, "male": male, "grade": grade})


def pooled(rows, columns):
    model = OrderedModel(rows.grade, rows[columns].astype(float), distr="logit")
    return model.fit(model.fit(method="bfgs", maxiter=500, disp=False).params, method="newton", disp=False)


def fitted(rows, formula="grade ~ age + male", policy=None, **options):
    return up.glm(up.Federation.from_frame(rows, "site", policy=policy), formula, "ordinal", **options)


@POLICIES
def test_it_matches_statsmodels(policy):
    rows = graded()
    ours, theirs = fitted(rows, policy=policy), pooled(rows, ["age", "male"])
    assert ours.params.to_dict() == pytest.approx(theirs.params[:2].to_dict(), rel=1e-6)
    assert ours.bse.to_dict() == pytest.approx(theirs.bse[:2].to_dict(), rel=1e-4)
    assert list(ours.thresholds.index) == ["0|1", "1|2", "2|3"]
    assert ours.thresholds.to_numpy() == pytest.approx(
        theirs.model.transform_threshold_params(theirs.params)[1:-1], rel=1e-6
    )
    assert ours.to_dict()["thresholds"][0]["std_error"] == pytest.approx(theirs.bse.iloc[2], rel=1e-4)
    assert ours.deviance == pytest.approx(-2 * theirs.llf)
    assert ours.predict(rows).to_numpy() == pytest.approx(theirs.predict(), abs=1e-6)
    assert ours.rounds <= 8


@POLICIES
def test_it_matches_statsmodels_on_real_patients(data, policy):
    rows = pd.read_csv(data / "nhefs" / "NHEFS.csv").dropna(subset="cholesterol")
    rows = rows.assign(site=rows.birthplace.fillna(0) % 4, grade=rows.exercise)
    columns = ["age", "sex", "race", "wt71", "cholesterol", "asthma", "tumor"]
    ours, theirs = fitted(rows, "grade ~ " + " + ".join(columns), policy), pooled(rows, columns)
    assert ((ours.params - theirs.params[columns]) / ours.bse).abs().max() < 1e-4
    assert ours.bse.to_numpy() == pytest.approx(theirs.bse[columns].to_numpy(), rel=1e-3)


def test_two_levels_are_logistic_regression():
    rows = graded().assign(grade=lambda each: 1 * (each.grade > 1))
    logistic = up.glm(
        up.Federation.from_frame(rows, "site"), "grade ~ age + male", "binomial", cluster="ward"
    )
    ours = fitted(rows, cluster="ward")
    assert ours.conf_int().to_numpy() == pytest.approx(logistic.conf_int().to_numpy()[1:], rel=1e-5)
    assert ours.thresholds.iloc[0] == pytest.approx(-logistic.params["Intercept"])


def test_errors_by_cluster_are_those_of_leaving_each_out():
    rows = graded(900).assign(ward=lambda each: each.ward // 4)
    refits = np.array([fitted(rows[rows.ward != ward]).params for ward in rows.ward.unique()])
    jackknife = np.sqrt((len(refits) - 1) * refits.var(axis=0))
    assert fitted(rows, cluster="ward").bse.to_numpy() == pytest.approx(jackknife, rel=0.03)


def test_weights_count_as_copies_of_rows():
    rows = graded(600).assign(copies=lambda each: 1 + each.index % 3)
    weighted, copied = (
        fitted(rows, weights="copies", cov="model"),
        fitted(rows.loc[rows.index.repeat(rows.copies)]),
    )
    assert weighted.conf_int().to_numpy() == pytest.approx(copied.conf_int().to_numpy(), rel=1e-5)
    robust = fitted(rows, weights="copies", cov="robust").bse.to_numpy()
    assert fitted(rows, weights="copies").bse.to_numpy() == pytest.approx(robust, rel=0.03)


def test_sites_that_a_policy_leaves_unnamed_keep_their_own_intercepts():
    rows = graded(2400)
    rows["rare"] = 1 * (rows.groupby("site").cumcount() < 3)
    ours = fitted(rows, "grade ~ age + male + rare + SITE", up.Policy())
    theirs = pooled(
        rows.join(pd.get_dummies(rows.site, prefix="at")), ["age", "male", "rare", "at_1", "at_2"]
    )
    assert not {"SITE[T.1]", "SITE[T.2]"} <= {*ours.params.index}
    for name in ("age", "male"):
        assert (ours.params[name], ours.bse[name]) == pytest.approx(
            (theirs.params[name], theirs.bse[name]), rel=1e-3
        )


@POLICIES
def test_imputation_undoes_gaps_that_follow_the_outcome(policy):
    rows = graded(6000)
    whole = fitted(rows)
    lacking = np.random.default_rng(1).random(len(rows)) < np.where(
        (rows.grade > 1) & (rows.male == 1), 0.6, 0.1
    )
    rows["age"] = rows.age.mask(lacking)
    imputed = fitted(rows, policy=policy, missing="impute", imputations=5)
    assert ((imputed.params - whole.params) / imputed.bse).abs().max() < 1.5
    assert ((fitted(rows).params - whole.params) / whole.bse).abs().max() > 5
    assert imputed.thresholds.to_numpy() == pytest.approx(whole.thresholds.to_numpy(), abs=0.2)


def test_words_need_their_order():
    rows = graded()
    expected, words = fitted(rows).params.to_dict(), np.array(WORDS)[rows.grade]
    with pytest.raises(up.DataError, match=r"order of the outcome's levels.*C\(grade, levels="):
        fitted(rows.assign(grade=words))
    listed = fitted(rows.assign(grade=words), f"C(grade, levels={[*WORDS, 'dead']}) ~ age + male")
    declared = fitted(rows.assign(grade=pd.Categorical(words, WORDS, ordered=True)))
    assert listed.params.to_dict() == declared.params.to_dict() == pytest.approx(expected)
    assert list(listed.thresholds.index) == ["none|mild", "mild|moderate", "moderate|severe"]


def test_a_policy_refuses_a_level_of_a_few_patients():
    rows = graded()
    rows.loc[:2, "grade"] = 4
    for outcome in ("grade", "C(grade, levels=[0, 1, 2, 3, 4])"):
        with pytest.raises(up.PolicyError):
            fitted(rows, f"{outcome} ~ age", up.Policy())


def test_separation_is_named():
    with pytest.raises(up.SeparationError, match="'top'"):
        fitted(
            graded().assign(top=lambda each: 1 * ((each.grade == 3) & (each.index % 5 == 0))),
            "grade ~ age + top",
        )


def test_the_command_a_plan_and_the_report_take_it(tmp_path, capsys):
    (rows := graded()).to_csv(tmp_path / "rows.csv", index=False)
    arguments = [
        "--site",
        "site",
        "--formula",
        "grade ~ age + male",
        "--family",
        "ordinal",
        "--policy",
        "--json",
    ]
    assert main(["glm", str(tmp_path / "rows.csv"), *arguments]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert [each["estimate"] for each in printed["thresholds"]] == pytest.approx(
        fitted(rows).thresholds.tolist()
    )
    (tmp_path / "study.toml").write_text(
        'format = 1\ntitle = "Grades"\n[data]\nfiles = ["rows.csv"]\nsite = "site"\npolicy = true\n'
        '[primary]\nformula = "grade ~ age + male"\nfamily = "ordinal"\n'
    )
    up.run_study(tmp_path / "study.toml", report=tmp_path / "report.html")
    assert all(text in (tmp_path / "report.html").read_text() for text in ("Odds ratio", "1|2"))


@pytest.mark.parametrize(
    "orders",
    [(sorted(WORDS), sorted(WORDS)), (WORDS[::-1], WORDS), (WORDS[1:], WORDS[:3]), (WORDS, WORDS)],
    ids=["alphabetical", "opposed", "partial", "unmarked"],
)
def test_an_order_that_the_sites_do_not_settle_is_asked_for(orders, tmp_path):
    rows = graded().assign(grade=lambda each: np.array(WORDS)[each.grade])
    for site, order in enumerate(orders):
        own = rows[(rows.site == site) & rows.grade.isin(order)]
        own.assign(grade=pd.Categorical(own.grade, order, ordered=orders != (WORDS, WORDS))).to_parquet(
            tmp_path / f"s{site}.parquet"
        )
    sites = up.Federation.from_files(sorted(tmp_path.glob("*.parquet")), policy=up.Policy())
    with pytest.raises(up.DataError, match="List them from the lowest up"):
        up.glm(sites, "grade ~ male", "ordinal")
    assert up.glm(sites, f"C(grade, levels={WORDS}) ~ male", "ordinal").params.male > 0
