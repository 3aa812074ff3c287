"""Recognises a finite collapse in a loss curve: the loss rose far above where it had been, and stayed.

scripts/bench/collapse.py measures the rule. Run it after changing any number here.
"""

import math
from collections import deque
from typing import NamedTuple

BLOCK = 5  # losses in one median, which a bad batch or two cannot move
WINDOW = 5  # blocks whose median is the level of the loss
STAY = 200  # steps; most spikes that heal have done so by then
STAY_AT_END = 15  # steps; nothing can heal any more, so only bad batches have to be ruled out

# To be far, a rise above the baseline must exceed each of these.
GAIN_SHARE = 0.2  # of the fall so far; a dead model keeps the easy part of it, such as the mean of the targets
SIZE_SHARE = 0.15  # of the baseline, since a curve that begins at a resume has hardly fallen
NOISES = 4.0  # times the usual change from one block to the next
DRIFTS = 4.0  # times what the baseline has risen already, as it does by design in curricula and in RL
TINY = 1e-6  # a loss this close to zero wanders by orders of magnitude

LEARNED = 0.25  # a fall by this share of the first loss shows that lower is better
UNLEARNED_RISE = 1.0  # times the baseline; without such a fall, the loss must double
EARLY_RISE = 100.0  # times the baseline, while that rests on too few losses to tell their noise
MEMORY = 0.25  # the baseline takes about this share of the run so far to follow a rise
NOISE_BLOCKS = 20  # over which the noise is averaged, since it shrinks with the loss
SOUND = 0.25  # of a far rise; a climb that has come further is no place to go back to


class Collapse(NamedTuple):
    onset: int  # the last step that looked sound
    before: float  # the level of the loss before
    after: float  # its level now


class CollapseDetector:
    """Follows one model's loss, fed in order of steps."""

    def __init__(self) -> None:
        self._losses: list[float] = []  # of the block under way
        self._recent: deque[float] = deque(maxlen=WINDOW)  # the blocks' medians
        self._began = self._began_before = 0  # the first steps of this block and of the one before
        self._first = self._best = self._baseline = self._level = self._noise = 0.0
        self._sound = (0, 0.0)  # the step and the level
        self._usual = 0  # blocks that were not high
        self._high = 0  # blocks in a row that were

    def add(self, step: int, loss: float) -> None:
        if not math.isfinite(loss):
            return
        if not self._losses:
            if not self._recent:
                self._first = self._best = self._baseline = loss
                self._began, self._sound = step, (step, loss)
            self._began_before, self._began = self._began, step
        self._losses.append(loss)
        if len(self._losses) == BLOCK:
            self._add_block(sorted(self._losses)[BLOCK // 2])
            self._losses.clear()

    def collapse(self, ended: bool = False) -> Collapse | None:
        """The collapse as of now, if any. `ended` says that the curve is complete."""
        if self._high * BLOCK < (STAY_AT_END if ended else STAY):
            return None
        return Collapse(*self._sound, self._level)

    def _add_block(self, block: float) -> None:
        change = abs(block - self._recent[-1]) if self._recent else 0.0
        self._recent.append(block)
        self._level = level = sorted(self._recent)[(len(self._recent) - 1) // 2]
        rise, far = level - self._baseline, self._far()
        if rise > (far / 2 if self._high else far):  # a level that hovers at the line is still high
            self._high += 1
            return
        self._high, self._usual = 0, self._usual + 1
        if max(level, block) - self._baseline <= SOUND * far:
            self._sound = (self._began_before, level)  # damage takes a few steps to show
        self._noise += (min(change, far / NOISES * 2) - self._noise) / min(self._usual, NOISE_BLOCKS)
        if self._usual <= WINDOW:
            self._best = self._baseline = level
        else:
            self._baseline = min(level, self._baseline + rise / (MEMORY * self._usual))
            self._best = min(self._best, self._baseline)

    def _far(self) -> float:
        """The least rise that counts."""
        size, gain, drift = abs(self._baseline), self._first - self._best, self._baseline - self._best
        if self._usual < WINDOW:
            return max(EARLY_RISE * size, TINY)
        share = SIZE_SHARE if gain > LEARNED * abs(self._first) else UNLEARNED_RISE
        return max(GAIN_SHARE * gain, share * size, NOISES * self._noise, DRIFTS * drift, TINY)
