"""Submits runs as a job or a job array, or supervises one in the user's own allocation."""

import shutil
import signal
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path

from launcher.config.launch import Launch
from launcher.executors.slurm import request, sbatch, waiting
from launcher.executors.slurm.slurm_scheduler import SlurmScheduler
from launcher.report.live_reporter import LiveReporter
from launcher.run.ledger import Ledger, read_run
from launcher.run.plan import Plan
from launcher.run.records import Requeued, Submitted
from launcher.shared.paths import RunFolder
from launcher.slurm import allocation
from launcher.supervisor.loop import supervise
from launcher.supervisor.wakeup import Wakeup
from launcher.util.errors import UsageError
from launcher.util.tail import Tail
from launcher.util.terminal import say


@dataclass
class Batch:
    """The runs that one call of sbatch submits."""

    plans: list[Plan]
    options: request.Options
    body: str
    script: Path  # our copy


def batches(launch: Launch) -> list[Batch]:
    """One batch, unless the sweep is over resources: the elements of an array all get the same."""
    groups: dict[str, tuple[request.Options, list[Plan]]] = {}
    for plan in launch.plans:
        scale = float(read_run(plan.folder).remedies.get("more_memory", 1))
        options = request.resources(plan, scale) | {"signal": f"USR2@{request.warning(plan)}"}
        groups.setdefault(repr((options, plan.slurm.srun)), (options, []))[1].append(plan)
    root = RunFolder(launch.root)
    found = []
    for index, (options, plans) in enumerate(groups.values()):
        ours: request.Options
        if launch.sweep:
            limit = f"%{plans[0].slurm.parallel}" if plans[0].slurm.parallel else ""
            ours = {"job-name": root.path.name, "array": f"0-{len(plans) - 1}{limit}"}
            ours["output"] = request.log_pattern(root.slurm, "%A_%a.log")
        else:
            ours = {"job-name": plans[0].name, "output": request.log_pattern(root.path, root.log.name)}
        script = root.slurm / f"job{index or ''}.sh"
        found.append(Batch(plans, ours | options, request.script(plans, launch.sweep), script))
    return found


def describe(launch: Launch) -> str:
    return "\n".join(
        f"{sbatch.command(batch.options, batch.script)}\n\n{sbatch.text(batch.options, batch.body)}"
        for batch in batches(launch)
    )


def submit(launch: Launch) -> int:
    watches = [watch for batch in batches(launch) for watch in _submit(batch, launch.sweep)]
    return waiting.wait(watches, relay=not launch.sweep) if launch.wait else 0


def _submit(batch: Batch, array: bool) -> list[waiting.Watch]:
    try:
        # The script and the logs are the owner's alone: a trainer may print its tokens.
        for folder in (batch.script.parent, *(plan.folder.slurm for plan in batch.plans)):
            folder.mkdir(mode=0o700, exist_ok=True)
        for plan in batch.plans:
            plan.folder.log.touch(mode=0o600)
        batch.script.write_text(sbatch.text(batch.options, batch.body))
    except OSError as error:
        raise UsageError(f"Cannot write {error.filename or batch.script}: {error.strerror}.") from error
    logs = [Tail(plan.folder.log, plan.folder.log.stat().st_size) for plan in batch.plans]
    job_id = sbatch.submit(batch.options, batch.body)
    watches = []
    for index, plan in enumerate(batch.plans):
        element = f"{job_id}_{index}" if array else job_id
        Ledger(plan.folder).write(Submitted(element))
        watches.append(waiting.Watch(plan, element, logs[index]))
    say(f"Submitted job {job_id}" + (f", an array of {len(batch.plans)}." if array else "."))
    return watches


def in_allocation(plan: Plan) -> int | None:
    """Supervise the plan in the allocation that we are in. None when there is none."""
    if allocation.job_id() is None:
        return None
    plan.folder.slurm.mkdir(mode=0o700, exist_ok=True)
    stopped_by = None
    if plan.nodes > 1 or (allocation.node_name() is None and shutil.which("srun")):
        stopped_by = _through_srun(plan)
    else:
        supervise(plan, SlurmScheduler(plan, [allocation.node_name() or socket.gethostname()]), LiveReporter)
    run = read_run(plan.folder)
    if run.ended:
        return 128 + stopped_by if stopped_by and run.state == "cancelled" else run.ended.exit_code
    # Never 0, or the user's script would go on to its next line while SLURM takes the job back.
    return 128 + (stopped_by or signal.SIGTERM) if stopped_by or isinstance(run.records[-1], Requeued) else 1


def _through_srun(plan: Plan) -> int | None:
    """Start a supervisor on each node. Returns the signal that stopped us, if one did.

    srun answers SIGTERM by killing its tasks, so it gets none: the leader stops when its input ends.
    """
    wakeup = Wakeup()
    wakeup.listen(signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
    place = ["--overlap", "--input=0", f"--chdir={plan.folder.slurm}"]
    argv = [*request.srun(plan), *place, *request.task(), plan.run_dir]
    try:
        srun = subprocess.Popen(argv, stdin=subprocess.PIPE, start_new_session=True)
    except OSError as error:
        raise UsageError(f"Cannot run srun in job {allocation.job_id()}: {error.strerror}.") from error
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
