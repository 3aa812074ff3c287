"""What a task of a job does. A node's first task supervises it: the first node's leads, the others follow."""

import os
import signal
import sys
import threading
from contextlib import closing, suppress

from launcher.executors.slurm import time_limit
from launcher.executors.slurm.batch_script import EXIT_FILE
from launcher.executors.slurm.granted import as_granted
from launcher.executors.slurm.slurm_scheduler import SlurmScheduler, discovery
from launcher.report.live_reporter import LiveReporter
from launcher.run.ledger import read_run
from launcher.run.plan import Plan, load_plan
from launcher.slurm import allocation, hostlist
from launcher.slurm.commands import SlurmError
from launcher.supervisor.loop import supervise
from launcher.supervisor.multinode.follower import follow
from launcher.supervisor.node import step_tasks
from launcher.supervisor.node.local_node import LocalNode
from launcher.supervisor.wakeup import Wakeup
from launcher.util.errors import UsageError
from launcher.util.terminal import say


def run_on_node(run_dir: str, wakeup: Wakeup) -> int:
    try:
        plan = load_plan(run_dir)
        time_limit.shield_commands(plan)
        if allocation.number("SLURM_LOCALID") > 0:
            return step_tasks.serve()
        step_tasks.others()  # before all else, or they would wait for a supervisor that has left
        plan = as_granted(plan)
        node, host = allocation.number("SLURM_NODEID"), os.environ["SLURMD_NODENAME"]
        with suppress(OSError):  # the trainer's start will report it
            os.chdir(plan.cwd)
        if node > 0:
            return _follow(plan, node, host, wakeup)
        hosts = [host]
        if plan.nodes > 1:
            hosts = hostlist.expand(os.environ["SLURM_STEP_NODELIST"])
        return _lead(plan, SlurmScheduler(plan, hosts, wakeup))
    except (UsageError, SlurmError, ConnectionError) as error:
        say(str(error))
        return 2


def _lead(plan: Plan, scheduler: SlurmScheduler) -> int:
    if plan.executor != "slurm":
        threading.Thread(target=_stop_with_launch, daemon=True).start()
    if ended := read_run(plan.folder).ended:
        say(f"Nothing is left for job {scheduler.job_id} to do: the run ended as {ended.state}.")
        code = ended.exit_code
        scheduler.close(code)
    else:
        code = supervise(plan, scheduler, LiveReporter)
    with suppress(OSError):
        (plan.folder.slurm / EXIT_FILE).write_text(str(code))
    return 0 if code == step_tasks.NEW_STEP else code


def _stop_with_launch() -> None:
    """In the user's own allocation, `launch` holds our input open for as long as it wants the run."""
    with suppress(OSError):
        os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _follow(plan: Plan, node: int, host: str, wakeup: Wakeup) -> int:
    with (
        closing(discovery(plan).join(node, wakeup.signals)) as link,
        closing(LocalNode(plan, node, host, wakeup, _echo)) as local_node,
    ):
        if follow(link, local_node, wakeup):
            return 0
    say(f"{host} has lost the leader and stops.")
    return 1


def _echo(rank: int | None, kind: str, data: bytes) -> None:
    stream = sys.stdout if kind == "out" else sys.stderr
    with suppress(OSError):
        stream.buffer.write(data)
        stream.buffer.flush()
