"""Whether the arms can be compared: overlap of propensities, and balance of covariates."""

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from unpooled.errors import listing
from unpooled.report.blocks import Block, Data, Plot, Table, Text
from unpooled.report.layout import number
from unpooled.report.material import Material, Part
from unpooled.report.patients import MOST_SITES
from unpooled.report.scales import joined, patients_in, site_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BALANCED = 0.1
_MOST_PANELS = 12
_MOST_COVARIATES = 40
_MOST_LISTED = 15


def headline(material: Material, part: Part) -> str:
    verdict = "support" if part.data["supported"] else "can't support"
    return (
        f"The data {verdict} the {part.data['estimand'].upper()} of {material.treatment(part)}. No outcome "
        f"was read. {largest_imbalance(material, part)}"
    )


def overlap_and_balance(material: Material) -> Iterator[Block]:
    part, data = material.primary, material.primary.data
    if part.is_private:
        yield Text("Overlap and balance would cost privacy, and were not released.", "absent")
    if part.is_private or part.kind == "trial_ate":
        return
    if data["propensities"]:
        yield from _propensities(material, data["propensities"])
    yield Text(effective_sizes(material, part))
    yield _site_overlap(data)
    if any(each["after"] is not None for each in balance_of(material, part)):
        yield _balance(material, part)
    elif data["balance"]:
        yield Text("Balance is hidden, since it would reveal small counts.", "absent")


def effective_sizes(material: Material, part: Part) -> str:
    data = part.data
    sizes = joined(f"{data['effective_n'][arm]:,.0f} ({material.arm_words(arm)})" for arm in part.arms)
    text = f"The weights leave effective sizes of {sizes}."
    if data["trim"] or data["n_trimmed"] != 0:
        text += f" Trimming set aside {patients_in(data, 'n_trimmed')}."
    return text


def _propensities(material: Material, counts: Data) -> Iterator[Block]:
    """Histograms of the propensity, which only two arms have."""
    part = material.primary

    def histograms(panels: Mapping[str, Data]) -> "Figure":
        from unpooled.report.figures import overlap

        return overlap(counts["edges"], panels, {arm: material.arm(arm) for arm in part.arms})

    edges, step = counts["edges"], counts.get("rounded_to") or 1
    if part.is_randomised and isinstance(chance := part.options.get("propensity"), float):
        yield Text(f"Every patient's chance of treatment was {chance:g}, so overlap holds by design.")
        return
    note = f" Counts are rounded down to multiples of {step}, so sparse bins look empty." if step > 1 else ""
    yield Plot(
        "overlap",
        "Overlap of the propensities, over all sites",
        lambda: histograms({"": counts}),
        f"An estimate is supported where both arms have patients.{note}",
    )
    sites = sorted(counts["sites"], key=lambda site: -sum(site["treated"] + site["control"]))
    if len(sites) > 1:
        which = f"site, for the {_MOST_PANELS} largest" if sites[_MOST_PANELS:] else "site"
        yield Plot(
            "overlap-by-site",
            f"Overlap of the propensities, by {which}",
            lambda: histograms({site_name(site["site"]): site for site in sites[:_MOST_PANELS]}),
            "Each panel has one site's patients, under the propensity that the estimate uses. A site may "
            f"lack an arm, so long as the federation has like patients in it.{note}",
        )
    bins = zip(edges, edges[1:], counts["treated"], counts["control"], strict=False)
    rows = [[f"{low:.3g} to {high:.3g}", treated, control] for low, high, treated, control in bins]
    caption = "The propensities as a table, over all sites"
    yield Table("propensities", caption, ["Propensity", "Treated", "Control"], rows, most=0)


def _site_overlap(data: Data) -> Table:
    sites = sorted(data["site_overlap"], key=lambda site: -(site["n"] or 0))
    rows = [[site["site"], site["n"], _overlap(site["overlap"])] for site in sites]
    return Table(
        "site-overlap",
        "Overlap at each site under its own model, and in the federation",
        ["Site", "Patients", "Overlap"],
        [["All sites, federated", data["n"], _overlap(data["overlap"])], *rows],
        "Overlap is the mean of 1 / (e (1 - e)), where e is the propensity. It is 4 in a 1:1 trial, and "
        "grows as the arms part. An effect in one arm's patients, or under overlap weights, can bear a "
        "large one.",
        most=MOST_SITES,
    )


def _overlap(value: float | None) -> str:
    return number(value) if value else "lacks an arm"


def balance_of(material: Material, part: Part) -> list[Data]:
    """The standardised differences. They are infinite where the arms have no value in common."""
    found = []
    for each in part.data["balance"]:
        found.append(each | {"covariate": material.label(each["covariate"])})
        if each.get("disjoint"):
            found[-1] |= {"before": math.inf, "after": math.inf}
    return found


def largest_imbalance(material: Material, part: Part) -> str:
    shown = [each for each in balance_of(material, part) if each["after"] is not None]
    unjudged = ""
    if hidden := len(part.data["balance"]) - len(shown):
        unjudged = f" The policy hides {hidden:,}, which would reveal small counts and went unchecked."
    if not shown:
        return (
            f"No standardised difference is shown.{unjudged}"
            if hidden
            else "There are no covariates to balance."
        )
    worst = max(shown, key=lambda each: abs(each["after"]))
    over = sum(abs(each["after"]) > BALANCED for each in shown)
    between = "of any arm from the control" if part.has_many_arms else "between the arms"
    return (
        f"After weighting, the largest standardised difference {between} is {abs(worst['after']):.3f} "
        f"({worst['covariate']}); {over or 'none'} of {len(shown):,} "
        f"{'is' if over < 2 else 'are'} above {BALANCED}.{unjudged}"
    )


def _balance(material: Material, part: Part) -> Plot:
    records = balance_of(material, part)
    ranked = sorted(records, key=lambda each: -abs(each["after"] or 0))
    finite = [each for each in ranked if each["after"] is not None and not each.get("disjoint")]
    worst = sorted(finite[:_MOST_COVARIATES], key=lambda each: -abs(each["before"]))

    def draw() -> "Figure":
        from unpooled.report.figures import balance

        names, before, after = ([each[key] for each in worst] for key in ("covariate", "before", "after"))
        return balance(names, before, after, BALANCED)

    caption = "Balance of the covariates"
    if len(finite) > len(worst):
        caption += f": the {len(worst)} least balanced of {len(finite):,}"
    note = "Both differences are over the unweighted pooled standard deviation."
    note += f" Below {BALANCED} is the usual aim."
    which = "treated minus control"
    if part.has_many_arms:
        which = f"the largest of any arm from {material.arm_words(part.control)}"
        note += f" Each is {which}."
    if any(each["after"] is None for each in records):
        note += " Those that would reveal a small count are hidden."
    if apart := [each["covariate"] for each in records if each.get("disjoint")]:
        note += f" The arms have no value of {listing(apart)} in common, so that difference is infinite."
    rows = []
    for each in ranked if len(records) > _MOST_LISTED else records:
        ends = (each["before"], each["after"])
        rows.append([each["covariate"], *(None if end is None else f"{end:z.3f}" for end in ends)])
    title = f"Balance, as standardised differences: {which}"
    header = ["Covariate", "Before weighting", "After weighting"]
    table = Table("balance-table", title, header, rows, records=records, most=_MOST_LISTED)
    return Plot("balance", caption, draw, note, table)
