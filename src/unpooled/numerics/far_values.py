"""Values far from the rest, such as 99999 for an unknown age.

One such row would set a covariate's slope, and its scale under every prior, so that an effect would hardly
be adjusted for the covariate. Any function of a covariate may serve in an effect's models, so pulling that
row in leaves the estimand as it is. Many such rows are a group of patients, or else a code.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from unpooled.numerics.linalg import Floats

# A value is far if it is this many times as far from the median as any nearer one. Among few rows a long tail
# has such gaps by chance, so those need a wider one.
_GAP, _GAP_AMONG_FEW = 6, 25
_FEWEST_ROWS, _FEW_ROWS = 5, 50
_MOST_FAR = 0.1
_STRAYS, _STRAY_SHARE = 4, 0.01
_MOST_CODES = 3
_SAMPLE = 2_000


def pulled_in(values: Floats, sites: Iterable[NDArray[np.intp] | slice]) -> tuple[Floats, NDArray[np.bool_]]:
    """The values, with each site's strays moved in to the range of its central nine tenths.

    It is the same array if there are none. Far values that are too many to be strays stay as they are, and
    the mask marks them if they repeat as codes do.
    """
    found, coded = values, np.zeros(len(values), bool)
    for rows in sites:
        if (bounds := _bounds(own := values[rows])) is None:
            continue
        median, usual, limit = bounds
        far = np.abs(own - median) > limit
        if far.sum() <= max(_STRAYS, _STRAY_SHARE * len(own)):
            found = values.copy() if found is values else found
            found[rows] = np.where(far, median + usual * np.sign(own - median), own)
        elif len(np.unique(own[far])) <= _MOST_CODES:
            coded[rows] = far
    return found, coded


def _bounds(values: Floats) -> tuple[float, float, float] | None:
    """The median, the distance from it of all but a tenth, and that of the last value before a gap."""
    sample = values[:: len(values) // _SAMPLE + 1]
    sample = np.sort(sample[~np.isnan(sample)])
    if len(sample) < _FEWEST_ROWS:
        return None
    median, gap = sample[len(sample) // 2], _GAP if len(sample) >= _FEW_ROWS else _GAP_AMONG_FEW
    usual = np.sort(np.abs(sample - median))[-1 - max(int(_MOST_FAR * len(sample)), 1)]
    if not usual or max(np.fmax.reduce(values) - median, median - np.fmin.reduce(values)) <= gap * usual:
        return None
    distances = np.abs(values - median)
    tail = np.unique(distances[distances >= usual])
    jumps = np.flatnonzero(tail[1:] > gap * tail[:-1])
    return (float(median), float(usual), float(tail[jumps[0]])) if len(jumps) else None
