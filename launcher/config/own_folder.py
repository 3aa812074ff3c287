"""`cwd={run_dir}`: the trainer works in a new folder, and its code stays where the command was typed."""

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path

from launcher.command.placeholders import fill
from launcher.run.plan import Plan

_SCRIPTS = (".py", ".sh")
_SHELLS = ("sh", "bash", "zsh")


def anchored(plan: Plan) -> Plan:
    """The plan with its program, script and Python path still found from `plan.launched_in`.

    The script's arguments stay as they are, since `--out out` must mean a folder of this run's.
    """
    home, words = plan.launched_in, list(plan.command)

    def in_home(word: str) -> str:
        return os.path.join(home, word.removeprefix("./"))

    def is_there(word: str) -> bool:
        return os.path.isfile(in_home(fill(word, plan.placeholders)))

    def anchor(index: int) -> None:
        if not os.path.isabs(fill(words[index], plan.placeholders)):
            words[index] = in_home(words[index])

    options = plan.torchrun
    is_script = options is not None and {"--module", "--no_python"}.isdisjoint(options)
    if is_script or ("/" in words[0] and is_there(words[0])):
        anchor(0)
    script = 0 if is_script else _script_index([fill(word, plan.placeholders) for word in words])
    if script and (is_there(words[script]) or words[0] == plan.python):
        anchor(script)

    own, inherited = plan.env.get("PYTHONPATH", ""), os.environ.get("PYTHONPATH", "")
    relative = [entry for entry in inherited.split(os.pathsep) if not os.path.isabs(entry)]
    # Without a script, Python looks for modules in the working folder first.
    entries = [*["."] * (script is None), *own.split(os.pathsep), *relative]
    path = os.pathsep.join(
        entry if os.path.isabs(fill(entry, plan.placeholders)) else os.path.normpath(in_home(entry))
        for entry in filter(None, entries)
    )
    env = plan.env | ({"PYTHONPATH": path} if path else {})
    return dataclasses.replace(plan, command=words, env=env, code_dir=home)


def _script_index(words: list[str]) -> int | None:
    """Which word is the script that the program runs, if it runs one."""
    for index, word in enumerate(words):
        if word in ("-m", "-c", "--module"):
            return None
        if word.endswith(_SCRIPTS) and "=" not in word:
            return index
        if index and Path(words[index - 1]).name in _SHELLS and not word.startswith("-"):
            return index
    return None


def notes(plan: Plan) -> Iterator[str]:
    """A warning about relative paths that lead somewhere from the launch folder, but not from the run's."""
    words = [*plan.command[1:], *plan.prefix, *(word for line in plan.setup for word in line.split())]
    options = ["--module" in (plan.torchrun or ()), *(word in ("-m", "--module") for word in plan.command)]
    modules = {word for word, follows in zip(plan.command, options, strict=False) if follows}
    values = [fill(word, plan.placeholders).rpartition("=")[2] for word in words if word not in modules]
    left = [
        value
        for value in dict.fromkeys(values)
        if value.strip("./") and not os.path.isabs(value)
        if os.path.exists(os.path.join(plan.launched_in, value))
        if not os.path.exists(os.path.join(plan.cwd, value))
    ]
    if left:
        yield (
            f"Warning: the trainer works in its run folder, where there is no {', '.join(left)}. "
            f"If it is to read that, write {os.path.join(plan.launched_in, left[0])}."
        )
