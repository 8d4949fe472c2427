"""The coordinator's session: it finds or starts a job, and keeps at a trip until the carrier ends it."""

import logging
import socket
import ssl
import tempfile
import time
import uuid
from base64 import b64decode, b64encode
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from nvflare.fuel.flare_api.api_spec import InternalError, InvalidTarget, JobNotFound, JobNotRunning, NoReply
from nvflare.fuel.flare_api.flare_api import new_secure_session
from nvflare.fuel.hci.proto import MetaStatusValue

from unpooled.errors import listing
from unpooled.transports.carrier import MAX_MESSAGE
from unpooled.transports.flare import channel, job, kits
from unpooled.transports.flare.channel import Obstacle, Order, Reply

# This bounds a stall, not a transfer: nvflare waits on while bytes are moving.
_COMMAND_TIMEOUT = 15.0
# Bytes a second, for the server to repack a message once it has arrived.
_SLOWEST_RELAY = 2**20
_START_TIMEOUT = 90.0
_LIVE = ("SUBMITTED", "DISPATCHED", "RUNNING")
_JOB_TROUBLE = (InternalError, JobNotFound, JobNotRunning, NoReply)


def run(folder: Path, kit: Path, descriptor: int) -> None:
    logging.basicConfig(format="%(asctime)s %(process)d %(levelname)s %(name)s: %(message)s")
    line = socket.socket(fileno=descriptor)
    card = kits.read(kit, "coordinator")
    order = channel.receive(line)
    while obstacle := _knock(kit, card):
        channel.send(line, obstacle)
        time.sleep(0.5)
    session = new_secure_session(card.name, str(folder), command_timeout=_COMMAND_TIMEOUT)
    courier = _Courier(session, card, line)
    try:
        while isinstance(order, Order):
            courier.deliver(order)
            order = channel.receive(line)
    except Exception:
        courier.report(f"The connection to the server at {card.host}:{card.port} was lost.")
        raise


def _knock(kit: Path, card: kits.Card) -> Obstacle | None:
    """Try a TLS handshake, because nvflare reports a bad certificate as it does a server that is down."""
    server = f"The server at {card.host}:{card.port}"
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(kit / kits.AUTHORITY)
    try:
        context.load_cert_chain(kit / kits.CERTIFICATE, kit / kits.KEY)
    except ssl.SSLError:
        return Obstacle(f"The private key in {kit} does not match its certificate.", final=True)
    try:
        with socket.create_connection((card.dial, card.port), timeout=5) as plain:
            context.wrap_socket(plain, server_hostname=card.host).close()
    except ssl.SSLCertVerificationError as error:
        text = f"{server} has a certificate that this kit does not trust ({error.verify_message})."
        return Obstacle(f"{text} All kits must come from the same provisioning.", final=True)
    except OSError as error:
        return Obstacle(f"{server} is unreachable: {error.strerror or error}.")
    return None


def _names(sites: Iterable[str]) -> str:
    ordered = sorted(sites)
    return listing(ordered, len(ordered))


def _absence(sites: set[str]) -> str:
    return f"No reply came from {_names(sites)}: not connected to the server."


class _Courier:
    def __init__(self, session: Any, card: kits.Card, line: socket.socket) -> None:
        self._session = session
        self._card = card
        self._line = line
        self._job: str | None = None
        self._members: set[str] = set()

    def report(self, text: str | None, final: bool = False) -> None:
        channel.send(self._line, Obstacle(text, final))

    def deliver(self, order: Order) -> None:
        waiting = set(order.sites)
        while waiting:
            if self._job is None or not waiting <= self._members:
                self._job = self._ready_job(waiting)
            self.report(None)
            with suppress(*_JOB_TROUBLE):
                self._exchange(self._job, order, waiting)
            if waiting:
                self._job = None

    def _exchange(self, job_id: str, order: Order, waiting: set[str]) -> None:
        """Pass on replies, taking their sites out of `waiting`, until the rest can't come in this job."""
        trip = {"trip": uuid.uuid4().hex}
        start = {
            "request": b64encode(order.request).decode(),
            "sites": sorted(waiting),
            "timeout": order.timeout,
        }
        news = self._command(job_id, job.SEND, trip | start, len(order.request))
        away: set[str] = set()
        while True:
            for site in waiting.intersection(news["replies"]):
                channel.send(self._line, Reply(site, b64decode(news["replies"][site])))
                waiting.remove(site)
            if broken := [site for site, why in news["failures"].items() if why == job.BROKEN]:
                self.report(f"{_names(broken)} could not answer. The reason is in the site's own log.", True)
            if not waiting or news["failures"]:
                return
            if news["more"]:
                news = self._command(job_id, job.COLLECT, trip | {"large": True}, MAX_MESSAGE)
                continue
            # A site's parent process answers this, so a long computation is never taken for a crash.
            running = self._running(waiting)
            # A site that is back in touch may have lost its reply meanwhile.
            if any(job_id not in jobs or site in away for site, jobs in running.items()):
                return
            away = waiting - set(running)
            self.report(_absence(away) if away else None)
            news = self._command(job_id, job.COLLECT, trip)

    def _command(self, job_id: str, topic: str, data: dict[str, Any], size: int = 0) -> Any:
        self._session.set_timeout(_COMMAND_TIMEOUT + size / _SLOWEST_RELAY)
        return self._session.do_app_command(job_id, topic, data)

    def _running(self, sites: set[str]) -> dict[str, set[str]]:
        """The jobs at each of these sites that is up."""
        known = sites & {client.name for client in self._session.get_connected_client_list()}
        running: dict[str, set[str]] = {}
        # With no timeout of ours, the server gives up on a silent site before we give up on the server.
        self._session.unset_timeout()
        try:
            rows = self._session.get_client_job_status(sorted(known)) if known else None
        except InvalidTarget:
            rows = None
        self._session.set_timeout(_COMMAND_TIMEOUT)
        for row in rows or ():
            if row["status"] not in (MetaStatusValue.NO_REPLY, MetaStatusValue.ERROR):
                running.setdefault(row["client_name"], set()).add(row.get("job_id", ""))
        return running

    def _ready_job(self, sites: set[str]) -> str:
        """Use this coordinator's newest job, so that several of its processes settle on the same one."""
        unready: dict[str, float] = {}
        submitted = None
        while True:
            jobs = self._session.list_jobs(detailed=True, reverse=True, name_prefix=job.NAME, limit=200)
            own = [meta for meta in jobs if meta["submitter_name"] == self._card.name]
            live = [meta for meta in own if meta["status"] in _LIVE]
            members = set(live[0]["deploy_map"]["app"]) - {kits.SERVER} if live else set()
            running = self._running(sites | members)
            if absent := sites - set(running):
                self.report(_absence(absent))
                time.sleep(0.3)
                continue

            if live and sites <= members:
                job_id, begun = live[0]["job_id"], live[0]["status"] == "RUNNING"
                silent = sites - self._ping(job_id, sites) if begun else sites
                if not silent:
                    self._retire(live[1:])
                    self._members = members
                    return str(job_id)
                self.report(f"No reply came from {_names(silent)}: the job has not started there.")
                late = time.monotonic() - unready.setdefault(job_id, time.monotonic()) > _START_TIMEOUT
                # The sites were asked after the job was seen to run, so one that lacks it has lost it.
                if not late and not (begun and any(job_id not in running[site] for site in sites)):
                    time.sleep(0.1)
                    continue
            for meta in own:
                if meta["job_id"] == submitted and (refusals := _refusals(meta)):
                    self.report(f"The job was refused ({refusals}). Do all run the same version?", True)
            self.report(f"No reply came from {_names(sites)}: the job has not started there.")
            submitted = self._submit(sorted(running))
            self._retire(live)

    def _ping(self, job_id: str, sites: set[str]) -> set[str]:
        try:
            return set(self._command(job_id, job.PING, {"sites": sorted(sites)})["ready"])
        except _JOB_TROUBLE:
            return set()

    def _retire(self, jobs: list[dict[str, Any]]) -> None:
        for meta in jobs:
            with suppress(*_JOB_TROUBLE):
                self._command(meta["job_id"], job.RETIRE, {})

    def _submit(self, sites: list[str]) -> str:
        with tempfile.TemporaryDirectory() as scratch:
            job.write(Path(scratch, job.NAME), sites)
            return str(self._session.submit_job(str(Path(scratch, job.NAME))))


def _refusals(meta: dict[str, Any]) -> str:
    return "; ".join(line for line in meta.get("job_deploy_detail", ()) if job.REFUSAL in line)
