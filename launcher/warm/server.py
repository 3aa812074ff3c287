"""The fork server: imports the preload, then forks a process for each client and reports its end."""

from __future__ import annotations

import array
import gc
import os
import selectors
import signal
import socket
import sys
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable

from .. import jsonlines
from ..probe.install import prepare
from . import agent, client
from .fork import become
from .importer import Importer, Unfit, check_fit
from .preload import Preload, Step, stale_variable
from .witness import note

REQUEST_PATIENCE = 20.0  # seconds for a client to say what it wants


class Server:
    def __init__(self, importer: Importer) -> None:
        self._importer = importer
        self._clients: dict[int, socket.socket] = {}  # by the pid of their forks
        self._selector = selectors.PollSelector()
        self._bell, self._rope = socket.socketpair()

    def serve(self) -> Callable[[], None]:
        """Returns only in a fork, with what that is to run."""
        self._rope.setblocking(False)
        signal.set_wakeup_fd(self._rope.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda number, frame: None)
        self._selector.register(self._bell, selectors.EVENT_READ)
        for slot, listener in self._importer.listeners.items():
            self._selector.register(listener, selectors.EVENT_READ, slot)
        while True:
            key = self._selector.select()[0][0]
            if key.fileobj is self._bell:
                self._bell.recv(4096)
                self._report_deaths()
            elif key.fileobj in self._clients.values():
                self._kill(key.data)  # a client that has its fork says nothing more, so it has died
            elif program := self._accept(key.data):
                return program

    def _accept(self, slot: int) -> Callable[[], None] | None:
        connection = self._importer.listeners[slot].accept()[0]
        connection.settimeout(REQUEST_PATIENCE)
        streams = array.array("i")
        try:
            client.peer(connection)
            client.send(connection, "ready", None)
            for _, _, data in connection.recvmsg(1, socket.CMSG_SPACE(3 * streams.itemsize))[1]:
                streams.frombytes(data)
            (request,) = client.receive(connection)
            if reason := self._objection(request, slot):
                client.send(connection, "refused", reason)
                raise ConnectionRefusedError(reason)
            pid = os.fork()
        except OSError:
            connection.close()
            pid = None
        if pid == 0:
            self._leave(connection)
            return become(request, list(streams), self._importer)
        for descriptor in streams:
            os.close(descriptor)
        if pid:
            self._clients[pid] = connection
            self._selector.register(connection, selectors.EVENT_READ, pid)
        return None

    def _objection(self, request: dict[str, Any], slot: int) -> str | None:
        check_fit()
        if request["python"] != sys.executable:
            return f"the fork server runs {sys.executable}, not {request['python']}"
        if request["cores"] != os.sched_getaffinity(0):
            return "the ranks are bound to other cores than the fork server"  # thread pools are sized by now
        if request["role"] == "agent":
            return None
        name = stale_variable(self._importer.preload.envs[slot], request["env"], self._importer.read)
        return name and f"the variable {name} had changed"

    def _leave(self, connection: socket.socket) -> None:
        """In a fork: keep nothing of the server's, and tell the client whom to signal."""
        os.setsid()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        try:
            client.send(connection, "started", os.getpid())
        except OSError:
            os._exit(1)
        for each in (*self._importer.listeners.values(), *self._clients.values(), self._bell, self._rope):
            each.close()
        connection.close()

    def _report_deaths(self) -> None:
        for pid in list(self._clients):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                self._dismiss(pid, status)

    def _kill(self, pid: int) -> None:
        os.kill(pid, signal.SIGKILL)
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        # Freeing a device's memory can take long, so its death is left to ring the bell.
        self._selector.unregister(self._clients[pid])

    def _dismiss(self, pid: int, status: int) -> None:
        with self._clients.pop(pid) as connection:
            with suppress(KeyError):
                self._selector.unregister(connection)
            with suppress(OSError):
                client.send(connection, "ended", status)


def _listen(address: str, slot: int) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(client.socket_name(address, slot))
    listener.listen()
    return listener


def _settle() -> None:
    """Have forks leave the server's objects alone: each page that one of them touches is copied."""
    gc.freeze()
    gc.enable()
    # At its exit a fork would take every operator out of torch again, and delete folders that all share.
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False


def main(address: str, notes: str) -> Callable[[], None]:
    """Returns only in a fork, with what that is to run."""
    # A scheduler signals every process of a job. The ranks' time to save must not end with the server.
    signal.pthread_sigmask(signal.SIG_BLOCK, [getattr(signal, f"SIG{name}") for name in client.FORWARDED])
    with suppress(PermissionError):  # it leads a session already
        os.setsid()
    preload = Preload(*jsonlines.read(Path(notes))[0]["value"])
    preload = preload._replace(steps=[Step(*step) for step in preload.steps])
    importer = Importer(preload, address, {slot: _listen(address, slot) for slot in range(len(preload.envs))})
    note(notes, "pid", value=os.getpid())
    try:
        gc.disable()
        prepare()
        importer.run()
        agent.rehearse()
        _settle()
        return Server(importer).serve()
    except Unfit as reason:
        note(notes, "unfit", value=str(reason))
        os._exit(1)
