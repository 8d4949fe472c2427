"""Kits. Each holds a party's certificates and the server's address, and no settings or code to be trusted."""

import os
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from unpooled.errors import InputError, TransportError
from unpooled.transports.flare.certificates import Authority, fault

NVFLARE_VERSION = "2.9.0"
SERVER = "server"
CARD, AUTHORITY, CERTIFICATE, KEY, LOG = "kit.json", "authority.pem", "party.pem", "party.key", "flare.log"

Role = Literal["server", "coordinator", "site"]
# nvflare expands braces in its settings and options in its URLs, so these admit neither.
_Name = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z][A-Za-z0-9-]{0,39}\Z")]
_Host = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9.-]{1,252}\Z")]


class Card(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Whose kit this is, and where its server listens."""

    format: Literal[1]
    project: _Name
    role: Role
    name: _Name
    host: _Host
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)]

    @property
    def dial(self) -> str:
        return "127.0.0.1" if self.host.lower().rstrip(".") == "localhost" else self.host


def require_nvflare() -> None:
    """Insist on the one version whose private API `lockdown` was written against."""
    try:
        found = metadata.version("nvflare")
    except metadata.PackageNotFoundError:
        found = None
    if found != NVFLARE_VERSION:
        state = f"but {found} is installed" if found else "which is not installed"
        raise TransportError(
            f"Running across machines needs NVIDIA FLARE {NVFLARE_VERSION}, {state}. "
            'Install it with `pip install ".[nvflare]"` in a clone of unpooled.'
        )


def provision(
    project: str, host: str, port: int, coordinators: Sequence[str], sites: Sequence[str], out: Path
) -> None:
    """Write a kit for the server and for each party, at `out/<name>/flare`."""
    require_nvflare()
    roles: dict[Role, Sequence[str]] = {"server": [SERVER], "coordinator": coordinators, "site": sites}
    shared = {"format": 1, "project": project, "host": host, "port": port}
    try:
        cards = [
            msgspec.convert(shared | {"role": role, "name": name}, Card)
            for role, names in roles.items()
            for name in names
        ]
    except msgspec.ValidationError as error:
        raise InputError(
            "A network needs a host name or IPv4 address, a port from 1 to 65535, and names of up to 40 "
            f"letters, digits and hyphens that start with a letter. {error}."
        ) from None
    if len({card.name.lower() for card in cards}) < len(cards):
        raise InputError(f"Names must differ from each other and from {SERVER!r} by more than their case.")
    kits = [out / card.name / "flare" for card in cards]
    for kit in kits:
        if kit.exists():
            raise InputError(f"{kit} already exists. New kits can't work with old ones, so use a new folder.")

    authority = Authority(project)
    for card, kit in zip(cards, kits, strict=True):
        certificate, key = authority.issue(
            card.name,
            org=card.role,
            role="lead" if card.role == "coordinator" else None,
            host=host if card.role == "server" else None,
        )
        kit.mkdir(mode=0o700, parents=True)
        (kit / CARD).write_bytes(msgspec.json.format(msgspec.json.encode(card)) + b"\n")
        (kit / AUTHORITY).write_bytes(authority.certificate)
        (kit / CERTIFICATE).write_bytes(certificate)
        with open(os.open(kit / KEY, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(key)


def read(kit: Path, role: Role) -> Card:
    """Check that a folder is a usable kit for this role."""
    try:
        card = msgspec.json.decode((kit / CARD).read_bytes(), type=Card)
        problem = fault((kit / CERTIFICATE).read_bytes(), (kit / AUTHORITY).read_bytes())
        (kit / KEY).open("rb").close()
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(f"{kit} is not a kit that this version of unpooled can read: {error}.") from None
    if card.role != role:
        raise InputError(f"{kit} is a {card.role}'s kit, not a {role}'s.")
    if problem:
        raise TransportError(f"The certificate in {kit} {problem}. Ask for a new kit.")
    return card
