"""A covariate with a far value, such as 99999 for an unknown age, is pulled in for an effect's models.

One such row would set the covariate's slope, and its scale under every prior, so that the other rows would
hardly be adjusted for it. Any function of a covariate may serve in these models, so the estimand is the same.
"""

from collections.abc import Mapping
from dataclasses import replace

from msgspec import structs

from unpooled.design.factors import FAR, Numeric
from unpooled.design.formulas import Variable
from unpooled.models.setup import Agreed
from unpooled.queries.rounds import Analysis, Sample, ask, gather
from unpooled.queries.schema import Moments, Powers

# Far values rule a column if they stretch its standard deviation this many times.
_STRETCH = 1.5
# A look can tell a spread this much smaller than the last from rounding.
_DEPTH, _LOOKS = 1e-6, 4


def capped(sample: Sample, agreed: Mapping[Variable, Agreed]) -> Analysis[dict[Variable, Agreed]]:
    """The plain numbers that far values rule, each with its usual spread. Only suspects take a round."""
    suspects = {name: each for name, each in agreed.items() if each.moments and each.moments.suspect}
    found = yield from gather(_cap(sample, each) for each in suspects.values())
    return {name: each for name, each in zip(suspects, found, strict=True) if each is not None}


def _cap(sample: Sample, variable: Agreed) -> Analysis[Agreed | None]:
    """Leave the far rows out and look again, until the spread of the rest settles.

    If the rest are all alike, as for a dose that few patients had, it never does.
    """
    factor, whole = variable.factor, variable.moments
    assert isinstance(factor, Numeric) and whole is not None
    mean, sd = whole.mean, whole.sd
    for look in range(_LOOKS if sd else 0):
        n, total, squares = yield from ask(Powers(sample, factor.expression, mean, sd, 2, FAR))
        near = Moments(round(n), total, squares, 1)
        if near.sd * _STRETCH > 1:
            moments = Moments(whole.n, whole.n * mean, whole.n * (mean**2 + sd**2), 1)
            return (
                replace(variable, factor=structs.replace(factor, usual=(mean, sd)), moments=moments)
                if look
                else None
            )
        mean, sd = mean + sd * near.mean, sd * max(near.sd, _DEPTH)
    return None


def far_note(variable: Variable) -> str:
    return (
        f"A few values of {variable.label!r} lie far from the rest. If they mean unknown, declare them with "
        "missing_codes."
    )
