"""A plan's [data]: where its rows are."""

import re
from pathlib import Path
from typing import Any

from msgspec import field

from unpooled.analyses.federation import Federation, Place, connect
from unpooled.data.reading import Reading
from unpooled.disclosure.policy import Policy
from unpooled.errors import InputError, listing


def without_password(url: str) -> str:
    if re.search(r"://[^/@]*:.*@|(password|passwd|pwd)(=|%3D)", url, re.IGNORECASE):
        raise InputError(
            "A plan is printed in its report, so its url can't hold a password. Use password_env."
        )
    return url


def _from(base: Path, url: str) -> str:
    """An address in which SQLite's file starts from a folder."""
    return re.sub(r"(?<=^sqlite:///).+", lambda path: str(base / path[0]), url)


class Rows(Reading, frozen=True, kw_only=True):
    """Files or a query, with the way to read them; or else real sites."""

    files: list[str] | dict[str, str] = field(default_factory=list)
    url: str | dict[str, str] | None = None
    query: str | dict[str, str] | None = None
    password_env: str | dict[str, str] | None = None
    site: str | None = None
    policy: bool | Policy = False
    federation: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.url is None) != (self.query is None) or (self.url and self.files):
            raise InputError("Give url and query together, and no files")
        if self.federation and (self.given() or self.files or self.url or self.site or self.policy):
            raise InputError("With a federation, each site sets its own file, codings and policy")
        for url in self.url.values() if isinstance(self.url, dict) else [self.url or ""]:
            without_password(url)

    def open(self, base: Path, folder: Place | None, fresh: bool) -> Federation:
        """Paths start from `base`, but those of files from `folder` if it is given."""
        if self.federation:
            if folder is not None:
                raise InputError("The plan names real sites, which hold their own files. Leave out --data.")
            return connect(base / self.federation, fresh=fresh)
        base = base if folder is None else Path(folder)
        shared: dict[str, Any] = {
            "reading": self,
            "policy": Policy() if self.policy is True else self.policy or None,
        }
        if self.url and self.query:
            given = self.url
            url = (
                _from(base, given)
                if isinstance(given, str)
                else {site: _from(base, each) for site, each in given.items()}
            )
            return Federation.from_sql(url, self.query, self.site, password_env=self.password_env, **shared)
        if not self.files:
            raise InputError("The plan's [data] needs files, a url and a query, or a federation.")
        named = isinstance(self.files, dict)
        paths = {each: base / (self.files[each] if named else each) for each in self.files}  # type: ignore[call-overload]
        if absent := [str(each) for each in paths.values() if not each.exists()]:
            raise InputError(
                f"There is no file {listing(absent, 3)}. A plan's paths start from its own folder, or from "
                "the one given by --data."
            )
        return Federation.from_files(
            paths if named else [*map(paths.__getitem__, self.files)], self.site, **shared
        )
