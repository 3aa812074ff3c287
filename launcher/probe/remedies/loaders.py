"""Counts a DataLoader's batches in the heartbeat, and applies the remedy `loader_workers`."""

from __future__ import annotations

from typing import Any

from ..core import Probe
from ..patching import around


def install(torch: Any, probe: Probe) -> None:
    def iterate(original: Any, loader: Any) -> Any:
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
        batch = original(iterator)
        probe.epochs.fetched(iterator)
        probe.beat.tick()
        probe.announce("batch")
        return batch

    loaders = torch.utils.data.dataloader
    around(loaders.DataLoader, "__iter__", iterate)
    around(getattr(loaders, "_BaseDataLoaderIter", None), "__next__", next_batch)
