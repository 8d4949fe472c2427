"""The commands and their options. Each imports what it needs when it runs, which keeps --help quick."""

import os
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import App, Parameter, validators

from unpooled.cli import network, site
from unpooled.cli.output import emit, rounds, status
from unpooled.errors import InputError

if TYPE_CHECKING:
    from unpooled.api.federation import Federation

app = App(
    name="unpooled",
    help="The pooled-data answer for multi-site health studies, while the rows stay home.",
    help_format="plaintext",
    default_parameter=Parameter(negative=()),
)
app.command(network.app)
app.command(site.app)
Json = Annotated[bool, Parameter(name="--json", help="Print the result as JSON, and nothing else.")]
Quick = Annotated[bool, Parameter(help="Stop at three rounds, and say how far from converged that is.")]
Files = Annotated[Path, Parameter(help="CSV or Parquet files: a site each, unless --site is given.")]


@Parameter(name="*")
@dataclass(frozen=True)
class Data:
    site: str | None = None
    """The column that names each row's site."""
    missing_codes: tuple[str, ...] = ()
    """Values that mean missing, as COLUMN=0,9. Repeat it for more columns."""
    policy: bool = False
    """Rehearse a deployment: apply the default site policy."""
    federation: Path | None = None
    """A federation.toml that names real sites, in place of files."""
    fresh: bool = False
    """With --federation: start again, and resume no earlier run."""

    def open(self, files: tuple[Path, ...]) -> "Federation":
        from unpooled.api.federation import Federation, connect
        from unpooled.site.policy import Policy

        if self.federation is not None:
            if files or self.site or self.missing_codes or self.policy:
                raise InputError("With --federation, each site sets its own file, missing codes and policy.")
            return connect(self.federation, fresh=self.fresh)
        if not files:
            raise InputError("Name at least one file, or a federation.toml with --federation.")
        codes: dict[str, list[str]] = {}
        for entry in self.missing_codes:
            column, equals, values = entry.partition("=")
            if not equals:
                raise InputError(f"--missing-codes takes COLUMN=VALUE,VALUE, not {entry!r}.")
            codes.setdefault(column.strip(), []).extend(values.split(","))
        return Federation.from_files(
            files, self.site, missing_codes=codes, policy=Policy() if self.policy else None
        )


@Parameter(name="*")
@dataclass(frozen=True)
class EffectOptions:
    outcome: str
    """A column, or an expression such as "I(status <= 2)"."""
    treatment: str
    """A binary column or expression."""
    covariates: str | None = None
    """The right side of a formula, such as "age + sex"."""
    treated: str | None = None
    """The treated level, unless the treatment is 0/1, true/false or yes/no."""
    where: str | None = None
    """An eligibility condition. SITE is the site's name."""
    estimand: str = "ate"
    """ate, att, atc or overlap."""
    measure: str = "difference"
    """difference, ratio or odds-ratio."""
    estimator: str = "aipw"
    """aipw, ipw or gformula."""
    strategy: str = "federated"
    """federated, meta, meta-ivw or meta-random."""
    weights: str = "auto"
    """auto, membership, quadratic, density, mixture or shared."""
    propensity_model: str = "auto"
    """auto, logistic or probit."""
    outcome_model: str = "auto"
    """auto, linear, logistic or poisson."""
    propensity_covariates: str | None = None
    """The propensity models' covariates, if they differ."""
    outcome_covariates: str | None = None
    """The outcome models' covariates, if they differ."""
    site_effects: str = "test"
    """test, none or adjust."""
    normalize: Annotated[bool, Parameter(negative="--no-normalize")] = True
    """Make each arm's weights sum to one over the federation."""
    propensity: float | str | None = None
    """The known chance of treatment: a number or a column."""
    trim: float | None = None
    """Leave out rows whose propensity is within this of 0 or 1."""
    quick: Quick = False
    seed: int | None = None
    """Changes nothing: no method here draws random numbers."""


@Parameter(name="*")
@dataclass(frozen=True)
class RegressionOptions:
    formula: str
    """Such as "died ~ age + C(stage)". Add SITE for site fixed effects."""
    family: str = "gaussian"
    """gaussian, binomial, poisson or gamma."""
    link: str | None = None
    """The link, if not the family's canonical one."""
    cov: str | None = None
    """model (the default) or robust."""
    cluster: str | None = None
    """The column of clusters, for cluster-robust errors."""
    offset: str | None = None
    """A column or an expression, such as "log(days)"."""
    weights: str | None = None
    """A column or an expression of prior weights."""
    where: str | None = None
    """An eligibility condition. SITE is the site's name."""
    penalty: float = 0.0
    """The strength of a ridge penalty."""
    firth: bool = False
    """Use Firth's correction."""
    quick: Quick = False


@app.command(sort_key=1)
def demo(*, transport: Literal["local", "folder", "nvflare"] = "local", as_json: Json = False) -> None:
    """Estimate an effect from three simulated hospitals, beside the truth and meta-analysis.

    Parameters
    ----------
    transport
        With folder or nvflare, each hospital is a process of its own on this machine.
    """
    with rounds():
        from unpooled.study.demo import demo_summary, run_demo

        result = run_demo(transport)
    emit(result, demo_summary, as_json)


@app.command(sort_key=2)
def ate(*files: Files, options: EffectOptions, data: Data = Data(), as_json: Json = False) -> None:
    """Estimate a treatment's effect as if the sites' rows were pooled."""
    with rounds():
        from unpooled.api.ate import ate
        from unpooled.report.text import ate_summary

        result = ate(data.open(files), **asdict(options))
    emit(result.to_dict(), ate_summary, as_json)


@app.command(sort_key=3)
def glm(*files: Files, options: RegressionOptions, data: Data = Data(), as_json: Json = False) -> None:
    """Fit the regression that the pooled rows would give."""
    with rounds():
        from unpooled.api.glm import glm
        from unpooled.report.text import glm_summary

        result = glm(data.open(files), **asdict(options))
    emit(result.to_dict(), glm_summary, as_json)


@app.command(sort_key=4)
def simulate(
    *,
    runs: Annotated[int, Parameter(validator=validators.Number(gte=2))] = 100,
    design: tuple[Literal["A", "B"], ...] = ("A", "B"),
    overlap: tuple[Literal["none", "poor", "good"], ...] = ("none", "poor", "good"),
    out: Path = Path("simulation"),
    seed: Annotated[int, Parameter(validator=validators.Number(gte=0))] = 0,
    jobs: Annotated[int | None, Parameter(validator=validators.Number(gte=1))] = None,
    as_json: Json = False,
) -> None:
    """Measure five estimators' bias, spread and coverage on the designs of Khellaf, Bellet and Josse.

    Parameters
    ----------
    runs
        Simulated studies for each design and overlap.
    design
        The design. Repeat it for both.
    overlap
        The second site's overlap. Repeat it for several.
    out
        The folder for table.csv and boxplots.png, which replace any already there.
    seed
        The first study's seed.
    jobs
        Processes to use. By default one for each core, from 20 runs up.
    """
    from unpooled.report.simulations import simulation_table, write_box_plots, write_table
    from unpooled.study.simulate import DESIGNS, ESTIMATORS, repeat, summarise

    out.mkdir(parents=True, exist_ok=True)
    jobs = jobs or max(min(os.cpu_count() or 1, runs // 10), 1)
    cells: list[dict[str, Any]] = []
    with status("Simulating") as show:
        for name, level in dict.fromkeys((name, level) for name in design for level in overlap):
            studies = []
            for study in repeat(partial(DESIGNS[name], level), ESTIMATORS, range(seed, seed + runs), jobs):
                studies.append(study)
                show(f"Design {name}, overlap {level}: {len(studies)} of {runs} runs")
            cells += [{"design": name, "overlap": level} | summarise(studies, each) for each in ESTIMATORS]
    write_table(cells, out / "table.csv")
    write_box_plots(cells, out / "boxplots.png")
    figures = [{key: value for key, value in cell.items() if key != "errors"} for cell in cells]
    emit(
        {"cells": figures},
        lambda _: f"{simulation_table(cells)}\n\nWrote table.csv and boxplots.png in {out}.",
        as_json,
    )
