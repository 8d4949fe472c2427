"""A two-valued outcome is binary however it is coded, so it must be plain which value is the event."""

import math

import numpy as np

from unpooled.engine.rounds import Analysis, RowFilter, ask
from unpooled.errors import DataError
from unpooled.formula.expressions import Expression
from unpooled.formula.values import Floats
from unpooled.queries.setup import Moments, Powers

_ROUNDING = 1e-11


def check_coding(
    row_filter: RowFilter, outcome: Expression, moments: Moments, min_cell: int, linear: bool = False
) -> Analysis[None]:
    """Refuse an outcome with two values other than 0 and 1, or with two at each site that differ by site.

    A `linear` model's slopes are right under any coding that the sites share.
    It takes a round only if the outcome is not 0/1 and no site has a third value.
    """
    coding = moments.coding
    if coding is None or coding.graded or not (moments.varied and moments.sd) or moments.n <= 2:
        return
    if not coding.several:
        powers = yield from ask(Powers(row_filter, outcome, moments.mean, moments.sd, 4))
        if (found := _two_points(powers)) is not None:
            if linear:
                return
            points, counts = found
            values = moments.mean + moments.sd * points
            raise DataError(_unclear(outcome, values if counts.min() >= min_cell else None))
    if coding.paired and coding.recoded:
        raise DataError(
            f"The outcome {str(outcome)!r} has at most two values at each site, but not the same two, as "
            "when one site codes it 0/1 and another 1/2. Have each site code the event as 1 and its absence "
            "as 0, with its recodes."
        )


def _two_points(powers: Floats) -> tuple[Floats, Floats] | None:
    """The two values and their counts, from the sums of powers 0 to 4, or None if there are more values.

    Pearson's inequality, kurtosis >= skewness^2 + 1, is an equality for two-point distributions alone. The
    points are then the roots of z^2 - skewness z - 1, in standard deviations about the mean.
    """
    n, _, variance, third, fourth = np.r_[powers[0], powers[1:] / powers[0]]
    skewness, kurtosis = third / variance**1.5, fourth / variance**2
    off_centre = abs(powers[1]) / n  # Rounding error in the mean that centred the powers.
    if kurtosis - skewness**2 - 1 > (_ROUNDING + 10 * off_centre) * kurtosis:
        return None
    roots = (skewness + np.array([-1, 1]) * math.sqrt(skewness**2 + 4)) / 2
    return roots * math.sqrt(variance), np.round(n / (1 + roots**2))


def _unclear(outcome: Expression, values: Floats | None) -> str:
    """The `values` are None if too few patients have one of them for it to be named."""
    held, cure = "", f"I({outcome} == 2)"
    if values is not None:
        digits = 6 - math.floor(math.log10(values[1] - values[0]))
        low, high = (f"{round(each, digits) + 0:.15g}" for each in values.tolist())
        held, cure = f", {low} and {high}", f"I({outcome} == {high}) or I({outcome} == {low})"
    return (
        f"The outcome {str(outcome)!r} has only two values{held}, so it is binary, but it is not plain which "
        f"is the event. Name the event, as in {cure}."
    )
