"""The loss of each step. Reading one waits for the device, so they are read several at a time."""

from __future__ import annotations

import math
import os
import threading
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any, Iterable

from ..traces import LOSS
from .weights import local

_LATEST = 4  # steps in which a non-finite loss still bears on an exception
_MOST_PARTS = 256  # backward passes in one step, should a script never take a step


class Losses:
    def __init__(self) -> None:
        self.path: Path | None = None  # only rank 0 has one
        self.latest: deque[float] = deque(maxlen=_LATEST)
        self.alarming = False  # one was not finite since this was last cleared
        self._parts: deque[Any] = deque(maxlen=_MOST_PARTS)
        self._unread: deque[tuple[int, list[Any]]] = deque()
        self._unwritten: deque[bytes] = deque()
        self._writing = threading.RLock()

    def add(self, loss: Any) -> None:
        """One backward pass. The copy keeps no graph alive, and the script may reuse its own tensor."""
        if loss.numel() == 1:
            self._parts.append(loss.data.clone())

    def under_way(self) -> float:
        """The loss of the step that has not been taken yet."""
        return _total(self._parts) or 0.0

    def close_step(self, step: int) -> None:
        if self._parts:
            self._unread.append((step, list(self._parts)))
            self._parts.clear()

    def read(self) -> None:
        while self._unread:
            step, parts = self._unread.popleft()
            loss = _total(parts)
            if loss is None:
                continue
            self.latest.append(loss)
            self.alarming |= not math.isfinite(loss)
            if self.path is not None:
                self._unwritten.append(LOSS.pack(step, loss))

    def write(self) -> None:
        """Touches no tensor, so any thread may call it. On a full disk the curve gets a gap."""
        with self._writing:
            pairs = [self._unwritten.popleft() for _ in range(len(self._unwritten))]
            if pairs and self.path is not None:
                with suppress(OSError), open(self.path, "ab", buffering=0) as file:
                    torn = file.tell() % LOSS.size
                    if torn:
                        os.ftruncate(file.fileno(), file.tell() - torn)
                    file.write(b"".join(pairs))

    def forget(self) -> None:
        self.path = None
        self._writing = threading.RLock()
        self._parts.clear()
        self._unread.clear()
        self._unwritten.clear()


def _total(parts: Iterable[Any]) -> float | None:
    values = [tensor.item().real for tensor in map(local, parts) if tensor is not None]
    return sum(values) if values else None
