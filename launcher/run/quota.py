"""The disk space that a run may use (`limits.bytes`), and the trimming of its logs to fit."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from launcher.run.plan import Plan
from launcher.shared.fileio import write_atomically
from launcher.shared.paths import RunFolder

STREAMS = (".out", ".err")
LOG_SHARE, CHECKPOINT_SHARE = 0.1, 0.9  # of limits.bytes
TAIL_BYTES = 1 << 20  # kept of a log that is cut


def checkpoint_bytes(plan: Plan) -> float:
    """The most that a run's spare checkpoints may take."""
    return plan.limits.bytes * CHECKPOINT_SHARE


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
    """The file that holds the end of a log that was cut."""
    return log.with_name(f"{log.name}.1")


def size_of(log: Path) -> int:
    return _size(log) + _size(earlier_part(log))


def log_bytes(folder: RunFolder) -> int:
    """The size of all of a run's logs. Works on strings: `Path`s would double the time of a large status."""
    files = (*_files(folder.attempts), *_files(folder.slurm))
    return size_of(folder.log) + sum(
        _size(file) for file in files if file.removesuffix(".1").endswith(STREAMS)
    )


def enforce(plan: Plan, current_attempt: int) -> None:
    """Cut logs down to their ends until they fit: the current attempt's last, as it may yet be diagnosed."""
    cap = int(plan.limits.bytes * LOG_SHARE)
    logs = _least_needed_first(plan.folder, current_attempt)
    excess = sum(map(size_of, logs)) - cap
    for log in logs:
        if excess <= 0:
            return
        excess -= _cut(log, min(TAIL_BYTES, cap // (2 * len(logs))))


def free_space(plan: Plan, current_attempt: int) -> int:
    """On a full disk: cut every log down to its end. Returns the bytes freed."""
    return sum(_cut(log, TAIL_BYTES) for log in _least_needed_first(plan.folder, current_attempt))


def _least_needed_first(folder: RunFolder, current_attempt: int) -> list[Path]:
    current = folder.attempt(current_attempt).path
    return sorted(logs_of(folder), key=lambda log: (log.parent == current, -size_of(log)))


def _cut(log: Path, keep: int) -> int:
    """Move the last `keep` bytes aside and empty the file, which its writer may still be appending to."""
    before = size_of(log)
    if before <= keep:
        return 0
    with suppress(OSError), log.open("r+b") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - keep))
        tail = file.read()
        file.truncate(0)  # first, as the disk may be full
        with suppress(FileNotFoundError):
            tail = earlier_part(log).read_bytes() + tail
        write_atomically(earlier_part(log), tail[max(0, len(tail) - keep) :], mode=0o600)
    return before - size_of(log)
