"""How many distinct values the sites hold in a column, without revealing any of them."""

import numpy as np

from unpooled.engine.sums import Sums
from unpooled.formula.values import Codes, Floats

# At a site with this many rows, and this many that are not 0, two values are a code and not chance.
_CODED_ROWS, _CODED_NONZERO = 20, 5
_GLANCE = 32


class Coding(Sums, frozen=True):
    """Counts of sites, of which only zero or nonzero has a meaning.

    `several`: more than two values among the sites that answer together. `graded`: more than two at one site.
    `paired`: exactly two at a large site. `recoded`: one or two at a large site, and not within 0 and 1.
    """

    several: int
    graded: int
    paired: int
    recoded: int


def coding_of(values: Floats, site: Codes) -> Coding:
    if len(np.unique(values[:_GLANCE][site[:_GLANCE] == site[:1]])) > 2:
        return Coding(1, 1, 0, 0)
    sizes = np.bincount(site)
    low, high = np.full((2, len(sizes)), [[np.inf], [-np.inf]])
    np.minimum.at(low, site, values)
    np.maximum.at(high, site, values)
    if ((values != low[site]) & (values != high[site])).any():
        return Coding(1, 1, 0, 0)
    large, plain = sizes >= _CODED_ROWS, np.isin([low, high], (0, 1)).all(axis=0)
    nonzero = np.bincount(site[values != 0], minlength=len(sizes))
    return Coding(
        several=int(len(np.unique([low[sizes > 0], high[sizes > 0]])) > 2),
        graded=0,
        paired=int((large & (low < high)).any()),
        recoded=int((large & ~plain & (nonzero >= _CODED_NONZERO)).any()),
    )
