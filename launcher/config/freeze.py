"""Turns `Settings` into a `Plan`, resolving whatever depends on the current time, folder or machine."""

import dataclasses
import os
import re
import signal
from contextlib import suppress
from datetime import datetime, time, timedelta
from pathlib import Path
from typing import Any

from launcher.checkpoints.schema import Layout
from launcher.command import machine, srun, switches, torchrun
from launcher.command.placeholders import PER_ATTEMPT, PLACEHOLDER, fill
from launcher.config import job_shape, own_folder
from launcher.config.settings import LimitSettings, Settings
from launcher.config.tree import Tree
from launcher.diagnosis.classes import CLASSES
from launcher.policy import remedies
from launcher.policy.check import check as check_policy
from launcher.run.plan import Autosave, Limits, Plan, RunOptions
from launcher.run.recipe import Recipe
from launcher.shared.paths import bundled, is_under
from launcher.slurm.job_settings import Slurm
from launcher.util import units
from launcher.util.errors import UsageError, nearest

MAX_RANKS = 4096  # the limit for `nproc`, and also for `nodes`


def absolute(path: str, base: str) -> str:
    return os.path.abspath(os.path.join(base, os.path.expanduser(path)))


def parse_command(settings: Settings, extra: list[str]) -> torchrun.Command:
    """Parse the recipe's command followed by `extra`, the words after `--`. A var may name the program."""
    words = [*settings.recipe.command, *extra]
    if settings.recipe.name and not words:
        raise UsageError(f"The recipe {settings.recipe.name} has no command. Give it one, or one after `--`.")
    if words and PLACEHOLDER.fullmatch(words[0]):
        words[0] = fill(words[0], _given_vars(settings))
    return torchrun.parse(words)


def _given_vars(settings: Settings) -> dict[str, str]:
    return {name: value for name, value in settings.vars.items() if value is not None}


def default_name(settings: Settings, extra: list[str]) -> str:
    words = parse_command(settings, extra).words
    script = next((word for word in words if word.endswith((".py", ".sh"))), words[0])
    return settings.name or settings.recipe.name or Path(script).stem


def freeze(settings: Settings, extra: list[str], run_dir: str, launched_in: str, now: datetime) -> Plan:
    _check(settings)
    command = parse_command(settings, extra)
    values = _values(settings, run_dir, launched_in)
    cwd = absolute(fill(settings.cwd or ".", values), launched_in)
    cwd = absolute(srun.by_name(command.srun or ()).get("chdir", "."), cwd)
    env = {name: value for name, value in settings.env.items() if value is not None} | command.env
    nproc = job_shape.nproc(settings, command, env)
    is_own_folder = "{run_dir}" in fill(settings.cwd or "", _values(settings, "{run_dir}", launched_in))
    is_own_folder = is_own_folder and is_under(cwd, run_dir)
    python = _python(settings, command, launched_in if is_own_folder else cwd, launched_in)
    if settings.recipe.name:
        values |= {"python": python, "nproc": str(nproc), "nodes": str(settings.nodes)}
    words = list(command.words)
    if command.options is None and command.program:
        words[0] = python
    plan = Plan(
        name=default_name(settings, extra),
        run_dir=run_dir,
        cwd=cwd,
        command=words,
        python=python,
        follow_python=settings.python is None and "/" not in (command.program or ""),
        torchrun=command.options,
        torchrun_module=command.module,
        nodes=settings.nodes,
        nproc=nproc,
        executor=settings.executor,
        vars={name: value for name, value in values.items() if name != "run_dir"},
        env=env,
        **_run_options(settings, launched_in),
        recipe=_recipe(settings, values, cwd),
        policy=dataclasses.replace(
            settings.policy, forbid=list(dict.fromkeys(settings.policy.forbid + settings.recipe.forbid))
        ),
        hang=settings.hang,
        autosave=_autosave(settings.autosave),
        rollback=settings.rollback,
        limits=_limits(settings.limits, now),
        slurm=_with_parallel(job_shape.with_cpus(settings, command), settings),
        srun=job_shape.srun_options(settings, command, nproc, cwd),
        counts_gpus=job_shape.counts_gpus(settings, command),
        launched_in=launched_in,
    )
    return own_folder.anchored(plan) if is_own_folder else plan


def _with_parallel(slurm: Slurm, settings: Settings) -> Slurm:
    """`slurm.parallel` is `parallel` for SLURM alone, and wins there."""
    if settings.executor == "slurm" and slurm.parallel is None and settings.parallel != "auto":
        return dataclasses.replace(slurm, parallel=settings.parallel)
    return slurm


def _run_options(settings: Settings, launched_in: str) -> dict[str, Any]:
    """The fields of `RunOptions`, with paths made absolute and the signal's name spelt in full."""
    options = {field.name: getattr(settings, field.name) for field in dataclasses.fields(RunOptions)}

    def anchored(words: list[str]) -> list[str]:
        return [absolute(word, launched_in) if "/" in word else word for word in words[:1]] + words[1:]

    return options | {
        "stop_signal": _signal(settings.stop_signal),
        "hook": anchored(settings.hook),
        "node_check": anchored(settings.node_check),
        "signatures": [absolute(path, launched_in) for path in settings.signatures],
    }


def shape(settings: Settings, extra: list[str], given: set[str]) -> Tree:
    """The `nodes` and `nproc` that the command states, in the options of srun or torchrun.

    `given` holds the keys that were set on the command line. Those must agree with the command.
    """
    command = parse_command(settings, extra)
    stated = {key: fill(value, _given_vars(settings)) for key, value in command.shape.items()}
    starter = "srun" if command.options is None else "torchrun"
    for key in given & stated.keys():
        if stated[key] != str(getattr(settings, key)):
            raise UsageError(f"{key}={getattr(settings, key)}, but the {starter} command says {stated[key]}.")
    if stated.get("nproc") == "auto":
        stated["nproc"] = "gpu" if job_shape.has_gpus(settings, command, command.env) else "cpu"
    typed_torchrun = command.options is not None and command.program and not settings.recipe.name
    if typed_torchrun and settings.nproc == "auto":
        stated.setdefault("nproc", "1")  # torchrun's own default
    return stated


def _check(settings: Settings) -> None:
    for key, count in (("nodes", settings.nodes), ("nproc", settings.nproc)):
        if isinstance(count, int) and not 1 <= count <= MAX_RANKS:
            raise UsageError(f"{key} must be from 1 to {MAX_RANKS}.")
    for key, number in (
        ("limits.attempts", settings.limits.attempts),
        ("parallel", settings.parallel),
        ("hang.timeout", settings.hang.timeout),
        ("hang.startup", settings.hang.startup),
    ):
        if number == 0:
            raise UsageError(f"{key} must be more than 0.")
    for name in (
        *settings.env,
        *settings.unset,
        *(n for s in settings.recipe.remedies.values() for n in s.env),
    ):
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise UsageError(f"{name!r} is not the name of an environment variable.")
    for name in {"run_dir", "checkpoint", *PER_ATTEMPT} & settings.vars.keys():
        raise UsageError(f"vars.{name}: {{{name}}} is the launcher's own placeholder. Choose another name.")
    check_policy(settings.policy)
    _check_recipe(settings.recipe)
    for name in remedies.parse(settings.apply).keys() & {*settings.recipe.forbid}:
        raise UsageError(f"apply: the recipe {settings.recipe.name} forbids {name}.")


def _check_recipe(recipe: Recipe) -> None:
    try:
        for name in (*recipe.forbid, *recipe.remedies):
            remedies.check_name(name.removesuffix(switches.OFF))
        for name in recipe.advice.keys() - set(CLASSES):
            raise UsageError(f"advice: there is no failure class {name!r}.{nearest(name, CLASSES)}")
        for group in re.compile(recipe.progress or "").groupindex.keys() - {"step", "total", "loss"}:
            raise UsageError(f"progress has a group {group!r}; the groups are step, total and loss.")
        units.parse_bytes(recipe.needs.disk or 0)
    except re.error as error:
        raise UsageError(
            f"The recipe {recipe.name}: progress is not a regular expression: {error}."
        ) from error
    except UsageError as error:
        raise UsageError(f"The recipe {recipe.name}: {error}") from error


def _values(settings: Settings, run_dir: str, launched_in: str) -> dict[str, str]:
    """The placeholders that are fixed for the whole run. A var may refer to ours and to other vars."""
    values = {"run_dir": run_dir} | ({"recipes": str(bundled("recipes"))} if settings.recipe.name else {})
    own = _given_vars(settings)
    for name in own.keys() & settings.recipe.needs.paths.keys():
        own[name] = own[name] and absolute(fill(own[name], values | own), launched_in)
    return values | {
        name: fill(fill(value, own | {name: f"{{{name}}}"}), values) for name, value in own.items()
    }


def _python(settings: Settings, command: torchrun.Command, cwd: str, launched_in: str) -> str:
    if settings.python is None:
        options = [*settings.slurm.srun, *(command.srun or ())]
        in_container = machine.is_container(settings.prefix) or srun.starts_container(options)
        return machine.interpreter(command.program, in_container, cwd)
    if command.options is None and "/" in (command.program or ""):
        return machine.interpreter(command.program, False, cwd)  # the command gives the path itself
    return absolute(settings.python, launched_in) if "/" in settings.python else settings.python


def _signal(text: str) -> str:
    names = [f"SIG{name}" for name in ("TERM", "INT", "HUP", "QUIT", "USR1", "USR2")]
    for name in names:
        if text.upper() in (name, name[3:], str(signal.Signals[name].value)):
            return name
    raise UsageError(f"stop_signal is one of {', '.join(names)}, not {text!r}.")


def _recipe(settings: Settings, values: dict[str, str], cwd: str) -> Recipe:
    recipe = settings.recipe
    literal = {name: re.sub(r"[*?[]", r"[\g<0>]", value) for name, value in (values | {".": cwd}).items()}
    layout = {
        key: [absolute(fill(pattern, literal), literal["."]) for pattern in patterns]
        for key, patterns in dataclasses.asdict(recipe.checkpoints).items()
    }
    unset = {name: "" for name, value in settings.vars.items() if value is None}
    needs = dataclasses.replace(recipe.needs, values=unset | recipe.needs.values)
    return dataclasses.replace(recipe, checkpoints=Layout(**layout), needs=needs)


def _autosave(settings: Autosave) -> Autosave:
    every = settings.every.strip().lower()
    with suppress(UsageError):
        is_number = bool(re.fullmatch(r"[0-9]{1,15}", every))
        if every in ("auto", "never") or (
            (is_number or every[-1:].isalpha()) and units.parse_duration(every)
        ):
            return Autosave(every)
    raise UsageError(
        f"autosave.every takes auto, never, a number of steps or a time such as 10m, not {settings.every!r}."
    )


def _limits(limits: LimitSettings, now: datetime) -> Limits:
    try:
        size = units.parse_bytes(limits.bytes)
    except UsageError as error:
        raise UsageError(f"limits.bytes takes a size such as 20G, not {limits.bytes!r}.") from error
    return Limits(limits.attempts, None if limits.deadline is None else _deadline(limits.deadline, now), size)


def _deadline(text: str, now: datetime) -> float:
    try:
        if re.fullmatch(r"\d\d?(:\d\d){1,2}", text):
            moment = datetime.combine(now, time.fromisoformat(text if text[2] == ":" else f"0{text}"))
            return (moment if moment > now else moment + timedelta(days=1)).timestamp()
        if re.match(r"\d{4}-", text):
            deadline = datetime.fromisoformat(text).timestamp()
        else:
            deadline = now.timestamp() + units.parse_duration(text)
    except (UsageError, ValueError, OverflowError) as error:
        raise UsageError(f"limits.deadline takes 8h, 07:00 or 2030-01-31T07:00, not {text!r}.") from error
    if deadline <= now.timestamp():
        raise UsageError(f"limits.deadline={text} has passed.")
    return deadline
