"""An effect on a time to an event under multiple imputation, pooled by Rubin's rules."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from unpooled.causal.cohort import ARMS
from unpooled.causal.survival.effect import SurvivalFindings, SurvivalPlan, analyse
from unpooled.causal.survival.estimates import Estimates
from unpooled.design.values import Floats
from unpooled.models.chains import Imputing
from unpooled.models.imputation import Imputations, impute
from unpooled.models.survival.curves import Curve
from unpooled.numerics.rubin import rubin
from unpooled.queries.rounds import Analysis
from unpooled.queries.scope import Scope


def analyse_imputed(plan: SurvivalPlan, scope: Scope) -> Analysis[tuple[SurvivalFindings, Imputations]]:
    """Each imputation makes its own choice about sites. The checks shown are the first one's."""
    design, model = plan.design, plan.timing.follow_up
    terms = (*design.propensity_terms, *(plan.censoring or ()))
    asked = Imputing(design.imputations, design.seed, terms, (model.event,), design.arm, model.time)
    found, imputations = yield from impute(
        scope.sample, asked, lambda: analyse(plan, scope), design.recorded_arm
    )
    notes = [*found[0].notes]
    if 0 < (count := sum(each.site_effects.use_adjusted for each in found)) < len(found):
        notes.append(
            f"Sites were adjusted for in {count} of {len(found)} imputations. Each one's choice is pooled."
        )
    main, adjusted = (
        [each.by_site[0] for each in found],
        [each.by_site[1] for each in found if each.by_site[1]],
    )
    pooled = replace(
        found[0],
        estimates=_estimates([each.estimates for each in found]),
        curves={arm: _curve([each.curves[arm] for each in found]) for arm in ARMS},
        by_site=(_estimates(main), _estimates(adjusted) if len(adjusted) == len(found) else None),
        notes=notes,
    )
    return pooled, imputations


def _pooled(
    values: Sequence[Floats], variances: Sequence[Floats], df: Floats | float
) -> tuple[Floats, Floats, Floats]:
    found = rubin(values, [*map(np.diag, variances)], df)
    return found.values, np.diag(found.covariance), found.df


def _estimates(parts: Sequence[Estimates]) -> Estimates:
    values, variances, df = _pooled(
        [each.values for each in parts], [each.variances for each in parts], parts[0].df
    )
    return replace(parts[0], values=values, variances=variances, df=df)


def _curve(parts: Sequence[Curve]) -> Curve:
    """Trimming can leave each imputation other points, and only those that all of them may show are kept."""
    times = reduce(np.intersect1d, [each.time for each in parts])
    own = [
        np.array([each.value, each.std_error**2, each.at_risk])[:, np.isin(each.time, times)]
        for each in parts
    ]
    values, variances, df = _pooled([each[0] for each in own], [each[1] for each in own], parts[0].df)
    return Curve(times, values, np.sqrt(variances), own[0][2], float(df.min()))
