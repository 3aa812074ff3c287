"""Imports a preload into the server as the cold ranks did, and checks that the result is safe to fork."""

from __future__ import annotations

import ctypes
import importlib
import os
import socket
import sys
import threading
from contextlib import suppress
from typing import Any, Iterator

from .import_notes import changes, is_users, source_of
from .preload import Preload, Step
from .throttle import ImportThrottle

# Without it, asking whether there is a GPU starts the driver, which does not survive a fork.
NVML_CUDA_CHECK = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
CUDA_ERROR_NOT_INITIALIZED = 3


class Unfit(Exception):
    """A fork of this process would not behave like a fresh one."""


class Importer:
    """Replays the ranks' imports, each with the environment and `sys.path` that it had in the rank.

    One process imports for all slots until they differ, and then splits into one process for each. Lightning,
    for one, reads RANK when it is imported, and a script may pick its GPU before it imports torch.
    """

    def __init__(self, preload: Preload, address: str, listeners: dict[int, socket.socket]) -> None:
        self.preload = preload
        self.address = address
        self.listeners = listeners  # the sockets of the slots that this process serves
        self.read: set[str] = set()  # the variables that imports have looked at
        self.written: dict[str, str | None] = {}  # and those that they have set
        self.path = list(sys.path)  # a fresh interpreter's, with what imports have added
        self._per_slot = {name for env in preload.envs for name in changes(preload.envs[0], env)}
        self._before = dict(os.environ)

    def run(self) -> None:
        known = set(sys.modules)
        throttle: Any = ImportThrottle(self.listeners)
        sys.meta_path.insert(0, throttle)
        for step in self.preload.steps:
            self._import(step)
        sys.meta_path.remove(throttle)
        for name in set(sys.modules) - known:
            file = source_of(sys.modules[name])
            if file and is_users(name, file):
                raise Unfit(f"a library imports {file}, which may be edited")

    def _import(self, step: Step) -> None:
        if step.module in sys.modules:
            return
        if any(each != step.changes[0] for each in step.changes):
            self._split_by_slot()
        slot = min(self.listeners)
        update(os.environ, changes(dict(os.environ), self.preload.envs[slot]))
        update(os.environ, {**self.written, **step.changes[slot], **NVML_CUDA_CHECK})
        self._before = dict(os.environ)
        sys.path[:] = step.path
        plain = type(os.environ)
        os.environ.__class__ = self._watched(plain)
        # The rank's own import will fail in the same way, where its script can see that.
        with suppress(Exception):
            importlib.import_module(step.module)
        os.environ.__class__ = plain
        self.written.update(changes(self._before, dict(os.environ)))
        self.path += [entry for entry in sys.path if entry not in step.path]

    def _watched(self, plain: Any) -> Any:
        """A subclass for `os.environ` that notes which variables an import reads."""
        # Whoever goes through all names makes a copy for a subprocess, or searches by prefix. That does
        # not make every variable matter. Such a look-up is known by its very string object.
        listed: dict[int, str] = {}

        def list_names(environ: Any) -> Iterator[str]:
            for name in plain.__iter__(environ):
                yield listed.setdefault(id(name), name)

        def look_up(environ: Any, name: str) -> str:
            if id(name) not in listed:
                self.read.add(name)
                if name in self._per_slot:
                    self._split_by_slot()
            return plain.__getitem__(environ, name)

        return type(plain.__name__, (plain,), {"__iter__": list_names, "__getitem__": look_up})

    def _split_by_slot(self) -> None:
        """Fork one server for each slot, each with that slot's environment."""
        if len(self.listeners) == 1:
            return
        check_fit()
        mine = next((slot for slot in list(self.listeners)[1:] if os.fork() == 0), 0)
        for slot in set(self.listeners) - {mine}:
            self.listeners.pop(slot).close()
        own = changes(self.preload.envs[0], self.preload.envs[mine])
        update(self._before, own)
        update(os.environ, own)


def update(env: Any, changed: dict[str, str | None]) -> None:
    for name, value in changed.items():
        if value is None:
            env.pop(name, None)
        else:
            env[name] = value


def cuda_started() -> bool:
    """Whether CUDA is initialised. Asks the driver as well as torch, as any library may have started it."""
    cuda = sys.modules.get("torch.cuda")
    if getattr(cuda, "_initialized", False):
        return True
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != CUDA_ERROR_NOT_INITIALIZED


def check_fit() -> None:
    """Raise `Unfit` if this process has started CUDA or a thread, neither of which survives a fork."""
    if cuda_started():
        raise Unfit("an import initialises CUDA")
    for thread in threading.enumerate():
        if thread is not threading.main_thread():
            raise Unfit(f"an import starts the thread {thread.name}")
