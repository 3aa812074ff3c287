"""The logs that the launcher keeps of a run."""

import os
from contextlib import suppress
from pathlib import Path

from launcher.layout import RunFolder


def logs_of(folder: RunFolder) -> list[Path]:
    logs = [folder.log] if os.path.exists(folder.log) else []
    for top in (folder.attempts, folder.slurm):
        for parent, _, names in os.walk(top):
            logs += [Path(parent, name) for name in names if name.endswith((".out", ".err"))]
    return logs


def earlier_part(log: Path) -> Path:
    """What was kept of a log when the byte cap cut it."""
    return log.with_name(f"{log.name}.1")


def size_of(log: Path) -> int:
    size = 0
    for part in (log, earlier_part(log)):
        with suppress(OSError):
            size += part.stat().st_size
    return size
