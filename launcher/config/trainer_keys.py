"""Sweeps the trainer's own keys, as in `launch -m -- python train.py lr=0.1,0.01`."""

import itertools
import math
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from launcher.config import overrides
from launcher.util.errors import UsageError

OUTPUT_FOLDER = "hydra.run.dir"
_KEY = re.compile(r"\+{0,2}[A-Za-z_][\w./@-]*=")
_HYDRA_MAIN = re.compile(rb"^\s*@hydra\.main\b", re.MULTILINE)
_OPTION_WITH_LIST = re.compile(r"--([A-Za-z][\w-]*)[= ]([\w.+-]+(?:,[\w.+-]+)+)(?: |$)")


@dataclass
class Variant:
    """The command of one run, and the values that set it apart from the others."""

    command: list[str]
    swept: dict[str, str] = field(default_factory=dict)


def expand(command: list[str], others: int, sweeps_ours: bool) -> tuple[list[Variant], list[str]]:
    """The commands to run with each of the `others` elements of the launcher's own keys, and some notes.

    To a Hydra application `KEY=A,B` can only be a sweep. To another script it may be text, such as
    `gpus=0,1`, so there it is swept only if nothing else is.
    """
    start = next((at for at, word in enumerate(command) if word.endswith((".py", ".sh"))), None)
    start = _program_at(command) if start is None else start
    arguments = dict(enumerate(command[start + 1 :], start + 1))
    is_hydra = any(map(_is_hydra_application, command[start : start + 1]))
    has_multirun = "--multirun" in arguments.values() or (is_hydra and "-m" in arguments.values())
    lists = {at: word for at, word in arguments.items() if _KEY.match(word) and overrides.is_sweep(word)}
    if has_multirun or not lists:
        return [Variant(command)], [] if sweeps_ours else [_nothing_swept(command)]
    if sweeps_ours and not is_hydra:
        names = ", ".join(word.partition("=")[0] for word in lists.values())
        return [Variant(command)], [f"The script gets the value of {names} as it is, with its commas."]

    for word in (word for word in lists.values() if "=glob(" in word):
        raise UsageError(f"Only Hydra can expand {word}. List the options, or use hydra/launcher=launch.")
    axes = [overrides.choices(word, multirun=True, groups={}) for word in lists.values()]
    if others * math.prod(map(len, axes)) > overrides.MAX_ELEMENTS:
        raise UsageError(f"A sweep has at most {overrides.MAX_ELEMENTS} elements, and this one has more.")
    added, notes = [], []
    if is_hydra and not any("{run_dir}" in word or word.startswith(OUTPUT_FOLDER) for word in command):
        # Hydra names a run's folder by the second, so runs that start together would share one.
        added = [f"{OUTPUT_FOLDER}='{{run_dir}}'"]
        notes = [f"Each run gets {added[0]}, so that it has an output folder of its own."]
    last = max(lists) + 1  # Hydra wants all its overrides side by side
    variants = []
    for chosen in itertools.product(*axes):
        replaced = {at: choice.word for at, choice in zip(lists, chosen, strict=True)}
        words = [replaced.get(at, word) for at, word in enumerate(command)]
        swept = {choice.key: choice.spelling for choice in chosen}
        variants.append(Variant([*words[:last], *added, *words[last:]], swept))
    return variants, notes


def _program_at(command: list[str]) -> int:
    """Where a program that is no script stands, after any leading NAME=VALUE words."""
    return next((at for at, word in enumerate(command) if not (_KEY.match(word) or word == "env")), 0)


def _is_hydra_application(script: str) -> bool:
    with suppress(OSError, ValueError):
        return script.endswith(".py") and bool(_HYDRA_MAIN.search(Path(script).read_bytes()))
    return False


def _nothing_swept(command: list[str]) -> str:
    note = "No key has several values, so this sweep has one run."
    if found := _OPTION_WITH_LIST.search(" ".join(command)):
        name, values = found.groups()
        note += f" To sweep --{name}, write +vars.{name}={values} before `--`, and {{{name}}} as its value."
    return note
