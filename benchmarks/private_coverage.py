"""Coverage and width of private intervals: epsilon 1, delta 1e-5, distributed noise, five sites.

python benchmarks/private_coverage.py [RUNS] [glm | ate | other | hard]
"""

import sys
import warnings

import numpy as np
import polars as pl
from scipy.special import expit

import unpooled as up
from unpooled.simulation import clinic
from unpooled.simulation.clinic import BOUNDS, SLOPES
from unpooled.simulation.designs import Simulated, design_b

PRIVACY = up.Privacy(epsilon=1.0, delta=1e-5, bounds=BOUNDS)
SIZES = (500, 2_000, 10_000)


def federation(rows):
    return up.Federation.from_frame(rows, "site")


def slopes(rows, formula, family, truth, privacy=PRIVACY, **options):
    """For each slope: whether its interval covers, and how wide it is beside the open one."""
    private, free = (
        up.glm(federation(rows), formula, family, privacy=each, **options) for each in (privacy, None)
    )
    low, high = private.conf_int().to_numpy()[1:].T
    return (low <= truth) & (truth <= high), (private.bse / free.bse).to_numpy()[1:]


def report(label, results):
    covered, widths = np.array(results).transpose(1, 0, 2)
    coverage, width = covered.mean(axis=0), np.median(widths, axis=0)
    print(
        f"| {label} | {coverage.mean():.1%} ({coverage.min():.1%}) | {width.mean():.2f} ({width.max():.2f}) "
        f"|",
        flush=True,
    )


def logistic(seeds):
    for n in SIZES:
        for count, risk in ((2, 0.25), (4, 0.25), (9, 0.25), (9, 0.1)):
            formula = "event ~ " + " + ".join(list(BOUNDS)[:count])
            results = [
                slopes(clinic(seed, n, count, risk).rows, formula, "binomial", SLOPES[:count])
                for seed in seeds
            ]
            report(f"logistic, {count + 1} terms, risk {risk:.0%} | {n:,}", results)


def other_families(seeds):
    privacy = up.Privacy(1.0, 1e-5, BOUNDS | {"value": (-10, 20), "visits": (0, 30)})

    def rows(seed, n):
        frame, rng = clinic(seed, n, 4).rows, np.random.default_rng([seed, 1])
        signal = (frame.select(list(BOUNDS)[:4]).to_numpy() - (62, 0.5, 28, 135)) @ SLOPES[:4]
        return frame.with_columns(
            value=pl.Series(signal + rng.exponential(1.5, n)), visits=rng.poisson(np.exp(0.5 + signal / 2))
        )

    for n in SIZES:
        for outcome, family, cov, scale in (
            ("value", "gaussian", "model", 1),
            ("visits", "poisson", "model", 0.5),
            ("event", "binomial", "robust", 1),
        ):
            formula, truth = f"{outcome} ~ age + male + bmi + sbp", scale * np.array(SLOPES[:4])
            report(
                f"{family}, {cov} | {n:,}",
                [slopes(rows(seed, n), formula, family, truth, privacy, cov=cov) for seed in seeds],
            )


def hard_cases(seeds):
    privacy = up.Privacy(
        1.0, 1e-5, {"x": (-4, 4), "z": (0, 1), "u": (0, 10), "cost": (0, 365), "visits": (0, 20)}
    )

    def rows(seed, n, intercept=-1, slope=1, share=0.5):
        rng = np.random.default_rng(seed)
        x, z, days = rng.normal(size=n), rng.random(n) < share, rng.uniform(70, 365, n)
        u, w = z * rng.uniform(0, 4, n), rng.random(n) < expit(x)
        columns = {"site": rng.integers(5, size=n), "x": x, "z": z, "u": u, "w": w, "days": days}
        for name, eta in {"y": slope * x + z, "yu": x + u / 2, "yw": x + w / 2}.items():
            columns[name] = rng.random(n) < expit(intercept + eta)
        columns["cost"] = (5 + 3 * z) * rng.lognormal(-0.5, 1, n)
        columns["visits"] = rng.poisson(days / 700 * np.exp(0.4 * x))
        return pl.DataFrame(columns).with_columns(change=expit(intercept + x + 0.5) - expit(intercept + x))

    cases = [
        ("a level in 5% of rows", 10_000, {"share": 0.05}, "y ~ x + z", "binomial", (1, 1), {}),
        ("a level in 2% of rows", 2_000, {"share": 0.02}, "y ~ x + z", "binomial", (1, 1), {}),
        ("a number that is 0 in 90%", 10_000, {"share": 0.1}, "yu ~ x + u", "binomial", (1, 0.5), {}),
        ("rare events", 2_000, {"intercept": -4}, "y ~ x + z", "binomial", (1, 1), {}),
        ("a slope of 3", 10_000, {"slope": 3}, "y ~ x + z", "binomial", (3, 1), {}),
        ("log-normal costs", 10_000, {}, "cost ~ z", "gaussian", (3,), {"cov": "robust"}),
        ("Poisson with an offset", 10_000, {}, "visits ~ x", "poisson", (0.4,), {"offset": "log(days)"}),
    ]
    for label, n, shape, formula, family, truth, options in cases:
        results = [
            slopes(rows(seed, n, **shape), formula, family, np.array(truth), privacy, **options)
            for seed in seeds
        ]
        report(f"{label} | {n:,}", results)
    for n in (2_000, 10_000):
        studies = (rows(seed, n, -4.5).rename({"w": "treated"}).with_columns(y="yw") for seed in seeds)
        report(
            f"effect, rare events | {n:,}",
            [effect(Simulated(each, ["x"], each["change"].mean()), privacy) for each in studies],
        )


def effect(study, privacy):
    options = {"weights": "shared", "site_effects": "none"}
    private, free = (
        up.ate(federation(study.rows), "y", "treated", study.covariates, privacy=each, **options)
        for each in (privacy, None)
    )
    low, high = private.conf_int()
    return [low <= study.effect <= high], [private.std_error / free.std_error]


def effects(seeds):
    wide = up.Privacy(1.0, 1e-5, {f"x{j}": (-5, 7) for j in range(1, 11)} | {"y": (-20, 100)})

    for n in SIZES:
        for count in (2, 9):
            report(
                f"effect, {count} covariates | {n:,}",
                [effect(clinic(seed, n, count), PRIVACY) for seed in seeds],
            )
        report(f"effect, design B | {n:,}", [effect(design_b("good", seed, n), wide) for seed in seeds])


def main(runs="1000", part=""):
    warnings.simplefilter("ignore")
    print(
        "| Model | Rows | Coverage (worst slope) | Width over the open one's (worst slope) |\n"
        + "|---" * 4
        + "|"
    )
    for name, table in (("glm", logistic), ("ate", effects), ("other", other_families), ("hard", hard_cases)):
        if part in name:
            table(range(int(runs)))


if __name__ == "__main__":
    main(*sys.argv[1:])
