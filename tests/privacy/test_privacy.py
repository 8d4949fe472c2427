"""Differential privacy: its arithmetic, an audit of each mechanism, and the intervals."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

import unpooled as up
from unpooled.cli import main
from unpooled.privacy import accounting, noise
from unpooled.queries.private import Private
from unpooled.simulation import clinic
from unpooled.simulation.clinic import BOUNDS, SLOPES
from unpooled.simulation.designs import design_b
from unpooled.site.answering import Answerer

PUBLIC = {
    "bounds": {"age": (18, 100), "dose": (0, 15), "gaussian": (0, 10), "poisson": (0, 20)},
    "levels": {"sex": ["M", "F"]},
}
FORMULA = "binomial ~ age + sex + log(dose + 1)"


def federation(rows, site="site"):
    return up.Federation.from_frame(rows, site)


def test_calibration_is_the_gaussian_mechanism_s():
    mu = accounting.calibrate(1.0, 1e-5)
    assert 1 / mu == pytest.approx(3.7306, rel=2e-3)  # Balle and Wang's figure
    delta = integrate.quad(
        lambda x: max(stats.norm.pdf(x - mu) - np.e * stats.norm.pdf(x), 0),
        0,
        12,
        epsabs=1e-13,
        points=[1 / mu + mu / 2],
    )[0]
    assert 0.97e-5 < delta <= 1e-5


@given(st.floats(0.01, 100), st.floats(1e-12, 1e-3))
def test_epsilon_and_mu_convert_both_ways(epsilon, delta):
    assert accounting.epsilon_of(accounting.calibrate(epsilon, delta), delta) == pytest.approx(epsilon)


@pytest.mark.parametrize("sigma", [0.6, 3.0, 2.0**26])
def test_the_sampler_matches_opendp_s(sigma):
    dp = pytest.importorskip("opendp.prelude")
    dp.enable_features("contrib")
    space = dp.vector_domain(dp.atom_domain(T="i64")), dp.l2_distance(T="i64")
    theirs, ours = (
        np.array(dp.m.make_gaussian(*space, sigma)([0] * 40_000)),
        noise.discrete_gaussian(sigma, 40_000),
    )
    edges = sigma * np.array([-2.6, -2, -1.3, -0.7, -0.1, 0.1, 0.7, 1.3, 2, 2.6])
    table = np.array([np.bincount(np.searchsorted(edges, each), minlength=11) for each in (ours, theirs)])
    assert stats.chi2_contingency(table[:, table.sum(axis=0) > 0]).pvalue > 1e-6
    assert ours.std() == pytest.approx(theirs.std(), rel=0.03)


ANALYSES = {
    "logistic": lambda f, p: up.glm(f, FORMULA, "binomial", cov="robust", privacy=p),
    "linear": lambda f, p: up.glm(f, "gaussian ~ age * sex", privacy=p, solver=up.FedAvg(3)),
    "poisson": lambda f, p: up.glm(f, "poisson ~ age", "poisson", offset="log(days)", privacy=p),
    "effect": lambda f, p: up.ate(f, "gaussian", "treated", "age + sex", estimand="att", privacy=p),
    "trial": lambda f, p: up.ate(f, "binomial", "treated", "age", propensity=0.5, measure="ratio", privacy=p),
    "network": lambda f, p: up.train(
        f, FORMULA, up.MLP([3]), solver=up.FedAvg(4, clip="adaptive"), privacy=p
    ),
    "evaluation": lambda f, p: up.evaluate(up.glm(CLEAN, FORMULA, "binomial"), f, privacy=p),
    "count": lambda f, p: up.count(f, where="stage == 'II' and age > 50", privacy=p),
    "mean": lambda f, p: up.mean(f, "age", privacy=p),
    "histogram": lambda f, p: up.histogram(f, "dose", privacy=p),
}
WORST_ROWS = [
    {
        "age": 1e30,
        "dose": 1e30,
        "gaussian": -1e30,
        "poisson": 1e9,
        "days": 1e-30,
        "binomial": 1,
        "treated": 1,
    },
    {"age": -np.inf, "dose": 0, "gaussian": np.inf, "days": 1e30, "stage": "II"},
    {"age": "old", "sex": "m", "stage": "ii", "binomial": 7, "treated": "maybe", "days": -1},
]


@pytest.fixture(autouse=True)
def clean(patients):
    global CLEAN
    CLEAN = federation(patients)


def asked_by(analysis, rows, privacy, monkeypatch):
    """Each private query of a run, with its scope."""
    asked, answer = [], Answerer.answer_round

    def spy(self, number, queries):
        asked.extend((self._scope, query) for query in queries)
        return answer(self, number, queries)

    with monkeypatch.context() as patch:
        patch.setattr(Answerer, "answer_round", spy)
        result = analysis(federation(rows), privacy)
    return result, [(scope, query) for scope, query in asked if scope.privacy]


@pytest.mark.parametrize("unit", ["row", "ward"])
@pytest.mark.parametrize("name", ANALYSES)
def test_no_unit_moves_any_sum_past_its_clip_and_all_is_charged(patients, monkeypatch, name, unit):
    privacy = up.Privacy(8.0, **PUBLIC, unit=unit, rows_per_unit=1 if unit == "row" else 20)
    result, asked = asked_by(ANALYSES[name], patients, privacy, monkeypatch)
    assert all(isinstance(query, Private) for _, query in asked)
    spent = accounting.epsilon_of(np.sqrt(sum(query.mu**2 for _, query in asked)), privacy.delta)
    assert result.privacy.epsilon == pytest.approx(spent)
    assert 7.8 < result.privacy.epsilon <= 8
    assert "differentially private" in result.summary()

    monkeypatch.setattr(noise, "discrete_gaussian", lambda sigma, count: np.zeros(count))

    def sums(rows):
        sites = Answerer(federation(rows)._transport.table, None, asked[0][0])
        return [sites.answer_round(1, [query])[0] / query.clip for _, query in asked]

    without = sums(patients)
    for worst in WORST_ROWS:
        extra = patients[: 1 if unit == "row" else 50].assign(**worst, ward="new", site="lyon")
        moved = [
            np.linalg.norm(a - b) for a, b in zip(sums(pd.concat([patients, extra])), without, strict=True)
        ]
        assert max(moved) <= 1 + 1e-5


def empirical_epsilon(without, with_, delta):
    """A lower bound at 99% confidence. Half of the draws choose a threshold, and the rest try it."""

    def bounds(a, b, thresholds):
        false, true = ((each[:, None] > thresholds).sum(axis=0) for each in (a, b))
        high, low = (
            stats.beta.ppf(0.995, false + 1, np.maximum(len(a) - false, 1)),
            stats.beta.ppf(0.005, np.maximum(true, 1), len(b) - true + 1),
        )
        return np.log(np.maximum(low - delta, 1e-12) / high)

    thresholds = np.quantile(without[::2], [0.5, 0.8, 0.9, 0.97, 0.99, 0.999])
    best = thresholds[[bounds(without[::2], with_[::2], thresholds).argmax()]]
    return bounds(without[1::2], with_[1::2], best)[0]


@pytest.mark.parametrize("cut", [1, 30])
@pytest.mark.parametrize("model", ["central", "distributed", "local"])
@pytest.mark.parametrize("name", ["count", "histogram", "logistic", "effect", "network"])
def test_an_audit_finds_no_more_than_the_stated_epsilon_unless_the_noise_is_cut(
    patients, monkeypatch, name, model, cut
):
    """The run's releases are repeated on two neighbours, and judged by their likelihood ratio."""
    privacy, rows = up.Privacy(1.0, 1e-5, **PUBLIC, model=model), patients[:60]
    _, asked = asked_by(ANALYSES[name], patients, privacy, monkeypatch)
    neighbours = [rows, pd.concat([rows, rows[:1].assign(**WORST_ROWS[0], stage="II")])]
    runs, sampler, releases = 1500, noise.discrete_gaussian, []
    for each in neighbours:
        sites, drawn = Answerer(federation(each)._transport.table, None, asked[0][0]), []
        # All of a release's repeats at once: the sum is tiled before the real mechanism adds its noise.
        real = noise.noised
        with monkeypatch.context() as patch:
            patch.setattr(noise, "discrete_gaussian", lambda sigma, count: sampler(sigma / cut, count))
            for _, query in asked:
                patch.setattr(
                    noise, "noised", lambda total, *rest, real=real: real(np.tile(total, runs), *rest)
                )
                (total,) = sites.answer_round(1, [query])
                patch.setattr(noise, "noised", real)
                drawn.append(query.finish(total).reshape(runs, -1) * query.mu / query.clip)
        releases.append(np.hstack(drawn))
    direction = releases[1][:500].mean(axis=0) - releases[0][:500].mean(axis=0)
    found = empirical_epsilon(*(each[500:] @ direction for each in releases), privacy.delta)
    assert (found > privacy.epsilon) == (cut > 1)


@pytest.mark.parametrize(
    ("model", "honest", "surplus"),
    [("central", None, 1), ("distributed", None, 1.5), ("distributed", 3, 1), ("local", None, 3)],
)
def test_noise_is_sized_for_the_fewest_honest_sites(patients, model, honest, surplus):
    privacy = up.Privacy(1.0, 1e-5, model=model, honest=honest)
    counts = [up.count(CLEAN, privacy=privacy) for _ in range(500)]
    assert counts[0].std_error == pytest.approx(3.7306 * surplus**0.5, rel=3e-3)
    assert np.std([each.estimate - 900 for each in counts]) == pytest.approx(counts[0].std_error, rel=0.1)
    assert (counts[0].privacy.local_epsilon or 0) >= (1.4 if model == "distributed" else 0)


def test_too_few_survivors_stop_the_run(patients):
    def train(honest):
        privacy = up.Privacy(1.0, **PUBLIC, honest=honest)
        return up.train(
            federation(patients, up.EACH_ROW), FORMULA, solver=up.FedAvg(5, dropout=0.3), privacy=privacy
        )

    assert train(540).privacy.honest == 540
    with pytest.raises(up.TransportError, match="needs the noise of 810"):
        train(None)


@pytest.mark.parametrize(
    ("family", "options"), [("binomial", {}), ("gaussian", {"penalty": 0.1}), ("poisson", {"cov": "robust"})]
)
def test_with_a_vast_epsilon_a_regression_is_the_open_one(family, options, patients):
    formula = f"{family} ~ age + sex + log(dose + 1)"
    private, free = (
        up.glm(CLEAN, formula, family, privacy=each, **options) for each in (up.Privacy(1e5, **PUBLIC), None)
    )
    assert ((private.params - free.params) / free.bse).abs().max() < 0.15
    assert private.bse.tolist() == pytest.approx(free.bse.tolist(), rel=0.08)


def test_with_a_vast_epsilon_other_figures_are_the_open_ones(patients):
    privacy, model = up.Privacy(1e5, **PUBLIC), up.glm(CLEAN, "I(gaussian > 5) ~ gaussian:dose", "binomial")
    assert up.mean(CLEAN, "age", privacy=privacy).conf_int() == pytest.approx(
        stats.norm.interval(0.95, patients.age.mean(), patients.age.sem()), rel=1e-3
    )
    assert (
        up.histogram(CLEAN, "sex", privacy=privacy).table.estimate.round().to_dict()
        == patients.sex.value_counts().to_dict()
    )
    assert up.histogram(CLEAN, "age", bins=[0, 50, 200], privacy=privacy).table.estimate[
        "0 to 50"
    ] == pytest.approx((patients.age < 50).sum(), abs=0.1)
    assert up.evaluate(model, CLEAN, privacy=privacy).auc == pytest.approx(
        up.evaluate(model, CLEAN).auc, abs=0.03
    )
    private, free = (
        up.ate(CLEAN, "gaussian", "treated", "age + sex", weights="shared", privacy=each)
        for each in (privacy, None)
    )
    assert private.conf_int() == pytest.approx(free.conf_int(), abs=0.01)


@pytest.mark.parametrize("n", [500, 10_000])
def test_intervals_cover(n):
    privacy, covered, widths = up.Privacy(1.0, 1e-5, BOUNDS), [], []
    for seed in range(60):
        study = clinic(seed, n, 4)
        fit = up.glm(
            sites := federation(study.rows), "event ~ age + male + bmi + sbp", "binomial", privacy=privacy
        )
        low, high = up.ate(sites, "y", "treated", study.covariates, privacy=privacy).conf_int()
        covered.append(
            [((fit.params[1:] - SLOPES[:4]).abs() < 1.96 * fit.bse[1:]).mean(), low < study.effect < high]
        )
        widths.append(fit.bse / up.glm(sites, fit.formula, "binomial").bse)
    assert np.mean(covered, axis=0).min() >= 0.88
    assert n < 10_000 or np.median(widths, axis=0).max() < 1.3


@pytest.mark.parametrize("column", ["rare", "I(rare * dose)", "I(grade == 2)"])
def test_a_mostly_constant_column_is_estimated_and_adjusted_for(column):
    rng, n = np.random.default_rng(0), 20_000
    rows = pd.DataFrame(
        {"site": rng.integers(5, size=n), "age": rng.normal(60, 10, n), "rare": 1 * (rng.random(n) < 0.05)}
    )
    rows = rows.assign(
        dose=rng.uniform(1, 3, n), grade=1 + rows.rare, w=rng.random(n) < 0.4 + 0.4 * rows.rare
    )
    sites = federation(rows.assign(y=rng.random(n) < 0.2 + 0.3 * rows.rare))
    privacy = up.Privacy(1.0, 1e-5, {"age": (18, 100), "rare": (0, 1), "dose": (0, 5), "grade": (1, 4)})
    private, free = (
        up.glm(sites, f"y ~ age + {column}", "binomial", privacy=each) for each in (privacy, None)
    )
    assert abs(private.params[column] - free.params[column]) < 3 * private.bse[column] < 6 * free.bse[column]
    effect = up.ate(sites, "y", "w", f"age + {column}", privacy=privacy)
    assert abs(effect.estimate) < 3 * effect.std_error < 0.04


def test_conditions_and_binary_outcomes_see_values_before_they_are_cut(patients):
    privacy = up.Privacy(1e5, bounds={"age": (60, 100), "grade": (0, 1)})
    assert up.count(CLEAN, where="age >= 60", privacy=privacy).n == (patients.age >= 60).sum()
    with pytest.raises(up.DataError, match="can't be used"):
        up.glm(CLEAN, "grade ~ age", "binomial", privacy=privacy)


@pytest.mark.parametrize("odd", [{"flag": "unknown"}, {"id": "X9"}])
def test_one_odd_row_changes_how_no_other_is_read(odd):
    rows = pd.DataFrame(
        {"flag": [True, False] * 100, "id": [*map(str, range(100)), *(f"0{i}" for i in range(100))]}
    )
    privacy = up.Privacy(1e5, levels={"flag": [False, True]}, unit="id")
    for each in (rows, pd.concat([rows, rows[:1].assign(**odd)])):
        assert up.count(federation(each, None), where="flag == 'True'", privacy=privacy).n in (50, 51)


def test_a_private_model_of_pima_discriminates(data):
    from sklearn.metrics import roc_auc_score

    rows = pd.read_csv(data / "pima" / "diabetes.csv")
    ranges = [(0, 20), (0, 250), (0, 140), (0, 100), (0, 900), (0, 70), (0, 2.5), (21, 90)]
    privacy, aucs = up.Privacy(0.736, 1e-5, dict(zip(rows.columns, ranges, strict=False))), []
    for seed in range(5):
        for _, held in rows.groupby(np.random.default_rng(seed).permutation(len(rows)) % 10):
            model = up.train(
                federation(rows.drop(held.index), up.EACH_ROW),
                "Outcome ~ " + " + ".join(rows.columns[:-1]),
                privacy=privacy,
            )
            aucs.append(roc_auc_score(held.Outcome, model.predict(held)))
    assert np.mean(aucs) >= 0.81


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: up.glm(CLEAN, "gaussian ~ days", privacy=p), "'days' needs public values"),
        (lambda p: up.glm(CLEAN, "gaussian ~ scale(age)", privacy=p), "would need the rows"),
        (
            lambda p: up.glm(CLEAN, FORMULA, "binomial", firth=True, privacy=p),
            "firth can't be made private",
        ),
        (lambda p: up.glm(CLEAN, "gaussian ~ age", cluster="ward", privacy=p), "'cluster' can't be"),
        (
            lambda p: up.ate(CLEAN, "binomial", "treated", "age", strategy="meta", privacy=p),
            "strategy='meta' can't be",
        ),
        (lambda p: up.ate(CLEAN, "gamma", "treated", "age", privacy=p), "not 0/1 and has no bounds"),
        (lambda p: up.train(CLEAN, FORMULA, solver=up.FedAvg(local_steps=2), privacy=p), "local_steps"),
        (lambda p: up.glm(CLEAN, "gaussian ~ age", privacy=1.0), "must be a Privacy"),
        (lambda p: up.Privacy(1.0, bounds={"age": (100, 18)}), "in order"),
        (lambda p: up.Privacy(0), "epsilon must be"),
    ],
)
def test_what_cannot_be_private_is_refused(call, message):
    with pytest.raises(up.UnpooledError, match=message):
        call(up.Privacy(5.0, **PUBLIC))


def test_a_private_effect_without_overlap_is_refused():
    rows = design_b("good", 0, 20_000).rows
    with pytest.raises(up.OverlapError, match="can't support the ATE"):
        up.ate(
            federation(rows),
            "I(y > 5)",
            "I(x1 > 1)",
            "x2",
            privacy=up.Privacy(1.0, bounds={"x2": (-5, 7)}),
            where="x1 - x2 < 0.2 and x2 - x1 < 0.2",
        )


def test_the_command_line_is_private_or_refuses(patients, tmp_path, capsys):
    patients.to_csv(file := str(tmp_path / "all.csv"))
    public = ["--bounds", "age=18,100", "--levels", "sex=F,M", "--json"]
    glm = [
        "glm",
        file,
        "--site",
        "site",
        "--formula",
        "binomial ~ age + sex",
        "--family",
        "binomial",
        *public,
    ]
    assert main(glm) == 2
    assert "need --epsilon" in capsys.readouterr().err
    for command in (glm, ["release", "histogram", file, "--column", "sex", *public]):
        assert main([*command, "--epsilon", "0.5", "--delta", "1e-5"]) == 0
        assert json.loads(capsys.readouterr().out)["privacy"]["epsilon"] == pytest.approx(0.5)
