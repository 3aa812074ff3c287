"""One process's dealings with the run's store of checkpoints."""

from __future__ import annotations

import os
import threading
import time
from collections import Counter, deque
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Iterator

from ...checkpoints import names
from ...checkpoints.contents import Verdict
from ...checkpoints.files import same_file
from ...checkpoints.store import PINNED, SPARE, Store
from ...checkpoints.thinning import is_main, thin
from ...checkpoints.versions import ORIGIN, Generation, Stamp, Version
from ...layout import RunFolder
from ..state import Probe

# What is about to happen to a file.
UNLINKED, TRUNCATED, EDITED = range(3)


class Recorder:
    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.loaded: Generation | None = None
        self._held: tuple[Stamp, Verdict, int] | None = None
        self._warned: set[str] = set()
        self._rounds: Counter[str] = Counter()
        self._rounds_step = 0
        self._displaced: deque[Generation] = deque(maxlen=4)  # lately destroyed, and not kept
        self._untidy = False
        self._local = threading.local()
        self._new_lock()
        os.register_at_fork(after_in_child=self._new_lock)

    def _new_lock(self) -> None:
        self._lock = threading.RLock()

    @property
    def watching(self) -> bool:
        """False for our own file operations too."""
        return "run_dir" in self.probe.settings and not getattr(self._local, "busy", False)

    @property
    def training(self) -> bool:
        return self.probe.beat.first_step_time > 0

    @property
    def may_resume(self) -> bool:
        """Later loads are of data or for an evaluation. FSDP takes one step before it resumes."""
        awaited = self.probe.settings.get("checkpoint") and self.loaded is None
        return not self.training or bool(awaited and self.probe.step <= 1)

    @cached_property
    def store(self) -> Store:
        store = Store(RunFolder(self.probe.settings["run_dir"]).kept)
        with self.unwatched():
            with suppress(OSError):
                store.create()
            store.refresh()
        return store

    @cached_property
    def patterns(self) -> tuple[str, ...]:
        layout = self.probe.settings.get("layout") or {}
        return tuple(map(os.path.realpath, layout.get("patterns", ())))

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        before = getattr(self._local, "busy", False)
        self._local.busy = True
        try:
            yield
        finally:
            self._local.busy = before

    @contextmanager
    def working(self, what: str) -> Iterator[None]:
        with self._lock, self.unwatched(), self.probe.guard(what):
            yield

    def blank(self, path: str) -> Version:
        """A claim on `path`, in the generation of this moment."""
        generation = Generation(self.probe.settings["number"], self.probe.step, self._round(path))
        return Version(path, generation, None, time.time(), self.probe.rank, self.probe.world)

    def claim(self, path: str) -> None:
        """Say that we write there, so that what a death leaves behind is known to be this run's."""
        self.record(self.blank(path))

    def version(self, path: str, stamp: Stamp | None, verdict: Verdict) -> Version:
        version = self.blank(path)
        self._rounds[self._series(path)] += 1
        return replace(
            version,
            stamp=stamp,
            weights=verdict.weights,
            optimizer=verdict.optimizer,
            outline=verdict.outline,
            healthy=verdict.healthy,
        )

    def record(self, version: Version) -> None:
        # Where several ranks stand in for DataParallel, what the others write is thrown away.
        if version.path.startswith(os.path.realpath(self.store.folder.with_name("shadow")) + os.sep):
            return
        self.store.add(version)
        for claim in self.store.at(version.path):
            if claim.stamp is None and version.stamp and claim.rank == version.rank:
                self.store.forget(claim)
        if version.holds_state:
            # The whole record goes along, as the store's disk may be full and the event's not.
            self.probe.emit(
                "saved",
                path=version.path,
                step=version.generation.step,
                healthy=version.healthy,
                record=version.encode(),
            )

    def hold(self, stamp: Stamp, verdict: Verdict) -> None:
        """A checkpoint was saved to memory, as Lightning does, and may be on its way to a file."""
        self._held = stamp, verdict, self.probe.step

    @property
    def holding(self) -> bool:
        return self._held is not None and self._held[2] == self.probe.step

    def release(self, path: str, source: str | None = None) -> None:
        """What is held is about to be written to `path`, or to come there from `source`."""
        assert self._held
        stamp, verdict, _ = self._held
        found = Stamp.of(source) if source else stamp
        if stamp.fits(found):
            self.record(replace(self.version(path, found, verdict), was=source))
            self._held = None

    def preserve(self, path: str, fate: int) -> None:
        """Keep the known version at `path`, if there is one, from what is about to happen to it.

        A hard link is made only at this last moment, and the path gets a new file before it is
        opened. So no writer, however it writes, ever shares a file with a kept copy.
        """
        if not os.path.isfile(path):
            return
        version = self.store.current(path)
        if version is None and (self.store.at(path) or names.has_checkpoint_suffix(path)):
            self.store.refresh()
            version = self.store.current(path)
        if version is None:
            return
        self._untidy = True
        shelf = self._shelf(version)
        if shelf is None:
            if version.generation not in self._displaced:
                self._displaced.append(version.generation)
            return
        kept = self.store.shelf(shelf, version)
        try:
            self._keep(version, kept, fate)
        except FileNotFoundError:
            pass  # another rank was quicker
        except OSError as error:
            self._warn(f"could not keep an older checkpoint: {error.strerror}")

    def _keep(self, version: Version, kept: str, fate: int) -> None:
        path = version.path
        if same_file(path, kept):  # linked for a rename that then failed
            os.unlink(kept)
        elif version.is_at(kept):
            return
        if fate != EDITED and os.stat(path).st_nlink == 1:
            with suppress(OSError):
                os.link(path, kept)
                try:
                    if fate == TRUNCATED:
                        self.store.files.empty(path)
                    return
                except OSError:
                    os.unlink(kept)
        if os.stat(path).st_dev != os.stat(self.store.folder).st_dev and os.path.getsize(path) > 10**8:
            self._warn("older checkpoints are copied: put run_dir on their file system, and they are linked")
        with self.probe.saving():
            self.store.files.copy(path, kept)

    def _shelf(self, version: Version) -> str | None:
        settings = self.probe.settings
        chosen = settings.get("checkpoint")
        began_anew = chosen and chosen["id"] != str(self.loaded)
        if version.generation.attempt == 0 or (
            began_anew and version.generation.attempt < settings["number"]
        ):
            return PINNED
        return SPARE if version.healthy and not version.backup and settings["keep"] > 0 else None

    def tidy(self) -> None:
        """Thin the spare copies, and forget the generations of which nothing is left."""
        if self._untidy:
            self._untidy = False
            self.store.refresh()
            thin(self.store, self.probe.settings["keep"], self.probe.settings["bytes"])
            for generation in self._displaced:
                self.store.forget_if_gone(generation)

    def make_room(self) -> bool:
        """Drop the spare copies that no restart would need. False if there were none."""
        with self.working("dropping spare checkpoints"):
            self.store.refresh()
            freed = thin(self.store, 1, 0)
            now = self.blank("").generation
            earlier = [each for each in self.store if each.generation[:2] < now[:2] and is_main(each)]
            newest = max((each.generation for each in earlier), default=ORIGIN)
            if all(each.healthy and each.is_at(each.path) for each in earlier if each.generation == newest):
                freed += self.store.drop(each for each in self.store.spares() if each.generation < newest)
            return freed > 0
        return False

    def _round(self, path: str) -> int:
        if self._rounds_step != self.probe.step:
            self._rounds_step = self.probe.step
            self._rounds.clear()
        return self._rounds[self._series(path)]

    def _series(self, path: str) -> str:
        # Where the probe sees no optimizer, only the recurring names tell one generation from the next.
        if self.training or path.endswith(".safetensors"):
            return path
        return names.shape(path)

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self.probe.emit("warning", text=text)
