"""The set-up rounds of an effect: who is in it, and the designs of its models."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from unpooled.effects.complete_cases import check_complete_cases
from unpooled.effects.plan import WHOLE_SITE, EffectPlan, filled, present
from unpooled.engine.rounds import Analysis, Fold, RowFilter, ask, together
from unpooled.errors import DataError, InputError, OverlapError, PolicyError, listing
from unpooled.estimation.attrition import Attrition, count_rows
from unpooled.estimation.binary_outcomes import check_coding
from unpooled.estimation.setup import (
    EncodedTerm,
    design_notes,
    design_of,
    encode_terms,
    fit_expression,
    moments_of,
)
from unpooled.formula.expressions import Expression, call
from unpooled.formula.factors import RARE, Categorical, Factor, Numeric, is_site
from unpooled.formula.formulas import Variable, variables_in
from unpooled.formula.matrices import Design
from unpooled.formula.values import Floats, Mask
from unpooled.numerics.linalg import independent
from unpooled.numerics.newton import CHECKED, GUESSED, Stopping
from unpooled.numerics.steps import gather
from unpooled.queries.scope import Scope
from unpooled.queries.setup import CrossProducts, Moments

P = TypeVar("P", bound=EffectPlan)

MAX_ARMS = 10
# This many sites, each with one arm, are taken for a cluster trial.
_CLUSTER_TRIAL_SITES = 6
_INDICATOR_SCALE = 0.5


@dataclass(frozen=True)
class Prepared:
    """A prepared analysis: its rows, its outcome, and its models' designs, standardised and of full rank.

    `moments` are the outcome's, and `arms` counts each arm's rows. `balance` has every level of each
    covariate, and so has each design in `subgroups`. If some rows lack the outcome, the rest are `observed`.
    In quick mode, each copy that runs ahead (a scout) has one `candidate` method for the federation weights.
    """

    plan: EffectPlan
    row_filter: RowFilter
    roster: tuple[str, ...]
    outcome: Expression
    moments: Moments
    arms: Floats
    propensity_design: Design
    outcome_design: Design
    balance: Design
    discrete: bool
    attrition: Attrition
    notes: list[str]
    candidate: str | None = None
    observed: Expression | None = None
    subgroups: tuple[Design, ...] = ()
    modifiers: Design | None = None

    @property
    def n(self) -> int:
        return round(float(self.arms.sum()))

    @property
    def binary(self) -> bool:
        return not self.moments.varied

    @property
    def has_target_site(self) -> bool:
        return bool(self.attrition.counts.armless)

    @property
    def cluster(self) -> Expression | None:
        """The plan's clusters, or else the sites if it seems that they were assigned to arms."""
        plan, counts = self.plan, self.attrition.counts
        assigned = not counts.within and counts.sites >= _CLUSTER_TRIAL_SITES
        return plan.cluster or (
            WHOLE_SITE if assigned and plan.site_effects == "test" and not plan.quick else None
        )

    def against_rest(self, arm: int) -> "Prepared":
        """The same rows in two arms: this one as the treated, and all others as controls."""
        plan, size = dataclasses.replace(self.plan, against_rest=arm), self.arms[arm]
        return dataclasses.replace(self, plan=plan, arms=np.array([self.arms.sum() - size, size]))

    def training(self, fold: Fold | None) -> "Prepared":
        """The analysis on the rows outside a fold, which fit that fold's models."""
        if fold is None:
            return self
        row_filter = replace(self.row_filter, fold=replace(fold, held=False))
        return dataclasses.replace(self, row_filter=row_filter, arms=self.arms * (1 - 1 / fold.count))

    def without_columns(self, names: frozenset[str]) -> "Prepared":
        """The analysis as sites' own models see it: without the propensity terms that read these columns."""
        design = self.propensity_design.without(names)
        if design.terms == self.propensity_design.terms:
            return self
        categories = any(isinstance(factor, Categorical) for term in design.terms for factor in term)
        return dataclasses.replace(
            self, propensity_design=design, discrete=categories or bool(indicators(design).any())
        )

    def with_outcome(self, outcome: Expression, moments: Moments) -> "Prepared":
        observed = present(outcome) if moments.n < self.attrition.n else None
        outcome = outcome if observed is None else filled(outcome)
        return dataclasses.replace(self, outcome=outcome, moments=moments, observed=observed)

    def stopping(self, usual: Stopping) -> Stopping:
        return GUESSED if self.candidate else CHECKED if self.plan.quick else usual


def with_levels(plan: P, row_filter: RowFilter) -> Analysis[P]:
    """A plan that names its control needs the treatment's other levels first, to number the arms."""
    if plan.control is None:
        return plan
    levels = yield from _levels_of(plan, row_filter)
    if RARE in levels:
        raise PolicyError(
            f"Some level of the treatment {str(plan.treatment)!r} is too rare for any site to name, under "
            "the rule min_cell. Keep the arms that you compare with where."
        )
    if not 2 <= len(levels) <= MAX_ARMS or plan.control not in levels:
        raise DataError(
            f"The treatment {str(plan.treatment)!r} must have 2 to {MAX_ARMS} levels, one "
            f"of them {plan.control!r}, but has {listing(levels)}. Choose among them with where."
        )
    if taken := {"site", "arm"} & {*levels}:
        raise DataError(f"An arm can't be called {listing(taken)}. Give it another name with recodes.")
    return dataclasses.replace(
        plan, levels=(plan.control, *(each for each in levels if each != plan.control))
    )


def check_treatment(plan: EffectPlan, row_filter: RowFilter) -> Analysis[None]:
    """A treatment with a named level must have one other. Each site checks a plain 0/1 one for itself."""
    if plan.treated is None:
        return
    levels, name = (yield from _levels_of(plan, row_filter)), str(plan.treatment)
    if len({*levels} - {RARE} if plan.quick else levels) > 2:
        raise DataError(
            f"The treatment {name!r} must be binary, but has the levels {listing(levels)}. Keep two levels "
            "with where, declare unknown values with missing_codes, or name the control in place of treated."
        )
    if not {plan.treated, RARE} & {*levels}:
        raise DataError(f"The treatment {name!r} has no level {plan.treated!r}, only {listing(levels)}.")


def _levels_of(plan: EffectPlan, row_filter: RowFilter) -> Analysis[tuple[str, ...]]:
    variable = Variable(str(plan.treatment), call("C", plan.treatment))
    factor = (yield from encode_terms(row_filter, [variable], plan.quick))[variable].factor
    assert isinstance(factor, Categorical)
    return factor.levels


def assemble(plan: EffectPlan, scope: Scope) -> Analysis[Prepared]:
    """Run the set-up rounds: count the rows, agree the terms, and build the designs.

    Trials fit by least squares, which drops an empty level as aliased and needs no scaled columns.
    """
    row_filter, quick = scope.row_filter, plan.quick or plan.randomised
    outcomes = yield from gather(
        fit_expression(row_filter, each) for each in (plan.response, *plan.negative_controls)
    )
    if plan.target is not None and plan.target not in scope.roster:
        raise InputError(f"There is no site {plan.target!r} to be the target, only {listing(scope.roster)}.")
    attrition, agreed, described, summaries = yield from together(
        count_rows(row_filter, plan.recorded_arm),
        encode_terms(row_filter, plan.variables, quick),
        encode_terms(row_filter, dict.fromkeys([*plan.subgroup_categories, *variables_in(plan.modifiers)])),
        gather(moments_of(row_filter, each) for each in outcomes),
    )
    _check_rows(plan, row_filter, attrition, summaries[0])
    yield from gather(
        check_coding(row_filter, *each, attrition.counts.min_cell)
        for each in zip(outcomes, summaries, strict=True)
    )
    notes = [*attrition.notes]
    designs = [
        design_of(terms, agreed) for terms in dict.fromkeys([plan.propensity_terms, plan.outcome_terms])
    ]
    if not plan.randomised:
        notes += design_notes(agreed)
        if attrition.counts.within and any(
            each.merges_sites or _is_merged_site(each.factor) for each in agreed.values()
        ):
            # The covariate can't tell those sites apart, so terms that stay at the sites do it.
            plan = dataclasses.replace(plan, site_effects="adjust")
    if plan.quick:
        designs = [_roughly_standardised(design, agreed) for design in designs]
    elif not plan.randomised:
        designs = yield from gather(_standardise(row_filter, design) for design in designs)
    if plan.joined:
        notes.append(
            f"{listing(plan.joined)} joined the covariates, for the headline too, which needs its values."
        )
    return Prepared(
        plan=plan,
        row_filter=row_filter,
        roster=scope.roster,
        outcome=outcomes[0],
        moments=summaries[0],
        arms=attrition.counts.arms,
        propensity_design=designs[0],
        outcome_design=designs[-1],
        balance=_balance(agreed),
        discrete=any(agreed[variable].is_discrete for term in plan.propensity_terms for variable in term),
        attrition=attrition,
        notes=notes,
        subgroups=tuple(design_of(((each,),), described) for each in plan.subgroup_categories),
        modifiers=design_of(plan.modifiers, described) if plan.modifiers[1:] else None,
    ).with_outcome(outcomes[0], summaries[0])


def _check_rows(plan: EffectPlan, row_filter: RowFilter, attrition: Attrition, outcome: Moments) -> None:
    for arm in np.flatnonzero(attrition.counts.arms == 0):
        raise OverlapError(
            f"No {plan.arm_labels[arm]} rows are left, at any site. Check {str(plan.treatment)!r} and where."
        )
    if plan.has_mean and not outcome.sd:
        raise DataError(
            " ".join([f"The outcome {str(plan.outcome)!r} is the same in every row used.", *attrition.notes])
        )
    if plan.missing is None:
        check_complete_cases(
            attrition, row_filter, plan.arm_labels, None if plan.randomised else plan.outcome
        )


def _is_merged_site(factor: Factor) -> bool:
    return is_site(factor) and RARE in factor.levels


def _standardise(row_filter: RowFilter, design: Design) -> Analysis[Design]:
    """Centre and scale each column, so that one ridge suits them all, and drop the aliased ones."""
    products = yield from ask(CrossProducts(row_filter, design))
    means = products[0] / products[0, 0]
    variances = np.maximum(np.diag(products) / products[0, 0] - means**2, 0)
    centres = np.array(design.centres) + means
    # Scaled by its own tiny SD, a rare indicator would escape the ridge.
    indicator = np.isclose(variances, centres * (1 - centres), rtol=1e-9, atol=0) | (variances == 0)
    scales = np.where(indicator, _INDICATOR_SCALE, np.sqrt(variances))
    centres[0], scales[0] = 0, 1
    kept = tuple(np.flatnonzero(independent(products)).tolist())
    return Design(design.terms, tuple(centres.tolist()), tuple(scales.tolist()), kept)


def _roughly_standardised(design: Design, agreed: Mapping[Variable, EncodedTerm]) -> Design:
    """Scales from the moments in hand, which saves a round."""
    deviations = {
        each.factor: each.moments.sd for each in agreed.values() if each.moments and each.moments.varied
    }
    scales = [
        math.prod(deviations.get(factor) or _INDICATOR_SCALE for factor in term)
        for term in design.terms
        for _ in range(Design((term,)).width)
    ]
    return replace(design, scales=tuple(map(float, scales)), kept=tuple(range(design.width)))


def indicators(design: Design) -> Mask:
    """Which columns of a standardised design were 0/1 indicators."""
    return np.asarray(np.array(design.scales)[list(design.kept or ())] == _INDICATOR_SCALE)


def _balance(agreed: Mapping[Variable, EncodedTerm]) -> Design:
    """The balance table's columns: a spline as the number behind it, and a category with all its levels."""
    factors: dict[str, Categorical | Numeric] = {}
    for variable, each in agreed.items():
        if isinstance(each.factor, Categorical):
            factors[variable.label] = replace(each.factor, reference=None)
        else:
            label = str(variable.expression) if variable.basis else variable.label
            factors[label] = Numeric(label, each.factor.expression)
    return Design(tuple((factor,) for factor in factors.values()))
