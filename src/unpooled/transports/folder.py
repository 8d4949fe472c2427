"""The exchange folder. Each site has a folder in it, where a reply goes beside its request."""

import hashlib
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from unpooled.errors import InputError, Waiting, listing
from unpooled.storage import write_whole
from unpooled.transports.carrier import MAX_MESSAGE

PAUSE = 0.01


def read(path: Path) -> bytes:
    """No more than it takes to see that a message is too long."""
    with path.open("rb") as file:
        return file.read(min(path.stat().st_size, MAX_MESSAGE + 1))


def _name(request: bytes) -> str:
    return f"{hashlib.sha256(request).hexdigest()[:12]}.request"


def reply_to(request: Path) -> Path:
    """A request that was renamed in copying still gets the reply that the coordinator looks for."""
    stem = re.search(r"[0-9a-f]{12}", request.stem)
    return request.with_name(stem[0] if stem else _name(read(request))).with_suffix(".reply")


def requests(place: Path, site: str) -> list[Path]:
    """`place` is a request, the site's folder, or the exchange folder."""
    if not place.exists():
        raise InputError(f"There is no file or folder {str(place)!r}.")
    return (
        [place]
        if place.is_file()
        else sorted((place / site if (place / site).is_dir() else place).glob("*.request"))
    )


def unanswered(place: Path, site: str) -> list[Path]:
    return [each for each in requests(place, site) if each == place or not reply_to(each).exists()]


@dataclass(frozen=True)
class FolderCarrier:
    """`wait` is in seconds. People take days, and then the coordinator starts again from its journal."""

    folder: Path
    wait: float

    def trip(self, request: bytes, sites: Sequence[str]) -> dict[str, bytes]:
        paths = {site: self._path(request, site) for site in sites}
        for path in paths.values():
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists() or read(path) != request:
                write_whole(path, request)
        deadline = time.monotonic() + self.wait
        while silent := [site for site, path in paths.items() if not reply_to(path).exists()]:
            if time.monotonic() >= deadline:
                raise Waiting(
                    f"Waiting for {listing(silent, 50)} to answer {paths[silent[0]].name}, which is in each "
                    f"site's folder under {str(self.folder)!r}. Put replies beside it, and run this again."
                )
            time.sleep(PAUSE)
        return {site: read(reply_to(path)) for site, path in paths.items()}

    def reject(self, request: bytes, sites: Sequence[str]) -> None:
        """Set aside refusals and damaged replies, so that the sites can answer again."""
        for reply in (reply_to(self._path(request, site)) for site in sites):
            reply.replace(reply.with_suffix(".rejected"))

    def close(self) -> None:
        """Nothing is open between trips."""

    def _path(self, request: bytes, site: str) -> Path:
        return self.folder / site / _name(request)
