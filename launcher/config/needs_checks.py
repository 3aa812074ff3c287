"""The preflight checks for what a recipe needs: its vars, GPUs and disk space."""

import glob
import os
import shutil
from collections.abc import Iterator

from launcher.command import machine, pyxis
from launcher.command.placeholders import fill
from launcher.config import interpreter_checks
from launcher.config.paths import existing_part, nearest_file
from launcher.run.plan import Plan
from launcher.slurm import allocation
from launcher.util import units


def lacking(plans: list[Plan]) -> list[str]:
    """What the plans need and this machine, or the job that they ask for, does not have."""
    resources = [problem for plan in plans for problem in (*_gpus(plan), *_disk(plan))]
    return interpreter_checks.lacking(plans) + resources


def unset_vars(plan: Plan) -> Iterator[str]:
    needs = plan.recipe.needs
    for name, about in needs.descriptions.items():
        path = plan.vars.get(name)
        expected = f" It should be {about}." if about else ""
        if path is None:
            yield f"vars.{name} is not set.{expected}"
        elif path and name in needs.paths and not (plan.prefix or pyxis.is_used(plan)):
            if not os.path.exists(path):
                yield f"vars.{name}: there is no {path}.{nearest_file(path)}{expected}"
                continue
            for pattern in (fill(pattern, plan.vars) for pattern in needs.paths[name].holds):
                if not any(glob.iglob(os.path.join(glob.escape(path), pattern))):
                    yield f"vars.{name}: {path} holds no {pattern}.{expected}"


def _gpus(plan: Plan) -> Iterator[str]:
    needed = plan.recipe.needs.gpus
    if plan.executor == "slurm":
        if needed > (plan.slurm.gpu_count or (needed if plan.slurm.asks_for_gpus else 0)):
            yield f"GPUs: the trainer needs at least {needed} per node. Set slurm.gpus."
        if needed and not shutil.which("sbatch") and machine.gpus(plan.env) < needed:
            yield "GPUs: too few are visible here, so executor=local will not do."
    elif needed and allocation.job_id() is None and machine.gpus(plan.env) < needed:
        yield f"GPUs: the trainer needs {needed}, and sees {machine.gpus(plan.env)}. Use executor=slurm."


def _disk(plan: Plan) -> Iterator[str]:
    needed, existing = plan.recipe.needs.disk, existing_part(plan.folder.path)
    # Only for a new run: a resumed one has used part of that space already.
    if needed and os.path.isdir(existing) and not os.path.exists(plan.folder.ledger):
        free = shutil.disk_usage(existing).free
        if free < units.parse_bytes(needed):
            yield f"run_dir: {existing} has {units.format_bytes(free)} free; recipe.needs.disk is {needed}."
