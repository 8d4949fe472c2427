"""The options that every analysis of times to an event shares."""

import math
from collections.abc import Iterable
from numbers import Integral
from typing import TypeAlias

from unpooled.design.expressions import SITE, call
from unpooled.design.formulas import Variable
from unpooled.design.parsing import parse_variable
from unpooled.errors import InputError
from unpooled.models.survival.times import Timing
from unpooled.queries.follow_up import MAX_INTERVALS

Grid: TypeAlias = int | Iterable[float] | None
Names: TypeAlias = str | Iterable[str] | None

# A list of times leaves half of the cuts for the fine grid that they join.
_MOST_INTERVALS, _MOST_CUTS = MAX_INTERVALS - 2, MAX_INTERVALS // 2


def timing_of(time: str, event: str, entry: str | None, grid: Grid) -> Timing:
    start = None if entry is None else parse_variable(entry, "entry")
    return Timing(parse_variable(time, "time"), parse_variable(event, "event"), start, _checked(grid))


def _checked(grid: Grid) -> int | tuple[float, ...] | None:
    if grid is None:
        return None
    if isinstance(grid, Integral) and 2 <= int(grid) <= _MOST_INTERVALS:
        return int(grid)
    try:
        times = sorted({float(time) for time in grid} - {0.0})  # type: ignore[union-attr]
    except (TypeError, ValueError):
        times = []
    if isinstance(grid, str) or not 0 < len(times) <= _MOST_CUTS or not all(0 < t < 1e100 for t in times):
        raise InputError(
            f"grid must be a number of intervals from 2 to {_MOST_INTERVALS}, or a list of up to "
            f"{_MOST_CUTS} times above 0, not {str(grid)[:100]}."
        )
    return tuple(times)


def checked_time(time: float, role: str) -> float:
    if isinstance(time, bool) or not hasattr(time, "__float__") or not 0 < float(time) < math.inf:
        raise InputError(f"{role} must be a time above 0, in the unit of follow-up, not {time!r}.")
    return float(time)


def categories_named(names: Names, role: str) -> tuple[Variable, ...]:
    if names is not None and not isinstance(names, Iterable):
        raise InputError(f"{role} must be a column, or a list of columns, not {names!r}.")
    listed = [names] if isinstance(names, str) else [] if names is None else list(names)
    return tuple(dict.fromkeys(Variable(name, call("C", parse_variable(name, role))) for name in listed))


def strata_named(names: Names, timing: Timing) -> tuple[tuple[Variable, ...], bool]:
    """The strata other than the site, and whether the site is one."""
    strata = categories_named(names, "strata")
    others = tuple(each for each in strata if each.label != SITE)
    if others != strata and timing.grid is not None:
        raise InputError(
            f"With {SITE} among the strata, times stay at their sites and need no grid. Drop grid."
        )
    return others, others != strata


def chi_square_p(statistic: float, df: int) -> float:
    from scipy.special import chdtrc

    return float(chdtrc(df, max(statistic, 0))) if df else 1.0
