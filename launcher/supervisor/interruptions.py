"""What can interrupt a run from outside: signals, `launch stop`, the scheduler and the deadline."""

import os
import signal
import time
from dataclasses import dataclass

from launcher.run.plan import Plan
from launcher.supervisor.scheduler import Interruption, Scheduler
from launcher.supervisor.wakeup import Wakeup


@dataclass
class Interruptions:
    """Checks every source of interruptions, and offers a sleep that ends when one comes."""

    plan: Plan
    scheduler: Scheduler
    wakeup: Wakeup

    def check(self) -> Interruption | None:
        if os.path.exists(self.plan.folder.stop):  # Path.exists would raise on a passing storage error
            return Interruption("cancelled", signal.SIGTERM, summary="stopped by `launch stop`")
        if self.past_deadline():
            return Interruption("cancelled", signal.SIGTERM, summary="stopped at limits.deadline")
        return self.scheduler.interruption(self.wakeup.signals)

    def past_deadline(self) -> bool:
        return self.plan.limits.deadline is not None and time.time() > self.plan.limits.deadline

    def ctrl_c_twice(self) -> bool:
        return self.wakeup.signals.count(signal.SIGINT) > 1

    def pause(self, seconds: float) -> None:
        """Sleep, unless there is an interruption."""
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0 and not self.check():
            self.wakeup.wait(min(left, 0.5))
