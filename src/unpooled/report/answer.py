"""The answer in plain words, which opens a report."""

from collections.abc import Iterator

from unpooled.report.assumptions import AGREEMENT, Check, checks, largest_imbalance
from unpooled.report.blocks import Block, Text
from unpooled.report.estimates import regression_scale
from unpooled.report.layout import paragraph, table
from unpooled.report.material import PLANNED, Material, Part
from unpooled.report.regressions import entangled, standalone
from unpooled.report.scales import (
    RISK_DIFFERENCE,
    counted,
    effect_scale,
    is_risk,
    joined,
    mean_scale,
    size,
    tested,
)

_MOST_TERMS = 5


def headline(material: Material, part: Part) -> str:
    data = part.data
    if part.is_effect:
        return _survival(material, part) if part.is_survival else _effect(material, part)
    if part.is_regression:
        return _regression(material, part)
    if "balance" in data:
        verdict = "support" if data["supported"] else "can't support"
        return (
            f"The data {verdict} the {data['estimand'].upper()}. No outcome was read. "
            f"{largest_imbalance(material, part)}"
        )
    if "curves" in data:
        return f"The curves follow {_sample(part)} until “{material.outcome(part)}”."
    if "statistic" in data:
        return f"The log-rank test of equal hazards gives {tested(data['p_value'])}, from {_sample(part)}."
    return f"This report covers {_sample(part)}."


def _sample(part: Part) -> str:
    about = "about " * bool(part.data.get("privacy"))
    return f"{about}{counted(part.data['n'], 'patient')} at {counted(part.n_sites, 'site')}"


def _arms(material: Material, part: Part, treated: str, control: str) -> str:
    if material.arms:
        return f"{treated} with {material.arms['treated']} and {control} with {material.arms['control']}"
    return f"{treated} with treatment ({material.treatment(part)}) and {control} without it"


def _effect(material: Material, part: Part) -> str:
    data, scale, means = part.data, effect_scale(part), mean_scale(part)
    contrast = f"{scale.name.lower()} of {scale.phrase(data)}"
    contrast = ("an " if contrast[0] in "aeiou" else "a ") + contrast
    if not data.get("means"):
        return (
            f"The effect of {material.treatment(part)} on “{material.outcome(part)}” is estimated as "
            f"{contrast}."
        )
    digits = means.digits(data["means"]["treated"]) if scale.ratio else scale.digits(data)
    arms = (
        means.number(data["means"][arm]["estimate"], digits) + means.unit for arm in ("treated", "control")
    )
    return (
        f"The estimated {'risk' if is_risk(part) else 'mean'} of “{material.outcome(part)}” is "
        f"{_arms(material, part, *arms)}: {contrast}."
    )


def _survival(material: Material, part: Part) -> str:
    data = part.data
    ratio = f"The hazard ratio for “{material.outcome(part)}” is {effect_scale(part).phrase(data)}."
    if data["horizon"] is None:
        return ratio
    digits = RISK_DIFFERENCE.digits(data["risk_difference"])
    risks = (f"{data['risks'][arm]['estimate']:.{digits}%}" for arm in ("treated", "control"))
    return (
        f"{ratio} When “{material.label(data['time'])}” reaches {data['horizon']:,g}, the estimated risk is "
        f"{_arms(material, part, *risks)}: a difference of {RISK_DIFFERENCE.phrase(data['risk_difference'])}."
    )


def _regression(material: Material, part: Part) -> str:
    scale, terms = regression_scale(part)
    alone, tied = standalone(part), joined(map(material.label, entangled(part)))
    slopes = [term for term in terms if term["name"] in alone]
    named = [f"{scale.phrase(term)} for {material.label(term['name'])}" for term in slopes[:_MOST_TERMS]]
    lead = (
        f"With the model's other terms held fixed, the {scale.name.lower()} is {joined(named)}."
        if named
        else f"The model has {counted(len(terms), 'coefficient')}."
    )
    rest = f" The table has {counted(len(slopes) - len(named), 'more term')}." * (len(slopes) > len(named))
    together = (
        f" No one {scale.name.lower()} describes a variable that enters as a curve or through several terms: "
        f"here, {tied}."
    )
    return lead + rest + together * bool(tied)


def _reading(part: Part) -> str:
    data, scale = part.data, effect_scale(part)
    direction = "higher" if data["estimate"] > scale.null else "lower"
    chance = (
        f"The interval includes {scale.null:g}, so the data allow an effect in either direction, or none."
        if scale.includes_null(data)
        else f"The whole interval lies on the side of a {direction} "
        f"{'hazard' if part.is_survival else 'risk' if is_risk(part) else 'mean'} with treatment."
    )
    cause = (
        "It is an effect of treatment if assignment was random, as the analyst declared."
        if part.is_randomised
        else (
            "It is an effect of treatment only if the covariates hold every confounder, which no data can "
            "show."
        )
    )
    return f"The estimate is for {part.population}, and rests on {_sample(part)}. {chance} {cause}"


def differences(material: Material) -> Iterator[Text]:
    """What the check of a plan's columns found. It comes before any number that it may spoil."""
    for each in material.differences or ():
        advice = "The plan accepts this." if each["accepted"] else each["cure"]
        yield Text(f"{each['text']} {advice}", "caution", f"Check “{each['column']}”")


def _cautions(material: Material) -> list[Check]:
    return [each for each in checks(material) if each.verdict == "Caution" and each.topic != AGREEMENT]


def answer(material: Material) -> Iterator[Block]:
    part = material.primary
    yield from differences(material)
    yield Text(headline(material, part), "lead")
    if question := material.words.get("question"):
        yield Text(question, title="Question")
    if part.is_effect:
        yield Text(_reading(part))
    elif part.is_regression:
        yield Text(f"The model was fitted to {_sample(part)}. Its terms are associations, not effects.")
    elif "balance" in part.data:
        yield Text(f"The design rests on {_sample(part)}. Settle it now, before anyone sees an outcome.")
    if privacy := material.privacy or (part.data.get("privacy") or {}).get("statement"):
        yield Text(privacy, title="Privacy")
    yield from (Text(check.finding, "caution", check.topic) for check in _cautions(material))
    for note in dict.fromkeys(part.data.get("warnings", ())):
        if not any(note in check.finding for check in checks(material)):
            yield Text(note, "caution", "Warning")
    for each in material.parts:
        if each.absence and each.role in PLANNED:
            yield Text(each.absence, "caution", f"No result for “{each.name}”")


def study_summary(material: Material) -> str:
    """A plan's results for a terminal."""
    sections = [
        f"{paragraph(material.title)}\nPlan {material.digest}",
        *(paragraph(f"{each.title}: {each.text}") for each in differences(material)),
        paragraph(headline(material, material.primary)),
    ]
    rows = [
        [each.name, effect_scale(each).title.lower(), effect_scale(each).cell(each.data), size(each.data)]
        for each in material.parts
        if each.is_effect and each.role in PLANNED
    ]
    if rows:
        sections.append(table(["analysis", "measure", "estimate (95% CI)", "patients"], rows))
    sections += (
        paragraph(f"{each.name}: {headline(material, each)}")
        for each in material.parts[1:]
        if each.data and not each.is_effect and each.role in PLANNED
    )
    sections += map(paragraph, filter(None, (material.privacy, material.unchecked)))
    cautions = _cautions(material)
    return "\n\n".join([*sections, *(paragraph(f"{each.topic}: {each.finding}") for each in cautions)])
