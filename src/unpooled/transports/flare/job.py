"""The one job that the server and the sites accept, byte for byte. It names two classes and no arguments."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from unpooled.transports.flare.kits import SERVER

NAME = "unpooled"
CONTROLLER = "unpooled.transports.flare.controller.Relay"
EXECUTOR = "unpooled.transports.flare.executor.Answerer"
PING, SEND, COLLECT, RETIRE = "unpooled.ping", "unpooled.send", "unpooled.collect", "unpooled.retire"
# Why a site gave no reply: sending again may mend the first, but not the second.
LOST, BROKEN = "lost", "broken"
# Bytes that may travel in one piece, without streaming.
SMALL = 2**18
REFUSAL = "only unpooled's own job is accepted"

_CONFIGS: dict[str, dict[str, object]] = {
    "config/config_fed_server.json": {"workflows": [{"id": "relay", "path": CONTROLLER}]},
    "config/config_fed_client.json": {"executors": [{"tasks": ["none"], "executor": {"path": EXECUTOR}}]},
}
_FILES = {name: json.dumps({"format_version": 2} | config).encode() for name, config in _CONFIGS.items()}
_SIGNATURES = {
    str(PurePosixPath(folder, name))
    for folder in (".", "config")
    for name in (".__nvfl_sig.json", ".__nvfl_submitter.crt")
}


def write(folder: Path, sites: Sequence[str]) -> None:
    (folder / "app" / "config").mkdir(parents=True)
    for name, content in _FILES.items():
        (folder / "app" / name).write_bytes(content)
    meta = {"name": NAME, "deploy_map": {"app": [SERVER, *sites]}, "min_clients": 1}
    (folder / "meta.json").write_text(json.dumps(meta))


def is_ours(files: Iterable[tuple[str, bytes]]) -> bool:
    """Whether these paths and contents are our app's and nothing more, its signatures aside."""
    return sorted(file for file in files if file[0] not in _SIGNATURES) == sorted(_FILES.items())
