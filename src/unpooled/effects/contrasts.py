"""An effect: each other arm against the control, on the scale that was asked for."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from unpooled.disclosure.totals import check_events
from unpooled.effects.prepared import Prepared
from unpooled.engine.rounds import Analysis, ask
from unpooled.errors import DataError
from unpooled.estimation.estimates import Estimates, HasEstimates, combined
from unpooled.estimation.pooling import widened
from unpooled.formula.expressions import Expression
from unpooled.formula.factors import Categorical, Numeric
from unpooled.formula.matrices import Design
from unpooled.formula.values import Floats, Mask
from unpooled.numerics.clusters import satterthwaite
from unpooled.queries.setup import ColumnSums


class UndefinedMeasure(DataError):
    """A ratio has no value at the arms' means."""


@dataclass(frozen=True)
class Effect(HasEstimates):
    """The `contrasts` of the other arms with the control, and every arm's `means`, both named by arm.

    For a time to an event these are hazard ratios, and the risks by any horizon. `last_step` is how far a
    quick analysis's last Newton step moved the effect, in standard errors.
    """

    contrasts: Estimates
    means: Estimates | None
    last_step: float | None = None

    def widened(self, alternative: Self) -> Self:
        return combined([self, alternative], widened)


@dataclass(frozen=True)
class Crude:
    """The unadjusted `means` of the outcome, and the `sizes` behind them, with a row for each arm.

    There is a column for each subgroup, or one for everyone.
    """

    sizes: Floats
    means: Floats


def crude_means(
    prepared: Prepared, outcome: Expression, factor: Categorical | None = None
) -> Analysis[Crude]:
    """The unadjusted mean outcome by arm, and with a `factor` by its levels too."""
    counted = () if prepared.observed is None else (Numeric("observed", prepared.observed),)
    by = counted if factor is None else (factor, *counted)
    plan, value = prepared.plan, Numeric("outcome", outcome)
    groups = [by, *((*by, Numeric("treatment", plan.in_arm(arm))) for arm in range(1, len(prepared.arms)))]
    sums = yield from ask(
        ColumnSums(prepared.row_filter, Design((*groups, *((*each, value) for each in groups))))
    )
    sums = sums.reshape(2, len(groups), -1)
    sums[:, 0] -= sums[:, 1:].sum(axis=1)  # The controls are all who are in no other arm.
    return Crude(sums[0], sums[1] / np.maximum(sums[0], 1))


def on_scale(measure: str, means: Floats) -> tuple[Floats, Floats]:
    """The means on the scale of inference (identity, log or logit), and that function's derivatives."""
    if measure == "difference":
        return means, np.ones_like(means)
    rest = 1 - means if measure == "odds-ratio" else 1
    return np.log(means / rest), 1 / (means * rest)


def compare(measure: str, means: Estimates, arms: int) -> Estimates:
    """Each other arm less the control, by the delta method. The `means` are ordered by arm."""
    width = len(means.names) // arms
    scaled, slopes = on_scale(measure, means.values)
    differences = np.hstack([np.tile(-np.eye(width), (arms - 1, 1)), np.eye((arms - 1) * width)])
    found = means.transformed(means.names[width:], differences @ scaled, differences * slopes)
    found = replace(found, ratio=measure != "difference")
    if np.isinf(means.df).all():
        return found
    parts = means.variances * slopes**2
    df = [satterthwaite(parts[pair], means.df[pair], means.clusters or np.inf) for pair in differences != 0]
    return replace(found, df=np.array(df))


def with_uniform_arms(prepared: Prepared, means: Estimates, crude: Crude) -> Estimates:
    """Give a variance to an arm whose binary outcome is all 0 or all 1, where the sandwich gives 0.

    Its 95% Wald interval then reaches the Clopper-Pearson limit, 1 - 0.025^(1/n) away.
    """
    uniform = np.isin(crude.means, (0, 1)).ravel() & prepared.binary
    variances = ((1 - 0.025 ** (1 / np.maximum(crude.sizes.ravel(), 1))) / 1.96) ** 2
    return replace(
        means,
        values=np.where(uniform, crude.means.ravel(), means.values),
        covariance=means.covariance + np.diag(uniform * variances),
    )


def in_range(measure: str, means: Estimates, crude: Crude) -> Mask:
    """Where the `measure` is defined for an arm's mean, adjusted or not."""
    low = -np.inf if measure == "difference" else 0
    high = 1 if measure == "odds-ratio" else np.inf
    both = np.array([means.values.reshape(crude.means.shape), crude.means])
    return np.asarray(((low < both) & (both < high)).all(axis=0))


def effect_of(prepared: Prepared, means: Estimates, crude: Crude | None) -> Effect:
    """The effect from the arms' means. A difference in a non-binary outcome needs no `crude` means."""
    plan, means = prepared.plan, replace(means, names=prepared.plan.arm_names)
    if crude is not None:
        if prepared.binary:
            check_events(crude.sizes, crude.means, prepared.attrition.counts.min_cell)
        means = with_uniform_arms(prepared, means, crude)
        for arm in np.flatnonzero(~in_range(plan.measure, means, crude)):
            raise UndefinedMeasure(
                f"The {plan.arm_labels[arm]} arm's mean outcome is at or past the edge of what "
                f"measure={plan.measure!r} allows, as when it has no events. Use measure='difference'."
            )
        notes = (
            f"The {plan.arm_labels[arm]} arm has the same outcome in every row, so the interval is only "
            "rough."
            for arm in np.flatnonzero(np.isin(crude.means, (0, 1)) & prepared.binary)
        )
        means = replace(means, notes=(*means.notes, *notes))
    return Effect(compare(plan.measure, means, len(prepared.arms)), means)
