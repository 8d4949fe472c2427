"""The main job on three simulated hospitals, one of them an external control arm."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl

from unpooled.analyses.effects import ate
from unpooled.analyses.federation import Federation, connect
from unpooled.disclosure.policy import Policy
from unpooled.errors import OverlapError
from unpooled.report.layout import interval, number, paragraph, table
from unpooled.report.material import Part
from unpooled.report.summary import summary
from unpooled.simulation.designs import design_a

_HOSPITALS = {1: "general", 2: "registry", 3: "university"}
_SEED = 0


@contextmanager
def _federation(rows: pl.DataFrame, transport: str) -> Iterator[Federation]:
    if transport == "local":
        yield Federation.from_frame(rows, site="site", policy=Policy())
        return
    from unpooled.study.rehearsal import Rehearsal

    sites = {name: rows.filter(site=name).drop("site") for name in _HOSPITALS.values()}
    with (
        TemporaryDirectory(prefix="unpooled-") as folder,
        Rehearsal(Path(folder), sites, transport) as rehearsal,
        connect(rehearsal.federation) as federation,
    ):
        yield federation


def run_demo(transport: str) -> dict[str, Any]:
    """The federated result, with the true effect and the two things that meta-analysis could try."""
    study = design_a("none", _SEED, n=6000)
    rows = study.rows.with_columns(pl.col("site").replace_strict(_HOSPITALS))

    def effect(**options: Any) -> dict[str, Any]:
        try:
            return ate(federation, "y", "treated", study.covariates, **options).to_dict()
        except OverlapError as error:
            return {"error": str(error)}

    with _federation(rows, transport) as federation:
        return effect() | {
            "true_effect": study.effect,
            "meta_analysis": effect(strategy="meta"),
            "meta_analysis_without_registry": effect(strategy="meta", where="SITE != 'registry'"),
        }


def demo_summary(result: dict[str, Any]) -> str:
    partial = result["meta_analysis_without_registry"]
    rows = [
        ["true effect", number(result["true_effect"]), "", ""],
        ["unpooled, all three hospitals", number(result["estimate"]), interval(result), result["n"]],
        ["meta-analysis, all three", "refused", "", ""],
        ["meta-analysis, without the registry", number(partial["estimate"]), interval(partial), partial["n"]],
    ]
    return "\n\n".join(
        [
            paragraph(
                "Three simulated hospitals keep their rows. One, the registry, has only untreated patients."
            ),
            table(["", "estimate", "95% interval", "rows"], rows),
            paragraph(f"Meta-analysis can't use the registry. {result['meta_analysis']['error']}"),
            paragraph(
                "Without the registry it answers another question: the effect in the other two hospitals' "
                "patients, who differ. The federated estimate is for all of them."
            ),
            summary(Part("Result", "primary", "ate", data=result)),
        ]
    )
