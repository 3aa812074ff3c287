"""Notices when a loss scaler or a framework skips every update. The weights then stay finite but frozen."""

from __future__ import annotations

import math
from typing import Any

from ..model.tensors import Reading

SCALE_FLOOR = 1e-4  # thirty overflows in a row from GradScaler's initial scale
FINAL_SKIPS = 20  # a script that ends on this many skipped steps has not finished its training
HOPELESS_SKIPS = 8  # skips in a row, while no falling loss scale could end them

BAD_SCALE = "the loss scale has fallen to its floor"
NO_UPDATES = "every update is skipped, as its gradients are not finite"


class SkippedUpdates:
    """Tracks the last step that updated the weights, and sets `problem` once no more will."""

    def __init__(self) -> None:
        self.scaler: Any = None  # a GradScaler
        self.last_update = 0  # the last step that was not skipped
        self.problem: str | None = None
        self._step, self._scale = 0, 0.0  # the latest known step, and the loss scale after it
        self._reading: tuple[int, Reading] | None = None
        self._hopeless = 0

    def note(self, step: int, skipped: bool, scale: float) -> None:
        """Record a step of a framework that says whether it skipped the update, as DeepSpeed does."""
        self._hopeless = self._hopeless + 1 if skipped and scale >= self._scale else 0
        self._step, self._scale = step, scale
        if not skipped:
            self.last_update = step
        elif self._hopeless >= HOPELESS_SKIPS:
            self.problem = NO_UPDATES

    def review(self, step: int) -> None:
        """Infer skipped steps from the fall of a GradScaler's scale.

        A fused optimizer skips a step on the device, so nothing else shows it.
        """
        scale = getattr(self.scaler, "_scale", None)
        if self._reading is None and scale is not None and self.scaler.is_enabled():
            self._reading = step - 1, Reading(scale)  # the scale does not reflect this step yet
        if self._reading and self._reading[1].is_ready():
            self._note_scale(self._reading[0], self._reading[1].value())
            self._reading = None

    def _note_scale(self, step: int, scale: float) -> None:
        has_fallen = 0 < scale < self._scale
        skipped = round(math.log(scale / self._scale, self.scaler.get_backoff_factor())) if has_fallen else 0
        if not skipped or skipped < step - self._step:
            self.last_update = step - skipped
        self._step, self._scale = step, scale
        # A run may resume from a low scale. That is a failure only if it falls on.
        if scale < SCALE_FLOOR and (skipped or not scale):
            self.problem = BAD_SCALE

    def problem_at_end(self) -> str | None:
        if self._step - self.last_update >= FINAL_SKIPS:
            return BAD_SCALE if self.scaler else NO_UPDATES
        return self.problem
