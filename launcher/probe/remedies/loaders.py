"""Counts a DataLoader's batches in the heartbeat, follows up its errors, and applies `loader_workers`."""

from __future__ import annotations

import sys
import weakref
from contextlib import suppress
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..core import Probe
from ..patching import around

if TYPE_CHECKING:
    from ..samples import Findings
    from .skip_bad_samples import BadSamples

_FINDINGS = "_launcher_findings"  # an attribute of torch's wrapper of a worker's error, pickled with it


def install(torch: Any, probe: Probe) -> None:
    errors = _Errors(probe)

    def iterate(original: Any, loader: Any) -> Any:
        iterator = with_workers(original, loader)
        with suppress(TypeError):  # a subclass's iterator may allow no weak reference
            errors.began[iterator] = probe.steps.progress
        return iterator

    def with_workers(original: Any, loader: Any) -> Any:
        workers, timeout = loader.num_workers, loader.timeout
        if workers:
            probe.fact("loader_workers")
        factor = probe.remedies.get("loader_workers")
        if not workers or factor is None:
            return original(loader)
        # Only while the iterator is made: frameworks rebuild loaders from their attributes, and
        # the factor would compound.
        loader.num_workers = int(workers * factor)
        if not loader.num_workers:
            loader.timeout = 0  # a loader without workers refuses a time-out
        try:
            iterator = original(loader)
        finally:
            loader.num_workers, loader.timeout = workers, timeout
        probe.applied("loader_workers")
        return iterator

    def next_batch(original: Any, iterator: Any) -> Any:
        try:
            batch = original(iterator)
        except StopIteration:
            errors.pass_ended(iterator)
            raise
        except Exception as error:
            if not (mended := errors.mend(iterator, error)):
                raise
            [batch] = mended
        probe.epochs.fetched(iterator)
        probe.beat.tick()
        probe.announce("batch")
        return batch

    loaders = torch.utils.data.dataloader
    around(loaders.DataLoader, "__iter__", iterate)
    around(getattr(loaders, "_BaseDataLoaderIter", None), "__next__", next_batch)
    around(torch._utils.ExceptionWrapper, "__init__", errors.wrap)
    around(torch._utils.ExceptionWrapper, "reraise", errors.reraise)


class _Errors:
    """Takes what is found out about a failed batch from the process that read it to the one that asked.

    A worker's findings travel with its error, so a batch that can be read meets none of this.
    """

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.began: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()
        self._received: Findings | None = None

    @cached_property
    def _bad_samples(self) -> BadSamples:
        from .skip_bad_samples import BadSamples

        return BadSamples(self.probe)

    def _examine(self, error: BaseException | None) -> Findings | None:
        with self.probe.guard("finding an unreadable sample"):
            if self.probe.active and error:
                samples = import_module("..samples", __package__)
                return samples.examine(error, with_batch="skip_bad_samples" in self.probe.remedies)
        return None

    def wrap(self, original: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
        original(wrapper, *args, **kwargs)
        if "DataLoader worker" in wrapper.where and (found := self._examine(sys.exc_info()[1])):
            setattr(wrapper, _FINDINGS, found)

    def reraise(self, original: Any, wrapper: Any) -> None:
        self._received = getattr(wrapper, _FINDINGS, None)
        original(wrapper)

    def mend(self, iterator: Any, error: Exception) -> list[Any] | None:
        """In a list, the batch to hand out in place of raising `error`."""
        probe, received, self._received = self.probe, self._received, None
        with probe.guard("finding an unreadable sample"):
            found = received if iterator._num_workers else self._examine(error)
            began = self.began.get(iterator, probe.steps.progress)
            if found and self._bad_samples.may_skip(iterator, found, began):
                iterator._num_yielded += 1
                return found.batch
        return None

    def pass_ended(self, iterator: Any) -> None:
        if "_bad_samples" in vars(self):
            self._bad_samples.pass_ended(iterator)
