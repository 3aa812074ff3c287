"""Keeps a Python process of a check from the user's files, the network and experiment trackers.

These guards stand in for what the machine's kernel does not offer, and see only what Python itself does.
"""

from __future__ import annotations

import errno
import fcntl
import functools
import os
import socket
import sys
import threading
from typing import Any

from ...shared.paths import is_under
from ...shared.rehearsal import GUARDS_VARIABLE, MIRROR
from ...shared.variables import CHECK_VARIABLE
from ..imports import after_import
from ..patching import around, around_everywhere
from ..remedies.data_parallel.side_effects import TRACKERS_OFF
from ..shadow import NATIVE, Native
from .mirror import Mirror

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# By audit event: the positions of each path that it changes, and of that path's folder descriptor.
_CHANGES_ENTRY: dict[str, list[tuple[int, int | None]]] = {
    "os.mkdir": [(0, 2)],
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
    "os.symlink": [(1, 2)],
    "os.link": [(1, 3)],
}
_CHANGES_FILE: dict[str, list[tuple[int, int | None]]] = {
    "os.link": [(0, 2)],  # a write through a hard link would reach the real file
    "os.chmod": [(0, 2)],
    "os.chown": [(0, 3)],
    "os.utime": [(0, 3)],
    "os.truncate": [(0, None)],
    "os.setxattr": [(0, None)],
    "os.removexattr": [(0, None)],
    "sqlite3.connect": [(0, None)],
}


def install() -> None:
    scratch, guards = os.environ[CHECK_VARIABLE], os.environ.get(GUARDS_VARIABLE, "").split()
    _silence_trackers(f"file://{scratch}/mlruns")
    if "network" in guards:
        sys.addaudithook(_refuse_connections)
    if "files" in guards:
        files = _Files(scratch)
        sys.addaudithook(files.audit)
        for native in (each for each in NATIVE if each.writes):
            after_import(native.module, functools.partial(files.watch, native))


def _silence_trackers(store: str) -> None:
    """Done here, after any `setup` line. And a script's own arguments would win over the environment."""
    for name in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "MLFLOW_REGISTRY_URI"):
        os.environ.pop(name, None)
    os.environ.update(TRACKERS_OFF, MLFLOW_TRACKING_URI=store)

    def init(original: Any, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **{**kwargs, "mode": "disabled"})

    def client(original: Any, self: Any, tracking_uri: Any = None, *args: Any, **kwargs: Any) -> None:
        original(self, store, *args, **kwargs)

    def on_wandb(wandb: Any) -> None:
        around_everywhere(wandb, "init", init)
        around_everywhere(wandb, "login", lambda *_, **__: True)

    def on_mlflow(mlflow: Any) -> None:
        around_everywhere(mlflow, "set_tracking_uri", lambda *_, **__: None)
        around(getattr(mlflow, "MlflowClient", None), "__init__", client)

    after_import("wandb", on_wandb)
    after_import("mlflow", on_mlflow)


def _refuse_connections(event: str, args: tuple[Any, ...]) -> None:
    """The ranks reach each other through torch's native code, which this does not see."""
    if event == "socket.connect" and args[0].family != socket.AF_UNIX and args[0].type == socket.SOCK_STREAM:
        raise OSError(errno.ENETUNREACH, os.strerror(errno.ENETUNREACH))


class _Files:
    """Makes room in the mirror for each write, and refuses one that would still leave the scratch folder."""

    def __init__(self, scratch: str) -> None:
        self.scratch, self.mirror = scratch, Mirror(os.path.join(scratch, MIRROR))
        self._thread = threading.local()

    def audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            if args[2] & _WRITING:
                self._admit(args[0], None, follows=True, keep_content=not args[2] & os.O_TRUNC)
        elif event in _CHANGES_ENTRY or event in _CHANGES_FILE:
            for follows, table in ((False, _CHANGES_ENTRY), (True, _CHANGES_FILE)):
                for path, folder in table.get(event, ()):
                    if event != "os.mkdir" or not os.path.lexists(args[path]):  # it fails by itself then
                        self._admit(args[path], None if folder is None else args[folder], follows)

    def watch(self, native: Native, module: Any) -> None:
        def write(original: Any, *args: Any, **kwargs: Any) -> Any:
            path = args[native.position] if len(args) > native.position else kwargs.get(native.keyword)
            self._admit(path, None, follows=True, keep_content=False)
            return original(*args, **kwargs)

        around_everywhere(module, native.name, write)

    def _admit(self, given: Any, folder: int | None, follows: bool, keep_content: bool = True) -> None:
        if not isinstance(given, (str, bytes, os.PathLike)) or getattr(self._thread, "busy", False):
            return
        start = os.readlink(f"/proc/self/fd/{folder}") if folder is not None and folder >= 0 else ""
        path = os.path.join(start, os.fsdecode(given)).rstrip(os.sep)
        if not self._is_allowed(path, follows) and is_under(os.path.abspath(path), self.mirror.root):
            self._make_room(os.path.abspath(path), follows, keep_content)
        if not self._is_allowed(path, follows):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), path)

    def _is_allowed(self, path: str, follows: bool) -> bool:
        real = os.path.realpath(path if follows else os.path.dirname(path))
        is_stream = path in ("/dev/stdout", "/dev/stderr")
        return is_stream or any(is_under(real, folder) for folder in (self.scratch, "/dev", "/proc"))

    def _make_room(self, path: str, follows: bool, keep_content: bool) -> None:
        self._thread.busy, lock = True, os.open(self.scratch, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)  # other ranks write to the same folders
            self.mirror.unlink_way(path if follows else os.path.dirname(path))
            if follows and self.mirror.leads_out(path) and os.path.isfile(path):
                self.mirror.copy(path, keep_content)
        finally:
            os.close(lock)
            self._thread.busy = False
