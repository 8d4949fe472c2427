"""How an effect varies between patients: subgroups, and its projection on continuous modifiers."""

from collections.abc import Iterator
from dataclasses import replace

from unpooled.report.blocks import Block
from unpooled.report.estimates import Line, estimate_table, forest
from unpooled.report.material import Material, Part
from unpooled.report.scales import difference_scale, effect_scale, record, tested

_INTERACTION = (
    "Each p-value tests whether the effect differs between a variable's levels, with no allowance for the "
    "number of tests."
)
_PROJECTION = "This is the best linear projection: the line that lies nearest to patients' own differences."


def subgroups(material: Material, part: Part) -> Iterator[Block]:
    lines, records = [], []
    for each in part.data.get("subgroups") or ():
        name = material.label(each["variable"])
        lines.append(Line(name if each["p_value"] is None else f"{name} ({tested(each['p_value'])})"))
        for level in each["levels"]:
            versus = f", {material.versus(part, level['arm'])}" if part.has_many_arms else ""
            size = f" (n = {level['n']:,})" if level["n"] else ""
            lines.append(Line(_level(each["variable"], level["level"]) + size + versus, level, "major"))
            records.append(record(level, name=f"{name}: {level['level']}{versus}"))
    if lines:
        caption, scale = "The effect in subgroups", effect_scale(part)
        table = estimate_table("subgroups-table", caption, lines, scale)
        table = replace(table, note=_INTERACTION, records=records)
        lines += (Line(name, each, "main") for name, each in material.contrasts(part, "All"))
        yield forest("subgroups", caption, lines, scale, _INTERACTION, table)
    if terms := part.data.get("projection"):
        lines = [Line(material.label(each["name"]), each) for each in terms]
        caption = "How the effect varies with the modifiers"
        table = estimate_table("projection", caption, lines, difference_scale(part), tests=True)
        yield replace(table, note=_PROJECTION, records=[record(each, term=each["name"]) for each in terms])


def _level(variable: str, level: str) -> str:
    return {"0": "No", "1": "Yes"}.get(level, level) if variable.startswith("I(") else level
