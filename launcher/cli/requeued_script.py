"""What `launch` does when a requeue runs the user's batch script again."""

import dataclasses
import os

from launcher.config.naming import host_pattern
from launcher.run import hydra_job
from launcher.run.ledger import read_run
from launcher.run.plan import Plan, load_plan
from launcher.run.replay import Run
from launcher.shared.paths import RunFolder
from launcher.slurm import allocation
from launcher.util.terminal import say


def is_own_job(job_id: str | None) -> bool:
    return job_id is not None and job_id in (os.environ.get("SLURM_JOB_ID"), allocation.job_id())


def _is_from_before_requeue(run: Run) -> bool:
    return allocation.number("SLURM_RESTART_COUNT") > 0 and is_own_job(run.job_id)


def is_requeued(run: Run) -> bool:
    """Whether the run was under way in the job that we are in when that was requeued."""
    return run.ended is None and _is_from_before_requeue(run)


def is_same_job(plan: Plan) -> bool:
    """False if a Hydra sweeper has drawn other values for this folder since the requeue."""
    markers = list(filter(hydra_job.is_marker, plan.command))
    return not markers or markers == list(filter(hydra_job.is_marker, load_plan(plan.run_dir).command))


def was_stopped(plan: Plan) -> bool:
    """`launch stop` leaves the user's own job in the queue, and its script must not bring the run back."""
    if not os.path.exists(plan.folder.stop):
        return False
    run = read_run(plan.folder)
    if is_stopped := run.state == "cancelled" and _is_from_before_requeue(run):
        say(f"{plan.run_dir} was ended by `launch stop`, so this job does not go on with it.")
    return is_stopped


def continued(plan: Plan, run: Run) -> Plan:
    """The run's earlier plan, with the words in which the script names the job's first node renewed."""
    before, here = load_plan(plan.run_dir), allocation.node_name()
    if not (run.started and here) or len(plan.command) != len(before.command):
        return before
    old_host, new_host = host_pattern(run.started.hosts[0]), host_pattern(here)

    def renewed(old: str, new: str) -> str:
        return new if old_host.search(old) and new_host.search(new) else old

    before.command = list(map(renewed, before.command, plan.command))
    before.vars = {name: renewed(value, plan.vars.get(name, "")) for name, value in before.vars.items()}
    before.env = {name: renewed(value, plan.env.get(name, "")) for name, value in before.env.items()}
    before.save()
    return before


def without_endless_requeues(plan: Plan) -> Plan:
    """The plan of a new run, which may not requeue if the script has left an earlier one unfinished.

    Such a script starts a new run in each allocation, so no limit on attempts would ever end it.
    """
    if not (plan.slurm.requeue and allocation.number("SLURM_RESTART_COUNT")) or plan.swept:
        return plan
    parent, stem = plan.folder.path.parent, plan.folder.path.name.rpartition("-")[0]
    if not stem.endswith(f"-{allocation.job_id()}"):
        return plan
    for other in parent.glob(f"{stem}-*"):
        if other != plan.folder.path and is_requeued(read_run(RunFolder(other))):
            say(
                f"Warning: this line differs from the one that started {other} before the requeue, so it "
                "starts a new run, which will not requeue the job. With run_dir=…, the run would go on."
            )
            return dataclasses.replace(plan, slurm=dataclasses.replace(plan.slurm, requeue=False))
    return plan
