"""A whole deployment on one machine: a folder and a process for each party, on loopback."""

import shutil
import socket
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import polars as pl

from unpooled.site import approvals
from unpooled.site.settings import SiteFolder
from unpooled.transports import network

# The command, but it stops when its standard input closes, as it does if the rehearsal is killed.
_FOLLOWER = """
import os, signal, threading, unpooled.cli
threading.Thread(target=lambda: (os.read(0, 1), os.kill(os.getpid(), signal.SIGTERM)), daemon=True).start()
raise SystemExit(unpooled.cli.main())
"""


class Rehearsal:
    """Sets the parties up when made, starts them on entry, and stops them on exit.

    `policy` holds more lines for each site's [policy]. By default no scope needs an operator's approval.
    """

    def __init__(
        self,
        folder: Path,
        rows: Mapping[str, pl.DataFrame],
        transport: str,
        policy: str = "open_exploration = true",
        host: str = "localhost",
    ) -> None:
        self._transport, self._study = transport, folder / "study"
        self._running: dict[str, subprocess.Popen[bytes]] = {}
        self.federation, self.exchange = self._study / "federation.toml", self._study / "exchange"
        self.folders: dict[str, SiteFolder] = {}
        network.create(
            self._study, "rehearsal", "analyst", f"{host}:{free_port()}" if transport == "nvflare" else None
        )
        self.exchange.mkdir()
        _append(self.federation, "wait = 120")
        for name, frame in rows.items():
            frame.write_parquet(data := folder / f"{name}.parquet")
            site_folder = self.folders[name] = SiteFolder.create(folder / name, name, data, frame.columns)
            _append(site_folder.config, policy)
            _append(self._study / "network.toml", f'{name} = "{site_folder.key().public}"')
        network.provision(self._study / "network.toml")
        for name, site_folder in self.folders.items():
            shutil.move(self._study / "kits" / name, site_folder.kit())
            with site_folder.log() as log:
                approvals.trust(log, approvals.offered_roster(site_folder))

    def __enter__(self) -> Self:
        for name in ["server"] * (self._transport == "nvflare") + list(self.folders):
            self.start(name)
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._running.values():
            process.terminate()
        while self._running:
            self._running.popitem()[1].communicate()

    def command(self, name: str) -> list[str]:
        """What starts the server, or a site."""
        arguments = ["network", "serve", self._study / "kits" / "server"]
        if name != "server":
            watch = ["--folder", self.exchange] * (self._transport == "folder")
            arguments = ["site", "serve", "--config", self.folders[name].config, *watch]
        return [sys.executable, "-c", _FOLLOWER, *map(str, arguments)]

    def start(self, name: str) -> None:
        self._running[name] = subprocess.Popen(
            self.command(name), stdin=subprocess.PIPE, stderr=subprocess.DEVNULL
        )

    def kill(self, name: str) -> None:
        process = self._running.pop(name)
        process.kill()
        process.communicate()


def free_port() -> int:
    with socket.socket() as trial:
        trial.bind(("127.0.0.1", 0))
        return int(trial.getsockname()[1])


def _append(path: Path, line: str) -> None:
    with path.open("a", encoding="utf-8") as file:
        print(line, file=file)
