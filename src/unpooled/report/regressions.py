"""Which of a regression's coefficients can be read alone."""

from collections import Counter

from unpooled.design.expressions import columns_in
from unpooled.design.formulas import Terms, parse_covariates, parse_formula, variables_in
from unpooled.report.material import Part

_CURVES = ("bs", "cr", "poly")


def _terms(part: Part) -> Terms:
    if "formula" in part.data:
        return parse_formula(part.data["formula"])[1]
    return parse_covariates(part.options.get("covariates"))


def bases(part: Part) -> set[str]:
    """The columns of curves, whose coefficients mean nothing one by one."""
    curves = [f"{each.label}[" for each in variables_in(_terms(part)) if each.basis in _CURVES]
    return {term["name"] for term in part.data["terms"] if any(each in term["name"] for each in curves)}


def entangled(part: Part) -> list[str]:
    """The data's columns that enter as a curve, in an interaction, or in several terms."""
    uses = Counter[str]()
    for term in _terms(part):
        plain = len(term) == 1 and term[0].basis not in _CURVES
        uses.update(dict.fromkeys(columns_in(*(each.expression for each in term)), 1 if plain else 2))
    return [name for name, count in uses.items() if count > 1]


def standalone(part: Part) -> set[str]:
    """The coefficients that can move while the model's other terms are held fixed."""
    tied = {*entangled(part)}
    labels = [
        each.label for each in variables_in(_terms(part)) if tied.isdisjoint(columns_in(each.expression))
    ]
    levels = tuple(f"{label}[T." for label in labels)
    names = (term["name"] for term in part.data["terms"])
    return {name for name in names if name in labels or name.startswith(levels)}
