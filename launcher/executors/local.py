"""Supervises runs on this machine, in turn: in the foreground, or detached from the terminal."""

import os
import subprocess
import sys

import psutil

from launcher.config.launch import Launch
from launcher.report.live_reporter import LiveReporter
from launcher.run.ledger import Ledger, read_run
from launcher.run.plan import Plan, load_plan
from launcher.run.records import Detached, Ended
from launcher.supervisor.loop import supervise
from launcher.supervisor.scheduler import Scheduler
from launcher.supervisor.wakeup import Wakeup
from launcher.util.terminal import say


def run(plans: list[Plan]) -> int:
    """Run the plans in turn, and return the worst exit status.

    A signal stops the whole sweep, while `launch stop` stops only the runs that it names.
    """
    worst, wakeup = 0, Wakeup()
    for index, plan in enumerate(plans):
        code = _supervise(plan, wakeup)
        rest = plans[index + 1 :]
        if rest and wakeup.signals:  # it may have come just as this run ended by itself
            code = 128 + wakeup.signals[0]
        if code > 128 and (wakeup.signals or not plan.folder.stop.exists()):
            for waiting in rest:
                Ledger(waiting.folder).write(Ended("cancelled", "The sweep was stopped before it.", code))
            return code
        worst = max(worst, code)
    return worst


def _supervise(plan: Plan, wakeup: Wakeup) -> int:
    if ended := read_run(plan.folder).ended:  # stopped while it waited for its turn
        return ended.exit_code
    if "SLURM_JOB_ID" in os.environ:
        from launcher.executors.slurm.own_allocation import in_allocation

        if (code := in_allocation(plan)) is not None:
            return code
    return supervise(plan, Scheduler(), LiveReporter, wakeup)


def detach(launch: Launch) -> int:
    log = launch.plans[0].folder.log
    with open(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "ab") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, *(plan.run_dir for plan in launch.plans)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,  # the trainer's output is in the attempts' folders already
            stderr=output,
            cwd=launch.root,  # not the user's folder, where `launcher` may be another module
            start_new_session=True,
        )
    for plan in launch.plans:
        Ledger(plan.folder).write(Detached(process.pid, psutil.Process(process.pid).create_time()))
    say(f"running in the background as process {process.pid}")
    say(f"`launch status {launch.root}` shows it, and `launch stop {launch.root}` ends it")
    return 0


if __name__ == "__main__":
    sys.exit(run([load_plan(run_dir) for run_dir in sys.argv[1:]]))
