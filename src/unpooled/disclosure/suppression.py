"""Cell suppression: which counts a table may show, so that no subtraction recovers a small one.

What is shown follows from a coarser table, with some levels and some sites merged, that has no small cell.
"""

import numpy as np

from unpooled.disclosure.cells import has_small, sites_apart, small
from unpooled.formula.values import Floats, Mask
from unpooled.queries.setup import Counts


def suppressed_levels(counts: Floats, min_cell: int) -> Mask:
    """The levels to suppress: those with a small cell in some arm, and complementary ones.

    `counts` is arms by levels, and its last level is "missing".
    """
    cells, totals = small(counts, min_cell), counts.sum(axis=0)
    hidden, exposed = np.asarray(cells.any(axis=0)), cells.any(axis=1)
    # Percentages depend on the count of missing values, so that is suppressed last.
    for level in (*np.argsort(totals[:-1], kind="stable"), -1):
        merged = counts[:, hidden].sum(axis=1)
        # A reader may know that a complementary cell is not small, so the sum must allow any small count.
        short = np.where(exposed, merged < 2 * min_cell - 1, small(merged, min_cell))
        if not short.any() and hidden.sum() != 1:
            break
        hidden[level] |= counts[short if short.any() else exposed, level].any()
    # Had every other level been empty in an arm, the one hidden there would be its whole.
    return hidden | (hidden.sum() == 1 or bool(small(counts[:, hidden].sum(axis=1), min_cell).any()))


def totals_are_safe(hidden: Floats, min_cell: int) -> bool:
    """Whether the suppressed levels' totals over the arms leave each cell a range of `min_cell` or more.

    The Fréchet bounds on a cell with margins r and c, in a table of n, are min(r, c, n - r, n - c) apart.
    """
    arms, levels = hidden.sum(axis=1), hidden.sum(axis=0)
    margins = np.r_[arms[arms > 0], levels]
    return bool((np.minimum(margins, hidden.sum() - margins) >= min_cell).all())


def shown_sites(total: Floats, own: Floats, holds: Mask, holders: int, min_cell: int) -> Mask:
    """Which sites keep their line. The smallest join the rest while that is one site or has a small cell.

    `own` has each site's part of the `total`. `holds` marks those with values, and `holders` counts such
    sites among all.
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


def site_table(counts: Counts) -> tuple[list[str], Floats]:
    """Attrition by site. Sites that withhold their counts share a line, which more may have to join."""
    places = {site: place for place, site in enumerate(counts.used_by_site.sites)}
    sites, min_cell = counts.missing_by_site.sites, counts.min_cell
    table = np.hstack(
        [counts.used_by_site.values[[places[site] for site in sites]], counts.missing_by_site.values]
    )
    total = np.r_[counts.used, counts.missing]
    used = slice(len(counts.used))
    missing = slice(len(counts.used), None)

    def exposes_rest(own: list[int]) -> bool:
        rest = total - table[own].sum(axis=0)
        return bool(
            min_cell and rest.any() and (counts.sites - len(own) <= 1 or has_small(rest[used], min_cell))
        )

    own = sorted(sites_apart(np.argsort(-table[:, used].sum(axis=1), kind="stable").tolist(), exposes_rest))
    names = [sites[place] for place in own]
    table = table[own]
    rest = total - table.sum(axis=0)
    if has_small(rest[missing], min_cell):
        if has_small(rest[missing].sum(), min_cell):  # The total less the sites' counts would give it.
            table[:, missing] = np.nan
        rest[missing] = np.nan
    return ([*names, "other sites"], np.vstack([table, rest])) if rest.any() else (names, table)
