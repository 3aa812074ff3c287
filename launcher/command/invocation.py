"""Builds the command line and the environment variables of one attempt on one node."""

import math
import os
from dataclasses import dataclass, field

from launcher.checkpoints.schema import Checkpoint
from launcher.command import share, switches, torchrun
from launcher.command.attempt_spec import AttemptSpec
from launcher.command.placeholders import fill
from launcher.policy.remedies import CATALOGUE, Remedies
from launcher.run.plan import Plan
from launcher.shared.variables import ATTEMPT_VARIABLE, JOB_VARIABLE, NODE_VARIABLE, TASKS_VARIABLE
from launcher.slurm import allocation

# The variables in the next four lists are hidden from the trainer.
# Unless the tasks are the user's own, the one on each node is the supervisor. A trainer that sees these
# mistakes it for one of its ranks.
_TASK_VARIABLES = [
    *(f"SLURM_{name}" for name in ("NTASKS", "NPROCS", "NTASKS_PER_NODE", "PROCID", "LOCALID")),
    *("PMI_RANK", "PMI_SIZE", "PMIX_RANK"),
    *("RANK", "LOCAL_RANK"),  # from a distributed job that started us, or from a container's hook
]
# These would be inherited from a launcher that started us.
_OWN_VARIABLES = ["LAUNCHER_OWNER", "LAUNCHER_SCRIPT", TASKS_VARIABLE, share.VARIABLE]
# Given a job id, trainers such as DINOv2 take their ranks from SLURM. So only a rank in which the probe has
# set SLURM's other variables gets it back.
_JOB_VARIABLES = ["SLURM_JOB_ID", "SLURM_JOBID"]
# torchrun reads its options from these too, and they would win over our rendezvous.
_RENDEZVOUS_VARIABLES = ["PET_STANDALONE", "PET_RDZV_ENDPOINT"]

# torch reads only the first of these that is set.
_ALLOCATOR = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_SHUTDOWN, _SHUTDOWN_DEFAULT = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT", 30
NO_RESUME_ARGS = ["never"]  # adds nothing and, like any other `resume_args`, turns guessing off


@dataclass
class Invocation:
    """A process to start, before `setup` and `prefix` are put around it."""

    argv: list[str]
    env: dict[str, str] = field(default_factory=dict)  # additions only
    unset: list[str] = field(default_factory=list)
    cwd: str = "."


def for_probe(plan: Plan, remedies: Remedies) -> Remedies:
    """The remedies that the probe must apply, because the recipe maps them to no flag of the trainer's."""
    return {
        name: value
        for name, value in remedies.items()
        if CATALOGUE[name].by == "probe" and not switches.find(plan, name, value)
    }


def render(plan: Plan, spec: AttemptSpec, node: int) -> Invocation:
    per_attempt = {"node_rank": str(node), "master_addr": spec.master_addr, "port": str(spec.port)}
    argv, own_env, under_torchrun = trainer_command(plan, spec.remedies, per_attempt, spec.checkpoint)
    env = {"PYTHONUNBUFFERED": "1"} | spec.env
    if job := os.environ.get("SLURM_JOB_ID"):
        env[JOB_VARIABLE] = job
    if plan.has_tasks:
        # A node's only task may well start the ranks itself.
        env |= {TASKS_VARIABLE: "1"} if allocation.number("SLURM_NTASKS") > plan.nodes else {}
    elif plan.nodes > 1 and not under_torchrun:
        # Only with several nodes, since some trainers fail if just a few of torchrun's variables are set.
        env |= {"MASTER_ADDR": spec.master_addr, "MASTER_PORT": str(spec.port), "NODE_RANK": str(node)}
    if under_torchrun and plan.grace > _SHUTDOWN_DEFAULT and _SHUTDOWN not in os.environ:
        env[_SHUTDOWN] = str(math.ceil(plan.grace))  # or torchrun kills ranks that are still saving
    env |= own_env | share.variables()
    for name, value in spec.remedies.items():
        if not switches.find(plan, name, value):
            env |= {key: _with_users_settings(key, text, env) for key, text in CATALOGUE[name].env.items()}
    env |= {ATTEMPT_VARIABLE: str(plan.folder.attempt(spec.number).path), NODE_VARIABLE: str(node)}
    hidden = _OWN_VARIABLES + plan.unset + ([] if plan.has_tasks else _TASK_VARIABLES)
    hidden += _JOB_VARIABLES + _RENDEZVOUS_VARIABLES if under_torchrun else []
    return Invocation(argv, env, [name for name in hidden if name not in env], plan.cwd)


def _with_users_settings(name: str, value: str, env: dict[str, str]) -> str:
    """`value`, appended to the user's own settings if `name` is the CUDA allocator's list of options."""
    theirs = next(filter(None, map((os.environ | env).get, _ALLOCATOR)), None) if name in _ALLOCATOR else None
    return f"{theirs},{value}" if theirs else value


def resume_words(
    plan: Plan, checkpoint: Checkpoint | None, per_attempt: dict[str, str] | None = None
) -> list[str]:
    if plan.resume_args == NO_RESUME_ARGS:
        return []
    values = plan.placeholders | {"checkpoint": checkpoint.path} if checkpoint else {}
    return [fill(word, values | (per_attempt or {})) for word in plan.resume_args if checkpoint]


def trainer_command(
    plan: Plan, remedies: Remedies, per_attempt: dict[str, str], checkpoint: Checkpoint | None
) -> tuple[list[str], dict[str, str], bool]:
    """The trainer's arguments, its environment variables, and whether it runs under torchrun."""
    values = plan.placeholders | per_attempt
    words, switched = switches.apply(plan, remedies, values)
    if checkpoint:
        values |= {"checkpoint": checkpoint.path}
        words += resume_words(plan, checkpoint, per_attempt)
    env = {name: fill(value, values) for name, value in plan.env.items()} | switched
    options = plan.torchrun
    wants_ddp = "ddp" in for_probe(plan, remedies) and not remedies.get("one_device")
    if options is None and wants_ddp and not plan.has_tasks:
        options, words = torchrun.from_python(words) or (None, words)
    if options is None:
        return words, env, False
    ours = {
        "nnodes": plan.nodes,
        "nproc_per_node": plan.nproc,
        "rdzv_backend": "static",  # keeps the ranks in order, and has no random sleep
        "node_rank": per_attempt["node_rank"],
        "master_addr": per_attempt["master_addr"],
        "master_port": per_attempt["port"],
        "max_restarts": 0,
        "monitor_interval": 0.02,
    }
    options = [f"--{name}={value}" for name, value in ours.items()] + [fill(word, values) for word in options]
    # Without the `--`, torchrun's parser rejects a script's `--n` as an ambiguous option of its own.
    return [plan.python, "-m", plan.torchrun_module, *options, "--", *words], env, True
