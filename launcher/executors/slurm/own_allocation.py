"""Supervises a run in an allocation that the user has made."""

import os
import shutil
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from launcher.command import pyxis
from launcher.command import srun as users_srun
from launcher.executors.slurm import request, time_limit
from launcher.executors.slurm.batch_script import EXIT_FILE
from launcher.executors.slurm.slurm_scheduler import SlurmScheduler
from launcher.report.live_reporter import LiveReporter
from launcher.run.ledger import Ledger, read_run
from launcher.run.plan import Plan
from launcher.run.records import Ended, Opened, Requeued, Started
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
        time_limit.shield_commands(plan)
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
        known = len(read_run(plan.folder).records)
        srun = _start_srun(plan)
        stopped_by = _wait_for(srun, wakeup, plan, known)
        if stopped_by or not _asks_for_new_step(verdict):
            break
    if not _has_begun(plan, known) and not (ledger := Ledger(plan.folder)).run.ended:
        ending = Ended("failed", f"srun exited with {srun.returncode} before its tasks had begun", 2)
        if stopped_by:
            ending = Ended("cancelled", "it was stopped while it waited for srun", 128 + stopped_by)
        # SLURM refuses a step to a job that it is requeueing, and the script will then come back to this run.
        if isinstance(ledger.run.records[-1], Opened) or stopped_by == signal.SIGINT:
            ledger.write(ending)
        say(f"The run has not started: {ending.reason}.")
    elif not isinstance(read_run(plan.folder).records[-1], Ended | Requeued):
        say(f"srun has ended with {srun.returncode} in mid-run. run_dir={plan.run_dir} continues the run.")
    return stopped_by


def _start_srun(plan: Plan) -> subprocess.Popen[bytes]:
    place = [*(["--overlap"] if _overlaps(plan) else []), "--input=all", f"--chdir={plan.folder.slurm}"]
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


def _overlaps(plan: Plan) -> bool:
    """The user's srun gets CPUs and GPUs as it would without us, unless a shell's own step holds them all."""
    if plan.srun is None:
        return True
    return "SLURM_STEP_ID" in os.environ and not users_srun.wants_exact_share(plan.srun)


def _wait_for(srun: subprocess.Popen[bytes], wakeup: Wakeup, plan: Plan, known: int) -> int | None:
    """srun answers SIGTERM by killing its tasks, so a running leader is told by the end of its input."""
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
                if not _has_begun(plan, known):  # srun may wait for its step for ever
                    srun.terminate()
    return stopped_by


def _has_begun(plan: Plan, known: int) -> bool:
    """Whether a leader has taken the run over since its ledger had `known` records."""
    return any(isinstance(record, Started) for record in read_run(plan.folder).records[known:])


def _asks_for_new_step(verdict: Path) -> bool:
    with suppress(OSError):
        os.listdir(verdict.parent)  # or NFS goes on believing that the file is not there
        return verdict.read_text() == str(NEW_STEP)
    return False


def _for_whole_nodes(plan: Plan) -> tuple[list[str], dict[str, str]]:
    """The options to add and the variables to hide, so that one task gets all that the job has on a node."""
    hidden = {name: os.environ[name] for name in _PER_TASK if name in os.environ}
    if any(option.startswith(("--gpus", "--gres")) for option in plan.srun_options):
        return [], hidden
    counts, are_per_node = hardware.granted_gpus(allocation.job_id() or "")
    if are_per_node or not any(counts):
        return [], hidden
    if min(counts) < max(counts):
        say(
            f"warning: the job's nodes have from {min(counts)} to {max(counts)} GPUs, and only {min(counts)} "
            "of each can be used. Ask for --gpus-per-node, or run a task for each GPU with `launch -- srun`."
        )
    return [f"--gpus-per-node={min(counts)}"] if min(counts) else [], hidden
