"""Results go to standard output; progress and warnings go to standard error."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from unpooled.cli.options import Json
from unpooled.errors import InputError
from unpooled.report.layout import printable


@contextmanager
def status(start: str) -> Iterator[Callable[[str], None]]:
    """A line that says how far the work has come, shown only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console

    with Console(stderr=True).status(start) as line:
        yield line.update


@contextmanager
def rounds() -> Iterator[None]:
    with status("Reading the rows") as show:
        from unpooled.analyses.federation import progress

        with progress(lambda number: show(f"Round {number}")):
            yield


def confirm(question: str, instead: str) -> bool:
    """Anything but yes is no."""
    try:
        return input(f"{question} [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        raise InputError(f"Nobody answered, so nothing was done. In a script, give {instead}.") from None


def emit(result: dict[str, Any], summary: Callable[[dict[str, Any]], str], as_json: bool) -> None:
    print(json.dumps(result, indent=2) if as_json else summary(result | {"warnings": []}), flush=True)
    for note in result.get("warnings", ()):
        print(f"Warning: {printable(note)}", file=sys.stderr)


def emit_result(result: Any, as_json: bool) -> None:
    emit(result.to_dict(), lambda _: result.summary(warnings=False), as_json)


@Parameter(name="*")
@dataclass(frozen=True)
class Output:
    as_json: Json = False
    report: Annotated[Path | None, Parameter(help="Write the report to this HTML file.")] = None
    export: Annotated[
        Path | None, Parameter(help="Write the report's tables as CSV and figures as SVG, in this folder.")
    ] = None

    def __post_init__(self) -> None:
        """A bad path is refused before any site is asked."""
        if self.report or self.export:
            from unpooled.report.document import check_folder, check_page

            if self.report:
                check_page(self.report)
            if self.export:
                check_folder(self.export)

    def show(self, result: Any, summary: Callable[[dict[str, Any]], str] | None = None) -> None:
        """Files come first, since a reader of the output may close it early. Neither costs the other."""
        try:
            if self.report or self.export:
                with status("Writing the report"):
                    report = result.report(self.report)
                    if self.export:
                        report.export(self.export)
        finally:
            emit(result.to_dict(), summary or (lambda _: result.summary(warnings=False)), self.as_json)
        for path in filter(None, (self.report, self.export)):
            print(f"Wrote {printable(str(path))}", file=sys.stderr)
