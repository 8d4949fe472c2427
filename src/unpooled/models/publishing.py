"""Checks on totals, which only the coordinator can make: a result must not describe a few patients."""

import numpy as np
from msgspec.structs import replace

from unpooled.design.factors import RARE, Categorical
from unpooled.design.matrices import Design
from unpooled.errors import PolicyError, listing
from unpooled.queries.rounds import Analysis, Sample, ask
from unpooled.queries.schema import Cells, Counts


def check_sample(counts: Counts) -> None:
    if not counts.min_cell:
        return
    if ((counts.used > 0) & (counts.used < counts.min_cell)).any():
        raise PolicyError(
            f"The sample, or an arm of it, is too small for the sites' rule min_cell: {counts.min_cell} rows."
        )
    if counts.sites == 1 and not counts.used_by_site.values.any():
        raise PolicyError("All the rows are at one site, whose policy allows no output about itself alone.")


def may_be_sparse(design: Design) -> bool:
    """Whether to spend a round on checking cells before any sum over them is asked for."""
    return any(len(term) > 1 or RARE in getattr(term[0], "levels", ()) for term in design.terms if term)


def check_cells(sample: Sample, design: Design, min_cell: int) -> Analysis[None]:
    """A coefficient that rests on a few rows would give their outcomes away."""
    if not min_cell:
        return
    for_every_level = (
        tuple(replace(each, reference=None) if isinstance(each, Categorical) else each for each in term)
        for term in design.terms
    )
    cells = Design(tuple(dict.fromkeys(for_every_level)))
    counts = yield from ask(Cells(sample, cells))
    names, (sites, withholding) = np.array(cells.names), counts[2:]
    if (alone := names[(sites == 1) & (withholding == 1)].tolist()) and sites.max() > 1:
        raise PolicyError(
            f"The coefficients of {listing(alone)} would describe one site, whose policy allows no output "
            f"about itself alone. Merge levels, drop the term, or leave that site out with where."
        )
    if few := names[((counts[:2] > 0) & (counts[:2] < min_cell)).any(axis=0)].tolist():
        raise PolicyError(
            f"The coefficients would describe fewer than {min_cell} patients, in {listing(few)}, which the "
            "sites' rule min_cell forbids. Merge levels, drop the term, or leave those rows out with where."
        )
