"""A report: one HTML page, and its figures and tables one by one."""

import csv
import io
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unpooled.errors import InputError, listing
from unpooled.report.blocks import Block, Plot, Section, Table, without_plots
from unpooled.report.layout import cell, printable
from unpooled.storage import write_whole

if TYPE_CHECKING:
    import pandas as pd
    from jinja2 import Environment
    from matplotlib.figure import Figure

_SIGNATURE = b'<meta name="generator" content="unpooled'
_MANIFEST = ".unpooled"
_FORMULA = re.compile(r"\s*[=+\-@]")
_NUMERAL = re.compile(r"-\d+(\.\d+)?")


def check_page(path: object) -> Path:
    """The path, if it is an HTML file that is new, empty or an earlier report. No other is replaced."""
    if not isinstance(path, str | os.PathLike) or Path(path).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"A report's path must end in .html, not {str(path)!r}.")
    page = Path(path)
    if not page.parent.is_dir():
        raise InputError(f"There is no folder {str(page.parent)!r} for the report.")
    if page.exists() and not (_is_report(page) or (page.is_file() and not page.stat().st_size)):
        raise InputError(f"{str(page)!r} exists, and is not a report of unpooled's. Choose another name.")
    return page


def _is_report(page: Path) -> bool:
    if not page.is_file():
        return False
    with page.open("rb") as file:
        return _SIGNATURE in file.read(1024)


def check_folder(path: object) -> list[Path]:
    """The files of an earlier export, which with reports are all that its folder may hold."""
    if not isinstance(path, str | os.PathLike) or Path(path).is_file():
        raise InputError(f"Tables and figures go in a folder, not in {str(path)!r}.")
    manifest = Path(path, _MANIFEST)
    ours = manifest.read_text("utf-8").split() if manifest.exists() else []
    files = sorted(
        each for each in Path(path).glob("*") if not (each.name.startswith(".") or _is_report(each))
    )
    if others := [each.name for each in files if each.name not in ours]:
        raise InputError(
            f"{str(path)!r} holds {listing(others, 3)}, which no report wrote. Export to a folder of its own."
        )
    return files


@dataclass(frozen=True, repr=False)
class Report:
    """`tables` are pandas frames and `figures` matplotlib figures, each by its name.

    >>> import unpooled as up
    >>> federation = up.Federation.from_frame(up.simulation.design_a("good", seed=1).rows, site="site")
    >>> report = up.glm(federation, "y ~ x1 + x2").report()
    >>> report.tables["coefficients"].term.tolist()
    ['Intercept', 'x1', 'x2']
    """

    title: str
    subtitle: str
    sections: Sequence[Section]
    digest: str = ""

    @property
    def _blocks(self) -> list[Block]:
        return [block for section in self.sections for block in section.blocks]

    @property
    def tables(self) -> "dict[str, pd.DataFrame]":
        import pandas as pd

        tables = {each.name: each.unrounded() for each in self._blocks if isinstance(each, Table)}
        return {name: pd.DataFrame(rows, columns=header) for name, (header, rows) in tables.items()}

    @property
    def figures(self) -> "dict[str, Figure]":
        """Drawn anew each time, so yours to change."""
        return {each.name: each.draw() for each in self._blocks if isinstance(each, Plot)}

    @cached_property
    def _svgs(self) -> dict[str, str]:
        from unpooled.report.drawing import svg

        return {name: svg(figure, name) for name, figure in self.figures.items()}

    @cached_property
    def html(self) -> str:
        tables = [each.name for each in self._blocks if isinstance(each, Table) and each.most != 0]
        numbers = {name: f"Table {number}" for number, name in enumerate(tables, 1)}
        numbers |= {name: f"Figure {number}" for number, name in enumerate(self._svgs, 1)}
        inline = {name: svg[svg.index("<svg") :] for name, svg in self._svgs.items()}
        page = _templates().get_template("page.html")
        return page.render(report=self, numbers=numbers, svgs=inline, version=version("unpooled"))

    def save(self, path: str | os.PathLike[str]) -> None:
        write_whole(check_page(path), self.html.encode())

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Write each table as CSV and each figure as SVG, in place of an earlier export."""
        files = {f"{name}.svg": svg.encode() for name, svg in self._svgs.items()}
        files |= {f"{each.name}.csv": _csv(each) for each in self._blocks if isinstance(each, Table)}
        for earlier in check_folder(folder):
            earlier.unlink()
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, content in ({_MANIFEST: "\n".join(files).encode()} | files).items():
            write_whole(Path(folder, name), content)

    def _repr_html_(self) -> str:
        """In a frame, so that the page's styles stay out of the notebook's."""
        return _templates().get_template("frame.html").render(report=self)

    def __repr__(self) -> str:
        return f"<Report: {printable(self.title)}>"


def fragment(blocks: Iterable[Block]) -> str:
    """Text and tables with no styles, which a notebook supplies."""
    return _templates().get_template("fragment.html").render(blocks=without_plots(blocks), numbers={})


@cache
def _templates() -> "Environment":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("unpooled.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "cell": cell,
        "plain": lambda text: "\n".join(map(printable, text.expandtabs(4).splitlines())),
    }
    environment.tests |= {
        "table": lambda each: isinstance(each, Table),
        "plot": lambda each: isinstance(each, Plot),
    }
    return environment


def _csv(table: Table) -> bytes:
    header, rows = table.unrounded()
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(
        [map(_inert, header), *(map(_inert, row) for row in rows)]
    )
    return text.getvalue().encode("utf-8-sig")  # Without the mark, Excel misreads UTF-8.


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula, unless an apostrophe leads."""
    if isinstance(value, int | float):
        return value
    text = cell(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMERAL.fullmatch(text) else text
