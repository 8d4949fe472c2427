"""The table and the box plots of a set of simulations."""

import csv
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
    """A panel for each design and overlap, with a box of each estimator's errors."""
    from matplotlib.figure import Figure

    designs, overlaps = (list(dict.fromkeys(cell[key] for cell in cells)) for key in ("design", "overlap"))
    figure = Figure(figsize=(4.6 * len(overlaps), 3.4 * len(designs)), layout="constrained")
    panels = figure.subplots(len(designs), len(overlaps), sharey="row", squeeze=False)
    for design, row in zip(designs, panels, strict=True):
        row[0].set_ylabel("estimate minus true effect")
        for overlap, panel in zip(overlaps, row, strict=True):
            boxes = [cell for cell in cells if (cell["design"], cell["overlap"]) == (design, overlap)]
            labels = [
                box["estimator"] + f"\n{box['refused']} refused" * bool(box["refused"]) for box in boxes
            ]
            panel.axhline(0, color="grey", linewidth=0.8)
            panel.boxplot([box["errors"] for box in boxes], tick_labels=labels, flierprops={"markersize": 2})
            panel.set_title(f"Design {design}, overlap at site 2: {overlap}")
            panel.tick_params(labelsize=8)
    figure.savefig(path, dpi=110)
