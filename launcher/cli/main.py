"""The entry point: picks the verb, and turns a user's mistake into one message."""

import gc
import io
import os
import signal
import sys
from importlib import import_module

from launcher import __version__
from launcher.config.verbs import VERBS
from launcher.util.errors import UsageError, nearest
from launcher.util.signals import restoring_handlers


def main(argv: list[str] | None = None) -> int:
    """Run `launch` with these arguments and return its exit status."""
    arguments = sys.argv[1:] if argv is None else argv
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # for an ASCII locale
    if arguments[:1] == ["--version"]:
        print(f"launch {__version__}")
        return 0
    try:
        verb, rest = _verb(arguments)
        # Imported on demand, so that `status` and `diagnose` never pay for Hydra.
        with restoring_handlers():
            return int(import_module(f"launcher.cli.{verb}").main(rest))
    except UsageError as error:
        print(f"launch: {error}", file=sys.stderr)
        return 2
    except SystemExit as leaving:  # argparse, after a wrong option or --help
        return int(leaving.code or 0)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # `launch status | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def program() -> int:
    """The console script: `main`, for a process that exits straight afterwards."""
    status = main()
    gc.freeze()  # otherwise Python spends 0.1 s at exit on collecting Hydra's objects
    return status


def _verb(arguments: list[str]) -> tuple[str, list[str]]:
    first = arguments[0] if arguments else ""
    if first in VERBS:
        return first, arguments[1:]
    if first.isalpha() and (hint := nearest(first, VERBS)):
        raise UsageError(f"There is no verb {first!r}.{hint}")
    return "run", arguments
