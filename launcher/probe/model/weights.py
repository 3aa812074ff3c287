"""Tracks the parameters that are being trained, and checks whether they are finite."""

from __future__ import annotations

import math
import weakref
from contextlib import suppress
from typing import Any, Iterable

from . import fingerprints
from .tensors import capturing, ranges


class Weights:
    """The parameters of the optimizers that are in training.

    An optimizer is in training if it has stepped since the previous step of the one that stepped last. So
    both optimizers of a GAN are, but not one that the script has put aside, as after a learning-rate search.
    """

    def __init__(self) -> None:
        self._known: dict[int, _Parameters] = {}
        self._training: list[_Parameters] = []  # the one that stepped last comes last
        self._turns = 0
        self.ever_trained: set[int] = set()  # the id of each optimizer's first parameter

    def track(self, optimizer: Any) -> None:
        """Note that the optimizer is about to step."""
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
        """Whether the parameters of this optimizer, or of all in training, are finite. None if unreadable."""
        asked = self._training if optimizer is None else [self._known.get(id(optimizer))]
        return _all(each.finite() for each in asked if each)

    def forget(self) -> None:
        self._known.clear()
        self._training = []

    def _on_collected(self, key: int) -> None:
        if gone := self._known.pop(key, None):
            gone.release(judge=gone in self._training)


class _Parameters:
    """One optimizer's parameters, which are kept alive no longer than the optimizer keeps them."""

    def __init__(self, groups: list[dict[str, Any]], turn: int) -> None:
        self.groups, self.turn = groups, turn
        self._final: bool | None = None
        # Master weights are handed their gradients, and need not require them.
        self._masters = {
            id(p) for group in groups for p in group["params"] if not p.requires_grad and p.grad is not None
        }
        # A parameter with infinities before any update has them by design: a CRF's forbidden moves, say.
        self._unbounded = {id(p) for p, *ends in ranges(self.judged()) if any(map(math.isinf, ends))}

    def judged(self) -> list[Any]:
        """The parameters that the optimizer updates."""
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
        """Let go of the parameters when the optimizer is collected, as after `main` has returned.

        With `judge`, first remember whether they were finite.
        """
        # The garbage collector calls this at any time, also after the device has failed.
        with suppress(Exception):
            self._final = self.finite() if judge and not capturing() else None
        self.groups = []


def _all(answers: Iterable[bool | None]) -> bool | None:
    known = [answer for answer in answers if answer is not None]
    return all(known) if known else None
