"""Far times, few events, an extreme covariate and times that differ by rounding."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp
from statsmodels.duration.survfunc import survdiff

import unpooled as up
from tests.deployments import Bench
from unpooled.estimation import follow_up as times

TIMES = {"time": "time", "event": "event"}
POLICIES = [None, up.Policy()]


def cohort(seed=0, n=800, slope=0.5):
    rng = np.random.default_rng(seed)
    x, arm = rng.normal(size=n), rng.integers(2, size=n)
    time, end = rng.exponential(np.exp(0.4 * arm - slope * x)), rng.uniform(0, 3, n)
    rows = {"time": np.minimum(time, end), "event": 1 * (time < end), "x": x, "arm": arm}
    return pd.DataFrame(rows).assign(site=[f"s{each % 3}" for each in range(n)])


def sites(rows, policy=POLICIES[1]):
    return up.Federation.from_frame(rows, "site", policy=policy)


def with_far_times(rows, factors, event):
    rows, places = rows.astype({"time": float}), np.arange(len(factors))
    rows.loc[places, "time"], rows.loc[places, "event"] = rows.time.median() * np.array(factors), event
    return rows


def assert_cox_is_near(rows, columns, entry=None, **options):
    ours = up.cox(sites(rows), columns, **TIMES, entry=entry, **options)
    theirs = sm.PHReg(rows.time, rows[columns], rows.event, entry and rows[entry], ties="efron").fit()
    assert (abs(ours.params - theirs.params) < 0.15 * theirs.bse).all()
    np.testing.assert_allclose(ours.bse, theirs.bse, 0.03)
    return ours


def assert_cox_stops(federation):
    with pytest.raises(up.DataError, match="values of 'time' are too far"):
        up.cox(federation, "x", **TIMES)


def assert_log_rank_is_near(rows):
    ours, (theirs, _) = up.log_rank(sites(rows), **TIMES, by="arm"), survdiff(rows.time, rows.event, rows.arm)
    assert ours.statistic**0.5 == pytest.approx(theirs**0.5, abs=0.15)


@pytest.mark.parametrize("event", [0, 1])
@pytest.mark.parametrize("factors", [[1e3], [1e6], [1e9], [1e-9], [1e3, 1e6, 1e9], [1e5] * 7])
@pytest.mark.parametrize("days", [False, True])
def test_far_times_move_nothing(factors, event, days):
    rows = cohort()
    rows = with_far_times(rows.assign(time=np.ceil(rows.time * 365)) if days else rows, factors, event)
    if event and factors[0] > 1 and len(factors) < 5:
        assert_cox_stops(sites(rows))
    else:
        fit, exact = assert_cox_is_near(rows, ["x", "arm"]), up.cox(sites(rows, None), "x + arm", **TIMES)
        trends = (each.proportional_hazards.statistic**0.5 for each in (fit, exact))
        np.testing.assert_allclose(*trends, atol=0.25)
        assert fit.rounds <= exact.rounds + 2
    assert_log_rank_is_near(rows)

    found, theirs = up.kaplan_meier(sites(rows), **TIMES), sm.SurvfuncRight(rows.time, rows.event)
    curve = found.curves["all"][1:]
    expected = theirs.surv_prob[np.searchsorted(theirs.surv_times, curve.time, "right") - 1]
    assert len(curve) > 20 and (abs(curve.survival - expected) <= 0.5 * curve.std_error + 1e-9).all()
    assert found.groups["median"].item() == pytest.approx(theirs.quantile(0.5), 0.03)

    options = {"treatment": "arm", "covariates": "x", "horizon": rows.time.quantile(0.8)}
    exact, gridded = (up.survival_effect(sites(rows, each), **TIMES, **options) for each in POLICIES)
    assert abs(np.log(gridded.estimate / exact.estimate)) < 0.15 * exact.std_error
    ours, theirs = gridded.rmst_difference, exact.rmst_difference
    assert ours.estimate == pytest.approx(theirs.estimate, abs=0.15 * theirs.std_error)


@pytest.mark.parametrize(("column", "value"), [("time", 1e12), ("entry", 1.0)])
def test_a_far_date_moves_nothing(column, value):
    rows = cohort().assign(entry=730_000 + 2000 * np.random.default_rng(1).random(800))
    rows["time"] = rows.entry + 700 * rows.time
    rows.loc[0, [column, "event"]] = value, 0
    assert_cox_is_near(rows, ["x", "arm"], "entry")


def test_a_far_time_rules_no_interval_of_a_coarse_grid():
    assert len(assert_cox_is_near(with_far_times(cohort(), [1e6], 0), ["x", "arm"], grid=20).grid) < 20


def test_a_far_time_among_real_covariates(data):
    rows = pd.read_csv(data / "rotterdam_gbsg" / "gbsg.csv")
    rows = rows.assign(site=rows.pid % 4, time=rows.rfstime, event=rows.status)
    assert_cox_is_near(with_far_times(rows, [1e6], 0), ["hormon", "age", "size", "nodes", "pgr"])


def test_a_median_does_not_fall_in_the_gap_before_a_sentinel():
    rows = cohort(n=102).assign(time=np.r_[np.linspace(1, 2, 52), [99_999] * 50], event=[1] * 52 + [0] * 50)
    assert up.kaplan_meier(sites(rows), **TIMES).groups["median"].item() == pytest.approx(2, 0.1)


def test_real_sites_bear_a_far_time_as_a_rehearsal_does(tmp_path):
    rows = with_far_times(cohort(n=300), [1e9], 0)
    with Bench(tmp_path, rows).connected() as real:
        ours, theirs = (up.cox(each, "x + arm", **TIMES).params for each in (real, sites(rows)))
    np.testing.assert_allclose(ours, theirs, 1e-7)


def test_a_grid_that_stays_crowded_stops_and_names_the_column(monkeypatch):
    monkeypatch.setattr(times, "_MOST_LOOKS", 0)
    assert_cox_stops(sites(with_far_times(cohort(), [1e9], 0)))


@pytest.mark.parametrize("seed", range(3))
def test_a_few_early_events_are_ranked_as_on_exact_times(seed):
    """One arm is followed far longer, after nearly all the events, which plain person-time would count."""
    rng, rows = np.random.default_rng(seed), cohort(seed, 200)
    time, end = (rng.exponential(size=200) / 0.09) ** 4, rng.exponential(1 + 4 * rows.arm)
    rows = rows.assign(time=np.minimum(time, end), event=1 * (time < end))
    assert rows.event.sum() < 25
    assert_cox_is_near(rows, ["x"])
    assert_log_rank_is_near(rows)


@pytest.mark.parametrize("unit", [1, np.pi])
def test_a_few_events_at_three_visits(unit):
    counts = {
        (1, 0): (3, 9),
        (1, 1): (1, 2),
        (27, 0): (2, 2),
        (27, 1): (2, 4),
        (365, 0): (1, 3),
        (365, 1): (3, 8),
    }
    rows = pd.DataFrame(
        {"time": time / unit, "arm": arm, "event": event}
        for (time, arm), (events, others) in counts.items()
        for event in [1] * events + [0] * others
    ).assign(site=np.arange(40) % 3)
    assert_log_rank_is_near(rows)
    assert_cox_is_near(rows, ["arm"])


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("strata", [None, "SITE"])
@pytest.mark.parametrize("value", [1e4, 2e7, -2e7, 1e9, -1e9])
def test_one_extreme_covariate_is_no_separation(value, strata, policy):
    """At a high value, the row holds the coefficient near 0. At a low one, its risk is nothing."""
    rows = cohort(n=300)
    rows.loc[0, ["x", "time", "event"]] = value, 1.0, 0
    fit = up.cox(sites(rows, policy), "x", **TIMES, strata=strata)
    x, time, site, died = (each.to_numpy() for each in (rows.x, rows.time, rows.site, rows.event == 1))
    at_risk = (time >= time[died, None]) & ((site == site[died, None]) | (strata is None))

    def loss(slope):
        return (logsumexp(np.where(at_risk, slope * x, -np.inf), axis=1) - slope * x[died]).sum()

    scale = 50 / value if value > 0 else 1
    best = minimize_scalar(lambda b: loss(b * scale), bounds=(-1, 1), options={"xatol": 1e-9}).x * scale
    assert fit.params["x"] == pytest.approx(best, 0.02 if policy and not strata else 1e-4)


def test_an_extreme_covariate_in_no_risk_set_counts_for_nothing():
    rows = cohort(n=300)
    rows.loc[0, ["x", "time", "event"]] = 1e9, 1e-9, 0
    ours, theirs = (up.cox(sites(each, None), "x + arm", **TIMES) for each in (rows, rows[1:]))
    np.testing.assert_allclose([ours.params, ours.bse], [theirs.params, theirs.bse], 1e-6)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("strata", [None, "SITE"])
def test_a_likelihood_that_rises_for_ever_is_still_refused(strata, policy):
    rows = cohort(n=300)
    spared = (1 - rows.event) * (rows.index % 2)
    for z in (spared, spared * np.exp(rows.x), spared + rows.x):
        with pytest.raises(up.SeparationError, match="'z'"):
            up.cox(sites(rows.assign(z=z), policy), "x + z", **TIMES, strata=strata)


def test_a_column_that_orders_the_times_is_refused():
    rows = cohort(n=40)
    with pytest.raises((up.SeparationError, up.ConvergenceError)):
        up.cox(sites(rows.assign(z=-rows.time.rank()), None), "x + z", **TIMES)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("step", [0.1, np.pi / 10])
def test_times_that_differ_by_rounding_are_ties(step, policy):
    rows, start = cohort(n=400), np.random.default_rng(1).uniform(40, 80, 400)
    rows = rows.assign(time=np.ceil(rows.time * 4) * step, other=(1 - rows.event) * rows.arm)
    rows["entry"] = np.floor(rows.time / step * (rows.index % 3) / 4) * step
    rough = rows.assign(time=rows.time + start - start, entry=rows.entry + 2 * start - 2 * start)
    assert rough.time.nunique() > rows.time.nunique()

    def figures(federation):
        for options in ({}, {"strata": "SITE"}, {"entry": "entry"}):
            yield from up.cox(federation, "x + arm", **TIMES, **options).params
            yield up.log_rank(federation, **TIMES, by="arm", **options).statistic
        curve = up.kaplan_meier(federation, **TIMES, grid=policy and [step * 3, step * 5])
        yield from (curve.at(step * count).survival.item() for count in (3, 5))
        effect = up.survival_effect(federation, **TIMES, treatment="arm", propensity=0.5, horizon=step * 3)
        yield from (effect.estimate, effect.risk_difference.estimate, effect.rmst_difference.estimate)

    np.testing.assert_allclose([*figures(sites(rough, policy))], [*figures(sites(rows, policy))], 1e-5)


@pytest.mark.parametrize(
    ("time", "event", "median"),
    [
        ([5, 10, 20, 30], [1, 1, 1, 1], 15),
        ([5, 10, 20, 30], [1, 1, 0, 1], 20),
        ([5, 10, 20, 30], [1, 1, 0, 0], 10),
        ([5, 10, 20], [1, 1, 1], 10),
        ([5, 10, 20], [1, 0, 0], None),
    ],
)
@pytest.mark.parametrize("policy", POLICIES)
def test_a_median_is_that_of_r_s_survfit(time, event, median, policy):
    rows = pd.DataFrame({"time": time * 6, "event": event * 6, "site": np.repeat([1, 2, 3], 2 * len(time))})
    assert up.kaplan_meier(sites(rows, policy), **TIMES).to_dict()["groups"][0]["median"] == median
