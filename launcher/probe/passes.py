"""Counts the batches in each pass over a training loader, so that the ranks' counts can be compared."""

from __future__ import annotations

import weakref
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Callable

from .patching import around

if TYPE_CHECKING:
    from .core import Probe


class Passes:
    """Follows the iterator whose batches lead to backward passes, also through a fast-forward."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self.shortest: int | None = None  # of the passes that ran to their end
        self.longest = 0
        self.goes_on: Callable[[bool], bool] | None = None  # is told whether there is a batch, and decides
        self._is_following = False
        self._training: Callable[[], Any] = lambda: None
        self._latest: Callable[[], Any] = lambda: None
        self._backward_passes = 0  # at the latest fetch

    def follow(self, torch: Any) -> None:
        """Called once the rank is in a group. By then this patch lies around all the probe's others."""
        if not self._is_following:
            self._is_following = True
            around(getattr(torch.utils.data.dataloader, "_BaseDataLoaderIter", None), "__next__", self._next)

    def _next(self, original: Any, iterator: Any) -> Any:
        if self._backward_passes != self._probe.epochs.backward_passes:
            self._backward_passes, self._training = self._probe.epochs.backward_passes, self._latest
        self._latest = weakref.ref(iterator)
        if self._training() is not iterator:
            return original(iterator)
        try:
            batch = original(iterator)
        except StopIteration:
            self.shortest = min(iterator._num_yielded, self.shortest or iterator._num_yielded)
            self._end(tell=True)
            raise
        if self.goes_on and not self.goes_on(True):
            self._end(tell=False)
            raise StopIteration
        self.longest = max(self.longest, iterator._num_yielded)
        return batch

    def _end(self, tell: bool) -> None:
        self._training = self._latest = lambda: None
        if tell and self.goes_on:
            self.goes_on(False)


@lru_cache(maxsize=None)
def passes_of(probe: Probe) -> Passes:
    return Passes(probe)
