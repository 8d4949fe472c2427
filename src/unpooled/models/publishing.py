"""Checks on totals, which only the coordinator can make: a result must not describe a few patients."""

from msgspec.structs import replace

from unpooled.design.factors import Categorical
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
    small = ((counts > 0) & (counts < min_cell)).sum(axis=0)
    if small.any():
        names = (name for name, few in zip(cells.names, small, strict=True) if few)
        raise PolicyError(
            f"The coefficients would describe fewer than {min_cell} patients, in {listing(names)}, which the "
            "sites' rule min_cell forbids. Merge levels, drop the term, or leave those rows out with where."
        )
