"""A site's rules for what may be asked of it, and what it may release about itself."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from unpooled.design.expressions import SITE, Expression, columns_in, is_fixed
from unpooled.design.values import Codes, Floats, Labels, Mask
from unpooled.errors import InputError, PolicyError, listing
from unpooled.privacy.accounting import calibrate
from unpooled.queries.scope import Scope
from unpooled.queries.selection import Limits, Selection

_USUAL_ROUNDS = 15


class Policy(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a site allows. docs/privacy.md explains each rule.

    `columns` lists those that may be used, for every analyst or for each by name. A site releases nothing
    about itself alone that rests on a column which fails `min_cell` or `max_share` there, and still adds to
    every pooled sum. `max_runs` and `open_exploration` concern approvals, which a rehearsal does not need.
    `epsilon` and `delta` are the budget for all private analyses together, for this `unit`.

    >>> Policy().min_cell
    5
    """

    min_cell: int = 5
    rows_per_parameter: int = 3
    max_share: float = 0.9
    columns: Sequence[str] | dict[str, Sequence[str]] | None = None
    max_rounds: int = 1_000
    max_runs: int = 20
    open_exploration: bool = False
    require_privacy: bool = False
    epsilon: float | None = None
    delta: float = 1e-5
    unit: str = "row"
    colluders: int = 1

    def __post_init__(self) -> None:
        for name in ("min_cell", "rows_per_parameter", "max_rounds", "max_runs"):
            if not isinstance(value := getattr(self, name), int) or value < 1:
                raise InputError(f"Policy's {name} must be a whole number, 1 or more, not {value!r}.")
        if not isinstance(self.max_share, int | float) or not 0 < self.max_share <= 1:
            raise InputError(f"Policy's max_share must be above 0 and at most 1, not {self.max_share!r}.")
        if self.epsilon is not None and not (0 < self.epsilon <= 1e6 and 0 < self.delta <= 0.01):
            raise InputError("Policy's epsilon must be above 0, and its delta above 0 and at most 0.01.")
        if self.require_privacy and self.epsilon is None:
            raise InputError("With require_privacy, a policy needs a budget: give epsilon.")
        if isinstance(self.columns, str):
            raise InputError("Policy's columns must be a list of names.")

    def check_round(self, number: int, sites: Iterable[str]) -> None:
        if number > self.max_rounds:
            raise PolicyError(
                f"Site {listing(sites)} refuses, under its rule max_rounds: {self.max_rounds}. The analysis "
                f"needs about {number} rounds, or more."
            )

    def offered(self, analyst: str | None) -> Sequence[str] | None:
        """The columns for one analyst, or for any. None stands for all."""
        if isinstance(self.columns, dict):
            return [name for who, names in self.columns.items() if analyst in (who, None) for name in names]
        return self.columns

    def check_budget(self, charged: float, sites: Iterable[str]) -> None:
        """`charged` is the squared mu of every private run so far, with the one that is asking."""
        if self.epsilon is not None and charged > calibrate(self.epsilon, self.delta) ** 2 * (1 + 1e-9):
            raise PolicyError(
                f"Site {listing(sites)} refuses, under its rule epsilon: this analysis would take it past "
                f"its budget of {self.epsilon:g}."
            )

    def _check_privacy(self, scope: Scope, sites: Iterable[str]) -> None:
        asked, rule = scope.privacy, ""
        if self.require_privacy and (asked is None or asked.model == "central"):
            rule = "require_privacy: give privacy=, with the distributed or the local model"
        elif asked is not None and self.epsilon is not None:
            if self.unit != "row" and asked.unit != self.unit:
                rule = f"unit: privacy must be for unit={self.unit!r}"
            elif asked.shares(len(scope.roster)) > (most := max(len(scope.roster) - self.colluders, 1)):
                rule = f"colluders: honest may be at most {most}"
            self.check_budget(asked.mu**2, sites)
        if rule:
            raise PolicyError(f"Site {listing(sites)} refuses, under its rule {rule}.")

    def check_scope(self, scope: Scope, analyst: str | None, sites: Sequence[str]) -> None:
        self._check_privacy(scope, sites)
        self.check_round(scope.planned_rounds and scope.planned_rounds + _USUAL_ROUNDS, sites)
        allowed, spared = self.offered(analyst), () if scope.privacy else scope.sample.may_lack(sites)
        for name in scope.columns:
            if allowed is not None and name not in (SITE, *allowed, *spared):
                near = "".join(f" Did you mean {each!r}?" for each in get_close_matches(name, allowed, n=1))
                raise PolicyError(
                    f"Site {listing(sites)} does not offer {name!r}, under its rule columns.{near}"
                )

    def limits(self, selection: Selection) -> Limits:
        """What each site may release about itself."""
        sample, count = selection.sample, len(selection.sizes)
        groups, per_site = selection.site, 1
        if sample.arm is not None:
            arm = selection.values(sample.arm)
            arms, per_site = (arm.codes, len(arm.levels)) if isinstance(arm, Labels) else (arm == 1, 2)
            groups = per_site * groups + arms
        if sample.parts is not None:
            groups, per_site = (
                groups * sample.parts.count + selection.folds(sample.parts),
                per_site * sample.parts.count,
            )
        codes: dict[Expression, Codes] = {}
        thin: dict[str, Mask] = defaultdict(lambda: np.zeros(count, bool))
        ruled: dict[str, Mask] = defaultdict(lambda: np.zeros(count, bool))

        def has_thin_cell(*crossing: Expression) -> Mask:
            cells = groups
            for levels in (codes[cell] for cell in crossing if cell in codes):
                cells = cells * (int(levels.max(initial=0)) + 1) + levels
                if cells.max(initial=0) > len(cells):
                    cells = np.unique(cells, return_inverse=True)[1]
            in_thin_cell = (np.bincount(cells) < self.min_cell)[cells]
            return np.bincount(selection.site[in_thin_cell], minlength=count) > 0

        for cell in filter(is_fixed, sample.cells):
            if isinstance(values := selection.values(cell), Labels):
                codes[cell] = values.codes + 1
                continue
            sites = np.flatnonzero(_largest_shares(values, groups) > self.max_share) // per_site
            for name in columns_in(cell):
                ruled[name][sites] = True
            if (found := _discrete_codes(values, selection)).any():
                codes[cell] = found
            del values, found  # A streamed column makes way for the next.
        for crossing in (*((cell,) for cell in codes), *sample.crossings):
            # An interaction that is thin because one of its columns is does not cost the others.
            names = columns_in(*crossing)
            newly = has_thin_cell(*crossing) & ~np.any([thin[name] for name in names], axis=0)
            for name in names:
                thin[name] |= newly
        allowed = (selection.limits.parameters > 0) & ~has_thin_cell()
        parameters = np.where(allowed, selection.sizes // self.rows_per_parameter, 0.0)
        return Limits(parameters, dict(thin), dict(ruled))

    def broken_rule(self, limits: Limits, site: int, parameters: int, columns: Sequence[str]) -> str | None:
        """The rule that an output about one site breaks, in words."""
        if not limits.parameters[site] or any(
            limits.thin[name][site] for name in limits.thin.keys() & columns
        ):
            return f"min_cell: {self.min_cell} rows or none in each arm, and in each level of an arm"
        if limits.withholds(columns)[site]:
            return f"max_share: no row may make up over {self.max_share:.0%} of a column's spread"
        if limits.parameters[site] < parameters:
            return f"rows_per_parameter: {self.rows_per_parameter} rows for each parameter"
        return None


def _largest_shares(values: Floats, groups: Codes) -> Floats:
    """The most of each group's sum of squares that would go if one row were left out."""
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
    """Codes for a number at the sites where it has two values, and elsewhere one. A gap has its own."""
    site, (low, high) = selection.site, np.full((2, len(selection.sizes)), [[np.inf], [-np.inf]])
    np.fmin.at(low, site, values)
    np.fmax.at(high, site, values)
    top, absent, between = values == high[site], np.isnan(values), np.zeros(len(low), bool)
    np.logical_or.at(between, site, ~top & ~absent & (values != low[site]))
    return np.asarray((top & ~between[site]) + np.int8(2) * absent)
