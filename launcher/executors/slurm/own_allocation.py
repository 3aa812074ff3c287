"""Supervises a run in an allocation that the user has made."""

import os
import shutil
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from launcher.command import pyxis
from launcher.executors.slurm import request
from launcher.executors.slurm.batch_script import EXIT_FILE
from launcher.executors.slurm.slurm_scheduler import SlurmScheduler
from launcher.report.live_reporter import LiveReporter
from launcher.run.ledger import Ledger, read_run
from launcher.run.plan import Plan
from launcher.run.records import Ended, Opened, Requeued
from launcher.slurm import allocation, hardware
from launcher.supervisor.loop import supervise
from launcher.supervisor.node.step_tasks import NEW_STEP
from launcher.supervisor.wakeup import Wakeup
from launcher.util.errors import UsageError
from launcher.util.terminal import say

_READ_BY_SCRIPTS = ("SLURM_CPUS_PER_TASK", "SLURM_GPUS_PER_TASK")
# srun takes these for options, and would give our one task on a node the share of one of the job's tasks.
_PER_TASK = (
    *_READ_BY_SCRIPTS,
    *("SLURM_CPUS_PER_GPU", "SLURM_GPUS", "SLURM_GPUS_PER_SOCKET", "SLURM_GPU_BIND", "SLURM_NTASKS_PER_GPU"),
    *("SLURM_NTASKS_PER_TRES", "SLURM_TRES_BIND", "SLURM_TRES_PER_TASK", "SRUN_CPUS_PER_TASK"),
)


def in_allocation(plan: Plan) -> int | None:
    """Supervise the plan in the allocation that we are in. None when there is none."""
    if allocation.job_id() is None:
        return None
    plan.folder.slurm.mkdir(mode=0o700, exist_ok=True)
    stopped_by = None
    is_elsewhere = allocation.node_name() is None and shutil.which("srun")
    if plan.nodes > 1 or plan.srun is not None or pyxis.is_used(plan) or is_elsewhere:
        stopped_by = _through_srun(plan)
    else:
        supervise(plan, SlurmScheduler(plan, [allocation.node_name() or socket.gethostname()]), LiveReporter)
    run = read_run(plan.folder)
    if run.ended:
        return 128 + stopped_by if stopped_by and run.state == "cancelled" else run.ended.exit_code
    # Never 0, or the user's script would go on to its next line while SLURM takes the job back.
    return 128 + (stopped_by or signal.SIGTERM) if stopped_by or isinstance(run.records[-1], Requeued) else 1


def _through_srun(plan: Plan) -> int | None:
    """Start a supervisor on each node, as often as they ask. Returns the signal that stopped us, if any."""
    wakeup, verdict = Wakeup(), plan.folder.slurm / EXIT_FILE
    wakeup.listen(signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
    while True:
        verdict.unlink(missing_ok=True)
        srun = _start_srun(plan)
        stopped_by = _wait_for(srun, wakeup)
        if stopped_by or not _asks_for_new_step(verdict):
            break
    ledger = Ledger(plan.folder)
    if isinstance(ledger.run.records[-1], Opened) and not stopped_by:
        ledger.write(Ended("failed", f"srun exited with {srun.returncode} before the run had begun", 2))
    return stopped_by


def _start_srun(plan: Plan) -> subprocess.Popen[bytes]:
    # Our own step shares the nodes with the shell's. The user's gets CPUs and GPUs as it would without us.
    place = [*(["--overlap"] if plan.srun is None else []), "--input=0", f"--chdir={plan.folder.slurm}"]
    options, hidden = ([], {}) if plan.has_tasks else _for_whole_nodes(plan)
    restored = [f"{name}={value}" for name, value in hidden.items() if name in _READ_BY_SCRIPTS]
    task = ["env", *restored, *request.task()] if restored else request.task()
    argv = [*request.srun(plan), *options, *place, *task, plan.run_dir]
    env = {name: value for name, value in os.environ.items() if name not in hidden}
    env["SLURM_OOM_KILL_STEP"] = "0"  # or a site's OOMKillStep would end the supervisors with the trainer
    try:
        return subprocess.Popen(argv, env=env, stdin=subprocess.PIPE, start_new_session=True)
    except OSError as error:
        raise UsageError(f"Cannot run srun in job {allocation.job_id()}: {error.strerror}.") from error


def _wait_for(srun: subprocess.Popen[bytes], wakeup: Wakeup) -> int | None:
    """srun answers SIGTERM by killing its tasks, so it gets none: the leader stops when its input ends."""
    assert srun.stdin
    stopped_by = None
    while srun.poll() is None:
        wakeup.wait(0.1)
        while wakeup.signals:
            if (number := wakeup.signals.pop(0)) in (signal.SIGUSR1, signal.SIGUSR2):
                srun.send_signal(number)  # which passes these on
            else:
                stopped_by = stopped_by or number
                srun.stdin.close()
    return stopped_by


def _asks_for_new_step(verdict: Path) -> bool:
    with suppress(OSError):
        os.listdir(verdict.parent)  # or NFS goes on believing that the file is not there
        return verdict.read_text() == str(NEW_STEP)
    return False


def _for_whole_nodes(plan: Plan) -> tuple[list[str], dict[str, str]]:
    """The options to add and the variables to hide, so that one task gets all that the job has on a node."""
    hidden = {name: os.environ[name] for name in _PER_TASK if name in os.environ}
    is_chosen = any(
        option.startswith(("--gpus", "--gres")) for option in (*(plan.srun or ()), *plan.slurm.srun)
    )
    if is_chosen or not allocation.counts_gpus_apart_from_nodes():
        return [], hidden
    counts = hardware.granted_gpus(allocation.job_id() or "") or [allocation.gpus_here()]
    if min(counts) < max(counts):
        say(
            f"warning: the job's nodes have from {min(counts)} to {max(counts)} GPUs, and only {min(counts)} "
            "of each can be used. Ask for --gpus-per-node, or run a task for each GPU with `launch -- srun`."
        )
    return [f"--gpus-per-node={min(counts)}"] if min(counts) else [], hidden
