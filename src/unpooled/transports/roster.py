"""The roster: who is in a study, and each party's public key."""

import hashlib
import re
from functools import cached_property
from typing import Annotated

import msgspec

from unpooled.errors import InputError
from unpooled.privacy.keys import PUBLIC_KEY
from unpooled.privacy.ring import MAX_TERMS
from unpooled.storage import Settings

Key = Annotated[str, msgspec.Meta(pattern=PUBLIC_KEY)]


def check_name(name: str) -> str:
    """Names become folders and certificates."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9-]{0,39}", name) or name.lower() == "server":
        raise InputError(
            f"{name!r} can't be a name. Use up to 40 letters, digits and hyphens, starting with a letter, "
            "and not 'server'"
        )
    return name


class Roster(Settings, frozen=True, dict=True):
    """A network.toml. Without a `server`, the study runs through an exchange folder."""

    study: str
    analysts: Annotated[dict[str, Key], msgspec.Meta(min_length=1)]
    sites: Annotated[dict[str, Key], msgspec.Meta(min_length=1, max_length=MAX_TERMS)]
    server: Annotated[str, msgspec.Meta(pattern=r"^[\w.-]+:\d{1,5}$")] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_name(self.study)
        names = [check_name(name).lower() for name in (*self.analysts, *self.sites)]
        if len({*names}) < len(names) or len({*self.keys.values()}) < len(names):
            raise ValueError("Each party needs a name and a key of its own")

    @property
    def keys(self) -> dict[str, str]:
        return self.analysts | self.sites

    @cached_property
    def fingerprint(self) -> str:
        """Short enough to read over the telephone, and at 160 bits too long to forge."""
        parties = msgspec.json.encode([self.study, self.analysts, self.sites], order="sorted")
        return hashlib.sha256(parties).digest()[:20].hex("-", 2)
