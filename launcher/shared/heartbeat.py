"""The heartbeat: a small memory-mapped file in which a rank shows the supervisor its progress."""

from __future__ import annotations

import mmap
import os
import struct
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

BEAT = struct.Struct("<qqqddq")


class Beat(NamedTuple):
    """The content of a heartbeat file."""

    step: int = 0  # optimizer steps since the stage's start
    ticks: int = 0  # steps, batches, forward passes and saves of this process
    saving: int = 0  # saves under way
    loss: float = float("nan")
    first_step_time: float = 0.0  # seconds since the epoch; 0 before the first step
    total: int = 0  # the last step, where the trainer makes it known


def read_beat(path: Path) -> Beat | None:
    try:
        return Beat(*BEAT.unpack(path.read_bytes()))
    except (OSError, struct.error):
        return None


class Heartbeat:
    """Writes a rank's `Beat`. Until `open` is called, the values stay in this process."""

    def __init__(self) -> None:
        self.step = 0
        self.ticks = 0
        self.saving = 0
        self.loss = float("nan")
        self.first_step_time = 0.0
        self.total = 0
        self._memory: mmap.mmap | bytearray = bytearray(BEAT.size)

    def open(self, path: Path, local: str | None) -> None:
        """Start writing to `path`, through a symlink into the node's `local` folder if there is one.

        On NFS each read of the file would stall the next write.
        """
        if local and os.path.isdir(local):  # a container may not see it
            with suppress(OSError):
                self._map(Path(local, path.name))
                path.symlink_to(Path(local, path.name))
                return
        self._map(path)

    def _map(self, path: Path) -> None:
        # Touching a mapped page that has no block on disk is a SIGBUS. So the bytes are written
        # first, and the file, which another process may have mapped, is never truncated.
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            os.write(descriptor, bytes(BEAT.size))
            self._memory = mmap.mmap(descriptor, BEAT.size)
        finally:
            os.close(descriptor)
        self.publish()

    def close(self) -> None:
        self._memory = bytearray(BEAT.size)

    def end_loop(self, step: int, stopped_early: bool) -> None:
        """Forget `total` when a framework's loop ends, unless the loop fell short without meaning to."""
        if stopped_early or step >= self.total:
            self.total = 0

    def tick(self) -> None:
        self.ticks += 1
        self.publish()

    def publish(self) -> None:
        # Not pack_into, which clears the bytes first: a reader could see step 0.
        self._memory[:] = BEAT.pack(
            self.step, self.ticks, self.saving, self.loss, self.first_step_time, self.total
        )
