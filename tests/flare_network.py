"""A server and its sites as real processes on loopback."""

import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from unpooled.site.settings import SiteFolder
from unpooled.study.rehearsal import free_port
from unpooled.transports.flare import kits
from unpooled.transports.flare.carrier import FlareCarrier

SERVE = (
    "import pathlib, sys; from unpooled.transports.flare import serve; "
    "getattr(serve, sys.argv[1])(*map(pathlib.Path, sys.argv[2:]))"
)


def site_config(folder: Path, site: str) -> Path:
    """Write what a site's station needs into its folder, and return its site.toml."""
    return SiteFolder.create(folder, site, folder / "rows.csv", []).config


def is_running(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "Waited too long."
        time.sleep(0.05)
    return result


class Network:
    """Provisions when made, starts everyone on entry and stops everyone on exit."""

    def __init__(self, folder: Path, sites=("lyon", "oslo", "rome"), coordinators=("ana",)):
        self.folder, self.sites, self.coordinators = folder, list(sites), list(coordinators)
        self.port = free_port()
        kits.provision("study", "localhost", self.port, self.coordinators, self.sites, folder)
        self.configs = {site: site_config(folder / site, site) for site in self.sites}
        self._served: dict[str, subprocess.Popen] = {}
        self._carriers: list[FlareCarrier] = []

    def __enter__(self):
        for name in ["server", *self.sites]:
            self.start(name)
        return self

    def __exit__(self, *_):
        for carrier in self._carriers:
            carrier.close()
        for name in list(self._served):
            self.kill(name)

    def kit(self, name: str) -> Path:
        return self.folder / name / "flare"

    def carrier(self, timeout=60.0, coordinator=None) -> FlareCarrier:
        coordinator = coordinator or self.coordinators[0]
        self._carriers.append(FlareCarrier(self.kit(coordinator), coordinator, timeout))
        return self._carriers[-1]

    def start(self, name: str) -> None:
        assert name not in self._served
        call = ["serve_server", self.kit(name)]
        if name != "server":
            call = ["serve_site", self.kit(name), self.configs[name]]
        self._served[name] = subprocess.Popen([sys.executable, "-c", SERVE, *call])

    def processes(self, name: str) -> list[psutil.Process]:
        top = psutil.Process(self._served[name].pid)
        return [top, *top.children(recursive=True)]

    def kill(self, name: str, how=signal.SIGKILL) -> int:
        """Signal a party's top process alone, and check that all the others go with it."""
        family = self.processes(name)
        top = self._served.pop(name)
        top.send_signal(how)
        try:
            wait_until(lambda: not any(map(is_running, family)), 10)
        finally:
            for process in filter(is_running, family):
                process.kill()
        return top.wait()

    def restart(self, name: str) -> None:
        if name in self._served:
            self.kill(name)
        self.start(name)
