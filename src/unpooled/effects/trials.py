"""The effect in several randomised trials, by the estimators of Khellaf, Bellet and Josse (2025)."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, ClassVar

import numpy as np
from msgspec import structs

from unpooled.effects.contrasts import Crude, Effect, UndefinedMeasure, crude_means, effect_of
from unpooled.effects.findings import Findings, Subgroups
from unpooled.effects.groups import unlinked_arms
from unpooled.effects.means import check_clusters
from unpooled.effects.meta import average, has_variance
from unpooled.effects.pipeline import Pipeline, with_secondary_analyses
from unpooled.effects.plan import EffectPlan
from unpooled.effects.prepared import Prepared, assemble
from unpooled.effects.subgroups import factor_of, from_means, large_enough
from unpooled.engine.rounds import Analysis, Query, ask, done, together
from unpooled.errors import ConvergenceError, DataError, InputError, OverlapError, PolicyError, listing
from unpooled.estimation.attrition import Attrition
from unpooled.estimation.estimates import Estimates
from unpooled.estimation.pooling import meta_analysis
from unpooled.estimation.sandwich import sandwich
from unpooled.formula.expressions import SITE, call, columns_in
from unpooled.formula.factors import Numeric
from unpooled.formula.formulas import Terms, written
from unpooled.formula.matrices import Design
from unpooled.formula.values import Floats
from unpooled.numerics.student import wald_p
from unpooled.queries import setup
from unpooled.queries.effects import trials
from unpooled.queries.effects.trials import Allocation, ArmModels, ArmSums, Fit
from unpooled.queries.scope import Scope, kinds
from unpooled.queries.setup import pairs_of_arms

_CURE = "method='auto' needs no site to stand alone."
_EXTRAPOLATED = (
    "Some values of the covariates occur in one arm only{}, so the other arm's model can't allow for them. "
    "Merge rare levels, or drop the term."
)


MAX_STEPS = 500
_FEWEST_SPARE_ROWS = 3
# From this many degrees of freedom on, Student's t is the normal to about 1%.
_MANY_ROWS = 100
_SETUP_ROUNDS = 20
_SETUP = (setup.Describe, setup.Powers, setup.Histogram, setup.CountRows, trials.TrialArms)
_POOLED = (trials.TrialProducts, trials.TrialMeat)
METHODS: dict[str, tuple[type[Query[Any]], ...]] = {
    "auto": _POOLED,
    "meta-sw": (trials.TrialEffects,),
    "meta-ivw": (trials.TrialEffects,),
    "one-shot-sw": (*_POOLED, trials.TrialCoefficients),
    "one-shot-ivw": _POOLED,
    "gd": (*_POOLED, trials.TrialGradient),
}


@dataclass(kw_only=True)
class TrialPlan(Pipeline):
    """The effect of a treatment that each site randomised. docs/trials.md explains each `method`."""

    randomised: ClassVar[bool] = True

    method: str = "auto"
    site_effects: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.is_meta and self.site_effects == "none":
            raise InputError("A meta-analysis compares each site with itself. Leave site_effects out.")
        if SITE in columns_in(*(each.expression for each in self.variables)):
            raise InputError(f"Take {SITE} out of the covariates. site_effects='adjust' allows for it.")

    @property
    def is_meta(self) -> bool:
        return self.method.startswith("meta")

    @property
    def adjusts(self) -> bool:
        """Whether sites have intercepts of their own. Named methods default to their published form."""
        return self.site_effects == "adjust" or (
            not self.site_effects and (self.is_meta or self.method == "auto")
        )

    def _model_terms(self, own: Terms | None) -> Terms:
        """The covariates plus the subgroups, so that a subgroup's effect rests on randomisation alone."""
        given = {each.expression for term in self.covariates if len(term) == 1 for each in term}
        pairs = zip(self.subgroups, self.subgroup_categories, strict=True)
        joining = (
            category for plain, category in pairs if not {plain.expression, category.expression} & given
        )
        return (*self.covariates, *((each,) for each in joining))

    @property
    def scope(self) -> Scope:
        # Named methods keep their published form, with outliers as recorded.
        row_filter = structs.replace(self.row_filter, as_recorded=self.method != "auto")
        terms = (*row_filter.cells, self.arm, call("C", self.treatment), *filter(None, [self.cluster]))
        return Scope(
            row_filter,
            terms,
            kinds((*_SETUP, *METHODS[self.method], *([setup.ColumnSums] if self.subgroups else []))),
            f"The effect of the randomised {self.treatment} on {self.outcome}, adjusted for "
            f"{written(self.outcome_terms)}, by the method {self.method}",
            max_rounds=_SETUP_ROUNDS + (MAX_STEPS if self.method == "gd" else 0),
            own_terms=terms if self.is_meta else (),
        )

    def compare(self, scope: Scope) -> Analysis[Findings]:
        prepared, allocation = yield from together(
            assemble(self, scope), ask(trials.TrialArms(scope.row_filter, self.arm))
        )
        _check_arms(self, prepared.attrition, allocation)
        covariates, outcome = prepared.outcome_design, Numeric("outcome", prepared.outcome)
        design = Design((*covariates.terms, (outcome,)), (*covariates.centres, prepared.moments.mean))
        model = ArmModels(design, self.arm, "none")
        if self.adjusts and not self.is_meta:
            model = structs.replace(model, intercepts="site and arm" if "one-shot" in self.method else "site")
        found = yield from (
            _meta(self, prepared, model)
            if self.is_meta
            else with_secondary_analyses(_shared(self, prepared, model))
        )
        notes = [*prepared.notes, *found.notes, *found.effect.contrasts.notes, *_confounding(self, prepared)]
        return replace(found, notes=notes)


def _check_arms(plan: TrialPlan, attrition: Attrition, allocation: Allocation) -> None:
    counts = attrition.counts
    if allocation.thin and (
        plan.method == "one-shot-sw" or (plan.adjusts and plan.method not in ("auto", "gd"))
    ):
        raise OverlapError(
            f"Each site needs two rows in each arm for method={plan.method!r}, and {allocation.thin:,} of "
            f"{counts.sites:,} lack them. {_CURE}"
        )
    if plan.adjusts and not allocation.comparing:
        raise OverlapError(
            "No site has both arms, so the treatment can't be told from the site. If patients were "
            "randomised one by one, whatever their site, give site_effects='none'."
        )
    if plan.adjusts:
        _check_linked(plan, np.flatnonzero(allocation.rows == 0).tolist())
    alone = allocation.comparing == allocation.withholding == 1
    if plan.adjusts and counts.min_cell and (alone or allocation.rows.min() < counts.min_cell):
        raise PolicyError(
            "The sites that compare arms are too small for the rule min_cell, and the effect would rest on "
            "them."
        )


def _check_linked(plan: EffectPlan, unlinked: list[int]) -> None:
    if unlinked:
        raise OverlapError(
            f"No site compares {listing([plan.arm_names[arm] for arm in unlinked])} with the other arms, so "
            "the treatment can't be told from the site. If patients were randomised one by one, whatever "
            "their site, give site_effects='none'."
        )


def _confounding(plan: TrialPlan, prepared: Prepared) -> Iterator[str]:
    """A note if allocation differs by site, since only then can sites confound the effect.

    The test is Light and Margolin's (1971), which for two arms is Pearson's chi-square.
    """
    counts, n, others = prepared.attrition.counts, prepared.n, len(prepared.arms) - 1
    if plan.adjusts or not 1 < counts.sites < n:
        return
    between = 1 - n * counts.within / float(pairs_of_arms(prepared.arms))
    if wald_p(others * n * between, others * (counts.sites - 1)) < 0.001:
        yield (
            "Sites treat different shares of their patients, so any difference between their outcomes "
            "biases this estimate. Give site_effects='adjust'."
        )


@dataclass(frozen=True)
class Standardisation:
    """The comparison of each arm's mean prediction over all patients, from a linear model for each arm.

    Without a `bread`, the `coefficients` were averaged from the sites' own. `spare` are each arm's residual
    degrees of freedom.
    """

    prepared: Prepared
    model: ArmModels
    sums: ArmSums
    coefficients: Floats
    bread: Floats | None
    spare: Floats

    def effect(self) -> Analysis[Effect]:
        sizes = self.prepared.arms[:, None]
        means = yield from self._means(self.sums.targets, sizes, None, [""])
        return _effect(self.prepared, means, sizes[:, 0], self.sums.totals[self.model.outcomes] / sizes[:, 0])

    def by_subgroup(self, levels: Design) -> Analysis[Subgroups]:
        prepared, factor = self.prepared, factor_of(levels)
        crude, sums = yield from together(
            crude_means(prepared, prepared.outcome, factor),
            ask(trials.TrialProducts(prepared.row_filter, self.model, levels)),
        )
        means = yield from self._means(sums.targets, np.maximum(crude.sizes, 1), levels, factor.levels)
        return from_means(
            prepared, means, crude, large_enough(prepared, crude.sizes), crude.sizes.sum(axis=0)
        )

    def _means(
        self, targets: Floats, sizes: Floats, levels: Design | None, names: Sequence[str]
    ) -> Analysis[Estimates]:
        """`sizes` are the rows by arm and level. The outcome is centred at the sites."""
        prepared, members = self.prepared, np.tile(sizes.sum(axis=0), len(sizes))
        means, cluster = targets @ self.coefficients / members, prepared.plan.cluster
        meat = yield from ask(
            trials.TrialMeat(
                prepared.row_filter,
                self.model,
                self.coefficients,
                targets,
                means,
                sizes.ravel(),
                self.bread,
                levels,
                cluster,
            )
        )
        check_clusters(prepared, meat)
        named = product(prepared.plan.arm_names, names)
        found = sandwich(named, means + prepared.moments.mean, meat, np.diag(1 / members), cluster=cluster)
        df = np.where(self.spare < _MANY_ROWS, self.spare, np.inf).repeat(len(names))
        return replace(found, df=df) if found.clusters is None else found


def _shared(plan: TrialPlan, prepared: Prepared, model: ArmModels) -> Analysis[Findings]:
    """One set of coefficients for all sites: a round for those, and one for the error."""
    sums, local = yield from together(
        ask(trials.TrialProducts(prepared.row_filter, model)),
        ask(trials.TrialCoefficients(prepared.row_filter, model))
        if plan.method == "one-shot-sw"
        else done(None),
    )
    fit = trials.least_squares(model, sums)
    # Once centred at each site, two arms' indicators have a product only if some site has both.
    meetings = sums.products[:: model.design.width, :: model.design.width]
    if model.intercepts == "site":
        _check_linked(plan, unlinked_arms(np.abs(meetings) > 1e-6))
    spare = _spare_rows(prepared, model, fit)
    if model.intercepts == "site":
        spare = np.minimum(spare, _spare_in_links(prepared, meetings))
    coefficients = fit.coefficients
    if local is not None:
        if local.saturated or (local.fitted.round() != fit.active * prepared.attrition.counts.sites).any():
            raise DataError(
                "Some site can't fit every coefficient in both arms, as method='one-shot-sw' needs: it has "
                f"too few rows, or lacks a level. {_CURE}"
            )
        coefficients = local.weighted / trials.arm_sizes(model, sums)
    elif plan.method == "gd":
        coefficients = yield from _descend(prepared, model, sums, fit)
    comparison = Standardisation(
        prepared, model, sums, coefficients, fit.bread if local is None else None, spare
    )
    notes = [_EXTRAPOLATED.format("")] if trials.extrapolates(sums, fit, model) else []
    return Findings(prepared, (yield from comparison.effect()), notes, [comparison])


def _spare_rows(prepared: Prepared, model: ArmModels, fit: Fit) -> Floats:
    """Each arm's rows less its coefficients, which must leave enough for an error."""
    own = (
        prepared.attrition.counts.sites * {"none": 0, "site": 1, "site and arm": model.arms}[model.intercepts]
    )
    active = fit.active.reshape(model.arms, -1)
    # An arm's intercept takes a row even where the sites' intercepts stand in for it.
    spare = prepared.arms - 1 - active[:, 1:].sum(axis=1)
    if spare.min() <= 0 or prepared.n <= active.sum() + own:
        raise DataError("The models have as many coefficients as rows. Use fewer covariates.")
    if spare.min() < _FEWEST_SPARE_ROWS:
        raise DataError(
            f"The {prepared.plan.arm_labels[spare.argmin()]} arm has too few rows to estimate its error: it "
            f"needs {_FEWEST_SPARE_ROWS} more than its model has coefficients. Use fewer covariates."
        )
    return np.asarray(spare)


def _spare_in_links(prepared: Prepared, meetings: Floats) -> float:
    """The degrees of freedom of an arm that few patients link to the control, within sites.

    A contrast's information, in patients, is under the number on the thinner side of any such link.
    """
    information = 1 / np.diag(np.linalg.inv(meetings[1:, 1:]))
    ignoring_sites = 1 / (1 / prepared.arms[0] + 1 / prepared.arms[1:])
    is_narrow, min_cell = information < ignoring_sites / 2, prepared.attrition.counts.min_cell
    for arm, (patients, narrow) in enumerate(zip(information, is_narrow, strict=True), 1):
        few = f"Too few patients link the {prepared.plan.arm_labels[arm]} arm to the control within sites"
        if len(prepared.arms) > 2 and patients <= min(min_cell - 1, 0.75 * ignoring_sites[arm - 1]):
            raise PolicyError(f"{few}, under the rule min_cell.")
        if narrow and patients <= _FEWEST_SPARE_ROWS:
            raise OverlapError(
                f"{few} to estimate an error. If patients were randomised one by one, whatever their site, "
                "give site_effects='none'."
            )
    return float(information[is_narrow].min(initial=np.inf) - 1)


def _descend(prepared: Prepared, model: ArmModels, sums: ArmSums, fit: Fit) -> Analysis[Floats]:
    """Least squares by preconditioned conjugate gradients, with a round of summed gradients a step."""

    def gradient(at: Floats) -> Analysis[Floats]:
        return fit.active * (yield from ask(trials.TrialGradient(prepared.row_filter, model, at)))  # type: ignore[no-any-return]

    rates = fit.active / np.where(fit.active, np.diag(sums.products), 1)
    theta = np.zeros(model.width)
    theta[model.outcomes] = -1
    slope = fit.active * (sums.products @ theta)
    direction, size = -rates * slope, slope @ (rates * slope)
    tolerance = 1e-13 * prepared.moments.sd**2 * prepared.n
    for _ in range(MAX_STEPS):
        if size <= tolerance:
            return theta
        change = (yield from gradient(theta + direction)) - slope
        length = size / (direction @ change)
        theta, slope = theta + length * direction, slope + length * change
        size, before = slope @ (rates * slope), size
        direction = direction * size / before - rates * slope
    raise ConvergenceError(f"method='gd' did not settle in {MAX_STEPS} steps. method='auto' needs none.")


def _meta(plan: TrialPlan, prepared: Prepared, model: ArmModels) -> Analysis[Findings]:
    """A meta-analysis of the sites' estimates. One with an undefined ratio still counts in a mean by size."""
    answer = yield from ask(trials.TrialEffects(prepared.row_filter, model))
    if answer.saturated:
        raise DataError(
            f"Site {listing(answer.saturated)} has too few rows in an arm for a model of its own. {_CURE}"
        )
    released = answer.rows_means_and_covariance
    if len(released.sites) < prepared.attrition.counts.sites:
        silent = [site for site in prepared.roster if site not in released.sites]
        raise PolicyError(
            f"Site {listing(silent)} has no rows, or its policy withholds its estimate. {_CURE}"
        )
    arms, crude, centred, covariances = np.split(released.values, [2, 4, 6], axis=1)
    means = [
        Estimates.of(plan.arm_names, values + prepared.moments.mean, covariance.reshape(2, 2))
        for values, covariance in zip(centred, covariances, strict=True)
    ]
    local = {}
    for site, own, sizes, raw in zip(released.sites, means, arms, crude, strict=True):
        with suppress(UndefinedMeasure):
            local[site] = _effect(prepared, own, sizes, raw)
    lacking = [site for site in released.sites if site not in local or not has_variance(local[site])]
    if lacking and plan.method == "meta-ivw":
        raise DataError(f"The estimate at site {listing(lacking)} has no variance to weight it by. {_CURE}")
    effect, heterogeneity = (None, None) if lacking else average([*local.values()], None)
    if effect is None or plan.method == "meta-sw":
        sizes = arms.sum(axis=1)
        overall = meta_analysis(means, sizes)
        # As in the pooled estimators, the sites' shares of the patients are a sample too.
        gaps = np.array([each.values for each in means]) - overall.values
        overall = replace(overall, covariance=overall.covariance + (gaps.T * sizes) @ gaps / sizes.sum() ** 2)
        effect = _effect(prepared, overall, prepared.arms, (arms * crude).sum(axis=0) / prepared.arms)
    notes = [_EXTRAPOLATED.format(" of some site")] if answer.extrapolating else []
    if plan.method == "meta-ivw" and heterogeneity is not None and heterogeneity.p_value < 0.01:
        notes.append(
            "The sites' effects differ, so their average by precision is not the effect in all patients. "
            "Use method='auto' or 'meta-sw'."
        )
    return Findings(prepared, effect, notes, local_effects=local, heterogeneity=heterogeneity)


def _effect(prepared: Prepared, means: Estimates, sizes: Floats, centred: Floats) -> Effect:
    """The effect, given the arms' `centred` crude means. A risk is rounded to a whole number of events."""
    crude = centred + prepared.moments.mean
    crude = np.round(crude * sizes) / sizes if prepared.binary else crude
    return effect_of(prepared, means, Crude(sizes[:, None], crude[:, None]))
