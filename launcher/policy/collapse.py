"""Recognises a finite collapse in a loss curve: the loss rose far above where it had been, and stayed."""

import math
from collections import deque
from statistics import median
from typing import NamedTuple

BLOCK = 5


class Collapse(NamedTuple):
    onset: int  # the last step that looked sound
    before: float  # the level of the loss before
    after: float  # its level now


class CollapseDetector:
    """Follows one model's loss, fed in order of steps."""

    def __init__(self) -> None:
        self._losses: list[float] = []
        self._first_step = 0
        self._recent: deque[float] = deque(maxlen=5)
        self._start = self._best = math.inf
        self._sound = (0, 0.0)
        self._blocks = self._high = 0

    def add(self, step: int, loss: float) -> None:
        if not math.isfinite(loss):
            return
        if not self._losses:
            self._first_step = step
        if not self._recent and not self._losses:
            self._start, self._sound = loss, (step, loss)
        self._losses.append(loss)
        if len(self._losses) < BLOCK:
            return
        self._recent.append(median(self._losses))
        self._losses.clear()
        self._blocks += 1
        level = median(self._recent)
        self._best = min(self._best, level)
        rise = max(0.4 * (self._start - self._best), 0.5 * abs(self._best))
        self._high = self._high + 1 if level > self._best + rise else 0
        if max(level, self._recent[-1]) < self._best + rise / 2:
            self._sound = (self._first_step, level)

    def collapse(self, ended: bool = False) -> Collapse | None:
        """The collapse as of now, if any. `ended` says that the curve is complete."""
        if self._high * BLOCK < (25 if ended else 200):
            return None
        return Collapse(*self._sound, median(self._recent))
