"""What one process trains of one model."""

from __future__ import annotations

import math
import sys
import weakref
from typing import Any

from ..checkpoints.journal import RESUMED, UNPLACED, Start
from . import fingerprints
from .model_state import ModelState
from .tensors import storage


class Stage:
    def __init__(self, start: Start, optimizers: list[Any]) -> None:
        self.start = start
        self.step = start.step
        self.optimizers = weakref.WeakSet(optimizers[:1])  # those that have stepped, or are about to
        self.peers = weakref.WeakSet(optimizers)  # those that were there from the beginning
        self.helpers: set[int] = set()  # the shapes of the other models that were trained in its midst
        self.counters: dict[str, int] = {}  # the script's variables that count, with their first values
        self.counted_at = 0  # how many steps it had taken when those were last looked for
        self.remedies: dict[str, Any] = {}
        self.left = False
        self.saved: str | None = None  # its latest generation
        self.saved_flaw: str | None = None  # what was not finite at its latest save
        self.is_abandoned = False  # it diverged, and was a trial
        self.has_checkpoint = start.how in (RESUMED, UNPLACED)  # a healthy one, from after its first update
        self.model_state = ModelState()
        self.has_known_format = False
        self.exported_at = start.step - 2  # the step at which an optimizer's state dict was last asked for
        # By the time that another optimizer takes the parameters over, the first may be gone.
        self._storages: list[Any] = []
        self._values: dict[int, list[float]] = {}
        self.note_save(flaw=None)

    def count(self, integers: dict[str, int]) -> dict[str, int]:
        """The counters among `integers`: they begin near the first step, and grow no faster than steps."""
        for name, first in self.start.integers.items():
            is_early = first <= self.start.step + 1 or self.start.how == UNPLACED or self.start.path
            if is_early and 0 < integers.get(name, 0) - first <= self.step - self.start.step + 1:
                self.counters.setdefault(name, first)
        return {name: integers[name] for name in self.counters if name in integers}

    def note_save(self, flaw: str | None) -> None:
        self.saved_flaw = flaw
        self.has_checkpoint |= not flaw and self.step > self.start.step
        for optimizer in list(self.optimizers)[:1]:
            parts = fingerprints.readable(fingerprints.chosen(optimizer))
            self._storages = list(map(weak_storage, parts))
            self._values = {key.cdata: fingerprints.values(part) for key, part in zip(self._storages, parts)}

    def shares_weights(self, optimizer: Any) -> bool:
        parts = fingerprints.readable(fingerprints.parameters(optimizer))
        return any(weak_storage(part).cdata in self._values for part in parts)

    def goes_on_in(self, optimizer: Any) -> bool:
        """Whether it has the same parameters, and they have not been drawn anew as for another fold."""
        pairs = [
            pair
            for part in fingerprints.readable(fingerprints.parameters(optimizer))
            if (old := self._values.get(weak_storage(part).cdata))
            for pair in zip(old, fingerprints.values(part))
        ]
        distance = sum(abs(old - new) ** 2 for old, new in pairs)
        return (
            bool(pairs) and math.isfinite(distance) and distance <= sum(abs(old) ** 2 for old, _ in pairs) / 2
        )


def weak_storage(tensor: Any) -> Any:
    """A weak reference to its memory. With one to the tensor itself, `Module.to` could no longer swap it."""
    return sys.modules["torch.multiprocessing.reductions"].StorageWeakRef(storage(tensor))
