"""A plan's analyses beyond the primary one."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from unpooled.report.blocks import Block, Table, Text, with_plots
from unpooled.report.layout import p_value
from unpooled.report.material import Material, Part
from unpooled.report.patients import absent
from unpooled.report.scales import effect_scale, record, size
from unpooled.report.sensitivity import sensitivity
from unpooled.report.subgroups import subgroups


def further_analyses(material: Material, role: str) -> Iterator[Block]:
    """One table of the effects that have this role, and then what each analysis has besides."""
    parts = material.having(role)
    if effects := [each for each in parts if each.data and each.is_effect]:
        yield effects_table(material, effects, f"{role}-table", f"{role.capitalize()} analyses")
    for number, part in enumerate(parts, 1):
        if part.absence:
            yield absent(part)
            continue
        if notes := [each for each in part.data["warnings"] if each not in material.primary.data["warnings"]]:
            yield Text(" ".join(notes), "caution", part.name)
        for block in with_plots(_details(material, part)):
            if isinstance(block, Text):
                yield replace(block, title=": ".join(filter(None, (part.name, block.title))))
            else:
                folded = isinstance(block, Table) and block.most == 0
                caption = block.caption if folded else f"{part.name}. {block.caption}"
                yield replace(block, name=f"{role}-{number}-{block.name}", caption=caption)


def _details(material: Material, part: Part) -> Iterator[Block]:
    if not part.is_effect or (part.is_survival_effect and part.role == "secondary"):
        yield from part.presentation.results(material, part)
    if part.is_effect:
        yield from subgroups(material, part)
        yield from sensitivity(material, part)


def effects_table(material: Material, effects: Sequence[Part], name: str, caption: str) -> Table:
    rows, records = [], []
    for part in effects:
        scale, measure = effect_scale(part), _measure(material, part)
        for label, each in material.contrasts(part, part.name):
            rows.append([label, measure, size(part.data), scale.cell(each), p_value(each["p_value"])])
            records.append(record(each, analysis=label, measure=scale.name, n=part.data["n"]))
    header = ["Analysis", "Estimate of", "Patients", "Estimate (95% CI)", "p"]
    note = "Intervals and p-values make no allowance for the number of analyses."
    return Table(name, caption, header, rows, note, records, words=2)


def _measure(material: Material, part: Part) -> str:
    primary = material.primary
    if primary.is_effect and part.data["estimand"] == primary.data["estimand"]:
        return effect_scale(part).title
    return f"{effect_scale(part).title}, in {part.population}"
