"""A site's rows, read again whenever their file or their settings change."""

import hashlib
from pathlib import Path

from unpooled.design.values import Labels, Values, missing
from unpooled.errors import DataError, listing
from unpooled.queries.encoding import encode
from unpooled.site.settings import SiteSettings
from unpooled.tables import sources
from unpooled.tables.table import SegmentedTable


class Unreadable(Exception):
    """A fault in the site's file. Its cause may quote the file, so only the operator sees that."""


class Holdings(SegmentedTable):
    """`fingerprint` covers all that an answer depends on. It never leaves the site."""

    def __init__(self, folder: Path, settings: SiteSettings) -> None:
        self._path, self._settings = folder / settings.data.path, settings
        data, policy = settings.data, settings.policy
        try:
            self._stamp = self._stat()
            source = sources.renamed(sources.from_file(self._path, repr(str(self._path))), data.renames)
            super().__init__([source], [settings.name], data.missing_codes, data.recodes)
            with self._path.open("rb") as file:
                content = hashlib.file_digest(file, "sha256").digest()
            if self._stamp != self._stat():
                raise DataError(f"{str(self._path)!r} changed while it was being read.")
        except (DataError, OSError) as error:
            raise Unreadable("can't read its data") from error
        coding = [sorted(each.items()) for each in (data.renames, data.missing_codes, data.recodes)]
        rules = [policy.min_cell, policy.rows_per_parameter, policy.max_share]
        self.fingerprint = hashlib.sha256(encode([content, coding, rules])).hexdigest()

    def are_current(self, settings: SiteSettings) -> bool:
        return settings == self._settings and self._path.exists() and self._stamp == self._stat()

    def _read(self, name: str) -> Values:
        try:
            return super()._read(name)
        except DataError as error:
            raise Unreadable(f"has no column {name!r} that it can read") from error

    def _stat(self) -> tuple[int, ...]:
        status = self._path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def survey(folder: Path, settings: SiteSettings) -> list[tuple[str, int, str]]:
    """For the operator: each column on offer, its missing rows, and what it holds."""
    names = tuple(dict.fromkeys(settings.policy.offered(None) or ()))
    try:
        columns = Holdings(folder, settings).columns(names)
    except Unreadable as error:
        raise DataError(str(error.__cause__)) from None
    return [
        (
            name,
            int(missing(values).sum()),
            listing(values.present(), 6) if isinstance(values, Labels) else "numbers",
        )
        for name, values in zip(names, columns, strict=True)
    ]
