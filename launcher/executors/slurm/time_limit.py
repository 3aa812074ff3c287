"""The warning of the time limit: when it is due, and how it is kept from killing the trainer."""

import math
import os
import signal
import time
from contextlib import suppress

from launcher.executors.slurm.causes import WARNINGS
from launcher.run.plan import Plan
from launcher.slurm import job, site
from launcher.slurm.commands import SlurmError
from launcher.supervisor.node.reaper import IGNORED_VARIABLE

_RECHECK = 30.0  # seconds between two questions about the job's end time


def notice(plan: Plan, limit: float) -> int:
    """Seconds before a time limit of `limit` seconds at which the job is told to save."""
    if plan.slurm.warning is not None:
        return plan.slurm.warning
    return int(min(plan.grace + 30, limit / 4, 65535))


def warning_signal(plan: Plan) -> str:
    """The signal that we ask SLURM for. Never the trainer's own, or it could leave before the autosave."""
    return "USR1" if plan.stop_signal == "SIGUSR2" else "USR2"


def shield_commands(plan: Plan) -> None:
    """Have the commands that this process starts ignore the warnings, unless they install a handler.

    Some sites signal every process of a job, and both signals are fatal by default.
    """
    ignored = set(WARNINGS)
    stop = signal.Signals[plan.stop_signal]
    # A shell script cannot trap a signal that was ignored when it started.
    if stop in ignored and plan.torchrun is None and not site.signals_every_process():
        ignored.remove(stop)
    os.environ[IGNORED_VARIABLE] = " ".join(str(number.value) for number in sorted(ignored))


class EndTimeWatch:
    """Tells when the warning is due in a job that has not asked SLURM for one."""

    def __init__(self, plan: Plan, job_id: str) -> None:
        self._plan, self._job_id = plan, job_id
        self._began = time.time()
        self._due = math.inf
        self._next_question = 0.0

    def is_due(self) -> bool:
        """The limit may be changed at any time, so SLURM is asked now and then, and when the time is up."""
        if time.time() < self._next_question:
            return False
        with suppress(SlurmError):
            now = job.condition(self._job_id)
            if now.running:
                self._due = due_time(self._plan, now.start, now.end, self._began)
        self._next_question = min(time.time() + _RECHECK, self._due)
        return time.time() >= self._due


def due_time(plan: Plan, start: float | None, end: float | None, began: float) -> float:
    """When to save in a job that runs from `start` to `end`, and in which we began at `began`."""
    if start is None or end is None:
        return math.inf
    due = end - notice(plan, end - start)
    # A script that is always this late would otherwise be requeued for ever, with no attempt to count.
    return due if due > began else (began + end) / 2
