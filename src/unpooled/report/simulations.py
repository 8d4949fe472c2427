"""The table and the box plots of a set of simulations."""

import csv
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from unpooled.report.layout import table

_FORMATS = {
    "bias": ".3f",
    "sd": ".3f",
    "std_error": ".3f",
    "coverage": ".1%",
    "site_test": ".1%",
    "rounds": "d",
}


def _columns(cells: Sequence[Mapping[str, Any]]) -> list[str]:
    return [name for name in cells[0] if name != "errors"]


def simulation_table(cells: Sequence[Mapping[str, Any]]) -> str:
    names = _columns(cells)
    rows = (
        ["-" if cell[name] is None else format(cell[name], _FORMATS.get(name, "")) for name in names]
        for cell in cells
    )
    return table([name.replace("_", " ") for name in names], rows)


def write_table(cells: Sequence[Mapping[str, Any]], path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, _columns(cells), extrasaction="ignore")
        writer.writeheader()
        writer.writerows(cells)


def write_box_plots(cells: Sequence[Mapping[str, Any]], path: Path) -> None:
    """A panel for each overlap or scenario of a design, with a box of each estimator's errors."""
    from matplotlib.figure import Figure

    trials, boxes = "scenario" in cells[0], defaultdict[str, list[Mapping[str, Any]]](list)
    for cell in cells:
        setting = f"scenario: {cell['scenario']}" if trials else f"overlap at site 2: {cell['overlap']}"
        boxes[f"Design {cell['design']}, {setting}"].append(cell)
    across = min(len(boxes) // len({cell["design"] for cell in cells}), 3)
    down = -(-len(boxes) // across)
    figure = Figure(figsize=(4.6 * across, 3.4 * down), layout="constrained")
    panels = figure.subplots(down, across, sharey="none" if trials else "row", squeeze=False)
    for panel in panels.flat[len(boxes) :]:
        panel.remove()
    for row in panels:
        row[0].set_ylabel("estimate minus true effect")
    for (title, own), panel in zip(boxes.items(), panels.flat, strict=False):
        labels = [box["estimator"] + f"\n{box['refused']} refused" * bool(box["refused"]) for box in own]
        panel.axhline(0, color="grey", linewidth=0.8)
        panel.boxplot([box["errors"] for box in own], tick_labels=labels, flierprops={"markersize": 2})
        panel.set_title(title)
        panel.tick_params(labelsize=8)
        panel.tick_params(axis="x", labelrotation=90 * trials)
    figure.savefig(path, dpi=110)
