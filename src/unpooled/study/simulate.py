"""Repeating simulated studies, to measure estimators' bias, spread and coverage."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from typing import Any, NamedTuple

import numpy as np

from unpooled.analyses.effects import ate, trial_ate
from unpooled.analyses.federation import Federation
from unpooled.disclosure.policy import Policy
from unpooled.effects.trials import METHODS
from unpooled.errors import InputError, UnpooledError, UnpooledWarning, check_choice
from unpooled.results.effects import AteResult
from unpooled.simulation.designs import OVERLAPS, Simulated, design_a, design_b
from unpooled.simulation.randomised import SCENARIOS, trials

DESIGNS = {"A": design_a, "B": design_b}
ESTIMATORS: dict[str, dict[str, Any]] = {
    "oracle": {"propensity": "propensity", "outcome_covariates": ["mu0", "mu1"], "covariates": None},
    "meta": {"strategy": "meta"},
    "membership": {"weights": "membership", "site_effects": "none"},
    "density": {"weights": "density", "site_effects": "none"},
    "default": {},
}
TRIAL_ESTIMATORS: dict[str, dict[str, Any]] = {
    **{method: {"method": method} for method in ("meta-sw", "meta-ivw", "one-shot-sw", "one-shot-ivw", "gd")},
    **{
        f"{method} adjusted": {"method": method, "site_effects": "adjust"}
        for method in ("one-shot-sw", "one-shot-ivw", "gd")
    },
    "auto": {"method": "auto"},
}


class Setting(NamedTuple):
    labels: dict[str, str]
    draw: Callable[[int], Simulated]
    estimators: Mapping[str, dict[str, Any]]


def settings(
    designs: Sequence[str], overlaps: Sequence[str], scenarios: Sequence[str], methods: Sequence[str]
) -> list[Setting]:
    """What to simulate. An empty choice stands for all."""
    if "trials" not in designs and not (scenarios or methods):
        return [
            Setting({"design": name, "overlap": level}, partial(DESIGNS[name], level), ESTIMATORS)
            for name in dict.fromkeys(designs)
            for level in dict.fromkeys(overlaps or OVERLAPS)
        ]
    if {*designs} != {"trials"} or overlaps:
        raise InputError(
            "Designs A and B take --overlap, and trials takes --scenario and --method. Run them apart."
        )
    for name in scenarios:
        check_choice("scenario", name, tuple(SCENARIOS))
    for name in methods:
        check_choice("method", name, tuple(METHODS))
    estimators = {
        name: each for name, each in TRIAL_ESTIMATORS.items() if each["method"] in (methods or METHODS)
    }
    return [
        Setting({"design": "trials", "scenario": name}, partial(trials, name), estimators)
        for name in dict.fromkeys(scenarios or SCENARIOS)
    ]


@dataclass(frozen=True)
class Run:
    error: float
    std_error: float
    covered: bool
    rejected: bool
    rounds: int


Runs = dict[str, Run | None]
"""Each estimator's result on one simulated study, or None if it refused."""


def run_once(
    design: Callable[[int], Simulated],
    estimators: Mapping[str, dict[str, Any]],
    policy: Policy | None,
    seed: int,
) -> Runs:
    study = design(seed)
    federation = Federation.from_frame(study.rows, site="site", policy=policy)
    runs: Runs = dict.fromkeys(estimators)
    for name, options in estimators.items():
        analysis: Callable[..., Any] = trial_ate if "method" in options else ate
        try:
            with warnings.catch_warnings(action="ignore", category=UnpooledWarning):
                result = analysis(federation, "y", "treated", **{"covariates": study.covariates, **options})
        except UnpooledError:
            continue
        low, high = result.conf_int()
        rejected = isinstance(result, AteResult) and result.site_effects["status"] == "rejected"
        covered = low <= study.effect <= high
        runs[name] = Run(result.estimate - study.effect, result.std_error, covered, rejected, result.rounds)
    return runs


def repeat(
    design: Callable[[int], Simulated],
    estimators: Mapping[str, dict[str, Any]],
    seeds: range,
    jobs: int = 1,
    policy: Policy | None = None,
) -> Iterator[Runs]:
    """One study for each seed, in order. The results don't depend on `jobs`."""
    once = partial(run_once, design, estimators, policy)
    if jobs == 1:
        yield from map(once, seeds)
        return
    pool = ProcessPoolExecutor(jobs, get_context("spawn"))
    try:
        yield from pool.map(once, seeds, chunksize=10)
    finally:
        pool.shutdown(cancel_futures=True)


def summarise(studies: list[Runs], estimator: str) -> dict[str, Any]:
    """Figures over the runs that the estimator did not refuse."""
    runs = [run for study in studies if (run := study[estimator]) is not None]
    errors = [run.error for run in runs]
    figures = dict.fromkeys(("bias", "sd", "std_error", "coverage", "site_test", "rounds"), None)
    if len(runs) > 1:
        figures = {
            "bias": float(np.mean(errors)),
            "sd": float(np.std(errors, ddof=1)),
            "std_error": float(np.mean([run.std_error for run in runs])),
            "coverage": float(np.mean([run.covered for run in runs])),
            "site_test": float(np.mean([run.rejected for run in runs])),
            "rounds": max(run.rounds for run in runs),
        }
    return {
        "estimator": estimator,
        "runs": len(studies),
        "refused": len(studies) - len(runs),
        **figures,
        "errors": errors,
    }
