"""What each site may release about itself alone, from its policy and the cells of its own rows."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unpooled.disclosure.cells import small
from unpooled.disclosure.policy import Policy
from unpooled.engine.selection import Limits, Selection
from unpooled.formula.expressions import Expression, columns_in, is_fixed
from unpooled.formula.values import Codes, Floats, Labels, Mask


def limits_of(policy: Policy, selection: Selection) -> Limits:
    """Apply the rules `min_cell`, `max_share` and `rows_per_parameter` to each site's rows."""
    row_filter, count = selection.row_filter, len(selection.sizes)
    groups, per_site = selection.site, 1
    if row_filter.arm is not None:
        arm = selection.values(row_filter.arm)
        arms, per_site = (arm.codes, len(arm.levels)) if isinstance(arm, Labels) else (arm == 1, 2)
        groups = per_site * groups + arms
    if row_filter.parts is not None:
        groups = groups * row_filter.parts.count + selection.folds(row_filter.parts)
        per_site *= row_filter.parts.count
    codes: dict[Expression, Codes] = {}
    thin: dict[str, Mask] = defaultdict(lambda: np.zeros(count, bool))
    ruled: dict[str, Mask] = defaultdict(lambda: np.zeros(count, bool))

    def has_thin_cell(*crossing: Expression) -> Mask:
        cells = groups
        for levels in (codes[cell] for cell in crossing if cell in codes):
            cells = cells * (int(levels.max(initial=0)) + 1) + levels
            if cells.max(initial=0) > len(cells):
                cells = np.unique(cells, return_inverse=True)[1]
        in_thin_cell = small(np.bincount(cells), policy.min_cell)[cells]
        return np.bincount(selection.site[in_thin_cell], minlength=count) > 0

    for cell in filter(is_fixed, row_filter.cells):
        if isinstance(values := selection.values(cell), Labels):
            codes[cell] = values.codes + 1
            continue
        sites = np.flatnonzero(_largest_shares(values, groups) > policy.max_share) // per_site
        for name in columns_in(cell):
            ruled[name][sites] = True
        if (found := _discrete_codes(values, selection)).any():
            codes[cell] = found
        del values, found  # A streamed column makes way for the next.
    for crossing in (*((cell,) for cell in codes), *row_filter.crossings):
        # If one of an interaction's columns already has a small cell, the others are not marked.
        names = columns_in(*crossing)
        newly = has_thin_cell(*crossing) & ~np.any([thin[name] for name in names], axis=0)
        for name in names:
            thin[name] |= newly
    allowed = (selection.limits.parameters > 0) & ~has_thin_cell()
    parameters = np.where(allowed, selection.sizes // policy.rows_per_parameter, 0.0)
    return Limits(parameters, dict(thin), dict(ruled))


def broken_rule(
    policy: Policy, limits: Limits, site: int, parameters: int, columns: Sequence[str]
) -> str | None:
    """The rule that an output about one site breaks, in words."""
    if not limits.parameters[site] or any(limits.thin[name][site] for name in limits.thin.keys() & columns):
        return f"min_cell: {policy.min_cell} rows or none in each arm, and in each level of an arm"
    if limits.withholds(columns)[site]:
        return f"max_share: no row may make up over {policy.max_share:.0%} of a column's spread"
    if limits.parameters[site] < parameters:
        return f"rows_per_parameter: {policy.rows_per_parameter} rows for each parameter"
    return None


def _largest_shares(values: Floats, groups: Codes) -> Floats:
    """The largest fraction of each group's centred sum of squares that deleting one row would remove."""
    if (absent := np.isnan(values)).any():
        values, groups = values[~absent], groups[~absent]
    sizes = np.maximum(np.bincount(groups), 1)
    means = np.bincount(groups, values) / sizes
    squares = means[groups]
    squares -= values
    squares *= squares
    largest, totals = np.zeros(len(sizes)), np.bincount(groups, squares) * (sizes - 1) / sizes
    np.maximum.at(largest, groups, squares)
    return np.where(largest > 1e-24 * means**2, np.minimum(largest / np.where(totals > 0, totals, 1), 1), 0)


def _discrete_codes(values: Floats, selection: Selection) -> NDArray[Any]:
    """A 0/1 code for a number at sites where it has at most two values, 0 elsewhere, and 2 if missing."""
    site = selection.site
    low, high = np.full((2, len(selection.sizes)), [[np.inf], [-np.inf]])
    np.fmin.at(low, site, values)
    np.fmax.at(high, site, values)
    top = values == high[site]
    absent = np.isnan(values)
    between = np.zeros(len(low), bool)
    np.logical_or.at(between, site, ~top & ~absent & (values != low[site]))
    return np.asarray((top & ~between[site]) + np.int8(2) * absent)
