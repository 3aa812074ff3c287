"""Makes a fork of the server into the process that `python ARGUMENTS` would have been.

It gets the same `__main__`, arguments, path, environment, folder, streams, umask, resource limits, priority
and signal masks, and gives the same tracebacks and exit statuses.
"""

from __future__ import annotations

import os
import resource
import signal
import socket
import sys
from contextlib import suppress
from functools import partial
from typing import Any

from ..probe.install import activate
from . import agent, client
from .import_notes import NOTES_VARIABLE, changes
from .importer import Importer, update
from .preload import stale_variable
from .program import Program, run, run_module, run_script


def await_client(channel: socket.socket, importer: Importer) -> Program:
    """Wait until the server passes a client, take over its process state, and return its program."""
    _reseed()
    try:
        with channel:
            slot, (descriptor,) = client.receive(channel)
        with socket.socket(fileno=descriptor) as connection:
            client.send(connection, ("ready", None))
            request, streams = client.receive(connection)
            if reason := _reason_to_refuse(request, slot, importer):
                client.send(connection, ("refused", reason))
                os._exit(0)
            os.setsid()
            client.send(connection, ("started", os.getpid()))
    except OSError:
        os._exit(1)
    _inherit(request, streams)
    return _program(request, importer)


def _reason_to_refuse(request: dict[str, Any], slot: int, importer: Importer) -> str | None:
    if request["python"] != sys.executable:
        return f"the fork server runs {sys.executable}, not {request['python']}"
    if request["cores"] != os.sched_getaffinity(0):  # thread pools have been sized by now
        return "the ranks are bound to other cores than the fork server"
    if request["role"] == "agent":
        return None
    name = stale_variable(importer.preload.envs[slot], request["env"], importer.read)
    return name and f"the variable {name} had changed"


def _program(request: dict[str, Any], importer: Importer) -> Program:
    is_module, words = client.parse(request["arguments"]) or (False, [])
    folder = os.getcwd() if is_module else os.path.dirname(os.path.realpath(words[0]))
    sys.path[:] = importer.path if getattr(sys.flags, "safe_path", False) else [folder, *importer.path]
    for entry in [entry for entry, finder in sys.path_importer_cache.items() if finder is None]:
        del sys.path_importer_cache[entry]  # the folder may exist by now
    sys.argv[:] = words
    if hasattr(sys, "orig_argv"):
        sys.orig_argv[:] = [sys.executable, *request["arguments"]]
    update(os.environ, changes(dict(os.environ), request["env"]))
    if request["role"] == "agent":
        return partial(
            run, partial(agent.run, words[0], importer.address), request["blocked"], exit_quickly=True
        )
    update(os.environ, {**importer.written, NOTES_VARIABLE: None})
    activate()
    main = partial(run_module if is_module else run_script, words[0])
    return partial(run, main, request["blocked"], exit_quickly=False)


def _inherit(request: dict[str, Any], streams: list[int]) -> None:
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(request["cwd"])
    os.umask(request["umask"])
    for limit, values in request["limits"].items():
        if resource.getrlimit(limit) != values:
            resource.setrlimit(limit, values)
    with suppress(PermissionError):
        os.setpriority(os.PRIO_PROCESS, 0, request["nice"])
    for number in signal.valid_signals():
        if number in request["ignored"]:
            signal.signal(number, signal.SIG_IGN)
        elif signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)


def _reseed() -> None:
    """Give torch and numpy fresh seeds, as in a new process. Python's `random` does that by itself."""
    sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
