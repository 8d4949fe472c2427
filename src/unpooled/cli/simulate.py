"""The command that repeats the papers' simulations."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter, validators

from unpooled.cli.app import app
from unpooled.cli.options import Json
from unpooled.cli.output import emit, status


@app.command(sort_key=4)
def simulate(
    *,
    runs: Annotated[int, Parameter(validator=validators.Number(gte=2))] = 100,
    design: tuple[Literal["A", "B", "trials"], ...] = (),
    overlap: tuple[Literal["none", "poor", "good"], ...] = (),
    scenario: tuple[str, ...] = (),
    method: tuple[str, ...] = (),
    out: Path = Path("simulation"),
    seed: Annotated[int, Parameter(validator=validators.Number(gte=0))] = 0,
    jobs: Annotated[int | None, Parameter(validator=validators.Number(gte=1))] = None,
    as_json: Json = False,
) -> None:
    """Measure estimators' bias, spread and coverage on the designs of Khellaf, Bellet and Josse.

    Parameters
    ----------
    runs
        Simulated studies for each overlap or scenario.
    design
        A or B, by default both; or trials, for several randomised trials.
    overlap
        In A and B, the second site's overlap. Repeat it for several; by default all.
    scenario
        In trials: equal, small, sizes, allocation, shift or centres. By default all.
    method
        In trials, a method of trial-ate, which runs with and without site effects. By default all.
    out
        The folder for table.csv and boxplots.png, which replace any already there.
    seed
        The first study's seed.
    jobs
        Processes to use. By default one for every 10 runs, up to the cores.
    """
    from unpooled.report.simulations import simulation_table, write_box_plots, write_table
    from unpooled.study.simulate import repeat, settings, summarise

    chosen = settings(
        design or (("trials",) if scenario or method else ("A", "B")), overlap, scenario, method
    )
    out.mkdir(parents=True, exist_ok=True)
    jobs = jobs or max(min(os.cpu_count() or 1, runs // 10), 1)
    cells: list[dict[str, Any]] = []
    with status("Simulating") as show:
        for labels, draw, estimators in chosen:
            studies, name = [], ", ".join(f"{key} {value}" for key, value in labels.items())
            for study in repeat(draw, estimators, range(seed, seed + runs), jobs):
                studies.append(study)
                show(f"{name}: {len(studies)} of {runs} runs")
            cells += [labels | summarise(studies, each) for each in estimators]
    if "scenario" in cells[0]:
        cells = [{key: value for key, value in cell.items() if key != "site_test"} for cell in cells]
    write_table(cells, out / "table.csv")
    write_box_plots(cells, out / "boxplots.png")
    figures = [{key: value for key, value in cell.items() if key != "errors"} for cell in cells]
    emit(
        {"cells": figures},
        lambda _: f"{simulation_table(cells)}\n\nWrote table.csv and boxplots.png in {out}.",
        as_json,
    )
