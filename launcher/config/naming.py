"""Names for the folders that the user did not name."""

import json
import os
import re
import zlib
from datetime import datetime

import msgspec

from launcher.config import freeze
from launcher.config.settings import Settings
from launcher.slurm import allocation


def default_run_dir(settings: Settings, command: list[str], now: datetime) -> str:
    job = allocation.job_id() if settings.executor == "local" else None
    scratch = settings.slurm.scratch if settings.executor == "slurm" or job else None
    name = _folder_name(freeze.default_name(settings, command))
    stamp = f"{now:%Y%m%d-%H%M%S}-{os.urandom(2).hex()}"
    if job and os.environ.get("ENVIRONMENT") == "BATCH":
        # When SLURM requeues the user's own script, each of its `launch` lines finds its run again.
        said = json.dumps([msgspec.to_builtins(settings), command], sort_keys=True)
        stamp = f"{job}-{zlib.crc32(said.encode()):08x}"
    return os.path.join(os.path.expandvars(scratch or "runs"), f"{name}-{stamp}")


def _folder_name(text: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", text, flags=re.ASCII)[:80]


def element_name(index: int, count: int, swept: dict[str, str]) -> str:
    values = [f"{key.removeprefix('vars.')}-{value}" for key, value in swept.items()]
    return _folder_name("_".join([str(index).zfill(len(str(count - 1))), *values]))
