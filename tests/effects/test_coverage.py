"""Quick, seeded versions of the simulations in docs/validation.md. Bounds allow for the few runs."""

from functools import partial

import numpy as np
import pytest

import unpooled as up
from unpooled.simulation.designs import OVERLAPS, design_a, design_b
from unpooled.simulation.hard_cases import confounded, discrete, tiny_sites, with_rare_flag
from unpooled.study.simulate import ESTIMATORS, repeat, summarise

RUNS = 80
NO_SITE_EFFECTS = {
    **{f"A {overlap}": partial(design_a, overlap) for overlap in OVERLAPS},
    **{f"B {overlap}": partial(design_b, overlap) for overlap in OVERLAPS},
    "tiny": tiny_sites,
    "discrete": partial(discrete, binary=True, external=True),
}
SITE_EFFECTS = {"confounded": confounded, "tiny, confounded": partial(tiny_sites, confounding=0.8)}


@pytest.mark.parametrize("name", NO_SITE_EFFECTS | SITE_EFFECTS)
def test_the_default_is_unbiased_and_covers(name):
    design = (NO_SITE_EFFECTS | SITE_EFFECTS)[name]
    found = summarise(list(repeat(design, {"default": {}}, range(RUNS))), "default")
    assert found["refused"] == 0
    assert found["rounds"] <= 25
    assert abs(found["bias"]) < 3 * found["sd"] / np.sqrt(RUNS)
    assert found["coverage"] >= 0.87
    assert 0.75 < found["std_error"] / found["sd"] < 1.45
    assert found["site_test"] <= 0.12 if name in NO_SITE_EFFECTS else found["site_test"] > 0.3


@pytest.mark.parametrize("design", [confounded, partial(design_a, "none"), partial(design_b, "poor")])
def test_a_rare_covariate_under_a_policy_costs_no_coverage(design):
    studies = repeat(partial(with_rare_flag, design), {"default": {}}, range(RUNS), policy=up.Policy())
    found = summarise(list(studies), "default")
    assert found["refused"] == 0
    assert abs(found["bias"]) < 3 * found["sd"] / np.sqrt(RUNS)
    assert found["coverage"] >= 0.87


@pytest.mark.parametrize(("design", "weights"), [(design_a, "membership"), (design_b, "density")])
def test_the_wrong_weights_are_biased(design, weights):
    studies = list(repeat(partial(design, "none"), {weights: ESTIMATORS[weights]}, range(20)))
    assert abs(summarise(studies, weights)["bias"]) > 0.3


def test_with_true_propensities_federating_is_no_noisier_than_meta_analysis():
    federation = up.Federation.from_frame(design_a("good", seed=0, n=30_000).rows, "site")
    ours, meta = (
        up.ate(federation, "y", "treated", ["mu0", "mu1"], **options)
        for options in ({"propensity": "propensity"}, {"propensity": "local_propensity", "strategy": "meta"})
    )
    assert ours.overlap <= meta.overlap
    assert ours.estimate == pytest.approx(meta.estimate, abs=2 * ours.std_error)


def test_a_passed_test_still_counts_the_gap_to_the_adjusted_estimate():
    study = confounded(seed=1, shift=0.05)
    ours = up.ate(up.Federation.from_frame(study.rows, "site"), "y", "treated", study.covariates)
    plain, adjusted = ours.site_effects["unadjusted"], ours.site_effects["adjusted"]
    assert ours.estimate == plain["estimate"]
    assert ours.std_error == pytest.approx(
        np.hypot(adjusted["std_error"], adjusted["estimate"] - ours.estimate)
    )
