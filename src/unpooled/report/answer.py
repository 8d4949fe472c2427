"""The answer in plain words, which opens a report."""

from collections.abc import Iterator

from unpooled.report.assumptions import AGREEMENT, checks
from unpooled.report.blocks import Block, Text
from unpooled.report.material import PLANNED, Material, Part
from unpooled.report.scales import effect_scale, joined, mean_scale, sample


def answer(material: Material) -> Iterator[Block]:
    part = material.primary
    yield from differences(material)
    yield Text(material.headline(part), "lead")
    if question := material.words.get("question"):
        yield Text(question, title="Question")
    if part.is_effect:
        yield Text(_reading(material, part))
    elif part.sort == "regression":
        yield Text(f"The model was fitted to {sample(part)}. Its terms are associations, not effects.")
    elif part.sort == "design":
        yield Text(f"The design rests on {sample(part)}. Settle it now, before anyone sees an outcome.")
    if material.guarantee:
        yield Text(material.guarantee, title="Privacy")
    yield from cautions(material)
    for note in dict.fromkeys(part.data["warnings"]):
        if not any(note in check.finding for check in checks(material)):
            yield Text(note, "caution", "Warning")
    for each in material.parts:
        if each.absence and each.role in PLANNED:
            yield Text(each.absence, "caution", f"No result for “{each.name}”")


def differences(material: Material) -> Iterator[Text]:
    """A caution for each finding of the data-quality check. These precede the estimates that they affect."""
    for each in material.differences or ():
        advice = "The plan accepts this." if each["accepted"] else each["cure"]
        yield Text(f"{each['text']} {advice}", "caution", f"Check “{each['column']}”")


def cautions(material: Material) -> Iterator[Text]:
    for check in checks(material):
        if check.verdict == "Caution" and check.topic != AGREEMENT:
            yield Text(check.finding, "caution", check.topic)


def _reading(material: Material, part: Part) -> str:
    cause = "only if the covariates hold every confounder, which no data can show"
    if part.is_randomised:
        cause = "if assignment was random, as the analyst declared"
    return (
        f"The estimate is for {part.population}, and rests on {sample(part)}. {_chance(material, part)} "
        f"It is an effect of treatment {cause}."
    )


def _chance(material: Material, part: Part) -> str:
    """Whether the intervals leave room for no effect."""
    data, scale = part.data, effect_scale(part)
    if part.has_many_arms:
        clear = [each["arm"] for each in data["contrasts"] if not scale.includes_null(each)]
        arms = joined(map(material.arm_words, clear)) or "no arm"
        return f"The interval excludes {scale.null:g} for {arms}, with no allowance for the number of arms."
    if scale.includes_null(data):
        allowed = "an effect in either direction, or none"
        return f"The interval includes {scale.null:g}, so the data allow {allowed}."
    direction = "higher" if data["estimate"] > scale.null else "lower"
    measure = "hazard" if part.is_survival_effect else mean_scale(part).name.lower()
    return f"The whole interval lies on the side of a {direction} {measure} with treatment."
