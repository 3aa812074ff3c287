"""Keeps our own logs under their part of `limits.bytes`."""

import os
from contextlib import suppress
from pathlib import Path

from launcher.run.logfiles import earlier_part, logs_of, size_of
from launcher.run.plan import Plan
from launcher.shared.fileio import write_atomically
from launcher.shared.paths import RunFolder

LOG_SHARE = 0.1  # spare checkpoints have the rest
TAIL_BYTES = 1 << 20


def enforce(plan: Plan, current_attempt: int) -> None:
    """Cut logs down to their ends until they fit: the current attempt's last, as it may yet be diagnosed."""
    cap = int(plan.limits.bytes * LOG_SHARE)
    logs = _in_order_of_need(plan.folder, current_attempt)
    excess = sum(map(size_of, logs)) - cap
    for log in logs:
        if excess <= 0:
            return
        excess -= _cut(log, min(TAIL_BYTES, cap // (2 * len(logs))))


def free_space(plan: Plan, current_attempt: int) -> int:
    """On a full disk: cut every log down to its end. Returns the bytes freed."""
    return sum(_cut(log, TAIL_BYTES) for log in _in_order_of_need(plan.folder, current_attempt))


def _in_order_of_need(folder: RunFolder, current_attempt: int) -> list[Path]:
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
