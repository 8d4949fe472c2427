"""The options that say where the rows are, and how to read them."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Group, Parameter

from unpooled.errors import InputError

if TYPE_CHECKING:
    from unpooled.analyses.federation import Federation
    from unpooled.data.reading import Reading

Files = Annotated[
    Path,
    Parameter(help="CSV, Excel, Parquet, Stata, SPSS or SAS files: a site each, unless --site is given."),
]


# A column's name may hold = and : in brackets, as REDCap's do, or between backticks.
_ASSIGNMENT = re.compile(r"(?s)((?:`[^`]*`|\([^()]*\)|[^=])*+)=(.*)")
_TARGET = re.compile(r"(?s)(?:([^`]*):(?![^()]*\)))?(.*)")


def assignments(option: str, entries: tuple[str, ...]) -> dict[str, list[str]]:
    values: dict[str, list[str]] = {}
    for entry in entries:
        if not (match := _ASSIGNMENT.fullmatch(entry)):
            raise InputError(f"{option} takes COLUMN=VALUE,VALUE, not {entry!r}.")
        values.setdefault(match[1].strip(), []).extend(match[2].split(","))
    return values


def _pairs(listed: list[str]) -> dict[str, str]:
    if not all(":" in each for each in listed):
        raise InputError(f"--recodes takes COLUMN=OLD:NEW,OLD:NEW, not {','.join(listed)!r}.")
    return dict(each.rsplit(":", 1) for each in listed)


_STEPS: dict[str, Callable[[list[str]], Any]] = {
    "renames": ",".join,
    "missing_codes": list,
    "recodes": _pairs,
    "constants": ",".join,
    "derive": ",".join,
}
_STEP = Parameter(group=Group("Preparing rows (repeat any; start it with SITE: for one site)", sort_key=8))
_FILE = Parameter(group=Group("Reading files", sort_key=9))


@Parameter(name="*")
@dataclass(frozen=True)
class Data:
    site: str | None = None
    """The column that names each row's site."""
    each_row: bool = False
    """Make every row a site of its own."""
    policy: bool = False
    """Rehearse a deployment: apply the default site policy."""
    federation: Path | None = None
    """A federation.toml that names real sites, in place of files."""
    fresh: bool = False
    """With --federation: start again, and resume no earlier run."""
    renames: Annotated[tuple[str, ...], _STEP] = ()
    """A column's name in the study, as OLD=NEW."""
    missing_codes: Annotated[tuple[str, ...], _STEP] = ()
    """Values that mean missing, as COLUMN=0,9. The column * is every column."""
    recodes: Annotated[tuple[str, ...], _STEP] = ()
    """New values for old, as COLUMN=1:M,2:F."""
    constants: Annotated[tuple[str, ...], _STEP] = ()
    """A column with one value, as COLUMN=0."""
    derive: Annotated[tuple[str, ...], _STEP] = ()
    """A new column, as 'stay=days(admitted, discharged)'."""
    keep: Annotated[tuple[str, ...], _STEP] = ()
    """A condition for the rows to keep."""
    settings: Annotated[Path | None, _FILE, Parameter(name="--reading")] = None
    """A TOML file of these options, in which [sites.NAME] holds one site's own."""
    names: Annotated[str | None, _FILE] = None
    """For files without a header: the columns' names, with commas between them."""
    header_line: Annotated[int | None, _FILE] = None
    """The line that holds the header."""
    skip_lines: Annotated[str | None, _FILE, Parameter(allow_leading_hyphen=True)] = None
    """Lines to leave out, as 2,-1 for the second and the last, or '' if every row is a patient."""
    separator: Annotated[str | None, _FILE] = None
    """The character between fields, or 'tab'."""
    decimal: Annotated[Literal[".", ","] | None, _FILE] = None
    """The decimal mark."""
    encoding: Annotated[str | None, _FILE] = None
    """The text's encoding, if it is not UTF-8."""
    sheet: Annotated[str | None, _FILE] = None
    """A workbook's sheet, by its name or its number from 1."""
    date_format: Annotated[str | None, _FILE] = None
    """How dates are written, as %d/%m/%Y."""
    ragged: Annotated[bool, _FILE] = False
    """Let rows lack empty cells at their ends."""
    value_labels: Annotated[bool, _FILE, Parameter(negative="--no-value-labels")] = True
    """Use the value labels of Stata, SPSS and SAS."""
    url: Annotated[str | None, _FILE] = None
    """A database's address, as postgresql://user@host/name, in place of files."""
    query: Annotated[str | None, _FILE] = None
    """With --url: the SELECT statement that gives the rows."""
    password_env: Annotated[str | None, _FILE] = None
    """With --url: the environment variable that holds the password."""

    def reading(self) -> "Reading":
        """The file of options, with the command line's on top."""
        from unpooled.data.reading import Reading
        from unpooled.storage import read_settings

        filed = read_settings(self.settings, Reading) if self.settings else Reading()
        steps = self._steps()
        shared = filed.then(Reading.of(None, self._file_options() | steps.pop("", {})))
        own = {name: filed.sites.get(name, Reading()).then(Reading.of(None, steps[name])) for name in steps}
        return Reading.of(shared, {"sites": filed.sites | own})

    def _file_options(self) -> dict[str, Any]:
        try:
            skipped = self.skip_lines and [int(each) for each in self.skip_lines.split(",")]
        except ValueError:
            raise InputError(f"--skip-lines takes numbers, as in 2,-1, not {self.skip_lines!r}.") from None
        plain = ("header_line", "decimal", "encoding", "sheet", "date_format")
        return {name: getattr(self, name) for name in plain} | {
            "names": self.names and [name.strip() for name in self.names.split(",")],
            "skip_lines": [] if skipped == "" else skipped,
            "separator": "\t" if self.separator in ("tab", "\\t") else self.separator,
            "ragged": self.ragged or None,
            "value_labels": None if self.value_labels else False,
        }

    def _steps(self) -> dict[str, dict[str, Any]]:
        """By site, with "" for all."""
        steps: dict[str, dict[str, Any]] = {}
        for step, value in _STEPS.items():
            for target, listed in assignments(f"--{step.replace('_', '-')}", getattr(self, step)).items():
                site, column = _TARGET.findall(target)[0]
                steps.setdefault(site.strip(), {}).setdefault(step, {})[column.strip(" `")] = value(listed)
        for entry in self.keep:
            site, colon, condition = entry.partition(":")
            if not colon or any(quote in site for quote in "'\"`"):
                site, condition = "", entry
            own = steps.setdefault(site.strip(), {})
            own["keep"] = f"({own['keep']}) and ({condition})" if "keep" in own else condition
        return steps

    def open(self, files: tuple[Path, ...]) -> "Federation":
        from unpooled.analyses.federation import EACH_ROW, Federation, connect
        from unpooled.disclosure.policy import Policy

        if self.federation is not None:
            if files or self != Data(federation=self.federation, fresh=self.fresh):
                raise InputError("With --federation, each site sets its own file, missing codes and policy.")
            return connect(self.federation, fresh=self.fresh)
        if self.site and self.each_row:
            raise InputError("Give --site or --each-row, not both.")
        site = EACH_ROW if self.each_row else self.site
        shared: dict[str, Any] = {"reading": self.reading(), "policy": Policy() if self.policy else None}
        if self.url or self.query:
            if files or not (self.url and self.query):
                raise InputError("Give --url and --query together, and no files.")
            return Federation.from_sql(self.url, self.query, site, password_env=self.password_env, **shared)
        if not files:
            raise InputError("Name at least one file, or a federation.toml with --federation.")
        return Federation.from_files(files, site, **shared)
