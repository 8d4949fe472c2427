"""What an analysis of a treatment's effect finds."""

from dataclasses import dataclass, field
from typing import Protocol

from unpooled.effects.contrasts import Effect
from unpooled.effects.overlap import Support
from unpooled.effects.prepared import Prepared
from unpooled.engine.rounds import Analysis
from unpooled.estimation.attrition import Attrition
from unpooled.estimation.estimates import Estimates, HasEstimates
from unpooled.estimation.pooling import Heterogeneity
from unpooled.formula.matrices import Design


@dataclass(frozen=True)
class SiteEffects(HasEstimates):
    """The result of the test for site effects, and the choice of estimate that `reason` explains.

    `status` is "passed", "rejected", "untestable" or "not tested". `external` is the covariate-adjusted
    difference of external from internal controls, with its standard error.
    """

    status: str
    reason: str
    use_adjusted: bool = False
    p_value: float | None = None
    unadjusted: Effect | None = None
    adjusted: Effect | None = None
    external: tuple[float, float] | None = None


@dataclass(frozen=True)
class Subgroups(HasEstimates):
    """The `contrasts` in each level that has them, named by arm and level, and the levels' `sizes`.

    The test of interaction uses `unwidened`: their covariance before widening for the site-adjusted estimate.
    """

    contrasts: Estimates
    unwidened: Estimates
    sizes: dict[str, int]


class Comparison(Protocol):
    """A prepared analysis with fitted models, which compares the arms. Each kind of outcome has its own."""

    def effect(self) -> Analysis[Effect]: ...

    def by_subgroup(self, levels: Design) -> Analysis[Subgroups]:
        """The effect in each of the indicators' `levels`, but for those with too few rows or events."""


@dataclass(frozen=True)
class SensitivityFindings(HasEstimates):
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
class Findings(HasEstimates):
    """The effect, and whatever else the analysis's strategy and options add to it.

    `comparisons` has the one behind the effect, then the site-adjusted one if that widened its interval.
    `weights` names the method of the federation weights. A meta-analysis has `local_effects`.
    """

    prepared: Prepared
    effect: Effect
    notes: list[str]
    comparisons: list[Comparison] = field(default_factory=list)
    support: Support | None = None
    weights: str = ""
    site_effects: SiteEffects | None = None
    local_effects: dict[str, Effect] = field(default_factory=dict)
    heterogeneity: Heterogeneity | None = None
    subgroups: dict[str, Subgroups] = field(default_factory=dict)
    projection: Estimates | None = None
    sensitivity: SensitivityFindings | None = None

    @property
    def attrition(self) -> Attrition:
        return self.prepared.attrition
