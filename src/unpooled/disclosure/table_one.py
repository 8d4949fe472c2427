"""Table 1's figures, with those suppressed from which a small count could be worked out."""

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from unpooled.disclosure.cells import small
from unpooled.disclosure.suppression import shown_sites, suppressed_levels, totals_are_safe
from unpooled.estimation import quartiles
from unpooled.formula.factors import RARE, Categorical, Numeric
from unpooled.formula.values import Floats, in_order
from unpooled.queries.table_one import Tallies

Figures: TypeAlias = dict[str, Any]
OTHER_SITES = "other sites"
# With this many distinct values or fewer, n, the mean and the SD determine each value's count.
_FEW_VALUES = 3


@dataclass(frozen=True)
class VariableSums:
    """One variable's sums before suppression, with a number's `first` and `last` histograms."""

    factor: Categorical | Numeric
    tallies: Tallies
    centre: float = 0.0
    first: quartiles.Grid | None = None
    last: quartiles.Grid | None = None


def _count(value: float) -> int | None:
    return None if math.isnan(value) else round(value)


def site_lines(
    tallies: Tallies, hidden: Any, listed: list[str] | None, min_cell: int
) -> tuple[list[str], Floats, Floats]:
    """The names, counts and sums of x and x^2 of the sites that keep their line, and then of the rest."""
    names, total = tallies.counts_by_arm_and_level.sites, tallies.counts
    known = {name: place for place, name in enumerate(names)}
    places = [known[name] for name in (in_order(names) if listed is None else listed) if name in known]
    own = tallies.counts_by_arm_and_level.values[places].reshape(len(places), *total.shape)
    powers = tallies.centred_sum_and_squares.values[places]

    merging = np.c_[np.eye(len(hidden))[:, ~hidden], hidden]
    merged = (own @ merging).reshape(len(own), len(total) * merging.shape[1])
    holds = own[:, :, :-1].sum(axis=(1, 2)) > 0
    shown = shown_sites(total @ merging, merged, holds, round(tallies.holders[-1]), min_cell)
    sites = [names[place] for place, show in zip(places, shown, strict=True) if show]
    own, powers = own[shown], powers[shown]
    if not (rest := total - own.sum(axis=0)).any():
        return sites, own, powers
    others = tallies.powers.sum(axis=0) - powers.sum(axis=0)
    return [*sites, OTHER_SITES], np.concatenate([own, rest[None]]), np.vstack([powers, others])


def category_figures(summed: VariableSums, rows: Floats, listed: list[str], min_cell: int) -> Figures:
    assert isinstance(summed.factor, Categorical)
    counts, names = summed.tallies.counts, summed.factor.levels
    hidden = suppressed_levels(counts, min_cell) | (not counts.any())
    levels = [place for place, name in enumerate(names) if name != RARE or counts[:, place].any()]
    sites, cells, _ = site_lines(summed.tallies, hidden, listed, min_cell)

    def column(own: Floats, size: float, hide: Any = hidden) -> Figures:
        own = np.where(hide, np.nan, own)
        n = size - own[-1]
        return {
            "rows": round(size),
            "n": _count(n),
            "missing": _count(own[-1]),
            "counts": [*map(_count, own[levels])],
            "shares": own[levels] / ((size if hidden[-1] else n) or np.nan),
        }

    exposed = not totals_are_safe(counts[:, hidden], min_cell)
    return {
        "kind": "category",
        "levels": [names[place] for place in levels],
        "shares_of": "rows" if hidden[-1] else "recorded",
        "overall": column(counts.sum(axis=0), rows.sum(), hidden & exposed),
        "arms": [*map(column, counts, rows)],
        "sites": [
            {"site": site} | column(own.sum(axis=0), own.sum())
            for site, own in zip(sites, cells, strict=True)
        ],
    }


def _moments(n: Floats, powers: Floats, centre: float) -> Floats:
    """Each row's mean and standard deviation."""
    means = powers[:, 0] / np.where(n > 0, n, np.nan)
    squares = powers[:, 1] - powers[:, 0] * means
    squares[squares < 1e-13 * powers[:, 1]] = 0
    return np.asarray(np.c_[centre + means, np.sqrt(squares / np.where(n > 1, n - 1, np.nan))])


def number_figures(summed: VariableSums, rows: Floats, listed: list[str], min_cell: int) -> Figures:
    tallies, centre = summed.tallies, summed.centre
    n, missing = tallies.counts.T
    powers = tallies.powers
    hidden = bool(small(tallies.counts, min_cell).any() or not tallies.counts.any())
    sites, cells, own_powers = site_lines(tallies, np.full(2, hidden), listed, min_cell)
    by_arm, own = _moments(n, powers, centre), cells.sum(axis=1)
    by_site = _moments(own[:, 0], own_powers, centre)

    # With counts suppressed, each choice below uses only the bounds that are shown, so it reveals no more.
    below = (missing // min_cell + 1) * min_cell if hidden else np.full(len(n), np.nan)
    fewest = np.where(rows > 0, rows - below + 1, 0) * tallies.counts.any() if hidden else n
    if hidden:
        # The true weights of the arms in the overall mean would give their counts away.
        weights = np.where(n > 0, np.maximum(fewest + min_cell - 1, 1), 0)
        means, sds = np.nan_to_num(by_arm - [centre, 0]).T
        n, powers = weights, np.c_[weights * means, weights * means**2 + (weights - 1) * sds**2]
    moments = np.vstack([_moments(n.sum(keepdims=True), powers.sum(axis=0, keepdims=True), centre), by_arm])

    too_few = hidden and bool((fewest[rows > 0] < min_cell).any())
    few, disclosive = _few_values(summed, min_cell)
    lone = bool(min_cell and ((tallies.holders == 1) & (tallies.withholders == 1)).any())
    if too_few or lone or disclosive.any():
        moments[0 if too_few or lone or disclosive[0] else 1 :] = by_site[:] = np.nan
    if few:
        by_site[:] = np.nan
    if hidden:
        by_site[np.array(sites) == OTHER_SITES] = np.nan
        # An unrounded mean is a fraction, whose denominator would reveal the count.
        digits = decimals(float(moments[0, 1]))
        moments, by_site = moments.round(digits), by_site.round(digits)

    quartiles = np.full((len(moments), 3), np.nan)
    fewest = np.r_[fewest.sum(), fewest]
    if summed.last is not None and not too_few:
        quartiles[: len(summed.last.counts)] = summed.last.quartiles(not hidden)
        quartiles[fewest[:, None] * [0.25, 0.5, 0.25] < min_cell] = np.nan

    def column(size: float, lacking: float, bound: float, values: Floats) -> Figures:
        lacking = math.nan if hidden else lacking
        counts = {"rows": size, "n": size - lacking, "missing": lacking}
        counts["missing_below"] = math.nan if too_few else bound
        names = ("mean", "sd", "q1", "median", "q3")
        return {name: _count(each) for name, each in counts.items()} | dict(zip(names, values, strict=False))

    values = np.c_[moments, quartiles]
    below = np.where(rows > 0, below, 1 if hidden else np.nan)
    return {
        "kind": "number",
        "overall": column(rows.sum(), missing.sum(), (below - 1).sum() + 1, values[0]),
        "arms": [*map(column, rows, missing, below, values[1:])],
        "sites": [
            {"site": site} | column(counts.sum(), counts[1], math.nan, each)
            for site, counts, each in zip(sites, own, by_site, strict=True)
        ],
    }


def _few_values(summed: VariableSums, min_cell: int) -> tuple[bool, Any]:
    """Whether a number has few distinct values, and where its mean and SD would reveal a small count."""
    if summed.first is None or not min_cell:
        return False, np.zeros(1, bool)
    few = np.count_nonzero(summed.first.counts, axis=1) <= _FEW_VALUES
    return bool(few[0]), few & small(summed.first.counts, min_cell).any(axis=1)


def decimals(sd: float | None) -> int:
    """The decimal places that give a standard deviation three significant digits."""
    return max(2 - math.floor(math.log10(sd)), 0) if sd and math.isfinite(sd) else 2
