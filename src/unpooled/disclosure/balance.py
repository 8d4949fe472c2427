"""Cell suppression for standardised mean differences that could be solved for a small count."""

from collections.abc import Sequence

import numpy as np

from unpooled.disclosure.cells import small
from unpooled.disclosure.suppression import suppressed_levels
from unpooled.formula.expressions import columns_in
from unpooled.formula.factors import Categorical
from unpooled.formula.matrices import Design
from unpooled.formula.values import Floats, Mask
from unpooled.queries.setup import Counts


def suppressed_columns(
    design: Design, moments: Floats, arms: Floats, counts: Counts, optional: Sequence[str]
) -> Mask:
    """The columns of a balance table to suppress. A category loses the levels that Table 1 would.

    `moments` are `OverlapSums.moments`, over `arms` of these sizes. `optional` columns may be imputed.
    """
    hidden = np.zeros(design.width, bool)
    if not (min_cell := counts.min_cell):
        return hidden
    if arms.sum() < counts.arms.sum():  # Table 1 less these sites would describe the rest.
        return ~hidden
    gaps = zip(optional, () if counts.gaps is None else counts.gaps, strict=False)
    few_imputed = {name for name, size in gaps if small(size, min_cell)}
    (totals, _, squares), start = moments, 0
    for (factor,) in design.terms:
        own = slice(start, start := start + len(factor.names))
        if isinstance(factor, Categorical):
            hidden[own] = suppressed_levels(np.c_[totals[:, own].round(), 0 * arms], min_cell)[:-1]
        else:
            hidden[own] = _few_differ(arms, totals[:, own.start], squares[:, own.start], min_cell)
        if few_imputed & {*columns_in(factor.expression)}:
            hidden[own] |= (totals[:, own] == squares[:, own]).all()
    return hidden


def _few_differ(sizes: Floats, totals: Floats, squares: Floats, min_cell: int) -> bool:
    """Whether a number is 0, or one whole number, in all but a few rows of an arm."""
    usual = np.array([0 * sizes, np.round(totals / sizes)])
    gap = totals - sizes * usual
    deviations = squares - 2 * usual * totals + sizes * usual**2
    # If the other rows share one value, this counts them. Otherwise it is almost never an integer.
    others = gap**2 / np.where(deviations > 0, deviations, np.inf)
    sharing = small(others.round(), min_cell) & np.isclose(others, others.round(), rtol=1e-9, atol=0)
    # Among whole numbers, each of the other rows adds 1 or more to the squared deviations.
    return bool((sharing | (small(deviations, min_cell) & (gap % 1 == 0) & (deviations % 1 == 0))).any())
