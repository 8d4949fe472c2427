"""The commands for plan files."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from unpooled.cli.app import app
from unpooled.cli.data import Data, Files
from unpooled.cli.output import Output, emit, rounds
from unpooled.errors import InputError
from unpooled.report.layout import printable


@app.command(sort_key=1.1)
def example(folder: Path, /) -> None:
    """Write three made-up hospitals' files and a plan for them, to learn on.

    Parameters
    ----------
    folder
        A new folder.
    """
    from unpooled.study.example import write_example

    print(f"Wrote the files. Next: unpooled run {printable(str(write_example(folder)))}", file=sys.stderr)


@app.command(sort_key=1.2)
def init(
    *files: Files,
    treatment: Annotated[str | None, Parameter(help="The treatment's column.")] = None,
    outcome: Annotated[str | None, Parameter(help="The outcome's column.")] = None,
    out: Annotated[Path, Parameter(help="A new file for the plan.")] = Path("study.toml"),
    data: Data = Data(),
) -> None:
    """Draft a plan file from the sites' columns."""
    if out.exists() or not out.parent.is_dir():
        raise InputError(f"A plan needs a new file in a folder that exists, not {str(out)!r}. Give --out.")
    if data.each_row:
        raise InputError("A plan is for sites, not for --each-row.")
    with rounds():
        import msgspec

        from unpooled.analyses.descriptions import check
        from unpooled.study.drafting import draft, relative
        from unpooled.study.rows import without_password

        with data.open(files) as federation:
            checked = check(federation).to_dict()
    rows: dict[str, Any] = {
        "federation": data.federation and relative(data.federation, out),
        "files": [relative(each, out) for each in files],
        "url": data.url and without_password(data.url),
        "query": data.query,
        "password_env": data.password_env,
        "site": data.site,
        "policy": data.policy,
    }
    rows = {key: each for key, each in rows.items() if each} | msgspec.to_builtins(data.reading())
    text = draft(rows, checked, {"treatment": treatment, "outcome": outcome})
    with out.open("x", encoding="utf-8") as file:
        file.write(text)
    print(f"Wrote {printable(str(out))}. Edit it, and then give it to `unpooled run`.", file=sys.stderr)


@app.command(sort_key=1.3)
def run(
    plan: Path = Path("study.toml"),
    /,
    *,
    design_only: bool = False,
    dry_run: bool = False,
    data: Path | None = None,
    federation: Path | None = None,
    fresh: bool = False,
    output: Output = Output(),
) -> None:
    """Run a plan file, and write its report: beside the plan, unless --report is given.

    Parameters
    ----------
    plan
        The plan file.
    design_only
        Show overlap and balance, and read no outcome.
    dry_run
        Check the plan, show its hash and the scopes that sites would approve, and ask nothing.
    data
        The folder that the plan's files are in, if not its own.
    federation
        A federation.toml that names real sites, in place of the plan's [data].
    fresh
        At real sites: start again, and resume no earlier run.
    """
    with rounds():
        from unpooled.report.disclosure import describe_plan
        from unpooled.study.running import prepare

        with prepare(plan, data, federation, design_only, fresh) as study:
            if not dry_run:
                page = plan.with_name(f"{plan.stem}{'-design' * design_only}.html")
                output = replace(output, report=output.report or page)
                result = study.run()
    if not dry_run:
        output.show(result, lambda _: result.summary())
        return
    scopes = {step.name: scope for step, scope in zip(study.steps, study.scopes, strict=True)}
    digests = {"sha256": study.plan.digest, "scopes": {name: each.digest for name, each in scopes.items()}}
    emit(
        digests, lambda _: describe_plan(study.plan.settings.title, study.plan.digest, scopes), output.as_json
    )
