"""Seconds for a Cox model of 500,000 rows and 20 columns over 10 sites, beside fits of the pooled rows.

python benchmarks/survival_speed.py [unpooled | lifelines | statsmodels]

lifelines needs an older pandas, so run it from an environment of its own.
"""

import sys
from time import perf_counter, process_time

import numpy as np
import pandas as pd

COLUMNS = [f"x{place}" for place in range(20)]


def cohort(whole_days, n=500_000):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((n, len(COLUMNS)))
    event, end = (
        rng.exponential(1000 / np.exp(x @ np.linspace(-0.2, 0.2, len(COLUMNS)))),
        rng.uniform(0, 3650, n),
    )
    time = np.minimum(event, end)
    return pd.DataFrame(x, columns=COLUMNS).assign(
        time=np.ceil(time) if whole_days else time, event=1 * (event < end), site=np.arange(n) * 10 // n
    )


def fits(library):
    if library == "lifelines":
        from lifelines import CoxPHFitter

        return {"pooled": lambda rows: CoxPHFitter().fit(rows.drop(columns="site"), "time", "event").params_}
    if library == "statsmodels":
        from statsmodels.api import PHReg

        return {"pooled": lambda rows: PHReg(rows.time, rows[COLUMNS], rows.event, ties="efron").fit().params}
    import unpooled as up

    def ours(rows, policy=None, **options):
        fit = up.cox(
            up.Federation.from_frame(rows, "site", policy=policy), COLUMNS, "time", "event", **options
        )
        print(f"{fit.rounds} rounds; ", end="")
        return fit.params

    return {
        "exact": ours,
        "on the policy's grid": lambda rows: ours(rows, up.Policy()),
        "by site": lambda rows: ours(rows, strata=up.SITE),
    }


def main(library="unpooled"):
    for whole_days in (True, False):
        rows = cohort(whole_days)
        for name, fit in fits(library).items():
            print(f"{library}, {name}, {'whole days' if whole_days else 'no ties'}: ", end="")
            wall, cpu = perf_counter(), process_time()
            first = np.asarray(fit(rows))[0]
            print(
                f"{perf_counter() - wall:.2f} s, {process_time() - cpu:.2f} s of CPU; x0 {first:.8f}",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
