"""Describes what a run will start, for the opening banner and for dry runs."""

import dataclasses
import shlex

from launcher.command import machine
from launcher.command.invocation import trainer_command
from launcher.command.placeholders import PER_ATTEMPT
from launcher.policy.remedies import parse
from launcher.run.plan import Plan
from launcher.run.redaction import Redactor


def describe(plan: Plan) -> list[str]:
    """Lines that give the ranks, the devices, the folders and the first attempt's command."""
    per_attempt = {name: f"{{{name}}}" for name in PER_ATTEMPT}
    argv, _, under_torchrun = trainer_command(plan, parse(plan.apply), per_attempt, None)
    nodes = "1 node" if plan.nodes == 1 else f"{plan.nodes} nodes"
    ranks = f"{plan.nodes * plan.nproc} on {nodes}, under torchrun"
    gpus = plan.slurm.gpu_count if plan.executor == "slurm" else machine.gpus(plan.env)
    unfilled = [word for word in per_attempt.values() if word in " ".join(argv)]
    return [
        f"ranks: {ranks if under_torchrun else f'the command runs once per node, on {nodes}'}",
        f"devices: {f'{gpus} GPU per node' if gpus else 'CPU'}",
        f"run folder: {plan.run_dir}",
        f"working folder: {plan.cwd}",
        *(f"setup: {line}" for line in plan.setup),
        f"command: {shlex.join([*plan.prefix, *argv])}",
        *([f"filled in at each start: {', '.join(unfilled)}"] if unfilled else []),
    ]


def banner(plan: Plan) -> list[str]:
    """`describe`, with secrets masked."""
    redactor = Redactor(plan)
    masked = dataclasses.replace(plan, command=redactor.arguments(plan.command))
    return [redactor.text(line) for line in describe(masked)]
