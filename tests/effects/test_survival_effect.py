"""Effects on a time to an event, against a pooled second implementation and its numerical influences."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import brentq

import unpooled as up
from tests.deployments import Bench
from unpooled.cli import main
from unpooled.estimation import follow_up
from unpooled.simulation.survival import treated_survival

CALL = {"time": "time", "event": "event", "treatment": "treated", "covariates": "x1 + x2", "horizon": 3}
PLAIN = {"weights": "shared", "propensity_model": "logistic", "site_effects": "none"}


def cohort(seed=0, digits=9, **options):
    rows = pd.DataFrame(treated_survival(seed, **options).rows.to_dict(as_series=False))
    return rows.assign(
        time=rows.time.round(digits) + 0.1**digits,
        event=1 * rows.event,
        treated=1 * rows.treated,
        site="s" + rows.site.astype(str),
        pair=rows.site * 10_000 + rows.index // 6,
    )


def effect(rows, policy=None, **options):
    return up.survival_effect(up.Federation.from_frame(rows, "site", policy=policy), **CALL | options)


def figures(result):
    named = (result.risk_difference, result.rmst_difference)
    return np.array(
        [[np.log(result.estimate), result.std_error], *([e.estimate, e.std_error] for e in named)]
    ).T


def logistic(x, y, counts):
    beta = np.zeros(x.shape[1])
    for _ in range(10):
        e = 1 / (1 + np.exp(-x @ beta))
        beta += np.linalg.solve((x.T * counts * e * (1 - e)) @ x, x.T @ (counts * (y - e)))
    return 1 / (1 + np.exp(-x @ beta))


def pooled(rows, counts, estimand, edges=None, by_site=False):
    """The three estimates if rows count so many times. With `edges`, censoring is weighted on that grid."""
    time, event, arm, x1 = (rows[name].to_numpy() for name in ("time", "event", "treated", "x1"))
    x = np.c_[np.ones(len(rows)), rows[["x1", "x2"]]]
    e = logistic(
        np.hstack([x * (rows[["site"]] == site).to_numpy() for site in set(rows.site)]) if by_site else x,
        arm,
        counts,
    )
    weights = counts * {"ate": 1, "att": e, "overlap": e * (1 - e)}[estimand] / np.where(arm, e, 1 - e)
    arms = np.array([1 - arm, arm])
    if edges is None:
        ends = np.union1d(time[event == 1], [3])
        leaves, exposed = time == ends[:, None], 1.0 * (time >= ends[:, None])
        whole, factor = exposed, 1
    else:
        starts, ends = edges[:-1, None], edges[1:]
        leaves, exposed = (
            (time > starts) & (time <= ends[:, None]),
            np.clip((time - starts) / np.diff(edges)[:, None], 0, 1),
        )
        whole, lost = np.where(leaves * event, 1, exposed), (leaves * (1 - event))[:-1]

        def rates(slope):
            return (lost * counts) @ arms.T / ((exposed[:-1] * counts * np.exp(slope * x1)) @ arms.T)

        slope = brentq(
            lambda b: (lost - rates(b)[:, arm] * exposed[:-1] * np.exp(b * x1)).sum(0) @ (counts * x1), -3, 3
        )
        average = lost @ arms.T / (exposed[:-1] @ arms.T)
        logs = (rates(slope)[:, arm] * np.exp(slope * x1) - average[:, arm]).cumsum(axis=0)
        factor = np.minimum(np.exp(np.vstack([0 * x1, logs])), 100)
    died, risk, table = ((each * factor * weights) @ arms.T for each in (leaves * event, exposed, whole))
    ties = np.maximum((leaves * event).sum(axis=1), 1) if edges is None else np.ones(len(ends), int)
    slot = np.repeat(np.arange(len(ends)), ties)
    left = risk[slot] - np.concatenate([np.arange(d) / d for d in ties])[:, None] * died[slot]
    mass = (died.sum(axis=1) / ties)[slot]
    log_ratio = brentq(
        lambda b: died[:, 1].sum() - mass @ (left[:, 1] / (left @ [np.exp(-b), 1])), -3, 3, xtol=1e-15
    )
    gap = np.r_[0, np.cumprod(1 - died[ends <= 3] / table[ends <= 3], axis=0) @ [-1, 1]]
    heights = gap[:-1] if edges is None else (gap[:-1] + gap[1:]) / 2
    return np.array([log_ratio, -gap[-1], heights @ np.diff(ends[ends <= 3], prepend=0)])


@pytest.mark.parametrize(
    ("estimand", "digits", "edges"),
    [
        ("ate", 1, None),
        ("att", 9, None),
        ("overlap", 1, None),
        ("ate", 9, np.array([0, 0.5, 1, 2, 3, 4, 99])),
    ],
)
def test_estimates_and_errors_are_the_pooled_ones_and_their_infinitesimal_jackknife(
    estimand, digits, edges, monkeypatch
):
    monkeypatch.setattr(follow_up, "candidates", lambda *_: np.empty(0))
    monkeypatch.setattr(follow_up.Histogram, "crowding", 0.0)
    rows = cohort(n=120, digits=digits, dropout=0.5)
    censoring = {} if edges is None else {"censoring": "x1", "grid": edges[:-1]}
    estimates, errors = figures(effect(rows, estimand=estimand, **PLAIN, **censoring))
    expected = pooled(rows, np.ones(len(rows)), estimand, edges)
    influences = [
        (pooled(rows, 1 + 1e-5 * one, estimand, edges) - expected) / 1e-5 for one in np.eye(len(rows))
    ]
    np.testing.assert_allclose(estimates, expected, atol=1e-6 if edges is None else 1e-4)
    np.testing.assert_allclose(errors, np.linalg.norm(influences, axis=0), 2e-4)


def test_errors_allow_for_each_sites_own_propensity():
    rows, counts = cohort(n=150), np.ones(150)
    found = figures(effect(rows, weights="membership", propensity_model="logistic", site_effects="adjust"))
    expected = pooled(rows, counts, "ate", by_site=True)
    moved = np.array([pooled(rows, counts + 1e-5 * one, "ate", by_site=True) for one in np.eye(150)])
    np.testing.assert_allclose(found, [expected, np.linalg.norm(moved - expected, axis=0) / 1e-5], 2e-4)


def test_a_randomised_trial_gives_the_unweighted_analyses():
    rows = cohort(digits=2)
    federation, timed = up.Federation.from_frame(rows, "site"), {"time": "time", "event": "event"}
    result, cox = effect(rows, propensity=0.5), up.cox(federation, "treated", **timed, cov="robust")
    np.testing.assert_allclose(figures(result)[:, 0], [cox.params.item(), cox.bse.item()], 1e-6)
    plain = up.kaplan_meier(federation, **timed, by="treated")
    for group, curve in enumerate(result.curves.values()):
        expected = pd.DataFrame([plain.at(time).iloc[group] for time in curve.time[1:]])
        np.testing.assert_allclose(curve.survival[1:], expected.survival, 1e-9)
        np.testing.assert_allclose(curve.std_error[1:], expected.std_error, 1e-6)
        assert list(curve.at_risk) == [
            (rows.time[rows.treated == group] >= time).sum() for time in curve.time
        ]


@pytest.mark.parametrize(
    ("design", "naive", "options", "status"),
    [
        ({"hidden": 0.5}, {"site_effects": "none"}, {}, "rejected"),
        ({"hidden": 0.5}, {"site_effects": "none"}, {"weights": "shared"}, "rejected"),
        ({"external": True}, {"covariates": None, "estimand": "att"}, {"estimand": "att"}, "passed"),
    ],
)
def test_confounding_is_removed(design, naive, options, status):
    rows, truth = cohort(n=12_000, **design), np.log(0.7)
    result = effect(rows, up.Policy(), **options)
    assert abs(np.log(result.estimate) - truth) < 2.5 * result.std_error
    assert abs(np.log(effect(rows, **naive).estimate) - truth) > 4 * result.std_error
    assert result.site_effects["status"] == status


def test_censoring_weights_mend_informative_dropout():
    study = treated_survival(0, n=20_000, dropout=-1.0)
    plain, weighted = (effect(study.rows, censoring=each).risks["treated"] for each in (None, "x1"))
    truth = 1 - study.truth["survival"]
    assert abs(weighted.estimate - truth) < 2.5 * weighted.std_error < abs(plain.estimate - truth)


def test_sites_that_differ_only_in_follow_up_pass_the_site_test():
    rows = cohort(n=6000)
    end = rows.site.map({"s1": 1, "s2": 4, "s3": 9})
    rows = rows.assign(time=np.minimum(rows.time, end), event=rows.event * (rows.time <= end))
    assert effect(rows).site_effects["status"] == "passed"


def test_clusters_undo_the_copying_of_rows():
    rows = cohort().assign(patient=lambda rows: rows.index)
    once, thrice = effect(rows, **PLAIN), effect(pd.concat([rows] * 3), cluster="patient", **PLAIN)
    np.testing.assert_allclose(figures(thrice), figures(once), 0.01)


@settings(max_examples=8)
@given(st.integers(0, 1000), st.sampled_from([1, 9]))
def test_a_grid_is_near_the_exact_times_and_shows_no_small_cell(seed, digits):
    rows = cohort(seed, digits).assign(time=lambda rows: (rows.time * 10).round(digits - 1))
    exact, gridded = (effect(rows, policy, horizon=31, **PLAIN) for policy in (None, up.Policy()))
    assert (abs(figures(gridded) - figures(exact)) < 0.15 * figures(exact)[1]).all()
    for arm, curve in enumerate(gridded.curves.values()):
        assert 31 in list(curve.time)
        assert_no_small_cell(curve, rows[rows.treated == arm])


def assert_no_small_cell(curve, own):
    counted, own = curve.dropna(subset="at_risk"), own.round({"time": 7})
    assert not pd.cut(own.time[own.event == 1], curve.time).value_counts().between(1, 4).any()
    assert not own.groupby([pd.cut(own.time, [*counted.time, np.inf]), "event"]).size().between(1, 4).any()
    assert list(counted.at_risk) == [(own.time > time).sum() for time in counted.time]
    assert (own.time >= curve.time.iloc[-1]).sum() >= 5


@pytest.mark.parametrize("horizon", [None, 3])
def test_curves_count_the_rows_that_trimming_keeps(horizon):
    rows = cohort().assign(chance=lambda rows: np.where(rows.index % 12, 0.05, 0.5))
    kept, options = rows[rows.chance == 0.5], {"propensity": "chance", "trim": 0.1, "horizon": horizon}
    result, alone = effect(rows, up.Policy(), **options), effect(kept, **options)
    assert result.events == kept.event.sum() == effect(rows, **options).events
    assert np.log(result.estimate / alone.estimate) == pytest.approx(0, abs=0.1 * alone.std_error)
    for arm, curve in enumerate(result.curves.values()):
        assert len(curve) > 2
        assert_no_small_cell(curve, kept[kept.treated == arm])
    with pytest.raises(up.UnpooledError, match=r"[Tt]oo few"):
        effect(rows.assign(chance=np.where(rows.index % 100, 0.05, 0.5)), up.Policy(), **options)


def test_numbers_at_risk_don_t_give_away_a_few_trimmed_rows():
    rows = cohort().assign(chance=0.5)
    rows.loc[rows.index[rows.treated == 1][:2], "chance"] = 0.05
    curves = effect(rows, up.Policy(), propensity="chance", trim=0.1).curves
    assert curves["treated"].at_risk.isna().all() and curves["control"].at_risk.notna().any()


def test_imputation_mends_the_bias_of_complete_cases():
    rows = cohort(n=3000)
    lost = (rows.event * rows.treated == 1) & (np.random.default_rng(0).random(len(rows)) < 0.4)
    gappy, whole = rows.assign(x2=rows.x2.mask(lost)), figures(effect(rows, **PLAIN))
    imputed = effect(gappy, up.Policy(), **PLAIN, censoring="x2", missing="impute", imputations=3, seed=1)
    assert imputed.n == 3000 and imputed.to_dict()["imputation"]["imputations"] == 3
    assert (abs(figures(imputed)[0] - whole[0]) < 0.6 * whole[1]).all()
    assert (abs(figures(effect(gappy, **PLAIN, missing="drop"))[0] - whole[0]) > 2 * whole[1]).all()
    treated = imputed.curves["treated"].set_index("time").survival
    assert treated[3] == pytest.approx(1 - imputed.risks["treated"].estimate)


def test_the_propensity_can_have_its_own_covariates():
    own = effect(cohort(), propensity_covariates="x1", **PLAIN)
    assert own.estimate == pytest.approx(effect(cohort(), covariates="x1", **PLAIN).estimate)


def test_real_sites_give_what_a_rehearsal_gives(tmp_path):
    rows = pd.concat([cohort(), cohort(1, n=20).assign(site=["t1", "t2"] * 10)])
    rows = rows.assign(gappy=rows.x2.where(rows.index % 7 > 0))
    calls = [
        {},
        {"trim": 0.2, "covariates": "x1 + gappy", "missing": "impute", "imputations": 2, **PLAIN},
        {"censoring": True, "cluster": "pair", "estimand": "att", "where": "SITE != 't1' and SITE != 't2'"},
    ]
    with Bench(tmp_path, rows).connected() as real:
        for options in calls:
            ours, rehearsed = (
                up.survival_effect(real, **CALL | options),
                effect(rows, up.Policy(), **options),
            )
            np.testing.assert_allclose(figures(ours), figures(rehearsed), 1e-6)
            pd.testing.assert_frame_equal(ours.curves["treated"], rehearsed.curves["treated"], rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"horizon": 99}, up.DataError, "followed to the horizon"),
        ({"horizon": -1}, up.InputError, "horizon must"),
        ({"treatment": "I(x1 > 0)", "covariates": "x1 + x2"}, up.InputError, "among the covariates"),
        ({"where": "(treated == 1) == (x1 > 0)"}, up.OverlapError, "can't support"),
        ({"where": "treated == 0 or event == 0"}, up.DataError, "No event in the treated arm"),
        ({"censoring": "time"}, up.InputError, "among the covariates"),
        ({"censoring": True, "covariates": None}, up.InputError, "need a covariate"),
        ({"weights": "neural"}, up.InputError, "must be one of"),
        ({"propensity_model": "forest"}, up.InputError, "must be one of"),
    ],
)
def test_bad_input_names_its_cause(options, error, words):
    with pytest.raises(error, match=words):
        effect(cohort(), **options)


def test_gbsg_against_rotterdams_controls(data):
    files = [data / "rotterdam_gbsg" / f"{name}.csv" for name in ("gbsg", "rotterdam")]
    gbsg, rotterdam = map(pd.read_csv, files)
    gbsg["size"] = pd.cut(gbsg["size"], [0, 20, 50, 999], labels=["<=20", "20-50", ">50"]).astype(str)
    rotterdam["status"] = rotterdam[["recur", "death"]].max(axis=1)
    rotterdam["rfstime"] = rotterdam.rtime.where(rotterdam.recur == 1, rotterdam.dtime)
    rows = pd.concat([gbsg.query("hormon == 1"), rotterdam.query("hormon == 0")], ignore_index=True)
    rows = rows.query("nodes > 0 and grade > 1").assign(site=lambda rows: rows.hormon)
    covariates = "age + meno + size + grade + np.log(nodes) + np.log1p(pgr) + np.log1p(er)"
    asked = {"time": "rfstime", "event": "status", "treatment": "hormon", "covariates": covariates}
    asked |= {"horizon": 1826, "estimand": "att"}
    e = sm.Logit.from_formula(f"hormon ~ {covariates}", rows).fit(disp=0).predict()
    weighted = up.Federation.from_frame(rows.assign(w=np.where(rows.hormon, 1, e / (1 - e))))
    expected = up.cox(weighted, "hormon", "rfstime", "status", weights="w").hazard_ratios.hazard_ratio.item()
    assert effect(rows, **asked, **PLAIN).estimate == pytest.approx(expected, 1e-6)
    default = effect(rows, up.Policy(), **asked)
    assert default.estimate == pytest.approx(expected, 0.02)
    assert default.conf_int()[0] < 0.695 < default.conf_int()[1] < 1
    assert default.site_effects["status"] == "untestable"


def test_the_command(tmp_path, capsys):
    cohort().to_csv(tmp_path / "rows.csv")
    arguments = ["survival-effect", str(tmp_path / "rows.csv"), "--site", "site"]
    arguments += [text for name, value in CALL.items() for text in (f"--{name}", str(value))]
    assert main([*arguments, "--policy", "--censoring", "x1"]) == 0
    assert "Hazard ratio" in capsys.readouterr().out
    assert main([*arguments[:-2], "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["estimate"] == pytest.approx(effect(cohort()).estimate)
    assert printed["risk_difference"] is None and printed["balance"]
