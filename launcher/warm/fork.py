"""Makes a fork of the server into the process that `python ARGUMENTS` would have been."""

from __future__ import annotations

import _io
import atexit
import builtins
import ctypes
import gc
import io
import os
import resource
import runpy
import signal
import sys
import threading
from contextlib import suppress
from functools import partial
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any, Callable, NoReturn

from ..probe.install import activate
from . import agent, client
from .importer import Importer, update
from .witness import NOTES_VARIABLE, changes


def become(request: dict[str, Any], streams: list[int], importer: Importer) -> Callable[[], None]:
    _inherit(request, streams)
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
        return partial(_run, partial(agent.run, words[0], importer.address), request["blocked"], hurry=True)
    update(os.environ, {**importer.written, NOTES_VARIABLE: None})
    _reseed()
    activate()
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    return partial(
        _run, partial(_module if is_module else _script, words[0]), request["blocked"], hurry=False
    )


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
    """Python's own `random` sees to itself."""
    sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()


def _module(name: str) -> None:
    sys.argv[0] = "-m"
    runpy._run_module_as_main(name)  # type: ignore[attr-defined]


def _script(file: str) -> None:
    # Not runpy: it takes `__main__` away again before the exit handlers run, which breaks their pickling.
    path = os.path.join(os.getcwd(), file) if sys.version_info >= (3, 9) else file
    loader = SourceFileLoader("__main__", path)
    scope = vars(sys.modules["__main__"])
    scope.update(__file__=path, __cached__=None, __loader__=loader)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), scope)


def _run(program: Callable[[], None], blocked: set[int], hurry: bool) -> None:
    try:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        program()
    except SystemExit as error:
        if error.code is None or (isinstance(error.code, int) and not error.code):
            status = 0
        elif isinstance(error.code, int):
            status = error.code & 0xFF
        else:
            print(error.code, file=sys.stderr)
            status = 1
    except BaseException as error:
        _print(error)
        status = -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    else:
        status = 0
    if status or hurry:
        _exit_quickly(status)


def _print(error: BaseException) -> None:
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals is globals():
        trace = trace.tb_next
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error.with_traceback(trace), trace
    sys.excepthook(type(error), error, trace)


def _exit_quickly(status: int) -> NoReturn:
    """All that the interpreter does at its exit but the slow part, taking every module apart."""
    with suppress(BaseException):
        threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    _close_files()
    ctypes.CDLL(None).fflush(None)
    if status < 0:
        signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


def _close_files() -> None:
    # The server's objects are frozen, so these are only what the fork has made.
    files = [each for each in gc.get_objects() if issubclass(type(each), _io._IOBase)]
    # From the outside in: text goes to a compressor, which writes its last block to a buffer.
    layers = {io.TextIOWrapper: 0, io.BufferedWriter: 2, io.BufferedRandom: 2, io.FileIO: 3}
    for file in sorted(files, key=lambda file: layers.get(type(file), 1)):
        with suppress(Exception):
            file.close()
