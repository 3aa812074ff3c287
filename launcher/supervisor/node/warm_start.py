"""Keeps a node's fork server, and decides whether an attempt can start from it."""

import os
import re
import secrets
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from launcher.command import Invocation, wrap_in_shell
from launcher.run.plan import Plan
from launcher.shared import jsonlines
from launcher.shared.paths import PACKAGE
from launcher.shared.variables import ATTEMPT_VARIABLE
from launcher.supervisor.node.process_tree import ProcessTree
from launcher.warm import client
from launcher.warm.import_notes import NOTES_VARIABLE, note
from launcher.warm.preload import Preload, edited, from_notes, stale_variable

PATIENCE = 20.0  # seconds for an interpreter to start, or for a killed process to go
# For a server's imports. The time to the first step, which stands for a cold start, may be mostly other work.
SHORTEST_WAIT, LONGEST_WAIT = 2.0, 120.0


class Notes:
    """A file that cold ranks and the fork server append to. It holds environments, so it has no name."""

    def __init__(self) -> None:
        # Not os.memfd_create, which conda's Python lacks.
        with tempfile.TemporaryFile(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as file:
            self._descriptor = os.dup(file.fileno())
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"

    def read(self) -> list[dict[str, Any]]:
        return jsonlines.read(Path(self.path))

    def first(self, kind: str) -> Any:
        return next((note["value"] for note in self.read() if note["kind"] == kind), None)

    def close(self) -> None:
        os.close(self._descriptor)


class Server:
    """A running fork server, as the supervisor sees it."""

    def __init__(self, preload: Preload, invocation: Invocation, log: Path, patience: float) -> None:
        self.patience = patience  # the seconds for which a start may wait for its imports
        self.preload = preload
        self.invocation = invocation  # of the attempt that showed what to preload
        self.address = f"launcher-warm-{secrets.token_hex(16)}"
        self._notes = Notes()
        note(self._notes.path, "preload", value=preload)
        argv = [preload.python, "-u", str(PACKAGE / "warm" / "boot.py"), self.address, self._notes.path]
        self._tree = ProcessTree(argv, preload.envs[0], preload.cwd, log, log)

    def refusal(self) -> str | None:
        """Why the server gave up. Another one with the same imports would give up too."""
        return self._notes.first("unfit")

    def trouble(self) -> str | None:
        """Why the server cannot be used. It need not have finished importing: clients wait for that."""
        deadline = time.monotonic() + PATIENCE
        while self._tree.exit_code is None and time.monotonic() < deadline:
            with suppress(psutil.Error):
                if any(process.status() == psutil.STATUS_STOPPED for process in self._members(True)):
                    return "the fork server was stopped"
                if (pid := self._notes.first("pid")) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                    return self.refusal()
            time.sleep(0.005)
        return self.refusal() or "the fork server had died"

    def forks(self) -> list[psutil.Process]:
        return self._members(False)

    def _members(self, of_server: bool) -> list[psutil.Process]:
        """The server leads a session, and whatever it forks for a client leaves that session."""
        session = self._notes.first("pid")
        members = []
        for process in self._tree.processes():
            with suppress(ProcessLookupError):
                if (session in (None, os.getsid(process.pid))) == of_server:
                    members.append(process)
        return members

    def close(self) -> None:
        self._tree.end()
        self._notes.close()


class WarmStart:
    """Starts attempts from the fork server where that is safe, and replaces an outdated server."""

    def __init__(self, plan: Plan, node: int) -> None:
        self._plan = plan
        self._node = node
        self._server: Server | None = None  # for the next attempt
        self._in_use: Server | None = None  # by this one
        self._notes: Notes | None = None  # of this attempt
        self._absence = "it was the first start on its node"  # why there is no server
        self._started = 0.0

    def start(self, invocation: Invocation) -> tuple[list[str], dict[str, str]] | str:
        """The command and environment of a warm start, or the reason for a cold one.

        Either way it adds to `invocation.env` the variable that has cold ranks note their imports.
        """
        try:
            return self._start(invocation)
        except Exception as error:  # no fault of a warm start may fail the run
            return f"the warm start failed: {error!r}"

    def _start(self, invocation: Invocation) -> tuple[list[str], dict[str, str]] | str:
        self._forget_attempt()
        self._started = time.monotonic()
        if reason := _never_warm(self._plan, invocation):
            return reason
        self._notes = Notes()
        agent = _is_torchrun(invocation)
        invocation.env[NOTES_VARIABLE] = f"{'ranks' if agent else 'command'}:{self._notes.path}"
        if self._server is None:
            return self._absence
        if reason := _outdated(self._server, invocation):
            self._drop()
            return reason
        if reason := self._server.trouble():
            if not self._server.refusal():
                self._drop()
            return reason
        self._in_use = self._server
        python, *arguments = invocation.argv
        options = client.options(self._server.address, "agent" if agent else "command")
        env = invocation.env | {client.PATIENCE_VARIABLE: f"{self._server.patience:.2f}"}
        return wrap_in_shell(self._plan, replace(invocation, argv=[python, *options, *arguments], env=env))

    def delay(self) -> str | None:
        """What to tell the user, if the attempt has had to wait for the server."""
        if not (self._in_use and self._notes):
            return None
        is_too_slow = self._notes.first("cold") == client.TOO_SLOW
        return f"starts cold, as {client.TOO_SLOW}" if is_too_slow else self._notes.first("waiting")

    def why_cold(self) -> str | None:
        """Why an attempt that was to start warm did not after all."""
        reason = self._notes.first("cold") if self._notes else None
        return reason and ((self._in_use and self._in_use.refusal()) or reason)

    def prepare(self, invocation: Invocation) -> None:
        """Start a server, if this attempt began cold and its ranks have shown what to preload."""
        try:
            self._prepare(invocation)
        except Exception as error:
            self._absence = f"the fork server could not be started: {error!r}"

    def _prepare(self, invocation: Invocation) -> None:
        let_down = self._server is self._in_use and self.why_cold()
        if self._server and let_down == client.TOO_SLOW:
            self._server.patience = 0.0  # another would be as slow, and this one may yet finish
            return
        if self._notes is None or (self._server and (self._server.refusal() or not let_down)):
            return
        preload = from_notes(self._notes.read(), self._plan.nproc if _is_torchrun(invocation) else 1)
        self._absence = "the ranks of the attempt before were not all seen to import torch"
        self._drop()
        if preload:
            log = Path(invocation.env[ATTEMPT_VARIABLE]) / f"fork-server-{self._node}.txt"
            cold_start = min(max(time.monotonic() - self._started, SHORTEST_WAIT), LONGEST_WAIT)
            self._server = Server(preload, invocation, log, cold_start)

    def processes(self) -> list[psutil.Process]:
        """The attempt's forked agent and ranks, and their descendants."""
        return self._in_use.forks() if self._in_use else []

    def end(self) -> None:
        """Kill what is left of the attempt's forked processes, and wait until they are gone."""
        deadline = time.monotonic() + PATIENCE
        while sum(map(_kill, self.processes())) and time.monotonic() < deadline:
            time.sleep(0.002)
        if self._in_use and self._in_use is not self._server:
            self._in_use.close()
            self._in_use = None

    def close(self) -> None:
        self._drop()
        self._forget_attempt()

    def _forget_attempt(self) -> None:
        self.end()
        if self._notes:
            self._notes.close()
        self._notes = self._in_use = None

    def _drop(self) -> None:
        # One that the attempt was forked from has to last as long as the attempt.
        if self._server and self._server is not self._in_use:
            self._server.close()
        self._server = None


def _is_torchrun(invocation: Invocation) -> bool:
    return invocation.argv[1:3] in (["-m", "torch.distributed.run"], ["-m", "torch.distributed.launch"])


def _never_warm(plan: Plan, invocation: Invocation) -> str | None:
    if not plan.warm:
        return "warm=false"
    if sys.platform != "linux":
        return "warm starts need Linux"
    if plan.prefix:
        return "the command runs under a prefix"
    if plan.has_tasks and plan.nproc > 1:
        return "a fork would not be in its own task of srun"
    program, *arguments = invocation.argv
    is_python = program == plan.python or re.fullmatch(r"python[\d.]*", os.path.basename(program))
    if not is_python or client.parse(arguments) is None:
        return "the command is neither torchrun nor plain `python SCRIPT` or `python -m MODULE`"
    return None


def _outdated(server: Server, invocation: Invocation) -> str | None:
    if _is_torchrun(invocation) != _is_torchrun(server.invocation):
        return "the command had changed"
    if name := stale_variable(server.invocation.env, invocation.env):
        return f"the variable {name} had changed"
    if file := edited(server.preload):
        return f"{file} had changed"
    return None


def _kill(process: psutil.Process) -> bool:
    """Kill the process. Returns whether it was still there."""
    with suppress(psutil.Error):
        # A zombie's other threads may still be on their way out, with its files and sockets open.
        if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
            process.kill()
            return True
    return False
