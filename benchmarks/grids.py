"""How far results on the default policy's grid lie from those on exact times, as a Markdown table.

python benchmarks/grids.py [RUNS]
"""

import logging
import sys
import warnings
from contextlib import suppress
from functools import partial

import numpy as np
import pandas as pd

import unpooled as up

TIMES = {"time": "time", "event": "event"}


def cohort(rng, n, rate=1.0, shape=1.1):
    x, arm = rng.normal(size=n), rng.integers(2, size=n)
    time = (rng.exponential(size=n) / (rate * np.exp(0.5 * x - 0.4 * arm))) ** (1 / shape)
    end = rng.uniform(0.1, 3, n)
    rows = {"time": np.minimum(time, end), "event": 1 * (time < end), "x": x, "arm": arm}
    return pd.DataFrame(rows).assign(site=np.arange(n) % 3)


def visits(rng):
    rows = cohort(rng, 40, 0.5)
    return rows.assign(time=np.array([7, 27, 365])[np.searchsorted([0.5, 1.2], rows.time)])


def with_far_time(rows, rng):
    """One row, with or without an event, gets 1e3 to 1e9 times the median."""
    far = rows.time.median() * 10.0 ** rng.integers(3, 10)
    return rows.assign(time=rows.time.astype(float).mask(rows.index == 0, far))


def cox_gap(exact, gridded):
    theirs, ours = (up.cox(each, "x + arm", **TIMES) for each in (exact, gridded))
    return (abs(ours.params - theirs.params) / theirs.bse).max()


def log_rank_gap(exact, gridded):
    theirs, ours = (up.log_rank(each, **TIMES, by="arm").statistic ** 0.5 for each in (exact, gridded))
    return abs(ours - theirs)


def effect_gap(exact, gridded):
    options = {"treatment": "arm", "propensity": 0.5}
    theirs, ours = (up.survival_effect(each, **TIMES, **options) for each in (exact, gridded))
    return abs(np.log(ours.estimate / theirs.estimate)) / theirs.std_error


DESIGNS = {
    "1,500 rows": partial(cohort, n=1500),
    "300 rows": partial(cohort, n=300),
    "60 rows": partial(cohort, n=60),
    "400 rows, with rare and early events": partial(cohort, n=400, rate=0.04, shape=0.4),
    "40 rows, at three visits": visits,
}


def cell(gap, draws):
    """The median and the largest gap, over the draws that are not refused."""
    gaps = []
    for rows in draws:
        with suppress(up.PolicyError, up.DataError):
            gaps.append(gap(*(up.Federation.from_frame(rows, "site", policy=p) for p in (None, up.Policy()))))
    return f"{np.median(gaps):.2f}, {max(gaps):.2f}"


def main(runs="100"):
    logging.disable()
    warnings.simplefilter("ignore", up.UnpooledWarning)
    print("| Design | Events | Far time | Cox | Log-rank z | `survival_effect` |\n" + "|---" * 6 + "|")
    for name, design in DESIGNS.items():
        rngs = [*map(np.random.default_rng, range(int(runs)))]
        plain = [*map(design, rngs)]
        events = np.mean([rows.event.sum() for rows in plain])
        for far, draws in (("None", plain), ("One", [*map(with_far_time, plain, rngs)])):
            cells = " | ".join(cell(gap, draws) for gap in (cox_gap, log_rank_gap, effect_gap))
            print(f"| {name} | {events:.0f} | {far} | {cells} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
