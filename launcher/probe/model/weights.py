"""The parameters that are being trained, and whether they are finite."""

from __future__ import annotations

import math
import weakref
from contextlib import suppress
from typing import Any, Iterable

from . import fingerprints
from .tensors import capturing, ranges


class Weights:
    """In training are the optimizers that have stepped since the latest one's step before that.

    Those of a GAN all are. One that the script has put aside, as after a search for the rate, is not.
    """

    def __init__(self) -> None:
        self._known: dict[int, _Parameters] = {}
        self._training: list[_Parameters] = []  # the latest last
        self._turns = 0
        self.ever_trained: set[int] = set()  # the id of each optimizer's first parameter

    def track(self, optimizer: Any) -> None:
        """Called before each update."""
        key, groups = id(optimizer), fingerprints.groups(optimizer)
        if key not in self._known:
            self._known[key] = _Parameters(groups, self._turns)
            self.ever_trained.update(map(id, self._known[key].judged()[:1]))
            weakref.finalize(optimizer, self._on_collected, key).atexit = False
        latest = self._known[key]
        latest.groups = groups  # load_state_dict replaces the list
        self._training = [*(other for other in self._known.values() if other.turn > latest.turn), latest]
        latest.turn = self._turns = self._turns + 1

    def is_training(self, optimizer: Any) -> bool:
        return self._known.get(id(optimizer)) in self._training

    def groups(self) -> list[dict[str, Any]]:
        return [group for each in self._training for group in each.groups]

    def parameters(self) -> list[Any]:
        return [parameter for each in self._training for parameter in each.judged()]

    def finite(self, optimizer: Any = None) -> bool | None:
        """Of that optimizer, or of all in training; None when there is nothing that can be read."""
        asked = self._training if optimizer is None else [self._known.get(id(optimizer))]
        return _all(each.finite() for each in asked if each)

    def forget(self) -> None:
        self._known.clear()
        self._training = []

    def _on_collected(self, key: int) -> None:
        if gone := self._known.pop(key, None):
            gone.release(judge=gone in self._training)


class _Parameters:
    """One optimizer's, held for exactly as long as it holds them."""

    def __init__(self, groups: list[dict[str, Any]], turn: int) -> None:
        self.groups, self.turn = groups, turn
        self._final: bool | None = None
        # Master weights are handed their gradients, and need not require them.
        self._masters = {
            id(p) for group in groups for p in group["params"] if not p.requires_grad and p.grad is not None
        }
        # What holds infinities before any update does so by design: a CRF's forbidden moves, say.
        self._unbounded = {id(p) for p, *ends in ranges(self.judged()) if any(map(math.isinf, ends))}

    def judged(self) -> list[Any]:
        every = (parameter for group in self.groups for parameter in group["params"])
        return [parameter for parameter in every if parameter.requires_grad or id(parameter) in self._masters]

    def finite(self) -> bool | None:
        if not self.groups:
            return self._final
        return _all(
            not math.isnan(low) if id(p) in self._unbounded else math.isfinite(low) and math.isfinite(high)
            for p, low, high in ranges(self.judged())
        )

    def release(self, judge: bool) -> None:
        """The optimizer is gone, as it is when `main` has returned. Its last state is remembered."""
        # The garbage collector calls this at any time, also after the device has failed.
        with suppress(Exception):
            self._final = self.finite() if judge and not capturing() else None
        self.groups = []


def _all(answers: Iterable[bool | None]) -> bool | None:
    known = [answer for answer in answers if answer is not None]
    return all(known) if known else None
