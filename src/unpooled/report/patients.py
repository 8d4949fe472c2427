"""Who was studied: the flow of patients, and the counts at each site."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from unpooled.report.blocks import Block, Data, Marked, Plot, Table, Text
from unpooled.report.layout import few
from unpooled.report.material import Material, Part, capital
from unpooled.report.scales import counted, patients_in, sample

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_SITES = 20
_BOX_WIDTH = 52


def covered(material: Material, part: Part) -> str:
    return f"This report covers {sample(part)}."


def absent(part: Part) -> Text:
    return Text(part.absence, "absent", part.name)


def total(data: Data, column: str) -> int | None:
    counts = [site.get(column) for site in data["sites"]]
    return None if None in counts else sum(counts)


def _stages(material: Material) -> list[tuple[str, str]]:
    """Each box, and who is left out after it. Rows whose eligibility is unknown are among `n_missing`."""
    part, screened = material.primary, material.companion("screened")
    data = part.data
    n, lost = data["n"], data["n_missing"]
    unknown = data["n_undecided"] if part.options.get("where") and lost != 0 else 0
    whole = f"{n:,} patients and a few more" if lost is None else counted(n + lost, "patient")
    stages, reason = [], f"Left out for a missing value: {few(data, 'n_missing')}"
    if screened and screened.data:
        records = screened.data["n"]
        stages.append((f"Assessed\n{counted(records, 'record')}", f"Not eligible: {records - n - lost:,}"))
    if unknown != 0:
        rest = f"Eligibility unknown: {unknown:,}" if unknown else reason
        stages.append((f"Possibly eligible\n{whole}", rest))
    by_arm = {
        material.arm_words(arm) if part.has_many_arms else arm: total(data, f"missing_{arm}")
        for arm in part.arms
    }
    by_arm["arm unknown"] = total(data, "missing_arm")
    if unknown:
        whole = counted(n + lost - unknown, "patient")
        reason = f"Left out for a missing value: {lost - unknown:,}"
    elif lost and None not in by_arm.values():
        counts = ", ".join(f"{size:,} {arm}" for arm, size in by_arm.items() if size)
        if len(counts) <= _BOX_WIDTH:  # The table of sites has them too.
            reason += f"\n({counts})"
    if unknown is not None:
        stages.append((f"Eligible\n{whole}", reason))
    return [*stages, (f"Analysed\n{counted(n, 'patient')} at {counted(data['n_sites'], 'site')}", "")]


def flow(material: Material) -> Block:
    part, data = material.primary, material.primary.data
    if part.is_private:
        noisy = f"The analysis used {patients_in(data, 'n')}. That count is noisy, so no flow is drawn."
        return Text(noisy, "absent")
    notes = [f"Eligibility: {where}."] if (where := part.options.get("where")) else []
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
        from unpooled.report import drawing, figures

        sizes = {arm: size for arm in part.arms if (size := total(data, arm)) is not None}
        letters = min(32, 96 // max(len(sizes), 1))
        arms = {arm: f"{drawing.short(material.arm(arm), letters)}\n{size:,}" for arm, size in sizes.items()}
        return figures.flow(_stages(material), arms)

    return Plot("flow", "The flow of patients", draw, " ".join(notes))


def rows_used(material: Material) -> Iterator[Block]:
    """The flow in a sentence, and the counts at each site."""
    part, data = material.primary, material.primary.data
    text = (
        f"{data['n']:,} used, from {counted(part.n_sites, 'site')}; {few(data, 'n_missing')} left out for "
        "missing values."
    )
    if part.is_private:
        text += " Both counts are noisy."
    if imputation := data.get("imputation"):
        sizes = imputation["imputed"].items()
        if gaps := ", ".join(f"{name} {'a few' if size is None else f'{size:,}'}" for name, size in sizes):
            text += f" Values imputed {imputation['imputations']} times: {gaps}."
        else:
            text += " No value needed imputing."
    if data.get("weighted_for_missing", 0) != 0:
        text += " The estimate is weighted for missing outcomes."
    yield Text(text, title="Rows")
    yield from site_counts(material)


def site_counts(material: Material) -> Iterator[Block]:
    part = material.primary
    if part.is_private or part.sort == "data quality":
        return
    sites = part.data["sites"]
    arms = {arm: material.arm_words(arm) if part.has_many_arms else arm for arm in part.arms}
    used = {arm: capital(words) for arm, words in arms.items()} or {"n": "Analysed"}
    lost = {f"missing_{arm}": f"Left out, {words}" for arm, words in arms.items()}
    lost |= {"missing_arm": "Left out, arm unknown"} if arms else {"missing": "Left out"}
    lost = {key: name for key, name in lost.items() if any(site.get(key, 0) != 0 for site in sites)}
    if "covariates_only" in sites[0]:
        used["covariates_only"] = "Covariates only"
    caption = "Patients at each site"
    if len(sites) > MOST_SITES:
        caption += ", with those that left out most first" if lost else ", from the largest down"
        sites = sorted(
            sites, key=lambda site: [-sum(site[key] or 0 for key in keys) for keys in (lost, used)]
        )
    columns = used | lost
    header = ["Site", *columns.values()]
    rows = [[site["site"], *(site[key] for key in columns)] for site in sites]
    records = [dict(zip(header, row, strict=True)) for row in rows]
    if len(sites) > 1:
        rows.insert(0, [Marked("All sites", "heading"), *(total(part.data, key) for key in columns)])
    note = (
        "Sites that release no count of their own share the line “other sites”." if material.guarded else ""
    )
    yield Table("sites", caption, header, rows, note, records, most=MOST_SITES + 1)
