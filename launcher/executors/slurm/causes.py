"""Works out why SLURM has signalled or ended a job, as it sends the same SIGTERM for every reason. Pure."""

import signal

from launcher.diagnosis.classes import FailureClass
from launcher.diagnosis.result import Diagnosis
from launcher.slurm.job import Condition
from launcher.supervisor.scheduler import Interruption

WARNINGS = (signal.SIGUSR2, signal.SIGUSR1)  # ours, and the one that users' own scripts mostly ask for
_MARGIN = 3.0  # seconds to record the end and requeue

_PAST: dict[str, tuple[FailureClass, str]] = {
    "PREEMPTED": ("preempted", "The job was preempted and killed at once."),
    "REQUEUED": ("preempted", "The job was requeued from outside and killed at once."),
    "TIMEOUT": ("time_limit", "The job was killed at its time limit."),
    "OUT_OF_MEMORY": ("host_oom", "The job ran out of memory, and its supervisor was killed."),
}


def interruption(
    number: int, job: Condition | None, restarts: int, down: str | None, deadline: float | None, now: float
) -> Interruption:
    """What signal `number` means, given what squeue says of the job.

    `restarts` is the job's restart count when we started, `down` one of our nodes that is down, and
    `deadline` the end time that SLURM announced earlier.
    """

    def because(cls: FailureClass, summary: str, host: str | None = None) -> Interruption:
        left = max(0.0, job.end - now - _MARGIN) if job and job.running and job.end else None
        return Interruption(cls, number, left, host=host, summary=summary)

    near_limit = because("time_limit", "The job is near its time limit.")
    if job is None:
        # The safe guess: a cancelled job stays cancelled, since we requeue only one that still runs.
        unexplained = because("preempted", "SLURM sent SIGTERM and could not be asked why.")
        return near_limit if number in WARNINGS else unexplained
    requeued = job.restarts > restarts
    # `scancel` can come before our first question, and then we know no deadline to hold the end against.
    early = deadline is None or bool(job.end and job.end < deadline)
    cut_short = early and not job.running and not requeued and job.state != "PREEMPTED"
    if job.state == "CANCELLED" or (job.preempted and cut_short):
        return because("cancelled", "The job was cancelled.")
    if job.preempted:
        return because("preempted", "The job was preempted.")
    if job.running:
        return near_limit if number in WARNINGS else because("cancelled", "The job was sent SIGTERM.")
    if down and (requeued or job.reason == "NodeDown"):
        return because("node_failure", f"SLURM found {down} down.", down)
    if requeued:
        return because("preempted", "The job was requeued from outside.")
    if job.reason == "TimeLimit":
        return because("time_limit", "The job reached its time limit.")
    return because("cancelled", "The job was cancelled.")


def past_end(state: str | None, requeued: bool, leader: str) -> Diagnosis | None:
    """Why the leader of an earlier allocation recorded no end. `state` is that allocation's, from sacct."""
    if state in _PAST:
        return Diagnosis(*_PAST[state])
    # For any other reason to requeue, the leader would have had a signal first.
    if state == "NODE_FAIL" or requeued:
        return Diagnosis("node_failure", f"The first node, {leader}, failed.", host=leader)
    return None
