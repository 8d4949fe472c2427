"""The site's end of a job: it hands each request to the site's own station."""

import logging
import os
from pathlib import Path

from nvflare.apis.event_type import EventType
from nvflare.apis.executor import Executor
from nvflare.apis.fl_constant import ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable, make_reply
from nvflare.apis.signal import Signal

from unpooled.site.server import SiteServer
from unpooled.transports.flare import job
from unpooled.transports.flare.workspace import SITE_CONFIG


class Answerer(Executor):
    """It takes no arguments, because the job's author would choose them."""

    def __init__(self) -> None:
        super().__init__()
        self._station: SiteServer | None = None

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        if event_type == EventType.START_RUN:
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
            self._station = self._station or SiteServer(Path(os.environ[SITE_CONFIG]))
            return Shareable({"data": self._station.handle(data)})
        except Exception:
            logging.getLogger(__name__).exception("The station could not answer.")
            return make_reply(ReturnCode.HANDLER_EXCEPTION)
