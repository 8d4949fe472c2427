"""Tables and forest plots of estimates, which all kinds of result share."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from unpooled.report.blocks import Block, Data, Marked, Plot, Table
from unpooled.report.layout import number, p_value
from unpooled.report.material import Material, Part
from unpooled.report.scales import Scale, record

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LINES = 40


class Line(NamedTuple):
    """A row of a forest plot. Without an estimate it is a heading. `weight` is minor, major or main."""

    name: str
    estimate: Data | None = None
    weight: str = "minor"


def estimate_table(
    name: str, caption: str, lines: Sequence[Line], scale: Scale, tests: bool = False
) -> Table:
    """With `tests` it has p-values."""
    header = ["", f"{scale.title} (95% CI)", "SE of log" if scale.ratio else "SE"]
    if tests:
        header.append("p")
    rows, style = list[list[object]](), ""
    for label, each, weight in lines:
        if each is None:
            rows.append([Marked(label, "heading"), *("" for _ in header[1:])])
            style = "level"
            continue
        rows.append([Marked(label, "" if weight == "main" else style), *scale.cells(each)])
        if tests:
            rows[-1].append(p_value(each["p_value"]))
    records = [record(each, name=label) for label, each, _ in lines if each]
    return Table(name, caption, header, rows, records=records)


def forest(
    name: str, caption: str, lines: Sequence[Line], scale: Scale, note: str = "", table: Table | None = None
) -> Plot:
    """A long plot is cut short, but keeps the main lines at its end."""
    if len(lines) > _MOST_LINES:
        caption += f": the first {_MOST_LINES} lines"
        lines = [each for place, each in enumerate(lines) if place < _MOST_LINES or each.weight == "main"]

    def draw() -> "Figure":
        from unpooled.report import figures

        return figures.forest(lines, scale)

    return Plot(name, caption, draw, note, table)


def released(material: Material, part: Part) -> Iterator[Block]:
    """A private count, mean or histogram."""
    lines = [Line(each["name"], each) for each in part.data["terms"]]
    yield estimate_table("terms", part.data["title"], lines, Scale("Estimate"))


def folded_records(name: str, caption: str, records: Sequence[Data]) -> Iterator[Table]:
    """A result's list of records as it stands, for CSV and for readers who unfold it."""
    if not records:
        return
    keys = list(dict.fromkeys(key for each in records for key in each))
    header = [key.replace("_", " ").capitalize() for key in keys]
    rows = [[_plainly(each.get(key, "")) for key in keys] for each in records]
    texts = [isinstance(records[0].get(key), str | list) for key in keys]
    yield Table(name, caption, header, rows, words=[*texts, False].index(False), most=0)


def _plainly(value: object) -> object:
    if isinstance(value, list | tuple):
        return ", ".join(str(_plainly(each)) for each in value)
    return number(value) if isinstance(value, float) else value
