"""A report's figures. Sections import this late, since matplotlib is slow to load."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator, NullLocator, PercentFormatter

from unpooled.report.blocks import Data
from unpooled.report.drawing import COLOURS, FAINT, INK, SOFT, canvas, colours, short
from unpooled.report.estimates import Line
from unpooled.report.scales import Scale

_ROW = 0.21
_MARKS = {"minor": ("s", 4, SOFT), "major": ("D", 5.5, INK), "main": ("D", 7, COLOURS["treated"])}


def flow(stages: Sequence[tuple[str, str]], arms: Mapping[str, str]) -> Figure:
    """Each stage has a box, and beside the arrow that follows it, who was left out."""
    rows = len(stages) + bool(arms)
    with canvas(0.85 * rows - 0.2) as figure:
        axes = figure.add_subplot(xlim=(0, 1), ylim=(rows - 0.65, -0.35))
        axes.set_axis_off()

        def box(x: float, y: float, width: float, text: str, edge: str = INK) -> None:
            """Lines are set one by one, so that they stay centred in whatever font the reader has."""
            axes.add_patch(
                Rectangle((x - width / 2, y - 0.25), width, 0.5, facecolor="white", edgecolor=edge, zorder=2)
            )
            lines = text.split("\n")
            for place, line in enumerate(lines):
                axes.text(
                    x, y + 0.19 * (place - (len(lines) - 1) / 2), line, ha="center", va="center_baseline"
                )

        def arrow(start: tuple[float, float], end: tuple[float, float]) -> None:
            line = {"arrowstyle": "-|>", "color": SOFT, "shrinkA": 0, "shrinkB": 0, "linewidth": 0.9}
            axes.annotate("", end, start, arrowprops=line, zorder=1)

        for row, (stage, lost) in enumerate(stages):
            box(0.4, row, 0.34, stage)
            if row + 1 < len(stages):
                arrow((0.4, row), (0.4, row + 0.75))
                arrow((0.4, row + 0.47), (0.62, row + 0.47))
                box(0.8, row + 0.47, 0.36, lost, FAINT)
        pitch = min(0.36, 0.99 / max(len(arms), 1))
        first = max(0.4 - pitch * (len(arms) - 1) / 2, pitch / 2)
        for place, (arm, text) in enumerate(arms.items()):
            x = first + place * pitch
            axes.plot(
                [0.4, 0.4, x], [rows - 2, rows - 1.55, rows - 1.55], color=SOFT, linewidth=0.9, zorder=1
            )
            arrow((x, rows - 1.55), (x, rows - 1.25))
            box(x, rows - 1, pitch * 8 / 9, text, colours([*arms])[arm])
    return figure


def overlap(edges: Sequence[float], panels: Mapping[str, Data], arms: Mapping[str, str]) -> Figure:
    """Mirrored histograms of each arm's propensities: shares of the arm, or counts on a log scale.

    Where an end bin holds most of an arm, shares would hide the few patients on whom an estimate rests.
    """
    arms_counts = [each[arm] for each in panels.values() for arm in COLOURS]
    lopsided = any(max(each[0], each[-1]) > sum(each) / 2 > 100 for each in arms_counts)
    columns = min(len(panels), 3 if len(panels) in (5, 6, 9) else 4)
    rows = math.ceil(len(panels) / columns)
    with canvas(2.7 if len(panels) == 1 else 0.7 + 1.35 * rows) as figure:
        grid = figure.subplots(rows, columns, squeeze=False).ravel()
        for axes, (title, counts) in zip(grid, panels.items(), strict=False):
            tallest = 0.05
            for arm, side in (("treated", 1), ("control", -1)):
                shares = np.array(counts[arm]) / (1 if lopsided else max(sum(counts[arm]), 1))
                axes.stairs(side * shares, edges, fill=True, color=COLOURS[arm])
                tallest = max(tallest, shares.max())
            axes.axhline(0, color=INK, linewidth=0.6)
            axes.set(xlim=(0, 1), title=short(title, 96 // columns))
            axes.xaxis.set_major_formatter("{x:g}")
            (_counts if lopsided else _shares)(axes, tallest)
        for axes in grid[len(panels) :]:
            axes.remove()
        figure.supxlabel("Propensity: the chance of treatment, given the covariates", size="medium")
        figure.supylabel("Patients (log scale)" if lopsided else "Share of the arm", size="medium")
        handles = grid[0].patches[:2]
        figure.legend(handles, [short(arms[arm]) for arm in COLOURS], loc="outside upper center", ncols=2)
    return figure


def _shares(axes: Axes, tallest: float) -> None:
    axes.set_ylim(-1.08 * tallest, 1.08 * tallest)
    axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10], symmetric=True))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{abs(share):.0%}"))


def _counts(axes: Axes, tallest: float) -> None:
    top = math.ceil(math.log10(max(tallest, 10)))
    axes.set_yscale("symlog", linthresh=1, linscale=0.4)
    axes.set_yticks(
        [0, *(side * 10**power for power in range(top, 0, -math.ceil(top / 2)) for side in (1, -1))]
    )
    axes.minorticks_off()
    axes.set_ylim(-(10**top), 10**top)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda count, _: f"{abs(count):,.0f}"))


def balance(names: Sequence[str], before: Sequence[float], after: Sequence[float], limit: float) -> Figure:
    with canvas(0.95 + 0.17 * len(names)) as figure:
        axes, rows = figure.add_subplot(), np.arange(len(names))
        axes.axvspan(0, limit, color="#edf3ee", linewidth=0)
        axes.axvline(limit, color=SOFT, linewidth=0.7, linestyle="--")
        axes.hlines(rows, np.abs(before), np.abs(after), color=FAINT, linewidth=0.8)
        for values, name, face in ((before, "Before", "white"), (after, "After", COLOURS["treated"])):
            mark = {"markerfacecolor": face, "color": COLOURS["treated"], "ms": 4.5, "clip_on": False}
            axes.plot(np.abs(values), rows, "o", label=f"{name} weighting", **mark)  # type: ignore[arg-type]
        axes.set_xlim(0, 1.05 * max([1.4 * limit, *np.abs(before), *np.abs(after)]))
        axes.set_xlabel("Absolute standardised difference between the arms")
        _name_rows(axes, names)
        figure.legend(loc="outside upper center", ncols=2)
    return figure


def forest(lines: Sequence[Line], scale: Scale) -> Figure:
    drawn = {row: line.estimate for row, line in enumerate(lines) if line.estimate}
    ends = np.array([[each["ci"][0], each["estimate"], each["ci"][1]] for each in drawn.values()])
    ends = np.log(ends.clip(1e-300, 1e300)) if scale.ratio else ends * scale.factor
    low, high = _window(ends)
    main = [each for _, each, weight in lines if each and weight == "main"]
    digits = scale.digits(main[0]) if main else None
    back = np.exp if scale.ratio else np.asarray
    with canvas(0.75 + _ROW * len(lines)) as figure:
        axes = figure.add_subplot(xscale="log" if scale.ratio else "linear", xlim=back([low, high]))
        axes.axvline(scale.null, color=SOFT, linewidth=0.8)
        for row, values in zip(drawn, ends, strict=True):
            marker, size, colour = _MARKS[lines[row].weight]
            start, middle, end = back(values.clip(low, high))
            axes.plot([start, end], [row, row], color=colour, linewidth=size / 4, solid_capstyle="butt")
            if low <= values[1] <= high:
                axes.plot(middle, row, marker, color=colour, ms=size)
            for x, arrow, cut in ((start, "<", values[0] < low), (end, ">", values[2] > high)):
                axes.plot([x] * int(cut), [row] * int(cut), arrow, color=colour, ms=4, clip_on=False)
            if lines[row].weight == "main":
                axes.axvline(middle, color=colour, linewidth=0.6, linestyle=":", zorder=1)
        if scale.ratio:
            axes.xaxis.set_major_locator(FixedLocator(_round_ratios(low, high)))
            axes.xaxis.set_minor_locator(NullLocator())
        else:
            axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter("{x:,g}")
        axes.set_xlabel(f"{scale.title} (95% CI)")
        axes.spines["left"].set_visible(False)
        _name_rows(axes, [line.name for line in lines])
        right = axes.secondary_yaxis("right")
        right.set_ticks(range(len(lines)), [scale.cell(each, digits) if each else "" for _, each, _ in lines])
        right.tick_params(length=0, pad=8)
        right.spines["right"].set_visible(False)
        for line, *labels in zip(lines, axes.get_yticklabels(), right.get_yticklabels(), strict=True):
            for label in labels:
                label.set_fontweight("bold" if line.weight == "main" or not line.estimate else "normal")
    return figure


def _window(ends: np.ndarray) -> tuple[float, float]:
    """No effect and every usual interval. One that is far wider is cut, and would squash the rest."""
    widths = ends[:, 2] - ends[:, 0]
    usual = ends[widths <= 5 * np.median(widths)]
    low, high = min(usual.min(), 0.0), max(usual.max(), 0.0)
    margin = 0.06 * (high - low) or 1.0
    return low - margin, high + margin


def _round_ratios(low: float, high: float) -> list[float]:
    if high - low < math.log(3):
        return [*MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(math.exp(low), math.exp(high))]
    if high - low < math.log(200):
        return [step * 10.0**power for power in range(-3, 4) for step in (1, 2, 5)]
    stride = math.ceil((high - low) / math.log(10) / 6)
    return [10.0 ** (stride * power) for power in range(-6, 7) if abs(stride * power) < 300]


def _name_rows(axes: Axes, names: Sequence[str]) -> None:
    axes.set_yticks(range(len(names)), [*map(short, names)])
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params("y", length=0, pad=6)


class Curve(NamedTuple):
    """A curve from time 0, with its band. `at_risk` has a count at each time, or None if hidden."""

    name: str
    time: Sequence[float]
    value: Sequence[float]
    low: Sequence[float]
    high: Sequence[float]
    at_risk: Sequence[float | None]
    colour: str | None = None


def curves(shown: Sequence[Curve], time: str, value: str, steps: bool) -> Figure:
    """Exact curves are steps, and those on a grid are joined by straight lines."""
    last, start = max(curve.time[-1] for curve in shown) or 1.0, shown[0].value[0]
    ticks = [each for each in MaxNLocator(7, steps=[1, 2, 2.5, 5, 10]).tick_values(0, last) if each <= last]
    with canvas(3.5 + 0.18 * len(shown)) as figure:
        axes, under = figure.subplots(2, height_ratios=[2.9, 0.18 * len(shown) + 0.05])
        lines = []
        for row, curve in enumerate(shown):
            x, y, low, high = (np.array(each, float) for each in curve[1:5])
            lines += axes.plot(
                x, y, drawstyle="steps-post" if steps else "default", color=curve.colour, linewidth=1.4
            )
            band = {"color": lines[-1].get_color(), "alpha": 0.16, "linewidth": 0}
            axes.fill_between(x, low, high, step="post" if steps else None, **band)
            for at, count in _at_risk(curve, ticks):
                under.text(at, row, "" if count is None else f"{count:,.0f}", ha="center", va="center")
        axes.set(
            xlim=(0, 1.02 * last),
            ylim=(0, 1.01 if start else None),
            xticks=ticks,
            xlabel=short(time),
            ylabel=value,
        )
        axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
        axes.xaxis.set_major_formatter("{x:,g}")
        axes.grid(axis="y", color="#edf0f3")
        axes.set_axisbelow(True)
        axes.legend(
            lines, [short(curve.name) for curve in shown], loc="lower left" if start else "upper left"
        )
        _name_rows(under, [short(curve.name, 24) for curve in shown])
        under.set(xlim=axes.get_xlim(), xticks=[], frame_on=False)
        under.tick_params("y", pad=18)
        under.set_title("Number at risk", loc="left", weight="bold")
        under.set_visible(any(count is not None for curve in shown for count in curve.at_risk))
    return figure


def _at_risk(curve: Curve, ticks: Sequence[float]) -> Iterator[tuple[float, float | None]]:
    """Counts are known only at the curve's own times, so each stands at the one nearest to a tick."""
    before = -math.inf
    for tick in ticks:
        place = int(np.abs(np.array(curve.time) - tick).argmin())
        if curve.time[place] - before > ticks[-1] / 14:
            before = curve.time[place]
            yield before, curve.at_risk[place]
