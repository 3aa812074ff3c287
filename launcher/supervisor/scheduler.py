"""What a supervisor needs from the system that it runs under."""

import signal
import socket
from dataclasses import dataclass

from launcher.diagnosis.advice import advice
from launcher.diagnosis.classes import CLASSES, FailureClass
from launcher.diagnosis.result import Diagnosis
from launcher.run.replay import Run
from launcher.supervisor.node.interface import Node
from launcher.supervisor.wakeup import Wakeup


@dataclass
class Interruption:
    """A request from outside to end the attempt."""

    cls: FailureClass  # cancelled, preempted, time_limit or node_failure
    signal: int
    grace: float | None = None  # seconds until we are killed, where that is known
    summary: str = ""
    host: str | None = None

    def diagnosis(self) -> Diagnosis:
        summary = self.summary or f"{CLASSES[self.cls]} ({signal.Signals(self.signal).name})"
        return Diagnosis(self.cls, summary, host=self.host, advice=advice(self.cls))


class Scheduler:
    """The interface to a job scheduler. This base class is a single machine that has none."""

    signals: tuple[int, ...] = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    job_id: str | None = None
    can_requeue = False
    can_renew_step = False  # whether new supervisors are started if these leave between two attempts
    master_addr = "127.0.0.1"

    def __init__(self) -> None:
        self.host = socket.gethostname()

    def followers(self, wakeup: Wakeup) -> list[Node]:
        """The other nodes, in order. One that never connected reports itself as `lost`."""
        return []

    def interruption(self, signals: list[int]) -> Interruption | None:
        """What the signals received so far mean. Asked at every poll, and once more after a failure."""
        return Interruption("cancelled", signals[0]) if signals else None

    def last_end(self, run: Run) -> Diagnosis:
        """Why the previous supervisor vanished in the middle of an attempt."""
        return Diagnosis("killed", "The supervisor vanished in the middle of this attempt.")

    def can_exclude(self, host: str) -> bool:
        """Whether the job could be requeued without this node."""
        return False

    def can_grow(self, memory_scale: float) -> bool:
        """Whether the job could be requeued with this many times its original memory."""
        return False

    def requeue(self, exclude: str | None, memory_scale: float) -> str | None:
        """Put the job back in the queue. Returns the reason if that is refused."""
        return "there is no scheduler"

    def close(self, exit_code: int) -> None:
        """Dismiss the followers."""
