"""One far value of a confounder leaves an effect, and a spline's knots, as they would be without it."""

import numpy as np
import pytest
from deployments import Bench
from test_site_adjustment import federation, study

import unpooled as up


def confounded(seed=0):
    """Treatment follows age at every site, and has no effect."""
    rows = study(seed, site_effect=0)
    treated = np.random.default_rng(seed).random(len(rows)) < 1 / (1 + np.exp(-rows.age))
    return rows.assign(treated=1 * treated, age=60 + 10 * rows.age)


def with_far(rows, value, treated=0):
    return rows.assign(age=rows.age.mask(rows.index == rows.index[rows.treated == treated][0], value))


@pytest.mark.parametrize("policy", [False, True])
@pytest.mark.parametrize("treated", [0, 1])
@pytest.mark.parametrize("value", [999, 99_999, -99_999, 1e12])
def test_an_effect_is_still_adjusted_for_the_covariate(value, treated, policy):
    rows = confounded()
    calls = [
        lambda sites: up.ate(sites, "score", "treated", "age"),
        lambda sites: up.ate(sites, "y", "treated", "age", outcome_model="poisson"),
        lambda sites: up.survival_effect(sites, "days", "died", "treated", "age"),
    ]
    for call in calls:
        clean, ours = (call(federation(each, policy)) for each in (rows, with_far(rows, value, treated)))
        assert ours.estimate == pytest.approx(clean.estimate, abs=0.75 * clean.std_error)
        assert ours.std_error < 2 * clean.std_error and ours.rounds <= clean.rounds + 7
        assert any("values of 'age' lie far" in note for note in ours.warnings)


def test_real_sites_cap_as_a_rehearsal_does(tmp_path):
    rows = with_far(confounded(), 99_999)
    with Bench(tmp_path, rows).connected() as real:
        ours, theirs = (up.ate(each, "score", "treated", "age") for each in (real, federation(rows)))
    assert ours.estimate == pytest.approx(theirs.estimate)


def test_a_quick_effect_stops_and_names_the_column():
    with pytest.raises(up.DataError, match="values of 'age' lie far"):
        up.ate(federation(with_far(confounded(), 99_999)), "score", "treated", "age", quick=True)


def test_a_long_tail_or_a_dose_that_few_had_is_not_capped():
    rows = confounded()
    rows = rows.assign(lab=np.exp(rows.score / 2), dose=np.where(rows.index % 100, 0, 40 + rows.index))
    assert not up.ate(federation(rows, False), "y", "treated", "age + lab + dose").warnings


@pytest.mark.parametrize("value", [1e5, 1e7, 1e9])
@pytest.mark.parametrize("df", [4, 6])
def test_a_spline_keeps_its_knots_at_the_quantiles(value, df):
    rows = with_far(confounded(), value)
    (knots,) = up.glm(federation(rows), f"score ~ bs(age, df={df})").knots.values()
    assert knots[1:-1] == pytest.approx(rows.age.quantile(np.arange(1, df - 2) / (df - 2)).tolist(), abs=1.5)
