"""Plain-text tables, in which users' text stays text."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

WIDTH = 100


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would otherwise obey."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def paragraph(text: str, indent: str = "") -> str:
    return textwrap.fill(
        printable(text), WIDTH, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
    )


def number(value: float) -> str:
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:#.4g}".rstrip(".")


def p_value(value: float) -> str:
    return "<0.001" if value < 0.001 else f"{value:.3f}"


def interval(estimate: Mapping[str, Any]) -> str:
    return " to ".join(map(number, estimate["ci"]))


def cell(value: object) -> str:
    return "hidden" if value is None else f"{value:,}" if isinstance(value, int) else printable(str(value))


def few(result: Mapping[str, Any], name: str) -> str:
    """A result's count, or the bound of one that its policy hides."""
    return f"fewer than {result['min_cell']:,}" if result[name] is None else f"{result[name]:,}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """The first column is flush left and the rest flush right."""
    cells = [[cell(each) for each in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in cells)
    return "\n".join("  " + "   ".join(line).rstrip() for line in lines)


def estimates(title: str, named: Iterable[tuple[str, Mapping[str, Any]]], tests: bool = False) -> str:
    """A table of estimates with their errors and intervals, and with `tests` their p-values."""
    rows = (
        [name, number(each["estimate"]), number(each["std_error"]), interval(each), p_value(each["p_value"])][
            : 4 + tests
        ]
        for name, each in named
    )
    return table([title, "estimate", "std. error", "95% interval", "p"][: 4 + tests], rows)
