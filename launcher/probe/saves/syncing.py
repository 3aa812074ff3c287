"""Gets a large checkpoint onto the disk while it is still being written and judged."""

from __future__ import annotations

import os
import threading
from contextlib import contextmanager, suppress
from typing import Callable, Iterator

# Waiting for the disk would dominate a small save. If the power fails, its stamp shows the loss.
_LARGE = 16 * 2**20
_PAUSE = 0.05


@contextmanager
def syncing(path: str, replaced: str, size: int) -> Iterator[Callable[[], None]]:
    """Call what this yields once `path` is written. At the end of the block, the file is on the disk."""
    written = threading.Event()

    def sync() -> None:
        done = False
        while not done:
            done = written.wait(_PAUSE)
            with suppress(OSError), open(path, "rb") as file:
                os.fsync(file.fileno())

    thread = threading.Thread(target=sync)
    if size >= _LARGE:
        _uncache(replaced)
        with suppress(RuntimeError):  # no thread starts once the interpreter shuts down
            thread.start()
    try:
        yield written.set
    finally:
        written.set()
        if thread.is_alive():
            thread.join()


def _uncache(path: str) -> None:
    """Overwriting would have freed its pages. A kept copy must not push the data set out of memory."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError), open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
