"""Looks for what the runs of a sweep would have in common if they ran at once: files, ports and GPUs."""

import os
import re
from collections import Counter
from contextlib import suppress
from functools import lru_cache

from launcher.command import machine
from launcher.command.placeholders import fill
from launcher.run.hydra_job import JOB_KEY
from launcher.run.plan import Plan
from launcher.shared.paths import is_under

_PORT = re.compile(r"(?:(?<![a-z])port\W{1,8}|tcp://[^\s:]*:)(\d{4,5})\b", re.IGNORECASE)
_STARTS_RANKS = re.compile(r"(?<![\w-])(torchrun|deepspeed|accelerate launch|distributed\.(run|launch))\s")
_FREE_PORT = re.compile(r"\{port\}|--standalone")
_DEFAULT_PORT = "29500"  # of all those programs
_CHOOSES_GPUS = re.compile(r"_VISIBLE_DEVICES(=|['\"]\]\s*=[^=])")
_NAMES_GPU = re.compile(r"cuda:[1-9]|(?<![a-z])(gpu|device)([_-]id)?[= ][1-9]|(gpus|devices|ids)=\[0*[1-9]")
_USES_ALL_GPUS = re.compile(r"\bDataParallel\(|\bdevice_map\b")
# Hydra gives every job a folder, but by default does not move there, so relative paths are shared.
_HYDRA_FOLDER_KEYS = ("hydra.run.dir=", f"{JOB_KEY}=")
_HYDRA_CHDIR = "hydra.job.chdir=true"
_LONGEST_SCRIPT = 10**6


def have_own_folders(plans: list[Plan]) -> bool:
    """Whether each run is told a path in its own run folder, or one beside it that no other is told."""
    paths = [_paths(plan) for plan in plans]
    users = Counter(path for own in paths for path in own)

    def is_own(path: str, plan: Plan) -> bool:
        if is_under(path, plan.run_dir):
            return not is_under(path, plan.snapshot_dir)
        sweep = os.path.dirname(plan.run_dir)
        # In a sweep folder that holds the working folder, any word would pass for a path.
        return users[path] == 1 and is_under(path, sweep) and not is_under(plan.cwd, sweep)

    return all(any(is_own(path, plan) for path in own) for plan, own in zip(plans, paths, strict=True))


def common_port(plans: list[Plan]) -> str | None:
    """A port that several runs seem to listen on. Their ranks could even join each other's training."""
    users = Counter(port for plan in plans for port in _ports(plan))
    return next((port for port, count in users.items() if count > 1), None)


def chooses_gpus(plan: Plan) -> bool:
    """Whether something after us decides which GPUs the trainer sees, or picks one by its number."""
    shell = _shell_text(plan)
    is_docker = machine.is_container(plan.prefix) and any(word.startswith("--gpus") for word in plan.prefix)
    return is_docker or bool(_NAMES_GPU.search(shell) or _CHOOSES_GPUS.search(shell + _scripts(plan, ".py")))


def may_use_all_gpus(plan: Plan) -> bool:
    """Whether the script seems to spread over the GPUs that it sees, so that hiding some would change it."""
    text = _scripts(plan, ".py")
    return bool(_USES_ALL_GPUS.search(text)) or (plan.torchrun is None and "device_count(" in text)


def _words(plan: Plan) -> list[str]:
    return [fill(word, plan.placeholders) for word in plan.command]


def _paths(plan: Plan) -> set[str]:
    texts = [*_words(plan), *(fill(value, plan.placeholders) for value in plan.env.values())]
    if not (plan.works_in_run_dir or _HYDRA_CHDIR in map(str.lower, plan.command)):
        texts = [text for text in texts if not text.startswith(_HYDRA_FOLDER_KEYS)]
    parts = {part for text in texts for part in re.split(r"[\s='\",:;<>]+", text)}
    # A run folder's own name may hold any of those characters.
    parts |= {text[text.index(plan.run_dir) :] for text in texts if plan.run_dir in text}
    return {os.path.normpath(os.path.join(plan.cwd, part)) for part in parts | {"."}}


def _ports(plan: Plan) -> set[str]:
    env = plan.env
    if plan.torchrun is None:  # or torchrun replaces it
        env = {"MASTER_PORT": os.environ.get("MASTER_PORT", "")} | env
    shell = _shell_text(plan)
    told = " ".join([shell, *(f"{name}={fill(value, plan.placeholders)}" for name, value in env.items())])
    if ports := set(_PORT.findall(told)):
        return ports
    if _FREE_PORT.search(told):
        return set()
    if plan.torchrun is None and _STARTS_RANKS.search(shell):
        return {_DEFAULT_PORT}
    return set(_PORT.findall(_scripts(plan, ".py")))


def _shell_text(plan: Plan) -> str:
    return "\n".join([*plan.setup, " ".join([*plan.prefix, *_words(plan)]), _scripts(plan, ".sh")])


def _scripts(plan: Plan, suffix: str) -> str:
    return "\n".join(_text(os.path.join(plan.cwd, word)) for word in _words(plan) if word.endswith(suffix))


@lru_cache(maxsize=16)
def _text(path: str) -> str:
    """A script without its lines of comment."""
    with suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, errors="replace") as file:
                return re.sub(r"(?m)^\s*#.*", "", file.read(_LONGEST_SCRIPT))
    return ""
