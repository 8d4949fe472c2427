"""Who was studied: the flow of patients, Table 1, and the counts at each site."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from unpooled.design.values import read_answer
from unpooled.report.blocks import Block, Marked, Plot, Table, Text
from unpooled.report.layout import few
from unpooled.report.material import Material, Part
from unpooled.report.scales import counted, patients_in
from unpooled.report.table_one import main_table
from unpooled.report.text import Data

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_SITES = 20
_ARMS = ("treated", "control")
_COLUMNS = {
    "n": "Analysed",
    "treated": "Treated",
    "control": "Control",
    "covariates_only": "Covariates only",
    "missing": "Left out",
    "missing_treated": "Left out, treated",
    "missing_control": "Left out, control",
    "missing_arm": "Left out, arm unknown",
}


def absent(part: Part) -> Text:
    return Text(part.absence, "absent", part.name)


def total(data: Data, column: str) -> int | None:
    counts = [site.get(column) for site in data["sites"]]
    return None if None in counts else sum(counts)


def patients(material: Material) -> Iterator[Block]:
    part = material.primary
    if part.kind == "describe" or "variables" in part.data:
        yield from baseline(material, part)
        return
    if part.data.get("privacy") and "n" in part.data:
        noisy = f"The analysis used {patients_in(part.data, 'n')}. That count is noisy, so no flow is drawn."
        yield Text(noisy, "absent")
    elif "n_missing" in part.data and "sites" in part.data:
        yield _flow(material)
    if table := material.companion("baseline"):
        yield from baseline(material, table) if table.data else [absent(table)]


def _stages(material: Material) -> list[tuple[str, str]]:
    """Each box, and who is left out after it. Rows whose eligibility is unknown are among `n_missing`."""
    data, screened = material.primary.data, material.companion("screened")
    n, lost = data["n"], data["n_missing"]
    unknown = data["n_undecided"] if material.primary.options.get("where") and lost != 0 else 0
    whole = f"{n:,} patients and a few more" if lost is None else counted(n + lost, "patient")
    stages, reason = [], f"Left out for a missing value: {few(data, 'n_missing')}"
    if screened and screened.data:
        records = screened.data["n"]
        stages.append((f"Assessed\n{counted(records, 'record')}", f"Not eligible: {records - n - lost:,}"))
    if unknown != 0:
        rest = f"Eligibility unknown: {unknown:,}" if unknown else reason
        stages.append((f"Possibly eligible\n{whole}", rest))
    if unknown:
        whole, reason = (
            counted(n + lost - unknown, "patient"),
            f"Left out for a missing value: {lost - unknown:,}",
        )
    elif lost and None not in (by_arm := [total(data, f"missing_{arm}") for arm in (*_ARMS, "arm")]):
        words = ("treated", "control", "arm unknown")
        reason += (
            f"\n({', '.join(f'{size:,} {arm}' for size, arm in zip(by_arm, words, strict=True) if size)})"
        )
    if unknown is not None:
        stages.append((f"Eligible\n{whole}", reason))
    return [*stages, (f"Analysed\n{counted(n, 'patient')} at {counted(data['n_sites'], 'site')}", "")]


def _flow(material: Material) -> Plot:
    data, stages = material.primary.data, _stages(material)
    notes = [f"Eligibility: {where}."] if (where := material.primary.options.get("where")) else []
    notes.append("Records that a site left out of its export, or with its own filter, are not counted.")
    if data.get("weighted_for_missing", 0) != 0:
        notes.append(
            f"The outcome is missing for {few(data, 'weighted_for_missing')} of those analysed, and the rest "
            "are weighted to stand for them."
        )
    if data.get("n_trimmed", 0) != 0:
        notes.append(f"Trimming gave no weight to {few(data, 'n_trimmed')} of those analysed.")
    if bystanders := total(data, "covariates_only"):
        notes.append(
            f"The target site adds the covariates of {counted(bystanders, 'patient')}, who are in neither "
            "arm."
        )

    def draw() -> "Figure":
        from unpooled.report.drawing import short
        from unpooled.report.figures import flow

        sizes = {arm: size for arm in _ARMS if (size := total(data, arm)) is not None}
        return flow(stages, {arm: f"{short(material.arm(arm), 32)}\n{size:,}" for arm, size in sizes.items()})

    return Plot("flow", "The flow of patients", draw, " ".join(notes))


def baseline(material: Material, part: Part) -> Iterator[Block]:
    data = dict(part.data)
    data["variables"] = [each | {"name": material.label(each["name"])} for each in data["variables"]]
    header, rows = main_table(data | {"variables": []})
    for variable in data["variables"]:
        rows += _shortened(variable, main_table(data | {"variables": [variable]})[1][1:])
    arms = [read_answer(each["arm"]) for each in data["arms"]]
    if part.role == "baseline" and sorted(arms) == [0, 1]:
        header[2:4] = (material.arm("treated" if arm else "control") for arm in arms)
    cells = [[Marked(name.strip(), "level") if name[:2] == "  " else name, *rest] for name, *rest in rows]
    whom = "analysed" if material.guarded else "eligible"
    caption = (
        f"Baseline characteristics of the {whom} patients" if part.role == "baseline" else "Characteristics"
    )
    yield Table("baseline", caption, header, cells, " ".join(data["notes"]))


def _shortened(variable: Data, rows: list[list[str]]) -> list[list[str]]:
    """A yes-or-no variable takes one line, for yes."""
    answers = [*map(read_answer, variable.get("levels") or ())]
    if answers != [0, 1]:
        return rows
    title, _, yes, *missing = rows
    return [[title[0], *(count or smd for count, smd in zip(yes[1:], title[1:], strict=True))], *missing]


def site_counts(material: Material) -> Iterator[Block]:
    data = material.primary.data
    if len(sites := data.get("sites", ())) < 2 or not isinstance(sites[0], dict):
        return
    columns = [
        name
        for name in _COLUMNS
        if name in sites[0] and not (name.startswith("missing") and total(data, name) == 0)
    ]
    if len(sites) > MOST_SITES:
        sites = sorted(sites, key=lambda site: -sum(site.get(name) or 0 for name in ("n", *_ARMS)))
    yield Table(
        "sites",
        "Patients at each site" + ", from the largest down" * (len(sites) > MOST_SITES),
        ["Site", *map(_COLUMNS.__getitem__, columns)],
        [[site["site"], *(site[name] for name in columns)] for site in sites],
        "Sites that release no count of their own share the line “other sites”." * bool(material.guarded),
        most=MOST_SITES,
    )
