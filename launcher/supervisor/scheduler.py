"""Where a supervisor runs. This one is a single machine; SLURM's overrides what differs."""

import signal
import socket
from dataclasses import dataclass

from launcher.diagnosis.classes import FailureClass
from launcher.diagnosis.result import Diagnosis
from launcher.run.replay import Run
from launcher.supervisor.node.interface import Node
from launcher.supervisor.wakeup import Wakeup


@dataclass
class Interruption:
    cls: FailureClass  # cancelled, preempted, time_limit or node_failure
    signal: int
    grace: float | None = None  # seconds until we are killed, where that is known
    summary: str = ""
    host: str | None = None


class Scheduler:
    signals: tuple[int, ...] = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    job_id: str | None = None
    can_requeue = False
    master_addr = "127.0.0.1"

    def __init__(self) -> None:
        self.host = socket.gethostname()

    def followers(self, wakeup: Wakeup) -> list[Node]:
        """The other nodes, in order. One that never came is a node whose pulse says `lost`."""
        return []

    def interruption(self, signals: list[int]) -> Interruption | None:
        """What the signals received so far mean. Asked at every pulse, and once more after a failure."""
        return Interruption("cancelled", signals[0]) if signals else None

    def last_end(self, run: Run) -> Diagnosis:
        """Why the previous supervisor vanished in the middle of an attempt."""
        return Diagnosis("killed", "The supervisor vanished in the middle of this attempt.")

    def can_exclude(self, host: str) -> bool:
        return False

    def can_grow(self, memory_scale: float) -> bool:
        return False

    def requeue(self, exclude: str | None, memory_scale: float) -> str | None:
        """Put the job back in the queue. Returns the reason if that is refused."""
        return "there is no scheduler"

    def close(self, exit_code: int) -> None:
        """Dismiss the followers."""
