"""The one pipeline of every effect: set up, compare the arms, and then look at subgroups and sensitivity.

A kind of effect is a plan that says how to `compare`.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from unpooled.effects import federated, meta, private, sensitivity
from unpooled.effects.complete_cases import heavy_loss
from unpooled.effects.findings import Findings
from unpooled.effects.fits import fit_folds
from unpooled.effects.groups import choose_groups
from unpooled.effects.means import WeightedMeans, projection
from unpooled.effects.overlap import Support, check_overlap
from unpooled.effects.plan import EffectPlan
from unpooled.effects.prepared import Prepared, assemble, check_treatment, with_levels
from unpooled.effects.subgroups import subgroups
from unpooled.engine.look_ahead import with_look_ahead
from unpooled.engine.rounds import Analysis, done, together
from unpooled.estimation.attrition import Attrition
from unpooled.estimation.fitting import quick_note
from unpooled.formula.formulas import written
from unpooled.numerics.steps import gather
from unpooled.queries.scope import Scope


@dataclass(kw_only=True)
class Pipeline(EffectPlan):
    def compare(self, scope: Scope) -> Analysis[Findings]:
        """The main estimate, with the comparisons behind it."""
        raise NotImplementedError

    def analyse(self, scope: Scope) -> Analysis[Any]:
        plan = yield from with_levels(self, scope.row_filter)
        # Under a policy, a named treatment's levels may take a second round to confirm. Nothing waits for it.
        _, findings = yield from together(check_treatment(plan, scope.row_filter), plan.compare(scope))
        return findings

    def pool(self, found: Sequence[Any]) -> Any:
        """Pool the imputations, each of which makes its own choice about adjusting for site.

        The diagnostics shown are those of an imputation that made the commonest choice.
        """
        choices = [
            each.site_effects and (each.site_effects.status, each.site_effects.use_adjusted) for each in found
        ]
        commonest, count = Counter(choices).most_common(1)[0]
        typical = found[choices.index(commonest)]
        pooled = super().pool([typical, *(each for each in found if each is not typical)])
        if len({choice[1] for choice in choices if choice}) < 2:
            return pooled
        note = (
            f"The site test's finding held in {count} of {len(found)} imputations. Each one's choice is "
            "pooled."
        )
        return replace(pooled, notes=[*pooled.notes, note])


def with_secondary_analyses(headline: Analysis[Findings]) -> Analysis[Findings]:
    """Add the subgroups, the projection and the sensitivity analyses that the plan asks for."""
    findings: Findings = yield from headline
    prepared, comparisons = replace(findings.prepared, notes=[]), findings.comparisons
    plan, means = prepared.plan, [each for each in comparisons if isinstance(each, WeightedMeans)]
    groups, projected, sensitivities = yield from together(
        gather(subgroups(prepared, comparisons, levels) for levels in prepared.subgroups),
        projection(means, prepared.modifiers) if prepared.modifiers else done(None),
        sensitivity.analyse(findings, means, plan.sensitivity) if plan.sensitivity else done(None),
    )
    return replace(
        findings,
        subgroups={variable.label: found for variable, found in zip(plan.subgroups, groups, strict=True)},
        projection=projected,
        sensitivity=sensitivities,
        notes=[*findings.notes, *prepared.notes],
    )


@dataclass(kw_only=True)
class MeanPlan(Pipeline):
    """The effect on a mean or a risk, in observational data."""

    @property
    def scope(self) -> Scope:
        return self.weighted_scope(
            f"The effect of {self.treatment} on {self.outcome}, with the models {self.propensity_formula} "
            f"and {self.outcome} ~ {written(self.outcome_terms)}"
        )

    def analyse(self, scope: Scope) -> Analysis[Any]:
        return private.analyse(self, scope) if self.privacy else super().analyse(scope)

    def compare(self, scope: Scope) -> Analysis[Findings]:
        prepared = yield from assemble(self, scope)
        strategy = federated.analyse if self.strategy == "federated" else meta.analyse
        if self.quick:
            # Scouts skip the round that evaluates the models, so they fetch the effect's sums in it.
            look_aheads = [strategy(replace(prepared, candidate=each)) for each in ("membership", "density")]
            findings: Findings = yield from with_look_ahead(strategy(prepared), look_aheads)
            note = quick_note(findings.effect.last_step or 0.0, "the estimate")
            return replace(findings, notes=[*findings.notes, note])
        findings, without = yield from together(
            with_secondary_analyses(strategy(prepared)),
            sensitivity.leave_out(prepared, self.sensitivity) if self.sensitivity else done({}),
        )
        found: Findings = findings
        return replace(found, sensitivity=found.sensitivity and replace(found.sensitivity, without=without))


@dataclass(frozen=True)
class OverlapFindings:
    prepared: Prepared
    support: Support
    weights: str
    notes: list[str]

    @property
    def attrition(self) -> Attrition:
        return self.prepared.attrition


@dataclass(kw_only=True)
class OverlapPlan(Pipeline):
    """Overlap and balance alone. A lack of overlap is a finding here, and no error."""

    def __post_init__(self) -> None:
        self.outcome_covariates, self.site_effects, self.missing = ((),), "none", "drop"
        super().__post_init__()

    @property
    def is_blind(self) -> bool:
        return True

    @property
    def scope(self) -> Scope:
        return self.weighted_scope(
            f"Overlap and balance, with no outcome, under the model {self.propensity_formula}"
        )

    def compare(self, scope: Scope) -> Analysis[Any]:
        prepared = yield from assemble(self, scope)
        roster = choose_groups(prepared)
        folds = yield from fit_folds(prepared, roster)
        models, local = [each.main for each in folds], [each.local for each in folds]
        support = yield from check_overlap(prepared, models, roster, local, refuse=False)
        notes = [*prepared.notes, *support.failures, *support.notes]
        if loss := heavy_loss(prepared.attrition, prepared.row_filter, self.arm_labels):
            notes.append(
                f"{loss} These checks are of the rest, and an effect will need a choice of missing=."
            )
        return OverlapFindings(prepared, support, folds[0].weights, notes)
