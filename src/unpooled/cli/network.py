"""`unpooled network`: what a study's coordinator runs."""

import sys
from pathlib import Path

from cyclopts import App

app = App(name="network", help="Set up a study's network of real sites, and run its server.", sort_key=5)


@app.command(sort_key=1)
def init(folder: Path, /, *, study: str, name: str, server: str | None = None) -> None:
    """Make an analyst's folder, with a private key, a network.toml and a federation.toml.

    Parameters
    ----------
    folder
        A new folder.
    study
        The study's name.
    name
        The analyst's name.
    server
        The server's HOST:PORT, for NVFlare. Without it, the study uses an exchange folder.
    """
    from unpooled.transports.network import create

    line = create(folder, study, name, server)
    print(f"Wrote {folder / 'network.toml'}. Add each site's line to it. The analyst's is:", file=sys.stderr)
    print(line)


@app.command(sort_key=2)
def provision(network: Path = Path("network.toml"), /) -> None:
    """Write each party's kit, in a folder `kits` beside the network file."""
    from unpooled.report.disclosure import describe_roster
    from unpooled.transports.network import provision

    print(describe_roster(provision(network)))
    print(f"\nGive each party its own folder in {network.parent / 'kits'}, and no other.")


@app.command(sort_key=3)
def serve(kit: Path = Path("kits/server"), /) -> None:
    """Run the server, which relays encrypted messages, until stopped."""
    from unpooled.transports.flare.serve import serve_server

    print("Starting the server. Stop it with Ctrl-C.", file=sys.stderr)
    serve_server(kit / "flare")
