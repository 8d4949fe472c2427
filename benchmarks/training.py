"""Seconds for a logistic round of one clipped step with one row a unit, beside a pooled gradient pass.

python benchmarks/training.py [PYTHON OF AN ENVIRONMENT WITH PFL]
"""

import subprocess
import sys
import time
import timeit
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import unpooled as up

FEATURES = 10


def measure(units):
    rng = np.random.default_rng(units)
    x = rng.normal(size=(units, FEATURES))
    y = 1.0 * (rng.random(units) < 1 / (1 + np.exp(-x.sum(axis=1) / 3)))
    rows, design = pd.DataFrame(x).add_prefix("x").assign(y=y), np.asfortranarray(np.c_[np.ones(units), x])
    theta, marks = np.full(FEATURES + 1, 0.1), []
    pooled = timeit.repeat(lambda: (1 / (1 + np.exp(-(design @ theta))) - y) @ design, number=1, repeat=100)
    with up.progress(lambda _: marks.append(time.perf_counter())):
        federation, solver = (
            up.Federation.from_frame(rows, up.EACH_ROW),
            up.FedAvg(100, clip=1.0, tolerance=0),
        )
        up.train(federation, "y ~ " + " + ".join(rows.columns[:-1]), solver=solver)
    return np.median(np.diff(marks)[5:]), np.median(pooled)


def main(pfl=None):
    warnings.simplefilter("ignore")
    print("| Units | A round, ms | A pooled pass, ms | pfl's round, ms |\n" + "|---" * 4 + "|")
    for units in (1_000, 10_000, 100_000, 1_000_000):
        (ours, pooled), peer = measure(units), ""
        if pfl and units <= 10_000:
            command = [pfl, Path(__file__).with_name("pfl_round.py"), str(units), str(FEATURES)]
            peer = f"{1000 * float(subprocess.check_output(command)):,.0f}"
        print(f"| {units:,} | {1000 * ours:.3g} | {1000 * pooled:.3g} | {peer} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
