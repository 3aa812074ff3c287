"""From the plan and one attempt's orders to the process that is started. On the restart path: no Hydra."""

import math
import os
import shlex
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from launcher.checkpoints.model import Checkpoint
from launcher.config import machine, switches, torchrun
from launcher.config.placeholders import PER_ATTEMPT, fill
from launcher.layout import PACKAGE, write_atomically
from launcher.plan import Plan
from launcher.remedies import CATALOGUE, Remedies, parse
from launcher.supervisor.messages import Orders
from launcher.traces import ATTEMPT_VARIABLE, NODE_VARIABLE

# SLURM runs one task per node, the supervisor. Trainers that see these take that task for one of their ranks,
# and Lightning then requeues by itself too.
_TASK_VARIABLES = [f"SLURM_{name}" for name in ("NTASKS", "NPROCS", "NTASKS_PER_NODE", "PROCID", "LOCALID")]
# Those of an outer run.
_RANK_VARIABLES = [
    "RANK",
    "LOCAL_RANK",
    "PMI_RANK",
    "PMI_SIZE",
    "PMIX_RANK",
    "LAUNCHER_OWNER",
    "LAUNCHER_SCRIPT",
]
# DINOv2 and its kin prefer SLURM's ranks to torchrun's as soon as there is a job id.
_JOB_VARIABLES = ["SLURM_JOB_ID", "SLURM_JOBID"]
# torchrun reads its options from these too, and they would win over our rendezvous.
_RENDEZVOUS_VARIABLES = ["PET_STANDALONE", "PET_RDZV_ENDPOINT"]
# torch reads only the first of these that is set.
_ALLOCATOR = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_SHUTDOWN, _SHUTDOWN_DEFAULT = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT", 30
_SETUP = 'eval {line} || {{ s=$?; echo "launch: setup line {n} failed with status $s" >&2; exit $s; }}'
_FOLLOW_PYTHON = 'found=$(command -v python) && [ "$found" != {before} ] && program=$found'
_IN_TRAINER = ("__init__.py", "layout.py", "jsonlines.py", "traces.py", "probe", "checkpoints", "warm")


@dataclass
class Invocation:
    argv: list[str]
    env: dict[str, str] = field(default_factory=dict)  # additions only
    unset: list[str] = field(default_factory=list)
    cwd: str = "."


def for_probe(plan: Plan, remedies: Remedies) -> Remedies:
    return {
        name: value
        for name, value in remedies.items()
        if CATALOGUE[name].by == "probe" and not switches.find(plan, name, value)
    }


def render(plan: Plan, orders: Orders, node: int) -> Invocation:
    place = {"node_rank": str(node), "master_addr": orders.master_addr, "port": str(orders.port)}
    argv, own_env, under_torchrun = _trainer(plan, orders.remedies, place, orders.checkpoint)
    env = {"PYTHONUNBUFFERED": "1"} | orders.env
    if job := os.environ.get("SLURM_JOB_ID"):
        env["LAUNCHER_JOB_ID"] = job
    if plan.nodes > 1 and not under_torchrun:
        # Not on one node: some trainers refuse an environment in which only a part of torchrun's is set.
        env |= {"MASTER_ADDR": orders.master_addr, "MASTER_PORT": str(orders.port), "NODE_RANK": str(node)}
    if under_torchrun and plan.grace > _SHUTDOWN_DEFAULT and _SHUTDOWN not in os.environ:
        env[_SHUTDOWN] = str(math.ceil(plan.grace))  # or one rank's exit cuts short another's last save
    env |= own_env
    for name, value in orders.remedies.items():
        if not switches.find(plan, name, value):
            env |= {key: _beside_users(key, text, env) for key, text in CATALOGUE[name].env.items()}
    env |= {ATTEMPT_VARIABLE: str(plan.folder.attempt(orders.number).path), NODE_VARIABLE: str(node)}
    hidden = _TASK_VARIABLES + _RANK_VARIABLES + plan.unset
    hidden += _JOB_VARIABLES + _RENDEZVOUS_VARIABLES if under_torchrun else []
    return Invocation(argv, env, [name for name in hidden if name not in env], plan.cwd)


def _beside_users(name: str, value: str, env: dict[str, str]) -> str:
    """The allocator's variable is a list, of which the user may have set other items."""
    theirs = next(filter(None, map((os.environ | env).get, _ALLOCATOR)), None) if name in _ALLOCATOR else None
    return f"{theirs},{value}" if theirs else value


def resume_words(plan: Plan, checkpoint: Checkpoint | None, place: dict[str, str] | None = None) -> list[str]:
    values = plan.vars | {"run_dir": plan.run_dir, "checkpoint": checkpoint.path} if checkpoint else {}
    return [fill(word, values | (place or {})) for word in plan.resume_args if checkpoint]


def _trainer(
    plan: Plan, remedies: Remedies, place: dict[str, str], checkpoint: Checkpoint | None
) -> tuple[list[str], dict[str, str], bool]:
    """The words, the plan's variables, and whether torchrun starts the ranks."""
    values = plan.vars | {"run_dir": plan.run_dir} | place
    words, switched = switches.apply(plan, remedies, values)
    if checkpoint:
        values |= {"checkpoint": checkpoint.path}
        words += resume_words(plan, checkpoint, place)
    env = {name: fill(value, values) for name, value in plan.env.items()} | switched
    options = plan.torchrun
    if options is None and "ddp" in for_probe(plan, remedies) and not remedies.get("one_device"):
        options, words = torchrun.from_python(words) or (None, words)
    if options is None:
        return words, env, False
    ours = {
        "nnodes": plan.nodes,
        "nproc_per_node": plan.nproc,
        "rdzv_backend": "static",  # keeps the ranks in order, and has no random sleep
        "node_rank": place["node_rank"],
        "master_addr": place["master_addr"],
        "master_port": place["port"],
        "max_restarts": 0,
        "monitor_interval": 0.02,
    }
    options = [f"--{name}={value}" for name, value in ours.items()] + [fill(word, values) for word in options]
    # Without the `--`, torchrun's parser rejects a script's `--n` as an ambiguous option of its own.
    return [plan.python, "-m", plan.torchrun_module, *options, "--", *words], env, True


def package(plan: Plan) -> Path:
    """Our code as the trainer sees it. A container sees the run's folder, but perhaps not our own."""
    return plan.folder.path / "probe" / PACKAGE.name if plan.prefix else PACKAGE


def stage(plan: Plan) -> None:
    """Makes the copy that `package` names."""
    if not plan.prefix:
        return
    for name in _IN_TRAINER:
        for source in [PACKAGE / name] if name.endswith(".py") else (PACKAGE / name).rglob("*.py"):
            target = package(plan) / source.relative_to(PACKAGE)
            if not target.exists() or target.read_bytes() != source.read_bytes():  # an older release's
                target.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(target, source.read_bytes())


def enclose(plan: Plan, invocation: Invocation) -> tuple[list[str], dict[str, str]]:
    """Arguments and the whole environment for Popen, inside the plan's setup lines and prefix."""
    env = dict(invocation.env)
    path = _search_path(str(package(plan) / "probe" / "boot"), env.pop("PYTHONPATH", None))
    if not plan.setup and not plan.prefix:
        inherited = {name: value for name, value in os.environ.items() if name not in invocation.unset}
        env["PYTHONPATH"] = _search_path(path, inherited.get("PYTHONPATH"))
        return invocation.argv, inherited | env
    # Setup lines and containers may reset the environment, so ours is set by a shell that runs after them.
    lines = [f"unset {' '.join(invocation.unset)}"] if invocation.unset else []
    lines += [f"export {name}={shlex.quote(value)}" for name, value in env.items()]
    lines.append(f"export PYTHONPATH={shlex.quote(path)}" + '"${PYTHONPATH:+:$PYTHONPATH}"')
    program, *words = invocation.argv
    lines.append(f"program={shlex.quote(program)}")
    if plan.follow_python and program == plan.python:
        lines.append(_FOLLOW_PYTHON.format(before=shlex.quote(shutil.which("python") or "")))
    lines.append('exec "$program" "$@"')
    values = plan.vars | {"run_dir": plan.run_dir}
    argv = [*(fill(word, values) for word in plan.prefix), "sh", "-c", "\n".join(lines), "launch", *words]
    if plan.setup:
        # The command is quoted into the script, since `source activate` would take "$@" for its own.
        script = [_SETUP.format(line=shlex.quote(line), n=n) for n, line in enumerate(plan.setup, 1)]
        argv = ["bash", "-c", "\n".join([*script, f"exec {shlex.join(argv)}"])]
    return argv, dict(os.environ)


def _search_path(*folders: str | None) -> str:
    return os.pathsep.join(filter(None, folders))


def describe(plan: Plan) -> list[str]:
    """Ranks, devices, folders and the first attempt's command, for people."""
    place = {name: f"{{{name}}}" for name in PER_ATTEMPT}
    argv, _, under_torchrun = _trainer(plan, parse(plan.apply), place, None)
    nodes = "1 node" if plan.nodes == 1 else f"{plan.nodes} nodes"
    ranks = f"{plan.nodes * plan.nproc} on {nodes}, under torchrun"
    gpus = plan.slurm.gpu_count if plan.executor == "slurm" else machine.gpus(plan.env)
    unfilled = [word for word in place.values() if word in " ".join(argv)]
    return [
        f"ranks: {ranks if under_torchrun else f'the command runs once per node, on {nodes}'}",
        f"devices: {f'{gpus} GPU per node' if gpus else 'CPU'}",
        f"run folder: {plan.run_dir}",
        f"working folder: {plan.cwd}",
        *(f"setup: {line}" for line in plan.setup),
        f"command: {shlex.join([*plan.prefix, *argv])}",
        *([f"filled in at each start: {', '.join(unfilled)}"] if unfilled else []),
    ]
