"""The rows that a complete-case analysis drops, and the check that stops one which drops too many."""

from collections.abc import Sequence

from unpooled.engine.rounds import RowFilter
from unpooled.errors import DataError, listing
from unpooled.estimation.attrition import Attrition
from unpooled.formula.expressions import Expression, columns_in


def heavy_loss(attrition: Attrition, row_filter: RowFilter, labels: Sequence[str]) -> str | None:
    """A sentence on the rows left out for a missing value, if they are over a tenth of any arm.

    Rows that lack the treatment are in some arm, so a tenth of all rows counts too.
    """
    counts = attrition.counts
    arms = [*zip((f"{label} rows" for label in labels), counts.missing, counts.used, strict=False)]
    heavy = [(name, lost, used) for name, lost, used in arms if 9 * lost > used]
    if not heavy and 9 * counts.missing.sum() > counts.used.sum():
        heavy = [("rows", counts.missing.sum(), counts.used.sum())]
    if not heavy:
        return None
    # Secondary suppression: the total less one arm's count would reveal a small count in the other.
    shown = all(attrition.shown(each) is not None for each in counts.missing)
    losses = (
        f"{lost:,.0f} of {lost + used:,.0f} {name} ({lost / (lost + used):.0%})"
        if shown
        else f"over a tenth of the {name}"
        for name, lost, used in heavy
    )
    columns = _lacking(attrition, row_filter)
    causes = [f"of {listing(columns)}"] if columns else []
    if attrition.shown(counts.undecided):
        causes.append("that where needs")
    cause = ", or ".join(causes) or "that the analysis needs"
    return f"Complete cases leave out {' and '.join(losses)}, for lack of a value {cause}."


def check_complete_cases(
    attrition: Attrition, row_filter: RowFilter, labels: Sequence[str], weighable: Expression | None
) -> None:
    """Stop at a heavy loss. `weighable` is the outcome, if the analysis can weight for its missing values."""
    if (loss := heavy_loss(attrition, row_filter, labels)) is None:
        return
    lacking, outcome = _lacking(attrition, row_filter), {*columns_in(weighable)} - {*row_filter.optional}
    weighting = ""
    if outcome and (not lacking or outcome & {*lacking}):
        weighting = " For rows that lack the outcome, give missing_outcomes='weight'."
    raise DataError(
        f"{loss} That biases the effect unless the rows that remain are like the rest. Choose "
        "missing='impute' to keep the rows that lack only covariates, or missing='drop' to analyse complete "
        f"cases.{weighting}"
    )


def _lacking(attrition: Attrition, row_filter: RowFilter) -> list[str]:
    marks = attrition.counts.lacking
    return (
        [] if marks is None else [name for name, mark in zip(row_filter.columns, marks, strict=True) if mark]
    )
