"""Repeating simulated studies, to measure estimators' bias, spread and coverage."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from typing import Any

import numpy as np

from unpooled.api.ate import AteResult, ate
from unpooled.api.federation import Federation
from unpooled.errors import UnpooledError, UnpooledWarning
from unpooled.simulation import Simulated, design_a, design_b

DESIGNS = {"A": design_a, "B": design_b}
ESTIMATORS: dict[str, dict[str, Any]] = {
    "oracle": {"propensity": "propensity", "outcome_covariates": ["mu0", "mu1"], "covariates": None},
    "meta": {"strategy": "meta"},
    "membership": {"weights": "membership", "site_effects": "none"},
    "density": {"weights": "density", "site_effects": "none"},
    "default": {},
}


@dataclass(frozen=True)
class Run:
    error: float
    std_error: float
    covered: bool
    rejected: bool
    rounds: int


Runs = dict[str, Run | None]
"""Each estimator's result on one simulated study, or None if it refused."""


def run_once(design: Callable[[int], Simulated], estimators: Mapping[str, dict[str, Any]], seed: int) -> Runs:
    study = design(seed)
    federation = Federation.from_frame(study.rows, site="site")
    runs: Runs = dict.fromkeys(estimators)
    for name, options in estimators.items():
        try:
            with warnings.catch_warnings(action="ignore", category=UnpooledWarning):
                result = ate(federation, "y", "treated", **{"covariates": study.covariates, **options})
        except UnpooledError:
            continue
        low, high = result.conf_int()
        rejected = isinstance(result, AteResult) and result.site_effects["status"] == "rejected"
        covered = low <= study.effect <= high
        runs[name] = Run(result.estimate - study.effect, result.std_error, covered, rejected, result.rounds)
    return runs


def repeat(
    design: Callable[[int], Simulated], estimators: Mapping[str, dict[str, Any]], seeds: range, jobs: int = 1
) -> Iterator[Runs]:
    """One study for each seed, in order. The results don't depend on `jobs`."""
    once = partial(run_once, design, estimators)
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
