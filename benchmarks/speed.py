"""Federated fits beside the fastest libraries on the pooled rows, through Python and the command line.

python benchmarks/speed.py [PART OF A CASE'S NAME]
"""

import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm
from glum import GeneralizedLinearRegressor
from scipy.special import expit
from sklearn.linear_model import LinearRegression, LogisticRegression

import unpooled as up

CASES = {  # rows, numbers, levels of one category, sites
    "small": (2_000, 8, 0, 3),
    "medium": (100_000, 20, 0, 10),
    "large": (1_000_000, 50, 0, 10),
    "many sites": (200_000, 10, 0, 2_000),
    "many levels": (200_000, 10, 200, 10),
}
PEER_SCRIPT = """
import sys, pandas as pd
from sklearn.linear_model import LogisticRegression
rows = pd.read_csv(sys.argv[1])
x = pd.get_dummies(rows.drop(columns=["site", "y", "w"]), drop_first=True)
print(LogisticRegression(C=float("inf"), solver="newton-cholesky", tol=1e-8).fit(x, rows.w).coef_)
"""


def simulate(n, numbers, levels, sites):
    rng = np.random.default_rng(n)
    site = np.sort(rng.integers(sites, size=n))
    x = rng.normal(size=(n, numbers)) + rng.normal(size=(n, 1)) + rng.normal(0, 0.2, (sites, numbers))[site]
    signal = x @ rng.normal(0, 0.7 / np.sqrt(numbers), numbers)
    rows = pd.DataFrame(x.round(4)).add_prefix("x")
    if levels:
        rows["ward"] = pd.Categorical(np.char.add("w", rng.integers(levels, size=n).astype(str)))
    w = 1 * (rng.random(n) < expit(signal - 0.5))
    return rows.assign(site=site, w=w, y=(signal + w + rng.normal(size=n)).round(4)), list(rows)


def seconds(work, budget=3.0):
    """The best of up to five runs."""
    times = []
    while len(times) < 5 and sum(times) < budget:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def logistic(x, y):
    return LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-8).fit(x, y)


def pooled_aipw(x, w, y):
    """One propensity model, no checks, and the plug-in error: the least that a pooled analysis could do."""
    e = logistic(x, w).predict_proba(x)[:, 1]
    mu0, mu1 = (LinearRegression().fit(x[w == arm], y[w == arm]).predict(x) for arm in (0, 1))
    scores = mu1 - mu0 + w * (y - mu1) / e - (1 - w) * (y - mu0) / (1 - e)
    return scores.mean(), scores.std() / np.sqrt(len(y))


def contenders(rows, names, path):
    formula = "w ~ " + " + ".join(names)
    x = pd.get_dummies(rows[names], drop_first=True).to_numpy(float)
    w, y = rows.w.to_numpy(), rows.y.to_numpy()
    federation = partial(up.Federation.from_frame, rows, "site")
    run = partial(subprocess.run, check=True, capture_output=True)
    command = [Path(sys.executable).with_name("unpooled"), "glm", path, "--site", "site"]
    glum = GeneralizedLinearRegressor(family="binomial", alpha=0, gradient_tol=1e-8, drop_first=True)
    return {
        "glm": lambda: up.glm(federation(), formula, "binomial"),
        "scikit-learn": lambda: logistic(x, w),
        "glum": lambda: glum.fit(rows[names], w),
        "statsmodels": lambda: sm.GLM(w, sm.add_constant(x), sm.families.Binomial()).fit(),
        "ate": lambda: up.ate(federation(), "y", "w", names),
        "pooled AIPW": lambda: pooled_aipw(x, w, y),
        "glm command": lambda: run([*command, "--formula", formula, "--family", "binomial"]),
        "scikit-learn script": lambda: run([sys.executable, "-c", PEER_SCRIPT, path]),
    }


def main(part=""):
    warnings.simplefilter("ignore")
    for place, name in enumerate(name for name in CASES if part in name):
        rows, names = simulate(*CASES[name])
        with tempfile.TemporaryDirectory() as folder:
            rows.to_csv(path := Path(folder, "rows.csv"), index=False)
            times = {label: seconds(work) for label, work in contenders(rows, names, path).items()}
        if not place:
            print("| Case |", " | ".join(times), "|\n" + "|---" * (len(times) + 1) + "|")
        print(f"| {name} |", " | ".join(f"{each:.3g}" for each in times.values()), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
