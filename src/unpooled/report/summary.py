"""One result at a glance, for a terminal or a notebook, and a plan's results for a terminal."""

from collections.abc import Iterator

from unpooled.report.answer import cautions, differences
from unpooled.report.blocks import Block, Text
from unpooled.report.effects import by_site, site_effects
from unpooled.report.material import PLANNED, Material, Part
from unpooled.report.methods import analysis
from unpooled.report.overlap import overlap_and_balance
from unpooled.report.patients import rows_used
from unpooled.report.secondary import effects_table
from unpooled.report.sensitivity import sensitivity
from unpooled.report.site_outputs import rounds
from unpooled.report.subgroups import subgroups
from unpooled.report.text import as_text


def summary(part: Part, warnings: bool = True) -> str:
    """A result as plain text."""
    return as_text(glance(Material([part], verbatim=True), warnings))


def glance(material: Material, warnings: bool = True) -> Iterator[Block]:
    """The primary result, without the further analyses and the paperwork that its report adds."""
    part = material.primary
    yield from differences(material)
    if part.compares_arms:
        yield Text(material.headline(part))
    yield from part.presentation.results(material, part)
    if method := analysis(material, part):
        yield Text(method, title="Method")
    if part.is_effect:
        yield from site_effects(part)
        yield from by_site(material)
    if part.compares_arms:
        yield from overlap_and_balance(material)
    if part.is_effect:
        yield from subgroups(material, part)
        yield from sensitivity(material, part)
    if part.has_flow:
        yield from rows_used(material)
    if material.guarantee:
        yield Text(material.guarantee, title="Privacy")
    yield Text(rounds(part))
    if warnings:
        yield from (Text(note, title="Warning") for note in part.data["warnings"])


def study_summary(material: Material) -> str:
    """A plan's results as plain text."""
    planned = [each for each in material.parts if each.data and each.role in PLANNED]
    blocks: list[Block] = [
        Text(material.title),
        Text(f"Plan {material.digest}"),
        *differences(material),
        Text(material.headline(material.primary)),
    ]
    if effects := [each for each in planned if each.is_effect]:
        blocks.append(effects_table(material, effects, "effects", "The plan's effects"))
    blocks += (Text(material.headline(each), title=each.name) for each in planned[1:] if not each.is_effect)
    blocks += [Text(material.privacy), Text(material.unchecked), *cautions(material)]
    return as_text(blocks)
