"""The look that all figures share, and their SVG. Users' text is never read as TeX."""

import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from matplotlib import style
from matplotlib.figure import Figure
from matplotlib.text import Text

from unpooled.report.layout import printable

WIDTH = 7.2
INK, SOFT, FAINT = "#1c2430", "#566070", "#c5ccd5"
# Blue and orange stay apart in grey print, and for colour-blind readers.
COLOURS = {"treated": "#0b5c96", "control": "#e08e2b"}
_STYLE = {
    "font.size": 8.5,
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 8.5,
    "axes.unicode_minus": False,
    "legend.frameon": False,
    "svg.fonttype": "none",
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), INK),
}


def colours(names: Sequence[str]) -> dict[str, str]:
    """Fixed colours for groups called treated and control. Any others get matplotlib's, in order."""
    if {*names} == {*COLOURS}:
        return COLOURS
    return {name: f"C{place}" for place, name in enumerate(names)}


@contextmanager
def canvas(height: float) -> Iterator[Figure]:
    with style.context(["default", _STYLE]):
        figure = Figure(figsize=(WIDTH, height), layout="constrained")
        yield figure
        for text in figure.findobj(Text):
            text.set_parse_math(False)


def short(text: str, most: int = 44) -> str:
    """Long names often differ only at their ends, so the middle goes."""
    text = printable(text)
    return text if len(text) <= most else f"{text[: most - most // 3 - 1]}…{text[-(most // 3) :]}"


def svg(figure: Figure, name: str) -> str:
    """The same bytes on every run, with no identifier that another figure on the page has."""
    text = io.StringIO()
    with style.context(["default", _STYLE, {"svg.hashsalt": name}]), warnings.catch_warnings():
        # Text stays text in the file, so the reader's fonts draw what matplotlib's lack.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return re.sub(r'<g id="[^"]*"', "<g", text.getvalue())
