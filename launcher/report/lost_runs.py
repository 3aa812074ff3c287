"""Sends the notification for a lost run, which has no supervisor left to do so."""

import os
import time

from launcher.report import wording
from launcher.run.plan import load_plan
from launcher.run.records import Opened, Started
from launcher.run.status_check import Status
from launcher.util.errors import UsageError
from launcher.util.terminal import say

_AT_ONCE = 8  # deliveries, each a process


def announce(statuses: list[Status]) -> list[Status]:
    """Notify of each lost run among them, unless that has been done. Returns `statuses`."""
    if lost := [status for status in statuses if status.state == "lost"]:
        from concurrent.futures import ThreadPoolExecutor  # here, as `launch status` must start quickly

        with ThreadPoolExecutor(_AT_ONCE) as pool:
            for status, sending in [(status, pool.submit(_notify, status)) for status in lost]:
                if error := sending.exception():
                    say(
                        f"Warning: the notification `lost` for {status.folder.path} failed: {error}", "yellow"
                    )
    return statuses


def _notify(status: Status) -> None:
    from launcher.report.notifications import Notifier, make_event

    folder = status.folder
    try:
        plan = load_plan(folder.path)
        # A hook is a command. Looking at somebody else's run, or at a copy of one, must not run it.
        if folder.plan.stat().st_uid != os.geteuid() or not folder.path.samefile(plan.run_dir):
            return
    except (UsageError, OSError):
        return
    if (plan.notify or plan.hook) and _claim(status):
        news = f"The run is lost. {wording.sentence(status.why)} `launch resume` continues it."
        Notifier(plan).deliver(make_event(plan, status, "lost", "lost", news, time.time()))


def _claim(status: Status) -> bool:
    """Whether we are the first to see this loss. Creating a file is atomic, even on NFS."""
    starts = sum(isinstance(record, Opened | Started) for record in status.run.records)
    try:
        (status.folder.path / f"notified-lost-{starts}").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
