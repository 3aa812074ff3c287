"""The run that stands in for tonight's: one element, on this machine, with its ranks cut to fit."""

import os
from dataclasses import dataclass, field, replace

from launcher.command import machine, pyxis
from launcher.config.launch import Launch
from launcher.run.plan import Plan
from launcher.run.redaction import Redactor
from launcher.slurm import allocation
from launcher.util.errors import UsageError
from launcher.util.units import counted

RANKS_ON_CPUS = 2  # enough for a script to take its distributed path
_DAEMONS = ("docker", "podman", "nerdctl", "ssh")  # they run the command in a process that is not our child
_ONE_TASK = {
    "PROCID": "0",
    "LOCALID": "0",
    "NODEID": "0",
    "NTASKS": "1",
    "NTASKS_PER_NODE": "1",
    "NNODES": "1",
}


@dataclass
class StandIn:
    plan: Plan
    notes: list[str] = field(default_factory=list)  # how it differs from tonight's run
    is_job: bool = False  # tonight's run is a SLURM job
    lacks_ranks: bool = False  # it has one rank, and tonight's run may have more
    lacks_gpus: bool = False
    is_smaller: bool = False  # tonight's run has other machines


def choose(launch: Launch) -> StandIn:
    """Raises if the command cannot be checked on this machine."""
    tonight, notes = launch.plans[0], []
    _refuse_what_would_escape(tonight)
    if len(launch.plans) > 1:
        swept = " ".join(f"{key}={value}" for key, value in Redactor(tonight).data(tonight.swept).items())
        notes.append(f"Only the first of the sweep's {len(launch.plans)} elements is checked: {swept}.")
    gpus, ranks = machine.gpus(tonight.env), tonight.nodes * tonight.nproc
    is_job = tonight.executor == "slurm"
    is_elsewhere = is_job or tonight.nodes > 1 or tonight.srun is not None
    nproc, env = tonight.nproc, tonight.env
    if is_elsewhere:
        nproc = min(ranks, gpus or RANKS_ON_CPUS) if tonight.torchrun is not None else 1
        where = f"on {counted(gpus, 'GPU')}" if gpus else "without a GPU"
        how = counted(nproc, "rank") if tonight.torchrun is not None else "one copy of the command"
        notes.append(
            f"Nothing is submitted: the check runs {how} on this machine, {where}. It says nothing about the "
            "job's request, which dry_run=true shows, or about the cluster's nodes and network."
        )
    if tonight.has_tasks:
        env = {f"SLURM_{name}": value for name, value in _ONE_TASK.items()} | env
    counts = {"nproc": str(nproc), "nodes": "1"} if tonight.recipe.name else {}
    plan = replace(
        tonight,
        executor="local",
        nodes=1,
        nproc=nproc,
        srun=None,
        counts_gpus=False,
        env=env,
        vars=tonight.vars | counts,
        node_check=[],
        limits=replace(tonight.limits, deadline=None),
    )
    lacks_gpus = is_job and tonight.slurm.asks_for_gpus and not gpus
    may_requeue = is_job or allocation.job_id() is not None
    return StandIn(plan, notes, may_requeue, nproc == 1 < ranks, lacks_gpus, is_elsewhere)


def _refuse_what_would_escape(plan: Plan) -> None:
    if pyxis.is_used(plan):
        raise UsageError(
            "The check does not use srun, so it cannot start this container. Run it inside the container, "
            "without the container's options."
        )
    for program in (os.path.basename(word) for word in (*plan.prefix, *plan.command[:1])):
        if program in _DAEMONS:
            raise UsageError(
                f"The check cannot keep what {program} runs from changing your files, so nothing was run. "
                f"Run `launch check` where the script runs, without {program}."
            )
