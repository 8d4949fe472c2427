"""Bias and coverage of the default estimator under the default policy, where the papers' designs stop.

python benchmarks/coverage.py [RUNS] [PART OF A SCENARIO'S NAME]
"""

import os
import sys
from functools import partial
from itertools import product

import numpy as np

import unpooled as up
from unpooled.simulation.designs import design_a, design_b
from unpooled.simulation.hard_cases import confounded, discrete, tiny_sites, with_rare_flag
from unpooled.study.simulate import DESIGNS, repeat, summarise

SCENARIOS = {
    **{
        f"unequal treatment rates, site intercepts ±{size}": partial(confounded, shift=size)
        for size in (0, 0.05, 0.1, 0.25, 0.5)
    },
    "A, good overlap, site intercepts ±0.5": partial(design_a, "good", intercepts=(-0.5, 0, 0.5)),
    "B, good overlap, site intercepts ±0.5": partial(design_b, "good", intercepts=(-0.5, 0, 0.5)),
    "A, no overlap, site intercepts 0, 2, 0": partial(design_a, "none", intercepts=(0, 2, 0)),
    "B, no overlap, site intercepts 0, 2, 0": partial(design_b, "none", intercepts=(0, 2, 0)),
    "a rare covariate, site intercepts ±0.1": partial(with_rare_flag, partial(confounded, shift=0.1)),
    "a rare covariate, site intercepts ±0.5": partial(with_rare_flag, confounded),
    "a rare covariate in A, no overlap": partial(with_rare_flag, partial(design_a, "none")),
    "a rare covariate in B, no overlap": partial(with_rare_flag, partial(design_b, "none")),
    "a rare covariate in A, no overlap, site intercepts 0, 2, 0": partial(
        with_rare_flag, partial(design_a, "none", intercepts=(0, 2, 0))
    ),
    "200 tiny sites": tiny_sites,
    "200 tiny sites, confounded": partial(tiny_sites, confounding=0.8),
    "discrete": discrete,
    "discrete, binary outcome": partial(discrete, binary=True),
    "discrete, external controls": partial(discrete, external=True),
    "discrete, binary outcome, external controls": partial(discrete, binary=True, external=True),
}
ESTIMATORS = {"default": {}, "ignoring sites": {"site_effects": "none"}}


def main(runs="1000", part=""):
    print("| Scenario | Bias | SD | Mean error | Coverage | Test rejects | Refused | Sites ignored |")
    print("|---" * 8 + "|")
    for name, design in SCENARIOS.items():
        if part in name:
            studies = list(repeat(design, ESTIMATORS, range(int(runs)), os.cpu_count(), up.Policy()))
            ours, ignoring = (summarise(studies, each) for each in ESTIMATORS)
            row = "| {bias:.4f} | {sd:.4f} | {std_error:.4f} | {coverage:.1%} | {site_test:.1%} | {refused} |"
            print(f"| {name} {row.format(**ours)} {ignoring['coverage']:.1%} |", flush=True)
    if part in "oracle":
        print("\n| Design | Overlap | Federated minus pooled | SD, federated | SD, meta-analysis |")
        print("|---" * 5 + "|")
        for (name, design), overlap in product(DESIGNS.items(), ("poor", "good")):
            ours, pooled, meta = np.transpose([oracles(design(overlap, seed)) for seed in range(int(runs))])
            gap = abs(ours - pooled).max()
            print(f"| {name} | {overlap} | {gap:.0e} | {ours.std():.3f} | {meta.std():.3f} |", flush=True)


def oracles(study):
    """AIPW with the true propensity and outcome means: federated, pooled, and site by site."""
    rows = {name: study.rows[name].to_numpy() for name in study.rows.columns}
    w, residual = rows["treated"], rows["y"] - np.where(rows["treated"], rows["mu1"], rows["mu0"])
    pooled, meta = (
        np.mean(rows["mu1"] - rows["mu0"] + residual / np.where(w, e, e - 1))
        for e in (rows["propensity"], rows["local_propensity"])
    )
    federation = up.Federation.from_frame(study.rows.with_columns(residual=residual), "site")
    weighted = up.ate(
        federation, "residual", "treated", propensity="propensity", estimator="ipw", normalize=False
    )
    return np.mean(rows["mu1"] - rows["mu0"]) + weighted.estimate, pooled, meta


if __name__ == "__main__":
    main(*sys.argv[1:])
