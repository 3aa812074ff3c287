"""`launch stop`: end runs gracefully, wherever they are."""

import argparse
import os
import shlex
import signal
import time
from contextlib import nullcontext

from launcher.report.lost_runs import announce
from launcher.report.narration import short
from launcher.run import by_job, submitted_jobs
from launcher.run.ledger import Ledger, read_run
from launcher.run.lock import locked
from launcher.run.plan import load_plan
from launcher.run.records import Ended, Submitted
from launcher.run.states import ACTIVE
from launcher.run.status_check import Status, survey, survey_under
from launcher.shared.paths import is_copy
from launcher.slurm import queue
from launcher.util.errors import UsageError
from launcher.util.terminal import say
from launcher.util.units import counted

POLL = 0.1
MARGIN = 60.0  # seconds beyond the trainer's grace: a shared file system may show the request late
STATE_INTERVAL = 5.0


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="launch stop", description="Stop the runs of a folder or a job, giving trainers time to save."
    )
    parser.add_argument("dir", metavar="DIR|JOB")
    parser.add_argument("--no-wait", action="store_true", help="return before the runs have ended")
    options = parser.parse_args(argv)
    is_job = by_job.is_job_id(options.dir)
    statuses = announce(_in_job(options.dir) if is_job else survey_under(options.dir))
    if active := [status for status in statuses if status.state in ACTIVE]:
        code = _stop(active, wait=not options.no_wait)
    else:
        code = 0
        say(f"Nothing is running or pending {'in job' if is_job else 'at or under'} {options.dir}.")
    # Also of runs that have ended: a command may do no more than submit. A supervisor cancels later ones.
    for status in statuses:
        if not _is_copy(status) and (job_ids := submitted_jobs.cancel(status.folder)):
            say(f"Cancelled the jobs that {short(status.folder.path)} had submitted: {', '.join(job_ids)}.")
    return code


def _in_job(job_id: str) -> list[Status]:
    """The job's runs, less those that have gone on elsewhere. Refuses an id that a later job has taken."""
    statuses = []
    for status in survey(by_job.runs_of(job_id)):
        run = status.run
        if by_job.covers(job_id, run.job_id) or not (run.job_id or run.attempts):
            statuses.append(status)
        elif status.state in ACTIVE:
            name = short(status.folder.path)
            say(f"{name} has been resumed since job {job_id}. `launch stop {name}` stops it.")
    times = {
        job_id.partition("_")[0]: record.time
        for status in statuses
        for record in status.run.records
        if status.state in ACTIVE and isinstance(record, Submitted) and record.job_id == status.run.job_id
    }
    if times and not queue.submitted_at(times):
        name = short(statuses[0].folder.path)
        raise UsageError(f"The job of {name} has ended, and what is now job {job_id} was left alone.")
    return statuses


def _is_copy(status: Status) -> bool:
    try:
        return is_copy(load_plan(status.folder.path).run_dir, str(status.folder.path))
    except UsageError:  # its plan is another user's to read
        return True


def _stop(active: list[Status], wait: bool) -> int:
    grace = max(load_plan(status.folder.path).grace for status in active)
    # Pending runs go first. Otherwise one of them would start as soon as a running one stops.
    for state in ("pending", "running"):
        chosen = [status for status in active if status.state == state]
        for status in chosen:
            try:
                status.folder.stop.touch()
            except OSError as error:
                name = short(status.folder.path)
                raise UsageError(f"Cannot ask {name} to stop: {error.strerror}.") from error
        _withdraw_pending(chosen)
    if not wait:
        say(f"Asked {counted(len(active), 'run')} to stop.")
        return 0

    unresponsive = _wait(active, grace + MARGIN)
    _cancel_own_jobs(unresponsive)
    for status in unresponsive:
        cancelled = ", so its job was cancelled" if status.submitted else ""
        say(f"{short(status.folder.path)} did not answer{cancelled}.")
    folder = shlex.quote(short(os.path.commonpath([status.folder.path for status in active])))
    say(f"Stopped {counted(len(active) - len(unresponsive), 'run')}. To go on: launch resume {folder}")
    return 1 if unresponsive else 0


def _cancel_own_jobs(statuses: list[Status]) -> None:
    """In one call, or the end of one part of a sweep would let the next one start."""
    if job_ids := [status.run.job_id for status in statuses if status.submitted and status.run.job_id]:
        queue.cancel(*job_ids)


def _withdraw_pending(statuses: list[Status]) -> None:
    """Cancel the pending runs and record their ends, since they have no supervisor yet to do so."""
    pending = [status for status in statuses if status.state == "pending"]
    _cancel_own_jobs(pending)
    for status in pending:
        Ledger(status.folder).write(
            Ended("cancelled", "it was stopped while it waited", 128 + signal.SIGTERM)
        )


def _over(status: Status) -> bool:
    """Whether the run has ended and its lock is free, so that an immediate `launch resume` will work."""
    if not read_run(status.folder).ended:
        return False
    try:
        with locked(status.folder) if status.state == "running" else nullcontext():
            return True
    except UsageError:
        return False


def _wait(statuses: list[Status], patience: float) -> list[Status]:
    """Wait up to `patience` seconds for the runs to end, and return those that have not."""
    started = checked = time.monotonic()
    while statuses and time.monotonic() - started < patience:
        time.sleep(POLL)
        statuses = [status for status in statuses if not _over(status)]
        if time.monotonic() - checked >= STATE_INTERVAL:
            surveyed = announce(survey(each.folder for each in statuses))
            statuses = [status for status in surveyed if status.state in ACTIVE]
            _withdraw_pending(statuses)  # requeued meanwhile
            checked = time.monotonic()
    return statuses
