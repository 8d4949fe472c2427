"""Which counts a table may show, so that no subtraction recovers a small one.

What is shown follows from a coarser table, with some levels and some sites merged, that has no small cell.
"""

import numpy as np

from unpooled.design.values import Floats, Mask


def small(counts: Floats, min_cell: int) -> Mask:
    return (counts > 0) & (counts < min_cell)


def hidden_levels(counts: Floats, min_cell: int) -> Mask:
    """Levels with a small cell in some arm, and enough others to cover for them. The last is "missing"."""
    cells, totals = small(counts, min_cell), counts.sum(axis=0)
    hidden, exposed = np.asarray(cells.any(axis=0)), cells.any(axis=1)
    # Shares rest on the count of missing values, so that is the last to go.
    for level in (*np.argsort(totals[:-1], kind="stable"), -1):
        merged = counts[:, hidden].sum(axis=1)
        # A reader may know that a level which covers is not small. Any small count must fit beside it.
        short = np.where(exposed, merged < 2 * min_cell - 1, small(merged, min_cell))
        if not short.any() and hidden.sum() != 1:
            break
        hidden[level] |= counts[short if short.any() else exposed, level].any()
    # Had every other level been empty in an arm, the one hidden there would be its whole.
    return hidden | (hidden.sum() == 1 or bool(small(counts[:, hidden].sum(axis=1), min_cell).any()))


def totals_are_safe(hidden: Floats, min_cell: int) -> bool:
    """Whether the hidden levels' totals over the arms leave each of their cells `min_cell` of room.

    Between its margins r and c, a cell of a table of n has min(r, c, n - r, n - c) to move in.
    """
    arms, levels = hidden.sum(axis=1), hidden.sum(axis=0)
    margins = np.r_[arms[arms > 0], levels]
    return bool((np.minimum(margins, hidden.sum() - margins) >= min_cell).all())


def shown_sites(total: Floats, own: Floats, holds: Mask, holders: int, min_cell: int) -> Mask:
    """Which sites keep their line. The smallest join the rest until that is no one site and no small cell.

    `own` has each site's part of the `total`. Of all sites, `holders` have values, as do those in `holds`.
    """
    shown, rest = np.ones(len(own), bool), total.ravel() - own.sum(axis=0)
    sizes = own.sum(axis=1)
    while min_cell:
        helps = own[:, small(rest, min_cell)].any(axis=1)
        helps |= holds & (holders - (holds & shown).sum() == 1)
        if not (helps & shown).any():
            break
        site = np.where(helps & shown, sizes, np.inf).argmin()
        shown[site], rest = False, rest + own[site]
    return shown
