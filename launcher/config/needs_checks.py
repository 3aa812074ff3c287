"""The preflight checks for what a recipe needs: its vars, modules, GPUs and disk space."""

import glob
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec

from launcher.command import machine
from launcher.command.placeholders import fill
from launcher.config.paths import existing_part, nearest_file
from launcher.run.plan import Plan
from launcher.slurm import allocation
from launcher.util import units

_FIND = "import sys, importlib.util as u; print(*[m for m in sys.argv[1:] if not u.find_spec(m)])"


def lacking(plans: list[Plan]) -> list[str]:
    """What the plans need and this machine, or the job that they ask for, does not have."""
    _absent_modules.cache_clear()
    return [problem for plan in plans for problem in (*_modules(plan), *_gpus(plan), *_disk(plan))]


def unset_vars(plan: Plan) -> Iterator[str]:
    needs = plan.recipe.needs
    for name, about in needs.descriptions.items():
        path = plan.vars.get(name)
        expected = f" It should be {about}." if about else ""
        if path is None:
            yield f"vars.{name} is not set.{expected}"
        elif path and name in needs.paths and not plan.prefix:
            if not os.path.exists(path):
                yield f"vars.{name}: there is no {path}.{nearest_file(path)}{expected}"
                continue
            for pattern in (fill(pattern, plan.vars) for pattern in needs.paths[name].holds):
                if not any(glob.iglob(os.path.join(glob.escape(path), pattern))):
                    yield f"vars.{name}: {path} holds no {pattern}.{expected}"


def _modules(plan: Plan) -> Iterator[str]:
    modules = dict.fromkeys([*(["torch"] if plan.torchrun is not None else []), *plan.recipe.needs.modules])
    if modules and not plan.setup and not plan.prefix:
        path = fill(plan.env.get("PYTHONPATH", ""), plan.vars)
        if absent := _absent_modules(plan.python, tuple(modules), path):
            yield f"{plan.python} lacks {', '.join(absent)}. Set python= to the trainer's interpreter."


@cache
def _absent_modules(python: str, modules: tuple[str, ...], path: str) -> list[str]:
    if python == sys.executable and not path:
        return [module for module in modules if not find_spec(module.partition(".")[0])]
    search = os.pathsep.join(filter(None, [path, os.environ.get("PYTHONPATH")]))
    try:
        answer = subprocess.run(
            [python, "-c", _FIND, *modules],
            env=os.environ | {"PYTHONPATH": search},
            capture_output=True,
            timeout=30,
        )
    except (OSError, subprocess.TimeoutExpired):
        return []  # we cannot tell, so let the run try
    return [module for module in modules if module.encode() in answer.stdout.split()]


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
