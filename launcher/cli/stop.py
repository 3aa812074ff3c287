"""`launch stop`: end runs gracefully, wherever they are."""

import argparse
import signal
import time
from contextlib import nullcontext

from launcher.report.narration import short
from launcher.run.ledger import Ledger, read_run
from launcher.run.lock import locked
from launcher.run.plan import load_plan
from launcher.run.records import Ended
from launcher.run.states import ACTIVE
from launcher.run.status_check import Status, survey, survey_under
from launcher.slurm import queue
from launcher.util.errors import UsageError
from launcher.util.terminal import say
from launcher.util.units import counted

POLL = 0.1
MARGIN = 60.0  # seconds beyond the trainer's grace: a shared file system may show the request late
STATE_INTERVAL = 5.0


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="launch stop", description="Stop every run at or under a folder, giving trainers time to save."
    )
    parser.add_argument("dir", metavar="DIR")
    parser.add_argument("--no-wait", action="store_true", help="return before the runs have ended")
    options = parser.parse_args(argv)
    active = [status for status in survey_under(options.dir) if status.state in ACTIVE]
    if not active:
        say(f"Nothing is running or pending at or under {options.dir}.")
        return 0

    grace = max(load_plan(status.folder.path).grace for status in active)
    # Pending runs go first. Otherwise one of them would start as soon as a running one stops.
    for status in sorted(active, key=lambda status: status.state == "running"):
        try:
            status.folder.stop.touch()
        except OSError as error:
            raise UsageError(f"Cannot ask {short(status.folder.path)} to stop: {error.strerror}.") from error
        _withdraw_if_pending(status)
    if options.no_wait:
        say(f"Asked {counted(len(active), 'run')} to stop.")
        return 0

    unresponsive = _wait(active, grace + MARGIN)
    for status in unresponsive:
        if status.submitted and status.run.job_id:
            queue.cancel(status.run.job_id)
        cancelled = ", so its job was cancelled" if status.submitted else ""
        say(f"{short(status.folder.path)} did not answer{cancelled}.")
    say(f"Stopped {counted(len(active) - len(unresponsive), 'run')}. `launch resume` continues from there.")
    return 1 if unresponsive else 0


def _withdraw_if_pending(status: Status) -> None:
    """Cancel a pending run and record its end, since it has no supervisor yet to do so."""
    if status.state == "pending":
        if status.submitted and status.run.job_id:
            queue.cancel(status.run.job_id)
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
            statuses = [
                status for status in survey(each.folder for each in statuses) if status.state in ACTIVE
            ]
            for status in statuses:  # requeued meanwhile
                _withdraw_if_pending(status)
            checked = time.monotonic()
    return statuses
