"""Bias and coverage of flexible models, missing values, clusters, subgroups, targets and sensitivity
analyses.

python benchmarks/closer_looks.py [PART OF A SCENARIO'S NAME] [PROCESSES]
"""

import logging
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

import unpooled as up
from unpooled.simulation.designs import design_b
from unpooled.simulation.studies import clustered, curved, gappy, varied

logging.disable(logging.WARNING)
warnings.simplefilter("ignore", up.UnpooledWarning)


def effect(study, **options):
    return up.ate(
        up.Federation.from_frame(study.rows, "site"), "y", "treated", study.covariates, **options
    ).to_dict()


def headlines(design, variants, seed, truth=None):
    study = design(seed)
    return {
        name: (effect(study, seed=seed, **options), truth or study.effect)
        for name, options in variants.items()
    }


def regression(design, seed):
    federation, found = up.Federation.from_frame(design(seed).rows, "site"), {}
    for missing in ("drop", "impute"):
        terms = up.glm(
            federation,
            "y ~ treated + x1 + x2 + x3",
            missing=missing,
            seed=seed,
            where=None if missing == "impute" else "SITE != '3'",
        ).to_dict()["terms"]
        found |= {
            f"{missing}, {term['name']}": (term, truth)
            for term, truth in zip(terms[1:], (1, 1, 0.5, 1), strict=True)
        }
    return found


def for_whom(seed):
    probes = up.Sensitivity(sites=["1"], trims=[0.01], negative_controls=["placebo"])
    result = effect(varied(seed), subgroups="x3 + I(x2 > 0)", modifiers="x1 + x3", sensitivity=probes)
    (by_x3, by_x2), probed = result["subgroups"], result["sensitivity"]
    passed = {"estimate": 0, "std_error": 0, "ci": [0, 0] if by_x2["p_value"] > 0.05 else [1, 1]}
    return {
        **{f"subgroup x3 = {place}": (level, 1 + place) for place, level in enumerate(by_x3["levels"])},
        "a true null of no interaction is kept": (passed, 0),
        **{f"projection, {term['name']}": (term, 1) for term in result["projection"]},
        "without site 1": (probed["leave_one_out"][0], 1.3),
        "trimmed at 0.01": (probed["trimming"][0], 1.5),
        "negative control": (probed["negative_controls"][0], 0),
    }


def bounds(seed):
    """The true bounds come from four million patients' potential outcomes."""
    study = varied(seed, lost=True)
    found = effect(
        study, missing_outcomes="weight", sensitivity=up.Sensitivity(False, (), outcome_range=(-2, 5))
    )
    return {
        name: (found["sensitivity"]["missing_outcomes"]["bounds"][name], truth)
        for name, truth in TRUE_BOUNDS.items()
    }


def true_bounds():
    rng = np.random.default_rng(0)
    x1, x3 = rng.standard_normal(4_000_000) + rng.choice([0.4, 0, -0.4], 4_000_000), 0.5
    means = [x1 + x3 + 0.3 * x1**2 + arm * (1 + x1 + x3) for arm in (0, 1)]
    lost = [1 / (1 + np.exp(1.5 - 0.8 * x1 - 0.5 * arm)) for arm in (0, 1)]
    ends = [[np.mean((1 - lost[arm]) * means[arm] + lost[arm] * end) for end in (-2, 5)] for arm in (0, 1)]
    return {"lowest": ends[1][0] - ends[0][1], "highest": ends[1][1] - ends[0][0]}


TRUE_BOUNDS = true_bounds()
BOOSTED = {"outcome_model": "boosting"}
FLEXIBLE = {
    "linear models": {},
    "forest and boosting": BOOSTED | {"propensity_model": "forest"},
    "boosting for both": BOOSTED | {"propensity_model": "boosting"},
}
BY_PATIENT = {"rows as units": {"site_effects": "none"}, "cluster=": {"cluster": "patient"}}
MISSING = {"complete cases": {"missing": "drop"}, "imputed": {"missing": "impute"}}
SCENARIOS = {
    "Effects that vary": (1000, for_whom),
    "Target site": (1000, partial(headlines, varied, {"with outcomes": {"target": "1"}}, truth=1.9)),
    "Target site, covariates only": (
        1000,
        partial(headlines, partial(varied, bystander=True), {"default": {"target": "1"}}, truth=1.9),
    ),
    "Outcomes missing at random": (
        1000,
        partial(
            headlines,
            partial(varied, lost=True),
            {"complete cases": {"missing": "drop"}, "weighted": {"missing_outcomes": "weight"}},
        ),
    ),
    "Bounds for missing outcomes": (500, bounds),
    "300 patients, seen repeatedly": (1000, partial(headlines, clustered, BY_PATIENT)),
    "Cluster trial of 20 sites": (
        1000,
        partial(headlines, partial(clustered, clusters=20, size=30, by_site=True), {"default": {}}),
    ),
    "Cluster trial of 8 sites": (
        1000,
        partial(headlines, partial(clustered, clusters=8, size=50, by_site=True), {"default": {}}),
    ),
    "Cross-fitted linear models": (500, partial(headlines, varied, {"folds=5": {"folds": 5}})),
    "Imputed regression, x2 absent at a site": (400, partial(regression, partial(gappy, unrecorded=True))),
    "Imputed effect": (300, partial(headlines, gappy, MISSING)),
    "Curved": (300, partial(headlines, curved, FLEXIBLE)),
    "Curved, twice the confounding": (100, partial(headlines, partial(curved, confounding=0.7), FLEXIBLE)),
    "Design B, networks": (
        200,
        partial(
            headlines,
            partial(design_b, "none"),
            {name: {name: "neural"} for name in ("weights", "outcome_model")},
        ),
    ),
}


def attempt(scenario, seed):
    try:
        return SCENARIOS[scenario][1](seed)
    except up.UnpooledError:
        return None


def main(part="", processes=None):
    print("| Scenario | Estimate | Runs | Bias | SD | Mean error | Coverage |\n" + "|---" * 7 + "|")
    with ProcessPoolExecutor(processes and int(processes)) as pool:
        for scenario, (runs, _) in SCENARIOS.items():
            if part not in scenario:
                continue
            studies = [
                each
                for each in pool.map(partial(attempt, scenario), range(1000, 1000 + runs), chunksize=10)
                if each
            ]
            for name in studies[0]:
                found = [study[name] for study in studies]
                errors, spreads = np.transpose(
                    [(each["estimate"] - truth, each["std_error"]) for each, truth in found]
                )
                covered = np.mean([each["ci"][0] <= truth <= each["ci"][1] for each, truth in found])
                figures = f"{errors.mean():.3f} | {errors.std():.3f} | {spreads.mean():.3f} | {covered:.1%}"
                print(f"| {scenario} | {name} | {len(studies)} | {figures} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
