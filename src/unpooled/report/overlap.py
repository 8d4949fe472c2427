"""Whether the arms can be compared: overlap of propensities, and balance of covariates."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from unpooled.errors import listing
from unpooled.report.blocks import Block, Plot, Table, Text
from unpooled.report.material import Material
from unpooled.report.patients import MOST_SITES
from unpooled.report.scales import site_name
from unpooled.report.text import Data, balance_of, balance_row

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BALANCED = 0.1
_MOST_PANELS = 12
_MOST_COVARIATES = 40


def comparability(material: Material) -> Iterator[Block]:
    data = material.primary.data
    if data.get("privacy") and "treatment" in data:
        yield Text("Overlap and balance would cost privacy, and were not released.", "absent")
    if data.get("propensities"):
        yield from _propensities(material, data["propensities"])
    if len(data.get("site_overlap") or ()) > 1 and not material.primary.is_randomised:
        yield _site_overlap(data)
    if data.get("balance"):
        if any(each["after"] is not None for each in balance_of(data)):
            yield from (_balance(material), balance_table(material))
        else:
            yield Text("Balance is hidden, since it would reveal small counts.", "absent")


def _propensities(material: Material, counts: Data) -> Iterator[Block]:
    def histograms(panels: Mapping[str, Data]) -> "Figure":
        from unpooled.report.figures import overlap

        return overlap(counts["edges"], panels, {arm: material.arm(arm) for arm in ("treated", "control")})

    edges, step = counts["edges"], counts.get("rounded_to") or 1
    if material.primary.is_randomised and isinstance(
        chance := material.primary.options.get("propensity"), float
    ):
        yield Text(f"Every patient's chance of treatment was {chance:g}, so overlap holds by design.")
        return
    note = f" Counts are rounded down to multiples of {step}, so sparse bins look empty." * (step > 1)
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
    yield Table(
        "propensities",
        "The same as a table, over all sites",
        ["Propensity", "Treated", "Control"],
        rows,
        most=0,
    )


def _site_overlap(data: Data) -> Table:
    sites = sorted(data["site_overlap"], key=lambda site: -(site["n"] or 0))
    rows = [[site["site"], site["n"], _overlap(site["overlap"])] for site in sites]
    return Table(
        "site-overlap",
        "Overlap at each site under its own model, and in the federation",
        ["Site", "Patients", "Overlap"],
        [["All sites, federated", data["n"], _overlap(data["overlap"])], *rows],
        "Overlap is the mean of 1 / (e (1 - e)), where e is the propensity. It is 4 in a balanced trial, and "
        "grows as the arms part. An effect in one arm's patients, or under overlap weights, can bear a "
        "large one.",
        most=MOST_SITES,
    )


def _overlap(value: float | None) -> str:
    return "one arm" if not value else f"{value:.1f}" if value < 1000 else "over 1,000"


def _differences(material: Material) -> list[Data]:
    return [
        {**each, "covariate": material.label(each["covariate"])} for each in balance_of(material.primary.data)
    ]


def _balance(material: Material) -> Plot:
    named = [each for each in _differences(material) if each["after"] is not None]
    finite = [each for each in named if not each.get("disjoint")]
    worst = sorted(finite, key=lambda each: -abs(each["after"]))[:_MOST_COVARIATES]
    worst.sort(key=lambda each: -abs(each["before"]))

    def draw() -> "Figure":
        from unpooled.report.figures import balance

        names, before, after = ([each[key] for each in worst] for key in ("covariate", "before", "after"))
        return balance(names, before, after, BALANCED)

    which = f": the {len(worst)} least balanced of {len(finite):,}" * (len(finite) > len(worst))
    note = (
        f"Both differences are over the unweighted pooled standard deviation. Below {BALANCED} is the usual "
        "aim."
    ) + " Those that would reveal a small count are hidden." * (named != _differences(material))
    if apart := [each["covariate"] for each in named if each.get("disjoint")]:
        note += f" The arms have no value of {listing(apart)} in common, so that difference is infinite."
    return Plot("balance", f"Balance of the covariates{which}", draw, note)


def balance_table(material: Material) -> Table:
    named = _differences(material)
    rows = [*map(balance_row, named)]
    header = ["Covariate", "Before weighting", "After weighting"]
    return Table(
        "balance-table", "The same as a table, treated minus control", header, rows, "", named, most=0
    )
