"""What the server and the sites plug in to nvflare, to vet jobs and to start them."""

import os
import subprocess
from pathlib import Path
from typing import Any

from nvflare.apis.app_validation import AppValidator
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContext
from nvflare.apis.job_launcher_spec import (
    JobHandleSpec,
    JobLauncherSpec,
    JobProcessArgs,
    JobReturnCode,
    add_launcher,
)
from nvflare.utils.job_launcher_utils import get_client_job_args, get_credential_env, get_server_job_args

from unpooled.transports.flare import job, processes

# Each coordinator needs one, and a server must not be able to fill a site with processes.
_MAX_SITE_JOBS = 16


class Validator(AppValidator):
    def validate(self, app_folder: str) -> tuple[str, dict[str, Any]]:
        paths = [path for path in Path(app_folder).rglob("*") if not path.is_dir()]
        files = [(path.relative_to(app_folder).as_posix(), path.read_bytes()) for path in paths]
        return "" if job.is_ours(files) else job.REFUSAL, {}


class _Handle(JobHandleSpec):
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self._process = process

    def terminate(self) -> None:
        self._process.kill()

    def wait(self) -> None:
        self._process.wait()

    def poll(self) -> Any:
        codes = {None: JobReturnCode.UNKNOWN, 0: JobReturnCode.SUCCESS}
        return codes.get(self._process.poll(), JobReturnCode.EXECUTION_ERROR)


class Launcher(JobLauncherSpec):
    """Starts jobs through `child`, in this process group, with no folder of the job's on the import path."""

    def __init__(self) -> None:
        super().__init__()
        self._started: list[subprocess.Popen[bytes]] = []

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        if event_type == EventType.BEFORE_JOB_LAUNCH:
            add_launcher(self, fl_ctx)

    def launch_job(self, job_meta: dict[str, Any], fl_ctx: FLContext) -> _Handle:
        given = fl_ctx.get_prop(FLContextKey.JOB_PROCESS_ARGS)
        at_site = JobProcessArgs.CLIENT_NAME in given
        self._started = [process for process in self._started if process.poll() is None]
        if at_site and len(self._started) >= _MAX_SITE_JOBS:
            raise RuntimeError("Too many jobs are running.")
        listed = get_client_job_args if at_site else get_server_job_args
        names = listed(include_exe_module=False, include_set_options=False)
        arguments = [str(part) for name in names for part in given.get(name, ())]
        flag, options = given[JobProcessArgs.OPTIONS]
        command = processes.command(
            "site-job" if at_site else "server-job", [*arguments, flag, *options.split()]
        )
        process = subprocess.Popen(command, env=os.environ | get_credential_env(given))
        self._started.append(process)
        return _Handle(process)
