"""Where every process that runs nvflare starts, so that none escapes the lockdown or outlives its parent."""

import os
import shutil
import sys
import threading
import time
from pathlib import Path


def _follow(parent: int, scratch: str | None) -> None:
    while os.getppid() == parent:
        time.sleep(0.1)
    if scratch:
        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)


def main(kind: str, parent: str, *arguments: str) -> None:
    scratch = arguments[0] if kind == "link" else None
    threading.Thread(target=_follow, args=(int(parent), scratch), daemon=True).start()

    from unpooled.transports.flare import lockdown

    if kind == "link":
        from unpooled.transports.flare import link

        folder, kit, channel = arguments
        lockdown.everywhere()
        try:
            link.run(Path(folder), Path(kit), int(channel))
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    else:
        lockdown.run(kind, arguments)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except SystemExit as end:
        os._exit(end.code if isinstance(end.code, int) else 0)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    # nvflare's threads would keep the interpreter alive.
    os._exit(1)
