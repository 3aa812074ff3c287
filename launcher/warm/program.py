"""Runs a script or a module as `__main__`, and exits as the interpreter would."""

from __future__ import annotations

import _io
import atexit
import builtins
import ctypes
import gc
import io
import os
import runpy
import signal
import sys
import threading
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any, Callable, NoReturn

Program = Callable[[], None]


def run_module(name: str) -> None:
    _new_main()
    sys.argv[0] = "-m"
    runpy._run_module_as_main(name)  # type: ignore[attr-defined]


def run_script(file: str) -> None:
    # Not runpy: it takes `__main__` away again before the exit handlers run, which breaks their pickling.
    path = os.path.join(os.getcwd(), file) if sys.version_info >= (3, 9) else file
    loader = SourceFileLoader("__main__", path)
    scope = _new_main()
    scope.update(__file__=path, __cached__=None, __loader__=loader)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), scope)


def _new_main() -> dict[str, Any]:
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    return vars(main)


def run(program: Program, blocked: set[int], exit_quickly: bool) -> None:
    """Run the program and exit with its status. After a success it returns instead, unless `exit_quickly`."""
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
    if status or exit_quickly:
        exit_at_once(status)


def _print(error: BaseException) -> None:
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals is globals():
        trace = trace.tb_next
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error.with_traceback(trace), trace
    sys.excepthook(type(error), error, trace)


def exit_at_once(status: int) -> NoReturn:
    """Do all that the interpreter does at exit, except for the slow teardown of every module."""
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
    # In a fork the server's objects are frozen, so these are only what the fork has made.
    files = [each for each in gc.get_objects() if issubclass(type(each), _io._IOBase)]
    # From the outside in: text goes to a compressor, which writes its last block to a buffer.
    layers: dict[type, int] = {io.TextIOWrapper: 0, io.BufferedWriter: 2, io.BufferedRandom: 2, io.FileIO: 3}
    for file in sorted(files, key=lambda file: layers.get(type(file), 1)):
        with suppress(Exception):
            file.close()
