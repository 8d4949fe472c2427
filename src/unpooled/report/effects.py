"""A treatment's effect: each arm, its contrast with the control, and the estimates site by site."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from unpooled.report.blocks import Block, Data, Marked, Table, Text
from unpooled.report.estimates import Line, estimate_table, forest
from unpooled.report.layout import number, p_value
from unpooled.report.material import Material, Part, capital
from unpooled.report.patients import MOST_SITES, absent
from unpooled.report.scales import (
    HAZARD_RATIO,
    RISK,
    RISK_DIFFERENCE,
    Scale,
    counted,
    difference_scale,
    effect_scale,
    indefinite,
    joined,
    mean_scale,
    record,
    site_name,
    tested,
)
from unpooled.report.survival import curve_plot

_Row = tuple[str, Scale, Data, bool]
"""A row of the table of an effect: its name, its scale, its estimate, and whether it is a contrast."""


def mean_effect(material: Material, part: Part) -> Iterator[Block]:
    means, scale = mean_scale(part), effect_scale(part)
    rows = [*_arms(material, part, means.name, means, "means"), *_contrasts(material, part, scale)]
    yield _table(material, part, rows)


def survival_effect(material: Material, part: Part) -> Iterator[Block]:
    rows = [*_contrasts(material, part, HAZARD_RATIO)]
    if (horizon := part.data["horizon"]) is not None:
        time = Scale("Difference in event-free time")
        rows += _arms(material, part, f"Risk at {horizon:,g}", RISK, "risks")
        rows += _contrasts(material, part, RISK_DIFFERENCE, "risk_difference")
        rows += _arms(material, part, f"Mean event-free time up to {horizon:,g}", time, "rmst")
        rows += _contrasts(material, part, time, "rmst_difference")
    yield _table(material, part, rows)
    yield curve_plot(material, part, "survival", {arm: material.arm(arm) for arm in part.arms})


def _arms(material: Material, part: Part, name: str, scale: Scale, key: str) -> Iterator[_Row]:
    for arm in part.arms:
        whom = f" with {material.arms[arm]}" if arm in material.arms else f", {material.arm_words(arm)}"
        yield name + whom, scale, part.data[key][arm], False


def _contrasts(material: Material, part: Part, scale: Scale, key: str = "") -> Iterator[_Row]:
    for name, contrast in material.contrasts(part, scale.name):
        if each := contrast[key] if key else contrast:
            yield name, scale, each, True


def _table(material: Material, part: Part, rows: list[_Row]) -> Table:
    data = part.data
    cells = [
        [
            Marked(replace(scale, name=name).title, "heading" if is_contrast else ""),
            *scale.cells(each),
            p_value(each["p_value"]) if is_contrast else "",
        ]
        for name, scale, each, is_contrast in rows
    ]
    which = "first contrast" if part.has_many_arms else "estimate"
    logged = " on the log scale" if effect_scale(part).ratio else ""
    return Table(
        "effect",
        f"The effect of {material.treatment(part)} on “{material.outcome(part)}”, in {part.population}",
        ["", "Estimate (95% CI)", "SE", "p"],
        cells,
        f"To four digits the {which} is {number(data['estimate'])}, with a standard error of "
        f"{number(data['std_error'])}{logged}.",
        [record(each, name=name) for name, _, each, _ in rows],
    )


def mean_headline(material: Material, part: Part) -> str:
    data, scale, means = part.data, effect_scale(part), mean_scale(part)
    digits = means.digits(data["means"][part.arms[0]]) if scale.ratio else scale.digits(data)
    values = {arm: means.number(each["estimate"], digits) + means.unit for arm, each in data["means"].items()}
    opening = (
        f"The estimated {means.name.lower()} of “{material.outcome(part)}” is "
        f"{_in_each_arm(material, part, values)}"
    )
    return opening + _compared(material, part, scale, scale.name.lower())


def survival_headline(material: Material, part: Part) -> str:
    data = part.data
    ratios = _for_each_contrast(material, part, HAZARD_RATIO)
    subject = f"Against {material.arm_words(part.control)}, the" if part.has_many_arms else "The"
    ratio = f"{subject} hazard ratio for “{material.outcome(part)}” is {ratios}."
    if data["horizon"] is None:
        return ratio
    _, first = material.contrasts(part, "")[0]
    digits = RISK_DIFFERENCE.digits(first["risk_difference"])
    risks = {arm: f"{each['estimate']:.{digits}%}" for arm, each in data["risks"].items()}
    return (
        f"{ratio} When “{material.label(data['time'])}” reaches {data['horizon']:,g}, the estimated risk is "
        f"{_in_each_arm(material, part, risks)}"
        f"{_compared(material, part, RISK_DIFFERENCE, 'difference', 'risk_difference')}"
    )


def _in_each_arm(material: Material, part: Part, values: Mapping[str, str]) -> str:
    if material.arms or part.has_many_arms:
        return joined(f"{values[arm]} with {material.arm_words(arm)}" for arm in part.arms)
    treated, control = (values[arm] for arm in part.arms)
    return f"{treated} with treatment ({material.treatment(part)}) and {control} without it"


def _compared(material: Material, part: Part, scale: Scale, noun: str, key: str = "") -> str:
    """What follows the arms' own figures in a headline."""
    contrasts = _for_each_contrast(material, part, scale, key)
    if part.has_many_arms:
        return f". Against {material.arm_words(part.control)}, the {noun} is {contrasts}."
    return f": {indefinite(noun)} of {contrasts}."


def _for_each_contrast(material: Material, part: Part, scale: Scale, key: str = "") -> str:
    if not part.has_many_arms:
        return scale.phrase(part.data[key] if key else part.data)
    return joined(
        f"{scale.phrase(each[key] if key else each)} with {material.arm_words(each['arm'])}"
        for each in part.data["contrasts"]
    )


def site_test(found: Data) -> str:
    """What the test for site effects found, and what was done about it."""
    test = "" if found["p_value"] is None else f" The test gave {tested(found['p_value'])}."
    return str(found["reason"] + test)


def external_controls(part: Part, gap: Data) -> str:
    return f"External controls differ from like internal ones by {difference_scale(part).phrase(gap)}."


def site_effects(part: Part) -> Iterator[Block]:
    if found := part.site_effects:
        yield Text(f"{capital(found['status'])}. {site_test(found)}", title="Site effects")
        if gap := found["external_controls"]:
            yield Text(external_controls(part, gap))


def by_site(material: Material) -> Iterator[Block]:
    """Local estimates, their meta-analysis and the federated estimate, side by side."""
    part, local = material.primary, material.companion("local")
    if local and not local.data:
        yield absent(local)
    meta = local.data if local and local.data else part.data
    sites = [Line(site_name(each["site"]), each) for each in meta.get("site_estimates") or ()]
    together = []
    if meta is not part.data:
        together.append(Line(f"Meta-analysis of {counted(len(sites), 'site')}", meta, "major"))
    # The plot leaves out the chosen estimate, which is the reported one before its interval was widened.
    chosen = list[Line]()
    if (found := part.site_effects) and found["adjusted"]:
        for key in ("unadjusted", "adjusted"):
            line = Line(f"Federated, {key} for site", found[key], "major")
            (chosen if key == found["chosen"] else together).append(line)
    if not sites and not together:
        return
    source = "Meta-analysis" if part.is_meta_analysis else "Federated"
    together.append(Line(f"{source}, as reported", part.data, "main"))
    heading = "Each site alone"
    if len(sites) > MOST_SITES:
        heading = f"The {MOST_SITES} most precise of {len(sites):,} sites"
        sites.sort(key=lambda line: line.estimate["std_error"] if line.estimate else 0)
    caption = "Estimates"
    if sites and not part.is_meta_analysis:
        caption = "Local, meta-analysis and federated estimates"
    caption, _ = material.contrasts(part, caption)[0]
    scale, note = effect_scale(part), _heterogeneity(part, meta)
    table = estimate_table("forest-table", caption, [*together[::-1], *chosen, *sites], scale)
    table = replace(table, note=note, most=len(together) + len(chosen) + MOST_SITES)
    lines = [Line(heading), *sites[:MOST_SITES], Line("Together"), *together] if sites else together
    yield forest("forest", caption, lines, scale, note, table)


def _heterogeneity(part: Part, meta: Data) -> str:
    notes, able = [], len(meta.get("site_estimates") or ())
    if able and (rest := part.n_sites - able) > 0:
        notes.append(
            f"The meta-analysis lacks {counted(rest, 'site')} with too few patients, one arm or poor "
            "overlap, or whose policy releases no estimate, so it describes other patients than the "
            "federated estimate does."
        )
    if able > 1 and (spread := meta.get("heterogeneity")):
        notes.append(
            f"Heterogeneity between sites: I² is {spread['i_squared']:.0%}, τ² is "
            f"{number(spread['tau_squared'])}, and Q is {number(spread['q'])} ({tested(spread['p_value'])})."
        )
    return " ".join(notes)
