"""Every use of nvflare's private API, for what its settings can't do. Check it all for a new version."""

import io
import logging
import runpy
import socket
import ssl
import sys
import uuid
import zipfile
from collections.abc import Sequence
from functools import partialmethod
from importlib import import_module
from typing import Any, NoReturn

from nvflare.apis.fl_constant import AdminCommandNames, ReservedTopic, ServerCommandNames
from nvflare.private.admin_defs import error_reply
from nvflare.private.defs import RequestHeader, TrainingTopic

from unpooled.transports.flare import job

_PROGRAMS = {
    "server": "server.server_train",
    "server-job": "server.runner_process",
    "site": "client.client_train",
    "site-job": "client.worker_process",
}
# nvflare's own list includes a record that names a file, whose contents go out with any reply that echoes it.
_MESSAGE_TYPES = {
    "builtins.set",
    "builtins.tuple",
    "nvflare.apis.client.Client",
    "nvflare.apis.fl_context.FLContext",
    "nvflare.apis.job_def.JobMetaKey",
    "nvflare.apis.shareable.Shareable",
    "nvflare.fuel.utils.fobs.datum.DatumRef",
    "nvflare.private.admin_defs.Message",
}
_SITE_REQUESTS = {
    TrainingTopic.ABORT,
    TrainingTopic.CANCEL_RESOURCE,
    TrainingTopic.CHECK_RESOURCE,
    TrainingTopic.CHECK_STATUS,
    TrainingTopic.DEPLOY,
    TrainingTopic.NOTIFY_JOB_STATUS,
    TrainingTopic.START_JOB,
}
_SITE_TOPICS = {job.PING, job.SEND, ReservedTopic.END_RUN}
_LARGEST_APP = 2**16


def run(kind: str, arguments: Sequence[str]) -> None:
    """Run one of nvflare's programs, locked down."""
    everywhere()
    if kind.startswith("site"):
        _at_a_site()
    sys.argv[1:] = arguments
    runpy.run_module(f"nvflare.private.fed.app.{_PROGRAMS[kind]}", run_name="__main__")


def everywhere() -> None:
    _connect_only_as_told()
    _decode_plainly()
    _hurry()


def _connect_only_as_told() -> None:
    # This would aim a UDP socket at 10.255.255.255, to tell the server an internal address.
    _replace("private.fed.authenticator:_get_client_ip", lambda: "127.0.0.1")
    _replace("fuel.f3.drivers.net_utils:check_tcp_port", _is_free)
    _replace("fuel.f3.drivers.net_utils:ssl", _OwnAuthority())
    # A peer could name an address to connect to in a header, in a redirect or to the network agent.
    _replace("fuel.f3.cellnet.core_cell:CoreCell._add_adhoc_connector", _ignore)
    client = _find("fuel.f3.drivers.aio_http_driver:aiohttp.ClientSession")
    client.request = partialmethod(client.request, allow_redirects=False)
    # The agent would also stop the process, describe it and run load tests, for anyone who asked.
    for name in dir(_find("fuel.f3.cellnet.net_agent:NetAgent")):
        if name.startswith("_do_"):
            _replace(f"fuel.f3.cellnet.net_agent:NetAgent.{name}", _ignore)


def _decode_plainly() -> None:
    unpack = _find("fuel.utils.fobs.fobs:Packer.unpack")
    type_key = _find("fuel.utils.fobs.fobs:FOBS_TYPE")

    def unpack_plain(packer: Any, value: Any) -> Any:
        if type(value) is dict and type_key in value and value[type_key] not in _MESSAGE_TYPES:
            logging.getLogger(__name__).error("Refused a message that holds a %.100r.", value[type_key])
            raise ValueError("Messages may hold only plain values.")
        return unpack(packer, value)

    _replace("fuel.utils.fobs.fobs:Packer.unpack", unpack_plain)
    # These would write an attachment to disk, or fetch one.
    _replace("fuel.utils.fobs.lobs:get_datum_dir", _refuse)
    _replace("fuel.utils.fobs.lobs:get_dot_handler", _refuse)
    _replace("fuel.hci.client.api:AdminAPI.download_file", _refuse)


def _hurry() -> None:
    """Send small messages whole, which halves a trip's time, and reconnect within seconds."""
    _replace("fuel.f3.sfm.conn_manager:MAX_WAIT", 4)

    def unstreamed(method: str) -> None:
        streamed = _find(f"fuel.f3.cellnet.cell:Cell._{method}")

        def send(cell: Any, *unnamed: Any, **named: Any) -> Any:
            if unnamed or not _goes_whole(named["topic"], named["request"].payload):
                return streamed(cell, *unnamed, **named)
            named.pop("abort_signal", None)
            return getattr(cell.core_cell, method)(**named)

        _replace(f"fuel.f3.cellnet.cell:Cell._{method}", send)

    unstreamed("send_request")
    unstreamed("broadcast_request")


def _goes_whole(topic: str, payload: Any) -> bool:
    """The reply comes back the same way. Only the server takes frames of any size."""
    if topic == job.SEND:
        return len(payload["data"]) <= job.SMALL
    if topic == "command":
        return len(payload) <= job.SMALL and job.SEND in payload
    return topic in (job.PING, ServerCommandNames.APP_COMMAND)


def _at_a_site() -> None:
    """Leave a site able to start and stop our job, to say that it is up, and to answer."""
    # Some of the others, the shell among them, check authorisation only if the sender asks them to.
    processors = _find("private.fed.client.client_req_processors:ClientRequestProcessors.request_processors")
    processors[:] = [each for each in processors if _SITE_REQUESTS.issuperset(each.get_topics())]
    # A job's process has commands of its own, and one of them returns its errors.
    commands = _find("private.fed.client.admin_commands:AdminCommands.commands")
    commands[:] = [each for each in commands if each.get_command_name() == AdminCommandNames.ABORT]

    register = _find("private.aux_runner:AuxRunner.register_aux_message_handler")

    def register_ours(runner: Any, topic: str, message_handle_func: Any) -> None:
        if topic in _SITE_TOPICS:
            register(runner, topic, message_handle_func)

    _replace("private.aux_runner:AuxRunner.register_aux_message_handler", register_ours)

    deploy = _find("private.fed.client.training_cmds:DeployProcessor.process")

    def deploy_ours(processor: Any, request: Any, engine: Any) -> Any:
        # nvflare empties the folder that the id names, and unpacks an app there, before it vets the app.
        if not _is_our_job(request.get_header(RequestHeader.JOB_ID), request.body):
            return error_reply(job.REFUSAL)
        return deploy(processor, request, engine)

    _replace("private.fed.client.training_cmds:DeployProcessor.process", deploy_ours)


def _is_our_job(job_id: Any, app: Any) -> bool:
    try:
        with zipfile.ZipFile(io.BytesIO(app)) as archive:
            entries = archive.infolist()
            return (
                str(uuid.UUID(job_id)) == job_id
                and len(app) + sum(entry.file_size for entry in entries) <= _LARGEST_APP
                and {entry.filename for entry in entries if entry.is_dir()} <= {"/", "./", "config/"}
                and job.is_ours((each.filename, archive.read(each)) for each in entries if not each.is_dir())
            )
    except Exception:
        return False


class _OwnAuthority:
    """Stands in for `ssl`, whose default context would trust public authorities as well as the kit's."""

    def __getattr__(self, name: str) -> Any:
        return getattr(ssl, name)

    def create_default_context(self, purpose: ssl.Purpose) -> ssl.SSLContext:
        serving = purpose == ssl.Purpose.CLIENT_AUTH
        return ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if serving else ssl.PROTOCOL_TLS_CLIENT)


def _is_free(port: int) -> bool:
    with socket.socket() as trial:
        try:
            trial.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True


def _ignore(*_: Any) -> None:
    pass


def _refuse(*_: Any) -> NoReturn:
    raise ValueError("Messages may not have attachments.")


def _find(path: str) -> Any:
    module, _, names = path.partition(":")
    found = import_module(f"nvflare.{module}")
    for name in filter(None, names.split(".")):
        found = getattr(found, name)
    return found


def _replace(path: str, value: Any) -> None:
    """Fail if the name has gone, rather than run with a gap in the lockdown."""
    _find(path)
    module, _, names = path.partition(":")
    owner, _, name = names.rpartition(".")
    setattr(_find(f"{module}:{owner}"), name, value)
