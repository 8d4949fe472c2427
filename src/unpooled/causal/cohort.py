"""The set-up rounds of an effect: who is in it, and the designs of its models."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from unpooled.causal.complete_cases import check_complete_cases
from unpooled.causal.plan import AtePlan, filled, present
from unpooled.design.expressions import Expression, call
from unpooled.design.factors import RARE, Categorical, Factor, Numeric, is_site
from unpooled.design.formulas import Variable, variables_in
from unpooled.design.matrices import Design
from unpooled.design.values import Floats, Mask
from unpooled.errors import DataError, InputError, OverlapError, listing
from unpooled.models.flow import Flow, take_census
from unpooled.models.outcomes import check_coding
from unpooled.models.setup import Agreed, agree, design_notes, design_of, fit_expression, moments_of
from unpooled.numerics.linalg import independent
from unpooled.numerics.newton import CHECKED, GUESSED, Stopping
from unpooled.queries.rounds import Analysis, Fold, Sample, ask, gather, together
from unpooled.queries.schema import CrossProducts, Moments
from unpooled.queries.scope import Scope

ARMS = ("control", "treated")
_INDICATOR_SCALE = 0.5


@dataclass(frozen=True)
class Cohort:
    """The models' designs are standardised and of full rank. `balance` has every level of each category.

    `moments` are the outcome's, and `arms` counts the controls and the treated. A quick analysis sends scouts
    ahead, each with one `candidate` for the weights. If some rows lack the outcome, the rest are `observed`.
    `lenses` are the designs of the subgroups, and then of the modifiers.
    """

    plan: AtePlan
    sample: Sample
    roster: tuple[str, ...]
    outcome: Expression
    moments: Moments
    arms: Floats
    propensity_design: Design
    outcome_design: Design
    balance: Design
    discrete: bool
    flow: Flow
    notes: list[str]
    candidate: str | None = None
    observed: Expression | None = None
    lenses: tuple[Design, ...] = ()

    @property
    def n(self) -> int:
        return round(float(self.arms.sum()))

    @property
    def binary(self) -> bool:
        return not self.moments.varied

    @property
    def has_bystander(self) -> bool:
        return bool(self.flow.counts.used[2])

    def training(self, fold: Fold | None) -> "Cohort":
        """The rows that fit the models which score a fold."""
        if fold is None:
            return self
        sample = replace(self.sample, fold=replace(fold, held=False))
        return dataclasses.replace(self, sample=sample, arms=self.arms * (1 - 1 / fold.count))

    def without_columns(self, names: frozenset[str]) -> "Cohort":
        """The cohort as sites' own models see it, with no term of the propensity that reads these columns."""
        design = self.propensity_design.without(names)
        if design.terms == self.propensity_design.terms:
            return self
        categories = any(isinstance(factor, Categorical) for term in design.terms for factor in term)
        return dataclasses.replace(
            self, propensity_design=design, discrete=categories or bool(indicators(design).any())
        )

    def with_outcome(self, outcome: Expression, moments: Moments) -> "Cohort":
        observed = present(outcome) if moments.n < self.flow.n else None
        outcome = outcome if observed is None else filled(outcome)
        return dataclasses.replace(self, outcome=outcome, moments=moments, observed=observed)

    def stopping(self, usual: Stopping) -> Stopping:
        return GUESSED if self.candidate else CHECKED if self.plan.quick else usual


def assemble(plan: AtePlan, scope: Scope) -> Analysis[Cohort]:
    sample = scope.sample
    outcomes = yield from gather(fit_expression(sample, each) for each in (plan.response, *plan.controls))
    levels = [Variable(str(plan.treatment), call("C", plan.treatment))] if plan.treated is not None else []
    if plan.target is not None and plan.target not in scope.roster:
        raise InputError(f"There is no site {plan.target!r} to be the target, only {listing(scope.roster)}.")
    flow, agreed, described, summaries, treatment = yield from together(
        take_census(sample, plan.recorded_arm),
        agree(sample, plan.variables, plan.quick),
        agree(sample, dict.fromkeys([*plan.subgroups, *variables_in(plan.modifiers)])),
        gather(moments_of(sample, each) for each in outcomes),
        agree(sample, levels, plan.quick),
    )
    outcome, moments = outcomes[0], summaries[0]
    for each in treatment.values():
        _check_levels(each.factor, plan.treated, plan.quick)
    for arm, size in zip(ARMS, flow.counts.used, strict=False):
        if not size:
            raise OverlapError(
                f"No {arm} rows are left, at any site. Check {str(plan.treatment)!r} and where."
            )
    if not moments.sd and not plan.is_blind:
        raise DataError(
            f"The outcome {str(plan.outcome)!r} is the same in every row used. {' '.join(flow.notes)}"
        )
    if plan.missing is None:
        check_complete_cases(flow, sample, plan.outcome)
    yield from gather(
        check_coding(sample, *each, flow.counts.min_cell) for each in zip(outcomes, summaries, strict=True)
    )

    if (
        any(each.merges_sites or _is_merged_site(each.factor) for each in agreed.values())
        and flow.counts.within
    ):
        # The covariate can't tell those sites apart, so terms that stay at the sites do it.
        plan = dataclasses.replace(plan, site_effects="adjust")
    formulas = list(dict.fromkeys([plan.propensity_terms, plan.outcome_terms]))
    designs = [design_of(terms, agreed) for terms in formulas]
    if plan.quick:
        designs = [_roughly_standardised(design, agreed) for design in designs]
    else:
        designs = yield from gather(_standardise(sample, design) for design in designs)
    discrete = any(agreed[variable].is_discrete for term in plan.propensity_terms for variable in term)
    joined = [
        f"{listing(plan.joined)} joined the covariates, for the headline too, which needs its values."
    ] * bool(plan.joined)
    lenses = [design_of(((each,),), described) for each in plan.subgroups]
    lenses += [design_of(plan.modifiers, described)] if plan.modifiers else []
    return Cohort(
        plan=plan,
        sample=sample,
        roster=scope.roster,
        outcome=outcome,
        moments=moments,
        arms=flow.counts.used[:2],
        propensity_design=designs[0],
        outcome_design=designs[-1],
        balance=_balance(agreed),
        discrete=discrete,
        flow=flow,
        notes=[*flow.notes, *design_notes(agreed), *joined],
        lenses=tuple(lenses),
    ).with_outcome(outcome, moments)


def _is_merged_site(factor: Factor) -> bool:
    return is_site(factor) and RARE in factor.levels


def _check_levels(factor: Categorical, treated: str | None, quick: bool) -> None:
    if len(set(factor.levels) - {RARE} if quick else factor.levels) > 2:
        raise DataError(
            f"The treatment {factor.label!r} must be binary, but has the levels {listing(factor.levels)}. "
            "Keep two with where, or declare unknown values with missing_codes."
        )
    if treated not in factor.levels and not any(level.startswith("(") for level in factor.levels):
        raise DataError(
            f"The treatment {factor.label!r} has no level {treated!r}, only {listing(factor.levels)}."
        )


def _standardise(sample: Sample, design: Design) -> Analysis[Design]:
    """Centre and scale each column, so that one ridge suits them all, and drop the aliased ones."""
    products = yield from ask(CrossProducts(sample, design))
    means = products[0] / products[0, 0]
    variances = np.maximum(np.diag(products) / products[0, 0] - means**2, 0)
    centres = np.array(design.centres) + means
    # Scaled by its own tiny spread, a rare indicator would escape the ridge.
    indicator = np.isclose(variances, centres * (1 - centres), rtol=1e-9, atol=0) | (variances == 0)
    scales = np.where(indicator, _INDICATOR_SCALE, np.sqrt(variances))
    centres[0], scales[0] = 0, 1
    kept = tuple(np.flatnonzero(independent(products)).tolist())
    return Design(design.terms, tuple(centres.tolist()), tuple(scales.tolist()), kept)


def _roughly_standardised(design: Design, agreed: Mapping[Variable, Agreed]) -> Design:
    """Scales from the moments in hand, which saves a round."""
    spreads = {
        each.factor: each.moments.sd for each in agreed.values() if each.moments and each.moments.varied
    }
    scales = [
        math.prod(spreads.get(factor) or _INDICATOR_SCALE for factor in term)
        for term in design.terms
        for _ in range(Design((term,)).width)
    ]
    return replace(design, scales=tuple(map(float, scales)), kept=tuple(range(design.width)))


def indicators(design: Design) -> Mask:
    """Which columns of a standardised design are 0 or 1 at heart."""
    return np.asarray(np.array(design.scales)[list(design.kept or ())] == _INDICATOR_SCALE)


def _balance(agreed: Mapping[Variable, Agreed]) -> Design:
    """Each covariate once: a curve as the number behind it, and a category with all its levels."""
    factors: dict[str, Categorical | Numeric] = {}
    for variable, each in agreed.items():
        if isinstance(each.factor, Categorical):
            factors[variable.label] = replace(each.factor, reference=None)
        else:
            label = str(variable.expression) if variable.basis else variable.label
            factors[label] = Numeric(label, each.factor.expression)
    return Design(tuple((factor,) for factor in factors.values()))
