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
        self._sites: weakref.WeakKeyDictionary[Any, tuple[str, Any]] = weakref.WeakKeyDictionary()
        self._ordinals: tuple[int, Counter[str]] = (0, Counter())

    def install(self, torch: Any) -> None:
        module = torch.utils.data.dataloader
        around(module.DataLoader, "__iter__", self._iterate)
        around(getattr(module, "_BaseDataLoaderIter", None), "__next__", self._next)

    def datasets(self) -> dict[str, Any]:
        """The data sets of the passes under way, which perhaps no variable refers to."""
        passes = [
            (marks, getattr(iterator, "_dataset", None)) for iterator, marks in list(self._marks.items())
        ]
        return {f"the data set {key}": dataset for marks, dataset in passes for key in list(marks)[:1]}

    def store(self, name: Name) -> None:
        marks = {key: state for some in list(self._marks.values()) for key, state in some.items()}
        self._path(name).write_text(json.dumps(marks))

    def load(self, name: Name) -> dict[str, Any]:
        marks: dict[str, Any] = json.loads(self._path(name).read_bytes())
        return marks

    def _path(self, name: Name) -> Path:
        return name.folder(self.probe.run_folder.autosaves) / f"rank-{self.probe.rank}.loaders"

    def _iterate(self, original: Any, loader: Any) -> Any:
        site, marks = "", {}
        with self.probe.guard("following a loader"):
            site = f"{type(loader.dataset).__name__},{type(loader.sampler).__name__},{loader.batch_size}"
            marks = self._mark(site, loader.generator, loader.sampler)
        iterator = original(loader)
        with suppress(TypeError):  # a subclass's iterator may allow no weak reference
            self._marks[iterator], self._sites[iterator] = marks, (f"{site},first", loader.generator)
        return iterator

    def _next(self, original: Any, iterator: Any) -> Any:
        if not iterator._num_yielded:  # without workers, the sampler starts only now
            with self.probe.guard("following a loader"):
                if iterator in self._sites:
                    self._marks[iterator].update(self._mark(*self._sites.pop(iterator)))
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
        generators = {**randomness.global_generators(), **({"own": own} if own else {})}
        # A distributed sampler's random state is its epoch, which Lightning sets too late when it resumes.
        has_epoch = type(getattr(sampler, "epoch", None)) is int and hasattr(sampler, "set_epoch")
        if state := self.recorded.get(key) or self._before_first_update(site):
            randomness.set_states(generators, state)
            if has_epoch and state.get("epoch", sampler.epoch) != sampler.epoch:
                sampler.set_epoch(state["epoch"])
        return {key: {**randomness.states(generators), **({"epoch": sampler.epoch} if has_epoch else {})}}

    def _before_first_update(self, site: str) -> Any:
        """The mark for a pass that a script begins right after it has loaded its own checkpoint."""
        stages = self.probe.stages
        has_loaded = stages.reads.loaded or (stages.current and stages.current.start.loaded)
        if self.probe.steps.count or not (self.orders.targets and has_loaded):
            return None
        found = [state for key, state in self._at_checkpoint.items() if key.partition("/")[0] == site]
        return found[-1] if found else None

    @cached_property
    def _at_checkpoint(self) -> dict[str, Any]:
        inventory = self.probe.stages.inventory
        expected = inventory.generations.get(inventory.expected or "")
        for target in self.orders.targets:
            if expected and target.name.stage == expected.stage:
                with suppress(OSError, ValueError):  # the fast-forward will report the damage
                    marks = self.load(target.name).items()
                    return {key: state for key, state in marks if int(key.split("/")[1]) == expected.step}
        return {}
