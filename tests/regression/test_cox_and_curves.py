"""Cox models and curves against statsmodels and plain second implementations."""

import json
from functools import partial
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from statsmodels.duration.survfunc import CumIncidenceRight, survdiff

import unpooled as up
from tests.deployments import Bench
from unpooled.analyses.calls import Call
from unpooled.cli import main
from unpooled.description.survival_curves import CurvePlan
from unpooled.engine.rounds import ask
from unpooled.estimation.time_grids import grid_of
from unpooled.queries.survival.follow_up import TimeGrid
from unpooled.queries.survival.life_tables import EventTimes, TimeCounts
from unpooled.simulation.survival import proportional_hazards

TIMES = {"time": "time", "event": "event"}


def cohort(seed=0, n=500, digits=1):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(proportional_hazards(seed, n).rows.to_dict(as_series=False))
    rows = rows.assign(time=rows.time.round(digits) + 0.1, event=1 * rows.event, other=1 * rows.other)
    return rows.assign(
        site="s" + rows.site.astype(str),
        entry=(rows.time * rng.random(n) * (rng.random(n) < 0.5) * 0.9).round(3) * 0.9991,
        stage=rng.choice(["I", "II", "III"], n),
        w=rng.uniform(0.3, 3, n),
        gappy=np.where(rows.index % 5, np.cos(rows.index), np.nan),
        ward=rows.site * 100 + rng.integers(20, size=n),
    )


ROWS = cohort()
OPEN, GUARDED = (up.Federation.from_frame(ROWS, "site", policy=each) for each in (None, up.Policy()))


def pooled_cox(rows, columns, time="time", event="event", **options):
    model = sm.PHReg(rows[time], rows[columns].astype(float), rows[event], **{"ties": "efron"} | options)
    return model.fit(tol=1e-12)


def plain_score(rows, x, beta, weights, efron=True):
    """The weighted score and information, one event at a time. `x` is a function of time."""
    score, information = 0, 0
    for time in np.unique(rows.time[rows.event == 1]):
        z = x(time)
        risk = weights * np.exp(z @ beta) * ((rows.time >= time) & (rows.entry < time)).to_numpy()
        dying = ((rows.time == time) & (rows.event == 1)).to_numpy()
        score = score + weights[dying] @ z[dying]
        for step in range(dying.sum()):
            share = risk * (1 - efron * dying * step / dying.sum())
            centred = z - share @ z / share.sum()
            score = score - weights[dying].mean() * share @ z / share.sum()
            information = information + weights[dying].mean() * (centred.T * share) @ centred / share.sum()
    return score, information


@pytest.mark.parametrize("ties", ["efron", "breslow"])
@pytest.mark.parametrize("strata", [None, "stage", "SITE", ["SITE", "stage"]])
@pytest.mark.parametrize("entry", [None, "entry"])
def test_cox_equals_the_pooled_fit(ties, strata, entry):
    ours = up.cox(OPEN, "x1 + x2", **TIMES, ties=ties, strata=strata, entry=entry)
    labels = ROWS.assign(SITE=ROWS.site)[np.atleast_1d(strata)].sum(axis=1).to_numpy(str) if strata else None
    theirs = pooled_cox(ROWS, ["x1", "x2"], ties=ties, strata=labels, entry=entry and ROWS.entry)
    np.testing.assert_allclose(ours.params, theirs.params, 1e-8)
    np.testing.assert_allclose(ours.bse, theirs.bse, 1e-8)
    assert ours.log_likelihood == pytest.approx(theirs.llf)
    assert ours.rounds <= 8


@pytest.mark.parametrize("ties", ["efron", "breslow"])
@pytest.mark.parametrize("site", ["site", None])
def test_weighted_robust_errors_are_the_infinitesimal_jackknife(ties, site):
    rows = cohort(1, 60, 0).assign(site=np.arange(60) // 20)
    fit = up.cox(
        up.Federation.from_frame(rows, site),
        "x1 + x2",
        **TIMES,
        entry="entry",
        weights="w",
        ties=ties,
        cov="robust",
    )
    x, weights, beta = rows[["x1", "x2"]].to_numpy(), rows.w.to_numpy(), fit.params.to_numpy()
    score, information = plain_score(rows, lambda _: x, beta, weights, ties == "efron")
    assert np.abs(score).max() < 1e-8
    moved = (weights * (1 + 1e-6 * (np.arange(60) == row)) for row in range(60))
    slopes = [
        (plain_score(rows, lambda _: x, beta, each, ties == "efron")[0] - score) / 1e-6 for each in moved
    ]
    influence = np.linalg.solve(information, np.transpose(slopes))
    np.testing.assert_allclose(fit.cov_params(), influence @ influence.T, 1e-4)


def test_a_large_fit_loses_nothing_by_its_parts_or_by_stopping_early():
    rows = cohort(n=4000).query("index % 2 == 0")
    once, copied = (
        up.cox(
            up.Federation.from_frame(pd.concat([rows] * copies), "site"),
            "x1 + x2",
            **TIMES,
            entry="entry",
            ties="breslow",
            cov="robust",
        )
        for copies in (1, 36)
    )
    np.testing.assert_allclose(copied.params, once.params, 1e-9)
    np.testing.assert_allclose(6 * copied.bse, once.bse, 1e-6)
    assert copied.log_likelihood / 36 == pytest.approx(once.log_likelihood - once.events * np.log(36), 1e-12)


@pytest.mark.parametrize("policy", [None, up.Policy()])
@pytest.mark.parametrize("strata", [None, up.SITE])
def test_errors_by_cluster_are_near_those_of_refitting_without_each(policy, strata):
    rows = cohort(n=900).assign(ward=lambda rows: rows.index % 8)
    rows = rows.assign(site=rows.ward % 2, x2=rows.ward // 4)

    def fit(kept, **options):
        sites = up.Federation.from_frame(kept, "site", policy=policy)
        return up.cox(sites, "x1 + x2", **TIMES, strata=strata, **options)

    ours = fit(rows, cluster="ward")
    steps = np.array([fit(rows[rows.ward != ward]).params - ours.params for ward in range(8)])
    np.testing.assert_allclose(ours.bse, np.sqrt((steps**2).sum(axis=0) * 7 / 8), rtol=0.06)
    widths = ours.conf_int().diff(axis=1)[1] / 2 / ours.bse
    assert widths.between(2.36, 2.5).all()


def test_clusters_undo_the_copying_of_rows_across_blocks():
    rows = cohort(n=2500).assign(patient=lambda rows: rows.index)
    once, twice = (
        up.cox(up.Federation.from_frame(each, "site"), "x1 + x2", **TIMES, ties="breslow", cluster="patient")
        for each in (rows, pd.concat([rows, rows]))
    )
    np.testing.assert_allclose(twice.cov_params(), once.cov_params(), 1e-7)


def test_the_test_of_proportional_hazards_is_the_score_test_of_a_trend():
    fit = up.cox(OPEN, "x1 + x2", **TIMES, entry="entry")
    x, times = ROWS[["x1", "x2"]].to_numpy(), ROWS.time[ROWS.event == 1]
    score, information = plain_score(
        ROWS,
        lambda t: np.c_[x, x * ((times < t).sum() + (times <= t).sum())],
        np.r_[fit.params, 0, 0],
        np.ones(len(x)),
    )
    expected = [
        score[keep] @ np.linalg.solve(information[np.ix_(keep, keep)], score[keep])
        for keep in ([0, 1, 2], [0, 1, 3], [0, 1, 2, 3])
    ]
    np.testing.assert_allclose(fit.proportional_hazards.statistic, expected, 1e-6)


@pytest.mark.parametrize("options", [{}, {"strata": "SITE"}, {"cov": "robust"}, {"grid": 20}])
def test_crossing_hazards_are_found(options):
    rows = ROWS.assign(time=np.where(ROWS.x2 == 1, ROWS.time**3 / 4, ROWS.time))
    found = up.cox(up.Federation.from_frame(rows, "site"), "x1 + x2", **TIMES, **options).proportional_hazards
    assert found.p_value["x2"] < 0.001 < found.p_value["x1"]


def test_a_grid_gives_the_poisson_fit_on_person_time():
    rows = cohort(digits=9).assign(event=lambda rows: rows.event.mask(rows.time == rows.time.max(), 1))
    guarded = up.Federation.from_frame(rows, "site", policy=up.Policy())
    fit = up.cox(guarded, "x1 + x2", **TIMES, entry="entry", grid=4, cov="robust")
    cuts = [0, *fit.grid, 99]
    split = pd.concat(
        rows.assign(
            part=str(start),
            exposed=rows.time.clip(start, end) - rows.entry.clip(start, end),
            died=rows.event * rows.time.between(start, end, "right"),
        )
        for start, end in pairwise(cuts)
    ).query("exposed > 0")
    model = sm.GLM.from_formula(
        "died ~ part + x1 + x2", split, family=sm.families.Poisson(), exposure=split.exposed
    )
    theirs = model.fit(
        tol=1e-12, cov_type="cluster", cov_kwds={"groups": split.index, "use_correction": False}
    )
    assert 2 <= len(fit.grid) < 4
    np.testing.assert_allclose(fit.params, theirs.params[-2:], 1e-7)
    np.testing.assert_allclose(fit.bse, theirs.bse[-2:], 1e-6)


@given(st.integers(1, 1000), st.sampled_from([0, 1, 6]), st.sampled_from([1e-4, 1, 1e7]))
def test_the_split_into_sites_and_the_unit_of_time_change_nothing(seed, digits, unit):
    rows = cohort(seed, 120, digits)
    whole = up.cox(up.Federation.from_frame(rows), "x1 + x2", **TIMES, cov="robust")
    apart = up.Federation.from_frame(rows.assign(time=rows.time * unit), up.EACH_ROW)
    fit = up.cox(apart, "x1 + x2", **TIMES, cov="robust")
    np.testing.assert_allclose([fit.params, fit.bse], [whole.params, whole.bse], 1e-7)


def test_kaplan_meier_log_rank_and_incidence_equal_the_pooled_ones():
    curves = up.kaplan_meier(OPEN, **TIMES, by="stage", entry="entry").curves
    incidence = up.cumulative_incidence(OPEN, **TIMES, competing="other", by="stage").curves
    for stage, rows in ROWS.groupby("stage"):
        theirs, ours = sm.SurvfuncRight(rows.time, rows.event, entry=rows.entry), curves[stage][1:]
        expected = [theirs.surv_times, theirs.surv_prob, theirs.surv_prob_se, theirs.n_risk]
        np.testing.assert_allclose(ours[["time", "survival", "std_error", "at_risk"]].T, expected, 1e-9)
        theirs, ours = CumIncidenceRight(rows.time, rows.event + 2 * rows.other), incidence[stage][1:]
        kept = np.isin(theirs.times, ours.time)
        np.testing.assert_allclose(ours.incidence, theirs.cinc[0][kept], 1e-9)
        np.testing.assert_allclose(ours.std_error, theirs.cinc_se[0][kept], 1e-7)
    for strata, labels in ((None, None), ("x2", ROWS.x2), ("SITE", ROWS.site.to_numpy(str))):
        test = up.log_rank(OPEN, **TIMES, by="stage", strata=strata)
        theirs = survdiff(ROWS.time, ROWS.event, ROWS.stage.to_numpy(str), strata=labels)
        np.testing.assert_allclose([test.statistic, test.p_value], theirs, 1e-9)


def test_without_censoring_a_grid_loses_nothing_at_its_points():
    rows = ROWS.assign(event=1)
    curve = up.kaplan_meier(up.Federation.from_frame(rows, "site", policy=up.Policy()), **TIMES).curves["all"]
    assert len(curve) > 15
    np.testing.assert_allclose(
        curve.survival, [(rows.time > time + 1e-9).mean() for time in curve.time], atol=1e-12
    )


@given(st.integers(1, 1000), st.sampled_from([None, 10, (0.01, 0.5, 0.51, 1, 2, 3, 5.9, 7)]), st.booleans())
def test_published_curves_hold_no_small_cell(seed, grid, late):
    rows = cohort(seed, 400, 6)
    federation = up.Federation.from_frame(rows, "site", policy=up.Policy())
    found = up.cumulative_incidence(
        federation, **TIMES, competing="other", by="x2", grid=grid, entry="entry" if late else None
    )
    for group, curve in found.curves.items():
        own, edges = rows[rows.x2 == int(group)], [*curve.time, np.inf]
        counted = curve.dropna(subset="at_risk")
        cells = [pd.cut(own.time[own.event == 1], edges).value_counts(sort=False)[:-1], counted.at_risk]
        for times in (own.time[own.event == 1], own.time[own.event == 0], *[own.entry[own.entry > 0]] * late):
            cells.append(pd.cut(times, np.unique([0, *counted.time, np.inf])).value_counts())
        assert not any(each.between(1, 4).any() for each in cells)
        assert list(counted.at_risk) == [
            ((own.time > t) & (own.entry * late <= t)).sum() for t in counted.time
        ]
        later = own.event[own.time > curve.time.iloc[-1]].sum()
        assert pd.isna(found.groups.events[group]) == (0 < later < 5)


def test_a_site_itself_refuses_exact_times():
    plan, scope = CurvePlan.of(TIMES), Call("kaplan_meier", TIMES).scope(GUARDED)
    model, times = plan.timing.follow_up, np.arange(1.0, 400)
    for query in (
        lambda sample: EventTimes(sample, model),
        lambda sample: TimeCounts(sample, model, TimeGrid(times[:3], np.zeros(3, int), True)),
        lambda sample: TimeCounts(sample, model, TimeGrid(times, np.zeros(399, int), False)),
    ):
        with pytest.raises(up.PolicyError, match="min_cell"):
            GUARDED.run(partial(ask, query(scope.row_filter)), scope, "")
    for options in ({"by": "SITE"}, {"where": "SITE == 's1'"}):
        with pytest.raises(up.PolicyError, match="itself alone"):
            up.kaplan_meier(GUARDED, **TIMES, **options)
    with pytest.raises(up.PolicyError, match="itself alone"):
        up.cox(GUARDED, "x1 + SITE", **TIMES)
    alone = Call("kaplan_meier", TIMES | {"where": "SITE == 's1'"}).scope(GUARDED)
    with pytest.raises(up.PolicyError, match="itself alone"):
        GUARDED.run(lambda: ask(TimeCounts(alone.row_filter, model, grid_of(times[:3]))), alone, "")


def test_real_sites_give_what_a_rehearsal_gives(tmp_path):
    where = "SITE != 's3' or x1 > 99"
    calls = [
        lambda f: up.cox(f, "x1 + x2", **TIMES, strata="stage", entry="entry", cluster="ward").to_dict()[
            "terms"
        ],
        lambda f: up.cox(f, "x1 + stage", **TIMES, strata="SITE", weights="w", where=where).to_dict()[
            "terms"
        ],
        lambda f: up.cox(f, "x1", **TIMES, where=where).to_dict()["proportional_hazards"],
        lambda f: up.cox(f, "x1 + gappy", **TIMES, strata="x2", missing="impute", imputations=2).conf_int(),
        lambda f: up.kaplan_meier(f, **TIMES, by="x2").curves["1"],
        lambda f: up.cumulative_incidence(f, **TIMES, competing="other").curves["all"],
        lambda f: up.log_rank(f, **TIMES, by="stage").groups,
        lambda f: up.log_rank(f, **TIMES, by="stage", strata="SITE", where=where).groups,
    ]
    with Bench(tmp_path, ROWS).connected() as real:
        for call in calls:
            pd.testing.assert_frame_equal(pd.DataFrame(call(real)), pd.DataFrame(call(GUARDED)), rtol=1e-7)


@pytest.mark.parametrize("options", [{}, {"strata": "SITE"}])
def test_imputation_mends_the_bias_of_complete_cases(options):
    study = proportional_hazards(0, 4000, gaps=True)
    federation = up.Federation.from_frame(study.rows, "site", policy=up.Policy())
    dropped = up.cox(federation, "x1 + x2", **TIMES, **options)
    imputed = up.cox(federation, "x1 + x2", **TIMES, **options, missing="impute", imputations=5)
    truth = [study.truth["x1"], study.truth["x2"]]
    assert imputed.n == 4000 and "first imputation" in imputed.summary()
    assert (abs(imputed.params - truth) < 2.5 * imputed.bse).all()
    assert abs(dropped.params["x2"] - truth[1]) > 5 * dropped.bse["x2"]


def test_columns_that_risk_sets_cannot_tell_apart_are_dropped():
    fit = up.cox(OPEN, "x1 + I(2 * x1) + stage + x2", **TIMES, strata="stage")
    assert fit.aliased == ["I(2 * x1)", "stage[T.II]", "stage[T.III]"]
    np.testing.assert_allclose(fit.params, up.cox(OPEN, "x1 + x2", **TIMES, strata="stage").params)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"time": "x1", "covariates": "x2"}, up.DataError, "zero or more"),
        ({"event": "ward"}, up.DataError, "true or false"),
        ({"event": "I(x2 > 9)"}, up.DataError, "No row used has the event"),
        ({"entry": "w"}, up.DataError, "above zero"),
        ({"covariates": "x1 + time"}, up.InputError, "among the covariates"),
        ({"covariates": ""}, up.InputError, "needs a covariate"),
        ({"covariates": "x1 + other"}, up.SeparationError, "'other'"),
        ({"covariates": "x1 + other", "strata": "SITE"}, up.SeparationError, "'other'"),
        ({"covariates": "x2", "strata": "x2"}, up.DataError, "No column varies"),
        ({"grid": [1, -1]}, up.InputError, "grid must"),
        ({"grid": range(1, 102)}, up.InputError, "up to 100"),
        ({"grid": 5, "strata": "SITE"}, up.InputError, "no grid"),
        ({"ties": "exact"}, up.InputError, "ties must"),
    ],
)
def test_bad_input_names_its_cause(options, error, words):
    with pytest.raises(error, match=words):
        up.cox(OPEN, **{"covariates": "x1", **TIMES} | options)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["cox", "--covariates", "x1 + stage", "--strata", "SITE,x2"], "hazard ratio"),
        (["kaplan-meier", "--by", "stage", "--grid", "1,2,3"], "At risk"),
        (["cumulative-incidence", "--competing", "other"], "incidence"),
        (["log-rank", "--by", "x2", "--grid", "10"], "chi-square"),
    ],
)
def test_commands(arguments, words, tmp_path, capsys):
    ROWS.to_csv(tmp_path / "rows.csv")
    arguments = [
        *arguments,
        str(tmp_path / "rows.csv"),
        "--site",
        "site",
        "--time",
        "time",
        "--event",
        "event",
    ]
    assert main([*arguments, "--policy"]) == 0
    assert words in capsys.readouterr().out
    assert main([*arguments, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["n"] == len(ROWS)


def real_study(data, name):
    """Rows with a site, a time and an event, and the columns of an adjusted model."""
    if name == "ist":
        rows = pd.read_csv(data / "ist" / "IST.csv", encoding="latin-1", low_memory=False).dropna(subset="TD")
        columns = {"age": rows.AGE, "sbp": rows.RSBP, "male": rows.SEX == "M", "aspirin": rows.RXASP == "Y"}
        columns |= {
            "drowsy": rows.RCONSC == "D",
            "unconscious": rows.RCONSC == "U",
            "total": rows.STYPE == "TACS",
        }
        return pd.DataFrame(columns).astype(float).assign(site=rows.COUNTRY, time=rows.TD, event=rows.DIED), [
            *columns
        ]
    if name == "gbsg":
        rows = pd.read_csv(data / "rotterdam_gbsg" / "gbsg.csv").rename(
            columns={"rfstime": "time", "status": "event"}
        )
        return rows.assign(site=rows.pid % 4), [
            "hormon",
            "age",
            "meno",
            "size",
            "grade",
            "nodes",
            "pgr",
            "er",
        ]
    rows = pd.read_csv(next((data / "heart_failure").glob("*.csv")))
    rows = rows.rename(columns={"Time": "time", "Death_Event": "event"})
    return rows.assign(site=rows.index % 3), list(rows.columns[:11])


@pytest.mark.parametrize(("name", "slack"), [("heart", None), ("gbsg", 0.02), ("ist", 0.01)])
def test_real_data(data, name, slack):
    rows, columns = real_study(data, name)
    federation, theirs = up.Federation.from_frame(rows, "site"), pooled_cox(rows, columns)
    ours = up.cox(federation, columns, **TIMES)
    np.testing.assert_allclose([ours.params, ours.bse], [theirs.params, theirs.bse], 1e-6)
    curve, theirs = (
        up.kaplan_meier(federation, **TIMES).curves["all"][1:],
        sm.SurvfuncRight(rows.time, rows.event),
    )
    np.testing.assert_allclose(
        [curve.survival, curve.std_error], [theirs.surv_prob, theirs.surv_prob_se], 1e-6
    )
    if slack:
        gridded = up.cox(up.Federation.from_frame(rows, "site", policy=up.Policy()), columns, **TIMES)
        assert gridded.grid
        np.testing.assert_allclose(np.exp(gridded.params), np.exp(ours.params), slack)
        years = up.Federation.from_frame(rows.assign(time=rows.time / 365.25), "site", policy=up.Policy())
        np.testing.assert_allclose(np.exp(up.cox(years, columns, **TIMES).params), np.exp(ours.params), slack)
