"""Stands in for a DataLoader's reading in a fast-forward. Its sampler runs as ever, so it keeps its place."""

from __future__ import annotations

import threading
import weakref
from typing import TYPE_CHECKING, Any

from .copies import Template

if TYPE_CHECKING:
    from ..core import Probe

_ITERATORS = ("_SingleProcessDataLoaderIter", "_MultiProcessingDataLoaderIter")
_MAP_STYLE = 0  # `_DatasetKind.Map`; an iterable data set can keep its place only by being read
_MOST_SIZES = 8


class _Batch:
    """A real batch, of which the script gets views."""

    def __init__(self, batch: Any) -> None:
        self._template = Template(Template(batch).copy(lambda tensor: tensor.clone()))
        self._shown: dict[int, tuple[Any, int]] = {}

    def stand_in(self) -> Any:
        return self._template.copy(self._view)

    def _view(self, tensor: Any) -> Any:
        """Copying every batch would be slow, so a tensor is copied only after the script has changed it."""
        shown, version = self._shown.get(id(tensor), (None, 0))
        if shown is None or shown._version != version:
            shown = tensor.clone()
            self._shown[id(tensor)] = shown, shown._version
        return shown.detach()


class _Source:
    """What is known of one data set's batches."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.batches: dict[int, _Batch] = {}  # by size
        self.handed: list[weakref.ref[Any]] = []
        self.are_dropped = False

    def may_stand_in(self) -> bool:
        """Only once the script is seen to drop its batches. `itertools.cycle` would train on them later."""
        self.are_dropped = self.are_dropped or any(tensor() is None for tensor in self.handed)
        return self.are_dropped

    def note(self, batch: Any, size: int | None) -> None:
        if len(self.handed) < 16:
            self.handed += map(weakref.ref, Template(batch).views[:1])
        if size is not None and size not in self.batches:
            self.batches[size] = _Batch(batch)


class DryBatches:
    """Draws a loader's indices, and answers them with an earlier batch of the same size."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self._sources: dict[tuple[int, int], _Source] = {}
        self._idle: weakref.WeakSet[Any] = weakref.WeakSet()  # iterators whose workers get no indices

    def close(self) -> None:
        for iterator in list(self._idle):
            room = iterator._prefetch_factor * iterator._num_workers - iterator._tasks_outstanding
            for _ in range(0 if iterator._shutdown else room):
                iterator._try_put_index()

    def next(self, original: Any, iterator: Any) -> Any:
        is_known = type(iterator).__name__ in _ITERATORS and iterator._dataset_kind == _MAP_STYLE
        # Another thread may fetch any number of batches ahead.
        if not (is_known and self.probe.claimed and threading.get_ident() == self.probe.thread):
            return original(iterator)
        key = id(iterator._dataset), id(iterator._collate_fn)
        source = self._sources.setdefault(key, _Source(iterator._dataset))
        if iterator._num_workers:
            self._idle.add(iterator)
        has_ordered = iterator._num_workers and iterator._rcvd_idx < iterator._send_idx
        drawn = [] if has_ordered else _draw(iterator)
        size = (len(drawn[0]) if hasattr(drawn[0], "__len__") else 0) if drawn else None
        if size is not None and size not in source.batches and len(source.batches) >= _MOST_SIZES:
            size = min(source.batches, key=lambda known: abs(known - (size or 0)))
        if size is not None and size in source.batches and source.may_stand_in():
            iterator._num_yielded += 1
            self.probe.beat.tick()
            return source.batches[size].stand_in()
        batch = _fetch(original, iterator, drawn)
        source.note(batch, size)
        return batch


def _draw(iterator: Any) -> list[Any]:
    """The next index, in a list that is empty at the end of the pass."""
    try:
        return [iterator._next_index()]
    except StopIteration:
        return []


def _fetch(original: Any, iterator: Any, indexes: list[Any]) -> Any:
    """The iterator's next real batch, while its sampler seems to have only these indexes left."""
    sampler, iterator._sampler_iter = iterator._sampler_iter, iter(indexes)
    try:
        if indexes and iterator._num_workers:
            iterator._try_put_index()
        return original(iterator)
    finally:
        iterator._sampler_iter = sampler
