"""The demo, and the commands that several analyses share.

Each imports what it needs when it runs, which keeps --help quick.
"""

from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from unpooled.cli import network, site
from unpooled.cli.app import app
from unpooled.cli.data import Data, Files
from unpooled.cli.options import (
    Json,
    PrivacyOptions,
    SolverOptions,
    TrainOptions,
)
from unpooled.cli.output import emit, emit_result, rounds
from unpooled.errors import InputError

app.command(network.app)
app.command(site.app)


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


@app.command(sort_key=3.1)
def train(
    *files: Files,
    options: TrainOptions,
    out: Annotated[Path | None, Parameter(help="A new file to save the model in.")] = None,
    folds: Annotated[
        int | None, Parameter(help="Cross-validate with this many folds, and keep no model.")
    ] = None,
    data: Data = Data(),
    solver: SolverOptions = SolverOptions(),
    privacy: PrivacyOptions = PrivacyOptions(),
    as_json: Json = False,
) -> None:
    """Train a prediction model by federated averaging."""
    if out is not None and (out.exists() or not out.parent.is_dir()):
        raise InputError(f"--out must be a new file in a folder that exists, not {str(out)!r}.")
    if folds is not None and (out or privacy.privacy() or options.family != "binomial"):
        raise InputError("--folds judges a binomial model, and can't go with --out or --epsilon.")
    with rounds():
        from unpooled.analyses.prediction import cross_validate, train
        from unpooled.learning.architectures import GRU, MLP

        kind = (
            GRU(options.events, *options.hidden[:1])
            if options.events
            else MLP(options.hidden)
            if options.hidden
            else None
        )
        arguments = (data.open(files), options.formula, kind)
        shared: dict[str, Any] = {"solver": solver.fedavg(), "where": options.where, "seed": options.seed}
        if folds is not None:
            result: Any = cross_validate(*arguments, folds=folds, **shared)
        else:
            model = train(*arguments, family=options.family, privacy=privacy.privacy(), **shared)
            if out is not None:
                model.save(out)
            result = model
    emit_result(result, as_json)


@app.command(sort_key=3.2)
def evaluate(
    *files: Files,
    model: Annotated[Path, Parameter(help="A model that `unpooled train --out` saved.")],
    where: Annotated[str | None, Parameter(help="An eligibility condition.")] = None,
    data: Data = Data(),
    privacy: PrivacyOptions = PrivacyOptions(),
    as_json: Json = False,
) -> None:
    """Measure a saved model's AUC, loss and calibration."""
    with rounds():
        from unpooled.analyses.prediction import evaluate
        from unpooled.results.models import Model

        result = evaluate(Model.load(model), data.open(files), where=where, privacy=privacy.privacy())
    emit_result(result, as_json)


@app.command(sort_key=3.3)
def release(
    kind: Literal["count", "mean", "histogram"],
    /,
    *files: Files,
    column: Annotated[str | None, Parameter(help="The column, for a mean or a histogram.")] = None,
    bins: Annotated[int, Parameter(help="A histogram's bins between the bounds.")] = 10,
    where: Annotated[str | None, Parameter(help="An eligibility condition.")] = None,
    data: Data = Data(),
    privacy: PrivacyOptions = PrivacyOptions(),
    as_json: Json = False,
) -> None:
    """Release a private count, mean or histogram."""
    if (column is None) != (kind == "count"):
        raise InputError("A mean or a histogram needs --column, and a count takes none.")
    with rounds():
        from unpooled.analyses import releases

        options = ({} if column is None else {"column": column}) | (
            {"bins": bins} if kind == "histogram" else {}
        )
        result = getattr(releases, kind)(data.open(files), where=where, privacy=privacy.privacy(), **options)
    emit_result(result, as_json)
