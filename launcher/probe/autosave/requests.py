"""Reads the supervisor's requests for an autosave. They name a step, so the ranks need no collective."""

from __future__ import annotations

import mmap
import os
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from ...checkpoints.autosaves import REQUEST, Request
from ...shared.variables import NODE_VARIABLE

if TYPE_CHECKING:
    from ..core import Probe


class Requests:
    """This node's request file."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self._latest = bytes(REQUEST.size)
        self._memory: mmap.mmap | bytes = self._latest  # mapped, as it is read at every step
        path = probe.folder.node(int(os.environ.get(NODE_VARIABLE, "0")), "request")
        with suppress(OSError, ValueError), path.open("rb") as file:
            self._memory = mmap.mmap(file.fileno(), REQUEST.size, access=mmap.ACCESS_READ)

    @property
    def has_new(self) -> bool:
        return self._memory[:] != self._latest

    def new(self) -> Request | None:
        """The request that has come since the last call, if one has."""
        if not self.has_new:
            return None
        self._latest = self._memory[:]
        return Request(*REQUEST.unpack(self._latest))

    def stand_still(self) -> None:
        """Wait for the stop signal. Any further step would be lost."""
        while not (self.has_new or self.probe.signalled):
            time.sleep(0.01)
