"""The batch script of a run or an array, with its log and its warning of the time limit. Pure."""

import shlex
from pathlib import Path

from launcher.executors.slurm.request import resources, srun, task
from launcher.executors.slurm.time_limit import notice
from launcher.run.plan import Plan
from launcher.shared.paths import RunFolder
from launcher.slurm.job_settings import seconds
from launcher.supervisor.node.step_tasks import NEW_STEP

EXIT_FILE = "exit"
REPEATS_VARIABLE = "LAUNCHER_REPEATS_STEP"  # the scripts of the first release run srun only once


def warning(plan: Plan) -> int:
    """Seconds before the time limit at which the job is told to save."""
    return notice(plan, seconds(str(resources(plan).get("time", "infinite"))) or float("inf"))


def log_pattern(path: Path, name: str) -> str:
    """`--output`, where % is special and a backslash cannot be written at all."""
    return "/dev/null" if "\\" in str(path) else f"{str(path).replace('%', '%%')}/{name}"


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
            "export SLURM_OOM_KILL_STEP=0  # or a site's OOMKillStep would kill the supervisors too",
            f"export {REPEATS_VARIABLE}=1",
            "while :; do  # a new step, after an attempt that its tasks cannot follow with another",
            f"  rm -f {result}",
            f'  {shlex.join(srun(plans[0]))} --chdir="{folder.slurm}" {shlex.join(task())} "$run"',
            f"  grep -qsx {NEW_STEP} {result} || break",
            "done",
            "# Not srun's status: that is a failure after any OOM kill, though the run has recovered.",
            f'exit "$(cat {result} || echo 1)"',
        ]
    )
