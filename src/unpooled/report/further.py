"""Secondary analyses, subgroups, and how far the answer moves when the analysis does."""

from collections.abc import Iterator
from dataclasses import replace

from unpooled.report.blocks import Block, Table, Text
from unpooled.report.estimates import Row, estimates, forest
from unpooled.report.layout import p_value
from unpooled.report.material import Material, Part
from unpooled.report.patients import absent
from unpooled.report.scales import effect_scale, record


def secondary(material: Material) -> Iterator[Block]:
    yield from _several(material, "secondary", "Secondary analyses")


def sensitivity(material: Material) -> Iterator[Block]:
    primary, parts = material.primary, material.having("sensitivity")
    if primary.is_effect:
        scale = effect_scale(primary)
        rows: list[Row] = [
            (each.name, each.data, "major")
            for each in parts
            if each.is_effect and effect_scale(each) == scale
        ]
        if rows:
            yield forest(
                "sensitivity",
                "The estimate under other choices",
                [("Primary analysis", primary.data, "main"), *rows],
                scale,
            )
    yield from _several(material, "sensitivity", "Sensitivity analyses")


def _several(material: Material, role: str, caption: str) -> Iterator[Block]:
    parts = material.having(role)
    if effects := [each for each in parts if each.is_effect]:
        rows = [
            [
                each.name,
                _described(material, each),
                each.data["n"],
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
        elif not part.is_effect or (part.is_survival and role == "secondary"):
            for block in estimates(material, part):
                if isinstance(block, Text):
                    yield block
                else:
                    yield replace(
                        block, name=f"{role}-{number}-{block.name}", caption=f"{part.name}: {block.caption}"
                    )


def _described(material: Material, part: Part) -> str:
    primary = material.primary
    if primary.is_effect and part.data["estimand"] == primary.data["estimand"]:
        return effect_scale(part).title
    return f"{effect_scale(part).title}, in {part.population}"
