"""The preflight checks for a command that would not make one training of all the job's nodes and tasks.

They spare a wait in the queue. What only shows at run time is left to `supervisor.separate_trainings`.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from launcher.command.rewordings import as_typed, from_word, other_ways, with_srun
from launcher.run.plan import Plan
from launcher.slurm import allocation

_SHELLS = ("bash", "sh", "zsh")
_CALLS_SRUN = re.compile(r"^(?:[^#\n]*[;&|])?[ \t]*(?:(?:exec|time|\w+=\S*)[ \t]+)*srun\s", re.MULTILINE)
_LONGEST_SCRIPT = 10**6


def obstacles(plan: Plan) -> Iterator[str]:
    given = {word.lstrip("+").partition("=")[0] for word in plan.overrides}
    is_users_job = plan.executor != "slurm" and allocation.job_id() is not None
    # With --pty only the first task runs the user's shell.
    is_step = is_users_job and "SLURM_PTY_PORT" not in os.environ
    if is_step and (copies := allocation.number("SLURM_STEP_NUM_TASKS")) > 1:
        if plan.nodes > 1 or given.isdisjoint({"nodes", "run_dir"}):  # or each task is to be a run
            line = with_srun(plan) if plan.runs_once_per_node else as_typed(plan)
            yield f"srun has started {copies} copies of `launch`, and one is enough. Write: {line}"
    elif plan.runs_once_per_node:
        tasks = allocation.number("SLURM_NTASKS") if is_users_job and "nproc" not in given else 0
        yield from _once_per_node(plan, tasks if tasks > allocation.node_count() else 0)


def _once_per_node(plan: Plan, tasks: int) -> Iterator[str]:
    """`tasks` is the job's number of them, if it has several on a node."""
    program = Path(plan.command[0]).name
    if plan.command[0] == plan.python:
        if tasks and "SLURM_PROCID" in _script(plan, plan.command[1:]):
            yield (
                f"The job has {tasks} tasks and the script mentions SLURM_PROCID, but the command would run "
                "only once on each node, which nproc=1 allows. For one rank in each task, write: "
                + with_srun(plan)
            )
    elif (tasks or plan.nodes > 1) and "srun" in (programs := [Path(word).name for word in plan.command]):
        yield (
            f"srun must come first after `--`, or each node would call it. Put `{program}` and its "
            f"arguments before `launch`, and write: {from_word(plan, programs.index('srun'))}"
        )
    elif program in _SHELLS or program.endswith((".sh", ".sbatch", ".slurm")):
        text = "\n".join([*plan.command, _script(plan, plan.command[program in _SHELLS :])])
        if (tasks or plan.nodes > 1) and _CALLS_SRUN.search(text) and "node_rank" not in text.lower():
            yield (
                "The command calls srun itself. It would do so on each node, and without the job's number of "
                "tasks. Run the script without `launch`, and begin its srun line with `launch -- srun`."
            )
    elif plan.nodes > 1 and _knows_one_node(plan, program):
        yield f"{program} would start a separate training on each of {plan.nodes} nodes. {other_ways(plan)}"


def _script(plan: Plan, words: list[str]) -> str:
    """The text of the file that the first of these words names, options aside. Empty if there is none."""
    name = next((word for word in words if not word.startswith("-")), "")
    with suppress(OSError):
        if (path := Path(plan.cwd, name)).is_file():
            with path.open(errors="replace") as file:
                return file.read(_LONGEST_SCRIPT)
    return ""


def _knows_one_node(plan: Plan, program: str) -> bool:
    """Whether it is a launcher that joins no other node unless it is told to, and has not been told."""
    options = [word.partition("=")[0].replace("-", "_").lstrip("_") for word in plan.command[1:]]
    if program == "deepspeed":
        return "no_ssh" not in options
    is_told = "num_machines" in options or "config_file" in options
    return program == "accelerate" and not is_told and not _may_be_configured(plan)


def _may_be_configured(plan: Plan) -> bool:
    """Whether accelerate may find its default file of settings."""
    env = os.environ | plan.env
    home = env.get("HF_HOME") or Path(env.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    is_elsewhere = bool(plan.setup or plan.prefix)
    return is_elsewhere or Path(home, "accelerate", "default_config.yaml").expanduser().exists()
