"""Detects a collapse in a loss curve: the loss stays finite, but rises far and does not come back.

scripts/bench/collapse.py measures the rule. Run it after changing any number here.
"""

import math
from collections import deque
from typing import NamedTuple

BLOCK = 5  # losses per block; we use each block's median, which a bad batch or two cannot move
WINDOW = 5  # blocks whose median is the level of the loss
OPENING = 7  # the first blocks, in which a model learns what is easy, such as the mean of the targets
MEMORY = 1 / 3  # the baseline follows a rise over this share of the run so far, and a fall at once
NOISE_BLOCKS = 20  # blocks over which the noise is averaged; few, since it shrinks with the loss

# A rise above the baseline counts as far only if it exceeds each of these.
GAIN_SHARE = 0.2  # of the fall so far; low, since even a dead model keeps the easy part of it
LATER_SHARE = 0.5  # of the fall since the opening; a model that keeps most of that is still of use
SIZE_SHARE = 0.15  # of the baseline, so that a quiet curve's small steps do not count
NOISES = 5  # times the usual change from one block to the next
DRIFTS = 5  # times what the baseline has risen already, as it does by design in curricula and in RL
TINY = 1e-6  # a loss this close to zero wanders by orders of magnitude
LEARNED = 0.25  # of the first loss; after a smaller fall, as in a GAN or from a resume, the loss must double

# A blow-up exceeds both of these. It counts however early or slowly it comes.
BLOWN = 30  # times the first loss
HUGE = 1000  # since the first loss may be near zero by chance

STAY = 200  # steps for which the loss must stay high; most spikes that recover have done so by then
STAY_AT_END = 15  # steps, once training has ended: no recovery can follow, so just rule out bad batches
HEALING = 0.15  # of a far rise; if the loss comes down by this much, the count towards STAY restarts
SOUND = 0.25  # of a far rise; a step at which the loss had risen by more is no target for a rollback


class Collapse(NamedTuple):
    onset: int  # the last step that looked sound
    before: float  # the level of the loss before
    after: float  # its level now


class CollapseDetector:
    """Watches one model's loss for a collapse. Give it the losses in order of steps."""

    def __init__(self) -> None:
        self._losses: list[float] = []  # of the block under way
        self._recent: deque[float] = deque(maxlen=WINDOW)  # the blocks' medians
        self._began = self._began_before = 0  # the first steps of this block and of the one before
        self._first = self._opened = self._best = self._baseline = self._level = self._noise = 0.0
        self._sound = (0, 0.0)  # the step and the level
        self._usual = 0  # blocks that were not high
        self._high = self._stuck = 0  # high blocks in a row, and those since the loss last came down
        self._healed_to = 0.0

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
        has_stayed = self._high * BLOCK >= STAY_AT_END if ended else self._stuck * BLOCK >= STAY
        return Collapse(*self._sound, self._level) if has_stayed else None

    def _add_block(self, block: float) -> None:
        change = abs(block - self._recent[-1]) if self._recent else 0.0
        self._recent.append(block)
        self._level = level = sorted(self._recent)[(len(self._recent) - 1) // 2]
        rise, least, blown = level - self._baseline, self._least_rise(), BLOWN * abs(self._first)
        if self._usual < WINDOW:  # too soon to know the noise, so only a blow-up counts, until it is over
            far = max(least, blown if self._high else HUGE + blown)
        else:
            far = max(least, DRIFTS * (self._baseline - self._best))
        if rise > far or level > max(blown, HUGE):
            self._high, self._stuck = self._high + 1, self._stuck + 1
            if self._high <= WINDOW:  # the level has yet to settle
                self._healed_to = min(level, self._first)  # a fall counts only below the first loss
            elif level < self._healed_to - HEALING * far:
                self._healed_to, self._stuck = level, 0
            return
        self._usual, self._high, self._stuck = self._usual + 1, 0, 0
        if self._usual > 1 and max(level, block) - self._baseline <= SOUND * least:
            self._sound = (self._began_before, level)  # damage takes a few steps to show
        # Capped, or the jump of a collapse would pass for noise before the level has followed it.
        self._noise += (min(change, far / 2) - self._noise) / min(self._usual, NOISE_BLOCKS)
        if self._usual <= OPENING:
            self._opened = level
        if self._usual <= WINDOW:
            self._best = self._baseline = level
        else:
            self._baseline = min(level, self._baseline + rise / (MEMORY * self._usual))
            self._best = min(self._best, self._baseline)

    def _least_rise(self) -> float:
        """The smallest rise that counts as far, leaving aside any upward drift of the baseline."""
        gain, later_gain = self._first - self._best, self._opened - self._best
        share = SIZE_SHARE if gain > LEARNED * abs(self._first) else 1
        size = abs(self._baseline)
        return max(GAIN_SHARE * gain, LATER_SHARE * later_gain, share * size, NOISES * self._noise, TINY)
