"""Turns a plan into the options of sbatch and srun. Pure."""

import sys

from launcher.run.plan import Plan
from launcher.slurm.job_settings import megabytes

Options = dict[str, str | bool]  # True: a bare flag


def resources(plan: Plan, memory_scale: float = 1.0) -> Options:
    """What the job needs from the cluster."""
    slurm = plan.slurm
    memory = slurm.mem
    if memory and memory_scale != 1:
        memory = f"{int((megabytes(memory) or 0) * memory_scale)}M"
    extra = {key.replace("_", "-"): value for key, value in slurm.options.items()}
    options = {
        "nodes": plan.nodes,
        "ntasks-per-node": 1,
        "partition": slurm.partition,
        "account": slurm.account,
        "qos": slurm.qos,
        "constraint": slurm.constraint,
        "time": slurm.time,
        # SLURM's own default, one CPU for the task, would be shared by all the ranks.
        "cpus-per-task": slurm.cpus or (None if "cpus-per-gpu" in extra else plan.nproc),
        "mem": memory,
        "exclude": slurm.exclude,
        "requeue": not extra.get("no-requeue"),
    }
    if slurm.gpu_count:
        options[slurm.gpu_flag] = f"gpu:{slurm.gpus}" if slurm.gpu_flag == "gres" else slurm.gpus
        if slurm.gpu_flag == "gres" and extra.get("gres"):
            extra["gres"] = f"{options['gres']},{extra['gres']}"
    return {
        key: value is True or str(value)
        for key, value in (options | extra).items()
        if value is not None and value is not False
    }


def flags(options: Options) -> list[str]:
    return [f"--{key}" if value is True else f"--{key}={value}" for key, value in options.items()]


def srun(plan: Plan) -> list[str]:
    """One supervisor per node, with all that the job has there. The leader judges a task's end, not srun."""
    shape = [f"--nodes={plan.nodes}", f"--ntasks={plan.nodes}", "--ntasks-per-node=1"]
    manner = ["--whole", "--cpu-bind=none", "--mpi=none", "--export=ALL", "--kill-on-bad-exit=0", "--wait=0"]
    return ["srun", *shape, *manner, *plan.slurm.srun]


def task() -> list[str]:
    """The command on each node. Start it away from the user's folder, where a `launcher.py` would hide us."""
    return [sys.executable, "-m", "launcher.slurm.task"]
