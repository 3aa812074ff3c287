"""The preflight checks that run in the trainer's interpreter: its modules, its torch, and a recipe's script.

They run where the job is submitted, which may lack a driver, libraries or memory that a compute node has. So
only what a check prints counts. One that crashes or takes too long refuses nothing.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.util import find_spec

from launcher.command import pyxis
from launcher.command.placeholders import PLACEHOLDER, fill
from launcher.run.plan import Plan

PATIENCE = 30  # seconds for each check
PREFIX = "problem:"

_FIND = f"""
import importlib.util, sys
for name in sys.argv[1:]:
    if not importlib.util.find_spec(name.partition(".")[0]):
        print({PREFIX!r}, name)
"""
# Importing torch takes seconds, so that is left for a build whose version.py names no platform.
_CPU_ONLY = f"""
import importlib.util, os, runpy
build = runpy.run_path(os.path.join(os.path.dirname(importlib.util.find_spec("torch").origin), "version.py"))
if not any(build.get(platform) for platform in ("cuda", "hip", "xpu")):
    import torch
    try:
        torch.zeros(1).cuda()
    except AssertionError:
        print({PREFIX!r}, "torch", torch.__version__, "is built for CPUs only, and the trainer needs a GPU.")
"""


def lacking(plans: list[Plan]) -> list[str]:
    """What is wrong with the plans' interpreters. Behind `setup` or in a container it is not known yet."""
    _ask.cache_clear()
    known = [plan for plan in plans if not (plan.setup or plan.prefix or pyxis.is_used(plan))]
    return [problem for plan in known for problem in _problems(plan)]


def _problems(plan: Plan) -> Iterator[str]:
    needs = plan.recipe.needs
    if absent := _absent_modules(plan):
        yield f"{plan.python} lacks {', '.join(absent)}. Set python= to the trainer's interpreter."
        return
    if needs.gpus:
        yield from (f"{plan.python}: {problem}" for problem in _run(plan, "-c", _CPU_ONLY))
    if not needs.check or not os.path.isdir(home := plan.code_dir or plan.cwd):
        return
    script = os.path.join(home, fill(needs.check, plan.placeholders))
    if not os.path.isfile(script):
        yield f"recipe.needs.check: there is no script {script}."
        return
    for problem in _run(plan, script):
        yield f"{plan.python}: {problem} To start all the same, set recipe.needs.check=null."


def _absent_modules(plan: Plan) -> list[str]:
    modules = dict.fromkeys([*(["torch"] if plan.torchrun is not None else []), *plan.recipe.needs.modules])
    if plan.python == sys.executable and "PYTHONPATH" not in plan.env:
        return [module for module in modules if not find_spec(module.partition(".")[0])]
    return _run(plan, "-c", _FIND, *modules) if modules else []


def _run(plan: Plan, *arguments: str) -> list[str]:
    """The problems that the interpreter prints, in the trainer's folder and environment."""
    # Without the variables that name the run's folder or an attempt: neither exists yet.
    filled = {name: fill(value, plan.vars) for name, value in plan.env.items()}
    env = {name: text for name, text in filled.items() if not PLACEHOLDER.search(text)}
    env["PYTHONPATH"] = os.pathsep.join(
        filter(None, [filled.get("PYTHONPATH"), os.environ.get("PYTHONPATH")])
    )
    cwd = plan.cwd if os.path.isdir(plan.cwd) else None
    return _ask((plan.python, *arguments), cwd, tuple(env.items()), tuple(plan.unset))


@cache
def _ask(
    argv: tuple[str, ...], cwd: str | None, added: tuple[tuple[str, str], ...], unset: tuple[str, ...]
) -> list[str]:
    env = {name: value for name, value in os.environ.items() if name not in unset} | dict(added)
    with suppress(OSError, ValueError, subprocess.TimeoutExpired):
        answer = subprocess.run(
            argv, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=PATIENCE
        )
        lines = answer.stdout.decode(errors="replace").splitlines()
        return [line.removeprefix(PREFIX).strip() for line in lines if line.startswith(PREFIX)]
    return []
