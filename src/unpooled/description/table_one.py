"""Table 1's figures, from its sums. Suppressed values are NaN at once, so nothing is derived from them."""

import math
from itertools import combinations
from typing import Any

import numpy as np

from unpooled.description.table_one_rounds import TableOneSums
from unpooled.disclosure.table_one import Figures, category_figures, number_figures, site_lines
from unpooled.formula.factors import RARE, Categorical
from unpooled.formula.values import Floats
from unpooled.numerics.linalg import inverse


def figures(found: TableOneSums) -> Figures:
    min_cell, counts = found.attrition.counts.min_cell, found.rows.counts[:, 0]
    names = found.arms.levels if found.arms else ()
    arms = [place for place, name in enumerate(names) if name != RARE or counts[place]]
    sites, cells, _ = site_lines(found.rows, np.zeros(2, bool), None, min_cell)
    variables = []
    for each in found.variables:
        describe = category_figures if isinstance(each.factor, Categorical) else number_figures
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
        """The difference in means, or 0 if it is only rounding error."""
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
    """A category's standardised difference: the Mahalanobis distance under the arms' mean covariance."""
    if np.isnan(p + q).any():
        return math.nan
    if not p @ q:
        return math.inf
    covariance = (np.diag(p + q) - np.outer(p, p) - np.outer(q, q)) / 2
    return math.sqrt(max(float((q - p) @ inverse(covariance) @ (q - p)), 0.0))
