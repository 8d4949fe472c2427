"""Every result on a policy's grid against the one from exact times, on awkward shapes of follow-up."""

import numpy as np
import pandas as pd
import pytest

import unpooled as up
from unpooled.disclosure.curves import Group

TIMES = {"time": "time", "event": "event"}
VISITS = np.array([30, 91, 182, 365, 730, 1461, 2922, 1e6])


def simulated(shape, n=3000):
    """Days to an event, recorded in one of many ways."""
    rng = np.random.default_rng(0)
    age, group = rng.normal(55, 12, n).clip(20), rng.integers(2, size=n)
    x = (age - 55) / 12
    days, end = 1500 * rng.weibull(0.8, n) / np.exp(0.5 * x - 0.4 * group), rng.uniform(0, 4000, n)
    entry, unit = np.zeros(n), 1.0
    match shape:
        case "age":
            entry, unit = age, 365.25
        case "calendar":
            entry, unit = rng.integers(1980, 1995, n), 365.25
        case "dates":
            entry = 730_000 + rng.integers(4000, size=n)
        case "early dropout":
            end = np.where(rng.random(n) < 0.7, rng.exponential(20, n), end)
        case "one closing day":
            end = np.full(n, 777.7)
        case "visits" | "visits in an odd unit":
            days, unit = VISITS[np.searchsorted(VISITS, days)], 1 if shape == "visits" else np.pi
        case "half on the first day":
            days, end, unit = np.floor(days / 1000), np.floor(end / 1000), np.pi
        case "nothing for years":
            days, end = days + 20_000, end + 20_000
        case "few days, in years":
            days, end, unit = np.floor(days / 400), np.floor(end / 400), 365.25
    time, event = entry + np.minimum(days, end) / unit, days <= end
    rows = {"time": time, "entry": entry, "event": 1 * event, "x": x, "group": group}
    return pd.DataFrame(rows).assign(site=np.arange(n) % 3, other=1 * (~event & (np.arange(n) % 150 == 0)))


def both(analysis, rows, *arguments, **options):
    federations = (up.Federation.from_frame(rows, "site", policy=each) for each in (None, up.Policy()))
    return (analysis(each, *arguments, **options) for each in federations)


def assert_curves_agree(exact, gridded, times):
    """At its points a curve is right. Between them it is near, or says why it is unknown."""
    measure = exact.measure
    for group, whole in gridded.curves.items():
        curve, theirs = whole[1:], exact.curves[group]
        theirs = theirs.iloc[np.searchsorted(theirs.time, curve.time * (1 + 1e-9), "right") - 1]
        assert (abs(curve[measure] - theirs[measure].to_numpy()) <= 0.3 * curve.std_error + 1e-6).all()
    ours, theirs = (pd.concat(map(each.at, times)) for each in (gridded, exact))
    known = ours[measure].notna().to_numpy()
    assert known.mean() >= 0.6
    assert (abs(ours[measure] - theirs[measure]) <= 0.8 * theirs.std_error + 1e-9)[known].all()
    assert known.all() or ours.reason[~known].str.contains("grid=").all()


@pytest.mark.parametrize(
    "shape",
    [
        "age",
        "calendar",
        "dates",
        "early dropout",
        "one closing day",
        "visits",
        "visits in an odd unit",
        "few days, in years",
        "half on the first day",
        "nothing for years",
    ],
)
def test_a_grid_agrees_with_exact_times(shape):
    rows = simulated(shape)
    asked = TIMES | ({"entry": "entry"} if rows.entry.any() else {})
    exact, gridded = both(up.cox, rows, "x + group", **asked)
    assert (abs(gridded.params - exact.params) < 0.15 * exact.bse).all()
    np.testing.assert_allclose(gridded.bse, exact.bse, 0.02)
    exact, gridded = both(up.log_rank, rows, **asked, by="group")
    assert gridded.statistic**0.5 == pytest.approx(exact.statistic**0.5, abs=0.1)
    times = np.quantile(rows.time[(rows.event == 1) & (rows.time > 0)], [0.1, 0.3, 0.5, 0.7, 0.9])
    assert_curves_agree(*both(up.kaplan_meier, rows, **asked, by="group"), times)
    assert_curves_agree(*both(up.cumulative_incidence, rows, **asked, competing="other", by="group"), times)
    if not rows.entry.any():
        options = {"treatment": "group", "horizon": times[3] * 1.1, "propensity": 0.5}
        exact, gridded = both(up.survival_effect, rows, **TIMES, **options)
        assert abs(np.log(gridded.estimate / exact.estimate)) < 0.15 * exact.std_error
        for ours, theirs in (
            (each.risks["treated"] for each in (gridded, exact)),
            (each.rmst["treated"] for each in (gridded, exact)),
        ):
            assert ours.estimate == pytest.approx(theirs.estimate, abs=0.2 * theirs.std_error)


@pytest.mark.parametrize("unit", [1, 365.25, np.pi])
@pytest.mark.parametrize("ties", ["efron", "breslow"])
def test_a_few_crowded_times_give_the_exact_fit(unit, ties):
    rows = simulated("plain").assign(time=lambda rows: np.floor(rows.time / 1000) / unit)
    exact, gridded = both(up.cox, rows, "x + group", **TIMES, ties=ties, cov="robust")
    np.testing.assert_allclose([gridded.params, gridded.bse], [exact.params, exact.bse], 1e-6)


def test_a_curve_ends_with_follow_up_and_says_so():
    exact, gridded = both(up.kaplan_meier, simulated("one closing day"), **TIMES)
    assert 775 <= gridded.curves["all"].time.max() <= 777.7
    assert gridded.at(800).survival.isna().all() and "ends at" in gridded.at(800).reason.item()
    _, asked = both(up.kaplan_meier, simulated("one closing day"), **TIMES, grid=[777.7, 800])
    assert list(asked.curves["all"].time) == [0, 777.7]
    assert asked.at(777.7).survival.item() == pytest.approx(exact.at(777.7).survival.item())
    assert "no point at '800'" in asked.summary()


def test_a_few_chosen_times_coarsen_nothing():
    rows = simulated("early dropout")
    exact, _ = both(up.kaplan_meier, rows, **TIMES)
    _, gridded = both(up.kaplan_meier, rows, **TIMES, grid=[1826])
    assert gridded.at(1826).survival.item() == pytest.approx(exact.at(1826).survival.item(), abs=0.001)
    assert gridded.groups["median"].item() == pytest.approx(exact.groups["median"].item(), 0.02)
    assert "not straight" in gridded.at(200).reason.item()


def test_a_thin_start_is_pointed_out_and_its_cure_works():
    rows = simulated("age")
    rows.loc[0, ["entry", "time", "event"]] = 10, 12, 1
    for found in both(up.kaplan_meier, rows, **TIMES, entry="entry"):
        assert "few had entered" in found.summary()
    for found in both(up.kaplan_meier, rows, **TIMES, entry="max(entry, 45)", where="time > 45"):
        assert "few had entered" not in found.summary()


def test_points_obey_the_events_of_a_rival_that_widens_their_errors():
    def group(events):
        return Group(np.array([[*events, 0], [0] * 5, [0] * 4 + [50], [0] * 5], float), np.zeros(4), 5)

    own, rival = group([0, 5, 5, 5]), group([1, 4, 2, 6])
    assert list(own.granted(range(4))) == [0, 1, 2, 3]
    assert list(own.granted(range(4), rival)) == [1, 3]


def test_levels_and_strata_with_few_events_are_refused():
    rows = simulated("plain", 600).assign(pair=np.arange(600) % 300)
    rows["rare"] = 1 * (
        rows.index.isin(rows.index[rows.event == 0][:40]) | (rows.index == rows.event.idxmax())
    )
    federation = up.Federation.from_frame(rows, "site", policy=up.Policy())
    for covariates in ("rare", "I(1 - rare)", "x + C(rare)"):
        with pytest.raises(up.PolicyError, match="fewer than 5 events"):
            up.cox(federation, covariates, **TIMES)
    with pytest.raises(up.PolicyError, match="too few events each"):
        up.cox(federation, "x", **TIMES, strata="I(pair % 40)")
    exact, matched = both(up.cox, rows, "x", **TIMES, strata=["SITE", "pair"])
    np.testing.assert_allclose(matched.params, exact.params)


def test_rotterdam_on_the_scale_of_age_and_with_few_competing_deaths(data):
    rows = pd.read_csv(data / "rotterdam_gbsg" / "rotterdam.csv")
    rows = rows.assign(site=rows.pid % 3, exit=rows.age + rows.dtime / 365.25)
    exact, gridded = both(up.cox, rows, "meno", "exit", "death", entry="age")
    np.testing.assert_allclose(np.exp(gridded.params), np.exp(exact.params), 0.01)
    assert_curves_agree(*both(up.kaplan_meier, rows, "exit", "death", entry="age"), [40, 60, 80])
    exact, gridded = both(up.cumulative_incidence, rows, "rtime", "recur", "death", by="chemo")
    assert_curves_agree(exact, gridded, [365, 1826])
    np.testing.assert_allclose(gridded.groups["median"], exact.groups["median"], 0.01)
