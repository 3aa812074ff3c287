"""SLURM as a `Scheduler`."""

import os
import signal
import socket
import time
from contextlib import suppress
from dataclasses import replace

from launcher.diagnosis.result import Diagnosis
from launcher.executors.slurm import causes, memory, request, time_limit
from launcher.executors.slurm.batch_script import REPEATS_VARIABLE
from launcher.run.plan import Plan
from launcher.run.replay import Run
from launcher.slurm import allocation, job
from launcher.slurm.commands import SlurmError, ask
from launcher.slurm.job_settings import megabytes
from launcher.supervisor.multinode import remote_node
from launcher.supervisor.multinode.discovery import Discovery
from launcher.supervisor.node.interface import Node
from launcher.supervisor.scheduler import Interruption, Scheduler
from launcher.supervisor.wakeup import Wakeup
from launcher.util.terminal import say

_RECHECK = 5.0  # seconds; SLURM sends no second SIGTERM when a job is cancelled during its grace time


def discovery(plan: Plan) -> Discovery:
    step = (allocation.job_id(), allocation.number("SLURM_RESTART_COUNT"), os.environ.get("SLURM_STEP_ID"))
    return Discovery(plan.folder.slurm / "secret-{}-{}-{}.json".format(*step), plan.slurm.silence)


class SlurmScheduler(Scheduler):
    """Lets the leader connect its followers, ask why a signal came, and requeue the job."""

    signals = (*Scheduler.signals, *causes.WARNINGS)
    job_id: str

    def __init__(self, plan: Plan, hosts: list[str], early: Wakeup | None = None) -> None:
        """`early` has the signals that came before the supervisor listened."""
        self.plan, self.hosts, self.host = plan, hosts, hosts[0]
        self.job_id = allocation.job_id() or ""
        if len(hosts) > 1:
            self.master_addr = _address(self.host)
        self._is_submitted = plan.executor == "slurm"
        # The user's own job would run the whole of their script again, so that takes their permission.
        is_allowed = "requeue" in request.resources(plan) if self._is_submitted else plan.slurm.requeue
        self._obstacle = job.requeue_obstacle(self.job_id) if is_allowed else self._how_to_allow()
        self._may_requeue = self._obstacle is None
        must_watch = self._may_requeue and not self._is_submitted
        self._end_time = time_limit.EndTimeWatch(plan, self.job_id) if must_watch else None
        self._restarts = allocation.number("SLURM_RESTART_COUNT")
        self.can_requeue = self._may_requeue or self._restarts > 0  # or SLURM does so by itself
        self.can_renew_step = not self._is_submitted or REPEATS_VARIABLE in os.environ
        self._early = early.signals if early else []
        self._followers: list[remote_node.RemoteNode] | None = None
        self._interruption: Interruption | None = None
        self._asked = (0, 0.0)  # how many signals, and when
        self._deadline: float | None = None

    def followers(self, wakeup: Wakeup) -> list[Node]:
        wakeup.signals[:0] = self._early
        self._followers = self._connect_all(discovery(self.plan), wakeup)
        return list(self._followers)

    def interruption(self, signals: list[int]) -> Interruption | None:
        if not signals and self._end_time and self._end_time.is_due():
            signals.append(causes.WARNINGS[0])
        if not signals:
            return None
        if by_hand := [number for number in signals if number in (signal.SIGINT, signal.SIGHUP)]:
            return Interruption("cancelled", by_hand[0])
        # Every follower passes on the signal that it gets: one question a second does for them all.
        count, when = self._asked
        if time.monotonic() - when >= (_RECHECK if count == len(signals) else 1.0) or not self._interruption:
            self._interruption = self._ask_why(signal.SIGTERM if signal.SIGTERM in signals else signals[0])
            self._asked = (len(signals), time.monotonic())
        return self._interruption

    def last_end(self, run: Run) -> Diagnosis:
        if (last := run.started) is None or last.job_id is None:
            return super().last_end(run)
        requeued = last.job_id == self.job_id and self._restarts > 0
        cause = causes.past_end(job.past_state(last.job_id, last.time), requeued, last.hosts[0])
        return cause or super().last_end(run)

    def can_exclude(self, host: str) -> bool:
        """Ask SLURM whether the other nodes that are up could still serve this request."""
        if not self._may_requeue:
            return False
        try:
            if not self._is_submitted:  # its request is not known well enough to be tried again
                return job.has_spares(self.job_id, host.split(","))
            unusable = [name for name, machine in job.machines().items() if not machine.usable]
            without = ",".join([*job.excluded(self.job_id), *unusable, host])
            options = request.resources(self.plan) | {"exclude": without}
            options.pop("dependency", None)  # met long ago, and perhaps forgotten
            ask("sbatch", "--test-only", *request.flags(options), "--wrap=true")
        except SlurmError:
            return False
        return True

    def can_grow(self, memory_scale: float) -> bool:
        if not (self._may_requeue and self._is_submitted):
            return False
        try:
            caps = [machine.megabytes for name, machine in job.machines().items() if name in self.hosts]
        except SlurmError:
            return False
        if self.plan.slurm.max_mem:
            caps.append(megabytes(self.plan.slurm.max_mem) or 0)
        return 0 < memory.granted() < memory.original(self.plan) * memory_scale <= min(caps, default=0)

    def requeue(self, exclude: str | None, memory_scale: float) -> str | None:
        try:
            refusal = self._requeue()
        except SlurmError as error:
            # Not the run's end: SLURM may well requeue the job itself. If not, the run shows as lost.
            say(f"warning: SLURM has not confirmed the requeue: {error}")
            return None
        if refusal:
            self._interruption = None  # it may have been cancelled meanwhile
            return refusal
        # Only a waiting job can be changed. It cannot start again before this process has ended.
        try:
            if exclude:
                job.update(self.job_id, "ExcNodeList=" + ",".join([*job.excluded(self.job_id), exclude]))
            if (
                memory_scale > 1
                and self._is_submitted
                and (wanted := int(memory.original(self.plan) * memory_scale)) > memory.granted()
            ):
                job.update(self.job_id, f"MinMemoryNode={wanted}")
        except SlurmError as error:
            say(f"warning: the job is requeued as it was, since SLURM refused to change it: {error}")
        return None

    def close(self, exit_code: int) -> None:
        if self._followers is None:  # we end before we began, and the followers are still looking for us
            with suppress(OSError):
                self._followers = self._connect_all(
                    replace(discovery(self.plan), patience=remote_node.EXIT_TIMEOUT), Wakeup()
                )
        remote_node.dismiss(self._followers or [])
        if self._is_submitted and exit_code == 128 + signal.SIGTERM and os.path.exists(self.plan.folder.stop):
            with suppress(SlurmError):  # only the accounts suffer: they show the job as failed
                ask("scancel", self.job_id)

    def _how_to_allow(self) -> str:
        if self._is_submitted:
            return "it was submitted with --no-requeue"
        return f"job {self.job_id} is not the launcher's to requeue without slurm.requeue=true"

    def _connect_all(self, discovery: Discovery, wakeup: Wakeup) -> list[remote_node.RemoteNode]:
        others = self.hosts[1:]
        links = discovery.host(self.master_addr, len(others), wakeup.signals) if others else ()
        return remote_node.connect_all(others, links, wakeup)

    def _ask_why(self, number: int) -> Interruption:
        condition, down = None, None
        with suppress(SlurmError):
            condition = job.condition(self.job_id)
            if not condition.running and not condition.preempted and len(self.hosts) > 1:
                machines = job.machines()
                down = next(
                    (host for host in self.hosts[1:] if host in machines and machines[host].down), None
                )
        if condition is None and self._interruption:
            return self._interruption
        found = causes.interruption(number, condition, self._restarts, down, self._deadline, time.time())
        if condition and condition.running:
            self._deadline = condition.end
        if condition and condition.restarts > self._restarts:
            self.can_requeue = True
        return found

    def _requeue(self) -> str | None:
        """Try three times, as a controller may not answer in a wave of preemptions. Raises SlurmError."""
        for _ in range(2):
            with suppress(SlurmError):
                return self._try_requeue()
            time.sleep(2)
        return self._try_requeue()

    def _try_requeue(self) -> str | None:
        before = job.condition(self.job_id)
        if before.restarts > self._restarts:
            return None
        if self._obstacle:
            return self._obstacle
        refusal = f"SLURM has ended job {self.job_id}"
        try:
            job.requeue(self.job_id, even_if_ended=not before.running and before.reason == "TimeLimit")
        except SlurmError as error:  # also when SLURM was quicker, so only the count tells
            refusal = str(error)
        return None if job.condition(self.job_id).restarts > self._restarts else refusal


def _address(name: str) -> str:
    """SLURM's name for a node need not be one that the network knows."""
    try:
        socket.getaddrinfo(name, None)
    except OSError:
        return socket.gethostname()
    return name
