"""Table 1's figures, from its sums. What is hidden is NaN from the start, so no later figure can use it."""

import math
from itertools import combinations
from typing import Any, TypeAlias

import numpy as np

from unpooled.design.factors import RARE, Categorical
from unpooled.design.values import Floats, in_order
from unpooled.models.description import Gathered, Summed
from unpooled.models.hiding import hidden_levels, shown_sites, small, totals_are_safe
from unpooled.numerics.linalg import inverse
from unpooled.queries.summaries import Tallies

Figures: TypeAlias = dict[str, Any]
OTHER_SITES = "other sites"
# A count, a mean and a standard deviation give the counts of this many known values.
_FEW_VALUES = 3


def figures(found: Gathered) -> Figures:
    min_cell, counts = found.flow.counts.min_cell, found.rows.counts[:, 0]
    names = found.arms.levels if found.arms else ()
    arms = [place for place, name in enumerate(names) if name != RARE or counts[place]]
    sites, cells, _ = _by_site(found.rows, np.zeros(2, bool), None, min_cell)
    variables = []
    for each in found.variables:
        describe = _category if isinstance(each.factor, Categorical) else _number
        variable = describe(each, counts, sites, min_cell)
        variable["arms"] = [variable["arms"][place] for place in arms]
        variables.append({"name": each.factor.label, **variable, **_differences(variable)})
    table = {
        "arms": [{"arm": names[place], "n": int(counts[place])} for place in arms],
        "sites": [
            {"site": site, "n": int(own.sum()), "arms": [int(own[place, 0]) for place in arms]}
            for site, own in zip(sites, cells, strict=True)
        ],
        "variables": variables,
    }
    return _plain(table)  # type: ignore[no-any-return]


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    if isinstance(value, list | np.ndarray):
        return [*map(_plain, value)]
    return (float(value) if math.isfinite(value) else None) if isinstance(value, float) else value


def _count(value: float) -> int | None:
    return None if math.isnan(value) else round(value)


def _by_site(
    tallies: Tallies, hidden: Any, listed: list[str] | None, min_cell: int
) -> tuple[list[str], Floats, Floats]:
    """The names, counts and powers of the sites that keep their line, and then of the rest."""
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


def _category(summed: Summed, rows: Floats, listed: list[str], min_cell: int) -> Figures:
    assert isinstance(summed.factor, Categorical)
    counts, names = summed.tallies.counts, summed.factor.levels
    hidden = hidden_levels(counts, min_cell) | (not counts.any())
    levels = [place for place, name in enumerate(names) if name != RARE or counts[:, place].any()]
    sites, cells, _ = _by_site(summed.tallies, hidden, listed, min_cell)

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


def _number(summed: Summed, rows: Floats, listed: list[str], min_cell: int) -> Figures:
    tallies, centre = summed.tallies, summed.centre
    (n, missing), powers = tallies.counts.T, tallies.powers
    hidden = bool(small(tallies.counts, min_cell).any() or not tallies.counts.any())
    sites, cells, own_powers = _by_site(tallies, np.full(2, hidden), listed, min_cell)
    by_arm, own = _moments(n, powers, centre), cells.sum(axis=1)
    by_site = _moments(own[:, 0], own_powers, centre)

    # With hidden counts, each choice below rests on bounds that are published, and so tells no more.
    below = (missing // min_cell + 1) * min_cell if hidden else np.full(len(n), np.nan)
    fewest = np.where(rows > 0, rows - below + 1, 0) * tallies.counts.any() if hidden else n
    if hidden:
        # The true weights of the arms in the overall mean would give their counts away.
        weights = np.where(n > 0, np.maximum(fewest + min_cell - 1, 1), 0)
        means, sds = np.nan_to_num(by_arm - [centre, 0]).T
        n, powers = weights, np.c_[weights * means, weights * means**2 + (weights - 1) * sds**2]
    moments = np.vstack([_moments(n.sum(keepdims=True), powers.sum(axis=0, keepdims=True), centre), by_arm])

    too_few = hidden and bool((fewest[rows > 0] < min_cell).any())
    few, telling = _few_values(summed, min_cell)
    lone = bool(min_cell and ((tallies.holders == 1) & (tallies.withholders == 1)).any())
    if too_few or lone or telling.any():
        moments[0 if too_few or lone or telling[0] else 1 :] = by_site[:] = np.nan
    if few:
        by_site[:] = np.nan
    if hidden:
        by_site[np.array(sites) == OTHER_SITES] = np.nan
        # A mean in full is a fraction, whose denominator is the count.
        digits = decimals(float(moments[0, 1]))
        moments, by_site = moments.round(digits), by_site.round(digits)

    quartiles, fewest = np.full((len(moments), 3), np.nan), np.r_[fewest.sum(), fewest]
    if summed.last is not None and not too_few:
        quartiles[: len(summed.last.counts)] = summed.last.quartiles(not hidden)
        quartiles[fewest[:, None] * [0.25, 0.5, 0.25] < min_cell] = np.nan

    def column(size: float, lacking: float, bound: float, values: Floats) -> Figures:
        lacking = math.nan if hidden else lacking
        counts = {"rows": size, "n": size - lacking, "missing": lacking}
        counts["missing_below"] = math.nan if too_few else bound
        names = ("mean", "sd", "q1", "median", "q3")
        return {name: _count(each) for name, each in counts.items()} | dict(zip(names, values, strict=False))

    values, below = np.c_[moments, quartiles], np.where(rows > 0, below, 1 if hidden else np.nan)
    return {
        "kind": "number",
        "overall": column(rows.sum(), missing.sum(), (below - 1).sum() + 1, values[0]),
        "arms": [*map(column, rows, missing, below, values[1:])],
        "sites": [
            {"site": site} | column(counts.sum(), counts[1], math.nan, each)
            for site, counts, each in zip(sites, own, by_site, strict=True)
        ],
    }


def _few_values(summed: Summed, min_cell: int) -> tuple[bool, Any]:
    """Whether a number has few values, and where its mean and spread would give a small count of one."""
    if summed.first is None or not min_cell:
        return False, np.zeros(1, bool)
    few = np.count_nonzero(summed.first.counts, axis=1) <= _FEW_VALUES
    return bool(few[0]), few & small(summed.first.counts, min_cell).any(axis=1)


def decimals(sd: float | None) -> int:
    """Those that give a standard deviation three digits."""
    return max(2 - math.floor(math.log10(sd)), 0) if sd and math.isfinite(sd) else 2


def _differences(variable: Figures) -> Figures:
    """Standardised differences: the second arm less the first or, among more, the largest in size.

    One is infinite where two arms have no value in common. JSON has no infinity, hence `disjoint`.
    """
    pairs = list(combinations((arm for arm in variable["arms"] if arm["rows"]), 2))

    def over_pairs(differences: list[Any], width: int) -> Floats:
        found = np.array(differences, float).reshape(len(pairs), width)
        return found[0] if len(pairs) == 1 else np.abs(found).max(axis=0) if pairs else np.full(width, np.nan)

    def marked(smd: float) -> Figures:
        return {"smd": smd} | ({"disjoint": True} if math.isinf(smd) else {})

    def gap(a: Figures, b: Figures) -> float:
        """Rounding must not part two arms that have one and the same value."""
        rounding = 1e-12 * np.nan_to_num(variable["overall"]["sd"])
        return 0.0 if abs(b["mean"] - a["mean"]) <= rounding else float(b["mean"] - a["mean"])

    if variable["kind"] == "number":
        gaps = [_standardised(gap(a, b), a["sd"] ** 2 + b["sd"] ** 2) for a, b in pairs]
        return marked(over_pairs(gaps, 1)[0])
    shares = [(a["shares"], b["shares"]) for a, b in pairs]
    levels = over_pairs(
        [_standardised(q - p, p * (1 - p) + q * (1 - q)) for p, q in shares], len(variable["levels"])
    )
    whole = levels[1] if len(levels) == 2 else over_pairs([_distance(p, q) for p, q in shares], 1)[0]
    apart = [name for name, smd in zip(variable["levels"], levels, strict=True) if math.isinf(smd)]
    return marked(whole) | {"level_smds": levels} | ({"disjoint_levels": apart} if apart else {})


def _standardised(gap: Any, variances: Any) -> Any:
    with np.errstate(all="ignore"):
        return np.where(gap == 0, 0.0, gap / np.sqrt(np.asarray(variances) / 2))


def _distance(p: Floats, q: Floats) -> float:
    """The Mahalanobis distance between two sets of shares, under the mean of their covariances."""
    if np.isnan(p + q).any():
        return math.nan
    if not p @ q:
        return math.inf
    covariance = (np.diag(p + q) - np.outer(p, p) - np.outer(q, q)) / 2
    return math.sqrt(max(float((q - p) @ inverse(covariance) @ (q - p)), 0.0))
