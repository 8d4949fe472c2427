"""Who was counted: rows used and left out, by site and arm."""

import json
from dataclasses import dataclass
from itertools import compress

import numpy as np

from unpooled.disclosure.cells import small
from unpooled.disclosure.suppression import site_table
from unpooled.disclosure.totals import check_counts
from unpooled.engine.rounds import Analysis, RowFilter, ask
from unpooled.engine.sums import PerSite
from unpooled.errors import DataError, listing
from unpooled.formula.expressions import Expression
from unpooled.formula.values import Floats, meanings
from unpooled.queries.setup import CountRows, Counts


@dataclass(frozen=True)
class Attrition:
    """Rows used and left out, as in a flow diagram.

    `table` has a row for each of `sites`. Its columns are the rows used and then those with missing values,
    each by arm and then arm unknown. A suppressed count is NaN.
    """

    counts: Counts
    sites: list[str]
    table: Floats
    notes: list[str]

    @property
    def n(self) -> int:
        return int(self.counts.used.sum())

    def shown(self, count: float) -> int | None:
        """A count of rows, or None if `min_cell` suppresses it."""
        return None if small(count, self.counts.min_cell) else round(count)


def count_rows(row_filter: RowFilter, treatment: Expression | None = None) -> Analysis[Attrition]:
    query = CountRows(row_filter, treatment)
    counts = yield from ask(query)
    _check_codes(counts)
    notes = [
        f"No row meets {each}. Check the spelling."
        for each, matches in zip(query.comparisons, counts.matches, strict=True)
        if not matches
    ]
    if not counts.used.any():
        cause = (
            "Every eligible row lacks a value" if counts.missing.any() else "No row meets the where condition"
        )
        raise DataError(" ".join([f"{cause}, so there is nothing to analyse.", *notes]))
    check_counts(counts)
    if counts.lost:
        notes.append(f"Every row has a missing value at site {listing(counts.lost, 50)}, which adds nothing.")
    if counts.unrecorded:
        notes.append(
            f"There is no value of {', '.join(sorted(counts.unrecorded)[:20])}. Other sites' rows stand in."
        )
    if far := [] if counts.far is None else [*map(str, compress(row_filter.cells, counts.far))]:
        notes.append(
            f"A few values of {listing(far)} lie far from the rest, and the models count them as merely "
            "high or low. If they mean unknown, declare them with missing_codes."
        )
    return Attrition(counts, *site_table(counts), notes)


def _check_codes(counts: Counts) -> None:
    """Refuse to pool a column in which one value label has different codes at different sites."""
    entries, seen = [*map(json.loads, counts.codes_of_labels)], dict[tuple[str, str], str]()
    meaning = meanings([label for _, label, _ in entries])
    for name, label, code in entries:
        if (other := seen.setdefault((name, meaning(label)), code)) != code:
            raise DataError(
                f"The analysis uses the codes of {name!r}, but {label!r} is {other} at one site and {code} "
                f"at another. Compare it with a label, as in {name} == {label!r}, or give the labels the "
                "same numbers with each site's recodes."
            )


def noisy_attrition(used: float, missing: float, sites: int, notes: list[str]) -> Attrition:
    """The attrition of a private analysis, which has noisy totals and no counts by site."""
    table, nobody = np.round([[max(used, 0), 0, 0, missing, 0, 0]]), PerSite((), np.empty((0, 3)))
    counts = Counts(table[0, :3], table[0, 3:], sites, 0.0, np.empty(0), (0,), (), nobody, nobody, nobody)
    return Attrition(counts, ["all sites"], table, notes)
