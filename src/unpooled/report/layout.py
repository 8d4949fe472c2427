"""Plain-text tables, in which users' text stays text."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

WIDTH = 100
_NARROWEST = 24
_WORDS = partial(
    textwrap.TextWrapper, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
)


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would otherwise obey."""
    if text.isprintable():
        return text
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


def table(header: Sequence[str], rows: Iterable[Sequence[object]], words: int = 1) -> str:
    """The first `words` columns are flush left, and wrap if a line is too long. The rest are flush right."""
    cells = [[cell(each) for each in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for _ in range(sum(widths) + 3 * len(widths) - 1 - WIDTH):
        widest = max(range(words), key=widths.__getitem__, default=0)
        if words and widths[widest] > _NARROWEST:
            widths[widest] -= 1
    lines = [line for row in cells for line in zip_longest(*map(_wrapped, row, widths), fillvalue="")]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    drawn = []
    for line in lines:
        padded = [*map(str.ljust, line[:words], widths), *map(str.rjust, line[words:], widths[words:])]
        drawn.append("  " + "   ".join(padded).rstrip())
    return "\n".join(drawn)


def _wrapped(text: str, width: int) -> list[str]:
    """Words stay whole, so a long name may still overrun."""
    return [text] if len(text) <= width else _WORDS(width).wrap(text)
