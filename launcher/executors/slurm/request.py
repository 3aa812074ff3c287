"""Turns a plan into sbatch options and a batch script. Pure."""

import shlex
import sys
from pathlib import Path

from launcher.run.plan import Plan
from launcher.shared.paths import RunFolder
from launcher.slurm.job_settings import megabytes, seconds

Options = dict[str, str | bool]  # True: a bare flag
EXIT_FILE = "exit"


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


def warning(plan: Plan) -> int:
    """Seconds before the time limit at which the job is told to save."""
    if plan.slurm.warning is not None:
        return plan.slurm.warning
    limit = seconds(str(resources(plan).get("time", "infinite"))) or float("inf")
    return int(min(plan.grace + 30, limit / 4, 65535))


def log_pattern(path: Path, name: str) -> str:
    """`--output`, where % is special and a backslash cannot be written at all."""
    return "/dev/null" if "\\" in str(path) else f"{str(path).replace('%', '%%')}/{name}"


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


def script(plans: list[Plan], array: bool) -> str:
    """The batch script below its #SBATCH lines. Nothing of the user's is in it but the runs' paths."""
    paths = [shlex.quote(plan.run_dir) for plan in plans]
    if array:
        choice = ["runs=(", *(f"  {path}" for path in paths), ")", "run=${runs[SLURM_ARRAY_TASK_ID]}"]
    else:
        choice = [f"run={paths[0]}"]
    folder = RunFolder("$run")
    result = f'"{folder.slurm / EXIT_FILE}"'
    return "\n".join(
        [
            "unset SUBMITIT_EXECUTOR  # or a trainer would take itself for submitit's task",
            *choice,
            f'exec >>"{folder.log}" 2>&1',
            "trap : TERM USR1 USR2  # if this shell ended, so would the trainer's time to save",
            f"rm -f {result}",
            f'{shlex.join(srun(plans[0]))} --chdir="{folder.slurm}" {shlex.join(task())} "$run"',
            "# Not srun's status: that is a failure after any OOM kill, though the run has recovered.",
            f'exit "$(cat {result} || echo 1)"',
        ]
    )
