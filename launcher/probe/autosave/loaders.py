"""Follows the passes over DataLoaders: the random state that each began with, and its batches."""

from __future__ import annotations

import json
import weakref
from collections import Counter
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable

from ...checkpoints.autosaves import Name, Orders
from ..patching import around
from . import randomness

if TYPE_CHECKING:
    from ..core import Probe
    from .dry_batches import DryBatches


class Loaders:
    """Marks the random state at the moments when a loader may draw its order.

    Dry steps use up no random numbers in their models. So a fast-forward sets that state again at the same
    moments, for the passes that were under way at the autosave. A mark is named `SITE/STEP/ORDINAL`.
    """

    def __init__(self, probe: Probe, orders: Orders) -> None:
        self.probe, self.orders = probe, orders
        self.fetching = 0  # how many batches are being fetched now
        self.listener: Callable[[Any, Any], None] | None = None  # is given each iterator and its batch
        self.dry: DryBatches | None = None
        self.recorded: dict[str, Any] = {}  # the marks to repeat
        self._marks: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
        # For a pass whose sampler has not started: its site, the loader's generator, its marks.
        self._unstarted: tuple[str, Any, dict[str, Any]] | None = None
        self._waiting: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        # The sites of the loaders with persistent workers: started here, and only before the autosave.
        self._persistent: set[str] = set()
        self._started_before: set[str] = set()
        self._ordinals: tuple[int, Counter[str]] = (0, Counter())

    def install(self, torch: Any) -> None:
        module = torch.utils.data.dataloader
        around(module.DataLoader, "__iter__", self._iterate)
        around(getattr(module, "_BaseDataLoaderIter", None), "__next__", self._next)
        around(getattr(module, "_BaseDataLoaderIter", None), "_next_index", self._next_index)

    def datasets(self) -> dict[str, Any]:
        """The data sets of the passes under way, which perhaps no variable refers to."""
        passes = [
            (marks, getattr(iterator, "_dataset", None)) for iterator, marks in list(self._marks.items())
        ]
        return {f"the data set {key}": dataset for marks, dataset in passes for key in list(marks)[:1]}

    def store(self, name: Name) -> None:
        marks = {key: state for some in list(self._marks.values()) for key, state in some.items()}
        self._path(name).write_text(json.dumps([marks, sorted(self._persistent | self._started_before)]))

    def load(self, name: Name) -> dict[str, Any]:
        marks, persistent = json.loads(self._path(name).read_bytes())
        self._started_before = set(persistent)
        return dict(marks)

    def _path(self, name: Name) -> Path:
        return name.folder(self.probe.run_folder.autosaves) / f"rank-{self.probe.rank}.loaders"

    def _iterate(self, original: Any, loader: Any) -> Any:
        site, marks = "", {}
        with self.probe.guard("following a loader"):
            site = f"{type(loader.dataset).__name__},{type(loader.sampler).__name__},{loader.batch_size}"
            marks = self._mark(site, loader.generator, _sampler_with_epoch(loader))
        # With workers the sampler starts within this call, and without them at the first batch.
        self._unstarted = site, loader.generator, marks
        try:
            iterator = original(loader)
        finally:
            unstarted, self._unstarted = self._unstarted, None
        if loader.persistent_workers:
            self._persistent.add(site)
        with suppress(TypeError):  # a subclass's iterator may allow no weak reference
            self._marks[iterator] = marks
            self._waiting[iterator] = unstarted
        return iterator

    def _next_index(self, original: Any, iterator: Any) -> Any:
        if not iterator._num_yielded:
            with self.probe.guard("following a loader"):
                unstarted, self._unstarted = self._unstarted or self._waiting.pop(iterator, None), None
                if unstarted:
                    self._start_sampler(*unstarted)
        return original(iterator)

    def _start_sampler(self, site: str, own: Any, marks: dict[str, Any]) -> None:
        # Persistent workers draw their seed only once, and had done so before the script's own checkpoint.
        for state in marks.values() if site in self._started_before - self._persistent else ():
            randomness.set_states(_generators(own), state)
        marks.update(self._mark(f"{site},first", own))

    def _next(self, original: Any, iterator: Any) -> Any:
        self.fetching += 1
        try:
            batch = self.dry.next(original, iterator) if self.dry else original(iterator)
        finally:
            self.fetching -= 1
        if self.listener:
            self.listener(iterator, batch)
        return batch

    def _mark(self, site: str, own: Any, sampler: Any = None) -> dict[str, Any]:
        step = self.probe.step
        if self._ordinals[0] != step:
            self._ordinals = step, Counter()
        self._ordinals[1][site] += 1
        key = f"{site}/{step}/{self._ordinals[1][site]}"
        generators = _generators(own)
        state = self.recorded.get(key) or self._before_first_update(site)
        randomness.set_states(generators, state)
        if sampler is None:
            return {key: randomness.states(generators)}
        # Such a sampler's random state is its epoch. On a resume Lightning sets it too late, and some
        # releases of accelerate set it back to 0.
        epoch = state.get("epoch", max(sampler.epoch, state.get("least epoch", 0)))
        if epoch != sampler.epoch:
            sampler.set_epoch(epoch)
        return {key: {**randomness.states(generators), "epoch": sampler.epoch}}

    def _before_first_update(self, site: str) -> dict[str, Any]:
        """The mark for a pass that a script begins right after it has loaded its own checkpoint."""
        stages = self.probe.stages
        has_loaded = stages.reads.loaded or (stages.current and stages.current.start.loaded)
        if self.probe.steps.count or not (self.orders.targets and has_loaded):
            return {}
        return self._at_checkpoint.get(site, {})

    @cached_property
    def _at_checkpoint(self) -> dict[str, dict[str, Any]]:
        inventory = self.probe.stages.inventory
        expected = inventory.generations.get(inventory.expected or "")
        for target in self.orders.targets:
            if expected and target.name.stage == expected.stage:
                with suppress(OSError, ValueError):  # the fast-forward will report the damage
                    return _marks_at(expected.step, self.load(target.name))
        return {}


def _marks_at(step: int, marks: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """For each site, the mark of the latest pass that had begun by this step.

    The script may not go on with a pass that began earlier, so it gets only a floor for its sampler's epoch.
    """
    found = {}
    for key in sorted(marks, key=lambda key: int(key.split("/")[1])):
        site, began = key.split("/")[:2]
        if int(began) <= step:
            found[site] = marks[key] if int(began) == step else {"least epoch": marks[key].get("epoch", 0)}
    return found


def _sampler_with_epoch(holder: Any, depth: int = 4) -> Any:
    """The loader's sampler that shuffles by an epoch, if it has one. Batch samplers may wrap it."""
    for name in ("sampler", "batch_sampler") if depth and holder is not None else ():
        inner = getattr(holder, name, None)
        if type(getattr(inner, "epoch", None)) is int and hasattr(inner, "set_epoch"):
            return inner
        if (found := _sampler_with_epoch(inner, depth - 1)) is not None:
            return found
    return None


def _generators(own: Any) -> dict[str, Any]:
    return {**randomness.global_generators(), **({"own": own} if own else {})}
