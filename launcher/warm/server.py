"""The fork server: imports the trainer's libraries, then gives each client a fork and reports its end.

Before each fork it checks that CUDA has not been initialised. A fork is killed when its client dies, and the
server with all its forks when the supervisor dies.
"""

from __future__ import annotations

import gc
import os
import select
import signal
import socket
import weakref
from contextlib import suppress
from pathlib import Path

from ..probe.install import prepare
from ..shared import jsonlines
from . import agent, client
from .fork import await_client
from .import_notes import note
from .importer import Importer, Unfit, check_fit
from .preload import Preload, Step
from .program import Program

QUIET_PERIOD = 500  # milliseconds without a request, after which the idle forks are replaced


class Forked(Exception):
    """Raised in a new fork, to take it out of the server's loop."""

    def __init__(self, channel: socket.socket) -> None:
        self.channel = channel


class Server:
    """Gives each client a fork, and tells it how that fork has ended.

    A fork of this size takes some 20 ms, so idle ones are made in advance: one for each slot, and one for the
    torchrun agent.
    """

    def __init__(self, listeners: dict[int, socket.socket]) -> None:
        self._listeners = listeners
        self._idle_forks: dict[int, socket.socket] = {}  # the channel to each, by pid
        self._clients: dict[int, socket.socket] = {}  # by the pid of their forks
        self._poll = select.poll()
        self._wakeup, self._wakeup_writer = socket.socketpair()

    def serve(self) -> socket.socket:
        """Serve clients. Returns only in a fork, with the channel over which it will be given its client."""
        self._wakeup_writer.setblocking(False)
        signal.set_wakeup_fd(self._wakeup_writer.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda number, frame: None)
        for each in (self._wakeup, *self._listeners.values()):
            self._poll.register(each, select.POLLIN)
        try:
            while True:
                self._poll_once()
        except Forked as forked:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for sockets in (
                self._listeners,
                self._idle_forks,
                self._clients,
                {0: self._wakeup, 1: self._wakeup_writer},
            ):
                for each in sockets.values():
                    each.close()
            return forked.channel

    def _poll_once(self) -> None:
        lacking = len(self._listeners) + (0 in self._listeners) - len(self._idle_forks)
        ready = dict(self._poll.poll(QUIET_PERIOD if lacking > 0 else None))
        if not ready:
            for _ in range(lacking):
                self._make_idle_fork()
        for pid, connection in self._clients.items():
            if connection.fileno() in ready:
                self._kill(pid)
        if self._wakeup.fileno() in ready:
            self._wakeup.recv(4096)
            self._reap()
        for slot, listener in self._listeners.items():
            if listener.fileno() in ready:
                self._accept(slot)

    def _make_idle_fork(self) -> None:
        check_fit()
        ours, theirs = socket.socketpair()
        try:
            pid = os.fork()
        except OSError:
            return  # out of memory or of processes, for now
        if pid == 0:
            ours.close()
            raise Forked(theirs)
        theirs.close()
        self._idle_forks[pid] = ours

    def _accept(self, slot: int) -> None:
        if not self._idle_forks:
            self._make_idle_fork()
        connection = self._listeners[slot].accept()[0]
        try:
            client.peer(connection)
            pid, channel = self._idle_forks.popitem()
            self._clients[pid] = connection
            self._poll.register(connection, select.POLLRDHUP)
            with channel, suppress(OSError):  # if the fork has just died, the client will hear of that
                client.send(channel, slot, descriptors=[connection.fileno()])
        except (PermissionError, KeyError):
            connection.close()

    def _kill(self, pid: int) -> None:
        os.kill(pid, signal.SIGKILL)
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        # Freeing a device's memory can take long, so do not wait here: SIGCHLD will report the end.
        self._poll.unregister(self._clients[pid])

    def _reap(self) -> None:
        for pid in [*self._idle_forks, *self._clients]:
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended and pid in self._idle_forks:
                self._idle_forks.pop(pid).close()
            elif ended:
                with self._clients.pop(pid) as connection:
                    with suppress(KeyError):
                        self._poll.unregister(connection)
                    with suppress(OSError):
                        client.send(connection, ("ended", status))


def _listen(address: str, slot: int) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(client.socket_name(address, slot))
    listener.listen()
    return listener


def _freeze_objects() -> None:
    """Keep the forks from touching the server's objects, as each page that a fork touches is copied."""
    gc.freeze()
    gc.enable()
    # At its exit a fork would take every operator out of torch again, and delete folders that all share.
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False


def main(address: str, notes: str) -> Program:
    """Run the server. Returns only in a fork, with the program that the fork is to run."""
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
        agent.prepare()
        _freeze_objects()
        channel = Server(importer.listeners).serve()
    except Unfit as reason:
        note(notes, "unfit", value=str(reason))
        os._exit(1)
    return await_client(channel, importer)
