"""One suite for every transport: the same rows, policy and call give the same result."""

import signal
import subprocess
import sys
import threading

import numpy as np
import pandas as pd
import pytest

import unpooled as up
from tests.deployments import NVFLARE, by_site
from unpooled.study.rehearsal import Rehearsal

SIZES = {"lyon": 900, "oslo": 700, "rome": 500, "tiny": 4}


def cohort():
    """Rome has controls only, Lyon has no stage IV, and the tiny site may say nothing of itself."""
    rng = np.random.default_rng(5)
    site = np.repeat(list(SIZES), list(SIZES.values()))
    n = len(site)
    rows = pd.DataFrame(
        {
            "site": site,
            "age": rng.normal(60 + 3 * (site == "oslo"), 10),
            "dose": rng.gamma(4, 1, n),
            "sex": rng.choice(["F", "M"], n),
            "stage": np.where(site == "lyon", rng.choice(["I", "II"], n), rng.choice(["I", "II", "IV"], n)),
            "ward": np.char.add(site, rng.integers(12, size=n).astype(str)),
        }
    )
    signal = 0.03 * (rows.age - 60) + 0.3 * (rows.sex == "M")
    w = 1 * ((rng.random(n) < 1 / (1 + np.exp(-signal))) & (site != "rome"))
    rows = rows.assign(w=w, y=signal + w + 0.8 * (site == "rome") + rng.normal(size=n))
    rows.loc[rng.random(n) < 0.03, "dose"] = np.nan
    return rows.assign(died=1 * (rows.y > 1), cost=1e9 * np.exp(rows.y / 3), level=1e-9 * rows.age)


ROWS, LARGE = cohort(), "SITE in ['lyon', 'oslo']"
SOLVER = up.FedAvg(rounds=12, participation=0.9, local_steps=2, batch_size=200, clip="adaptive")
CALLS = {
    "linear": lambda f: up.glm(f, "y ~ scale(age) * sex + stage + bs(dose, df=4) + poly(level, 2)"),
    "logistic": lambda f: up.glm(f, "died ~ age + stage", "binomial", cov="robust", where="age > 45"),
    "clusters": lambda f: up.glm(f, "died ~ age + SITE", "poisson", cluster="ward", where="SITE != 'tiny'"),
    "firth": lambda f: up.glm(f, "died ~ age + sex", "binomial", firth=True),
    "huge units": lambda f: up.glm(f, "cost ~ age", "gamma", link="identity", weights="dose"),
    "tiny units": lambda f: up.glm(f, "I(y / 1e6) ~ level", cov="robust"),
    "overflowing steps": lambda f: up.glm(f, "exp(y) ~ age + w", "gamma"),
    "quick glm": lambda f: up.glm(f, "died ~ age + stage", "binomial", quick=True),
    "default effect": lambda f: up.ate(f, "y", "w", "age + dose + sex"),
    "continuous": lambda f: up.ate(f, "cost", "w", "level + dose", measure="ratio"),
    "mixture": lambda f: up.ate(f, "died", "w", "age + dose", weights="mixture", estimand="att"),
    "g-formula": lambda f: up.ate(f, "y", "w", "age + stage", estimator="gformula", where=LARGE),
    "known": lambda f: up.ate(f, "y", "w", "age", propensity=0.5, where=LARGE),
    "meta": lambda f: up.ate(f, "y", "w", "age", strategy="meta-random", where=LARGE),
    "averaged glm": lambda f: up.glm(f, "died ~ age + sex", "binomial", solver=SOLVER),
    "network": lambda f: up.evaluate(up.train(f, "died ~ age + dose", up.MLP([3]), solver=SOLVER), f),
    "folds": lambda f: up.cross_validate(f, "died ~ age", folds=2, solver=up.FedAvg(rounds=5)),
    "neural effect": lambda f: up.ate(
        f, "y", "w", "age", weights="neural", outcome_model="neural", solver=up.FedAvg(rounds=10)
    ),
    "imputed glm": lambda f: up.glm(
        f, "died ~ age + dose + sex", "binomial", missing="impute", imputations=2
    ),
    "imputed effect": lambda f: up.ate(f, "y", "w", "age + dose", missing="impute", imputations=2),
    "trees": lambda f: up.ate(
        f, "y", "w", "age", propensity_model="forest", outcome_model="boosting", folds=2
    ),
    "target": lambda f: up.ate(
        f, "dose", "w", "age", target="oslo", missing_outcomes="weight", cluster="ward"
    ),
    "closer looks": lambda f: up.ate(
        f, "died", "w", "age", subgroups="sex", modifiers="age", sensitivity={"negative_controls": ["dose"]}
    ),
    "ordinal": lambda f: up.glm(
        f, "cut(y, [-1, 0, 1]) ~ age + dose", "ordinal", cluster="ward", missing="impute", imputations=2
    ),
    "three arms": lambda f: up.ate(
        f, "y", "stage", "age", control="I", subgroups="sex", where="SITE != 'lyon'"
    ),
    "quick effect": lambda f: up.ate(f, "y", "w", "age + dose", quick=True),
}
REFUSALS = {
    "one small site": (up.PolicyError, "'tiny'", lambda f: up.glm(f, "y ~ age", where="SITE == 'tiny'")),
    "column": (up.UnpooledError, "Did you mean 'age'", lambda f: up.glm(f, "y ~ agee")),
    "values": (up.DataError, "between 0 and 1", lambda f: up.glm(f, "y ~ age", "binomial")),
    "separation": (up.SeparationError, "separation", lambda f: up.glm(f, "died ~ I(y > 1)", "binomial")),
}


def reference():
    return up.Federation.from_frame(ROWS, "site", policy=up.Policy())


def flat(value, path=""):
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {name: each for key, part in items for name, each in flat(part, f"{path}/{key}").items()}
    return {path: value}


def assert_same(ours, theirs):
    ours, theirs = (each.to_dict() | {"bytes_sent": 0, "largest_reply": 0} for each in (ours, theirs))
    ours["warnings"] = [note for note in ours["warnings"] if "masks" not in note]
    # P-values far in a tail magnify the last digits of their statistic.
    assert flat(ours) == {
        name: pytest.approx(value, rel=1e-9, abs=1e-11 if name.endswith(("p_value", "last_step")) else 0)
        if isinstance(value, float)
        else value
        for name, value in flat(theirs).items()
    }


@pytest.fixture(scope="module", params=["local", "folder", NVFLARE])
def deployment(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "local":
        for name, rows in by_site(ROWS).items():
            rows.write_csv(folder / f"{name}.csv")
        yield None, up.Federation.from_files(sorted(folder.glob("*.csv")), policy=up.Policy())
        return
    with Rehearsal(folder, by_site(ROWS), request.param) as sites, up.connect(sites.federation) as federation:
        yield sites, federation


@pytest.mark.parametrize("name", CALLS)
def test_results_equal_those_in_process(deployment, name):
    assert_same(CALLS[name](deployment[1]), CALLS[name](reference()))


@pytest.mark.parametrize("model", ["central", "distributed", "local"])
def test_private_results_differ_only_by_their_noise(deployment, model):
    privacy = up.Privacy(50, bounds={"age": (18, 100), "y": (-6, 8)}, levels={"sex": ["F", "M"]}, model=model)
    for analysis in (
        lambda f: up.ate(f, "y", "w", "age + sex", privacy=privacy),
        lambda f: up.mean(f, "age", where="SITE != 'rome'", privacy=privacy),
    ):
        ours, theirs = analysis(deployment[1]), analysis(reference())
        assert 0 < abs(ours.estimate - theirs.estimate) < 2 * theirs.std_error
        assert ours.privacy.epsilon == pytest.approx(theirs.privacy.epsilon)


@pytest.mark.parametrize("name", REFUSALS)
def test_refusals_name_their_cause(deployment, name):
    error, message, call = REFUSALS[name]
    with pytest.raises(error, match=message):
        call(deployment[1])


@pytest.fixture
def sites(deployment):
    return deployment[0] or pytest.skip("In one process there is no party to kill.")


def test_a_killed_coordinator_resumes(sites):
    script = (
        "import os, sys, threading, unpooled as up\n"
        "def kill(number):\n"
        "    if number == 3: threading.Timer(0.01, os.kill, (os.getpid(), 9)).start()\n"
        "with up.progress(kill): up.ate(up.connect(sys.argv[1]), 'died', 'w', 'age + sex')"
    )
    assert subprocess.run([sys.executable, "-c", script, sites.federation]).returncode == -signal.SIGKILL
    with sites.folders["lyon"].log() as log, up.connect(sites.federation) as federation:
        run = log.latest("answered").run
        ours = up.ate(federation, "died", "w", "age + sex")
        assert (log.latest("answered").run, log.latest("answered").round) == (run, ours.rounds)
    assert_same(ours, up.ate(reference(), "died", "w", "age + sex"))


def test_a_site_killed_mid_round_rejoins(sites, deployment):
    restart = threading.Timer(0.01, lambda: (sites.kill("oslo"), sites.start("oslo")))
    with up.progress(lambda number: number == 3 and restart.start()):
        ours = up.ate(deployment[1], "died", "w", "age + dose")
    restart.join()
    assert_same(ours, up.ate(reference(), "died", "w", "age + dose"))
