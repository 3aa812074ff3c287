"""Puts the trainer's folders back as they were when one generation had just been saved.

Each move is a rename, and the records change last. So after a death at any point, the same call
finishes the job.
"""

import os
from dataclasses import replace

from launcher.checkpoints import names
from launcher.checkpoints.files import same_file
from launcher.checkpoints.store import PINNED, SPARE
from launcher.checkpoints.versions import ORIGIN, Generation, Version
from launcher.supervisor.keeper.aside import Aside
from launcher.supervisor.keeper.history import History, kind


class Rewind:
    def __init__(self, history: History, aside: Aside) -> None:
        self.history, self.store, self.aside = history, history.store, aside

    def doomed(self, target: Generation, rollback: bool) -> list[Version]:
        """This run's versions that are unhealthy, or later than `target` and in the way."""
        history = self.history
        kinds = {kind(version) for g in history.generations for version in self._saved_state(g)}
        doomed = []
        for generation, versions in history.generations.items():
            if generation == ORIGIN:
                continue
            if generation <= target:
                doomed += [version for version in versions if not version.healthy]
                continue
            bundles = history.bundles(generation)
            for version in versions:
                in_bundle = not bundles.isdisjoint((version.path, os.path.dirname(version.path)))
                if version.healthy and not in_bundle and self._may_stay(version, target, rollback, kinds):
                    continue
                doomed.append(version)
        return doomed

    def _saved_state(self, generation: Generation) -> list[Version]:
        versions = self.history.generations[generation]
        return versions if any(version.holds_state for version in versions) else []

    def _may_stay(self, version: Version, target: Generation, rollback: bool, kinds: set[str]) -> bool:
        if version.stamp is None or version.id in self.history.drafts:
            return False
        if kind(version) not in kinds:  # only its name made it look like part of a checkpoint
            return True
        if self.history.is_main(version):  # or an export of the weights, which only a rollback undoes
            return not rollback and kind(version) not in self.history.kinds
        # A script may count on its best model being there, so that goes only if an earlier one comes back.
        return not rollback or (target != ORIGIN and self._earlier(version.path, target) is None)

    def clear(self, doomed: list[Version]) -> None:
        ids = {version.id for version in doomed}
        for generation in sorted({version.generation for version in doomed}, reverse=True):
            for folder in self.history.bundles(generation):
                if os.path.isdir(folder) and all(version.id in ids for version in self.store.under(folder)):
                    self.aside.take_unknown(folder, generation.step)
        for version in sorted(doomed, key=lambda version: version.generation, reverse=True):
            if self.store.current(version.path) == version:
                self.aside.take(version)

    def put_back(self, target: Generation, doomed: list[Version]) -> None:
        history = self.history
        parts = [part for part in history.parts(target) if self.store.locate(part)]
        for part in parts:
            if target != ORIGIN or not os.path.lexists(part.path):
                self._put(part)
        paths = {part.path for part in parts}
        for version in {version.path: version for version in self.store}.values():
            if version.path not in paths and history.is_main(version) and (twin := _twin(version, parts)):
                self._copy(twin, version.path)
        for path in {version.path for version in doomed if not version.backup}:
            if not os.path.lexists(path) and (earlier := self._earlier(path, target)):
                self._put(earlier)

    def _earlier(self, path: str, target: Generation) -> Version | None:
        versions = [version for version in self.store.at(path) if version.generation <= target]
        return next((version for version in versions if version.healthy and self.store.locate(version)), None)

    def _put(self, version: Version) -> None:
        spare = self.store.shelf(SPARE, version)
        if same_file(spare, version.path):  # the trainer died just after we linked it
            os.unlink(spare)
        current = self.store.current(version.path)
        if version.is_at(version.path) or (current and current.generation == version.generation):
            return
        source = self.store.locate(version)
        assert source
        self._vacate(version.path, version.generation)
        if source == self.store.shelf(PINNED, version):
            self.store.files.copy(source, version.path)
        else:
            self.store.files.move(source, version.path)

    def _copy(self, twin: Version, path: str) -> None:
        current = self.store.current(path)
        if current is None or current.generation != twin.generation:
            self.store.add(replace(twin, path=path, was=None))
            self._vacate(path, twin.generation)
            self.store.files.copy(twin.path, path)

    def _vacate(self, path: str, generation: Generation) -> None:
        if current := self.store.current(path):
            self.aside.take(current)
        elif os.path.lexists(path):
            self.aside.take_unknown(path, generation.step)
        os.makedirs(os.path.dirname(path), exist_ok=True)


def _twin(version: Version, parts: list[Version]) -> Version | None:
    """The part that can fill a `last.pt` of which the target's own copy is gone."""
    if not version.weights or not names.is_latest(version.path) or version.generation == ORIGIN:
        return None
    if names.number(version.path) is not None or any(kind(part) == kind(version) for part in parts):
        return None
    twins = [
        part
        for part in parts
        if part.outline == version.outline
        and names.shard(part.path) == names.shard(version.path)
        and os.path.dirname(part.path) == os.path.dirname(version.path)
    ]
    return twins[0] if len(twins) == 1 else None
