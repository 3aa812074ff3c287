"""All that can interrupt a run from outside: signals, `launch stop`, the scheduler and the deadline."""

import os
import signal
import time
from dataclasses import dataclass

from launcher.plan import Plan
from launcher.supervisor.bell import Bell
from launcher.supervisor.site import Interruption, Site


@dataclass
class Alarm:
    plan: Plan
    site: Site
    bell: Bell

    def interruption(self) -> Interruption | None:
        if os.path.exists(self.plan.folder.stop):  # unlike Path.exists, it bears a hiccup of the storage
            return Interruption("cancelled", signal.SIGTERM, summary="stopped by `launch stop`")
        if self.past_deadline():
            return Interruption("cancelled", signal.SIGTERM, summary="stopped at limits.deadline")
        return self.site.interruption(self.bell.signals)

    def past_deadline(self) -> bool:
        return self.plan.limits.deadline is not None and time.time() > self.plan.limits.deadline

    def insisted(self) -> bool:
        """The user has pressed Ctrl-C twice."""
        return self.bell.signals.count(signal.SIGINT) > 1

    def pause(self, seconds: float) -> None:
        """Sleep, unless there is an interruption."""
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0 and not self.interruption():
            self.bell.wait(min(left, 0.5))
