"""The text of a check of the sites' columns."""

from collections.abc import Iterator
from typing import Any

from unpooled.errors import listing
from unpooled.report.layout import paragraph, printable, table

_HEADINGS = {
    "unreadable": "Can't be read",
    "absent": "Absent columns",
    "type": "Types",
    "spelling": "Spellings",
    "units": "Units",
    "constant": "Constants",
    "code": "Likely codes for missing",
    "outlier": "Far values",
    "missing": "Missing values",
}


def check_summary(result: dict[str, Any]) -> str:
    columns, findings = result["columns"], result["findings"]
    rows = (
        [
            each["name"],
            each["kind"],
            f"{each['missing']:.0%}",
            listing((level if len(level) < 14 else level[:11] + "..." for level in each["levels"]), 3),
        ]
        for each in columns
    )
    sections = [
        f"Sites: {len(result['sites']):,}. Rows: {result['n']:,}. Columns at every site: {len(columns):,}.",
        *[table(["column", "kind", "missing", "levels"], rows)] * bool(columns),
        *(
            "\n".join([heading, *lines])
            for kind, heading in _HEADINGS.items()
            if (lines := [*_lines(findings, kind)])
        ),
        f"Differences to look into: {len(findings):,}."
        if findings
        else "No difference between the sites stands out.",
        *(paragraph(f"Warning: {note}") for note in result["warnings"]),
    ]
    return "\n\n".join(sections)


def _lines(findings: list[dict[str, Any]], kind: str) -> Iterator[str]:
    """Columns with the same finding share a line, and findings with the same cure share that."""
    cures: dict[str, dict[str, list[str]]] = {}
    for each in findings:
        if each["kind"] == kind:
            cures.setdefault(each["cure"], {}).setdefault(each["text"], []).append(printable(each["column"]))
    for cure, texts in cures.items():
        for text, names in texts.items():
            yield "  " + paragraph(f"{', '.join(names)}: {text}", "    ").lstrip()
        if cure:
            yield paragraph(f"Cure: {cure}", "    ")
