"""`wait=true`: follow runs through their requeues, by their ledgers, and return the result."""

import signal
import sys
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

from launcher.report.lost_runs import announce
from launcher.run.ledger import Ledger, read_run
from launcher.run.plan import Plan
from launcher.run.records import Ended
from launcher.run.status_check import Status
from launcher.slurm import queue
from launcher.supervisor.wakeup import Wakeup
from launcher.util.tail import Tail
from launcher.util.terminal import say

_TICK = 0.25
_RARELY = 30.0  # seconds between questions to the scheduler, at most
_LAG = 5.0  # seconds for the last lines of a ledger to show on a shared disk
_LINGER = 120.0  # seconds that a job may stay in the queue after its run has ended


@dataclass
class Watch:
    """One submitted run that we wait for."""

    plan: Plan
    job_id: str
    log: Tail  # the job's own output
    ended: Ended | None = None
    gone: float | None = None  # since when the queue has not listed it
    seen: int = 0  # bytes of the ledger
    reason: str = ""

    def read(self) -> None:
        with suppress(OSError), self.plan.folder.ledger.open("rb") as file:  # opening makes NFS look again
            if (size := file.seek(0, 2)) != self.seen:
                self.seen, self.ended = size, read_run(self.plan.folder).ended

    def relay(self) -> None:
        with suppress(OSError):  # the waiting outlasts a closed pipe
            for data in self.log.catch_up():
                sys.stdout.buffer.write(data)
                sys.stdout.buffer.flush()

    def see(self, job: queue.Job | None) -> None:
        self.gone = None if job else self.gone or time.monotonic()
        self.reason = job.reason if job and job.state == "PENDING" else ""

    def result(self) -> Ended | None:
        if self.ended:
            return self.ended if self.gone or time.time() - self.ended.time > _LINGER else None
        if self.gone is None or time.monotonic() - self.gone < _LAG:
            return None
        state = queue.ends([self.job_id]).get(self.job_id, "no record")
        if state != "CANCELLED":
            reason = f"Its supervisor left no result (SLURM: {state}). See {self.plan.folder.log}."
            run = read_run(self.plan.folder)
            if run.job_id == self.job_id and not run.ended:  # or it has been resumed meanwhile
                announce([Status(self.plan.folder, run, "lost", f"job {self.job_id} ended as {state}")])
            return Ended("lost", reason, 1)
        ended = Ended("cancelled", "The job was cancelled.", 128 + signal.SIGTERM)
        Ledger(self.plan.folder).write(ended)
        return ended


def _see(watches: list[Watch], jobs: dict[str, queue.Job]) -> None:
    """Take in the queue, and say once for each new reason which jobs it holds back."""
    known = {watch.reason for watch in watches}
    held = defaultdict(list)
    for watch in watches:
        watch.see(jobs.get(watch.job_id))
        if watch.reason and watch.reason not in known:
            held[watch.reason].append(watch.job_id)
    for reason, (first, *others) in held.items():
        say(
            f"Job {first} and {len(others)} more wait: {reason}."
            if others
            else f"Job {first} waits: {reason}."
        )


def wait(watches: list[Watch], relay: bool) -> int:
    """Wait for the runs. A signal ends only the waiting: no job depends on the login shell."""
    wakeup = Wakeup()
    wakeup.listen(signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    codes: list[int] = []
    began, asked = time.monotonic(), 0.0
    while watches and not wakeup.signals:
        for watch in watches:
            watch.read()
        now = time.monotonic()
        closing = any(watch.ended or watch.gone for watch in watches)
        if now - asked >= (1.0 if closing else min(2 + (now - began) / 20, _RARELY)):
            jobs, asked = queue.jobs(watch.job_id for watch in watches), now
            if jobs is not None:
                _see(watches, jobs)
        for watch in list(watches):
            ended = watch.result()
            if relay:
                watch.relay()
            if ended:
                say(f"Job {watch.job_id} {ended.state}: {ended.reason}")
                codes.append(ended.exit_code)
                watches.remove(watch)
        wakeup.wait(_TICK if watches else 0)
    if watches:
        say("No longer waiting. The run goes on; `launch stop` cancels it.")
        return 128 + wakeup.signals[0]
    return min((code for code in codes if code), default=0)
