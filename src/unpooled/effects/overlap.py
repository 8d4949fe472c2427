"""Whether the data can support an estimand, and how well the weights balance the arms."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from unpooled.effects.fits import CrossFitted
from unpooled.effects.groups import Roster
from unpooled.effects.prepared import Prepared
from unpooled.engine.rounds import Analysis, ask, done, together
from unpooled.engine.sums import add
from unpooled.errors import OverlapError
from unpooled.formula.expressions import columns_in
from unpooled.formula.matrices import Design, Groups
from unpooled.formula.values import Floats
from unpooled.numerics.steps import gather
from unpooled.queries.effects.diagnostics import Overlap, OverlapSums, Propensities, PropensityCounts
from unpooled.queries.effects.propensities import Propensity
from unpooled.queries.scope import expressions_in

_FLOOR = 0.01
_MOST_UNSUPPORTED = 0.10
_FEW_EFFECTIVE_ROWS = 30
_FEW_ROWS = 10
_LARGE_CATEGORY = 0.10
_CONFOUNDING = 5
_CURES = {0: "estimand='atc' or 'overlap'", 1: "estimand='att' or 'overlap'"}


@dataclass(frozen=True)
class Support:
    """The checks of overlap (positivity) and balance.

    `local` is each group's mean of 1 / (e (1 - e)) under its own model, and infinite if it lacks an arm. The
    sites' own models lack the columns in `shared_slopes`.
    """

    sums: OverlapSums
    groups: list[str]
    sizes: Floats
    local: Floats
    notes: list[str]
    propensities: PropensityCounts | None = None
    failures: tuple[str, ...] = ()
    shared_slopes: tuple[str, ...] = ()

    @property
    def effective_sizes(self) -> Floats:
        return self.sums.weights**2 / self.sums.squared_weights


def needed_arms(estimand: str, arms: int) -> Sequence[int]:
    """The arms for which an estimand needs positivity throughout its target population."""
    return {"ate": [*range(arms)], "att": [0], "atc": [1], "overlap": []}[estimand]


def weighted_rows(prepared: Prepared, folds: CrossFitted, levels: Design) -> Analysis[tuple[Floats, Floats]]:
    """Two counts for each subgroup: rows with weight (by arm, and in the target), and rows not trimmed."""
    everyone, floors = Groups((), True), (0.0,) * len(prepared.arms)
    found = yield [
        Overlap(each.scored(prepared.row_filter), each.weight_model(prepared), everyone, None, floors, levels)
        for each in folds
    ]
    counted = np.sum([each.counted[:, 1:] for each in found], axis=0)
    return counted[:-1], counted[-1]


def check_overlap(
    prepared: Prepared,
    folds: CrossFitted,
    roster: Roster,
    local: Sequence[Propensity | None] = (),
    refuse: bool = True,
) -> Analysis[Support]:
    """Refuse if much of the target population, or a whole category, lacks an arm that it needs."""
    plan, shares = prepared.plan, prepared.arms / prepared.n
    # With a rare arm most chances are small, and that alone is no failure of overlap.
    floors = np.minimum(_FLOOR, shares / 10)
    queries = [
        Overlap(
            models.scored(prepared.row_filter),
            models.weight_model(prepared),
            roster.groups,
            own,
            tuple(floors),
            prepared.balance,
        )
        for models, own in zip(folds, local or [None] * len(folds), strict=True)
    ]
    histogram = Propensities(prepared.row_filter, folds[0].weight_model(prepared), roster.groups)
    found, counts = yield from together(
        gather(map(ask, queries)), ask(histogram) if len(shares) == 2 else done(None)
    )
    sums = reduce(add, found)
    if sums.target <= 0:
        raise OverlapError("No rows carry any weight. Lower trim, or check the propensity.")
    if sums.counted[:-1, 0].min() < (min_cell := prepared.attrition.counts.min_cell):
        raise OverlapError(
            f"Too few rows of an arm carry any weight for the sites' rule min_cell: {min_cell} rows. "
            "Lower trim, "
            "or check that the arm has outcomes."
        )
    notes, failures = [], []
    for arm in needed_arms(plan.estimand, len(shares)):
        estimands = "" if plan.control else f" with {_CURES[arm]},"
        cure = f"Change the target population{estimands} with where, or with trim."
        if plan.target is not None:
            cure = "The target site has patients unlike any in that arm. Narrow it with where."
        if (unsupported := sums.unsupported[arm] / sums.target) > _MOST_UNSUPPORTED:
            failures.append(
                f"The data can't support the {plan.estimand.upper()}: {unsupported:.0%} of its target "
                f"population has a chance below {floors[arm]:.2g} of being in the {plan.arm_labels[arm]} "
                f"arm. {cure}"
            )
        for category, size in (
            _categories_without(prepared, sums, arm)
            if not (plan.trim or plan.propensity or plan.target)
            else ()
        ):
            lack = f"No row with {category} is in the {plan.arm_labels[arm]} arm"
            if _is_structural(size, shares[arm], prepared.n):
                failures.append(f"The data can't support the {plan.estimand.upper()}. {lack}. {cure}")
            else:
                notes.append(f"{lack}. The category is small, and the models extrapolate to it.")
    if failures and refuse:
        raise OverlapError(failures[0])

    support = Support(
        sums,
        roster.groups.names,
        roster.sizes,
        np.where(roster.arms.all(axis=1), sums.local / roster.sizes, np.inf),
        notes,
        counts,
        tuple(failures),
        tuple(sorted(roster.withheld & {*columns_in(*expressions_in(prepared.propensity_design))})),
    )
    for name, size, effective in zip(plan.arm_labels, prepared.arms, support.effective_sizes, strict=True):
        if effective < min(_FEW_EFFECTIVE_ROWS, size / 2):
            notes.append(
                f"The {name} arm's weights leave it an effective size of {effective:.0f}, so the interval "
                "may be too narrow. Consider trim, or estimand='overlap'."
            )
    return support


def _is_structural(size: float, share: float, n: int) -> bool:
    """Whether a category's absence from an arm is a structural violation of positivity, not a random one.

    It is if size >= 10 and (1 + odds)^-size < 0.01, for the arm's overall odds. For a category of up to a
    tenth of the rows, the odds are first divided by 5, to allow for confounding and for the many categories
    checked.
    """
    odds = share / (1 - share) / (1 if size > _LARGE_CATEGORY * n else _CONFOUNDING)
    return bool(size >= _FEW_ROWS and (1 + odds) ** -size < _FLOOR)


def _categories_without(prepared: Prepared, sums: OverlapSums, arm: int) -> list[tuple[str, float]]:
    """Levels, and values of binary columns, that only other arms have, with their sizes."""
    totals, _, squares = sums.moments
    found = []
    for column, name in enumerate(prepared.balance.names):
        ones = totals[:, column]
        if (ones == squares[:, column]).all() and (ones % 1 == 0).all():
            level = name.endswith("]")
            sides = (
                [(name, ones)] if level else [(f"{name} = 1", ones), (f"{name} = 0", prepared.arms - ones)]
            )
            found += [(label, sizes.sum()) for label, sizes in sides if sizes.any() and not sizes[arm]]
    return found


def balance(prepared: Prepared, sums: OverlapSums) -> Floats:
    """Standardised mean differences before and after weighting, both over the unweighted pooled SD.

    A column that is constant in each arm has 0 if the arms share its value, and otherwise an infinity. Among
    three or more arms, it is the largest difference of one from the control.
    """
    totals, weighted, squares = sums.moments
    sizes = prepared.arms[:, None]
    means = totals / sizes
    variances = np.maximum((squares - totals * means) / np.maximum(sizes - 1, 1), 0)
    deviation = np.sqrt((variances[1:] + variances[0]) / 2)
    both = np.array([means, weighted / sums.weights[:, None]])
    differences, rounding = both[:, 1:] - both[:, :1], 1e-7 * np.abs(means).max(axis=0)
    apart = np.where(np.abs(differences[0]) > rounding, np.copysign(np.inf, differences[0]), 0.0)
    varies = deviation > rounding
    found = np.where(varies, differences / np.where(varies, deviation, 1), apart)
    return np.take_along_axis(found, np.abs(found).argmax(axis=1, keepdims=True), axis=1)[:, 0].T
