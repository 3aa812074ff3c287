"""The supervisor of one run of a parallel sweep, in a process of its own.

Its stdin is a pipe from the sweep's process. Each byte is a signal to act on, so none is lost while Python
starts, and the pipe's end means that the sweep's process has died.
"""

import json
import os
import signal
import sys
import threading
from contextlib import suppress

from launcher.command.share import Share
from launcher.report.live_reporter import LiveReporter
from launcher.run.plan import Plan, load_plan
from launcher.slurm import allocation
from launcher.supervisor.loop import supervise
from launcher.supervisor.scheduler import Scheduler
from launcher.supervisor.wakeup import Wakeup
from launcher.util.errors import UsageError
from launcher.util.terminal import say


class _QuietReporter(LiveReporter):
    """Leaves the trainer's output in the attempts' logs."""

    def output(self, *_: object, **__: object) -> None:
        pass


def _follow_sweep(wakeup: Wakeup) -> None:
    while numbers := os.read(0, 64):
        wakeup.signals += numbers
        wakeup.set()
    os.kill(os.getpid(), signal.SIGKILL)  # as if it had supervised the run itself: the reapers end the rest


def _scheduler(plan: Plan) -> Scheduler:
    if allocation.job_id() is None or not (node := allocation.node_name()):
        return Scheduler()
    from launcher.executors.slurm import time_limit
    from launcher.executors.slurm.slurm_scheduler import SlurmScheduler

    plan.folder.slurm.mkdir(mode=0o700, exist_ok=True)
    time_limit.shield_commands(plan)
    return SlurmScheduler(plan, [node])


def main(run_dir: str, share: Share, users_folder: str) -> int:
    share.confine()
    with suppress(OSError):
        os.chdir(users_folder)  # messages give paths from there
    wakeup = Wakeup()
    threading.Thread(target=_follow_sweep, args=[wakeup], daemon=True).start()
    try:
        plan = load_plan(run_dir)
        say(f"Starting on {share}.")
        return supervise(plan, _scheduler(plan), _QuietReporter, wakeup)
    except UsageError as error:
        say(str(error))
        return 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], Share(*map(tuple, json.loads(sys.argv[2]))), sys.argv[3]))
