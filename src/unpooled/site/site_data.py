"""A site's rows, read again whenever their source or their settings change."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np

from unpooled.data import databases
from unpooled.data.files import from_file
from unpooled.data.sources import Source, members, stamp
from unpooled.data.table import SegmentedTable
from unpooled.errors import DataError, UnpooledError, listing
from unpooled.formula.values import Labels, Values, missing, read_number
from unpooled.site.settings import SiteSettings


class Unreadable(Exception):
    """A fault in the site's file. Its cause may quote the file, so only the operator sees that."""


class SiteData(SegmentedTable):
    """A site's rows. `fingerprint` hashes all that an answer depends on, and never leaves the site."""

    def __init__(self, folder: Path, settings: SiteSettings) -> None:
        self._path, self._settings = folder / settings.data.path, settings
        data, policy = settings.data, settings.policy
        # A request to list the columns does not say who asks, so it gets those that all analysts may use.
        lists = [*policy.columns.values()] if isinstance(policy.columns, dict) else [policy.columns or ()]
        offered = [name for names in lists[:1] for name in names if all(name in each for each in lists)]
        try:
            if data.url:
                source, content = databases.read(
                    data.url, data.query, "the query", data, data.password_env, folder
                )
            else:
                source, content = self._open()
            super().__init__([(settings.name, source)], None, data, offered)
        except (UnpooledError, OSError) as error:
            raise Unreadable("can't read its data") from error
        rules = [policy.min_cell, policy.rows_per_parameter, policy.max_share]
        basis = msgspec.json.encode([content, data.given(), rules], order="sorted")
        self.fingerprint = hashlib.sha256(basis).hexdigest()

    def is_current(self, settings: SiteSettings, starting: bool = True) -> bool:
        """A database can't say whether it changed, so it is asked again when a run is `starting`."""
        if settings != self._settings:
            return False
        try:
            return not starting if settings.data.url else self._stamp == stamp(self._path)
        except (UnpooledError, OSError):  # Reading them again gives the error that may leave the site.
            return False

    def locate(self, row: int) -> str:
        """Errors leave the site, so they name no line or file."""
        return "a row"

    def _open(self) -> tuple[Source, bytes]:
        self._stamp = stamp(self._path)
        source = from_file(self._path, repr(str(self._path)), self._settings.data)
        content = b""
        for member in members(self._path):
            with member.open("rb") as file:
                # In a folder, a file's path can hold column values too.
                content += "/".join(member.relative_to(self._path).parts).encode()
                content += hashlib.file_digest(file, "sha256").digest()
        if self._stamp != stamp(self._path):
            raise DataError(f"{str(self._path)!r} changed while it was being read.")
        return source, content

    def _read(self, names: Sequence[str]) -> list[Values]:
        try:
            return super()._read(names)
        except UnpooledError as error:
            if names[1:]:
                return [self._read([name])[0] for name in names]
            raise Unreadable(f"has no column {names[0]!r} that it can read") from error

    def _may_lack(self, name: str) -> bool:
        return not self._parts[0].has(name)

    def fault(self, name: str) -> str:
        try:
            return super().fault(name)
        except Unreadable:
            return (
                f"Site {self.sites[0]!r} can't read {name!r}. Its operator sees why in `unpooled site check`."
            )


def column_report(folder: Path, settings: SiteSettings) -> Iterator[tuple[str, int, str]]:
    """For the operator: each column on offer, its missing rows, and what it holds."""
    names = tuple(dict.fromkeys(settings.policy.offered(None) or ()))
    try:
        site_data = SiteData(folder, settings)
        columns = site_data.columns(names)
    except Unreadable as error:
        raise DataError(str(error.__cause__)) from None
    return (
        (name, int(missing(values).sum()), _contents(site_data, values))
        for name, values in zip(names, columns, strict=True)
    )


def _contents(site_data: SiteData, values: Values) -> str:
    if not isinstance(values, Labels) or values.origin == "date":
        return "dates" if isinstance(values, Labels) else "numbers"
    numeric = ~np.isnan(values.map(read_number))
    text = ~numeric & ~missing(values)
    if values.origin not in ("text", "scale") or text.sum() > numeric.sum():
        return listing(values.present(), 6)
    if not text.any():
        return "numbers"
    row = int(text.argmax())
    return (
        f"numbers, but {values.levels[values.codes[row]][:40]!r} in {SegmentedTable.locate(site_data, row)}"
    )
