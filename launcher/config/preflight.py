"""Checks for anything that would keep a run from starting, before a folder is made or a job queued."""

import glob
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from launcher.command import machine, switches, torchrun
from launcher.command.placeholders import PLACEHOLDER, fill
from launcher.config import slurm_checks
from launcher.config.launch import Launch
from launcher.policy import remedies
from launcher.run.plan import Plan
from launcher.slurm import allocation
from launcher.util import units
from launcher.util.errors import UsageError, nearest

_MAX_SHOWN = 20
_FIND = "import sys, importlib.util as u; print(*[m for m in sys.argv[1:] if not u.find_spec(m)])"


def check(launch: Launch) -> None:
    """Raise one `UsageError` that lists every problem.

    A dry run may be meant for another machine, so missing modules, GPUs or disk space are only notes there.
    """
    _absent_modules.cache_clear()
    wrong = [problem for plan in launch.plans for problem in _problems(plan, launch.dry_run)]
    lacking = [problem for plan in launch.plans for problem in (*_modules(plan), *_gpus(plan), *_disk(plan))]
    if launch.dry_run and not wrong:
        launch.notes += dict.fromkeys(lacking)
    elif found := list(dict.fromkeys(wrong + lacking)):
        raise UsageError(found[0] if len(found) == 1 else _listing(launch.plans[0], found))


def _listing(plan: Plan, problems: list[str]) -> str:
    lines = [f"Cannot start {plan.name}:", *(f"  - {problem}" for problem in problems[:_MAX_SHOWN])]
    if len(problems) > _MAX_SHOWN:
        lines.append(f"  - and {len(problems) - _MAX_SHOWN} more")
    if plan.recipe.needs.gpus:
        lines.append("To see the launcher at work with nothing else installed: launch +recipe=dinov2_tiny")
    return "\n".join(lines)


def _problems(plan: Plan, dry_run: bool) -> Iterator[str]:
    unset_vars = list(_vars(plan))
    yield from unset_vars
    if not unset_vars:  # otherwise the same mistake would show again as a missing folder or script
        yield from _program(plan)
    yield from _interpreter(plan)
    if plan.nodes > 1 and plan.executor == "local" and allocation.job_id() is None:
        yield f"nodes={plan.nodes} needs executor=slurm, or an allocation of your own."
    yield from _run_folder(plan)
    yield from slurm_checks.missing(plan, dry_run)
    yield from _remedies(plan)
    yield from _script_multirun(plan)
    yield from (
        f"signatures: there is no file {path}." for path in plan.signatures if not os.path.isfile(path)
    )
    if plan.hook and not shutil.which(plan.hook[0]):
        yield f"hook: there is no program {plan.hook[0]}."
    if any("://" not in url for url in plan.notify):
        yield "notify takes URLs, such as ntfy://TOPIC or mailto://USER:PASSWORD@HOST."


def _script_multirun(plan: Plan) -> Iterator[str]:
    """Refuse `{checkpoint}` if the script runs a Hydra multirun, which passes it to every trial."""
    words = plan.command
    is_swept = "--multirun" in words
    for index, word in enumerate(words):
        with suppress(OSError):  # `-m` may mean anything to another script
            is_swept |= (
                word.endswith(".py")
                and "-m" in words[index:]
                and b"hydra" in Path(plan.cwd, word).read_bytes()
            )
    if is_swept and plan.names_checkpoint:
        yield (
            "{checkpoint} would give one trial's checkpoint to every trial of the script's own multirun. "
            "Sweep with `launch -m`, which gives each trial a run of its own: "
            "launch -m +vars.lr=0.1,0.01 -- train.py lr={lr}"
        )


def _vars(plan: Plan) -> Iterator[str]:
    needs = plan.recipe.needs
    for name, about in needs.descriptions.items():
        path = plan.vars.get(name)
        expected = f" It should be {about}." if about else ""
        if path is None:
            yield f"vars.{name} is not set.{expected}"
        elif path and name in needs.paths and not plan.prefix:
            if not os.path.exists(path):
                yield f"vars.{name}: there is no {path}.{_nearest_file(path)}{expected}"
                continue
            for pattern in (fill(pattern, plan.vars) for pattern in needs.paths[name].holds):
                if not any(glob.iglob(os.path.join(glob.escape(path), pattern))):
                    yield f"vars.{name}: {path} holds no {pattern}.{expected}"


def _nearest_file(path: str) -> str:
    try:
        return nearest(os.path.basename(path), os.listdir(os.path.dirname(path)))
    except OSError:
        return ""


def _program(plan: Plan) -> Iterator[str]:
    if not os.path.isdir(plan.cwd):
        yield f"cwd: there is no folder {plan.cwd}."
        return
    if plan.prefix:  # the files may be in a container
        if not plan.setup and not _which(plan.prefix[0], plan):
            yield f"prefix: there is no program {plan.prefix[0]}."
        return
    words = [fill(word, plan.placeholders) for word in plan.command]
    options = plan.torchrun
    if options is None and words[0] == plan.python:
        options, words = torchrun.from_python(words) or (["--module"], words)
    if PLACEHOLDER.search(words[0]) or "--module" in (options or ()):
        return
    if options is None or "--no_python" in options:
        if not plan.setup and not _which(words[0], plan):
            yield _no_program(words[0], plan)
    elif not os.path.exists(path := os.path.join(plan.cwd, words[0])) and not any(
        "cd " in line for line in plan.setup
    ):
        yield f"There is no script {os.path.normpath(path)}.{_nearest_file(path)}"


def _which(program: str, plan: Plan) -> str | None:
    return shutil.which(
        os.path.join(plan.cwd, program) if "/" in program else program, path=plan.env.get("PATH")
    )


def _no_program(word: str, plan: Plan) -> str:
    path = os.path.join(plan.cwd, word)
    if os.path.isfile(path):
        return (
            f"{word} cannot be run as it is. Make it executable and give its path, or put `bash` before it."
        )
    if " " in word:
        return f"There is no program {word!r}. Give the command without quotes around it."
    hint = (
        _nearest_file(path)
        if "/" in word
        else nearest(word, ("torchrun", "python", "accelerate", "deepspeed"))
    )
    return f"There is no program {word}.{hint}"


def _interpreter(plan: Plan) -> Iterator[str]:
    unknown_yet = plan.prefix or (plan.setup and (plan.follow_python or "/" not in plan.python))
    if not unknown_yet and not _which(plan.python, plan):
        yield f"python: there is no interpreter {plan.python}."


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
        if needed > (plan.slurm.gpu_count or 0) and not {"gres", "gpus"} & plan.slurm.options.keys():
            yield f"GPUs: the trainer needs at least {needed} per node. Set slurm.gpus."
        if needed and not shutil.which("sbatch") and machine.gpus(plan.env) < needed:
            yield "GPUs: too few are visible here, so executor=local will not do."
    elif needed and allocation.job_id() is None and machine.gpus(plan.env) < needed:
        yield f"GPUs: the trainer needs {needed}, and sees {machine.gpus(plan.env)}. Use executor=slurm."


def _existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if os.path.lexists(path))


def _run_folder(plan: Plan) -> Iterator[str]:
    existing = _existing(plan.folder.path)
    if not os.path.isdir(existing):
        yield f"run_dir: {existing} is not a folder."
    elif not os.access(existing, os.W_OK | os.X_OK):
        yield f"run_dir: cannot write in {existing}."
    if any(len(os.fsencode(part)) > 255 for part in plan.folder.path.parts):
        yield "run_dir: a folder's name has at most 255 bytes."


def _disk(plan: Plan) -> Iterator[str]:
    needed, existing = plan.recipe.needs.disk, _existing(plan.folder.path)
    # Only for a new run: a resumed one has used part of that space already.
    if needed and os.path.isdir(existing) and not os.path.exists(plan.folder.ledger):
        free = shutil.disk_usage(existing).free
        if free < units.parse_bytes(needed):
            yield f"run_dir: {existing} has {units.format_bytes(free)} free; recipe.needs.disk is {needed}."


def _remedies(plan: Plan) -> Iterator[str]:
    if obstacle := switches.obstacle(plan, remedies.parse(plan.apply)):
        yield f"apply: {obstacle}."
