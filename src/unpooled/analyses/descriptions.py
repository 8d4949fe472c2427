"""Descriptions of the patients, and of how the sites' columns differ."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

from unpooled.analyses import options as o
from unpooled.analyses.declaration import Option, analysis, run

if TYPE_CHECKING:
    from unpooled.analyses.federation import Federation
    from unpooled.results.check import CheckResult
    from unpooled.results.describe import TableOne


@analysis(
    "unpooled.description.data_quality:InventoryPlan", "unpooled.results.check:CheckResult", command=1.5
)
def check(
    federation: "Federation",
    columns: Annotated[
        Iterable[str] | None, Option("Only these columns, with commas between them.", "names")
    ] = None,
) -> "CheckResult":
    """Show what differs between the sites' columns, and how to mend it.

    >>> import pandas as pd
    >>> import unpooled as up
    >>> rows = pd.DataFrame({"site": ["lyon"] * 30 + ["oslo"] * 20, "sex": [*"FM" * 15, *"KM" * 10]})
    >>> up.check(up.Federation.from_frame(rows, "site")).findings[0].text
    "Has 'K', 'M' at 'oslo', but 'F', 'M' elsewhere."
    """
    return run(check, locals())


@analysis(
    "unpooled.description.table_one_rounds:DescriptionPlan",
    "unpooled.results.describe:TableOne",
    command=1.6,
    in_plan_files=True,
)
def describe(
    federation: "Federation",
    columns: Annotated[
        str | Iterable[str], Option('The right side of a formula, such as "age + C(stage)".', "text")
    ],
    by: Annotated[str | None, Option("The column or condition that gives the arms.")] = None,
    *,
    where: o.Where = None,
) -> "TableOne":
    """Describe the patients overall, by arm and by site: Table 1.

    docs/describe.md explains each figure.

    >>> import pandas as pd
    >>> import unpooled as up
    >>> rows = pd.DataFrame({"site": [*"aabb"], "aspirin": [0, 1, 0, 1], "age": [50, 60, 70, None]})
    >>> result = up.describe(up.Federation.from_frame(rows, site="site"), ["age"], by="aspirin")
    >>> result.table["Overall"].tolist()
    ['4', '60.0 (10.0)', '60.0 [55.0, 65.0]', '1 (25.0)']
    """
    return run(describe, locals())
