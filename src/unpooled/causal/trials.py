"""The effect in several randomised trials, by the estimators of Khellaf, Bellet and Josse (2025)."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from msgspec import structs

from unpooled.causal.cohort import ARMS
from unpooled.causal.complete_cases import check_complete_cases
from unpooled.causal.effects import Effect, on_scale, uniform_variance
from unpooled.causal.findings import Heterogeneity
from unpooled.causal.meta import heterogeneity_of
from unpooled.causal.trial_plan import MAX_STEPS, TrialPlan
from unpooled.design.expressions import call
from unpooled.design.factors import RARE, Categorical, Numeric
from unpooled.design.formulas import Variable, variables_in
from unpooled.design.matrices import Design
from unpooled.design.values import Floats
from unpooled.errors import ConvergenceError, DataError, OverlapError, PolicyError, listing
from unpooled.models.flow import Flow, take_census
from unpooled.models.imputation import Imputations
from unpooled.models.outcomes import check_coding
from unpooled.models.publishing import check_events
from unpooled.models.setup import agree, design_of, fit_expression, moments_of
from unpooled.queries import trials
from unpooled.queries.rounds import Analysis, Sample, ask, done, together
from unpooled.queries.schema import Moments
from unpooled.queries.scope import Scope
from unpooled.queries.trials import Allocation, ArmModels, ArmSums, Fit

_CURE = "method='auto' needs no site to stand alone."
_EXTRAPOLATED = (
    "Some values of the covariates occur in one arm only{}, so the other arm's model can't allow for them. "
    "Merge rare levels, or drop the term."
)


@dataclass(frozen=True)
class Trials:
    """All that the set-up learns."""

    plan: TrialPlan
    sample: Sample
    flow: Flow
    model: ArmModels
    outcome: Moments


@dataclass(frozen=True)
class TrialFindings:
    """A site whose ratio is undefined has None for its own effect."""

    trials: Trials
    effect: Effect
    notes: list[str]
    local: dict[str, Effect | None] = field(default_factory=dict)
    heterogeneity: Heterogeneity | None = None
    imputations: Imputations | None = None


def analyse(plan: TrialPlan, scope: Scope) -> Analysis[TrialFindings]:
    # Under a policy, the levels of the treatment may take a second round to confirm. Nothing waits for it.
    _, found = yield from together(_check_treatment(plan, scope.sample), _estimate(plan, scope))
    return found  # type: ignore[no-any-return]


def _check_treatment(plan: TrialPlan, sample: Sample) -> Analysis[None]:
    if plan.treated is None:
        return
    (agreed,) = (yield from agree(sample, [Variable("", call("C", plan.treatment))])).values()
    assert isinstance(agreed.factor, Categorical)
    levels = agreed.factor.levels
    if len(levels) > 2 or not {plan.treated, RARE} & {*levels}:
        raise DataError(
            f"The treatment {str(plan.treatment)!r} must have two levels, one of them {plan.treated!r}, but "
            f"has {listing(levels)}. Keep two with where, or declare unknown values with missing_codes."
        )


def _estimate(plan: TrialPlan, scope: Scope) -> Analysis[TrialFindings]:
    study = yield from _set_up(plan, scope.sample)
    found = yield from (_meta(study, scope.roster) if plan.is_meta else _shared(study))
    return replace(found, notes=[*study.flow.notes, *found.notes, *found.effect.notes, *_confounding(study)])


def _set_up(plan: TrialPlan, sample: Sample) -> Analysis[Trials]:
    outcome = yield from fit_expression(sample, plan.response)
    # A level for rare values that turns out empty is dropped as aliased, so no round need ask about it.
    flow, agreed, moments, allocation = yield from together(
        take_census(sample, plan.arm),
        agree(sample, variables_in(plan.terms), quick=True),
        moments_of(sample, outcome),
        ask(trials.TrialArms(sample, plan.arm)),
    )
    _check_arms(plan, flow, allocation)
    if not moments.sd:
        raise DataError(f"The outcome {str(plan.outcome)!r} does not vary among the rows used.")
    if plan.missing is None:
        check_complete_cases(flow, sample)
    yield from check_coding(sample, outcome, moments, flow.counts.min_cell)
    covariates = design_of(plan.terms, agreed)
    design = Design((*covariates.terms, (Numeric("outcome", outcome),)), (*covariates.centres, moments.mean))
    model = ArmModels(design, plan.arm, "none")
    if plan.adjusts and not plan.is_meta:
        model = structs.replace(model, intercepts="site and arm" if "one-shot" in plan.method else "site")
    return Trials(plan, sample, flow, model, moments)


def _check_arms(plan: TrialPlan, flow: Flow, allocation: Allocation) -> None:
    counts = flow.counts
    if not counts.used[:2].all():
        absent = ARMS[int(counts.used[:2].argmin())]
        raise OverlapError(f"The rows used have no {absent} arm. Check {str(plan.treatment)!r} and where.")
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
    alone = allocation.comparing == allocation.withholding == 1
    if plan.adjusts and counts.min_cell and (alone or allocation.rows.min() < counts.min_cell):
        raise PolicyError(
            "The sites with both arms are too small for the rule min_cell, and the effect would rest on them."
        )


def _confounding(study: Trials) -> Iterator[str]:
    """Pearson's test of equal allocation, since sites can confound the effect only if it differs."""
    counts, n = study.flow.counts, study.flow.n
    if study.plan.adjusts or not 1 < counts.sites < n:
        return
    from scipy.special import chdtrc

    if chdtrc(counts.sites - 1, max(n - n * n * counts.within / counts.used[:2].prod(), 0)) < 0.001:
        yield (
            "Sites treat different shares of their patients, so any difference between their outcomes "
            "biases this estimate. Give site_effects='adjust'."
        )


def _shared(study: Trials) -> Analysis[TrialFindings]:
    """One set of coefficients for all sites: a round for those, and one for the error."""
    sample, model, n, method = study.sample, study.model, study.flow.n, study.plan.method
    sums, local = yield from together(
        ask(trials.TrialProducts(sample, model)),
        ask(trials.TrialCoefficients(sample, model)) if method == "one-shot-sw" else done(None),
    )
    fit, sizes = trials.least_squares(model, sums), trials.arm_sizes(sums)
    _check_room(study, fit)
    coefficients = fit.coefficients
    if local is not None:
        if local.saturated or (local.fitted.round() != fit.active * study.flow.counts.sites).any():
            raise DataError(
                "Some site can't fit every coefficient in both arms, as method='one-shot-sw' needs: it has "
                f"too few rows, or lacks a level. {_CURE}"
            )
        coefficients = local.weighted / sizes
    elif method == "gd":
        coefficients = yield from _descend(study, sums, fit)
    means, bread = sums.targets @ coefficients / n, fit.bread if local is None else None
    spread = yield from ask(
        trials.TrialSpread(sample, model, coefficients, sums.targets, means, sizes, bread)
    )
    crude = (sums.totals / sizes)[model.outcomes]
    effect = _contrast(study, study.flow.counts.used[:2], crude, means, spread / n**2)
    notes = [_EXTRAPOLATED.format("")] * trials.extrapolates(sums, fit, model)
    return TrialFindings(study, _defined(study, effect), notes)


def _check_room(study: Trials, fit: Fit) -> None:
    counts = study.flow.counts
    own = counts.sites * ("none", "site", "site and arm").index(study.model.intercepts)
    ranks = fit.active.reshape(2, -1).sum(axis=1)
    if (counts.used[:2] <= ranks).any() or study.flow.n <= ranks.sum() + own:
        raise DataError("The models have as many coefficients as rows. Use fewer covariates.")


def _descend(study: Trials, sums: ArmSums, fit: Fit) -> Analysis[Floats]:
    """FedAvg with one local step, which sums gradients. The server keeps its steps conjugate."""

    def gradient(at: Floats) -> Analysis[Floats]:
        return fit.active * (yield from ask(trials.TrialGradient(study.sample, study.model, at)))  # type: ignore[no-any-return]

    rates = fit.active / np.where(fit.active, np.diag(sums.products), 1)
    theta = np.zeros(study.model.width)
    theta[study.model.outcomes] = -1
    slope = fit.active * (sums.products @ theta)
    direction, size = -rates * slope, slope @ (rates * slope)
    tolerance = 1e-13 * study.outcome.sd**2 * study.flow.n
    for _ in range(MAX_STEPS):
        if size <= tolerance:
            return theta
        change = (yield from gradient(theta + direction)) - slope
        length = size / (direction @ change)
        theta, slope = theta + length * direction, slope + length * change
        size, before = slope @ (rates * slope), size
        direction = direction * size / before - rates * slope
    raise ConvergenceError(f"method='gd' did not settle in {MAX_STEPS} steps. method='auto' needs none.")


def _meta(study: Trials, roster: tuple[str, ...]) -> Analysis[TrialFindings]:
    answer = yield from ask(trials.TrialEffects(study.sample, study.model))
    if answer.saturated:
        raise DataError(
            f"Site {listing(answer.saturated)} has too few rows in an arm for a model of its own. {_CURE}"
        )
    released = answer.rows_means_and_covariance
    if len(released.sites) < study.flow.counts.sites:
        silent = [site for site in roster if site not in released.sites]
        raise PolicyError(
            f"Site {listing(silent)} has no rows, or its policy withholds its estimate. {_CURE}"
        )
    arms, crude, means, covariances = np.split(released.values, [2, 4, 6], axis=1)
    covariances, sizes = covariances.reshape(-1, 2, 2), arms.sum(axis=1)
    local = [_contrast(study, *each) for each in zip(arms, crude, means, covariances, strict=True)]
    effects = [each for each in local if each is not None and each.variance]
    values, variances = np.reshape([(each.value, each.variance) for each in effects], (-1, 2)).T

    if study.plan.method == "meta-sw":
        shares = sizes / sizes.sum()
        gaps = means - shares @ means
        # As in the pooled estimators, the sites' shares of the patients are a sample too.
        covariance = np.tensordot(shares**2, covariances, 1) + (gaps.T * shares) @ gaps / sizes.sum()
        overall = (arms * crude).sum(axis=0) / arms.sum(axis=0)
        effect = _defined(study, _contrast(study, arms.sum(axis=0), overall, shares @ means, covariance))
    elif len(effects) < len(local):
        lacking = (
            site for site, each in zip(released.sites, local, strict=True) if not (each and each.variance)
        )
        raise DataError(f"The estimate at site {listing(lacking)} has no variance to weight it by. {_CURE}")
    else:
        shares = 1 / variances / (1 / variances).sum()
        covariance = np.tensordot(shares**2, [each.covariance for each in effects], 1)
        average = shares @ [each.means for each in effects]
        effect = Effect(float(shares @ values), float(shares**2 @ variances), average, covariance)

    spread = heterogeneity_of(values, variances) if len(effects) == len(local) else None
    notes = [_EXTRAPOLATED.format(" of some site")] * bool(answer.extrapolating)
    if study.plan.method == "meta-ivw" and spread is not None and spread.p_value < 0.01:
        notes.append(
            "The sites' effects differ, so their average by precision is not the effect in all patients. "
            "Use method='auto' or 'meta-sw'."
        )
    return TrialFindings(study, effect, notes, dict(zip(released.sites, local, strict=True)), spread)


def _contrast(study: Trials, arms: Floats, crude: Floats, means: Floats, covariance: Floats) -> Effect | None:
    """Means come centred. The effect is None where its ratio is undefined."""
    crude, means, measure = crude + study.outcome.mean, means + study.outcome.mean, study.plan.measure
    if not study.outcome.varied:
        crude = np.round(crude * arms) / arms
        check_events(arms, crude, study.flow.counts.min_cell)
    uniform = (crude * (1 - crude) == 0) & (not study.outcome.varied)
    covariance = covariance + np.diag(uniform * uniform_variance(arms))
    means = np.where(uniform, crude, means)
    both = np.r_[means, crude]
    if measure != "difference" and (both.min() <= 0 or (measure == "odds-ratio" and both.max() >= 1)):
        return None
    notes = ["An arm has the same outcome in every row, so the interval is only rough."] * bool(uniform.any())
    return replace(on_scale(measure, means, covariance), notes=tuple(notes))


def _defined(study: Trials, effect: Effect | None) -> Effect:
    if effect is None:
        raise DataError(
            f"measure={study.plan.measure!r} is undefined at these arms' means, as when one has no events. "
            "Use measure='difference'."
        )
    return effect
