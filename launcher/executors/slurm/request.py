"""Turns a plan into the options of sbatch and srun. Pure."""

import sys

from launcher.command import pyxis
from launcher.command import srun as users_srun
from launcher.run.plan import Plan
from launcher.slurm.job_settings import Slurm, gpu_count, gpus_in, megabytes

Options = dict[str, str | bool]  # True: a bare flag
_STEP_OPTIONS = {"nodes", *users_srun.TASK_COUNTS}


def resources(plan: Plan, memory_scale: float = 1.0) -> Options:
    """What the job needs from the cluster."""
    slurm = users_srun.with_job_options(plan.slurm, _users_options(plan))
    extra = dict(slurm.options)
    options = {
        **({} if plan.has_tasks else {"nodes": plan.nodes, "ntasks-per-node": 1}),
        "partition": slurm.partition,
        "account": slurm.account,
        "qos": slurm.qos,
        "constraint": slurm.constraint,
        "time": slurm.time,
        **_cpus(plan, slurm),
        "mem": slurm.mem,
        "exclude": slurm.exclude,
        "requeue": not extra.get("no-requeue"),
    }
    if slurm.gpu_count:
        options[slurm.gpu_flag] = f"gpu:{slurm.gpus}" if slurm.gpu_flag == "gres" else slurm.gpus
        if slurm.gpu_flag == "gres" and extra.get("gres") and not gpus_in(str(extra["gres"])):
            extra["gres"] = f"{options['gres']},{extra['gres']}"
    elif "gpus" in extra and "nodes" in options and (count := slurm.gpus_per_node(plan.nodes)):
        # Of GPUs that are counted for the whole job, srun gives a step fewer than there are.
        options["gpus-per-node"] = _recounted(extra["gpus"], count)
    per_task = gpu_count(str(extra.get("gpus-per-task"))) or 0
    if not plan.has_tasks and 0 < per_task < plan.nproc:
        # It is meant for each rank, and our one task starts them all.
        extra["gpus-per-task"] = _recounted(extra["gpus-per-task"], per_task * plan.nproc)
    options |= extra
    if options["mem"] and memory_scale != 1:
        options["mem"] = f"{int((megabytes(str(options['mem'])) or 0) * memory_scale)}M"
    return {
        key: value is True or str(value)
        for key, value in options.items()
        if value is not None and value is not False
    }


def _recounted(gpus: object, count: int) -> str:
    """A request such as `a100:8`, with another number."""
    return "".join([*str(gpus).rpartition(":")[:2], str(count)])


def _cpus(plan: Plan, slurm: Slurm) -> dict[str, int]:
    """Any request for CPUs turns off the site's default for each GPU, and narrows an exclusive job's step."""
    tasks, gpus = _tasks_per_node(plan), slurm.gpus_per_node(plan.nodes)
    if slurm.cpus:
        return {"cpus-per-task": max(1, slurm.cpus // (tasks or plan.nproc))}
    if any(map(slurm.options.get, ("cpus-per-gpu", "cpus-per-task", "exclusive"))):
        return {}
    if not slurm.asks_for_gpus:
        # SLURM's own default, one CPU for a task, would be shared by all the ranks that the task starts.
        return {"cpus-per-task": max(1, plan.nproc // (tasks or plan.nproc))}
    if slurm.cpus_per_gpu and gpus and tasks:  # every way of selecting nodes knows this option
        return {"cpus-per-task": max(1, max(gpus * slurm.cpus_per_gpu, plan.nproc) // tasks)}
    return {"cpus-per-gpu": slurm.cpus_per_gpu} if slurm.cpus_per_gpu else {}


def _tasks_per_node(plan: Plan) -> int | None:
    """None if SLURM decides that."""
    given = users_srun.by_name(plan.srun or ())
    if not plan.has_tasks or given.keys().isdisjoint(users_srun.TASK_COUNTS):
        return 1
    if given.get("ntasks-per-node", "").isdecimal():
        return int(given["ntasks-per-node"])
    return plan.nproc if {"nodes", "ntasks"} <= given.keys() else None


def _users_options(plan: Plan) -> list[str]:
    """The options of the user's srun. If that starts torchrun, we lay out the tasks ourselves."""
    return users_srun.without(plan.srun or (), () if plan.has_tasks else ("nodes", *users_srun.TASK_COUNTS))


def flags(options: Options) -> list[str]:
    return [f"--{key}" if value is True else f"--{key}={value}" for key, value in options.items()]


def srun(plan: Plan) -> list[str]:
    """The supervisors' step: the user's own tasks, or one for each node with all that the job has there.

    The leader judges a task's end, not srun.
    """
    options = _users_options(plan)
    if plan.executor == "slurm":
        # The job has these. A step that repeated them would keep to them after a remedy has changed the job.
        options = users_srun.without(options, users_srun.job_options(options).keys() - _STEP_OPTIONS)
        if plan.has_tasks and (cpus := resources(plan).get("cpus-per-task")):
            options.append(f"--cpus-per-task={cpus}")  # srun 22.05 does not take it from the job
    if not plan.has_tasks:
        shape = [f"--nodes={plan.nodes}", f"--ntasks={plan.nodes}", "--ntasks-per-node=1"]
        # From 23.11 on, srun remarks that it ignores --whole in a job with CPUs for each task.
        has_all = plan.executor == "slurm" and any(name.startswith("cpus-per") for name in resources(plan))
        share = [] if has_all or users_srun.wants_exact_share(options) else ["--whole"]
        options = [*shape, *share, "--cpu-bind=none", "--mpi=none", *options]
    defaults, ours = ["--export=ALL", "--open-mode=append"], ["--kill-on-bad-exit=0", "--wait=0"]
    return pyxis.adapted(plan, ["srun", *defaults, *options, *ours, *plan.slurm.srun])


def task() -> list[str]:
    """The command on each node. Start it away from the user's folder, where a `launcher.py` would hide us."""
    return [sys.executable, "-m", "launcher.slurm.task"]
