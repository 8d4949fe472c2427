"""The commands for times to an event."""

from dataclasses import dataclass
from typing import Annotated, Any

from cyclopts import Parameter

from unpooled.cli.app import app
from unpooled.cli.data import Data, Files
from unpooled.cli.options import EffectMissing, Imputations, Missing, Seed
from unpooled.cli.output import Output, rounds
from unpooled.errors import InputError

By = Annotated[tuple[str, ...], Parameter(help="A column of groups, or several to cross, as a,b.")]
Strata = Annotated[
    tuple[str, ...], Parameter(help="Columns of strata, as a,b. SITE among them needs no grid.")
]
Cluster = Annotated[str | None, Parameter(help="The column of clusters, for cluster-robust errors.")]


@Parameter(name="*")
@dataclass(frozen=True)
class TimeOptions:
    time: str
    """The time of the event, or of the end of follow-up."""
    event: str
    """A binary column, or a condition such as "I(status == 2)"."""
    where: str | None = None
    """An eligibility condition. SITE is the site's name."""
    grid: str | None = None
    """The most intervals, as 20, or times to report, as 30,90,365. For one time, write 365,"""

    def arguments(self) -> dict[str, Any]:
        grid: object = self.grid
        if self.grid is not None:
            try:
                grid = [*map(float, self.grid.rstrip(",").split(","))] if "," in self.grid else int(self.grid)
            except ValueError:
                raise InputError(
                    f"--grid takes a whole number, or times with commas, not {grid!r}."
                ) from None
        return vars(self) | {"grid": grid}


@Parameter(name="*")
@dataclass(frozen=True)
class FollowUpOptions(TimeOptions):
    entry: str | None = None
    """The time at which a row comes under observation, if not 0."""


@Parameter(name="*")
@dataclass(frozen=True)
class WeightingOptions:
    treatment: str
    """A binary column or expression."""
    covariates: str | None = None
    """The right side of a formula, such as "age + sex"."""
    propensity_covariates: str | None = None
    """Other covariates for the propensity."""
    horizon: float | None = None
    """The time at which to compare risks and restricted mean survival."""
    treated: str | None = None
    """The treated level, unless the treatment is 0/1, true/false or yes/no."""
    estimand: str = "ate"
    """ate, att, atc or overlap. For external controls, att."""
    weights: str = "auto"
    """auto, membership, quadratic, density, mixture or shared."""
    propensity_model: str = "auto"
    """auto, logistic or probit."""
    site_effects: str = "test"
    """test, none or adjust."""
    propensity: float | str | None = None
    """The known chance of treatment: a number or a column."""
    trim: float | None = None
    """Leave out rows whose propensity is within this of 0 or 1."""
    cluster: Cluster = None
    censoring: str | None = None
    """The covariates of weights for censoring, as the right side of a formula."""
    missing: EffectMissing = None
    imputations: Imputations = None
    seed: Seed = None


def _columns(given: tuple[str, ...]) -> list[str]:
    """Commas part plain names. Where there are brackets or quotes, they may belong to one expression."""
    return [name.strip() for each in given for name in ([each] if {*each} & {*"([`'\""} else each.split(","))]


@app.command(sort_key=3.01)
def cox(
    *files: Files,
    covariates: Annotated[str, Parameter(alias="--formula", help='A formula\'s right side, as "age + sex".')],
    times: FollowUpOptions,
    strata: Strata = (),
    ties: Annotated[str, Parameter(help="efron or breslow.")] = "efron",
    weights: Annotated[str | None, Parameter(help="A column or an expression of weights.")] = None,
    cov: Annotated[str | None, Parameter(help="model or robust, which is the default with weights.")] = None,
    cluster: Cluster = None,
    missing: Missing = "drop",
    imputations: Imputations = None,
    seed: Seed = None,
    data: Data = Data(),
    output: Output = Output(),
) -> None:
    """Fit the Cox model that the pooled rows would give."""
    with rounds():
        from unpooled.api.cox import cox

        options: dict[str, Any] = {"ties": ties, "weights": weights, "cov": cov, "cluster": cluster}
        options |= {"missing": missing, "imputations": imputations, "seed": seed}
        result = cox(data.open(files), covariates, strata=_columns(strata), **options, **times.arguments())
    output.show(result)


@app.command(sort_key=3.02)
def kaplan_meier(
    *files: Files, times: FollowUpOptions, by: By = (), data: Data = Data(), output: Output = Output()
) -> None:
    """Estimate survival curves."""
    with rounds():
        from unpooled.api.curves import kaplan_meier

        result = kaplan_meier(data.open(files), by=_columns(by), **times.arguments())
    output.show(result)


@app.command(sort_key=3.03)
def cumulative_incidence(
    *files: Files,
    times: FollowUpOptions,
    competing: Annotated[str, Parameter(help="The event that can forestall it: a column or a condition.")],
    by: By = (),
    data: Data = Data(),
    output: Output = Output(),
) -> None:
    """Estimate an event's risk over time, under competing risks."""
    with rounds():
        from unpooled.api.curves import cumulative_incidence

        result = cumulative_incidence(
            data.open(files), competing=competing, by=_columns(by), **times.arguments()
        )
    output.show(result)


@app.command(sort_key=3.04)
def log_rank(
    *files: Files,
    times: FollowUpOptions,
    by: By,
    strata: Strata = (),
    data: Data = Data(),
    output: Output = Output(),
) -> None:
    """Test whether groups differ in survival."""
    with rounds():
        from unpooled.api.curves import log_rank

        result = log_rank(data.open(files), by=_columns(by), strata=_columns(strata), **times.arguments())
    output.show(result)


@app.command(sort_key=2.5)
def survival_effect(
    *files: Files,
    times: TimeOptions,
    options: WeightingOptions,
    data: Data = Data(),
    output: Output = Output(),
) -> None:
    """Estimate a treatment's effect on the time to an event."""
    with rounds():
        from unpooled.api.survival_effect import survival_effect

        result = survival_effect(data.open(files), **times.arguments(), **vars(options))
    output.show(result)
