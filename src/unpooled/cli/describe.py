"""The command for Table 1."""

from typing import Annotated

from cyclopts import Parameter

from unpooled.cli.app import app
from unpooled.cli.data import Data, Files
from unpooled.cli.output import Output, rounds


@app.command(sort_key=1.5)
def describe(
    *files: Files,
    columns: Annotated[str, Parameter(help='The right side of a formula, such as "age + C(stage)".')],
    by: Annotated[str | None, Parameter(help="The column or condition that gives the arms.")] = None,
    where: Annotated[str | None, Parameter(help="An eligibility condition.")] = None,
    data: Data = Data(),
    output: Output = Output(),
) -> None:
    """Describe the patients overall, by arm and by site: Table 1."""
    with rounds():
        from unpooled.api.describe import describe

        result = describe(data.open(files), columns, by, where=where)
    output.show(result)
