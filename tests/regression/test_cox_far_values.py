"""Cox models in which a covariate's far values fall on the first or last rows to leave."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import logsumexp

import unpooled as up
from tests.deployments import Bench
from unpooled.queries.survival.far_rows import GridDoubts

TIMES, COLUMNS = {"time": "time", "event": "event"}, ["x", "arm"]
TOO_FAR = "values of 'x' are too far from the rest"


def cohort(n=300, seed=0, slope=0.5):
    """In order of time, and with an event at each end."""
    rng = np.random.default_rng(seed)
    x, arm = rng.normal(size=n), rng.integers(2, size=n)
    time, end = rng.exponential(np.exp(0.4 * arm - slope * x)), rng.uniform(0, 3, n)
    rows = pd.DataFrame({"time": np.minimum(time, end), "event": 1 * (time < end), "x": 60 + 10 * x})
    rows = rows.assign(arm=arm, site=np.arange(n) % 3, ward=np.arange(n) % 2).sort_values("time")
    rows = rows.assign(entry=rows.time * rng.random(n) * (rng.random(n) < 0.3)).reset_index(drop=True)
    rows.loc[[0, n - 1], "event"] = 1
    return rows


def with_far(rows, places, value, event=1):
    rows.loc[rows.index[places], ["x", "event"]] = value, event
    return rows


def sites(rows, policy=None):
    return up.Federation.from_frame(rows, "site", policy=policy)


def pooled(rows, strata=None, entry=None):
    """Newton's method, with each risk set centred on its event and summed in logs."""
    x, time, died = rows[COLUMNS].to_numpy(float), rows.time.to_numpy(), rows.event.to_numpy() == 1
    group = rows[strata.lower()].to_numpy() if strata else np.zeros(len(rows))
    at_risk = (time >= time[died, None]) & (group == group[died, None])
    at_risk &= (rows[entry].to_numpy() if entry else 0) < time[died, None]
    apart = x - x[died, None]

    def at(slopes):
        logs = np.where(at_risk, apart @ slopes, -np.inf)
        shares = np.exp(logs - (totals := logsumexp(logs, axis=1))[:, None])
        means = np.einsum("ij,ijk->ik", shares, apart)
        centred = (apart - means[:, None]).reshape(-1, 2)
        return totals.sum(), -means.sum(axis=0), (centred.T * shares.ravel()) @ centred

    loss, score, information = at(slopes := np.zeros(2))
    while (step := np.linalg.solve(information, score)) @ score > 1e-14:
        while at(slopes + step)[0] > loss + 1e-11:
            step /= 2
        loss, score, information = at(slopes := slopes + step)
    return slopes, np.sqrt(np.diag(np.linalg.inv(information))), -loss


@pytest.mark.parametrize(
    ("options", "policy"),
    [({}, None), ({"strata": "ward"}, None), ({"entry": "entry"}, None), ({"strata": "SITE"}, up.Policy())],
)
@pytest.mark.parametrize(
    ("places", "value"),
    [
        *(([0], each) for each in (700, 9999, 99_999, -99_999)),
        *(([-1], each) for each in (-700, -99_999, 99_999)),
        ([0, 1, 2], 99_999),
        ([-2, -1], -9999),
        ([150], 99_999),
    ],
)
def test_exact_times_give_the_pooled_fit(places, value, options, policy):
    rows = with_far(cohort(), places, value)
    fit = up.cox(sites(rows, policy), COLUMNS, **TIMES, **options)
    slopes, errors, likelihood = pooled(rows, **options)
    np.testing.assert_allclose((fit.params - slopes) / errors, 0, atol=1e-4)
    np.testing.assert_allclose([*fit.bse, fit.log_likelihood], [*errors, likelihood], 1e-3)


@pytest.mark.parametrize("options", [{}, {"cov": "robust"}, {"cov": "robust", "strata": "SITE"}])
@pytest.mark.parametrize(("place", "value"), [(0, 99_999), (-1, -99_999)])
def test_an_event_that_its_value_foretells_adds_nothing_even_among_ties(place, value, options):
    rows = cohort().assign(time=lambda rows: np.ceil(rows.time * 10) + 1)
    rows.loc[[0, 299], "time"] = 1, 99
    rows = with_far(rows, [place], value)
    without = rows.drop(0) if value > 0 else with_far(rows.copy(), [place], value, 0)
    ours, theirs = (up.cox(sites(each), COLUMNS, **TIMES, **options) for each in (rows, without))
    np.testing.assert_allclose([ours.params, ours.bse], [theirs.params, theirs.bse], 1e-4)


@pytest.mark.parametrize("event", [0, 1])
@pytest.mark.parametrize("value", [300, 999, 99_999, -999, -99_999])
@pytest.mark.parametrize("places", [[0], [1], [10], [150], [-1], [0, 1, 2, 3, 4, 5]])
def test_a_grid_gives_the_pooled_fit_or_names_the_column(places, value, event):
    rows = with_far(cohort(), places, value, event)
    try:
        fit = up.cox(sites(rows, up.Policy()), COLUMNS, **TIMES)
    except up.DataError as error:
        assert TOO_FAR in str(error) and places != [150]
    else:
        slopes, errors, _ = pooled(rows)
        assert (abs(fit.params - slopes) < 0.15 * errors).all()
        np.testing.assert_allclose(fit.bse, errors, 0.1)


@pytest.mark.parametrize("formula", ["x + arm", "poly(x, 1) + arm", "I(x / 10) + arm"])
def test_a_grid_stops_for_a_far_row_that_rules_its_interval(formula):
    rows = with_far(cohort(2000, slope=1.0), [2], 300, 0)
    with pytest.raises(up.DataError, match=TOO_FAR):
        up.cox(sites(rows, up.Policy()), formula, **TIMES)


def test_the_far_rows_are_not_counted(monkeypatch):
    released, of = [], GridDoubts.of
    monkeypatch.setattr(GridDoubts, "of", lambda *parts: released.append(of(*parts)) or released[-1])
    with pytest.raises(up.DataError, match=TOO_FAR):
        up.cox(sites(with_far(cohort(), [0, 1, 2], 99_999), up.Policy()), COLUMNS, **TIMES)
    assert np.max(released) == 1


def test_a_long_tail_does_not_stop_a_grid():
    rows = cohort(600).assign(x=lambda rows: np.exp(np.random.default_rng(3).normal(size=600)))
    assert rows.x.max() > rows.x.mean() + 6 * rows.x.std()
    fit = up.cox(sites(rows, up.Policy()), COLUMNS, **TIMES)
    theirs = sm.PHReg(rows.time, rows[COLUMNS], rows.event).fit()
    assert (abs(fit.params - theirs.params) < 0.15 * theirs.bse).all()


@pytest.mark.parametrize("policy", [None, up.Policy()])
@pytest.mark.parametrize("strata", [None, "SITE"])
def test_a_value_that_rounds_the_others_away_is_named(strata, policy):
    with pytest.raises(up.DataError, match=TOO_FAR):
        up.cox(sites(with_far(cohort(), [0], 1e10), policy), COLUMNS, **TIMES, strata=strata)


def test_real_sites_stop_on_a_grid_and_fit_with_their_own_times(tmp_path):
    rows = with_far(cohort(), [0], 99_999)
    with Bench(tmp_path, rows.assign(site="s" + rows.site.astype(str))).connected() as real:
        with pytest.raises(up.DataError, match=TOO_FAR):
            up.cox(real, COLUMNS, **TIMES)
        fit = up.cox(real, COLUMNS, **TIMES, strata="SITE")
    np.testing.assert_allclose(fit.params, pooled(rows, "SITE")[0], 1e-5)
