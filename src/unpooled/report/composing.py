"""The order of a report's sections."""

from collections.abc import Iterator

from unpooled.report.answer import answer
from unpooled.report.assumptions import assumptions
from unpooled.report.blocks import Block, Section, Text, with_plots
from unpooled.report.document import Report
from unpooled.report.effects import by_site
from unpooled.report.material import Material
from unpooled.report.methods import methods
from unpooled.report.overlap import overlap_and_balance
from unpooled.report.patients import flow, site_counts
from unpooled.report.scales import counted
from unpooled.report.secondary import further_analyses
from unpooled.report.sensitivity import sensitivity
from unpooled.report.site_outputs import site_outputs
from unpooled.report.subgroups import subgroups
from unpooled.report.table_one import baseline
from unpooled.report.target import checklist, protocol, statements


def compose(material: Material) -> Report:
    part = material.primary
    contents = (
        ("answer", "The answer" if part.is_effect else "Summary", answer(material)),
        ("patients", "Patients", _patients(material)),
        ("comparability", "Overlap and balance", overlap_and_balance(material) if part.compares_arms else ()),
        ("estimates", "Estimates", _estimates(material)),
        ("sensitivity-section", "Sensitivity", _sensitivity(material)),
        ("assumptions", "Assumptions and checks", assumptions(material)),
        ("methods", "Methods", [*methods(material), *protocol(material), *statements(material)]),
        ("accounts", "The sites, and what left them", [*site_counts(material), *site_outputs(material)]),
    )
    sections = [Section(name, title, [*with_plots(blocks)]) for name, title, blocks in contents]
    sections = [each for each in sections if each.blocks]
    places = {
        name: number
        for number, section in enumerate(sections, 1)
        for name in (section.name, *(block.name for block in section.blocks if not isinstance(block, Text)))
    }
    if items := [*checklist(material, places)]:
        sections.append(Section("checklist", "Reporting checklist", items))
    if material.plan:
        sections.append(Section("plan", "The plan", [Text(material.plan, "code")]))
    return Report(material.title or _title(material), _subtitle(material), sections, material.digest)


def _patients(material: Material) -> Iterator[Block]:
    part = material.primary
    if part.sort == "description":
        yield from part.presentation.results(material, part)
    if part.has_flow:
        yield flow(material)
    if table := material.companion("baseline"):
        yield baseline(material, table)


def _estimates(material: Material) -> Iterator[Block]:
    part = material.primary
    if part.sort != "description":
        yield from part.presentation.results(material, part)
    if part.is_effect:
        yield from by_site(material)
        yield from subgroups(material, part)
    yield from further_analyses(material, "secondary")


def _sensitivity(material: Material) -> Iterator[Block]:
    if material.primary.is_effect:
        others = [each for each in material.having("sensitivity") if each.data]
        yield from sensitivity(material, material.primary, others)
    yield from further_analyses(material, "sensitivity")


def _title(material: Material) -> str:
    part = material.primary
    words = dict(part.data)
    if part.is_effect:
        words["treatment"] = material.treatment(part)
    if part.is_effect or part.is_time_to_event:
        words["outcome"] = material.outcome(part)
    return part.presentation.title.format_map(words)


def _subtitle(material: Material) -> str:
    part = material.primary
    kind = "An analysis"
    if part.is_effect:
        kind = "A randomised comparison" if part.is_randomised else "An observational comparison"
    elif part.sort == "design":
        kind = "A check of the design, blind to outcomes,"
    return f"{kind} across {counted(part.n_sites, 'site')}"
