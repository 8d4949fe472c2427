"""Sensitivity analyses: how far an effect moves under other choices and assumptions."""

from collections.abc import Iterator, Sequence

from unpooled.report.blocks import Block, Data, Text
from unpooled.report.estimates import Line, estimate_table, forest
from unpooled.report.layout import number
from unpooled.report.material import Material, Part
from unpooled.report.scales import Scale, difference_scale, effect_scale, site_name


def sensitivity(material: Material, part: Part, others: Sequence[Part] = ()) -> Iterator[Block]:
    """Those within an effect's own run, beside a plan's `others` that are on the same scale."""
    scale, found = effect_scale(part), part.data.get("sensitivity") or {}
    lines = [
        Line(name, contrast, "major")
        for each in others
        if each.is_effect and effect_scale(each) == scale
        for name, contrast in material.contrasts(each, each.name)
    ]
    refused = []
    for heading, group in _variations(found).items():
        if estimated := [Line(name, each) for name, each in group if "reason" not in each]:
            lines += [Line(heading), *estimated]
        refused += [Text(each["reason"], "absent", name) for name, each in group if "reason" in each]
    if lines:
        own = material.contrasts(part, f"{part.role.capitalize()} analysis")
        lines = [*(Line(name, each, "main") for name, each in own), *lines]
        caption = "The estimate under other choices"
        table = estimate_table("variations", caption, lines, scale)
        yield forest("sensitivity", caption, lines, scale, table=table)
    yield from refused
    yield from _hidden_confounding(material, part, found)
    missing = found.get("missing_outcomes") or {}
    tips = [
        _tipping_point(part, f"The {arm} arm's missing outcomes", each)
        for arm, each in missing.get("tipping", {}).items()
    ]
    if text := " ".join(filter(None, [missing.get("reason"), *tips])):
        yield Text(text, title="Missing outcomes")
    if (external := found.get("external_bias")) and (
        text := _tipping_point(part, "Their outcomes", external)
    ):
        yield Text(text, title="External controls")


def _variations(found: Data) -> dict[str, list[tuple[str, Data]]]:
    """Named estimates under each heading. One that could not be made has only a `reason`."""
    missing = found.get("missing_outcomes") or {}
    external = found.get("external_bias") or {}
    return {
        "Leaving out one site": [
            (f"Without {site_name(each['site'])}", each) for each in found.get("leave_one_out", ())
        ],
        "Trimming": [(_trimmed(each), each) for each in found.get("trimming", ())],
        "Missing outcomes": [
            (f"At the {end} possible", each) for end, each in (missing.get("bounds") or {}).items()
        ],
        "External controls": [
            (f"Biased by {external['bias']:g}, {end} result", each)
            for end, each in (external.get("bounds") or {}).items()
        ],
    }


def _trimmed(found: Data) -> str:
    size = f" (n = {found['n']:,})" if "n" in found else ""
    return f"Propensity {found['trim']:g} to {1 - found['trim']:g}{size}"


def negative_controls(part: Part) -> tuple[Scale, list[Data]]:
    """Each has units of its own, so none is put in percent."""
    ratio = effect_scale(part).ratio
    found = (part.data.get("sensitivity") or {}).get("negative_controls", ())
    return Scale("Ratio" if ratio else "Difference", ratio), [each for each in found if "reason" not in each]


def _hidden_confounding(material: Material, part: Part, found: Data) -> Iterator[Block]:
    scale, controls = negative_controls(part)
    if controls:
        lines = [Line(material.label(each["outcome"]), each) for each in controls]
        caption = "Negative controls: outcomes that treatment should not change"
        yield estimate_table("negative-controls", caption, lines, scale, tests=True)
    for each in found.get("negative_controls", ()):
        if "reason" in each:
            yield Text(each["reason"], "absent", material.label(each["outcome"]))
    if value := found.get("e_value"):
        limit = "The interval includes no effect already."
        if value["limit"] > 1:
            limit = f"To bring the interval to no effect, {value['limit']:.2f} would do."
        yield Text(
            "To explain the estimate away, a hidden confounder would need risk ratios of "
            f"{value['estimate']:.2f} with both the treatment and the outcome, beyond the covariates. "
            f"{limit}",
            title="E-value",
        )


def _tipping_point(part: Part, subject: str, found: Data) -> str:
    if found["to_null"] is None:
        return ""
    scale = difference_scale(part)
    erase, limit = (
        f"{number(found[key] * scale.factor)} {scale.unit}".strip() for key in ("to_null", "to_limit")
    )
    return (
        f"{subject} carry {found['share']:.1%} of the arm's weight. They would have to be off by {erase} to "
        f"erase the estimate, and by {limit} to bring its nearer limit to no effect."
    )
