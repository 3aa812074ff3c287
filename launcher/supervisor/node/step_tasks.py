"""The tasks of the user's srun on this node: the first supervises, and the others start commands for it.

A task lives for the whole allocation and is the parent of its copy of the command in every attempt. So that
copy has the task's variables, CPUs, GPUs and container, exactly as if srun had started it.
"""

import json
import os
import socket
import subprocess
import time
from contextlib import suppress
from functools import cache
from typing import Any

from launcher.diagnosis.result import Diagnosis
from launcher.run.plan import Plan
from launcher.slurm import allocation, relay
from launcher.supervisor.node.process_tree import Start, start_reaper

PATIENCE = 300.0  # seconds for a node's tasks to find each other, from a cold shared disk
NEW_STEP = 75  # in place of a run's exit status: its next attempt needs srun to be run again


class TaskGone(OSError):
    """A task has died, and srun cannot replace it."""


class _Channel:
    """A connection on which the two sides take turns: a line of JSON each, which a descriptor may precede."""

    def __init__(self, peer: socket.socket) -> None:
        self._peer, self._lines = peer, peer.makefile("rb")

    def send(self, value: object, descriptor: int | None = None) -> None:
        if descriptor is not None:
            socket.send_fds(self._peer, [b"."], [descriptor])
        self._peer.sendall(json.dumps(value, default=str).encode() + b"\n")

    def receive_descriptor(self) -> int:
        if not (descriptors := socket.recv_fds(self._peer, 1, 1)[1]):
            raise EOFError
        return descriptors[0]

    def receive(self) -> Any:
        if not (line := self._lines.readline()).endswith(b"\n"):
            raise EOFError
        return json.loads(line)


class Task:
    """Another task of this node, as the supervisor sees it."""

    def __init__(self, channel: _Channel) -> None:
        self._channel = channel
        self.environ: dict[str, str] = channel.receive()

    def start_reaper(self, start: Start, descriptor: int) -> int:
        """Have the task do `process_tree.start_reaper`. Returns the reaper's pid."""
        try:
            self._channel.send(start, descriptor)
            answer = self._channel.receive()
        except (OSError, EOFError) as error:
            raise TaskGone(f"srun's task {self.environ['SLURM_PROCID']} has died") from error
        if isinstance(answer, list):
            raise OSError(*answer)
        return int(answer)


def are_spent(plan: Plan, failure: Diagnosis | None) -> bool:
    """Whether the step's tasks cannot serve the attempt after this failure.

    One of them may be what was lost, and not its node. And MPI can be initialised only once in a step.
    """
    if failure and failure.cls == "node_failure" and (plan.has_tasks or plan.nodes > 1):
        return True
    return plan.has_tasks and ("PMI_RANK" in os.environ or "PMIX_RANK" in os.environ)


@cache
def others() -> list[Task]:
    """The node's other tasks, once all have called. They end when this process does."""
    tasks: list[Task] = []
    if (count := allocation.tasks_here() - 1) > 0:
        with socket.socket(socket.AF_UNIX) as server:
            server.bind(_address())
            server.listen(count)
            server.settimeout(PATIENCE)
            try:
                while len(tasks) < count:
                    if channel := _if_ours(server.accept()[0]):
                        tasks.append(Task(channel))
            except (TimeoutError, EOFError) as error:
                raise ConnectionError(f"only {len(tasks) + 1} of this node's tasks have started") from error
    return tasks


def serve() -> int:
    """Start what the node's supervisor asks for, until it is gone."""
    channel = _call()
    with suppress(EOFError, ConnectionError):
        channel.send(dict(os.environ))
        reapers: list[subprocess.Popen[bytes]] = []
        while True:
            descriptor, start = channel.receive_descriptor(), Start(*channel.receive())
            # Collected only now, since the supervisor counts on a reaper's pid until the attempt is over.
            reapers = [reaper for reaper in reapers if reaper.poll() is None]
            try:
                reapers.append(start_reaper(start, descriptor))
                answer: object = reapers[-1].pid
            except OSError as error:
                answer = [error.errno, error.strerror, error.filename]
            os.close(descriptor)
            channel.send(answer)
    return 0


def _call() -> _Channel:
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        with socket.socket(socket.AF_UNIX) as caller:
            if caller.connect_ex(_address()) == 0 and (channel := _if_ours(caller)):
                return channel
        time.sleep(0.05)
    raise ConnectionError("cannot reach this node's supervisor")


def _address() -> str:
    step = (os.environ.get(f"SLURM_{name}") for name in ("JOB_ID", "RESTART_COUNT", "STEP_ID", "NODEID"))
    return "\0launcher-tasks-{}-{}-{}-{}".format(*step)


def _if_ours(peer: socket.socket) -> _Channel | None:
    with peer:
        return _Channel(peer.dup()) if relay.is_ours(peer) else None
