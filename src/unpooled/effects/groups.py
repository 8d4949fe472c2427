"""Which sites get models of their own, and which share the label "other sites"."""

import dataclasses
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from unpooled.disclosure.cells import has_small, sites_apart
from unpooled.effects.learning import HIDDEN
from unpooled.effects.prepared import Prepared
from unpooled.engine.rounds import Fold, RowFilter
from unpooled.errors import DataError
from unpooled.formula.expressions import columns_in
from unpooled.formula.matrices import SMALL_SITE, Groups, Products
from unpooled.formula.values import Floats

# The membership model's information is square in its parameters: 250 of them make half a megabyte.
AUTO_PARAMETERS = 250
MAX_PARAMETERS = 1_000
ROWS_A_COLUMN = 5
_FEWEST_ROWS = 3
_FEW_SITES = 10


@dataclass(frozen=True)
class Roster:
    """The groups of sites, with their rows by arm, row filters, and how many parameters each may release.

    `small_others` of the `other_sites` are small. Some labelled site has too few rows to describe each
    `withheld` column. The `host` shares its site terms with any sites that are too small for their own.
    """

    groups: Groups
    arms: Floats
    allowance: Floats
    other_sites: int
    row_filters: list[RowFilter]
    small_others: int = 0
    withheld: frozenset[str] = frozenset()
    host: str | None = None

    @property
    def sizes(self) -> Floats:
        return np.asarray(self.arms.sum(axis=1))

    def against_rest(self, arm: int) -> "Roster":
        return dataclasses.replace(self, arms=np.c_[self.sizes - self.arms[:, arm], self.arms[:, arm]])

    def training(self, fold: Fold | None) -> "Roster":
        if fold is None:
            return self
        row_filters = [replace(row_filter, fold=replace(fold, held=False)) for row_filter in self.row_filters]
        return dataclasses.replace(self, arms=self.arms * (1 - 1 / fold.count), row_filters=row_filters)


def _by_arm(counts: Floats) -> Floats:
    """Counts by arm. Rows with no arm are a target site's, and are counted as controls."""
    arms = counts[..., :-1].copy()
    arms[..., 0] += counts[..., -1]
    return arms


def choose_groups(prepared: Prepared) -> Roster:
    """The largest sites keep their own label, if they have the rows for it and their policy allows it.

    A site may withhold covariates and keep its label, but not the outcome.
    """
    plan, counts, width = prepared.plan, prepared.attrition.counts, prepared.propensity_design.width
    features = Products(prepared.propensity_design).width if plan.weights == "quadratic" else width
    features += HIDDEN * (plan.weights == "neural")
    released = (
        Products(prepared.propensity_design).width if plan.weights in ("density", "mixture") else features
    )
    if plan.weights in ("auto", "shared"):
        rows = ROWS_A_COLUMN * width * (1 if counts.sites <= _FEW_SITES else 2)
        most = max(AUTO_PARAMETERS // width, 4)
    else:
        rows, most = _FEWEST_ROWS * width, MAX_PARAMETERS // features + 1

    names, columns = counts.used_by_site.sites, np.array(prepared.row_filter.columns)
    withheld, allowance = counts.withheld_columns(len(columns))
    # A quick analysis, and one for a target site, sum every column by site.
    needed = columns if plan.quick or plan.target is not None else columns_in(*plan.outcome_parts)
    allowance = np.where(withheld[:, np.isin(columns, needed)].any(axis=1), 0, allowance) / max(plan.folds, 1)
    arms, everyone = _by_arm(counts.used_by_site.values), _by_arm(counts.used)
    sizes = arms.sum(axis=1)
    able = (allowance >= max(released, prepared.outcome_design.width)) & (sizes >= _FEWEST_ROWS * width)
    ranked = [site for site in np.argsort(-sizes, kind="stable").tolist() if able[site]]
    ranked.sort(key=lambda site: names[site] != plan.target)
    own = [site for site in ranked if sizes[site] >= rows or names[site] == plan.target][: most - 1]
    if len(own) + 1 == len(ranked) == counts.sites:
        own = ranked

    def exposes_rest(own: list[int]) -> bool:
        rest = everyone - arms[own].sum(axis=0)
        too_few = has_small(rest, counts.min_cell) or 0 < rest.sum() < _FEWEST_ROWS * width
        hostless = counts.host(()) and not counts.host([names[site] for site in own])
        return bool(too_few or (counts.min_cell and (counts.sites - len(own) == 1 or hostless)))

    own = sorted(sites_apart(own, exposes_rest))
    groups = Groups(tuple(names[site] for site in own), counts.sites > len(own))
    if plan.target is not None and plan.target not in groups.own:
        raise DataError(
            f"Site {plan.target!r} can't be the target: it or the other sites have too few rows for a "
            "model of "
            "their own, or its policy allows no output about itself alone. Use fewer covariates."
        )
    row_filters = [replace(prepared.row_filter, only=(name,)) for name in groups.own]
    if groups.other:
        row_filters.append(replace(prepared.row_filter, without=(*prepared.row_filter.without, *groups.own)))
    return Roster(
        groups,
        np.vstack([arms[own], everyone - arms[own].sum(axis=0)])[: len(groups)],
        np.r_[allowance[own], np.inf][: len(groups)],
        counts.sites - len(own),
        row_filters,
        counts.small_sites - int((sizes[own] <= SMALL_SITE).sum()),
        frozenset(columns[withheld[own].any(axis=0)].tolist()),
        counts.host(groups.own),
    )


def one_group(prepared: Prepared) -> Roster:
    """All of the analysis's rows under one label."""
    return Roster(Groups((), True), prepared.arms[None], np.array([np.inf]), 1, [prepared.row_filter])


def for_adjustment(prepared: Prepared, roster: Roster) -> Roster:
    """The groups for site adjustment: no labels if a column is withheld, as their sums would describe it."""
    if not roster.withheld:
        return roster
    counts = prepared.attrition.counts
    return dataclasses.replace(
        one_group(prepared), other_sites=counts.sites, small_others=counts.small_sites, host=roster.host
    )


def unlinked_arms(meetings: Floats) -> list[int]:
    """The arms that no chain of sites compares with the control.

    `meetings` is nonzero where two share one.
    """
    linked = np.arange(len(meetings)) == 0
    for _ in meetings:
        linked = linked | meetings[linked].any(axis=0)
    return np.flatnonzero(~linked).tolist()
