"""The closer looks that an effect takes within its own run: for whom it holds, and how fragile it is."""

from collections.abc import Iterator

from unpooled.report.blocks import Block, Table, Text
from unpooled.report.estimates import MOST_LINES, Row, forest, listed
from unpooled.report.layout import number, p_value
from unpooled.report.material import Material, Part
from unpooled.report.scales import RISK_DIFFERENCE, Scale, effect_scale, is_risk, record, site_name, tested
from unpooled.report.text import Data


def subgroups(material: Material, part: Part) -> Iterator[Block]:
    shown: list[Row] = []
    named: list[Row] = []
    for each in part.data.get("subgroups") or ():
        name = material.label(each["variable"])
        shown.append((name + ("" if each["p_value"] is None else f" ({tested(each['p_value'])})"), None, ""))
        for level in each["levels"]:
            size = f" (n = {level['n']:,})" if level["n"] else ""
            shown.append((_level(each["variable"], level["level"]) + size, level, "major"))
            named.append((f"{name}: {level['level']}", level, ""))
    if shown:
        note = (
            "Each p-value tests whether the effect differs between a variable's levels, with no allowance "
            "for the number of tests."
        )
        cut = f": the first {MOST_LINES} lines" * (len(shown) > MOST_LINES)
        rows = [*shown[:MOST_LINES], ("All", part.data, "main")]
        yield forest("subgroups", f"The effect in subgroups{cut}", rows, effect_scale(part), note)
        yield listed("subgroups-table", "The same as a table", named, effect_scale(part))
    if terms := part.data.get("projection"):
        scale = _differences(part)
        yield Table(
            "projection",
            "How the effect varies with the modifiers",
            ["Term", f"{scale.title} (95% CI)", "p"],
            [[material.label(each["name"]), scale.cell(each), p_value(each["p_value"])] for each in terms],
            "These are the coefficients of the line that lies nearest to patients' own differences.",
            [record(each, term=each["name"]) for each in terms],
        )


def _level(variable: str, level: str) -> str:
    return {"0": "No", "1": "Yes"}.get(level, level) if variable.startswith("I(") else level


def _differences(part: Part) -> Scale:
    return RISK_DIFFERENCE if is_risk(part) else Scale("Mean difference")


def variations(part: Part) -> list[Row]:
    """Lines for the forest of sensitivity analyses. One with a `reason` has no estimate."""
    found = part.data.get("sensitivity") or {}
    missing, external = found.get("missing_outcomes") or {}, found.get("external_bias") or {}
    groups = {
        "Leaving out one site": [
            (f"Without {site_name(each['site'])}", each) for each in found.get("leave_one_out", ())
        ],
        "Trimming": [
            (f"Propensity {each['trim']:g} to {1 - each['trim']:g}", each)
            for each in found.get("trimming", ())
        ],
        "Missing outcomes": [
            (f"At the {end} possible", each) for end, each in (missing.get("bounds") or {}).items()
        ],
        "External controls": [
            (f"Biased by {external['bias']:g}, {end} result", each)
            for end, each in (external.get("bounds") or {}).items()
        ],
    }
    rows: list[Row] = []
    for heading, lines in groups.items():
        rows += [(heading, None, "")] * any("reason" not in each for _, each in lines)
        rows += [(name, each, "minor") for name, each in lines]
    return rows


def negative_controls(part: Part) -> tuple[Scale, list[Data]]:
    """Each has units of its own, so none is put in percent."""
    ratio = effect_scale(part).ratio
    found = (part.data.get("sensitivity") or {}).get("negative_controls", ())
    return Scale("Ratio" if ratio else "Difference", ratio), [each for each in found if "reason" not in each]


def fragility(material: Material, part: Part) -> Iterator[Block]:
    found = part.data.get("sensitivity") or {}
    scale, controls = negative_controls(part)
    if controls:
        rows: list[Row] = [(material.label(each["outcome"]), each, "") for each in controls]
        caption = "Negative controls: outcomes that treatment should not change"
        yield listed("negative-controls", caption, rows, scale, most=None)
    for each in found.get("negative_controls", ()):
        if "reason" in each:
            yield Text(each["reason"], "absent", material.label(each["outcome"]))
    if value := found.get("e_value"):
        limit = (
            f"To bring the interval to no effect, {value['limit']:.2f} would do."
            if value["limit"] > 1
            else "The interval includes no effect already."
        )
        yield Text(
            "To explain the estimate away, a hidden confounder would need risk ratios of "
            f"{value['estimate']:.2f} with both the treatment and the outcome, beyond the covariates. "
            f"{limit}",
            title="E-value",
        )
    missing = found.get("missing_outcomes") or {}
    tips = [
        _tipping(part, f"The {arm} arm's missing outcomes", each)
        for arm, each in missing.get("tipping", {}).items()
    ]
    if text := " ".join(filter(None, [missing.get("reason"), *tips])):
        yield Text(text, title="Missing outcomes")
    if (external := found.get("external_bias")) and (text := _tipping(part, "Their outcomes", external)):
        yield Text(text, title="External controls")


def _tipping(part: Part, subject: str, found: Data) -> str:
    if found["to_null"] is None:
        return ""
    scale = _differences(part)
    erase, limit = (
        f"{number(found[key] * scale.factor)} {scale.unit}".strip() for key in ("to_null", "to_limit")
    )
    return (
        f"{subject} carry {found['share']:.1%} of the arm's weight. They would have to be off by {erase} to "
        f"erase the estimate, and by {limit} to bring its nearer limit to no effect."
    )
