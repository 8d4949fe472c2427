"""The command that repeats the papers' simulations."""

import os
from functools import partial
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
    design: tuple[Literal["A", "B"], ...] = ("A", "B"),
    overlap: tuple[Literal["none", "poor", "good"], ...] = ("none", "poor", "good"),
    out: Path = Path("simulation"),
    seed: Annotated[int, Parameter(validator=validators.Number(gte=0))] = 0,
    jobs: Annotated[int | None, Parameter(validator=validators.Number(gte=1))] = None,
    as_json: Json = False,
) -> None:
    """Measure five estimators' bias, spread and coverage on the designs of Khellaf, Bellet and Josse.

    Parameters
    ----------
    runs
        Simulated studies for each design and overlap.
    design
        The design. Repeat it for both.
    overlap
        The second site's overlap. Repeat it for several.
    out
        The folder for table.csv and boxplots.png, which replace any already there.
    seed
        The first study's seed.
    jobs
        Processes to use. By default one for each core, from 20 runs up.
    """
    from unpooled.report.simulations import simulation_table, write_box_plots, write_table
    from unpooled.study.simulate import DESIGNS, ESTIMATORS, repeat, summarise

    out.mkdir(parents=True, exist_ok=True)
    jobs = jobs or max(min(os.cpu_count() or 1, runs // 10), 1)
    cells: list[dict[str, Any]] = []
    with status("Simulating") as show:
        for name, level in dict.fromkeys((name, level) for name in design for level in overlap):
            studies = []
            for study in repeat(partial(DESIGNS[name], level), ESTIMATORS, range(seed, seed + runs), jobs):
                studies.append(study)
                show(f"Design {name}, overlap {level}: {len(studies)} of {runs} runs")
            cells += [{"design": name, "overlap": level} | summarise(studies, each) for each in ESTIMATORS]
    write_table(cells, out / "table.csv")
    write_box_plots(cells, out / "boxplots.png")
    figures = [{key: value for key, value in cell.items() if key != "errors"} for cell in cells]
    emit(
        {"cells": figures},
        lambda _: f"{simulation_table(cells)}\n\nWrote table.csv and boxplots.png in {out}.",
        as_json,
    )
