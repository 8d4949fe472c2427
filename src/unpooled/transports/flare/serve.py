"""Running the server, or a site, in the foreground."""

import fcntl
import os
import shutil
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from unpooled.errors import InputError, TransportError
from unpooled.transports.flare import kits, processes, workspace

_RESTART_PAUSE = 2.0


def serve_server(kit: Path) -> None:
    """Relay between coordinators and sites until SIGINT or SIGTERM. Call this from the main thread."""
    kits.require_nvflare()
    card = kits.read(kit, "server")
    with _sole_use(kit):
        _check_port(card)
        _supervise(kit.resolve(), card, ["--fed_server", "fed_server.json", "--set"], {})


def serve_site(kit: Path, config: Path) -> None:
    """Answer for the site in `config` until SIGINT or SIGTERM. Call this from the main thread."""
    kits.require_nvflare()
    card = kits.read(kit, "site")
    if not config.is_file():
        raise InputError(f"The site's settings are not at {config}.")
    arguments = ["--fed_client", "fed_client.json", "--set", f"uid={card.name}", "heart_beat_interval=2"]
    with _sole_use(kit):
        _supervise(kit.resolve(), card, arguments, {workspace.SITE_CONFIG: str(config.absolute())})


def _supervise(kit: Path, card: kits.Card, arguments: list[str], settings: dict[str, str]) -> None:
    folder = kit / "run"
    options = ["secure_train=true", f"org={card.role}", "config_folder=config"]
    arguments = ["--workspace", str(folder), *arguments, *options]
    settings = workspace.environment(folder, card) | settings
    with _stop_signals() as received:
        while not received:
            _remove(folder)
            folder.mkdir(mode=0o700)
            workspace.write(folder, kit, card)
            child = processes.start(card.role, arguments, kit, settings)
            try:
                while not received and child.poll() is None:
                    time.sleep(0.1)
            finally:
                processes.stop(child)
            # nvflare gives up on some failures to register, which a later try gets past.
            if not received:
                time.sleep(_RESTART_PAUSE)
    _remove(folder)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _check_port(card: kits.Card) -> None:
    """nvflare would retry a busy port for ever, in silence."""
    host = card.dial if card.dial.startswith("127.") else ""
    try:
        with socket.socket() as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind((host, card.port))
    except OSError as error:
        raise TransportError(f"The server can't listen on port {card.port}: {error.strerror}.") from None


@contextmanager
def _sole_use(kit: Path) -> Iterator[None]:
    handle = os.open(kit, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TransportError(f"Another process is already serving {kit}.") from None
        if not os.access(kit, os.W_OK):
            raise InputError(f"{kit} must be writable, for its log and working files.")
        yield
    finally:
        os.close(handle)


@contextmanager
def _stop_signals() -> Iterator[list[int]]:
    received: list[int] = []
    before = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
