"""Finds this machine's GPUs and the trainer's Python interpreter, without importing torch."""

import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from launcher.command.torchrun import PYTHON

_CONTAINERS = {"apptainer", "singularity", "docker", "podman", "enroot", "shifter", "ch-run"}


@cache
def _installed_gpus() -> int:
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        return 0
    return sum(line.startswith(b"GPU ") for line in listing.splitlines())


def gpus(env: dict[str, str]) -> int:
    """The number of GPUs that a trainer would see, with `env` added to our environment."""
    visible = env.get("CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES"))
    if visible is None or not _installed_gpus():
        return _installed_gpus()
    return sum(device.strip() not in ("", "-1") for device in visible.split(","))


def interpreter(program: str | None, prefix: list[str], cwd: str) -> str:
    """The interpreter behind a command's `torchrun` or `python`, or our own if it has neither."""
    in_container = bool(_CONTAINERS & {Path(word).name for word in prefix})
    if program and PYTHON.fullmatch(Path(program).name):
        if "/" in program:
            return os.path.abspath(os.path.join(cwd, program))
        return program if in_container else os.path.abspath(shutil.which(program) or sys.executable)
    if program and "/" in program:
        return _interpreter_of(Path(cwd, program))
    if in_container:
        return "python3"
    found = program and shutil.which(program)
    return _interpreter_of(Path(found).absolute()) if found else sys.executable


def _interpreter_of(script: Path) -> str:
    try:
        with script.open("rb") as file:
            named = os.fsdecode(file.readline(500)).removeprefix("#!").strip()
    except OSError:
        named = ""
    # If the path is too long for a shebang, pip writes a shell stub. The interpreter is then beside it.
    return (
        named
        if os.path.isabs(named) and PYTHON.fullmatch(Path(named).name)
        else str(script.with_name("python"))
    )
