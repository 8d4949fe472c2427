"""The order of a report's sections."""

from dataclasses import replace

from unpooled.report.answer import answer, differences, headline
from unpooled.report.assumptions import assumptions
from unpooled.report.blocks import Block, Section, Text
from unpooled.report.document import Report
from unpooled.report.estimates import by_site, estimates
from unpooled.report.material import Material
from unpooled.report.methods import methods
from unpooled.report.overlap import balance_table, comparability
from unpooled.report.patients import baseline, patients, site_counts
from unpooled.report.scales import counted
from unpooled.report.secondary import secondary, sensitivity
from unpooled.report.sensitivity import subgroups
from unpooled.report.site_outputs import accounts
from unpooled.report.target import checklist, protocol, statements

_TITLES = {"describe": "Characteristics of the patients", "overlap": "Overlap and balance"}


def compose(material: Material) -> Report:
    part = material.primary
    contents: dict[tuple[str, str], list[Block]] = {
        ("answer", "The answer" if part.is_effect else "Summary"): [*answer(material)],
        ("patients", "Patients"): [*patients(material)],
        ("comparability", "Overlap and balance"): [*comparability(material)],
        ("estimates", "Estimates"): [*estimates(material, part), *by_site(material), *secondary(material)],
        ("sensitivity-section", "Sensitivity"): [*sensitivity(material)],
        ("assumptions", "Assumptions and checks"): [*assumptions(material)],
        ("methods", "Methods"): [*methods(material), *protocol(material), *statements(material)],
        ("accounts", "The sites, and what left them"): [*site_counts(material), *accounts(material)],
    }
    sections = [Section(*names, blocks) for names, blocks in contents.items() if blocks]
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


def glance(material: Material) -> list[Block]:
    """A result's main tables, for a notebook."""
    part = material.primary
    tables = [*(baseline if "variables" in part.data else estimates)(material, part)]
    tables += [*subgroups(material, part)]
    if not part.is_effect and "balance" in part.data:
        tables.append(replace(balance_table(material), caption="Standardised differences", most=None))
    cautions = [Text(note, title="Warning") for note in part.data.get("warnings", ())]
    return [
        *differences(material),
        *[Text(headline(material, part))] * ("treatment" in part.data),
        *tables,
        *cautions,
    ]


def _title(material: Material) -> str:
    part = material.primary
    if part.is_effect:
        return f"The effect of {material.treatment(part)} on {material.outcome(part)}"
    if "event" in part.data:
        return f"Time to {material.outcome(part)}"
    return str(part.data.get("formula") or part.data.get("title") or _TITLES.get(part.kind, "Results"))


def _subtitle(material: Material) -> str:
    part = material.primary
    kind = "An analysis"
    if part.is_effect:
        kind = "A randomised comparison" if part.is_randomised else "An observational comparison"
    elif "balance" in part.data:
        kind = "A check of the design, blind to outcomes,"
    return f"{kind} across {counted(part.n_sites, 'site')}"
