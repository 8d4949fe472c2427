"""Secondary analyses, subgroups, and how far the answer moves when the analysis does."""

from collections.abc import Iterator
from dataclasses import replace

from unpooled.report.blocks import Block, Table, Text
from unpooled.report.estimates import MOST_LINES, Row, estimates, forest, listed
from unpooled.report.layout import p_value
from unpooled.report.material import Material, Part
from unpooled.report.patients import absent
from unpooled.report.scales import effect_scale, record, size
from unpooled.report.sensitivity import fragility, subgroups, variations


def secondary(material: Material) -> Iterator[Block]:
    yield from subgroups(material, material.primary)
    yield from _several(material, "secondary", "Secondary analyses")


def sensitivity(material: Material) -> Iterator[Block]:
    yield from _varied(material, material.primary, material.having("sensitivity"))
    yield from _several(material, "sensitivity", "Sensitivity analyses")


def _varied(material: Material, part: Part, others: list[Part]) -> Iterator[Block]:
    if not part.is_effect:
        return
    scale, own = effect_scale(part), variations(part)
    rows: list[Row] = [
        (each.name, each.data, "major") for each in others if each.is_effect and effect_scale(each) == scale
    ]
    found = [row for row in own if "reason" not in (row[1] or ())]
    if rows or found:
        lines = [(f"{part.role.capitalize()} analysis", part.data, "main"), *rows, *found]
        cut = f": the first {MOST_LINES} lines" * (len(lines) > MOST_LINES)
        yield forest("sensitivity", f"The estimate under other choices{cut}", lines[:MOST_LINES], scale)
        yield listed("variations", "The same as a table", lines, scale)
    yield from (Text(each["reason"], "absent", name) for name, each, _ in own if each and "reason" in each)
    yield from fragility(material, part)


def _several(material: Material, role: str, caption: str) -> Iterator[Block]:
    parts = material.having(role)
    if effects := [each for each in parts if each.is_effect]:
        rows = [
            [
                each.name,
                _described(material, each),
                size(each.data),
                effect_scale(each).cell(each.data),
                p_value(each.data["p_value"]),
            ]
            for each in effects
        ]
        yield Table(
            f"{role}-table",
            caption,
            ["Analysis", "Estimate of", "Patients", "Estimate (95% CI)", "p"],
            rows,
            "Intervals and p-values make no allowance for the number of analyses.",
            [
                record(each.data, analysis=each.name, measure=effect_scale(each).name, n=each.data["n"])
                for each in effects
            ],
            words=2,
        )
    for number, part in enumerate(parts, 1):
        if part.absence:
            yield absent(part)
            continue
        if notes := [each for each in part.data["warnings"] if each not in material.primary.data["warnings"]]:
            yield Text(" ".join(notes), "caution", part.name)
        whole = not part.is_effect or (part.is_survival and role == "secondary")
        for block in (
            *(estimates(material, part) if whole else ()),
            *subgroups(material, part),
            *_varied(material, part, []),
        ):
            if isinstance(block, Text):
                yield replace(block, title=": ".join(filter(None, (part.name, block.title))))
            else:
                folded = isinstance(block, Table) and block.most == 0
                caption = block.caption if folded else f"{part.name}. {block.caption}"
                yield replace(block, name=f"{role}-{number}-{block.name}", caption=caption)


def _described(material: Material, part: Part) -> str:
    primary = material.primary
    if primary.is_effect and part.data["estimand"] == primary.data["estimand"]:
        return effect_scale(part).title
    return f"{effect_scale(part).title}, in {part.population}"
