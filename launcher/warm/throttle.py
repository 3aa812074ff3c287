"""Keeps the server's imports from slowing a healthy run.

A low priority would be simpler. But it cannot be raised again, and the ranks would inherit it.
"""

from __future__ import annotations

import os
import select
import socket
import time

SLICE = 0.05  # seconds between two looks at the cores
SHARE = 0.03  # the share of a core that the server takes while none is idle


def idle_seconds() -> float:
    """The idle time since boot, summed over the cores that this process may use."""
    ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    with open("/proc/stat") as file:
        ticks = sum(int(row[4]) + int(row[5]) for row in map(str.split, file) if row and row[0] in ours)
    return ticks / os.sysconf("SC_CLK_TCK")


class ImportThrottle:
    """An import finder that finds nothing, but sleeps between modules while all cores are busy.

    It stops sleeping as soon as a client is waiting.
    """

    def __init__(self, listeners: dict[int, socket.socket]) -> None:
        self._listeners = listeners
        self._worked = time.process_time()
        self._looked = (time.monotonic(), idle_seconds())

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        used = abs(time.process_time() - self._worked)  # that clock restarts when the server splits
        if used < SLICE:
            return
        deadline = time.monotonic() + min(used, 1.0) / SHARE
        while self._crowded() and time.monotonic() < deadline:
            if select.select(list(self._listeners.values()), [], [], SLICE)[0]:
                break
        self._worked = time.process_time()

    def _crowded(self) -> bool:
        (then, idle_then), self._looked = self._looked, (time.monotonic(), idle_seconds())
        return self._looked[1] - idle_then < 0.5 * (self._looked[0] - then)
