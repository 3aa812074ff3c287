"""Finds runs, and checks what their ledgers say against the process table and the scheduler."""

import os
import re
import socket
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec

from launcher.run.ledger import read_run
from launcher.run.records import Detached, Progress, Submitted
from launcher.run.replay import Run
from launcher.run.states import ACTIVE, State
from launcher.shared.paths import RunFolder
from launcher.slurm import queue
from launcher.util.errors import UsageError

SILENCE = 300.0  # seconds without a word after which a supervisor that we cannot see counts as lost
SILENCE_BETWEEN_ATTEMPTS = 3900.0  # it may wait an hour for disk space
BETWEEN_STEPS = 60.0  # seconds that srun may take to start the next supervisor
CLOCK_SLACK = 5.0  # a process's start time moves when the system's clock is set
OWN_FOLDERS = {"attempts", "kept", "slurm", "code", "probe"}
ON_ITS_NODES = ("RUNNING", "COMPLETING", "SIGNALING", "STAGE_OUT")


@dataclass
class Status:
    """A run with its checked state. Unlike the ledger's own, that can be `lost`."""

    folder: RunFolder
    run: Run
    state: State
    why: str = ""  # it is in that state, where the ledger cannot say

    @cached_property
    def progress(self) -> Progress | None:
        """The progress of the latest attempt."""
        try:
            progress = msgspec.json.decode(self.folder.progress.read_bytes(), type=Progress)
        except (OSError, msgspec.DecodeError):
            return None
        return progress if self.run.last and progress.attempt == self.run.last.number else None

    @property
    def submitted(self) -> bool:
        """Whether the job is the run's own, and not an allocation of the user's that it was started in."""
        job_id = self.run.job_id
        return any(isinstance(record, Submitted) and record.job_id == job_id for record in self.run.records)


def find_runs(root: Path | str) -> list[RunFolder]:
    """Every run at or under `root`, element 2 before element 10."""
    if not os.path.isdir(root):
        raise UsageError(f"There is no folder {root}.")
    found = []
    for parent, folders, files in os.walk(os.path.abspath(root)):
        is_run = "ledger.jsonl" in files
        if is_run:
            found.append(RunFolder(parent))
        kept = (name for name in folders if name[0] != "." and not (is_run and name in OWN_FOLDERS))
        folders[:] = sorted(kept, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
    return found


def survey(folders: Iterable[RunFolder]) -> list[Status]:
    """The status of each run. One query of the scheduler serves all; more follow only for vanished jobs."""
    return _checked([(folder, run) for folder in folders if (run := read_run(folder)).records])


def survey_under(root: Path | str) -> list[Status]:
    statuses = survey(find_runs(root))
    if not statuses:
        raise UsageError(f"There is no run at or under {root}. `launch status` lists your recent ones.")
    return statuses


def status_of(folder: RunFolder, run: Run) -> Status:
    return _checked([(folder, run)])[0]


def state_of(folder: RunFolder, run: Run) -> State:
    return status_of(folder, run).state


def _checked(runs: list[tuple[RunFolder, Run]]) -> list[Status]:
    job_ids = sorted({run.job_id for _, run in runs if run.job_id and run.state in ACTIVE})
    jobs = queue.jobs(job_ids) if job_ids else {}
    statuses = []
    for folder, run in runs:
        status = Status(folder, run, run.state)
        if run.state in ACTIVE:
            status.state, status.why = _check_active(status, jobs)
        # It may have ended in good order since its ledger was read.
        if status.state == "lost" and (fresh := read_run(folder)).ended:
            status = Status(folder, fresh, fresh.state)
        statuses.append(status)
    # A job that is cancelled while it waits has no supervisor to write that down.
    lost = [
        (status, status.run.job_id) for status in statuses if status.state == "lost" and status.run.job_id
    ]
    ends = queue.ends(job_id for _, job_id in lost if jobs is not None and job_id not in jobs)
    for status, job_id in lost:
        if job_id in ends:
            status.state = "cancelled" if ends[job_id] == "CANCELLED" else "lost"
            status.why = f"job {job_id} ended as {ends[job_id]}"
    return statuses


def _check_active(status: Status, jobs: dict[str, queue.Job] | None) -> tuple[State, str]:
    run = status.run
    if run.job_id and jobs is not None:
        job = jobs.get(run.job_id)
        if job is None:
            return "lost", f"job {run.job_id} left the queue before the run had ended"
        if job.state not in ON_ITS_NODES:
            return "pending", job.reason or job.state.lower()
        if status.submitted or run.state == "pending":
            return run.state, "starting" if run.state == "pending" else ""
        # Between two attempts a job may have no supervisor, while srun starts a new step.
        decision = run.last.decision if run.last else None
        if decision and time.time() - run.records[-1].time < decision.delay + BETWEEN_STEPS:
            return "running", ""
    if run.state == "running" and run.started:
        alive = is_alive(run.started.hosts[0], run.started.pid, run.started.process_start)
        if alive is None:
            heard = max(run.records[-1].time, status.progress.time if status.progress else 0)
            between_attempts = bool(run.last and run.last.decision)
            alive = time.time() - heard < (SILENCE_BETWEEN_ATTEMPTS if between_attempts else SILENCE)
        return ("running", "") if alive else ("lost", f"its supervisor on {run.started.hosts[0]} is gone")
    if run.job_id:
        return "pending", "the scheduler does not answer"
    opener = _opener(run)
    if opener and is_alive(*opener) is False:
        return "lost", "its launch ended before the run began"
    return "pending", "waiting for its turn"


def _opener(run: Run) -> tuple[str, int, float] | None:
    """The process that is to start a local run that waits for its turn."""
    if not run.opened or "opener" not in run.opened.provenance:
        return None
    host, pid, start = run.opened.provenance["opener"]
    if isinstance(latest := run.records[-1], Detached):
        pid, start = latest.pid, latest.process_start
    return host, pid, start


def is_alive(host: str, pid: int, start: float) -> bool | None:
    """Whether the process still runs. None for one on another machine."""
    if host != socket.gethostname():
        return None
    import psutil  # here, as the status of ended runs can do without its start-up time

    try:
        process = psutil.Process(pid)
        return abs(process.create_time() - start) < CLOCK_SLACK and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return None
