"""Records the loss of each step. It is read a few steps late, so that nothing waits for the device."""

from __future__ import annotations

import math
import os
import threading
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any, Iterable, Tuple

from ...shared.loss_curve import LOSS
from .tensors import Reading, capturing, local

_LATEST = 4  # steps in which a non-finite loss still bears on an exception
_MOST_PARTS = 256  # backward passes in one step, should a script never take a step

_Part = Tuple[Reading, float]  # one backward pass's loss, and its weight in the step's


class Losses:
    """A queue that takes losses from backward passes, sums them by step, and writes the loss curve."""

    def __init__(self) -> None:
        self.path: Path | None = None  # only the first rank and the last have one
        self.latest: deque[float] = deque(maxlen=_LATEST)
        self.alarming = False  # a loss was not finite since this flag was last cleared
        self.were_nonfinite = False  # one of those that were read, at any time
        self.nonfinite_since: int | None = None  # the step from which all that were read are not finite
        self.has_just_failed = False  # a loss on the CPU was the first in a row not to be finite
        self._is_finite = True
        self.tap: list[Reading] | None = None  # while set, it gets the loss of each backward pass too
        self._parts: deque[_Part] = deque(maxlen=_MOST_PARTS)
        self._unread: deque[tuple[int, list[_Part]]] = deque()
        self._unwritten: deque[bytes] = deque()
        self._writing = threading.RLock()

    def add(self, loss: Any, weight: float = 1.0) -> None:
        """Add the loss of one backward pass. `weight` is its share of the step's loss."""
        if loss.numel() == 1 and not capturing() and (plain := local(loss.data)) is not None:
            self._parts.append((Reading(plain), weight))
            if self.tap is not None:
                self.tap.append(self._parts[-1][0])
            if getattr(plain, "is_cpu", False):  # there is no device to wait for
                value = plain.__class__.__base__.item(plain)  # past the autosave's tape, which is slower
                was_finite, self._is_finite = self._is_finite, math.isfinite(value.real)
                self.has_just_failed = was_finite and not self._is_finite

    def under_way(self) -> list[float]:
        """The losses of the backward passes since the last step."""
        return [reading.value() for reading, _ in self._parts]

    def drop_under_way(self) -> None:
        self._parts.clear()

    def close_step(self, step: int) -> None:
        if self._parts:
            self._unread.append((step, list(self._parts)))
            self._parts.clear()

    def read(self, wait: bool = True) -> None:
        """Fetch the losses of finished steps; without `wait`, only those that have left the device."""
        while self._unread and (wait or all(reading.is_ready() for reading, _ in self._unread[0][1])):
            step, parts = self._unread.popleft()
            loss = _total(parts)
            self.latest.append(loss)
            if math.isfinite(loss):
                self.nonfinite_since = None
            else:
                self.alarming = self.were_nonfinite = True
                self.nonfinite_since = step if self.nonfinite_since is None else self.nonfinite_since
            if self.path is not None:
                self._unwritten.append(LOSS.pack(step, loss))

    def write(self) -> None:
        """Append the fetched losses to the file. On a full disk the curve gets a gap.

        This touches no tensor, so any thread may call it.
        """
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


def _total(parts: Iterable[_Part]) -> float:
    return sum(reading.value() * weight for reading, weight in parts)
