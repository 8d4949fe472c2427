"""Redo the experiments of Sadilek et al., "Privacy-first health research with federated learning".

    python examples/patients_as_units.py DATA_FOLDER [OUT_FOLDER]

It prints Markdown tables and writes figures. docs/experiments.md explains them, and lists the data files.
"""

import argparse
import time
import warnings
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import other_studies
import pandas as pd
from common import cross_validated_aucs, distance, mean_and_error, studies, table
from matplotlib.figure import Figure

import unpooled as up

METHODS = [
    ("pooled", None),
    ("per patient", None),
    ("per group", None),
    ("pooled", "central"),
    ("per patient", "central"),
    ("per patient", "distributed"),
    ("per group", "distributed"),
    ("per patient", "local"),
]
SEEDS = range(5)


def panels(count, height=3.2):
    figure = Figure(figsize=(9, height), dpi=100, layout="constrained")
    axes = figure.subplots(1, count)
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes


def regression(study, units, noise):
    return study.fit(units, noise, solver=None if noise or units == "pooled" else up.FedAvg(), seed=0)


def compare(study, methods=METHODS, repeats=20):
    """For each kind of unit and noise, the repeats' AUCs and the median distance from the pooled fit."""
    pooled = study.fit()
    return {
        (units, noise): (
            cross_validated_aucs(study, units, noise, repeats=repeats),
            np.median([distance(regression(study, units, noise), pooled) for _ in range(repeats)]),
        )
        for units, noise in methods
    }


def units_and_privacy(both):
    lines = {(units, noise): [units.capitalize(), noise or "none"] for units, noise in METHODS}
    for study in both:
        for method, (aucs, gap) in compare(study).items():
            lines[method] += [mean_and_error(aucs), f"{gap:.1f}" if method[1] else f"{gap:.3f}"]
    header = [cell for study in both for cell in (f"{study.name} AUC", "Distance")]
    table("Units and privacy", ["Units", "Noise", *header], lines.values())


def network(study):
    lines = []
    for noise, repeats in [(None, 5), ("central", 20), ("distributed", 20)]:
        aucs = cross_validated_aucs(study, "per patient", noise, up.MLP(hidden=[8]), repeats)
        lines.append([noise or "none", repeats, mean_and_error(aucs)])
    table("A network with 8 hidden units", ["Noise", "Repeats", f"{study.name} AUC"], lines)
    patients = study.federation("per patient")
    seen = up.evaluate(up.train(patients, study.formula, up.MLP(hidden=[8]), seed=0), patients)
    print(f"\nOn its own training rows, without noise: {seen.auc:.3f}.")


def forests(both, out):
    figure, axes = panels(2, height=5.5)
    figure.set_figwidth(11)
    shown = [*METHODS[:3], ("per patient", "distributed")]
    for study, axis in zip(both, axes, strict=True):
        per = pd.Series({c: 1 if b == (0, 1) else study.rows[c].std() for c, b in study.bounds.items()})
        for k, (units, noise) in enumerate(shown):
            fit, y = regression(study, units, noise), np.arange(len(per)) + 0.18 * (k - 1.5)
            low, high = np.exp(fit.conf_int().loc[per.index].mul(per, axis=0)).to_numpy().T
            label = units.capitalize() + (f", {noise} noise" if noise else "")
            axis.hlines(y, low, high, color=f"C{k}", linewidth=1.2)
            axis.plot(np.exp(fit.params[per.index] * per), y, "osD^"[k], color=f"C{k}", ms=3.5, label=label)
        axis.axvline(1, color="grey", linewidth=0.8, zorder=0)
        axis.set(title=study.name, xscale="log", xlim=(0.03, 33), xlabel="Odds ratio and 95% interval")
        axis.set_xticks([0.1, 1, 10], ["0.1", "1", "10"])
        axis.set_yticks(range(len(per)), [name.replace("_", " ") for name in per.index], fontsize=9)
        axis.minorticks_off()
        axis.invert_yaxis()
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(out / "odds-ratios.png")


def participation(both, out):
    rates, (figure, axes), lines = [0.02, 0.1, 1], panels(2), []
    names, solvers = [f"{rate:.0%}" for rate in rates], [up.FedAvg(participation=rate) for rate in rates]
    for study, axis in zip(both, axes, strict=True):
        patients = study.federation("per patient")
        aucs = np.array(
            [
                [up.cross_validate(patients, study.formula, solver=s, seed=k).auc for s in solvers]
                for k in SEEDS
            ]
        )
        worst = np.abs(aucs[:, 0] - aucs[:, -1]).max()
        lines.append([study.name, *(f"{auc:.3f}" for auc in aucs.mean(axis=0)), f"{worst:.3f}"])
        axis.plot(rates, aucs.T, color="lightgrey", linewidth=1)
        axis.plot(rates, aucs.mean(axis=0), "o-")
        axis.set(title=study.name, xscale="log", xlabel="Patients in a round", ylabel="Cross-validated AUC")
        axis.set_ylim(aucs.mean() - 0.02, aucs.mean() + 0.02)
        axis.set_xticks(rates, names)
        axis.minorticks_off()
    table("Participation", ["Data", *names, "Largest gap, 2% against 100%"], lines)
    figure.savefig(out / "participation.png")


def training_time(units, features):
    """Seconds to a stable loss, with one simulated patient a unit, and the rounds that it took."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(units, features))).add_prefix("x")
    formula = "y ~ " + " + ".join(rows.columns)
    rows["y"] = rows.sum(axis=1) / np.sqrt(features) > rng.logistic(size=units)
    seconds = []
    for _ in range(3 if units < 100_000 else 1):
        federation, start = up.Federation.from_frame(rows, site=up.EACH_ROW), time.perf_counter()
        model = up.train(federation, formula, seed=0)
        seconds.append(time.perf_counter() - start)
    return min(seconds), model.rounds


def timing(out):
    sizes, widths, (figure, (left, right)) = [1000, 10_000, 100_000, 1_000_000], [2, 8, 32], panels(2)
    found = np.array([[training_time(units, features) for features in widths] for units in sizes])
    table(
        "Seconds to train (and rounds)",
        ["Units", *(f"{features} features" for features in widths)],
        ([f"{n:,}", *(f"{s:.2g} ({r:.0f})" for s, r in line)] for n, line in zip(sizes, found, strict=True)),
    )
    left.loglog(sizes, found[..., 0], "o-", label=[f"{features} features" for features in widths])
    for units, seconds, shade in reversed(list(zip(sizes, found[..., 0], [0.75, 0.55, 0.3, 0], strict=True))):
        right.loglog(widths, seconds, "o-", color=str(shade), label=f"{units:,} units")
    left.set(xlabel="Units", ylabel="Seconds")
    right.set(xlabel="Features", ylabel="Seconds")
    right.set_xticks(widths, widths)
    left.legend(frameon=False)
    right.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    left.set_xticks(sizes, [f"{units:,}" for units in sizes])
    for axis in (left, right):
        axis.yaxis.set_major_formatter("{x:g}")
        axis.minorticks_off()
    figure.savefig(out / "time.png")


def stability(both, out):
    (figure, axes), lines = panels(2), []
    for study, axis in zip(both, axes, strict=True):
        pooled = study.fit()
        for optimiser in ("nadam", "adam", "sgd"):
            full = study.fit("per patient", solver=up.FedAvg(server_optimizer=optimiser), seed=0)
            sampled = up.FedAvg(server_optimizer=optimiser, participation=0.1)
            gaps = [distance(study.fit("per patient", solver=sampled, seed=k), pooled) for k in SEEDS]
            spread = f"{min(gaps):.2f} to {max(gaps):.2f}"
            lines.append([study.name, optimiser, full.rounds, f"{distance(full, pooled):.3f}", spread])
            axis.plot(full.history["loss"], label=optimiser)
        best = pooled.deviance / 2 / len(study.rows)
        axis.axhline(best, color="grey", linestyle=":", label="pooled fit")
        axis.set(title=study.name, xlabel="Round", ylabel="Mean log-loss", xlim=(0, 40))
    axes[0].legend(frameon=False)
    table("Stability", ["Data", "Server", "Rounds", "Distance", "Distance at 10%, five seeds"], lines)
    figure.savefig(out / "optimisers.png")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder of data sets")
    parser.add_argument("out", type=Path, nargs="?", default=Path("figures"), help="a folder for the figures")
    arguments = parser.parse_args()
    data, out = arguments.data, arguments.out
    for name in ("pima", "heart_failure", "ist", "uci_heart", "mimic3_demo"):
        if not (data / name).is_dir():
            parser.error(f"{data / name} is missing. docs/experiments.md lists the data sets.")
    out.mkdir(parents=True, exist_ok=True)
    # Local noise, sampling and local steps earn these warnings many times over. The tables give the sizes.
    warnings.filterwarnings("ignore", "The noise is as large|The model has not converged", up.UnpooledWarning)

    pima, heart = both = studies(data)
    units_and_privacy(both)
    network(pima)
    forests(both, out)
    participation(both, out)
    timing(out)
    stability(both, out)
    other_studies.screen(heart)
    other_studies.clusters(data)
    other_studies.case_mix(data)
    if find_spec("jax"):
        other_studies.mimic(data)
        other_studies.order()
    else:
        print('\nThe recurrent model was skipped. It needs: pip install ".[jax]"')


if __name__ == "__main__":
    main()
