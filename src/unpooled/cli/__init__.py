"""The `unpooled` command."""

import atexit
import gc
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from itertools import pairwise

from unpooled.errors import UnpooledError, UnpooledWarning, Waiting, without_passwords


def _apart_from_url(words: Sequence[str]) -> list[str]:
    """--url keeps its address whole, and its password may be a word that a message needs."""
    pairs = pairwise(["", *words])
    return [word for before, word in pairs if before != "--url" and not word.startswith("--url=")]


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. Bad input exits with 2 and a message, and waiting for sites with 3."""
    from cyclopts import CycloptsError, UnknownOptionError

    from unpooled.cli import analyses, commands, plans, simulate  # noqa: F401
    from unpooled.cli.app import app
    from unpooled.report.layout import printable

    if arguments is None:
        # Python would otherwise search all of its modules for garbage as it ends.
        atexit.register(gc.freeze)
        if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may lack a letter of a site's name.
            sys.stdout.reconfigure(errors="backslashreplace")
        # Leaving by an exception lets a command stop what it started.
        for name in {"SIGTERM", "SIGHUP"} & set(dir(signal)):
            if signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
                signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))
    try:
        with warnings.catch_warnings(action="ignore", category=UnpooledWarning):  # Commands print their own.
            app(arguments, exit_on_error=False, print_error=False, result_action="return_value")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    except (UnpooledError, CycloptsError, OSError) as error:
        text = str(error)
        if isinstance(error, UnknownOptionError):  # What follows its name may be a password.
            typed = error.token.keyword or error.token.value
            text = text.replace(typed, typed.partition("=")[0] if typed.startswith("--") else typed[:2])
        text = without_passwords(text, _apart_from_url(sys.argv[1:] if arguments is None else arguments))
        print(f"unpooled: {printable(' '.join(text.split()))}", file=sys.stderr)
        return 3 if isinstance(error, Waiting) else 2
    return 0
