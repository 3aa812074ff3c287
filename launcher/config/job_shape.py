"""Works out a run's ranks, tasks and CPUs from its keys, its command and the cluster."""

import dataclasses
import math
import os
from pathlib import Path

from launcher.command import machine, srun
from launcher.command.torchrun import Command
from launcher.config.settings import Settings
from launcher.slurm import allocation, hardware
from launcher.slurm.job_settings import Slurm
from launcher.util.errors import UsageError

CPUS_PER_GPU = 6  # a rank and its loader's workers
_START_RANKS = ("accelerate", "deepspeed")
_FILES = ("epilog", "error", "nodefile", "output", "prolog", "task-epilog", "task-prolog")


def nproc(settings: Settings, command: Command, env: dict[str, str]) -> int:
    """The ranks on each node, as far as that can be known before the job starts."""
    if isinstance(settings.nproc, int):
        return settings.nproc
    if _has_tasks(command) and (tasks := srun.by_name(command.srun or ()).get("ntasks", "")).isdecimal():
        return math.ceil(int(tasks) / settings.nodes) or 1
    if settings.nproc == "cpu":
        return settings.slurm.cpus or 1 if settings.executor == "slurm" else os.cpu_count() or 1
    if settings.nproc == "gpu" and not has_gpus(settings, command, env):
        where = "slurm.gpus is not set" if settings.executor == "slurm" else "no GPU is visible here"
        raise UsageError(f"One rank per GPU was asked for, but {where}.")
    if settings.executor != "slurm":
        return machine.gpus(env) or 1
    return srun.with_job_options(settings.slurm, command.srun).gpus_per_node(settings.nodes) or 1


def has_gpus(settings: Settings, command: Command, env: dict[str, str]) -> bool:
    if settings.executor == "slurm":
        return srun.with_job_options(settings.slurm, command.srun).asks_for_gpus
    job_id = allocation.job_id()
    return bool(machine.gpus(env) or (job_id and any(hardware.granted_gpus(job_id).counts)))


def counts_gpus(settings: Settings, command: Command) -> bool:
    """Whether the ranks are counted once more, on each node of a job."""
    is_job = settings.executor == "slurm" or allocation.job_id() is not None
    return is_job and settings.nproc in ("auto", "gpu") and not _has_tasks(command)


def with_cpus(settings: Settings, command: Command) -> Slurm:
    """The `slurm.*` keys, with `cpus_per_gpu` as it is to be requested. None leaves it to the site."""
    slurm = srun.with_job_options(settings.slurm, command.srun)
    wish, partition = slurm.cpus_per_gpu, slurm.options.get("partition") or slurm.partition
    partition = partition or os.environ.get("SBATCH_PARTITION")
    if settings.executor != "slurm" or slurm.cpus or not slurm.asks_for_gpus:
        return settings.slurm
    if wish is None and hardware.has_default_cpus_per_gpu(partition):
        return settings.slurm
    wish = CPUS_PER_GPU if wish is None else wish
    count = min(wish, hardware.cpus_per_gpu(partition) or wish)
    return dataclasses.replace(settings.slurm, cpus_per_gpu=count)


def srun_options(settings: Settings, command: Command, ranks: int, cwd: str) -> list[str] | None:
    """The options of the user's srun, with the counts that only the keys give, and with absolute paths."""
    if command.srun is None:
        return None
    given = srun.by_name(command.srun)
    options = srun.without(command.srun, ("chdir", *_FILES))
    for name in (name for name in _FILES if name in given):
        is_special = given[name] in ("all", "none") or given[name].isdecimal()
        is_on_path = name.endswith("log") and "/" not in given[name]
        options.append(f"--{name}={given[name] if is_special or is_on_path else Path(cwd, given[name])}")
    if not _has_tasks(command):
        return options
    is_ours = settings.executor == "slurm"
    if "nodes" not in given and settings.nodes != (1 if is_ours else allocation.node_count()):
        options.append(f"--nodes={settings.nodes}")
    is_asked = settings.nproc != "auto" or (is_ours and settings.slurm.asks_for_gpus)
    if is_asked and given.keys().isdisjoint(srun.TASK_COUNTS):
        tasks = 1 if Path(command.words[0]).name in _START_RANKS else ranks
        options.append(f"--ntasks-per-node={tasks}")
        options += [] if is_ours else [f"--ntasks={tasks * settings.nodes}"]  # or the job's own number counts
    return options


def _has_tasks(command: Command) -> bool:
    return command.srun is not None and command.options is None
