"""Ends a rank whose weights are no longer finite, or whose loss scale has collapsed.

A non-finite loss is only a reason to look: a scaler or the script itself may drop that batch.
"""

from __future__ import annotations

import math
import time
from typing import TYPE_CHECKING, Any, NoReturn

from .weights import capturing

if TYPE_CHECKING:
    from .state import Probe

REVIEW_STEPS = 4  # a review waits for the device
GRACE_STEPS = 2  # for a script that restores its weights itself, as after a search for the learning rate
IDLE_BATCHES = 16  # a script that skips bad batches takes no more steps once its weights are bad
CHECK_SHARE = 0.002  # of the run's time, for checking the weights while the loss gives no reason to
SCALE_FLOOR = 1e-4  # thirty overflows in a row from GradScaler's initial scale
FINAL_SKIPS = 20  # a script that ends on this many skipped steps has not finished its training

BAD_WEIGHTS = "the weights are not finite"
BAD_SCALE = "the loss scale has fallen to its floor"


class NanWatch:
    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.scaler: Any = None
        self._scale = (0, 0.0)  # a step, and the scale after it
        self._last_update = 0
        self._steps = 0
        self._batches = 0
        self._next_check = 0.0
        self._second_look: int | None = None
        probe.on("batch", self._after_batch)
        probe.on("end", self._at_end)

    def after_step(self) -> None:
        self._batches = 0
        self._steps += 1
        if self._steps == self._second_look:
            self._stop_unless_finite()
        elif self._steps % REVIEW_STEPS == 1:
            with self.probe.guard("watching for NaN"):
                self._review()

    def _after_batch(self) -> None:
        self._batches += 1
        if self._batches == IDLE_BATCHES and self.probe.claimed:
            self._stop_unless_finite()

    def _stop_unless_finite(self) -> None:
        if self.probe.weights_finite() is False:
            stop(self.probe, BAD_WEIGHTS)

    def _review(self) -> None:
        if capturing():
            return
        losses = self.probe.losses
        losses.read()
        if losses.latest:
            self.probe.beat.loss = losses.latest[-1]
            self.probe.beat.publish()
        if losses.alarming or time.monotonic() >= self._next_check:
            losses.alarming = False
            self._check_weights()
        if self.scaler is not None and self.scaler.is_enabled():
            self._review_scale()

    def _review_scale(self) -> None:
        """A fused optimizer skips a step on the device, so only the falling scale shows the skips."""
        step = self.probe.step - 1  # the scaler has yet to hear of this one
        earlier_step, earlier = self._scale
        scale = self.scaler.get_scale()
        self._scale = (step, scale)
        skipped = (
            round(math.log(scale / earlier, self.scaler.get_backoff_factor())) if 0 < scale < earlier else 0
        )
        if not skipped or skipped < step - earlier_step:
            self._last_update = step - skipped
        # A run may resume from a low scale. That is a failure only if it falls on.
        if scale < SCALE_FLOOR and (skipped or not scale):
            stop(self.probe, BAD_SCALE, since=self._last_update)

    def _at_end(self) -> None:
        if self._scale[0] - self._last_update >= FINAL_SKIPS:
            stop(self.probe, BAD_SCALE, since=self._last_update)

    def _check_weights(self) -> None:
        start = time.monotonic()
        if self.probe.weights_finite() is False:
            self._second_look = self._steps + GRACE_STEPS
        self._next_check = start + (time.monotonic() - start) / CHECK_SHARE


def stop(probe: Probe, what: str, **fields: Any) -> NoReturn:
    probe.write_losses()
    probe.stages.stay()
    probe.emit("nonfinite", step=probe.step, what=what, **fields)
    probe.halt(what)
