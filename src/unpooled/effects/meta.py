"""Meta-analysis: every model fitted at each site alone, and the local estimates averaged."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np
from msgspec import structs

from unpooled.effects.contrasts import Effect
from unpooled.effects.findings import Findings, SiteEffects
from unpooled.effects.fits import Models
from unpooled.effects.groups import one_group
from unpooled.effects.means import WeightedMeans
from unpooled.effects.nuisance import fit_local, fit_outcomes, local_models
from unpooled.effects.overlap import Support, check_overlap
from unpooled.effects.prepared import Prepared
from unpooled.engine.rounds import Analysis, attempt, done, together
from unpooled.engine.sums import add
from unpooled.errors import ConvergenceError, DataError, OverlapError, PolicyError, listing
from unpooled.estimation.estimates import combined
from unpooled.estimation.pooling import Heterogeneity, meta_analysis
from unpooled.formula.values import Floats
from unpooled.numerics.steps import gather
from unpooled.queries.effects.propensities import KnownPropensity

_CURE = "strategy='federated' needs no site to stand alone."
_ROWS_A_COLUMN = 3
_FEWEST_IN_AN_ARM = 20
_Local = dict[str, tuple[Effect, Support]]


def analyse(prepared: Prepared) -> Analysis[Findings]:
    found = yield from (_able_sites if prepared.plan.strategy == "meta-able" else _every_site)(prepared)
    sites = list(found)
    effects, supports = zip(*found.values(), strict=True)
    if flat := [site for site, effect in zip(sites, effects, strict=True) if not has_variance(effect)]:
        raise DataError(f"The estimate at site {flat[0]!r} has no variance. {_CURE}")
    sizes = np.array([support.sums.target for support in supports])
    by_size = prepared.plan.strategy in ("meta", "meta-able")
    random = prepared.plan.strategy == "meta-random"
    effect, heterogeneity = average(effects, sizes if by_size else None, random)
    if prepared.plan.quick:
        effect = replace(effect, last_step=max(each.last_step or 0.0 for each in effects))
    support = Support(
        reduce(add, (each.sums for each in supports)),
        sites,
        np.concatenate([each.sizes for each in supports]),
        np.concatenate([each.local for each in supports]),
        [
            f"At site {site!r}: {note}"
            for site, support, own in zip(sites, supports, effects, strict=True)
            for note in (*support.notes, *own.contrasts.notes)
        ],
    )
    verdict = SiteEffects(
        "not tested", "Each site is compared with itself, so sites can't confound the effect."
    )
    local = dict(zip(sites, effects, strict=True))
    return Findings(
        prepared,
        effect,
        [*prepared.notes, *support.notes],
        [],
        support,
        "local",
        verdict,
        local,
        heterogeneity,
    )


def has_variance(effect: Effect) -> bool:
    return bool(effect.contrasts.variances.all())


def average(
    effects: Sequence[Effect], sizes: Floats | None, random: bool = False
) -> tuple[Effect, Heterogeneity]:
    """Sites' effects averaged by their `sizes`, or else by inverse variance (fixed or `random` effects)."""
    heterogeneity = Heterogeneity.of([each.contrasts for each in effects])
    variances = np.array([each.contrasts.variances[0] for each in effects])
    weights = 1 / (variances + random * heterogeneity.tau_squared) if sizes is None else sizes
    return combined(effects, partial(meta_analysis, weights=weights, random=random)), heterogeneity


def _every_site(prepared: Prepared) -> Analysis[_Local]:
    arms = _sites(prepared)
    found = yield from gather(_at_site(prepared, *site) for site in arms.items())
    return dict(zip(arms, found, strict=True))


def _able_sites(prepared: Prepared) -> Analysis[_Local]:
    """Only the sites that have the rows for models of their own, and whose policy and overlap allow them."""
    counts = prepared.attrition.counts
    width = max(prepared.propensity_design.width, prepared.outcome_design.width)
    sizes = zip(counts.used_by_site.sites, counts.used_by_site.values, counts.allowance.values, strict=True)
    arms = {
        site: rows[:-1]
        for site, rows, allowance in sizes
        if rows[:-1].min() >= max(_ROWS_A_COLUMN * width, _FEWEST_IN_AN_ARM) and allowance >= 2 * width
    }
    failures = (OverlapError, ConvergenceError, DataError)
    tried = yield from gather(attempt(_at_site(prepared, *site), *failures) for site in arms.items())
    found = {site: each for site, each in zip(arms, tried, strict=True) if isinstance(each, tuple)}
    if not (able := {site: each for site, each in found.items() if has_variance(each[0])}):
        raise OverlapError(
            "No site can give an estimate of its own: each has too few patients in an arm, poor overlap, or "
            "a policy that forbids it."
        )
    if len(able) < counts.sites:
        prepared.notes.append(
            f"Only {len(able):,} of the {counts.sites:,} sites can stand alone. The estimate is for their "
            "patients, though the counts of rows are for all."
        )
    return able


def _sites(prepared: Prepared) -> dict[str, Floats]:
    counts = prepared.attrition.counts
    arms = {
        site: sizes[:-1]
        for site, sizes, allowance in zip(
            counts.used_by_site.sites, counts.used_by_site.values, counts.allowance.values, strict=True
        )
        if sizes.any() and allowance
    }
    for arm, name in enumerate(prepared.plan.arm_labels):
        if lacking := [site for site, sizes in arms.items() if not sizes[arm]]:
            raise OverlapError(
                f"Local overlap fails at site {listing(lacking)}, which has no {name} rows. {_CURE}"
            )
    if len(arms) < counts.sites:
        raise PolicyError(
            f"Site {listing(site for site in prepared.roster if site not in arms)} releases no estimate of "
            f"its own, under its rule min_cell or max_share, or has no rows. {_CURE}"
        )
    return arms


def _at_site(whole: Prepared, site: str, arms: Floats) -> Analysis[tuple[Effect, Support]]:
    plan, row_filter = whole.plan, structs.replace(whole.row_filter, only=(site,))
    prepared = replace(whole, row_filter=row_filter, arms=arms)
    roster = one_group(prepared)
    try:
        fit, outcomes = yield from together(
            done(None) if plan.propensity else fit_local(prepared, roster, 0, plan.is_plain),
            done(None) if plan.estimator == "ipw" else fit_outcomes(prepared),
        )
        local = KnownPropensity(plan.propensity) if plan.propensity else local_models(prepared, roster, [fit])
        models = [Models(local, None, outcomes)]
        support, effect = yield from together(
            check_overlap(prepared, models, roster), WeightedMeans(prepared, models).effect()
        )
    except (OverlapError, ConvergenceError, DataError) as error:
        failure = "Local overlap fails" if isinstance(error, OverlapError) else "The local analysis fails"
        raise type(error)(f"{failure} at site {site!r}. {error} Also, {_CURE}") from None
    return effect, support
