"""Coverage of every interval for times to an event, and the size of each test, as a Markdown table.

python benchmarks/survival.py [RUNS] [PART OF A SCENARIO'S NAME]
"""

import logging
import sys
import warnings
from collections import defaultdict
from functools import partial

import numpy as np
import polars as pl

import unpooled as up
from unpooled.simulation.survival import proportional_hazards, treated_survival

TIMES = {"time": "time", "event": "event"}


def covers(point, truth):
    return point.low <= truth <= point.high


def regression(seed, policy):
    study = proportional_hazards(seed)
    rng, truth, n = np.random.default_rng([seed, 1]), study.truth, len(study.rows)
    rows = study.rows.with_columns(
        w=rng.uniform(0.2, 3, n), noise=rng.integers(3, size=n), patient=np.arange(n)
    )
    federation = up.Federation.from_frame(rows, "site", policy=policy)
    twice = up.Federation.from_frame(pl.concat([rows, rows[::2]]), "site", policy=policy)
    late = {"entry": "entry", "where": "time > entry"}
    fits = {
        "Cox": up.cox(federation, "x1 + x2", **TIMES),
        "Cox, by site": up.cox(federation, "x1 + x2", **TIMES, strata=up.SITE),
        "Cox, weights and delayed entry": up.cox(federation, "x1 + x2", **TIMES, weights="w", **late),
        "Cox, repeated patients": up.cox(twice, "x1 + x2", **TIMES, cluster="patient"),
    }
    for name, fit in fits.items():
        low, high = fit.conf_int().loc["x1"]
        yield name, low <= truth["x1"] <= high
    for name in ("Cox", "Cox, weights and delayed entry"):
        yield (
            f"{name}: proportional hazards kept",
            fits[name].proportional_hazards.p_value["all terms"] > 0.05,
        )
    yield "Log-rank: no difference kept", up.log_rank(federation, **TIMES, by="noise").p_value > 0.05
    curves = {
        "Kaplan-Meier": up.kaplan_meier(federation, **TIMES),
        "Cumulative incidence": up.cumulative_incidence(federation, **TIMES, competing="other"),
    }
    for name, curve in curves.items():
        yield name, covers(curve.at(study.horizon).iloc[0], truth[curve.measure])
    # Only the scale of time changes, so the truth is the same.
    shifted = rows.with_columns(pl.col("time") + 1990, pl.col("entry") * (pl.col("patient") % 2) + 1990)
    dated = up.Federation.from_frame(shifted, "site", policy=policy)
    point = up.kaplan_meier(dated, **TIMES, **late).at(1990 + study.horizon).iloc[0]
    yield "Kaplan-Meier, delayed entry in calendar time", covers(point, truth["survival"])


def imputation(seed, policy):
    study = proportional_hazards(seed, 600, gaps=True)
    federation = up.Federation.from_frame(study.rows, "site", policy=policy)
    for missing, options in (("impute", {"imputations": 5}), ("drop", {})):
        limits = up.cox(federation, "x1 + x2", **TIMES, missing=missing, **options).conf_int()
        for name, (low, high) in limits.iterrows():
            yield f"Cox, missing={missing!r}, {name}", low <= study.truth[name] <= high


def imputed_effect(seed, policy):
    study = treated_survival(seed, 600)
    lost = pl.lit(pl.Series(np.random.default_rng([seed, 1]).random(600))) < 0.1 + 0.3 * (
        pl.col("event") & pl.col("treated")
    )
    rows = study.rows.with_columns(pl.when(~lost).then("x1").alias("x1"))
    return _effect(
        study,
        rows,
        {"missing": "impute", "imputations": 5, "weights": "shared", "site_effects": "none"},
        policy,
    )


def effect(design, options, seed, policy):
    study = treated_survival(seed, **design)
    return _effect(study, study.rows, options, policy)


def _effect(study, rows, options, policy):
    federation = up.Federation.from_frame(rows, "site", policy=policy)
    result = up.survival_effect(federation, *TIMES, "treated", study.covariates, study.horizon, **options)
    for name in ("hazard_ratio", "risk_difference", "rmst_difference"):
        low, high = getattr(result, name, result).conf_int()
        yield name.replace("_", " "), low <= study.truth[name] <= high
    curve = result.curves["treated"]
    yield "treated curve", covers(curve[curve.time == study.horizon].iloc[0], study.truth["survival"])
    yield "site test rejects", result.site_effects["status"] == "rejected"


SCENARIOS = {
    "models and curves": regression,
    "missing at random": imputation,
    "both arms at each site": partial(effect, {}, {}),
    "sites confound a little": partial(effect, {"hidden": 0.1}, {}),
    "sites confound": partial(effect, {"hidden": 0.5}, {}),
    "external controls": partial(effect, {"external": True}, {"estimand": "att"}),
    "informative dropout": partial(effect, {"dropout": -0.7}, {"censoring": "x1"}),
    "an imputed confounder": imputed_effect,
}


def main(runs="1000", part=""):
    logging.disable()
    warnings.simplefilter("ignore", up.UnpooledWarning)
    print("| Scenario | Figure | Without a policy | Default policy |\n" + "|---" * 4 + "|")
    for scenario, simulate in SCENARIOS.items():
        found = defaultdict(list)
        for seed in range(int(runs) if part in scenario else 0):
            for policy in (None, up.Policy()):
                for name, hit in simulate(seed, policy):
                    found[name].append(hit)
        for name, hits in found.items():
            print(
                f"| {scenario} | {name} | {np.mean(hits[::2]):.1%} | {np.mean(hits[1::2]):.1%} |", flush=True
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
