"""The treatment-effect analysis: set up, federate or meta-analyse, and then look closer."""

from dataclasses import replace

from unpooled.causal import federated, fragility, meta, modifiers
from unpooled.causal.cohort import Cohort, assemble
from unpooled.causal.findings import Findings
from unpooled.causal.fits import fit_folds
from unpooled.causal.groups import choose_groups
from unpooled.causal.overlap import Support, check_overlap
from unpooled.causal.plan import AtePlan
from unpooled.models.fitting import quick_note
from unpooled.queries.rounds import Analysis, done, gather, together
from unpooled.queries.scope import Scope
from unpooled.queries.scouting import scouted


def analyse(plan: AtePlan, scope: Scope) -> Analysis[Findings]:
    cohort = yield from assemble(plan, scope)
    strategy = federated.analyse if plan.strategy == "federated" else meta.analyse
    if plan.quick:
        # Scouts skip the round that evaluates the models, and so fetch the effect's sums in that same round.
        scouts = [strategy(replace(cohort, candidate=each)) for each in ("membership", "density")]
        findings = yield from scouted(strategy(cohort), scouts)
        note = quick_note(findings.effect.last_step or 0.0, "the estimate")
        return replace(findings, notes=[*findings.notes, note])
    findings, without = yield from together(
        _looking_closer(strategy(cohort)),
        fragility.leave_out(cohort, plan.probes) if plan.probes else done({}),
    )
    found: Findings = findings
    return replace(found, fragility=found.fragility and replace(found.fragility, without=without))


def _looking_closer(headline: Analysis[Findings]) -> Analysis[Findings]:
    findings = yield from headline
    cohort, chosen = replace(findings.cohort, notes=[]), findings.chosen
    if chosen is None:
        return findings
    plan = cohort.plan
    groups, projection, fragile = yield from together(
        gather(
            modifiers.subgroups(cohort, chosen, design) for design in cohort.lenses[: len(plan.subgroups)]
        ),
        modifiers.projection(cohort, chosen, cohort.lenses[-1]) if plan.modifiers else done(None),
        fragility.probe(findings, plan.probes) if plan.probes else done(None),
    )
    subgroups = {variable.label: found for variable, found in zip(plan.subgroups, groups, strict=True)}
    return replace(
        findings,
        subgroups=subgroups,
        projection=projection,
        fragility=fragile,
        notes=[*findings.notes, *cohort.notes],
    )


def survey(plan: AtePlan, scope: Scope) -> Analysis[tuple[Cohort, Support, str]]:
    """Overlap and balance alone, with the weights' method.

    A lack of overlap is a finding here, not an error.
    """
    cohort = yield from assemble(plan, scope)
    roster = choose_groups(cohort)
    folds = yield from fit_folds(cohort, roster)
    support = yield from check_overlap(
        cohort, [each.main for each in folds], roster, [each.local for each in folds], refuse=False
    )
    return cohort, support, folds[0].weights
