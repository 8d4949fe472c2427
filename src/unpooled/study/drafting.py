"""A first draft of a plan, from a federation's columns. It never guesses the treatment or the outcome."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from unpooled.errors import InputError, listing
from unpooled.formula.expressions import Column
from unpooled.formula.formulas import parse_covariates
from unpooled.report.blocks import Data
from unpooled.report.layout import paragraph, printable
from unpooled.report.target import PROTOCOL, STATEMENTS
from unpooled.storage import toml

_MOST_MISSING = 0.2
_MOST_LEVELS = 20


def relative(path: Path, plan: Path) -> str:
    """A plan's paths start from its folder, so that the two can move together."""
    return Path(os.path.relpath(path.resolve(), plan.resolve().parent)).as_posix()


def draft(data: Mapping[str, Any], checked: Data, roles: Mapping[str, str | None]) -> str:
    """`data` is the plan's [data], and `checked` is from `check`. `roles` are the treatment and outcome."""
    columns = {each["name"]: each for each in checked["columns"]}
    if unknown := [name for name in roles.values() if name and name not in columns]:
        raise InputError(
            f"Not every site has a column {listing(unknown)}. They share {listing(columns, 30)}."
        )
    lines = [
        "# A draft. Edit it, then check it with `unpooled run --dry-run`.",
        "format = 1",
        'title = "Untitled study"',
        "",
        "[data]",
        *(f"{_key(key)} = {_value(each)}" for key, each in data.items()),
        *(
            _comment(f"Check {each['column']!r}: {each['text']} {each['cure']}")
            for each in checked["findings"]
        ),
        "",
        "[protocol]  # In your own words. The report marks what is left out.",
        *(f'# {key} = ""  # {prompt}' for key, (_, prompt) in (PROTOCOL | STATEMENTS).items()),
        "",
        "[design]",
        '# where = ""  # Eligibility, such as "age >= 18".',
        *_role("treatment", roles["treatment"], [name for name, each in columns.items() if _has_two(each)]),
        *_treated(columns.get(roles["treatment"])),
        "covariates = [  # Keep only what was known before treatment began. Later facts bias the effect.",
        *(_covariate(each) for name, each in columns.items() if name not in roles.values()),
        "]",
        '# missing = ""  # "impute" or "drop". Needed if over a tenth of an arm lacks a value.',
        "",
        "[primary]  # For a time to an event, give time, event and horizon in place of outcome.",
        *_role(
            "outcome",
            roles["outcome"],
            [name for name, each in columns.items() if each["kind"] in ("binary", "number")],
        ),
        "",
        "[[sensitivity]]  # The primary analysis again, with these options changed.",
        'name = "Overlap weights"',
        'estimand = "overlap"',
        "",
        "[labels]  # Words for the report.",
        *(f'# {printable(_key(name))} = ""' for name in columns),
    ]
    return "\n".join(lines) + "\n"


def _has_two(column: Data) -> bool:
    return column["kind"] == "binary" or len(column["levels"]) == 2


def _role(role: str, chosen: str | None, candidates: Sequence[str]) -> Iterator[str]:
    if chosen is None:
        yield _comment(f"The {role} could be {listing(candidates, 30) or 'no column as it is'}.")
    yield f'# {role} = ""' if chosen is None else f"{role} = {_term(chosen)}"


def _treated(column: Data | None) -> Iterator[str]:
    if column and column["kind"] == "category":
        yield f'# treated = ""  # One of {printable(listing(column["levels"]))}.'


def _covariate(column: Data) -> str:
    levels, missing = column["levels"], column["missing"]
    holds = listing(levels, 4) if levels else column["kind"]
    usable = (
        column["kind"] in ("binary", "number", "category")
        and missing <= _MOST_MISSING
        and len(levels) <= _MOST_LEVELS
    )
    note = printable(holds + f"; {missing:.0%} missing" * (missing >= 0.005))
    return (
        f"    {_term(column['name'])},  # {note}"
        if usable
        else f"    # {printable(_term(column['name']))},  # {note}"
    )


def _term(name: str) -> str:
    """A name that a plan would read as an expression is quoted."""
    with suppress(InputError):
        if parse_covariates([name])[1][0].expression == Column(name):
            return _value(name)
    return _value(f"Q({name!r})" if "`" in name else f"`{name}`")


def _comment(text: str) -> str:
    return paragraph(text, "# ")


def _key(key: object) -> str:
    return str(key) if re.fullmatch(r"[A-Za-z0-9_-]+", str(key)) else _value(str(key))


def _value(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{_key(key)} = {_value(each)}" for key, each in value.items()) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_value, value))}]"
    return toml(value).replace("\x7f", "\\u007f")
