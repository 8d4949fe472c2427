"""How far three exchanges land from the converged result, in its standard errors.

python benchmarks/quick.py [RUNS]
"""

import sys
import warnings
from functools import partial

import numpy as np

import unpooled as up
from unpooled.simulation.designs import design_a, design_b
from unpooled.simulation.hard_cases import confounded, discrete, tiny_sites

DESIGNS = {
    "A, no overlap": partial(design_a, "none"),
    "A, poor overlap": partial(design_a, "poor"),
    "B, no overlap": partial(design_b, "none"),
    "B, poor overlap": partial(design_b, "poor"),
    "B, good overlap": partial(design_b, "good"),
    "site intercepts ±0.5": confounded,
    "discrete, binary outcome": partial(discrete, binary=True),
    "200 tiny sites, confounded": partial(tiny_sites, confounding=0.8),
}


def compare(study):
    federation = up.Federation.from_frame(study.rows, "site")
    formula = "treated ~ " + " + ".join(study.covariates)
    quick, full = (up.ate(federation, "y", "treated", study.covariates, quick=each) for each in (True, False))
    rough, exact = (up.glm(federation, formula, "binomial", quick=each) for each in (True, False))
    low, high = quick.conf_int()
    return (
        quick.last_step,
        abs(quick.estimate - full.estimate) / full.std_error,
        low <= study.effect <= high,
        rough.last_step,
        ((rough.params - exact.params) / exact.bse).abs().max(),
    )


def main(runs="300"):
    warnings.simplefilter("ignore")
    print("| Design | `ate`: last step | gap | coverage | `glm`: last step | gap |\n" + "|---" * 6 + "|")
    for name, design in DESIGNS.items():
        figures = np.array([compare(design(seed)) for seed in range(int(runs))])
        cells = [f"{median:.2f} ({high:.2f})" for median, high in np.quantile(figures, [0.5, 0.95], axis=0).T]
        cells[2] = f"{figures[:, 2].mean():.1%}"
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
