"""The preflight checks for SLURM: the job's settings, or the allocation that we are running in."""

import math
import re
import shutil
from collections.abc import Iterator

from launcher.command import srun
from launcher.config import one_training
from launcher.run.plan import Plan
from launcher.slurm import allocation
from launcher.slurm.job_settings import GPU_FLAGS, Slurm, megabytes, seconds

# The sbatch options that the launcher sets itself, and what to tell a user who sets one.
_OURS = {
    "array": "`launch -m` makes the array",
    "nodes": "set `nodes`",
    **dict.fromkeys(srun.TASK_COUNTS, "`nproc` sets the ranks on each node, or an srun after `--`"),
    "signal": "set `slurm.warning` and `stop_signal`",
    "output": "the job writes to supervisor.log in the run's folder",
    "error": "the job writes to supervisor.log in the run's folder",
    "wait": "set `wait=true`",
    "test-only": "set `dry_run=true`",
    "wrap": "the command goes after `--`",
    "clusters": "submit from that cluster's own login node",
}


def missing(plan: Plan, dry_run: bool = False) -> list[str]:
    """The problems that would keep the plan from starting on SLURM."""
    problems = list(one_training.obstacles(plan))
    if plan.executor != "slurm":
        if allocation.job_id():
            problems += _allocation(plan)
        elif plan.srun is not None:
            problems.append(
                "A command with srun needs a job. If it had one of yours, submit that script again, with "
                f"run_dir={plan.run_dir} on its `launch` line. Otherwise set executor=slurm."
            )
        return problems
    problems += _settings(plan.slurm)
    if not dry_run and shutil.which("sbatch") is None:
        problems.append("There is no sbatch on the PATH. Launch from a login node, or use executor=local.")
    return problems


def _settings(slurm: Slurm) -> Iterator[str]:
    if slurm.time is not None and seconds(slurm.time) is None:
        yield f"slurm.time={slurm.time} is not a time limit. Write minutes, H:MM:SS or DAYS-HOURS."
    for key, size in (("mem", slurm.mem), ("max_mem", slurm.max_mem)):
        if size is not None and megabytes(size) is None:
            yield f"slurm.{key}={size} is not a size. Write it as 500M or 64G."
    if slurm.gpus is not None and slurm.gpu_count is None:
        yield f"slurm.gpus={slurm.gpus} is not a number of GPUs per node. Write it as 8 or a100:8."
    if slurm.gpu_flag not in GPU_FLAGS:
        yield f"slurm.gpu_flag is {' or '.join(GPU_FLAGS)}, not {slurm.gpu_flag}."
    for key, count in (
        ("cpus", slurm.cpus),
        ("cpus_per_gpu", slurm.cpus_per_gpu),
        ("parallel", slurm.parallel),
    ):
        if count is not None and count < 1:
            yield f"slurm.{key} must be at least 1."
    if slurm.warning is not None and not 0 <= slurm.warning <= 65535:
        yield "slurm.warning must be from 0 to 65535 seconds."
    elif slurm.warning and slurm.warning >= (seconds(slurm.time or "") or math.inf):
        yield "slurm.warning is not shorter than slurm.time, so the job would be told to stop as it starts."
    if not slurm.silence >= 3:
        yield "slurm.silence must be at least 3 seconds: heartbeats come once a second."
    for key, value in slurm.options.items():
        name = key.replace("_", "-")
        if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
            yield f"slurm.options: {key!r} is not the long name of an sbatch option, such as mail-type."
        elif name in _OURS:
            yield f"slurm.options.{key} is the launcher's to set: {_OURS[name]}."
        elif isinstance(value, list | dict):
            yield f"slurm.options.{key} takes one value. Quote it if it has commas."


def _allocation(plan: Plan) -> Iterator[str]:
    if plan.nodes > allocation.node_count():
        yield f"nodes={plan.nodes}, but job {allocation.job_id()} has {allocation.node_count()}."
