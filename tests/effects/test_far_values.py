"""One far value of a confounder leaves an effect, and a spline's knots, as they would be without it."""

import numpy as np
import pytest

import unpooled as up
from tests.deployments import Bench
from tests.effects.test_site_adjustment import federation, study
from tests.pooled import Pooled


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
        lambda sites: up.ate(sites, "score", "treated", "scale(age) + I(age**2)"),
        lambda sites: up.ate(sites, "score", "treated", "age", quick=True),
        lambda sites: up.trial_ate(sites, "score", "treated", "age"),
        lambda sites: up.survival_effect(sites, "days", "died", "treated", "age"),
    ]
    for call in calls:
        clean, ours = (call(federation(each, policy)) for each in (rows, with_far(rows, value, treated)))
        assert ours.estimate == pytest.approx(clean.estimate, abs=0.75 * clean.std_error)
        assert ours.std_error < 2 * clean.std_error and ours.rounds <= clean.rounds + 5
        assert any("age" in note and "lie far" in note for note in ours.warnings)


def test_real_sites_do_as_a_rehearsal_does(tmp_path):
    rows = with_far(confounded(), 99_999)
    with Bench(tmp_path, rows).connected() as real:
        ours, theirs = (up.ate(each, "score", "treated", "age") for each in (real, federation(rows)))
    assert ours.estimate == pytest.approx(theirs.estimate)


@pytest.mark.parametrize("gaps", [False, True])
def test_a_code_in_a_few_rows_does_no_harm_and_in_many_stops(gaps):
    rows, draws = confounded(), np.random.default_rng(1).random((2, 1800))
    rows = rows.assign(age=rows.age.mask(gaps & (draws[0] < 0.25)))
    options = {"missing": "impute", "imputations": 5} if gaps else {}

    def effect(share):
        coded = rows.assign(age=rows.age.mask(draws[1] < share, 999))
        return up.ate(federation(coded), "score", "treated", "age", **options)

    clean = effect(0)
    assert effect(0.003).estimate == pytest.approx(clean.estimate, abs=clean.std_error)
    with pytest.raises(up.DataError, match="'age' repeats a value far from all its others at site"):
        effect(0.04)


def test_a_group_of_patients_far_from_the_rest_is_adjusted_for():
    rows, rng = confounded(), np.random.default_rng(2)
    group = rng.random(1800) < np.where(rows.treated, 0.09, 0.03)
    dose = np.where(group, rng.uniform(400, 500, 1800), rng.uniform(1, 5, 1800))
    ours = up.ate(
        federation(rows.assign(dose=dose, score=rows.score + dose / 30)), "score", "treated", "age + dose"
    )
    clean = up.ate(federation(rows), "score", "treated", "age")
    assert ours.estimate == pytest.approx(clean.estimate, abs=clean.std_error) and not ours.warnings


def test_no_total_holds_a_far_value(tmp_path):
    totals = []
    for value in (999, 4127):
        (place := tmp_path / str(value)).mkdir()
        bench = Bench(place, with_far(confounded(), value))
        with bench.connected() as real:
            up.ate(real, "score", "treated", "age")
        with bench.folders["s0"].log() as log:
            totals.append([entry.sums for entry in log.verified() if entry.sums])
    assert totals[0] == totals[1] != []


def test_a_plain_model_takes_values_as_recorded():
    rows = with_far(confounded(), 999, treated=1).assign(y=lambda rows: rows.score)
    options = {"propensity_model": "logistic", "site_effects": "adjust", "estimator": "ipw"}
    ours = up.ate(federation(rows, False), "y", "treated", "age", **options)
    assert ours.estimate == pytest.approx(
        Pooled(rows.query("age < 999"), ["age"], "own", "ipw").estimate, abs=0.01
    )
    assert not ours.warnings


def test_a_long_tail_or_a_dose_that_few_had_is_left_alone():
    rows = confounded()
    rows = rows.assign(lab=np.exp(rows.score / 2), dose=np.where(rows.index % 100, 0, 40 + rows.index))
    assert not up.ate(federation(rows, False), "y", "treated", "age + lab + dose").warnings


@pytest.mark.parametrize("value", [1e5, 1e7, 1e9])
@pytest.mark.parametrize("df", [4, 6])
def test_a_spline_keeps_its_knots_at_the_quantiles(value, df):
    rows = with_far(confounded(), value)
    (knots,) = up.glm(federation(rows), f"score ~ bs(age, df={df})").knots.values()
    assert knots[1:-1] == pytest.approx(rows.age.quantile(np.arange(1, df - 2) / (df - 2)).tolist(), abs=1.5)
