"""The set-up rounds of an effect: who is in it, and the designs of its models."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from unpooled.causal.plan import AtePlan
from unpooled.design.expressions import Expression, call
from unpooled.design.factors import Categorical, Numeric
from unpooled.design.formulas import Variable
from unpooled.design.matrices import Design
from unpooled.design.values import Floats
from unpooled.errors import DataError, OverlapError, listing
from unpooled.models.flow import Flow, take_census
from unpooled.models.setup import Agreed, agree, design_of, fit_expression, moments_of, rare_level_notes
from unpooled.numerics.linalg import independent
from unpooled.queries.rounds import Analysis, Sample, ask, gather, together
from unpooled.queries.schema import CrossProducts

ARMS = ("control", "treated")


@dataclass(frozen=True)
class Arms:
    """Rows and the outcome's total, for controls and for the treated."""

    sizes: Floats
    totals: Floats

    @property
    def n(self) -> int:
        return round(float(self.sizes.sum()))


@dataclass(frozen=True)
class Cohort:
    """The models' designs are standardised and of full rank. `balance` has every level of each category."""

    plan: AtePlan
    sample: Sample
    outcome: Expression
    binary: bool
    arms: Arms
    propensity_design: Design
    outcome_design: Design
    balance: Design
    discrete: bool
    flow: Flow
    notes: list[str]


def assemble(plan: AtePlan, sample: Sample) -> Analysis[Cohort]:
    outcome = yield from fit_expression(sample, plan.response)
    levels = [Variable(str(plan.treatment), call("C", plan.treatment))] if plan.treated is not None else []
    flow, agreed, moments, treatment = yield from together(
        take_census(sample, plan.arm),
        agree(sample, plan.variables),
        moments_of(sample, outcome),
        agree(sample, levels),
    )
    for each in treatment.values():
        _check_levels(each.factor, plan.treated)
    for arm, size in zip(ARMS, flow.counts.used, strict=False):
        if not size:
            raise OverlapError(
                f"No {arm} rows are left, at any site. Check {str(plan.treatment)!r} and where."
            )
    if not moments.sd:
        raise DataError(
            f"The outcome {str(plan.outcome)!r} is the same in every row used. {' '.join(flow.notes)}"
        )

    formulas = list(dict.fromkeys([plan.propensity_terms, plan.outcome_terms]))
    arms, designs = yield from together(
        count_arms(sample, plan.arm, outcome),
        gather(_standardise(sample, design_of(terms, agreed)) for terms in formulas),
    )
    discrete = any(_is_discrete(agreed[variable]) for term in plan.propensity_terms for variable in term)
    notes = [*flow.notes, *rare_level_notes(agreed)]
    binary = not moments.varied
    return Cohort(
        plan, sample, outcome, binary, arms, designs[0], designs[-1], _balance(agreed), discrete, flow, notes
    )


def count_arms(sample: Sample, treatment: Expression, outcome: Expression) -> Analysis[Arms]:
    design = Design(((), (Numeric("treatment", treatment),), (Numeric("outcome", outcome),)))
    (n, treated, total), (_, _, treated_total), _ = yield from ask(CrossProducts(sample, design))
    return Arms(np.array([n - treated, treated]), np.array([total - treated_total, treated_total]))


def _check_levels(factor: Categorical, treated: str | None) -> None:
    if len(factor.levels) > 2:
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
    scales = np.where(indicator, 0.5, np.sqrt(variances))
    centres[0], scales[0] = 0, 1
    kept = tuple(np.flatnonzero(independent(products)).tolist())
    return Design(design.terms, tuple(centres.tolist()), tuple(scales.tolist()), kept)


def _is_discrete(agreed: Agreed) -> bool:
    return isinstance(agreed.factor, Categorical) or (
        agreed.moments is not None and not agreed.moments.varied
    )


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
