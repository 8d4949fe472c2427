"""Coverage of `trial_ate` with binary outcomes and tiny sites: python benchmarks/trials.py [RUNS]."""

import sys
from functools import partial

import numpy as np
import polars as pl

from unpooled.numerics.families import expit
from unpooled.simulation.designs import Simulated
from unpooled.study.simulate import TRIAL_ESTIMATORS, repeat, summarise

SCALES = {
    "difference": lambda control, treated: treated - control,
    "ratio": lambda control, treated: treated / control,
    "odds-ratio": lambda control, treated: treated * (1 - control) / (control * (1 - treated)),
}


def draw(rng, n, sites, binary):
    """Each site has a risk of its own, and those with higher risks treat more of their patients."""
    site = rng.integers(sites, size=n)
    trait, x = np.linspace(-1, 1, sites)[site], rng.standard_normal((2, n))
    treated, signal = rng.random(n) < 0.5 + 0.2 * trait, 0.6 * trait + 0.8 * x[0] + 0.3 * x[1] ** 2
    if binary:
        means = expit(signal - [[1.2], [1.6]])
        y = rng.random(n) < np.where(treated, means[1], means[0])
    else:
        means = np.array([signal, signal + 1 + 0.5 * x[0]])
        y = np.where(treated, means[1], means[0]) + (1 + treated) * rng.standard_normal(n)
    return pl.DataFrame({"site": site, "treated": treated, "y": y, "x1": x[0], "x2": x[1]}), means.mean(
        axis=1
    )


def study(sites, binary, truth, seed):
    return Simulated(draw(np.random.default_rng(seed), 2000, sites, binary)[0], ["x1", "x2"], truth)


if __name__ == "__main__":
    runs = int(sys.argv[1]) if sys.argv[1:] else 1000
    cases = [(1000, False, "difference", ["auto"]), (400, True, "difference", ["auto"])]
    cases += [(400, True, measure, ["auto"]) for measure in ("ratio", "odds-ratio")]
    cases += [(4, True, measure, ["auto", "meta-sw"]) for measure in SCALES]
    print("| Sites | Outcome | Measure | Method | Bias | Coverage | Refused |\n|---|---|---|---|---|---|---|")
    for sites, binary, measure, names in cases:
        truth = SCALES[measure](*draw(np.random.default_rng(0), 4_000_000, sites, binary)[1])
        estimators = {name: TRIAL_ESTIMATORS[name] | {"measure": measure} for name in names}
        studies = list(repeat(partial(study, sites, binary, truth), estimators, range(runs)))
        for name in names:
            found = summarise(studies, name)
            row = f"| {sites:,} | {'binary' if binary else 'number'} | {measure} | `{name}`"
            print(f"{row} | {found['bias']:.3f} | {found['coverage']:.1%} | {found['refused']} |", flush=True)
