"""Finds this machine's GPUs and the trainer's Python interpreter, without importing torch."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import cache
from itertools import takewhile
from pathlib import Path

from launcher.command.share import Share
from launcher.command.torchrun import PYTHON
from launcher.slurm import allocation

_CONTAINERS = {"apptainer", "singularity", "docker", "podman", "enroot", "shifter", "ch-run"}
_VISIBLE = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_NVIDIA_LINE = re.compile(r"GPU (\d+): (.*) \(UUID: (.*)\)")
ROCM_NODES, RENDER_DEVICES = Path("/sys/class/kfd/kfd/topology/nodes"), Path("/dev/dri")


def gpus(env: dict[str, str]) -> int:
    """The number of GPUs that a trainer would see, with `env` added to our environment."""
    if not (installed := allocation.gpus_here() or _installed_gpus()):
        return 0
    lists = (value for name in _VISIBLE if (value := env.get(name, os.environ.get(name))) is not None)
    return min((len(_devices_in(listing)) for listing in lists), default=installed)


def visible_gpus(environ: dict[str, str]) -> Share:
    """The GPUs that a trainer would see in this environment, by the names that would select them."""
    cuda, hip, rocr = _VISIBLE
    installed = allocation.gpus_here() or _installed_gpus()
    # ROCm applies ROCR's list first. HIP's, or else CUDA's, then counts within what is left.
    is_amd = installed and not _nvidia_gpus() and _amd_gpus()
    names = (hip, cuda) if is_amd else (cuda,)
    count = len(_devices_in(environ[rocr])) if is_amd and rocr in environ else installed
    listing = next((environ[name] for name in names if name in environ), ",".join(map(str, range(count))))
    return Share(_devices_in(listing) if count else (), names)


def gpu_models(devices: tuple[str, ...]) -> set[str]:
    """The models of these GPUs, as far as nvidia-smi names them."""
    return {
        model
        for index, model, uuid in _NVIDIA_LINE.findall("\n".join(_nvidia_listing()))
        if any(device == index or uuid.startswith(device) for device in devices)
    }


def _devices_in(listing: str) -> tuple[str, ...]:
    """CUDA ignores all from the first entry that names no device."""
    return tuple(takewhile(lambda device: device not in ("", "-1"), map(str.strip, listing.split(","))))


@cache
def _installed_gpus() -> int:
    return _nvidia_gpus() or _amd_gpus()


def _nvidia_gpus() -> int:
    return len(_nvidia_listing())


@cache
def _nvidia_listing() -> list[str]:
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    return [line for line in listing.decode(errors="replace").splitlines() if line.startswith("GPU ")]


def _amd_gpus() -> int:
    """The driver lists CPUs too, which have no SIMD units, and GPUs that a container may not open."""
    found = 0
    for path in ROCM_NODES.glob("*/properties"):
        with suppress(OSError, KeyError, ValueError):
            node = dict(line.split() for line in path.read_text().splitlines())
            device = RENDER_DEVICES / f"renderD{node['drm_render_minor']}"
            found += int(node["simd_count"]) > 0 and os.access(device, os.R_OK | os.W_OK)
    return found


def is_container(prefix: list[str]) -> bool:
    return not _CONTAINERS.isdisjoint(Path(word).name for word in prefix)


def interpreter(program: str | None, in_container: bool, cwd: str) -> str:
    """The interpreter behind a command's `torchrun` or `python`, or our own if it has neither."""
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
