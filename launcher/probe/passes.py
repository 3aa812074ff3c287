"""Follows the passes over training loaders, so that their lengths can be compared between ranks."""

from __future__ import annotations

import weakref
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Callable

from ..shared.events import TrainingLoader
from .patching import around

if TYPE_CHECKING:
    from .core import Probe

_MOST_REPORTED = 8  # a script may make a loader of another length for each epoch


class Passes:
    """Counts the batches of training loaders, also through a fast-forward, and reports their lengths.

    A round is the fetches between two backward passes. An iterator feeds training once it has been asked for
    a batch in two rounds running, which an evaluation or an occasional preview never is.
    """

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self.shortest: int | None = None  # of the passes that ran to their end
        self.longest = 0
        self.goes_on: Callable[[bool], bool] | None = None  # is told whether there is a batch, and decides
        self.cut: Callable[[str, int], int] | None = None  # is told a loader's label and length, and decides
        self._is_following = False
        self._round = self._backward_passes = 0
        self._rounds: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # by iterator
        self._training: weakref.WeakSet[Any] = weakref.WeakSet()
        self._loaders: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # weakly, too
        # Only what the script has asked for, as a sampler's `len` may be slow or draw random numbers.
        self._lengths: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._reported: set[str] = set()

    def follow(self, torch: Any) -> None:
        """Called once the rank is in a group. By then these patches lie around all the probe's others."""
        if not self._is_following:
            self._is_following, loaders = True, torch.utils.data.dataloader
            around(loaders.DataLoader, "__iter__", self._iterate)
            around(loaders.DataLoader, "__len__", self._length)
            around(getattr(loaders, "_BaseDataLoaderIter", None), "__next__", self._next)

    def _iterate(self, original: Any, loader: Any) -> Any:
        iterator = original(loader)
        with self._probe.guard("following a loader"):
            if hasattr(iterator, "_num_yielded"):
                self._loaders[iterator] = weakref.ref(loader)
                self._forget(iterator)  # with persistent workers it is the same one in each pass
        return iterator

    def _length(self, original: Any, loader: Any) -> int:
        length: int = original(loader)
        with self._probe.guard("following a loader"):
            self._lengths[loader] = length
            if any(self._loader_of(each) is loader for each in self._training):
                self._report(loader)
            return self.cut(_label(loader, length), length) if self.cut else length
        return length

    def _next(self, original: Any, iterator: Any) -> Any:
        if not self._feeds_training(iterator):
            return original(iterator)
        try:
            batch = original(iterator)
        except StopIteration:
            self.shortest = min(iterator._num_yielded, self.shortest or iterator._num_yielded)
            self._forget(iterator)
            if self.goes_on:
                self.goes_on(False)
            raise
        if self.goes_on and not self.goes_on(True):
            self._forget(iterator)
            raise StopIteration
        self.longest = max(self.longest, iterator._num_yielded)
        return batch

    def _feeds_training(self, iterator: Any) -> bool:
        if self._backward_passes != self._probe.epochs.backward_passes:
            self._backward_passes, self._round = self._probe.epochs.backward_passes, self._round + 1
        if iterator in self._training:
            return True
        previous, self._rounds[iterator] = self._rounds.get(iterator), self._round
        if previous != self._round - 1:
            return False
        self._training.add(iterator)
        with self._probe.guard("following a loader"):
            self._report(self._loader_of(iterator))
        return True

    def _loader_of(self, iterator: Any) -> Any:
        return self._loaders[iterator]() if iterator in self._loaders else None

    def _forget(self, iterator: Any) -> None:
        self._training.discard(iterator)
        self._rounds.pop(iterator, None)

    def _report(self, loader: Any) -> None:
        if loader is not None and loader in self._lengths and len(self._reported) < _MOST_REPORTED:
            label = _label(loader, self._lengths[loader])
            if label not in self._reported:
                self._reported.add(label)
                self._probe.emit(TrainingLoader(label, self._lengths[loader]))


def _label(loader: Any, length: int) -> str:
    """What tells a loader from the script's others in a later attempt."""
    parts = loader.dataset, loader.sampler, loader.batch_sampler
    kinds = ",".join(type(part).__name__ for part in parts)
    return f"{kinds},{loader.batch_size},{loader.drop_last},{length}"


@lru_cache(maxsize=None)
def passes_of(probe: Probe) -> Passes:
    return Passes(probe)
