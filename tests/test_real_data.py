"""Published values, and pooled fits, on real data sets."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import unpooled as up
from unpooled.cli import main

PLAIN = {"propensity_model": "logistic", "site_effects": "none"}
NHEFS = (
    "sex + race + age + I(age**2) + C(education) + smokeintensity + I(smokeintensity**2) + smokeyrs"
    " + I(smokeyrs**2) + C(exercise) + C(active) + wt71 + I(wt71**2)"
)


def split(path, sites):
    rows = pd.read_csv(path)
    rows["part"] = np.random.default_rng(0).integers(sites, size=len(rows))
    return up.Federation.from_frame(rows, "part"), {"weights": "shared"} if sites > 1 else {}


def pooled_aipw(rows, covariates):
    """The textbook estimate and error, with logistic models."""
    e = smf.logit(f"w ~ {covariates}", rows).fit(disp=0).predict(rows)
    scores = 0
    for arm, chance in ((0, 1 - e), (1, e)):
        mu = smf.logit(f"y ~ {covariates}", rows[rows.w == arm]).fit(disp=0).predict(rows)
        scores += (2 * arm - 1) * (mu + (rows.w == arm) * (rows.y - mu) / chance)
    return scores.mean(), scores.sem()


@pytest.mark.parametrize("sites", [1, 4])
def test_nhefs(data, sites):
    federation, options = split(data / "nhefs" / "NHEFS.csv", sites)
    ours = up.ate(federation, "wt82_71", "qsmk", NHEFS, estimator="ipw", **options, **PLAIN)
    assert ours.estimate == pytest.approx(3.440535, abs=1e-6)


@pytest.mark.parametrize("sites", [1, 4])
@pytest.mark.parametrize(
    ("options", "estimate", "error"),
    [
        ({"estimator": "gformula"}, -239.6392, 23.82402),
        ({"estimator": "ipw"}, -230.6886, 25.81524),
        ({"estimator": "aipw", "normalize": False}, -230.9892, None),
    ],
)
def test_cattaneo2(data, sites, options, estimate, error):
    federation, sharing = split(data / "cattaneo2" / "cattaneo2.csv", sites)
    ours = up.ate(
        federation,
        "bweight",
        "mbsmoke",
        outcome_covariates="prenatal1 + mmarried + mage + fbaby",
        propensity_covariates="mmarried + mage + I(mage**2) + fbaby + medu",
        propensity_model="probit",
        **options,
        **sharing,
    )
    assert ours.estimate == pytest.approx(estimate, abs=2e-4)
    assert error is None or ours.std_error == pytest.approx(error, abs=2e-5)


@pytest.mark.parametrize("policy", [[], ["--policy"]])
@pytest.mark.parametrize(("site", "sites"), [("HOSPNUM", 464), ("COUNTRY", 36)])
def test_the_stroke_trial(data, capsys, site, sites, policy):
    options = ["--site", site, "--treatment", "RXASP", "--outcome", "I(OCCODE <= 2)", "--json", *policy]
    options += ["--missing-codes", "OCCODE=0,9", "--covariates", "AGE + SEX + RSBP + RCONSC + STYPE"]
    assert main(["ate", str(data / "ist" / "IST.csv"), *options]) == 0
    ours = json.loads(capsys.readouterr().out)
    assert (ours["n"], ours["n_sites"]) == (19_285, sites)
    assert -0.0155 < ours["estimate"] < -0.0105
    assert 0.0055 < ours["std_error"] < 0.0067
    assert ours["largest_reply"] <= 1e6
    assert ours["rounds"] <= 25


def test_lalonde_s_external_controls_support_the_att_alone(data):
    trial, survey = (pd.read_csv(data / "lalonde" / f"{name}.csv") for name in ("nsw74demo", "cps1"))
    rows = pd.concat([trial[trial.trt == 1].assign(source="nsw"), survey.assign(source="cps")])
    arguments = (up.Federation.from_frame(rows, "source"), "re78", "trt")
    covariates = "age + educ + black + hisp + marr + nodeg + re74 + re75"
    ours = up.ate(*arguments, covariates, estimand="att")
    assert 1100 < ours.estimate < 1900
    assert ours.rounds <= 25
    with pytest.raises(up.OverlapError, match="estimand='att'"):
        up.ate(*arguments, covariates)


@pytest.mark.parametrize("policy", [None, up.Policy()])
def test_eicu(data, policy):
    stays, scores = (pd.read_csv(data / "eicu_demo" / f"{name}.csv") for name in ("patient", "apacheApsVar"))
    rows = stays.merge(scores.replace(-1, np.nan)).dropna(subset="hospitaldischargestatus")
    rows = rows.assign(
        age=rows.age.replace("> 89", "90").astype(float),
        w=rows.vent,
        y=1 * (rows.hospitaldischargestatus == "Expired"),
    ).dropna(subset=["age", "heartrate", "meanbp"])
    covariates = "age + heartrate + meanbp"
    ours = up.ate(up.Federation.from_frame(rows, "hospitalid", policy=policy), "y", "w", covariates)
    estimate, error = pooled_aipw(rows, covariates)
    assert ours.n == len(rows)
    assert ours.site_effects["unadjusted"]["estimate"] == pytest.approx(estimate, abs=error / 10)
    assert ours.estimate == pytest.approx(estimate, abs=error)
    assert ours.std_error == pytest.approx(error, rel=0.3)


def test_indomethacin(data):
    path = data / "indo_rct" / "indo_rct.csv"
    arguments = (up.Federation.from_files([path], "site"), "I(outcome == '1_yes')", "rx")
    crude = up.ate(*arguments, treated="1_indomethacin", measure="ratio", weights="shared", **PLAIN)
    assert (crude.estimate, *crude.conf_int()) == pytest.approx((0.5404, 0.3492, 0.8362), abs=1e-4)

    rows = pd.read_csv(path)
    rows = rows.assign(w=1 * (rows.rx == "1_indomethacin"), y=1 * (rows.outcome == "1_yes"))
    estimate, error = pooled_aipw(rows, "age + risk + gender")
    ours = up.ate(*arguments, "age + risk + gender", treated="1_indomethacin")
    assert ours.estimate == pytest.approx(estimate, abs=error / 3)
    assert ours.std_error == pytest.approx(error, rel=0.1)
