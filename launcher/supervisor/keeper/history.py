"""The run's generations, and which of them a script could resume from."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache

from launcher.checkpoints import names
from launcher.checkpoints.model import Checkpoint
from launcher.checkpoints.store import Store
from launcher.checkpoints.versions import ORIGIN, Generation, Version, by_generation

NEIGHBOURS = 4
# A library's folder that has the first of these is whole only with the second, which is written last.
LAST_WRITTEN = {"training_args.bin": "trainer_state.json", "optimizer.bin": "random_states_0.pkl"}


def kind(version: Version) -> str:
    return _kind(version.path)


def _kind(path: str) -> str:
    """The same for the files that have one place in successive generations."""
    return names.shape(os.sep.join(path.split(os.sep)[-2:]))


def _home(version: Version) -> str:
    """The folder of its whole series."""
    folder = os.path.dirname(version.path)
    return folder if names.number(folder) is None else os.path.dirname(folder)


def tally(versions: list[Version]) -> Counter[str]:
    """How many files there are of each kind: one for each rank, where they are shards."""
    return Counter(kind(version) for version in {version.path: version for version in versions}.values())


class History:
    """A view of the store at one moment. `passed` tells whether every rank got beyond a save."""

    def __init__(self, store: Store, patterns: tuple[str, ...], passed: Callable[[Generation], bool]) -> None:
        self.store, self.patterns, self.passed = store, patterns, cache(passed)
        self.generations = by_generation(store)
        renamed = {names.shape(version.was) for version in store if version.was}
        suspects = [
            version
            for version in store
            if version.stamp
            and not version.was
            and (names.shape(version.path) in renamed or self._has_temporary_name(version.path))
        ]
        # The `temp` in a name may be a temperature: a file that the trainer left as it was is no draft.
        final = {kind(version) for version in suspects if self.passed(version.generation)}
        self.drafts = {version.id for version in suspects if kind(version) not in final}
        written = [version for version in store if version.generation != ORIGIN]
        self._only_best = all(names.is_best(version.path) for version in written if version.weights)
        main = [version for version in written if self.is_main(version)]
        # Where some saves have the optimizer's state, the others are exports of the weights.
        self._with_optimizer = any(version.optimizer for version in main)
        self._saves = [
            generation
            for generation, versions in by_generation(main).items()
            if self._is_complete_state(versions)
        ]
        saved = [part for generation in self._saves for part in self.parts(generation)]
        self.kinds = set(map(kind, saved or main))
        self._homes = set(map(_home, saved or main))

    def is_main(self, version: Version) -> bool:
        """Part of what a script resumes from, unlike a best model, a backup or a draft."""
        if version.stamp is None or version.backup or version.id in self.drafts:
            return False
        if self.patterns:
            return names.matching(version.path, self.patterns) is not None
        return self._only_best or not names.is_best(version.path)

    def _has_temporary_name(self, path: str) -> bool:
        folder = os.path.dirname(path)
        return names.is_temporary(path) or (names.is_temporary(folder) and bool(self.store.at(folder)))

    def parts(self, generation: Generation) -> list[Version]:
        parts = [version for version in self.generations.get(generation, ()) if self.is_main(version)]
        if generation == ORIGIN:  # pretrained weights are no checkpoint of this run; an earlier start's are
            return [part for part in parts if _home(part) in self._homes and self._is_familiar(part)]
        return parts

    def _is_familiar(self, version: Version) -> bool:
        return kind(version) in self.kinds or not version.holds_state

    def bundles(self, generation: Generation) -> set[str]:
        """The folders that are this generation's alone."""
        versions = self.generations.get(generation, ())
        folders = {os.path.dirname(version.path) for version in versions}
        folders |= {version.path for version in versions if version.stamp is None}
        return {folder for folder in folders if self.store.is_bundle(folder)}

    def usable(self) -> Iterator[Generation]:
        """The whole and healthy ones, the newest first."""
        yield from filter(self.is_whole, reversed(self._saves))
        if self._is_complete_state([part for part in self.parts(ORIGIN) if self.store.locate(part)]):
            yield ORIGIN

    def is_whole(self, generation: Generation) -> bool:
        others = [other for other in self._saves if other != generation]
        neighbours = sorted(others, key=lambda other: abs(other.step - generation.step))[:NEIGHBOURS]
        for each in (generation, *neighbours):
            self._adopt_folders(each)
        parts = self.parts(generation)
        present = [part for part in parts if self.store.locate(part)]
        if not all(part.healthy for part in parts) or not self._is_complete_state(present):
            return False
        wanted = tally([part for part in parts if not part.plain]) | self._usual(parts, neighbours)
        if not any(map(self.passed, (generation, *neighbours))):
            wanted |= _by_name(parts)
            if not neighbours and self._is_bare_folder(generation):
                return False
        known = parts + [part for other in neighbours for part in self.parts(other)]
        return all(
            _has_twin(next((part for part in known if kind(part) == missing), None), wanted[missing], present)
            for missing in wanted - tally(present)
        )

    def checkpoint(self, generation: Generation) -> Checkpoint:
        parts = [part for part in self.parts(generation) if self.store.locate(part)]
        full = min(parts, key=lambda p: (not p.optimizer, not p.weights, names.is_latest(p.path), p.path))
        folder = os.path.dirname(full.path)
        beside = [part for part in parts if os.path.dirname(part.path) == folder]
        if declared := names.matching(full.path, self.patterns):
            path = declared
        elif any(names.is_from_library(part.path) for part in beside) or (
            len(beside) > 1 and self.store.is_bundle(folder)
        ):
            path = folder
        else:
            path = full.path if full.weights else min(part.path for part in parts if part.weights)
        return Checkpoint(str(generation), generation.step, path, max(part.time for part in parts))

    def _is_complete_state(self, versions: list[Version]) -> bool:
        return any(version.weights for version in versions) and (
            not self._with_optimizer or any(version.optimizer for version in versions)
        )

    def _usual(self, parts: list[Version], neighbours: list[Generation]) -> Counter[str]:
        """What the saves around this one consist of, if this one looks like the beginning of that."""
        own = tally(parts)
        peers = [self.parts(other) for other in neighbours]
        tallies = [tally(peer) for peer in peers if peer[0].world == parts[0].world]
        usual = max(tallies, key=lambda each: (tallies.count(each), each.total()), default=own)
        if self.passed(parts[0].generation) or own.keys() - usual.keys():
            # The trainer saved all that it meant to, but a rank may have failed and said nothing.
            return Counter({name: count for name, count in usual.items() if name in own})
        return usual

    def _is_bare_folder(self, generation: Generation) -> bool:
        """A library writes the weights first, and the rest of its folder did not follow."""
        parts = self.parts(generation)
        return bool(self.bundles(generation)) and not any(
            part.optimizer or names.is_from_library(part.path) for part in parts
        )

    def _adopt_folders(self, generation: Generation) -> None:
        for folder in self.bundles(generation):
            self.store.adopt_contents(folder)
            self.generations[generation] = [each for each in self.store if each.generation == generation]


def _by_name(parts: list[Version]) -> Counter[str]:
    """What the names of the files say must exist, for a save that has no earlier one to go by."""
    wanted: Counter[str] = Counter()
    for part in parts:
        if not part.plain and names.shard(part.path) == part.rank:
            wanted[kind(part)] = part.world
        last = LAST_WRITTEN.get(os.path.basename(part.path))
        if last and (part.optimizer or names.is_checkpoint_folder(os.path.dirname(part.path))):
            wanted |= Counter([_kind(os.path.join(os.path.dirname(part.path), last))])
    return wanted


def _has_twin(missing: Version | None, count: int, present: list[Version]) -> bool:
    """`last.pt` and `epoch_3.pt` of one generation are the same thing twice, so either will do."""
    if missing is None or not missing.weights:
        return False
    if not names.is_latest(missing.path) and names.number(missing.path) is None:
        return False
    twins = [part for part in present if part.outline == missing.outline and kind(part) != kind(missing)]
    return any(found >= count for found in tally(twins).values())
