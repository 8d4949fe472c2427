"""The command for several randomised trials."""

from dataclasses import asdict, dataclass

from cyclopts import Parameter

from unpooled.cli.app import app
from unpooled.cli.data import Data, Files
from unpooled.cli.options import EffectMissing, Imputations, Seed
from unpooled.cli.output import Output, rounds


@Parameter(name="*")
@dataclass(frozen=True)
class TrialOptions:
    outcome: str
    """A number, or a binary column or expression."""
    treatment: str
    """The randomised arm."""
    covariates: str | None = None
    """Baseline covariates, as the right side of a formula."""
    method: str = "auto"
    """auto, meta-sw, meta-ivw, one-shot-sw, one-shot-ivw or gd."""
    site_effects: str | None = None
    """adjust or none. By default, auto and the meta-analyses adjust."""
    measure: str = "difference"
    """difference, ratio or odds-ratio."""
    treated: str | None = None
    """The treated level, unless the arm is 0/1, true/false or yes/no."""
    where: str | None = None
    """An eligibility condition."""
    missing: EffectMissing = None
    imputations: Imputations = None
    seed: Seed = None


@app.command(sort_key=2.1)
def trial_ate(*files: Files, options: TrialOptions, data: Data = Data(), output: Output = Output()) -> None:
    """Estimate the effect of a treatment that each site randomised."""
    with rounds():
        from unpooled.api.trials import trial_ate

        result = trial_ate(data.open(files), **asdict(options))
    output.show(result)
