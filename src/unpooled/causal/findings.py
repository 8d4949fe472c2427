"""What a treatment-effect analysis finds."""

from dataclasses import dataclass

from unpooled.causal.cohort import Cohort
from unpooled.causal.effects import Effect
from unpooled.causal.overlap import Support


@dataclass(frozen=True)
class SiteEffects:
    """`status` is "passed", "rejected", "untestable" or "not tested". `reason` explains the choice."""

    status: str
    reason: str
    use_adjusted: bool = False
    p_value: float | None = None
    unadjusted: Effect | None = None
    adjusted: Effect | None = None
    external: tuple[float, float] | None = None


@dataclass(frozen=True)
class Heterogeneity:
    """Cochran's Q with its p-value, I squared, and DerSimonian and Laird's between-site variance."""

    q: float
    p_value: float
    i_squared: float
    tau_squared: float


@dataclass(frozen=True)
class Findings:
    cohort: Cohort
    effect: Effect
    support: Support
    weights: str
    site_effects: SiteEffects
    notes: list[str]
    local_effects: dict[str, Effect] | None = None
    heterogeneity: Heterogeneity | None = None
