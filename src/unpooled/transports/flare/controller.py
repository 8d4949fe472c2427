"""The server's end of a job: it passes a request on to the sites, and holds their replies for collection."""

import threading
import time
from base64 import b64decode, b64encode
from dataclasses import dataclass, field
from typing import Any

from nvflare.apis.fl_constant import ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.impl.controller import Controller
from nvflare.apis.shareable import Shareable, make_reply
from nvflare.apis.signal import Signal

from unpooled.transports.carrier import MAX_MESSAGE
from unpooled.transports.flare import job

# nvflare's server holds one lock for the whole of a command, so no command waits long.
_WAIT = 0.5
_PING_TIMEOUT = 3.0
_ABANDONED = 60.0
_IDLE = 3600.0

Json = dict[str, Any]


@dataclass
class _Trip:
    """Each site's outcome is its reply, or else a word for why there is none."""

    pending: int
    outcomes: dict[str, bytes | str] = field(default_factory=dict)
    changed: threading.Condition = field(default_factory=threading.Condition)
    touched: float = field(default_factory=time.monotonic)


class Relay(Controller):
    def __init__(self) -> None:
        super().__init__()
        self._trips: dict[str, _Trip] = {}
        self._used = time.monotonic()
        self._retired = False

    def start_controller(self, fl_ctx: FLContext) -> None:
        engine = fl_ctx.get_engine()
        engine.register_app_command(job.SEND, self._send)
        engine.register_app_command(job.COLLECT, self._collect)
        engine.register_app_command(job.PING, self._ping)
        engine.register_app_command(job.RETIRE, self._retire)

    def control_flow(self, abort_signal: Signal, fl_ctx: FLContext) -> None:
        """Outlast the coordinator, so that its next process finds the sites' rows still loaded."""
        while not (abort_signal.triggered or self._retired) and time.monotonic() - self._used < _IDLE:
            time.sleep(0.2)
            for name, trip in list(self._trips.items()):
                if time.monotonic() - trip.touched > _ABANDONED:
                    self._trips.pop(name, None)

    def stop_controller(self, fl_ctx: FLContext) -> None:
        pass

    def _retire(self, topic: str, command: Json, fl_ctx: FLContext) -> Json:
        """Unlike nvflare's own abort, this keeps nobody waiting while the sites stop."""
        self._retired = True
        return {"retired": True}

    def _ping(self, topic: str, command: Json, fl_ctx: FLContext) -> Json:
        self._used = time.monotonic()
        sites = command["sites"]
        replies = fl_ctx.get_engine().send_aux_request(sites, topic, Shareable(), _PING_TIMEOUT, fl_ctx, True)
        return {
            "ready": [site for site, reply in replies.items() if reply.get_return_code() == ReturnCode.OK]
        }

    def _send(self, topic: str, command: Json, fl_ctx: FLContext) -> Json:
        request = b64decode(command["request"])
        if len(request) > MAX_MESSAGE:
            raise ValueError("The request is too large.")
        trip = self._trips[command["trip"]] = _Trip(len(command["sites"]))
        for site in command["sites"]:
            arguments = (fl_ctx.get_engine(), trip, site, request, command["timeout"])
            threading.Thread(target=_ask, args=arguments, daemon=True).start()
        return self._collect(topic, command, fl_ctx)

    def _collect(self, topic: str, command: Json, fl_ctx: FLContext) -> Json:
        trip = self._trips[command["trip"]]
        self._used = trip.touched = time.monotonic()
        replies, failures, room = {}, {}, MAX_MESSAGE if command.get("large") else job.SMALL
        with trip.changed:
            trip.changed.wait_for(lambda: not trip.pending, _WAIT)
            for site, outcome in list(trip.outcomes.items()):
                if isinstance(outcome, str):
                    failures[site] = outcome
                elif len(outcome) <= room:
                    replies[site] = b64encode(outcome).decode()
                    room -= len(outcome)
                else:
                    continue
                del trip.outcomes[site]
            if not trip.pending and not trip.outcomes:
                self._trips.pop(command["trip"], None)
            return {"replies": replies, "failures": failures, "more": bool(trip.outcomes)}


def _ask(engine: Any, trip: _Trip, site: str, request: bytes, timeout: float) -> None:
    with engine.new_context() as context:
        replies = engine.send_aux_request(
            [site], job.SEND, Shareable({"data": request}), timeout, context, True
        )
    reply = (replies or {}).get(site, make_reply(ReturnCode.COMMUNICATION_ERROR))
    code = reply.get_return_code()
    outcome: bytes | str = job.BROKEN if code in (ReturnCode.OK, ReturnCode.HANDLER_EXCEPTION) else job.LOST
    if code == ReturnCode.OK and isinstance(data := reply.get("data"), bytes) and len(data) <= MAX_MESSAGE:
        outcome = data
    with trip.changed:
        trip.outcomes[site] = outcome
        trip.pending -= 1
        trip.changed.notify()
