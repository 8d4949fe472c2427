"""Federated averaging, networks and evaluation, against pooled fits and plain loops."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.metrics import brier_score_loss, log_loss, roc_auc_score

import unpooled as up
from unpooled.cli import main
from unpooled.numerics import networks
from unpooled.simulation.clinic import ordered_events
from unpooled.simulation.designs import design_a
from unpooled.simulation.hard_cases import confounded

FORMULA = "binomial ~ age + sex + dose"


def each_row(rows):
    return up.Federation.from_frame(rows, up.EACH_ROW)


def gap(federation, formula, family="binomial", solver=None, **options):
    ours, pooled = (
        up.glm(federation, formula, family, solver=each, **options) for each in (solver or up.FedAvg(), None)
    )
    return ((ours.params - pooled.params) / pooled.bse).abs().max(), (ours.bse / pooled.bse - 1).abs().max()


@pytest.mark.parametrize(
    "file", ["pima/diabetes.csv", "heart_failure/heart_failure_clinical_records_dataset.csv"]
)
def test_patients_as_units_reach_the_pooled_fit(data, file):
    rows = pd.read_csv(data / file).drop(columns="Time", errors="ignore")
    federation, formula = each_row(rows), f"{rows.columns[-1]} ~ {' + '.join(rows.columns[:-1])}"
    assert gap(federation, formula) < (0.05, 0.01)
    full, few = (up.train(federation, formula, solver=up.FedAvg(participation=share)) for share in (1, 0.02))
    assert up.evaluate(few, federation).auc == pytest.approx(up.evaluate(full, federation).auc, abs=0.01)


@pytest.mark.parametrize("optimiser", ["nadam", "adam", "sgd"])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gaussian", {"weights": "weight"}),
        ("binomial", {"link": "probit", "cov": "robust"}),
        ("poisson", {"offset": "log(days)", "cluster": "ward"}),
        ("gamma", {}),
    ],
)
def test_every_family_converges_untuned(patients, family, options, optimiser):
    federation, solver = up.Federation.from_frame(patients, "site"), up.FedAvg(server_optimizer=optimiser)
    distance, errors = gap(federation, f"{family} ~ age * sex + stage", family, solver, **options)
    assert distance < 0.05
    assert errors < 0.01


def test_a_fit_that_has_not_converged_says_so(patients):
    with pytest.warns(up.UnpooledWarning, match="has not converged"):
        fit = up.glm(each_row(patients), FORMULA, "binomial", solver=up.FedAvg(rounds=2))
    pooled = up.glm(each_row(patients), FORMULA, "binomial")
    difference = fit.params - pooled.params
    assert fit.last_step == pytest.approx(
        np.sqrt(difference @ np.linalg.solve(pooled.cov_params(), difference)), rel=0.2
    )


@pytest.mark.parametrize("site", ["site", "ward", up.EACH_ROW])
@pytest.mark.parametrize(("steps", "clip"), [(1, 0.05), (3, None), (3, 0.05)])
def test_a_round_is_the_textbook_loop_over_units(patients, site, steps, clip):
    solver = up.FedAvg(1, local_steps=steps, clip=clip, server_optimizer="sgd", client_lr=0.5)
    model = up.train(up.Federation.from_frame(patients, site), "binomial ~ age", solver=solver)
    x = np.c_[np.ones(len(patients)), (patients.age - patients.age.mean()) / patients.age.std(ddof=0)]
    y, total = patients.binomial.to_numpy(), 0
    start = np.array([np.log(y.mean() / (1 - y.mean())), 0])
    for rows in patients.groupby(patients.index if site is up.EACH_ROW else site).indices.values():
        theta = start
        for _ in range(steps):
            theta = theta - 0.5 * (expit(x[rows] @ theta) - y[rows]) @ x[rows] / len(rows)
        update = (start - theta) / (0.5 * steps)
        total += len(rows) * update * min(1, (clip or np.inf) / np.linalg.norm(update))
    assert model.predict(patients).to_numpy() == pytest.approx(expit(x @ (start - total / len(y))))


def test_minibatches_and_masks_change_no_total(patients):
    federation = up.Federation.from_frame(patients, "ward")
    assert gap(federation, FORMULA, solver=up.FedAvg(batch_size=8))[0] < 0.25
    plain, masked = (
        up.train(federation, FORMULA, solver=up.FedAvg(2, dropout=0.3, masked=each)) for each in (False, True)
    )
    assert masked.theta == pytest.approx(plain.theta, rel=1e-9)


def test_adaptive_clipping_finds_its_quantile(patients):
    history = up.train(
        each_row(patients),
        "gaussian ~ age",
        family="gaussian",
        solver=up.FedAvg(clip="adaptive", clip_quantile=0.6, tolerance=0),
    ).history
    assert history.within[-100:].mean() == pytest.approx(0.6, abs=0.01)


@pytest.mark.parametrize(("dropout", "flagged"), [(0.3, False), ((0.2, 0.4), True)])
def test_drop_outs_tied_to_the_outcome_are_shown(patients, dropout, flagged):
    model = up.train(each_row(patients), FORMULA, solver=up.FedAvg(100, participation=0.5, dropout=dropout))
    assert any("depend on the outcome" in note for note in model.warnings) == flagged


def test_a_policy_keeps_a_round_from_describing_one_site(patients):
    federation = up.Federation.from_frame(patients, "site", policy=up.Policy())
    with pytest.raises(up.PolicyError, match="Raise participation"):
        up.train(federation, FORMULA, solver=up.FedAvg(participation=0.3))


@given(st.lists(st.integers(1, 4), min_size=2, max_size=4), st.integers(0, 100))
def test_backpropagation_matches_finite_differences(widths, seed):
    rng = np.random.default_rng(seed)
    theta = rng.normal(size=len(networks.initial(widths, rng)))
    x, slope = rng.normal(size=(5, widths[0])), rng.normal(size=(5, widths[-1]))

    def losses(theta):
        return (networks.forward(networks.layers(widths, theta), x)[-1] * slope).sum(axis=1)

    weights = networks.layers(widths, theta)
    factors = networks.backward(weights, networks.forward(weights, x), slope)
    expected = np.transpose(
        [(losses(theta + h) - losses(theta - h)) / 2e-6 for h in 1e-6 * np.eye(len(theta))]
    )
    assert networks.formed(factors) == pytest.approx(expected, abs=1e-6)
    assert networks.norms(factors) == pytest.approx(np.linalg.norm(expected, axis=1), abs=1e-6)


def curved(seed, n=3000):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(
        {"a": rng.normal(50, 10, n), "b": rng.normal(size=n), "site": rng.integers(4, size=n)}
    )
    rows["risk"] = expit(0.2 * (rows.a - 50) * rows.b)
    return rows.assign(y=1 * (rng.random(n) < rows.risk))


def test_a_network_learns_what_a_line_cannot():
    training, held = up.Federation.from_frame(curved(0), "site"), curved(1)
    line, network = (up.train(training, "y ~ a + b", model) for model in (None, up.MLP([8])))
    assert roc_auc_score(held.y, line.predict(held)) < 0.55
    assert roc_auc_score(held.y, network.predict(held)) > roc_auc_score(held.y, held.risk) - 0.015
    crossed = up.cross_validate(training, "y ~ a + b", up.MLP([8]), folds=3)
    assert crossed.auc == pytest.approx(roc_auc_score(held.y, network.predict(held)), abs=0.025)
    assert sum(crossed.calibration.n) == 3000


def test_cross_validation_does_not_reward_noise():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(200, 20))).add_prefix("x").assign(y=rng.integers(2, size=200))
    formula = "y ~ " + " + ".join(rows.columns[:-1])
    assert up.evaluate(up.train(each_row(rows), formula), each_row(rows)).auc > 0.62
    assert up.cross_validate(each_row(rows), formula).auc < 0.58


@pytest.mark.parametrize(("policy", "slack"), [(None, 1e-3), (up.Policy(), 4e-3)])
def test_evaluation_matches_scikit_learn(policy, slack):
    rows = curved(0)
    model = up.glm(up.Federation.from_frame(curved(1)), "y ~ center(a) * b", "binomial")
    ours, risks = (
        up.evaluate(model, up.Federation.from_frame(rows, "site", policy=policy)),
        model.predict(rows),
    )
    assert ours.auc == pytest.approx(roc_auc_score(rows.y, risks), abs=slack)
    assert (ours.log_loss, ours.brier) == pytest.approx(
        (log_loss(rows.y, risks), brier_score_loss(rows.y, risks))
    )
    assert ours.calibration.observed[0] == pytest.approx(
        rows.y[risks.argsort()[: ours.calibration.n[0]]].mean(), abs=0.02
    )


def test_a_recurrent_network_learns_from_order():
    pytest.importorskip("jax")
    training, held = (ordered_events(seed, 1200) for seed in (0, 1))
    kind = up.GRU("events", vocabulary=128, length=10)
    model = up.train(up.Federation.from_frame(training, "site"), "died ~ 1", kind, solver=up.FedAvg(120))
    assert roc_auc_score(held["died"], model.predict(held)) > roc_auc_score(held["died"], held["late"]) - 0.04
    private = up.train(each_row(training), "died ~ 1", kind, solver=up.FedAvg(3), privacy=up.Privacy(1.0))
    stepped = up.train(
        each_row(training[:50]), "died ~ 1", kind, solver=up.FedAvg(2, local_steps=2, clip=1.0)
    )
    assert np.isfinite([private.predict(held), stepped.predict(held)]).all()


def test_a_model_is_saved_and_loaded_whole(patients, tmp_path):
    model = up.train(
        each_row(patients),
        "binomial ~ scale(age) + stage + bs(dose, df=4)",
        up.MLP([3, 2]),
        solver=up.FedAvg(5),
    )
    model.save(path := tmp_path / "model.json")
    loaded = up.Model.load(path)
    pd.testing.assert_series_equal(loaded.predict(patients), model.predict(patients))
    assert loaded.summary() == model.summary()
    for content, message in [
        (json.dumps(json.loads(path.read_text()) | {"format": 2}), "format 2"),
        (path.read_text()[:-9], "damaged"),
    ]:
        path.write_text(content)
        with pytest.raises(up.StorageError, match=message):
            up.Model.load(path)


def test_the_commands_train_save_and_evaluate(patients, tmp_path, capsys):
    patients.to_csv(file := str(tmp_path / "all.csv"))
    train = ["train", file, "--each-row", "--formula", FORMULA, "--hidden", "4", "--rounds", "20"]
    assert main([*train, "--out", str(tmp_path / "model.json")]) == 0
    assert main([*train, "--out", str(tmp_path / "model.json")]) == 2
    assert main([*train, "--folds", "3"]) == 0
    assert "Over 3 folds" in capsys.readouterr().out
    assert main(["evaluate", file, "--model", str(tmp_path / "model.json"), "--json"]) == 0
    expected = up.evaluate(
        up.train(each_row(patients), FORMULA, up.MLP([4]), solver=up.FedAvg(20)), each_row(patients)
    )
    assert json.loads(capsys.readouterr().out)["auc"] == pytest.approx(expected.auc)


def test_fedavg_trains_an_effect_s_models():
    study = confounded(0, shift=0)
    arguments = (up.Federation.from_frame(study.rows, "site"), "y", "treated", study.covariates)
    ours, newton = (up.ate(*arguments, weights="membership", solver=each) for each in (up.FedAvg(), None))
    assert (ours.estimate, ours.std_error) == pytest.approx((newton.estimate, newton.std_error), rel=2e-3)
    assert not ours.warnings


@pytest.mark.parametrize(
    "options", [{"weights": "neural"}, {"weights": "membership", "outcome_model": "neural"}]
)
def test_either_network_removes_the_bias_of_linear_models(options):
    study = design_a("none", seed=0, n=6000)
    arguments = (up.Federation.from_frame(study.rows, "site"), "y", "treated", study.covariates)
    truth = (study.rows["mu1"] - study.rows["mu0"]).mean()
    linear, neural = (
        up.ate(*arguments, site_effects="none", **each) for each in ({"weights": "membership"}, options)
    )
    assert abs(neural.estimate - truth) < 2 * neural.std_error < 0.5 < abs(linear.estimate - truth)


@pytest.mark.parametrize(
    "options",
    [
        {"rounds": 0},
        {"participation": 2},
        {"clip": "auto"},
        {"dropout": 1},
        {"server_optimizer": "lion"},
        {"l2": -1},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(up.InputError, match=next(iter(options))):
        up.FedAvg(**options)
