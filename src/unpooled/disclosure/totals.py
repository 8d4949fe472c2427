"""Checks on totals, which only the coordinator can make: a result must not describe a few patients."""

import numpy as np
from msgspec.structs import replace

from unpooled.disclosure.cells import has_small, small
from unpooled.engine.rounds import Analysis, RowFilter, ask
from unpooled.errors import DataError, PolicyError, listing
from unpooled.formula.factors import RARE, Categorical, Factor
from unpooled.formula.matrices import Design
from unpooled.formula.values import Floats, Mask
from unpooled.queries.setup import ColumnSums, Counts, LevelCounts


class FewEvents(PolicyError, DataError):
    """Too few events or non-events. As a DataError, it drops only the subgroup or sensitivity analysis."""


def few_events(sizes: Floats, risks: Floats, min_cell: int) -> Mask:
    """The arms with a small count of events or non-events, which an estimate and its error would reveal."""
    events = np.round(sizes * risks)
    return small(events, min_cell) | small(np.round(sizes) - events, min_cell)


def check_events(sizes: Floats, risks: Floats, min_cell: int) -> None:
    if few_events(sizes, risks, min_cell).any():
        raise FewEvents(
            f"An arm has too few patients with the outcome, or without it, for the sites' rule min_cell: "
            f"{min_cell} rows or none. Widen the outcome or the sample."
        )


def check_counts(counts: Counts) -> None:
    if not counts.min_cell:
        return
    if has_small(counts.used, counts.min_cell):
        raise PolicyError(
            f"The sample, or an arm of it, is too small for the sites' rule min_cell: {counts.min_cell} rows."
        )
    if counts.sites == 1 and not counts.allowance.values.any():
        raise PolicyError("All the rows are at one site, whose policy allows no output about itself alone.")


def may_be_sparse(design: Design) -> bool:
    """Whether to spend a round on checking cells before any sum over them is asked for."""
    return any(len(term) > 1 or RARE in getattr(term[0], "levels", ()) for term in design.terms if term)


def _every_level(design: Design) -> Design:
    for_every_level = (
        tuple(replace(each, reference=None) if isinstance(each, Categorical) else each for each in term)
        for term in design.terms
    )
    return Design(tuple(dict.fromkeys(for_every_level)))


def check_outcomes(row_filter: RowFilter, design: Design, outcome: Factor, min_cell: int) -> Analysis[None]:
    """Refuse small level-by-outcome cells, which a model of discrete columns alone would reveal."""
    terms = tuple(dict.fromkeys([(), *_every_level(design).terms]))
    edges = np.cumsum([Design((term,)).width for term in terms])
    sums = yield from ask(ColumnSums(row_filter, Design((*terms, *((*term, outcome) for term in terms)))))
    sizes, levels = sums[: edges[-1]], len(outcome.names)
    each = np.hstack([part.reshape(levels, -1) for part in np.split(sums[edges[-1] :], levels * edges[:-1])])
    counts = np.vstack([each, sizes - each.sum(axis=0)])
    if small(np.round([counts, counts[:, :1] - counts]), min_cell).any():
        raise FewEvents(
            "The model would count too few patients with one value of the outcome, in all or in a level, "
            f"for the sites' rule min_cell: {min_cell} rows or none. Merge levels, or widen the outcome."
        )


def check_cells(row_filter: RowFilter, design: Design, min_cell: int) -> Analysis[None]:
    """Refuse a coefficient that rests on a few rows, or on one site that may not be described alone."""
    if not min_cell:
        return
    cells = _every_level(design)
    counts = yield from ask(LevelCounts(row_filter, cells))
    names = np.array(cells.names)
    sites, withholding = counts[2:]
    if (alone := names[(sites == 1) & (withholding == 1)].tolist()) and sites.max() > 1:
        raise PolicyError(
            f"The coefficients of {listing(alone)} would describe one site, whose policy allows no output "
            f"about itself alone. Merge levels, drop the term, or leave that site out with where."
        )
    if few := names[small(counts[:2], min_cell).any(axis=0)].tolist():
        raise PolicyError(
            f"The coefficients would describe fewer than {min_cell} patients, in {listing(few)}, which the "
            "sites' rule min_cell forbids. Merge levels, drop the term, or leave those rows out with where."
        )
