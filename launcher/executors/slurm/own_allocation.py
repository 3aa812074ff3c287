"""Supervises a run in an allocation that the user has made."""

import shutil
import signal
import socket
import subprocess

from launcher.executors.slurm import request
from launcher.executors.slurm.slurm_scheduler import SlurmScheduler
from launcher.report.live_reporter import LiveReporter
from launcher.run.ledger import read_run
from launcher.run.plan import Plan
from launcher.run.records import Requeued
from launcher.slurm import allocation
from launcher.supervisor.loop import supervise
from launcher.supervisor.wakeup import Wakeup
from launcher.util.errors import UsageError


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
