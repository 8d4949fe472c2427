"""Regressions: their coefficients, and which of those can be read alone."""

import math
from collections import Counter
from collections.abc import Iterator

from unpooled.formula.expressions import columns_in
from unpooled.formula.formulas import Terms, parse_covariates, parse_regression, variables_in
from unpooled.report.blocks import Block, Data, Table, Text
from unpooled.report.estimates import Line, estimate_table, forest
from unpooled.report.layout import number, p_value
from unpooled.report.material import Material, Part
from unpooled.report.scales import Scale, counted, joined, record

_CURVES = ("bs", "cr", "poly")
_MOST_TERMS = 5


def glm(material: Material, part: Part) -> Iterator[Block]:
    data = part.data
    yield from _coefficients(material, part, data["formula"])
    if key := data["ancillary"]:
        lines = [Line(each["name"], each) for each in data[key]]
        yield estimate_table(key, key.replace("_", " ").capitalize(), lines, Scale("Estimate"))
    if data["deviance"] is not None:
        dispersion = "" if key else f"; dispersion {number(data['scale'])}"
        yield Text(f"Deviance {number(data['deviance'])}{dispersion}.")


def cox(material: Material, part: Part) -> Iterator[Block]:
    data = part.data
    caption = (
        f"Cox model of “{material.outcome(part)}” by “{material.label(data['time'])}”, with "
        f"{counted(data['events'], 'event')}"
    )
    yield from _coefficients(material, part, caption)
    tests = data["proportional_hazards"]
    caption = "Tests of proportional hazards"
    if data["imputation"] and data["imputation"]["imputations"]:
        caption += ", in the first imputation"
    rows = [
        [material.label(each["term"]), number(each["statistic"]), each["df"], p_value(each["p_value"])]
        for each in tests
    ]
    note = "A small p means that a hazard ratio changes over time."
    yield Table("proportional-hazards", caption, ["Term", "Chi-square", "df", "p"], rows, note, tests)


def _coefficients(material: Material, part: Part, caption: str) -> Iterator[Block]:
    data, terms = part.data, _terms(part)
    scale, shown = _on_scale(part)
    curves = tuple(f"{each.label}[" for each in variables_in(terms) if each.basis in _CURVES)
    header = ["Term", "Coefficient", "SE", f"{scale.name} (95% CI)", "p"]
    rows, lines = [], []
    for term, each in zip(data["terms"], shown, strict=True):
        label = material.label(term["name"])
        in_curve = any(curve in term["name"] for curve in curves)
        interval = "" if scale.ratio and in_curve else scale.estimated(each)
        rows.append(
            [label, number(term["estimate"]), number(term["std_error"]), interval, p_value(term["p_value"])]
        )
        if not in_curve and term["name"] != "Intercept":
            lines.append(Line(label, each, "major"))
    if not scale.ratio:
        header = [header[0], header[3], header[2], header[4]]
        rows = [[label, interval, error, p] for label, _, error, interval, p in rows]
    note = "A number's term is for one unit more of it, and a level's is against the reference level."
    if tied := joined(map(material.label, _entangled(terms))):
        note += (
            f" The terms of {tied} must be read together: a curve's columns mean nothing one by one, and a "
            "term within an interaction holds only where its partner is 0 or at its reference level."
        )
    if data["aliased"]:
        note += f" Dropped as aliased: {', '.join(data['aliased'])}."
    for label, knots in data["knots"].items():
        note += f" Knots of {label}: {', '.join(f'{knot:g}' for knot in knots)}."
    records = [record(term, term=term["name"]) for term in data["terms"]]
    yield Table("coefficients", caption, header, rows, note, records)
    if lines and part.role == "primary":
        yield forest("terms", "The model's terms", lines, scale)


def headline(material: Material, part: Part) -> str:
    scale, shown = _on_scale(part)
    terms, measure = _terms(part), scale.name.lower()
    tied = _entangled(terms)
    free = [each.label for each in variables_in(terms) if {*tied}.isdisjoint(columns_in(each.expression))]
    levels = tuple(f"{label}[T." for label in free)
    slopes = [each for each in shown if each["name"] in free or each["name"].startswith(levels)]
    named = [f"{scale.phrase(each)} for {material.label(each['name'])}" for each in slopes[:_MOST_TERMS]]
    text = f"The model has {counted(len(shown), 'coefficient')}."
    if named:
        text = f"With the model's other terms held fixed, the {measure} is {joined(named)}."
    if len(slopes) > len(named):
        text += f" The table has {counted(len(slopes) - len(named), 'more term')}."
    if tied:
        text += (
            f" No one {measure} describes a variable that enters as a curve or through several terms: "
            f"here, {joined(map(material.label, tied))}."
        )
    return text


def _on_scale(part: Part) -> tuple[Scale, list[Data]]:
    """The coefficients, exponentiated if the result has a name for exp(coefficient)."""
    if ratio := part.data["ratio"]:
        return Scale(ratio, ratio=True), [*map(_exponentiated, part.data["terms"])]
    return Scale("Coefficient"), part.data["terms"]


def _exponentiated(each: Data) -> Data:
    estimate, *ends = (math.exp(max(min(value, 700), -700)) for value in (each["estimate"], *each["ci"]))
    return {**each, "estimate": estimate, "ci": ends}


def _terms(part: Part) -> Terms:
    if part.kind == "cox":
        return parse_covariates(part.options.get("covariates"))
    return parse_regression(part.data["formula"])[1]


def _entangled(terms: Terms) -> list[str]:
    """The columns that enter as a curve, in an interaction or in several terms, so no one slope is theirs."""
    uses = Counter[str]()
    for term in terms:
        plain = len(term) == 1 and term[0].basis not in _CURVES
        uses.update(dict.fromkeys(columns_in(*(each.expression for each in term)), 1 if plain else 2))
    return [name for name, count in uses.items() if count > 1]
