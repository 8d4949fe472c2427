"""Times to an event: survival and incidence curves, and the log-rank test."""

from bisect import bisect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from unpooled.report.blocks import Block, Plot, Table, Text
from unpooled.report.layout import number
from unpooled.report.material import Material, Part
from unpooled.report.scales import sample, tested

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_CURVES = 8
_POINTS = 8


def curves_headline(material: Material, part: Part) -> str:
    return f"The curves follow {sample(part)} until “{material.outcome(part)}”."


def curves(material: Material, part: Part) -> Iterator[Block]:
    data, by = part.data, part.data["by"]
    groups = data["groups"]
    unseen = "not reached" if data["exact"] else "not seen"
    rows = []
    for each in groups:
        median = unseen if each["median"] is None else f"{each['median']:,.5g}"
        rows.append([each["group"], each["n"], each["events"], median])
    caption = f"Events of “{material.outcome(part)}”, and the median of “{material.label(data['time'])}”"
    yield Table("groups", _grouped(material, part, caption), ["Group", "N", "Events", "Median"], rows)
    names = {key: f"{material.label(by[0])}: {key}" if len(by) == 1 else key for key in data["curves"]}
    smallest = sorted(groups, key=lambda each: -(each["n"] or 0))[_MOST_CURVES:]
    yield curve_plot(material, part, data["measure"], names, {each["group"] for each in smallest})


def _grouped(material: Material, part: Part, caption: str) -> str:
    by = ", ".join(map(material.label, part.data["by"]))
    return f"{caption}, by {by}" if by else caption


def curve_plot(
    material: Material, part: Part, measure: str, names: Mapping[str, str], undrawn: Iterable[str] = ()
) -> Plot:
    """`measure` is survival or incidence. `names` has the words for each curve, in their order."""
    data, found = part.data, part.data["curves"]
    keys = ("time", measure, "low", "high", "at_risk")
    drawn = [key for key in names if key not in undrawn]
    time = material.label(data["time"])

    # An effect's curves are known at some times only, and can be compared only while all arms are followed.
    steps = data["exact"] and not part.is_effect
    ends = [each["time"][-1] for each in found.values()]
    end = (data["horizon"] or min(ends)) if part.is_effect else max(ends)

    def draw() -> "Figure":
        from unpooled.report import drawing, figures

        colours, shown = drawing.colours(drawn), []
        for key in drawn:
            columns = (found[key][each][: bisect(found[key]["time"], end)] for each in keys)
            shown.append(figures.Curve._make([names[key], *columns, colours[key]]))
        axis = "Free of the event" if measure == "survival" else "Cumulative incidence"
        return figures.curves(shown, time, axis, steps)

    def table(caption: str, places: Callable[[int], Iterable[int]]) -> Table:
        rows, records = [], []
        for key, name in names.items():
            for place in places(len(found[key]["time"])):
                at, *band, at_risk = point = [found[key][each][place] for each in keys]
                rows.append([name, f"{at:,g}", *("" if x is None else f"{x:.3f}" for x in band), at_risk])
                records.append({"group": name, **dict(zip(keys, point, strict=True))})
        header = ["Group", "Time", measure.capitalize(), "Low (95%)", "High (95%)", "At risk"]
        return Table("curves-table", caption, header, rows, records=records)

    caption = f"Time to “{material.outcome(part)}”"
    if len(drawn) < len(names):
        caption += f", in the {len(drawn)} largest groups"
    note = "Bands are pointwise 95% intervals. Each number at risk stands at its own time."
    if not steps:
        note += " Straight lines join the times at which the curves are known."
    if part.is_effect:
        note += " The curves are weighted to the target population; the numbers at risk are not."
    subject = "The adjusted curves" if part.is_effect else "The curves"
    some = table(f"{subject}, at some values of “{time}”", _evenly_spaced)
    return Plot("curves", caption, draw, note, some, lambda: table(subject, range))


def _evenly_spaced(length: int) -> list[int]:
    return sorted({round((length - 1) * step / _POINTS) for step in range(1, _POINTS + 1)})


def log_rank_headline(material: Material, part: Part) -> str:
    return f"The log-rank test of equal hazards gives {tested(part.data['p_value'])}, from {sample(part)}."


def log_rank(material: Material, part: Part) -> Iterator[Block]:
    data = part.data
    yield Text(
        f"Log-rank test of “{material.outcome(part)}” by “{material.label(data['time'])}”: chi-square "
        f"{number(data['statistic'])}, df {data['df']}, {tested(data['p_value'])}."
    )
    rows = [
        [each["group"], each["observed"], None if each["expected"] is None else number(each["expected"])]
        for each in data["groups"]
    ]
    yield Table("groups", _grouped(material, part, "Events"), ["Group", "Observed", "Expected"], rows)
