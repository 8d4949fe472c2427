"""nvflare's locked-down settings, written afresh from this package at each start."""

import json
from pathlib import Path
from typing import Any

from unpooled.transports.carrier import MAX_MESSAGE
from unpooled.transports.flare import job, kits
from unpooled.transports.flare.kits import SERVER, Card

SITE_CONFIG = "UNPOOLED_SITE_CONFIG"
_COMPONENTS = "unpooled.transports.flare.components"
_STORAGE = "nvflare.app_common.storages.filesystem_storage.FilesystemStorage"
_ENVELOPE = 2**20
_LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"plain": {"format": "%(asctime)s %(process)d %(levelname)s %(name)s: %(message)s"}},
    "handlers": {"output": {"class": "logging.StreamHandler", "formatter": "plain"}},
    "root": {"level": "INFO", "handlers": ["output"]},
}

Settings = dict[str, Any]


def write(folder: Path, kit: Path, card: Card) -> None:
    """Fill an empty folder. nvflare loads code from many files in its workspace, so that is never the kit."""
    (folder / "startup").mkdir()
    (folder / "local").mkdir()
    (folder / "tmp").mkdir()
    side = "server" if card.role == "server" else "client"
    links = {"rootCA.pem": kits.AUTHORITY, f"{side}.crt": kits.CERTIFICATE, f"{side}.key": kits.KEY}
    for name, target in links.items():
        (folder / "startup" / name).symlink_to(kit / target)
    files = {"server": _server, "site": _site, "coordinator": _coordinator}[card.role](folder, card)
    for name, settings in (files | {"local/log_config.json": _LOGGING}).items():
        (folder / name).write_text(json.dumps(settings, indent=2))
        (folder / name).chmod(0o600)


def environment(folder: Path, card: Card) -> dict[str, str]:
    """The settings that nvflare, or a library under it, takes from the environment."""
    # Between the coordinator and the server, bytes travel as base64.
    largest = (MAX_MESSAGE if card.role == "site" else MAX_MESSAGE * 4 // 3) + _ENVELOPE
    return {
        # Exceptions then appear in nvflare's replies by their type alone.
        "NVFLARE_SECURE_LOGGING": str(card.role == "site"),
        "NVFLARE_MAX_MESSAGE_SIZE": str(largest),
        "NVFLARE_STREAMING_MAX_BLOB_SIZE": str(largest),
        "NVFLARE_RUNNER_SYNC_TIMEOUT": "1",
        "NVFLARE_CLIENT_OUTCOME_WAIT_TIMEOUT": "10",
        "TMPDIR": str(folder / "tmp"),
    }


def _server(folder: Path, card: Card) -> dict[str, Settings]:
    server = _endpoint(card) | _tls("server") | {"admin_port": card.port, "admin_server": SERVER}
    limits = {
        "max_num_clients": 1000,
        "heart_beat_timeout": 60,
        "admin_timeout": 3,
        "check_engine_frequency": 0.5,
    }
    storage = {"path": _STORAGE, "args": {"root_dir": str(folder / "storage")}}
    scheduling = {"max_jobs": 100, "min_schedule_interval": 1, "max_schedule_count": 3}
    resources = _resources(
        job.CONTROLLER,
        job_scheduler=("nvflare.app_common.job_schedulers.job_scheduler.DefaultJobScheduler", scheduling),
        job_manager=("nvflare.apis.impl.job_def_manager.SimpleJobDefManager", {}),
        job_store=(_STORAGE, {"root_dir": str(folder)}),
    )
    persistor = {
        "path": "nvflare.app_common.state_persistors.storage_state_persistor.StorageStatePersistor",
        "args": {"uri_root": "/", "storage": storage},
    }
    return {
        "startup/fed_server.json": _startup(server | limits),
        "local/resources.json": resources | {"snapshot_persistor": persistor},
        "local/authorization.json": _rights(app_command="n:submitter", view="any"),
    }


def _site(folder: Path, card: Card) -> dict[str, Settings]:
    client = _tls("client") | {"fqsn": card.name, "client_register_interval": 0.5, "maint_msg_timeout": 10}
    manager = "nvflare.app_common.resource_managers.list_resource_manager.ListResourceManager"
    resources = _resources(job.EXECUTOR, resource_manager=(manager, {"resources": {}}))
    return {
        "startup/fed_client.json": _startup(_endpoint(card) | {"identity": SERVER}) | {"client": client},
        "local/resources.json": resources | {"allow_log_streaming": False},
        "local/authorization.json": _rights(check_status="o:coordinator"),
    }


def _coordinator(folder: Path, card: Card) -> dict[str, Settings]:
    admin = {
        "project_name": card.project,
        "server_identity": SERVER,
        "scheme": "http",
        "host": card.dial,
        "port": card.port,
        "connection_security": "mtls",
        "uid_source": "cert",
        "upload_dir": "tmp",
        "download_dir": "tmp",
        "client_key": "client.key",
        "client_cert": "client.crt",
        "ca_cert": "rootCA.pem",
    }
    return {"startup/fed_admin.json": {"format_version": 1, "admin": admin}}


def _startup(server: Settings) -> Settings:
    return {"format_version": 2, "require_signed_jobs": True, "servers": [server]}


def _endpoint(card: Card) -> Settings:
    return {"name": card.project, "service": {"target": f"{card.dial}:{card.port}", "scheme": "http"}}


def _tls(side: str) -> Settings:
    return {
        "connection_security": "mtls",
        "ssl_root_cert": "rootCA.pem",
        "ssl_cert": f"{side}.crt",
        "ssl_private_key": f"{side}.key",
    }


def _resources(allowed: str, **components: tuple[str, Settings]) -> Settings:
    components["launcher"] = (f"{_COMPONENTS}.Launcher", {})
    return {
        "format_version": 2,
        "class_list_enforcement_mode": "enforce",
        "class_allow_list": [allowed],
        "app_validator": {"path": f"{_COMPONENTS}.Validator"},
        "components": [{"id": name, "path": path, "args": args} for name, (path, args) in components.items()],
    }


def _rights(**granted: str) -> Settings:
    denied = dict.fromkeys(("byoc", "shell_commands", "operate", "download_job", "clone_job"), "none")
    lead = denied | {"submit_job": "o:coordinator"} | granted
    return {"format_version": "1.0", "permissions": {"lead": lead}}
