"""Describes what a run will start, for the opening banner and for dry runs."""

import dataclasses
import shlex

from launcher.command import machine, share, srun
from launcher.command.invocation import trainer_command
from launcher.command.placeholders import PER_ATTEMPT
from launcher.policy.remedies import parse
from launcher.run.plan import Plan
from launcher.run.redaction import Redactor
from launcher.slurm import allocation
from launcher.util.units import counted


def describe(plan: Plan) -> list[str]:
    """Lines that give the ranks, the devices, the folders and the first attempt's command."""
    per_attempt = {name: f"{{{name}}}" for name in PER_ATTEMPT}
    argv, _, under_torchrun = trainer_command(plan, parse(plan.apply), per_attempt, None)
    unfilled = [word for word in per_attempt.values() if word in " ".join(argv)]
    return [
        f"ranks: {_ranks(plan, under_torchrun)}",
        f"devices: {_devices(plan)}",
        f"run folder: {plan.run_dir}",
        f"working folder: {plan.cwd}",
        *(f"setup: {line}" for line in plan.setup),
        f"command: {shlex.join([*plan.prefix, *argv])}",
        *([f"filled in at each start: {', '.join(unfilled)}"] if unfilled else []),
    ]


def _ranks(plan: Plan, under_torchrun: bool) -> str:
    nodes = counted(plan.nodes, "node")
    if plan.has_tasks:
        return f"one for each task of {shlex.join(['srun', *(plan.srun or ())])}"
    if not under_torchrun:
        return f"the command runs once per node, on {nodes}"
    is_open = plan.counts_gpus and plan.slurm.asks_for_gpus and not plan.slurm.gpus_per_node(plan.nodes)
    return f"{'one for each GPU' if is_open else plan.nodes * plan.nproc} on {nodes}, under torchrun"


def _devices(plan: Plan) -> str:
    if plan.executor != "slurm" or allocation.gpus_here():
        gpus = allocation.gpus_here() if plan.has_tasks else machine.gpus(plan.env | share.variables())
    else:
        slurm = srun.with_job_options(plan.slurm, plan.srun)
        if not (gpus := slurm.gpus_per_node(plan.nodes) or 0) and slurm.asks_for_gpus:
            return "the GPUs that the job gets"
    return f"{gpus} GPU per node" if gpus else "CPU"


def opening(plan: Plan) -> list[str]:
    """The short form of `banner` that a run begins with: the trainer's command, without torchrun's."""
    redactor = Redactor(plan)
    masked = dataclasses.replace(plan, command=redactor.arguments(plan.command))
    per_attempt = {name: f"{{{name}}}" for name in PER_ATTEMPT}
    argv, _, under_torchrun = trainer_command(masked, parse(plan.apply), per_attempt, None)
    words = argv[argv.index("--") + 1 :] if under_torchrun else argv
    lines = [
        f"ranks: {_ranks(plan, under_torchrun)}; devices: {_devices(plan)}",
        f"run folder: {plan.run_dir}",
        *([f"working folder: {plan.cwd}"] if plan.cwd != plan.launched_in else []),
        *(f"setup: {line}" for line in plan.setup),
        f"command: {shlex.join([*plan.prefix, *words])}",
    ]
    return [redactor.text(line) for line in lines]


def banner(plan: Plan) -> list[str]:
    """`describe`, with secrets masked."""
    redactor = Redactor(plan)
    masked = dataclasses.replace(plan, command=redactor.arguments(plan.command))
    return [redactor.text(line) for line in describe(masked)]
