"""The preflight checks for SLURM: the job's settings, or the allocation that we are running in."""

import math
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from launcher.command.rewordings import as_typed, other_ways, with_srun
from launcher.run.plan import Plan
from launcher.slurm import allocation
from launcher.slurm.job_settings import GPU_FLAGS, Slurm, megabytes, seconds

# The sbatch options that the launcher sets itself, and what to tell a user who sets one.
_OURS = {
    "array": "`launch -m` makes the array",
    "nodes": "set `nodes`",
    "ntasks": "`nproc` sets the ranks on each node, or the options of an srun after `--`",
    "ntasks-per-node": "`nproc` sets the ranks on each node, or the options of an srun after `--`",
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
    problems = list(_one_training(plan))
    if plan.executor != "slurm":
        if allocation.job_id():
            problems += _allocation(plan)
        elif plan.srun is not None:
            problems.append("A command with srun needs executor=slurm, or an allocation of your own.")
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
    given = {word.lstrip("+").partition("=")[0] for word in plan.overrides}
    # With --pty only the first task runs the user's shell.
    copies = 1 if "SLURM_PTY_PORT" in os.environ else allocation.number("SLURM_STEP_NUM_TASKS", 1)
    if copies > 1 and (plan.nodes > 1 or given.isdisjoint({"nodes", "run_dir"})):
        line = with_srun(plan) if plan.runs_once_per_node else as_typed(plan)
        yield f"srun has started {copies} copies of `launch`, and one is enough. Write: {line}"
    tasks = allocation.number("SLURM_NTASKS") if copies == 1 and "nproc" not in given else 0
    if tasks > allocation.node_count() and plan.runs_once_per_node and _reads_task_rank(plan):
        yield (
            f"The job has {tasks} tasks and the script mentions SLURM_PROCID, but the command would run only "
            f"once on each node, which nproc=1 allows. For one rank in each task, write: {with_srun(plan)}"
        )


def _reads_task_rank(plan: Plan) -> bool:
    with suppress(OSError):
        script = plan.command[1] if plan.command[0] == plan.python and plan.command[1:] else ""
        return script.endswith(".py") and b"SLURM_PROCID" in Path(plan.cwd, script).read_bytes()
    return False


def _one_training(plan: Plan) -> Iterator[str]:
    """The launchers that are known not to join the nodes, unless they are told to."""
    program, options = Path(plan.command[0]).name, " ".join(plan.command[1:]).replace("-", "_")
    if program == "deepspeed":
        is_told = "__no_ssh" in options
    elif program == "accelerate":
        is_told = "__num_machines" in options or "__config_file" in options or _accelerate_is_configured(plan)
    else:
        return
    if not is_told and plan.nodes > 1 and plan.runs_once_per_node:
        yield f"{program} would start a separate training on each of {plan.nodes} nodes. {other_ways(plan)}"


def _accelerate_is_configured(plan: Plan) -> bool:
    env = os.environ | plan.env
    home = env.get("HF_HOME") or Path(env.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    is_elsewhere = bool(plan.setup or plan.prefix)
    return is_elsewhere or Path(home, "accelerate", "default_config.yaml").expanduser().exists()
