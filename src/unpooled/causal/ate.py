"""The treatment-effect analysis: set up, then federate or meta-analyse."""

from unpooled.causal import federated, meta
from unpooled.causal.cohort import assemble
from unpooled.causal.findings import Findings
from unpooled.causal.plan import AtePlan
from unpooled.queries.rounds import Analysis, Sample


def analyse(plan: AtePlan, sample: Sample) -> Analysis[Findings]:
    cohort = yield from assemble(plan, sample)
    return (yield from (federated.analyse if plan.strategy == "federated" else meta.analyse)(cohort))
