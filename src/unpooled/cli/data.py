"""The options that say where the rows are, and how to read them."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from unpooled.errors import InputError

if TYPE_CHECKING:
    from unpooled.api.federation import Federation

Files = Annotated[Path, Parameter(help="CSV or Parquet files: a site each, unless --site is given.")]


def assignments(option: str, entries: tuple[str, ...]) -> dict[str, list[str]]:
    values: dict[str, list[str]] = {}
    for entry in entries:
        column, equals, listed = entry.partition("=")
        if not equals:
            raise InputError(f"{option} takes COLUMN=VALUE,VALUE, not {entry!r}.")
        values.setdefault(column.strip(), []).extend(listed.split(","))
    return values


@Parameter(name="*")
@dataclass(frozen=True)
class Data:
    site: str | None = None
    """The column that names each row's site."""
    missing_codes: tuple[str, ...] = ()
    """Values that mean missing, as COLUMN=0,9. Repeat it for more columns."""
    each_row: bool = False
    """Make every row a site of its own."""
    policy: bool = False
    """Rehearse a deployment: apply the default site policy."""
    federation: Path | None = None
    """A federation.toml that names real sites, in place of files."""
    fresh: bool = False
    """With --federation: start again, and resume no earlier run."""

    def open(self, files: tuple[Path, ...]) -> "Federation":
        from unpooled.api.federation import EACH_ROW, Federation, connect
        from unpooled.site.policy import Policy

        if self.federation is not None:
            if files or self.site or self.each_row or self.missing_codes or self.policy:
                raise InputError("With --federation, each site sets its own file, missing codes and policy.")
            return connect(self.federation, fresh=self.fresh)
        if self.site and self.each_row:
            raise InputError("Give --site or --each-row, not both.")
        if not files:
            raise InputError("Name at least one file, or a federation.toml with --federation.")
        codes = assignments("--missing-codes", self.missing_codes)
        return Federation.from_files(
            files,
            EACH_ROW if self.each_row else self.site,
            missing_codes=codes,
            policy=Policy() if self.policy else None,
        )
