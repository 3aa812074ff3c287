"""Names runs and their folders. Anyone can see these in `ls` and `squeue`, so secrets are masked."""

import json
import os
import re
import socket
import zlib
from contextlib import suppress
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec

from launcher.config.settings import Settings
from launcher.run.plan import Plan
from launcher.run.redaction import Redactor
from launcher.slurm import allocation

# Not a port: that may be all that tells two lines of one script apart.
_RENDEZVOUS = re.compile(r"--(rdzv.id|master.addr|main.process.ip)")


def run_name(plan: Plan, redactor: Redactor) -> str:
    # Mask the whole word first: a name cut from, say, the line after `sh -c` may hold an unrecognisable
    # part of a secret.
    word = next((word for word in plan.command if Path(word).stem == plan.name), None)
    return Path(redactor.text(word)).stem if word else redactor.text(plan.name)


def default_run_dir(name: str, settings: Settings, command: list[str], now: datetime) -> str:
    job = allocation.job_id() if settings.executor == "local" else None
    scratch = settings.slurm.scratch if settings.executor == "slurm" or job else None
    stamp = f"{now:%Y%m%d-%H%M%S}-{os.urandom(2).hex()}"
    if job and allocation.runs_batch_script():
        # When SLURM requeues the user's batch script, each `launch` line in it must find its folder again.
        said = _stable_text(settings, command)
        stamp = f"{job}-{zlib.crc32(said.encode()):08x}"
    return os.path.join(os.path.expandvars(scratch or "runs"), f"{_folder_name(name)}-{stamp}")


def _stable_text(settings: Settings, command: list[str]) -> str:
    """What a line says, less what a script works out anew in each allocation, and less our defaults."""
    words = [word for before, word in pairwise(["", *command]) if not _RENDEZVOUS.fullmatch(before)]
    words = [word for word in words if not _RENDEZVOUS.fullmatch(word.partition("=")[0])]
    changed = _differences(msgspec.to_builtins(settings), msgspec.to_builtins(Settings()))
    text = json.dumps([changed, words], sort_keys=True)
    return host_pattern(node).sub("", text) if (node := allocation.node_name()) else text


def _differences(value: Any, default: Any) -> Any:
    if not (isinstance(value, dict) and isinstance(default, dict)):
        return value
    return {
        key: _differences(each, default.get(key)) for key, each in value.items() if each != default.get(key)
    }


def host_pattern(node: str) -> re.Pattern[str]:
    """Matches a node's name or address in a text."""
    names = [node]
    with suppress(OSError):
        names.append(socket.gethostbyname(node))
    return re.compile(rf"(?<![\w.])({'|'.join(map(re.escape, names))})(?!\w)")


def _folder_name(text: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", text, flags=re.ASCII)[:80]


def element_name(index: int, count: int, swept: dict[str, str], redactor: Redactor) -> str:
    """The name of one run's folder within a sweep, such as `03_lr-0.1`."""
    masked = redactor.data(swept)
    values = [
        key.removeprefix("vars.") + (f"-{value}" if masked[key] == value else "")
        for key, value in swept.items()
    ]
    return _folder_name("_".join([str(index).zfill(len(str(count - 1))), *values]))
