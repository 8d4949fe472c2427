"""The command for checking that the sites' columns agree."""

from typing import Annotated

from cyclopts import Parameter

from unpooled.cli.app import app
from unpooled.cli.data import Data, Files
from unpooled.cli.options import Json
from unpooled.cli.output import emit_result, rounds


@app.command(sort_key=1.5)
def check(
    *files: Files,
    columns: Annotated[str | None, Parameter(help="Only these columns, with commas between them.")] = None,
    data: Data = Data(),
    as_json: Json = False,
) -> None:
    """Show what differs between the sites' columns, and how to mend it."""
    with rounds():
        from unpooled.api.check import check

        result = check(data.open(files), columns.split(",") if columns else None)
    emit_result(result, as_json)
