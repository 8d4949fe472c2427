"""Table 1: the patients' characteristics overall, by arm and by site."""

import math
from collections.abc import Iterator
from typing import TypeAlias

from unpooled.disclosure.table_one import OTHER_SITES, decimals
from unpooled.formula.values import read_answer
from unpooled.report.blocks import Block, Data, Marked, Table, Text
from unpooled.report.material import Material, Part
from unpooled.report.patients import absent
from unpooled.report.scales import sample

Grid: TypeAlias = tuple[list[str], list[list[str]]]
HIDDEN, UNDEFINED = "hidden", "-"
_MOST_SITES = 6


def main_table(result: Data) -> Grid:
    """The header and the rows, with a column for all patients and one for each arm."""
    arms = result["arms"]
    header = ["Characteristic", "Overall", *(f"{result['by']} = {each['arm']}" for each in arms), "SMD"]
    rows = [["Patients", *(f"{each['n']:,}" for each in (result, *arms)), ""]]
    for variable in result["variables"]:
        columns = [variable["overall"], *variable["arms"]]
        for label, cells, smd in _lines(variable, columns, result["min_cell"]):
            rows.append([label, *cells, "" if smd is None else f"{smd:z.3f}"])
    return (header, rows) if len(arms) > 1 else (header[:-1], [row[:-1] for row in rows])


def site_table(result: Data) -> Grid:
    """The header and the rows, with a row for each site."""
    sites = [each["site"] for each in result["sites"]]
    counts = {each["site"]: [each["n"], *each["arms"]] for each in result["sites"]}
    if OTHER_SITES not in counts and any(map(_has_others, result["variables"])):
        sites.append(OTHER_SITES)
    header = ["Site", "Patients", *(f"{result['by']} = {each['arm']}" for each in result["arms"])]
    blank = [UNDEFINED] * (len(header) - 1)
    rows = [[site, *([f"{n:,}" for n in counts[site]] if site in counts else blank)] for site in sites]
    for variable in result["variables"]:
        own = {each["site"]: each for each in variable["sites"]}
        lines = list(_lines(variable, list(own.values()), result["min_cell"], by_site=True))
        if any(each["rows"] != counts.get(site, [0])[0] for site, each in own.items()):
            lines.insert(0, ("  (patients)", [f"{each['rows']:,}" for each in own.values()], None))
        for label, cells, _ in lines:
            if label.startswith("  ") or variable["kind"] == "number":
                header.append(f"{variable['name']}: {label.strip()}" if label.startswith("  ") else label)
                found = {OTHER_SITES: UNDEFINED} | dict(zip(own, cells, strict=True))
                for row in rows:
                    row.append(found.get(row[0], HIDDEN))
    return header, rows


def _has_others(variable: Data) -> bool:
    return any(each["site"] == OTHER_SITES for each in variable["sites"])


def _lines(
    variable: Data, columns: list[Data], min_cell: int, by_site: bool = False
) -> Iterator[tuple[str, list[str], float | None]]:
    """Each line's label, its cells and its standardised difference."""

    def blank(column: Data) -> str:
        return HIDDEN if min_cell and column["n"] != 0 else UNDEFINED

    smd = math.inf if variable.get("disjoint") else variable["smd"]
    if variable["kind"] == "number":
        digits = decimals(variable["overall"]["sd"] or _spread(variable["overall"]))

        def cells(form: str, *names: str) -> list[str]:
            def cell(column: Data) -> str:
                values = [blank(column) if column[n] is None else f"{column[n]:z,.{digits}f}" for n in names]
                return values[0] if column[names[0]] is None else form.format(*values)

            return [*map(cell, columns)]

        yield f"{variable['name']}, mean (SD)", cells("{} ({})", "mean", "sd"), smd
        if not by_site:
            yield "  median [quartiles]", cells("{} [{}, {}]", "median", "q1", "q3"), None
    else:
        share = "% of all patients" if variable["shares_of"] == "rows" else "%"
        yield f"{variable['name']}, n ({share})", [""] * len(columns), smd
        for place, level in enumerate(variable["levels"]):
            shown = [_share(each["counts"][place], each["shares"][place]) for each in columns]
            own = math.inf if level in variable.get("disjoint_levels", ()) else variable["level_smds"][place]
            yield f"  {level}", shown, own if len(variable["levels"]) > 2 else None
    if variable["overall"]["missing"] != 0:
        yield "  (missing)", [*map(_missing, columns)], None


def _spread(column: Data) -> float | None:
    return None if column["q1"] is None else float(column["q3"] - column["q1"])


def _share(count: int | None, share: float | None) -> str:
    return HIDDEN if count is None else f"{count:,}" if share is None else f"{count:,} ({100 * share:.1f})"


def _missing(column: Data) -> str:
    if column["missing"] is None and column.get("missing_below"):
        return f"<{column['missing_below']:,}"
    return _share(column["missing"], column["missing"] and column["missing"] / column["rows"])


def footnotes(result: Data) -> list[str]:
    notes = []
    if (arms := len(result["arms"])) > 1:
        which = "the second arm less the first" if arms == 2 else "the largest between two arms"
        notes.append(
            f"SMD is the standardised difference: {which}. Over three or more levels it has no sign."
        )
    if any(each["overall"]["missing"] != 0 for each in result["variables"]):
        notes.append("Shares of levels are among patients with a value, unless the line says otherwise.")
    if result["n_missing"] != 0:
        count = "A few" if result["n_missing"] is None else f"{result['n_missing']:,}"
        notes.append(f"{count} rows are left out, since their arm or their eligibility is unknown.")
    if result["min_cell"]:
        notes.append(
            f"Figures that rest on fewer than {result['min_cell']} patients are hidden, as are those that "
            f"would reveal them. A site that is hidden for a column counts among {OTHER_SITES} there."
        )
    return notes


def description(material: Material, part: Part) -> Iterator[Block]:
    """Table 1, and the same at the largest sites. CSV has every site."""
    data = part.data
    yield Text(f"{sample(part)}, with {data['where']}." if data["where"] else f"{sample(part)}.")
    yield baseline(material, part)
    header, rows = site_table(_labelled(material, data))
    if len(rows) < 2:
        return
    records = [dict(zip(header, row, strict=True)) for row in rows]
    caption = "Characteristics at each site"
    if len(rows) > _MOST_SITES:
        caption = f"Characteristics at the {_MOST_SITES} largest of {len(rows):,} sites"
        sizes = {each["site"]: each["n"] for each in data["sites"]}
        rows = sorted(rows, key=lambda row: -sizes.get(row[0], 0))[:_MOST_SITES]
    sites, *lines = zip(header, *rows, strict=True)
    yield Table("baseline-by-site", caption, sites, lines, records=records)


def baseline(material: Material, part: Part) -> Block:
    if not part.data:
        return absent(part)
    data = _labelled(material, part.data)
    header, rows = main_table({**data, "variables": []})
    for variable in data["variables"]:
        rows += _shortened(variable, main_table({**data, "variables": [variable]})[1][1:])
    caption = "Characteristics"
    if part.role == "baseline":
        caption = f"Baseline characteristics of the {'analysed' if material.guarded else 'eligible'} patients"
        arms = [read_answer(each["arm"]) for each in data["arms"]]
        if arms in ([0, 1], [1, 0]):
            header[2:4] = (material.arm("treated" if arm else "control") for arm in arms)
    cells = [[Marked(name.strip(), "level") if name[:2] == "  " else name, *rest] for name, *rest in rows]
    return Table("baseline", caption, header, cells, " ".join(data["notes"]))


def _labelled(material: Material, data: Data) -> Data:
    return {
        **data,
        "variables": [each | {"name": material.label(each["name"])} for each in data["variables"]],
    }


def _shortened(variable: Data, rows: list[list[str]]) -> list[list[str]]:
    """A yes-or-no variable takes one line, for yes."""
    answers = [*map(read_answer, variable.get("levels") or ())]
    if answers != [0, 1]:
        return rows
    title, _, yes, *missing = rows
    return [[title[0], *(count or smd for count, smd in zip(yes[1:], title[1:], strict=True))], *missing]
