"""Reads the supervisor's requests for an autosave. They name a step, so the ranks need no collective."""

from __future__ import annotations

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
        self._descriptor: int | None = None
        self._latest = bytes(REQUEST.size)
        with suppress(OSError):
            path = probe.folder.node(int(os.environ.get(NODE_VARIABLE, "0")), "request")
            self._descriptor = os.open(path, os.O_RDONLY)

    def new(self) -> Request | None:
        """The request that has come since the last call, if one has."""
        data = self._read()
        if data == self._latest:
            return None
        self._latest = data
        return Request(*REQUEST.unpack(data))

    def stand_still(self) -> None:
        """Wait for the stop signal. Any further step would be lost."""
        while self._read() == self._latest and not self.probe.signalled:
            time.sleep(0.01)

    def _read(self) -> bytes:
        data = b"" if self._descriptor is None else os.pread(self._descriptor, REQUEST.size, 0)
        return data if len(data) == REQUEST.size else self._latest
