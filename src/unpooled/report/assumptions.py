"""An analysis's assumptions, and what its checks found. What can't be checked is never said to pass."""

from collections.abc import Iterator
from typing import NamedTuple

from unpooled.report.blocks import Block, Data, Marked, Table
from unpooled.report.effects import external_controls, site_test
from unpooled.report.material import Material, Part
from unpooled.report.methods import NOISY_MISSING, filling
from unpooled.report.overlap import BALANCED, balance_of, effective_sizes, largest_imbalance
from unpooled.report.scales import difference_scale, joined, patients_in, tested
from unpooled.report.sensitivity import negative_controls

AGREEMENT = "Agreement of the sites"
_FEW_EFFECTIVE_ROWS = 30
_MUCH_MISSING = 0.05
_LEVEL = 0.05


class Check(NamedTuple):
    """`verdict` is Passed, Caution or Assumed."""

    topic: str
    verdict: str
    finding: str


def _verdict(passed: bool) -> str:
    return "Passed" if passed else "Caution"


def checks(material: Material) -> list[Check]:
    part = material.primary
    found = [*_causal(material, part)] if part.compares_arms else []
    if material.unchecked:
        found.append(Check(AGREEMENT, "Assumed", material.unchecked))
    elif material.differences is not None:
        columns = joined(dict.fromkeys(material.label(each["column"]) for each in material.differences))
        finding = f"The sites differ in how they record {columns}, as the report's first lines say."
        encode_terms = "No difference in the sites' codings, units or missing values stands out."
        found.append(Check(AGREEMENT, _verdict(not columns), finding if columns else encode_terms))
    if part.sort == "regression":
        form = "The terms enter as the formula has them. No check of fit was made."
        found.append(Check("The model's form", "Assumed", form))
    if part.is_time_to_event:
        found += _times(part)
    if part.has_flow:
        found.append(_missing(part))
    if part.sort in ("effect", "regression"):
        cluster = part.options.get("cluster")
        within = f"Patients may be alike within each {cluster}, but clusters are independent."
        found.append(
            Check("Independence", "Assumed", within if cluster else "Each row is an independent patient.")
        )
    if (step := part.data.get("last_step")) is not None:
        moved = f"The analysis stopped at three rounds. Its last step was {step:.2g} standard errors."
        found.append(Check("Convergence", _verdict(step <= 1), moved))
    return found


def _causal(material: Material, part: Part) -> Iterator[Check]:
    data = part.data
    if part.is_randomised:
        yield Check("Confounding", "Assumed", "The analyst declared that treatment was randomised.")
    elif data.get("balance") == []:
        yield Check(
            "Confounding", "Caution", "No covariate was adjusted for, and treatment was not randomised."
        )
    else:
        unmeasured = "Given the covariates, the arms would have fared alike. No data can show this."
        yield Check("Confounding", "Assumed", unmeasured)
    scale, controls = negative_controls(part)
    if controls:
        moved = [material.label(each["outcome"]) for each in controls if not scale.includes_null(each)]
        finding = (
            f"Treatment seems to change {joined(moved)}, which hints at confounding."
            if moved
            else "Treatment seems to change none of them."
        )
        yield Check("Negative controls", _verdict(not moved), finding)
    if data.get("supported") is False:
        yield Check(
            "Overlap", "Caution", "The data can't support this estimand, so its analysis would be refused."
        )
    elif sizes := data.get("effective_n"):
        enough = min(sizes.values()) >= _FEW_EFFECTIVE_ROWS
        yield Check("Overlap", _verdict(enough), effective_sizes(material, part))
    elif not part.is_randomised:
        yield Check("Overlap", "Assumed", "Every patient could have been in any arm. This was not checked.")
    if data.get("balance"):
        after = [each["after"] for each in balance_of(material, part)]
        balanced = all(abs(each or 0) <= BALANCED for each in after)
        verdict = "Assumed" if balanced and None in after else _verdict(balanced)
        yield Check("Balance", verdict, largest_imbalance(material, part))
    if part.site_effects and part.n_sites > 1:
        yield from _sites(part, part.site_effects)
    if part.is_effect:
        yield Check(
            "Consistency",
            "Assumed",
            "Treatment means the same at every site, starts at time zero, and acts on no other patient.",
        )


def _sites(part: Part, found: Data) -> Iterator[Check]:
    verdict = {"passed": "Passed", "not tested": "Assumed"}.get(found["status"], "Caution")
    yield Check("Site effects", verdict, site_test(found))
    if gap := found["external_controls"]:
        alike = difference_scale(part).includes_null(gap)
        yield Check("External controls", _verdict(alike), external_controls(part, gap))


def _times(part: Part) -> Iterator[Check]:
    given = f", given {part.data['censoring']}" if part.data.get("censoring") else ""
    yield Check("Censoring", "Assumed", f"Loss to follow-up says nothing about the event to come{given}.")
    if trends := part.data.get("proportional_hazards"):
        p = trends[-1]["p_value"]
        finding = f"The test for hazard ratios that change with time gives {tested(p)}."
        yield Check("Proportional hazards", _verdict(p >= _LEVEL), finding)
    elif part.is_survival_effect:
        yield Check(
            "Proportional hazards",
            "Assumed",
            "If the hazard ratio changes with time, it is an average. The curves need no such assumption.",
        )


def _missing(part: Part) -> Check:
    if part.is_private:
        return Check("Missing values", "Assumed", f"{NOISY_MISSING} This is taken to bring no bias.")
    lost, patients = part.data["n_missing"], patients_in(part.data, "n_missing")
    if filled := filling(part):
        rest = f" It leaves out {patients} all the same." if lost != 0 else ""
        return Check(
            "Missing values", "Assumed", f"The analysis takes them to be missing at random. {filled}{rest}"
        )
    if lost == 0:
        return Check("Missing values", "Passed", "No eligible patient lacks a value.")
    share = 0 if lost is None else lost / (lost + part.data["n"])
    if share:
        patients += f" ({share:.1%})"
    return Check(
        "Missing values",
        "Caution" if share > _MUCH_MISSING else "Assumed",
        f"The analysis leaves out {patients} for a missing value, and assumes that this brings no bias.",
    )


def assumptions(material: Material) -> Iterator[Block]:
    if found := checks(material):
        yield Table(
            "checks",
            "Assumptions of the primary analysis, and what the checks found",
            ["Topic", "Status", "Finding"],
            [
                [Marked(name, "heading"), Marked(verdict, verdict.lower()), text]
                for name, verdict, text in found
            ],
            "A check that passes found no fault. It does not prove its assumption.",
            words=3,
        )
