"""Supervises runs on this machine: in turn or in parallel, in the foreground or detached."""

import os
import subprocess
import sys
from functools import cache

import psutil

from launcher.config.launch import Launch
from launcher.executors.local_turn import Turn
from launcher.report.live_reporter import LiveReporter
from launcher.run.ledger import Ledger
from launcher.run.plan import Plan, load_plan
from launcher.run.records import Detached
from launcher.supervisor.loop import supervise
from launcher.supervisor.scheduler import Scheduler
from launcher.supervisor.wakeup import Wakeup
from launcher.util.signals import restoring_handlers
from launcher.util.terminal import say

_SWEEP = "--sweep"


def start(launch: Launch) -> int:
    """Run the plans and return the worst exit status, unless they are to be detached.

    A signal stops the whole sweep, while `launch stop` stops only the runs that it names.
    """
    if launch.detach:
        return _detach(launch)
    with restoring_handlers():
        code = _run(launch, is_watched=True)
    if launch.sweep:
        from launcher.executors.sweep_summary import summarise

        summarise(launch)
    return code


def _run(launch: Launch, is_watched: bool) -> int:
    turns = list(map(Turn, launch.plans))
    if launch.sweep:
        from launcher.config.parallelism import schedule

        found = schedule(launch.plans)
        if is_watched:
            _say_once(found.note, launch.root)
        if found.demands:
            from launcher.executors.local_pool import Pool

            return Pool(turns, found, launch.root, is_watched).run()
    return _in_turn(turns)


@cache
def _say_once(note: str, root: str) -> None:
    """A sweeper launches batch after batch into one folder."""
    if note:
        say(note)


def _in_turn(turns: list[Turn]) -> int:
    worst, wakeup = 0, Wakeup()
    for index, turn in enumerate(turns):
        code = turn.forfeited()
        is_forfeited = code is not None
        if code is None:
            code = _supervise(turn.plan, wakeup)
        rest = turns[index + 1 :]
        if rest and wakeup.signals:  # it may have come just as this run ended by itself
            code = 128 + wakeup.signals[0]
        if code > 128 and (wakeup.signals or not (is_forfeited or turn.plan.folder.stop.exists())):
            for waiting in rest:
                waiting.cancel(code)
            return code
        worst = max(worst, code)
    return worst


def _supervise(plan: Plan, wakeup: Wakeup) -> int:
    if "SLURM_JOB_ID" in os.environ:
        from launcher.executors.slurm.own_allocation import in_allocation

        if (code := in_allocation(plan)) is not None:
            return code
    return supervise(plan, Scheduler(), LiveReporter, wakeup)


def _detach(launch: Launch) -> int:
    if launch.sweep:
        from launcher.config.parallelism import schedule

        _say_once(schedule(launch.plans).note, launch.root)
    log = launch.plans[0].folder.log
    with open(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "ab") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, *[_SWEEP] * launch.sweep, *(p.run_dir for p in launch.plans)],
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
    detached = [load_plan(word) for word in sys.argv[1:] if word != _SWEEP]
    sys.exit(_run(Launch(detached, os.getcwd(), _SWEEP in sys.argv), is_watched=False))
