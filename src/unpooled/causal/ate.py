"""The treatment-effect analysis: set up, then federate or meta-analyse."""

from dataclasses import replace

from unpooled.causal import federated, meta
from unpooled.causal.cohort import assemble
from unpooled.causal.findings import Findings
from unpooled.causal.plan import AtePlan
from unpooled.models.fitting import quick_note
from unpooled.queries.rounds import Analysis
from unpooled.queries.scope import Scope
from unpooled.queries.scouting import scouted


def analyse(plan: AtePlan, scope: Scope) -> Analysis[Findings]:
    cohort = yield from assemble(plan, scope)
    if "neural" in (plan.weights, plan.outcome_model):
        cohort.notes.append("Networks are not cross-fitted, so the interval may be too narrow.")
    strategy = federated.analyse if plan.strategy == "federated" else meta.analyse
    if not plan.quick:
        return (yield from strategy(cohort))
    # Scouts skip the round that evaluates the models, and so fetch the effect's sums in that same round.
    scouts = [strategy(replace(cohort, candidate=each)) for each in ("membership", "density")]
    findings = yield from scouted(strategy(cohort), scouts)
    note = quick_note(findings.effect.last_step or 0.0, "the estimate")
    return replace(findings, notes=[*findings.notes, note])
