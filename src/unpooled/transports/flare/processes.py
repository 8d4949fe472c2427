"""Starting and stopping the processes in which nvflare runs."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from unpooled.errors import InputError
from unpooled.transports.flare.kits import LOG

_LOG_LIMIT = 20 * 2**20


def command(kind: str, arguments: Sequence[str]) -> list[str]:
    # -P keeps the working folder off the import path.
    return [sys.executable, "-P", "-u", "-m", f"{__package__}.child", kind, str(os.getpid()), *arguments]


def start(
    kind: str, arguments: Sequence[str], kit: Path, settings: Mapping[str, str], keep: Sequence[int] = ()
) -> subprocess.Popen[bytes]:
    """Start a child that leads its own process group, with its output in the kit's log."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("NVFL", "FL_"))}
    if paths := inherited.get("PYTHONPATH"):
        # Jobs start in another folder.
        inherited["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
    with open(_open_log(kit / LOG), "ab") as log:
        return subprocess.Popen(
            command(kind, arguments),
            env={**inherited, **settings},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=keep,
            start_new_session=True,
        )


def stop(child: subprocess.Popen[bytes]) -> None:
    """Kill a child and its jobs. nvflare keeps nothing that we need, and its own shutdown is slow."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()


def _open_log(path: Path) -> int:
    with suppress(OSError):
        if path.lstat().st_size > _LOG_LIMIT:
            path.replace(path.with_suffix(".old.log"))
    try:
        # A link in the kit could aim the log at one of the site's own files.
        return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except OSError as error:
        raise InputError(f"Can't write the log {path}: {error.strerror}.") from None
