"""All that can interrupt a run from outside: signals, `launch stop`, the scheduler and the deadline."""

import os
import signal
import time
from dataclasses import dataclass

from launcher.run.plan import Plan
from launcher.supervisor.scheduler import Interruption, Scheduler
from launcher.supervisor.wakeup import Wakeup


@dataclass
class Interruptions:
    plan: Plan
    scheduler: Scheduler
    wakeup: Wakeup

    def interruption(self) -> Interruption | None:
        if os.path.exists(self.plan.folder.stop):  # unlike Path.exists, it bears a hiccup of the storage
            return Interruption("cancelled", signal.SIGTERM, summary="stopped by `launch stop`")
        if self.past_deadline():
            return Interruption("cancelled", signal.SIGTERM, summary="stopped at limits.deadline")
        return self.scheduler.interruption(self.wakeup.signals)

    def past_deadline(self) -> bool:
        return self.plan.limits.deadline is not None and time.time() > self.plan.limits.deadline

    def insisted(self) -> bool:
        """The user has pressed Ctrl-C twice."""
        return self.wakeup.signals.count(signal.SIGINT) > 1

    def pause(self, seconds: float) -> None:
        """Sleep, unless there is an interruption."""
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0 and not self.interruption():
            self.wakeup.wait(min(left, 0.5))
