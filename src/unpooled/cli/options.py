"""The groups of flags that stand for one Python option each, such as a Privacy."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from unpooled.cli.data import assignments
from unpooled.errors import InputError

if TYPE_CHECKING:
    from unpooled.estimation.privacy import Privacy
    from unpooled.learning.fedavg import FedAvg

Json = Annotated[bool, Parameter(name="--json", help="Print the result as JSON, and nothing else.")]
Seed = Annotated[int | None, Parameter(help="The seed of folds, imputations and solvers, but not of noise.")]


@Parameter(name="*", group="Sensitivity")
@dataclass(frozen=True)
class SensitivityOptions:
    sensitivity: bool = False
    """Run the sensitivity analyses. Any option below implies it."""
    leave_out: tuple[str, ...] = ()
    """A site to leave out. Repeat it for more. By default the ten largest, in turn."""
    trims: tuple[str, ...] = ()
    """Thresholds for trimming, as 0.01,0.05."""
    negative_controls: tuple[str, ...] = ()
    """An outcome that the treatment can't affect. Repeat it for more."""
    outcome_range: tuple[float, float] | None = None
    """The lowest and highest that a missing outcome could be."""
    external_bias: float | None = None
    """How far external controls' outcomes may be off."""

    def asked(self) -> dict[str, Any] | bool:
        from unpooled.formula.values import read_number

        given = {
            name: each
            for name, each in asdict(self).items()
            if name != "sensitivity" and each not in (None, ())
        }
        if self.trims:
            given["trims"] = [*map(read_number, ",".join(self.trims).split(","))]
        return {
            "sites" if name == "leave_out" else name: each for name, each in given.items()
        } or self.sensitivity


@Parameter(name="*", group="Differential privacy")
@dataclass(frozen=True)
class PrivacyOptions:
    epsilon: float | None = None
    """Make the whole analysis differentially private, with this epsilon."""
    delta: float | None = None
    """The guarantee's delta. By default 1e-6."""
    bounds: tuple[str, ...] = ()
    """A number's public range, as age=18,100. Repeat it for more columns."""
    levels: tuple[str, ...] = ()
    """A category's public levels, as sex=F,M. Repeat it for more columns."""
    privacy_model: str | None = None
    """distributed (the default), central or local."""
    unit: str | None = None
    """row (the default), a column of patients' identifiers, or SITE."""
    rows_per_unit: int | None = None
    """How many rows' weight one unit may have."""
    honest: int | None = None
    """The fewest sites whose noise must suffice."""

    def privacy(self) -> "Privacy | None":
        from unpooled.estimation.privacy import Privacy

        given: dict[str, Any] = {
            name.removeprefix("privacy_"): each
            for name, each in asdict(self).items()
            if each not in (None, ())
        }
        if given and self.epsilon is None:
            raise InputError(
                "Privacy's options need --epsilon. Without it, the analysis would run in the clear."
            )
        given |= {
            name: assignments(f"--{name}", given[name]) for name in ("bounds", "levels") if name in given
        }
        return Privacy(**given) if given else None


@Parameter(name="*", group="Federated averaging")
@dataclass(frozen=True)
class SolverOptions:
    solver: Literal["fedavg"] | None = None
    """Train by federated averaging. Any option below implies it."""
    rounds: int | None = None
    """The most rounds of training."""
    participation: float | None = None
    """The share of sites that take part in a round."""
    local_steps: int | None = None
    """Steps of SGD at each site in a round."""
    batch_size: int | None = None
    """Rows in each local step."""
    client_lr: float | None = None
    """The sites' rate of learning."""
    server_optimizer: str | None = None
    """nadam (the default), adam or sgd."""
    server_lr: float | None = None
    """The server's rate of learning."""
    l2: float | None = None
    """A penalty on the standardised weights."""
    clip: float | Literal["adaptive"] | None = None
    """The longest update, or adaptive."""
    dropout: float | None = None
    """The simulated chance that a site drops out of a round."""

    def fedavg(self) -> "FedAvg | None":
        from unpooled.learning.fedavg import FedAvg

        given = {name: each for name, each in asdict(self).items() if each is not None}
        return FedAvg(**{name: given[name] for name in given if name != "solver"}) if given else None


@Parameter(name="*")
@dataclass(frozen=True)
class TrainOptions:
    formula: str
    """Such as "died ~ age + bmi"."""
    family: Literal["binomial", "gaussian", "poisson"] = "binomial"
    """binomial, gaussian or poisson."""
    hidden: tuple[int, ...] = ()
    """A hidden layer's width, for a network. Repeat it for more layers."""
    events: str | None = None
    """A column of codes in order of time, for a recurrent network."""
    where: str | None = None
    """An eligibility condition. SITE is the site's name."""
    seed: Seed = None
