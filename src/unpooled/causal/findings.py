"""What a treatment-effect analysis finds."""

from dataclasses import dataclass, field

from unpooled.causal.cohort import Cohort
from unpooled.causal.effects import Effect
from unpooled.causal.fits import Crossed
from unpooled.causal.groups import Roster
from unpooled.causal.overlap import Support
from unpooled.design.values import Floats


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
class Chosen:
    """The models behind the headline, whether they are `adjusted` for site, and any that widened it."""

    roster: Roster
    models: Crossed
    adjusted: bool = False
    rival: Crossed = ()


@dataclass(frozen=True)
class Contrasts:
    """Several effects with their joint covariance. `sizes` counts the rows behind each, if it may be told."""

    effects: dict[str, Effect]
    covariance: Floats
    sizes: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Fragility:
    """Sensitivity analyses. A text in place of an effect says why there is none.

    `recorded` is the effect on having an outcome, and `bounds` those with missing outcomes at their extremes.
    """

    without: dict[str, Effect | str] = field(default_factory=dict)
    trimmed: dict[float, tuple[Effect, int] | str] = field(default_factory=dict)
    controls: dict[str, Effect | str] = field(default_factory=dict)
    recorded: Effect | str | None = None
    bounds: tuple[Effect | str, ...] = ()
    external_share: float | None = None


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
    chosen: Chosen | None = None
    subgroups: dict[str, Contrasts] = field(default_factory=dict)
    projection: Contrasts | None = None
    fragility: Fragility | None = None
