"""The logs that the launcher keeps of a run."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from launcher.shared.paths import RunFolder

STREAMS = (".out", ".err")


def _files(top: Path | str) -> Iterator[str]:
    with suppress(OSError), os.scandir(top) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from _files(entry.path)
            else:
                yield entry.path


def _size(path: Path | str) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return 0


def logs_of(folder: RunFolder) -> list[Path]:
    files = (*_files(folder.attempts), *_files(folder.slurm))
    return [folder.log, *(Path(file) for file in files if file.endswith(STREAMS))]


def earlier_part(log: Path) -> Path:
    """What was kept of a log when the byte cap cut it."""
    return log.with_name(f"{log.name}.1")


def size_of(log: Path) -> int:
    return _size(log) + _size(earlier_part(log))


def log_bytes(folder: RunFolder) -> int:
    """All of a run's logs together. Works on strings: `Path`s would double the time of a large status."""
    files = (*_files(folder.attempts), *_files(folder.slurm))
    return size_of(folder.log) + sum(
        _size(file) for file in files if file.removesuffix(".1").endswith(STREAMS)
    )
