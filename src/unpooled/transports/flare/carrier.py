"""The coordinator's carrier. Its session lives in a child process, which a deadline can always end."""

import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
import weakref
from collections.abc import Sequence
from pathlib import Path

from unpooled.errors import InputError, TransportError, listing
from unpooled.transports.carrier import MAX_MESSAGE
from unpooled.transports.flare import channel, kits, processes, workspace

# Sockets and locks refuse an infinite wait.
_LONGEST = 30 * 86400.0


class _Link:
    def __init__(self, kit: Path, card: kits.Card) -> None:
        folder = Path(tempfile.mkdtemp(prefix="unpooled-"))
        self.channel, theirs = socket.socketpair()
        with theirs:
            try:
                workspace.write(folder, kit, card)
                arguments = [str(folder), str(kit), str(theirs.fileno())]
                settings = workspace.environment(folder, card)
                child = processes.start("link", arguments, kit, settings, [theirs.fileno()])
            except BaseException:
                self.channel.close()
                shutil.rmtree(folder)
                raise
        self.close = weakref.finalize(self, _release, os.getpid(), child, self.channel, folder)


def _release(owner: int, child: subprocess.Popen[bytes], ours: socket.socket, folder: Path) -> None:
    if os.getpid() == owner:
        processes.stop(child)
        shutil.rmtree(folder, ignore_errors=True)
    ours.close()


class FlareCarrier:
    def __init__(self, kit: Path, coordinator: str, timeout: float) -> None:
        kits.require_nvflare()
        self._kit = kit.resolve()
        self._card = kits.read(kit, "coordinator")
        if self._card.name != coordinator:
            raise InputError(f"{kit} is the kit of {self._card.name!r}, not of {coordinator!r}.")
        if not timeout > 0:
            raise InputError(f"The timeout must be a positive number of seconds, not {timeout}.")
        self._timeout = min(timeout, _LONGEST)
        self._link: _Link | None = None
        self._one_trip = threading.Lock()

    def trip(self, request: bytes, sites: Sequence[str]) -> dict[str, bytes]:
        """Send the same bytes to each site, more than once if need be, and return every reply."""
        if len(request) > MAX_MESSAGE:
            raise TransportError(f"A message of {len(request):,} bytes is over the limit of {MAX_MESSAGE:,}.")
        with self._one_trip:
            try:
                return self._gather(request, list(dict.fromkeys(sites)))
            except BaseException:
                # Late replies to this trip must not be taken for the next one's.
                self.close()
                raise

    def close(self) -> None:
        """Disconnect. The job stays up for the next connection."""
        link, self._link = self._link, None
        if link:
            link.close()

    def _gather(self, request: bytes, sites: list[str]) -> dict[str, bytes]:
        deadline = time.monotonic() + self._timeout
        replies: dict[str, bytes] = {}
        obstacle: str | None = None
        while silent := [site for site in sites if site not in replies]:
            if self._link is None:
                self._link = _Link(self._kit, self._card)
                obstacle = obstacle or f"The server at {self._card.host}:{self._card.port} did not answer."
            line = self._link.channel
            try:
                channel.send(line, channel.Order(request, silent, self._timeout), deadline)
                while len(replies) < len(sites):
                    match channel.receive(line, deadline):
                        case channel.Reply(site, data):
                            replies[site] = data
                        case channel.Obstacle(text, final=True):
                            raise TransportError(text)
                        case channel.Obstacle(text):
                            obstacle = text
            except TimeoutError:
                silent = [site for site in sites if site not in replies]
                reason = obstacle or f"No reply came from {listing(silent, len(silent))}."
                raise TransportError(
                    f"{reason} Gave up after {self._timeout:g} seconds; see {self._kit / kits.LOG}."
                ) from None
            except OSError:
                # The link ends when its session does, and a new one logs in again.
                self.close()
                time.sleep(0.2)
        return {site: replies[site] for site in sites}
