"""Checks for anything that would keep a run from starting, before a folder is made or a job queued."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from launcher.command import srun, switches, torchrun
from launcher.command.placeholders import PLACEHOLDER, fill
from launcher.config import needs_checks, own_folder, site_checks, slurm_checks
from launcher.config.launch import Launch
from launcher.config.paths import existing_part, nearest_file
from launcher.policy import remedies
from launcher.run.plan import Plan
from launcher.slurm import allocation
from launcher.util.errors import UsageError, nearest

_MAX_SHOWN = 20


def check(launch: Launch) -> None:
    """Raise one `UsageError` that lists every problem.

    A dry run may be meant for another machine, so missing modules, GPUs or disk space are only notes there.
    """
    wrong = [problem for plan in launch.plans for problem in _problems(plan, launch.dry_run)]
    lacking = needs_checks.lacking(launch.plans)
    if launch.dry_run and not wrong:
        launch.notes += dict.fromkeys(lacking)
    elif found := list(dict.fromkeys(wrong + lacking)):
        raise UsageError(found[0] if len(found) == 1 else _listing(launch.plans[0], found))
    launch.notes += site_checks.notes(launch.plans[0])
    if launch.plans[0].code_dir:
        launch.notes += own_folder.notes(launch.plans[0])
    if launch.dry_run and launch.sweep and launch.plans[0].executor == "local":
        from launcher.config.parallelism import schedule

        launch.notes += filter(None, [schedule(launch.plans).note])


def _listing(plan: Plan, problems: list[str]) -> str:
    lines = [f"Cannot start {plan.name}:", *(f"  - {problem}" for problem in problems[:_MAX_SHOWN])]
    if len(problems) > _MAX_SHOWN:
        lines.append(f"  - and {len(problems) - _MAX_SHOWN} more")
    if plan.recipe.needs.gpus:
        lines.append("To see the launcher at work with nothing else installed: launch +recipe=dinov2_tiny")
    return "\n".join(lines)


def _problems(plan: Plan, dry_run: bool) -> Iterator[str]:
    unset_vars = list(needs_checks.unset_vars(plan))
    yield from unset_vars
    if not unset_vars:  # otherwise the same mistake would show again as a missing folder or script
        yield from _program(plan)
    yield from _interpreter(plan)
    if plan.nodes > 1 and plan.srun is None and plan.executor == "local" and allocation.job_id() is None:
        yield f"nodes={plan.nodes} needs executor=slurm, or an allocation of your own."
    yield from _run_folder(plan)
    yield from slurm_checks.missing(plan, dry_run)
    yield from site_checks.problems(plan)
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
            "launch -m -- train.py lr=0.1,0.01"
        )


def _program(plan: Plan) -> Iterator[str]:
    if srun.starts_container(plan.srun_options):
        return
    if not (plan.code_dir or os.path.isdir(plan.cwd)):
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
        yield f"There is no script {os.path.normpath(path)}.{nearest_file(path)}"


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
        nearest_file(path)
        if "/" in word
        else nearest(word, ("torchrun", "python", "accelerate", "deepspeed"))
    )
    return f"There is no program {word}.{hint}"


def _interpreter(plan: Plan) -> Iterator[str]:
    unknown_yet = plan.prefix or (plan.setup and (plan.follow_python or "/" not in plan.python))
    if not unknown_yet and not srun.starts_container(plan.srun_options) and not _which(plan.python, plan):
        yield f"python: there is no interpreter {plan.python}."


def _run_folder(plan: Plan) -> Iterator[str]:
    existing = existing_part(plan.folder.path)
    if not os.path.isdir(existing):
        yield f"run_dir: {existing} is not a folder."
    elif not os.access(existing, os.W_OK | os.X_OK):
        yield f"run_dir: cannot write in {existing}."
    if any(len(os.fsencode(part)) > 255 for part in plan.folder.path.parts):
        yield "run_dir: a folder's name has at most 255 bytes."


def _remedies(plan: Plan) -> Iterator[str]:
    if obstacle := switches.obstacle(plan, remedies.parse(plan.apply)):
        yield f"apply: {obstacle}."
