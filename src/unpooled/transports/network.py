"""The coordinator's folder: starting one, making each party's kit, and opening its federation.toml."""

import shutil
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from unpooled.errors import InputError, listing
from unpooled.privacy.keys import PrivateKey
from unpooled.storage import Settings, read_settings, toml
from unpooled.transports.carrier import Carrier
from unpooled.transports.folder import FolderCarrier
from unpooled.transports.remote import Remote
from unpooled.transports.roster import Roster, check_name

ROSTER = "roster.toml"
_NETWORK = """format = 1
study = {study}
{server}

[analysts]
{name} = "{key}"

[sites]
# Paste here the line that `unpooled site init` prints at each site.
"""
_FEDERATION = """format = 1
name = "{name}"
key = "{name}.key"
kit = "kits/{name}"
"""


class Connection(Settings, frozen=True):
    """A federation.toml. Paths start from its folder, and `wait` is in seconds a round."""

    name: str
    key: str
    kit: str
    transport: Literal["nvflare", "folder"] | None = None
    journal: str = "journal.sqlite"
    folder: str = "exchange"
    wait: Annotated[float, msgspec.Meta(ge=0)] | None = None
    sites: Annotated[list[str], msgspec.Meta(min_length=1)] | None = None


def create(folder: Path, study: str, name: str, server: str | None) -> str:
    """Write an analyst's key, network.toml and federation.toml. Returns the analyst's line in the roster."""
    paths = [folder / each for each in (f"{check_name(name)}.key", "network.toml", "federation.toml")]
    check_name(study)
    if existing := [str(path) for path in paths if path.exists()]:
        raise InputError(f"{listing(existing)} would be overwritten. Choose a new folder.")
    folder.mkdir(parents=True, exist_ok=True)
    key = PrivateKey.create(paths[0]).public
    line = f"server = {toml(server)}" if server else '# For NVFlare, add: server = "host:8002"'
    paths[1].write_text(_NETWORK.format(study=toml(study), server=line, name=name, key=key), "utf-8")
    paths[2].write_text(_FEDERATION.format(name=name), "utf-8")
    return f'{name} = "{key}"'


def provision(path: Path) -> Roster:
    """Write a kit for each party, in `kits` beside the network file."""
    roster, out = read_settings(path, Roster), path.parent / "kits"
    if out.exists():
        raise InputError(f"{str(out)!r} exists. To replace every party's kit, move it away first.")
    if roster.server:
        from unpooled.transports.flare import kits

        host, port = roster.server.split(":")
        kits.provision(roster.study, host, int(port), list(roster.analysts), list(roster.sites), out)
    for name in roster.keys:
        (out / name).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, out / name / ROSTER)
    return roster


def open_connection(path: Path, fresh: bool) -> Remote:
    settings, base = read_settings(path, Connection), path.resolve().parent
    roster, key = (
        read_settings(base / settings.kit / ROSTER, Roster),
        PrivateKey.load(base / settings.key),
    )
    if roster.analysts.get(settings.name) != key.public:
        raise InputError(f"The roster has no analyst {settings.name!r} with the key in {settings.key!r}.")
    sites = tuple(sorted({*(settings.sites or roster.sites)}))
    if unknown := [site for site in sites if site not in roster.sites]:
        raise InputError(f"The roster has no site {listing(unknown)}, only {listing(roster.sites)}.")
    carrier: Carrier = FolderCarrier(base / settings.folder, settings.wait or 0)
    if settings.transport == "nvflare" or (settings.transport is None and roster.server):
        from unpooled.transports.flare.carrier import FlareCarrier

        carrier = FlareCarrier(base / settings.kit / "flare", settings.name, settings.wait or 300)
    return Remote(settings.name, key, roster, sites, carrier, base / settings.journal, fresh)
