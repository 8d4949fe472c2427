"""The site's end of a job: it hands each request to the site's own station."""

import fcntl
import logging
import os
import secrets
from pathlib import Path

from nvflare.apis.event_type import EventType
from nvflare.apis.executor import Executor
from nvflare.apis.fl_constant import FLContextKey, ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable, make_reply
from nvflare.apis.signal import Signal

from unpooled.site.station import Station
from unpooled.transports.carrier import MAX_MESSAGE
from unpooled.transports.flare import job
from unpooled.transports.flare.workspace import SITE_CONFIG


class Answerer(Executor):
    """It takes no arguments, because the job's author would choose them."""

    def __init__(self) -> None:
        super().__init__()
        self._station: Station | None = None
        self._mark = secrets.token_bytes(16)

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        if event_type == EventType.START_RUN:
            self._turns = Path(fl_ctx.get_prop(FLContextKey.WORKSPACE_ROOT), "station.lock")
            engine = fl_ctx.get_engine()
            engine.register_aux_message_handler(job.SEND, self._answer)
            engine.register_aux_message_handler(job.PING, lambda **_: make_reply(ReturnCode.OK))

    def execute(
        self, task_name: str, shareable: Shareable, fl_ctx: FLContext, abort_signal: Signal
    ) -> Shareable:
        return make_reply(ReturnCode.TASK_UNKNOWN)

    def _answer(self, topic: str, request: Shareable, fl_ctx: FLContext) -> Shareable:
        data = request.get("data")
        if not isinstance(data, bytes):
            return make_reply(ReturnCode.BAD_REQUEST_DATA)
        try:
            reply = self._take_turn(data)
            if len(reply) > MAX_MESSAGE:
                raise ValueError(f"A reply of {len(reply):,} bytes is over the limit of {MAX_MESSAGE:,}.")
            return Shareable({"data": reply})
        except Exception:
            logging.getLogger(__name__).exception("The station could not answer.")
            return make_reply(ReturnCode.HANDLER_EXCEPTION)

    def _take_turn(self, request: bytes) -> bytes:
        """Jobs share one audit log, so one answers at a time, and never from stale state."""
        with open(os.open(self._turns, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0) as turns:
            fcntl.flock(turns, fcntl.LOCK_EX)
            if turns.read() != self._mark:
                self._station = None
                os.pwrite(turns.fileno(), self._mark, 0)
            if self._station is None:
                self._station = Station(Path(os.environ[SITE_CONFIG]))
            return self._station.handle(request)
