"""Keeps a copy of a checkpoint file before the script overwrites or deletes it."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from ...checkpoints import files, journal
from ...checkpoints.files import Stamp
from ...shared.events import ProbeWarning
from ..core import Probe
from .pause import Pause

# What is about to happen to a file.
UNLINKED, TRUNCATED, EDITED = range(3)


class Tracked(NamedTuple):
    """What is known of a file that has been part of a save."""

    step: int
    stamps: list[Stamp] | None  # None: it has been written outside a save since, which needs no keeping
    generation: str


class Keeper:
    """Links or copies the run's checkpoint files into its `kept` folder."""

    def __init__(self, probe: Probe) -> None:
        self.probe, self.stages = probe, probe.stages
        self._began = time.time_ns()
        self._warned: set[str] = set()

    @cached_property
    def tracked(self) -> dict[str, Tracked]:
        """The paths that have been part of a save."""
        known = self.stages.inventory
        steps = {id_: generation.step for id_, generation in known.generations.items()}
        return {path: Tracked(steps[f.generation], f.stamps, f.generation) for path, f in known.files.items()}

    @cached_property
    def state_folders(self) -> set[str]:
        """The folders that training state has been saved to."""
        return {os.path.dirname(path) for path, file in self.stages.inventory.files.items() if file.holds}

    @property
    def scratch(self) -> str:
        return str(self.stages.kept / journal.SCRATCH)

    def is_origin(self, path: str) -> bool:
        """Whether training has started from this file, which is older than the process."""
        with suppress(OSError):
            is_read = self.stages.current and path in self.stages.reads.origins and path not in self.tracked
            return bool(is_read) and os.lstat(path).st_mtime_ns < self._began
        return False

    def can_replace(self, path: str) -> bool:
        return self.probe.settings.replace and files.is_replaceable(path, self.scratch)

    def keep(self, pause: Pause, path: str, change: int) -> None:
        """Keep the file at `path`, which is about to undergo `change`.

        It is hard-linked only if the path is about to get a new file, so that no writer reaches a kept copy.
        """
        tracked, is_origin = self.tracked.get(path), self.is_origin(path)
        if (tracked and tracked.stamps is None) or not (stamp := Stamp.of(path)):
            return
        name = None
        is_own = (
            is_origin
            or change == UNLINKED
            or (tracked and (not tracked.stamps or stamp.fits(tracked.stamps)))
        )
        is_pinned = is_origin or (tracked is not None and self._is_passed_over(tracked))
        if is_own and (is_pinned or self.probe.settings.keep):
            folder = journal.PINNED if is_pinned else journal.SPARE
            name = journal.kept_name(
                folder, tracked.step if tracked else pause.step * (not is_origin), path, stamp
            )
            try:
                self._save_from(change, path, stamp, str(self.stages.kept / name))
            except FileNotFoundError:
                pass  # another rank was quicker
            except OSError as error:
                self._warn(f"could not keep an older checkpoint: {error.strerror}")
        self.stages.record(journal.Kept(pause.id, path, stamp, name))

    def _is_passed_over(self, tracked: Tracked) -> bool:
        """Whether the restart should have resumed from this file, and has not."""
        stage, expected = self.stages.current, self.stages.inventory.expected
        return tracked.generation == expected and not (stage and stage.start.how == journal.RESUMED)

    def _save_from(self, change: int, path: str, stamp: Stamp, kept: str) -> None:
        if os.path.lexists(kept) and not os.path.samestat(os.lstat(kept), os.lstat(path)):
            return
        with suppress(OSError):
            if change == UNLINKED:
                if not os.path.lexists(kept):
                    os.link(path, kept, follow_symlinks=False)
                return
            if change == TRUNCATED and stamp.size > files.SMALL and self.can_replace(path):
                with files.replacement(path, self.scratch, "empty") as empty:
                    os.link(path, kept)
                    os.replace(empty, path)
                return
        if stamp.size > 10**8:
            self._warn(
                f"older versions of {path} are copied, not linked: "
                "docs/reference/checkpoints.md says when that happens"
            )
        with self.probe.saving():
            files.copy(path, kept)

    def make_room(self) -> bool:
        """Delete spare checkpoints and autosaves, unless a diverged model needs them. False if none went."""
        if self.probe.weights_finite() is False:
            return False
        spares = list(self.stages.kept.glob(f"{journal.SPARE}/*"))
        # The receipts go first, so that no half of an autosave looks complete.
        spares += sorted(
            self.probe.run_folder.autosaves.glob("stage-*/*"), key=lambda path: path.suffix != ".json"
        )
        for spare in spares:
            spare.unlink(missing_ok=True)
        return bool(spares)

    def _warn(self, text: str) -> None:
        if text[:12] not in self._warned:
            self._warned.add(text[:12])
            self.probe.emit(ProbeWarning(text))
