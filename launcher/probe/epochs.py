"""Tells whether a checkpoint is saved in the middle of an epoch or at its end."""

from __future__ import annotations

import weakref
from contextlib import suppress
from typing import Any, Callable


class EpochTracker:
    """Follows how far the DataLoader that feeds training has come in its pass over the data."""

    def __init__(self) -> None:
        self._latest: Callable[[], Any] | None = None
        self._training: Callable[[], Any] | None = None  # the iterator that fed the latest backward pass
        self.backward_passes = 0  # in this process
        self._backwards = 0
        self._saves: dict[int, tuple[int, int]] = {}  # by call site: the epoch and step of its last save
        self._mid_epoch_call_sites: set[int] = set()

    def fetched(self, iterator: Any) -> None:
        """Called when any DataLoader's iterator has yielded a batch."""
        self._latest = weakref.ref(iterator)
        if iterator._num_yielded == 1 and (self._training is None or self._training() in (None, iterator)):
            self._backwards = 0

    def trained(self) -> None:
        """Called before each backward pass."""
        if self._latest:
            self._training, self._latest = self._latest, None
        self._backwards += 1
        self.backward_passes += 1

    def feeds_training(self, iterator: Any) -> bool:
        """Whether this iterator fed the latest backward pass."""
        return self._training is not None and self._training() is iterator

    def is_mid_epoch(self, call_site: int, epoch: int, step: int) -> bool:
        """Whether a save from this call site is in the middle of an epoch.

        With no DataLoader to ask, it is if the same call site has saved at two steps of one epoch.
        """
        latest, self._saves[call_site] = self._saves.get(call_site), (epoch, step)
        if latest and latest[0] == epoch and latest[1] != step:
            self._mid_epoch_call_sites.add(call_site)
        if self._training is None:
            return call_site in self._mid_epoch_call_sites
        iterator = self._training()
        with suppress(TypeError):
            # A script that fetches one batch ahead has drawn the last one before it trains on it.
            return iterator is not None and (
                iterator._num_yielded < len(iterator) or self._backwards == len(iterator) - 1
            )
        return call_site in self._mid_epoch_call_sites
