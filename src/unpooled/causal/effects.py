"""An effect: the contrast of the arms' means on the scale asked for."""

import math
from dataclasses import dataclass, replace

import numpy as np

from unpooled.causal.cohort import ARMS, Cohort
from unpooled.causal.fits import Crossed
from unpooled.causal.sandwich import Lens, Means, arm_means
from unpooled.design.factors import Categorical, Numeric
from unpooled.design.matrices import Design
from unpooled.design.values import Floats
from unpooled.errors import DataError
from unpooled.models.publishing import check_events
from unpooled.numerics.clusters import satterthwaite
from unpooled.queries.rounds import Analysis, ask, done, together
from unpooled.queries.schema import ColumnSums


@dataclass(frozen=True)
class Effect:
    """`value` and `variance` are on the scale of inference: a difference, or the log of a ratio.

    `df` is for the interval's t distribution, and `arm_df` for those of the means.
    """

    value: float
    variance: float
    means: Floats
    covariance: Floats
    last_step: float | None = None
    notes: tuple[str, ...] = ()
    df: float = math.inf
    arm_df: tuple[float, ...] = (math.inf, math.inf)
    clusters: int | None = None

    def widened(self, rival: "Effect") -> "Effect":
        """The same estimate, no surer than a rival, and with its distance from that counted as error."""
        gap = rival.means - self.means
        variance = max(self.variance, rival.variance) + (rival.value - self.value) ** 2
        return replace(self, variance=variance, covariance=self.covariance + np.outer(gap, gap))


def estimate(cohort: Cohort, folds: Crossed) -> Analysis[Effect]:
    means, crude = yield from together(
        arm_means(cohort, folds, Lens.of_levels(None)),
        crude_means(cohort) if cohort.binary or cohort.plan.measure != "difference" else done((None, None)),
    )
    if cohort.binary:
        check_events(crude[0], crude[1], cohort.flow.counts.min_cell)
    effect = contrast(cohort, means, *crude)
    if means.step is None:
        return effect
    stepped = contrast(cohort, replace(means, values=means.values + means.step), *crude)
    return replace(stepped, last_step=abs(stepped.value - effect.value) / (stepped.variance**0.5 or 1))


def crude_means(cohort: Cohort, factor: Categorical | None = None) -> Analysis[tuple[Floats, Floats]]:
    """Each arm's rows that have the outcome, and its mean in them. With a `factor`, a row for each level."""
    arm, outcome = Numeric("treatment", cohort.plan.arm), Numeric("outcome", cohort.outcome)
    counted = () if cohort.observed is None else (Numeric("observed", cohort.observed),)
    by = counted if factor is None else (factor, *counted)
    sums = yield from ask(
        ColumnSums(cohort.sample, Design((by, (*by, arm), (*by, outcome), (*by, arm, outcome))))
    )
    sizes, totals = (np.array([both - treated, treated]).T for both, treated in sums.reshape(2, 2, -1))
    means = totals / np.maximum(sizes, 1)
    return (sizes[0], means[0]) if factor is None else (sizes, means)


def uniform_variance(sizes: Floats) -> Floats:
    """For an arm with one outcome, whose sandwich is zero. The interval ends at the exact binomial limit."""
    return ((1 - 0.025 ** (1 / np.maximum(sizes, 1))) / 1.96) ** 2


def contrast(cohort: Cohort, found: Means, sizes: Floats, crude: Floats) -> Effect:
    measure, means, covariance = cohort.plan.measure, found.values, found.covariance
    uniform = np.isin(crude, (0, 1)) if cohort.binary else np.zeros(2, bool)
    if uniform.any():
        covariance = covariance + np.diag(uniform * uniform_variance(sizes))
        means = np.where(uniform, crude, means)
    notes = (
        f"The {ARMS[place]} arm has the same outcome in every row, so the interval is only rough."
        for place in np.flatnonzero(uniform).tolist()
    )
    if measure != "difference":
        top = 1 if measure == "odds-ratio" else np.inf
        for arm, mean, raw in zip(ARMS, means, crude, strict=True):
            if not (0 < mean < top and 0 < raw < top):
                raise DataError(
                    f"The {arm} arm's mean outcome is at or past the edge of what measure={measure!r} "
                    "allows, as when it has no events. Use measure='difference'."
                )
    effect = replace(on_scale(measure, means, covariance), notes=(*found.notes, *notes))
    if found.clusters is None:
        return effect
    df = satterthwaite(np.diag(covariance) * scale_of(measure, means)[1] ** 2, found.df, found.clusters)
    return replace(effect, df=df, arm_df=tuple(found.df.tolist()), clusters=found.clusters)


def scale_of(measure: str, means: Floats) -> tuple[Floats, Floats]:
    """Means on the scale of inference, and that scale's slope at each."""
    if measure == "difference":
        return means, np.ones_like(means)
    rest = 1 - means * (measure == "odds-ratio")
    return np.log(means / rest), 1 / (means * rest)


def on_scale(measure: str, means: Floats, covariance: Floats) -> Effect:
    scaled, slopes = scale_of(measure, means)
    slopes = slopes * [-1, 1]
    return Effect(
        float(scaled[1] - scaled[0]), max(float(slopes @ covariance @ slopes), 0.0), means, covariance
    )
