"""An analysis's own results, as tables and figures."""

from bisect import bisect
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from unpooled.report.blocks import Block, Marked, Plot, Table, Text
from unpooled.report.layout import number, p_value
from unpooled.report.material import Material, Part
from unpooled.report.patients import MOST_SITES, absent
from unpooled.report.regressions import bases, entangled
from unpooled.report.scales import (
    HAZARD_RATIO,
    RISK,
    RISK_DIFFERENCE,
    Scale,
    counted,
    effect_scale,
    exponentiated,
    joined,
    mean_scale,
    record,
    site_name,
    tested,
)
from unpooled.report.text import Data

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Row = tuple[str, Data | None, str]
"""A forest plot's line: its name, its estimate unless it is a heading, and its weight."""

MOST_LINES = 40
_MOST_CURVES = 8
_LISTS = ("terms", "groups", "calibration", "history", "columns", "findings")
_RATIOS = {
    ("binomial", "logit"): "Odds ratio",
    ("binomial", "log"): "Risk ratio",
    ("poisson", "log"): "Rate ratio",
    ("gamma", "log"): "Ratio of means",
    ("gaussian", "log"): "Ratio of means",
}


def forest(name: str, caption: str, rows: Sequence[Row], scale: Scale, note: str = "") -> Plot:
    def draw() -> "Figure":
        from unpooled.report import figures

        return figures.forest([figures.Line(*row) for row in rows], scale)

    return Plot(name, caption, draw, note)


def listed(name: str, caption: str, rows: Sequence[Row], scale: Scale, most: int | None = 0) -> Table:
    """A forest plot's figures, folded away unless `most` says otherwise."""
    found = [(label, each) for label, each, _ in rows if each]
    cells = [[label, scale.cell(each)] for label, each in found]
    records = [record(each, name=label) for label, each in found]
    return Table(name, caption, ["", f"{scale.title} (95% CI)"], cells, "", records, most=most)


def estimates(material: Material, part: Part) -> Iterator[Block]:
    """A result's own tables and figures."""
    if part.is_effect:
        yield _effect(material, part)
    elif part.is_regression:
        yield from _regression(material, part)
    if part.data.get("curves"):
        yield from _curves(material, part)
        if groups := part.data.get("groups"):
            yield _records("groups", [each | {"median": each["median"] or "not reached"} for each in groups])
    elif not (part.is_effect or part.is_regression or "balance" in part.data or "variables" in part.data):
        yield Text(part.summary, "code")
        yield from (_records(name, part.data[name]) for name in _LISTS if part.data.get(name))


def _effect(material: Material, part: Part) -> Table:
    data, lines = part.data, list[tuple[str, Scale, Data, object]]()

    def contrast(by_arm: Data | None, name: str, scale: Scale, *effect: tuple[str, Scale, Data]) -> None:
        for arm in ("treated", "control") if by_arm else ():
            assert by_arm is not None
            whom = f" with {material.arms[arm]}" if material.arms else f", {arm}"
            lines.append((name + whom, scale, by_arm[arm], ""))
        lines.extend((*each, p_value(each[2]["p_value"])) for each in effect)

    main, means = effect_scale(part), mean_scale(part)
    contrast(data.get("means"), means.name, means, (main.name, main, data))
    if data.get("horizon") is not None:
        at, plain = f"{data['horizon']:,g}", Scale("")
        contrast(
            data["risks"],
            f"Risk at {at}",
            RISK,
            ("Risk difference", RISK_DIFFERENCE, data["risk_difference"]),
        )
        contrast(
            data["rmst"],
            f"Mean event-free time up to {at}",
            plain,
            ("Difference in event-free time", plain, data["rmst_difference"]),
        )
    rows = [
        [Marked(name + f", {scale.unit}" * bool(scale.unit), "heading" * bool(p)), scale.cell(each), p]
        for name, scale, each, p in lines
    ]
    logged = " on the log scale" * effect_scale(part).ratio
    return Table(
        "effect",
        f"The effect of {material.treatment(part)} on “{material.outcome(part)}”, in {part.population}",
        ["", "Estimate (95% CI)", "p"],
        rows,
        f"To four digits the estimate is {number(data['estimate'])}, with a standard error of "
        f"{number(data['std_error'])}{logged}.",
        [record(each, name=name) for name, _, each, _ in lines],
    )


def regression_scale(part: Part) -> tuple[Scale, list[Data]]:
    data = part.data
    if "family" not in data:
        return HAZARD_RATIO, [*map(exponentiated, data["terms"])]
    if name := _RATIOS.get((data["family"], data["link"])):
        return Scale(name, ratio=True), [*map(exponentiated, data["terms"])]
    return Scale("Coefficient"), data["terms"]


def _regression(material: Material, part: Part) -> Iterator[Block]:
    (scale, shown), terms = regression_scale(part), part.data["terms"]
    curves, tied = bases(part), joined(map(material.label, entangled(part)))
    rows = [
        [
            material.label(term["name"]),
            *[number(term["estimate"])] * scale.ratio,
            number(term["std_error"]),
            "" if scale.ratio and term["name"] in curves else scale.cell(each),
            p_value(term["p_value"]),
        ]
        for term, each in zip(terms, shown, strict=True)
    ]
    aliased = part.data.get("aliased")
    yield Table(
        "coefficients",
        part.data.get("formula") or f"Cox model of “{material.outcome(part)}”",
        ["Term", *["Coefficient"] * scale.ratio, "Std. error", f"{scale.name} (95% CI)", "p"],
        rows,
        "A number's term is for one unit more of it, and a level's is against the reference level."
        + f" The terms of {tied} must be read together: a curve's columns mean nothing one by one, and a "
        "term within an interaction holds only where its partner is 0 or at its reference level."
        * bool(tied)
        + (f" Dropped as aliased: {', '.join(aliased)}." if aliased else ""),
        [record(term, term=term["name"]) for term in terms],
    )
    lines: list[Row] = [
        (material.label(each["name"]), each, "major")
        for each in shown
        if each["name"] not in {"Intercept", *curves}
    ]
    if lines and part.role == "primary":
        first = f": the first {MOST_LINES}" * (len(lines) > MOST_LINES)
        yield forest("terms", f"The model's terms{first}", lines[:MOST_LINES], scale)


def _curves(material: Material, part: Part) -> Iterator[Block]:
    curves: dict[str, Data] = part.data["curves"]
    value = next(key for key in ("survival", "incidence") if key in next(iter(curves.values())))
    names = {key: material.arm(key) if part.is_effect else _group(material, part, key) for key in curves}
    groups = part.data.get("groups", ())
    small = {each["group"] for each in sorted(groups, key=lambda each: -(each["n"] or 0))[_MOST_CURVES:]}
    keys = ("time", value, "low", "high", "at_risk")

    # An effect's curves are known at some times only, and can be compared only while both arms are followed.
    steps = part.data["exact"] and not part.is_effect
    end = part.data.get("horizon") or (min if part.is_effect else max)(
        each["time"][-1] for each in curves.values()
    )

    def draw() -> "Figure":
        from unpooled.report import drawing, figures

        shown = [
            figures.Curve(
                names[key],
                *(each[name][: bisect(each["time"], end)] for name in keys),
                drawing.COLOURS.get(key),
            )  # type: ignore[call-arg]
            for key, each in curves.items()
            if key not in small
        ]
        axis = "Free of the event" if value == "survival" else "Cumulative incidence"
        return figures.curves(shown, material.label(part.data["time"]), axis, steps)

    joins = " Straight lines join the times at which the curves are known." * (not steps)
    weighted = (
        " The curves are weighted to the target population; the numbers at risk are not." * part.is_effect
    )
    yield Plot(
        "curves",
        f"Time to “{material.outcome(part)}”" + f", in the {_MOST_CURVES} largest groups" * bool(small),
        draw,
        f"Bands are pointwise 95% intervals. Each number at risk stands at its own time.{joins}{weighted}",
    )
    records: list[dict[str, Any]] = [
        {"group": names[key], **dict(zip(keys, point, strict=True))}
        for key, each in curves.items()
        for point in zip(*(each[name] for name in keys), strict=True)
    ]
    rows = [
        [
            each["group"],
            f"{each['time']:,g}",
            *("" if each[key] is None else f"{each[key]:.3f}" for key in keys[1:4]),
            each["at_risk"],
        ]
        for each in records
    ]
    header = ["Group", "Time", value.capitalize(), "Low", "High", "At risk"]
    yield Table("curves-table", "The same as a table", header, rows, "", records, most=0)


def _group(material: Material, part: Part, level: str) -> str:
    by = part.data["by"]
    return f"{material.label(by[0])}: {level}" if len(by) == 1 else level


def by_site(material: Material) -> Iterator[Block]:
    """Local estimates, their meta-analysis and the federated estimate, side by side."""
    part, local = material.primary, material.companion("local")
    if not part.is_effect:
        return
    if local and not local.data:
        yield absent(local)
    meta = local.data if local and local.data else part.data
    sites, effects = meta.get("site_estimates") or [], part.data.get("site_effects")
    rows: list[Row] = []
    if meta is not part.data:
        rows.append((f"Meta-analysis of {counted(len(sites), 'site')}", meta, "major"))
    if isinstance(effects, dict) and effects.get("adjusted"):
        other = "unadjusted" if effects["chosen"] == "adjusted" else "adjusted"
        rows.append((f"Federated, {other} for site", effects[other], "major"))
    federated = not str(part.data.get("strategy") or part.data.get("method")).startswith("meta")
    rows.append((f"{'Federated' if federated else 'Meta-analysis'}, as reported", part.data, "main"))
    if not sites and len(rows) == 1:
        return
    own: list[Row] = [(site_name(site["site"]), site, "minor") for site in sites]
    heading = "Each site alone"
    if len(own) > MOST_SITES:
        heading = f"The {MOST_SITES} most precise of {len(own):,} sites"
        own.sort(key=lambda row: (row[1] and row[1]["std_error"]) or 0.0)
    shown = [
        *[(heading, None, "")] * bool(own),
        *own[:MOST_SITES],
        *[("Together", None, "")] * bool(own),
        *rows,
    ]
    scale = effect_scale(part)
    caption = "Local, meta-analysis and federated estimates" if own and federated else "Estimates"
    yield forest("forest", caption, shown, scale, _forest_note(part, meta))
    yield listed("forest-table", "The same as a table, with every site", [*rows[::-1], *own], scale)


def _forest_note(part: Part, meta: Data) -> str:
    notes, able = [], len(meta.get("site_estimates") or ())
    if able and (rest := part.data["n_sites"] - able) > 0:
        notes.append(
            f"The meta-analysis lacks {counted(rest, 'site')} with too few patients, one arm or poor "
            "overlap, or whose policy releases no estimate, so it describes other patients than the "
            "federated estimate does."
        )
    if able > 1 and (spread := meta.get("heterogeneity")):
        notes.append(f"Between sites, I² is {spread['i_squared']:.0%} ({tested(spread['p_value'])}).")
    return " ".join(notes)


def _records(name: str, records: list[Data]) -> Table:
    """Any other result's list of records, as it stands."""
    keys = list(dict.fromkeys(key for each in records for key in each))
    header = [key.replace("_", " ").capitalize() for key in keys]
    rows = [[_plainly(each.get(key, "")) for key in keys] for each in records]
    texts = [isinstance(records[0].get(key), str | list) and key != "ci" for key in keys]
    return Table(name, name.capitalize(), header, rows, words=[*texts, False].index(False), most=MOST_LINES)


def _plainly(value: object) -> object:
    if isinstance(value, list | tuple):
        return ", ".join(str(_plainly(each)) for each in value)
    return number(value) if isinstance(value, float) else value
