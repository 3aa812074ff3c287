"""Carries out a check's orders in a rank: puts NaN into the weights, or waits to be interrupted.

The rank picks the moment, as a fast script would be over before the supervisor had looked at it.
"""

from __future__ import annotations

import json
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ...checkpoints.autosaves import REQUEST, Request
from ...shared.events import CheckpointSaved, Event
from ...shared.rehearsal import CUE_FILE, ORDERS_FILE, POISONED_FILE, Orders
from ..patching import around

if TYPE_CHECKING:
    from ..core import Probe

_FEWEST_STEPS = 3
_AFTER_A_SAVE = 2  # steps, so that the checkpoint is complete and the autosave lies beyond it
_FOR_THE_SIGNAL = 10.0  # seconds that a rank stays where it is, if it is asked for no autosave


class Cues:
    def __init__(self, probe: Probe) -> None:
        self.probe, self.folder = probe, probe.folder.path
        self.orders = Orders(*json.loads((self.folder / ORDERS_FILE).read_bytes()))
        self.steps, self.began, self.has_cued = 0, 0.0, probe.rank != 0
        self.saved_at: int | None = None
        around(probe, "emit", self._emit)
        around(probe.watch, "after_step", self._after_step)

    def _emit(self, original: Any, event: Event) -> None:
        if isinstance(event, CheckpointSaved) and self.saved_at is None:
            self.saved_at = self.steps
        original(event)

    def _after_step(self, original: Any) -> None:
        self.steps, self.began = self.steps + 1, self.began or time.monotonic()
        if self.steps == self.orders.poison_step:
            with self.probe.guard("putting NaN into the weights"):
                self._poison()
        original()
        if not self.has_cued and self._is_due():
            self.has_cued = True
            with self.probe.guard("waiting to be interrupted"):
                self._wait()

    def _poison(self) -> None:
        parameters = [each for each in self.probe.weights.parameters() if each.is_floating_point()]
        with sys.modules["torch"].no_grad():
            for parameter in parameters:
                parameter.data.fill_(float("nan"))
        if parameters:
            with self.probe.muting():
                (self.folder / POISONED_FILE).touch()

    def _is_due(self) -> bool:
        if self.steps == self.orders.cue_step:
            return True
        if not self.orders.cue_seconds or self.steps < _FEWEST_STEPS:
            return False
        if self.saved_at is not None:
            return self.steps >= self.saved_at + _AFTER_A_SAVE
        return time.monotonic() - self.began > self.orders.cue_seconds

    def _wait(self) -> None:
        """Until the supervisor asks for the last autosave, which takes another step, or sends its signal."""
        with self.probe.muting():
            (self.folder / CUE_FILE).touch()
            seen = time.monotonic()
            while not (self._is_asked_to_save() or self.probe.signalled):
                if (self.folder / CUE_FILE).exists():
                    seen = time.monotonic()
                elif time.monotonic() - seen > _FOR_THE_SIGNAL:
                    return
                time.sleep(0.02)

    def _is_asked_to_save(self) -> bool:
        with suppress(OSError):
            data = self.probe.folder.node(0, "request").read_bytes()
            return len(data) == REQUEST.size and bool(Request(*REQUEST.unpack(data)).is_last)
        return False
