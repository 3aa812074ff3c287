"""Notes which files the script reads, to learn which checkpoint it has loaded."""

from __future__ import annotations

import os
from collections import deque
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ..checkpoints import journal
from ..checkpoints.files import Stamp
from ..checkpoints.inventory import KnownFile
from ..shared.paths import is_under
from . import call_stack

if TYPE_CHECKING:
    from .stages import Stages

_MOST = 100_000


class Reads:
    """The files that were read before a stage's first update.

    Every sample of a data set may pass through here, so most reads are only noted in memory.
    """

    def __init__(self, stages: Stages) -> None:
        self.stages = stages
        self.origins: set[str] = set()  # all that was read before training
        self.loaded: deque[str] = deque(maxlen=32)  # what was read just before weights were loaded
        self.has_reloaded_handed = False
        self._handed_reads: dict[
            int, int
        ] = {}  # for each call site that read the handed checkpoint, how many optimizers existed then
        self._recent: deque[Any] = deque(maxlen=8)
        self._known: dict[str, KnownFile] = {}
        self._recorded: set[str] = set()

    @cached_property
    def _names(self) -> set[str]:
        return {os.path.basename(path) for path in self.stages.inventory.files}

    def note(self, name: str) -> None:
        self._recent.append(name)
        if (self.stages.current is None or self.stages.unused) and len(self.origins) < _MOST:
            self.origins.add(os.path.abspath(name))
        if os.path.basename(name) in self._names:
            path = os.path.realpath(name)
            if file := self.stages.inventory.files.get(path):
                self._known[path] = file
                if file.generation not in self._recorded:
                    self._recorded.add(file.generation)
                    self.stages.record(journal.Read(path))
                if is_under(path, self.stages.inventory.handed or "\0") and not self.has_reloaded_handed:
                    self._note_handed()

    def _note_handed(self) -> None:
        """Notice when the checkpoint handed to the script as `{checkpoint}` is loaded into a second model.

        A loop over trials reads it again from the same call site. An evaluation has a call site of its own.
        """
        stages, call_site = self.stages, call_stack.call_site()
        is_first = not self._handed_reads
        if stages.current is None:
            self._handed_reads.setdefault(call_site, stages.built_count)
        if self._handed_reads.get(call_site, stages.built_count) != stages.built_count or (
            is_first and stages.earlier_process_used_handed()
        ):
            self.has_reloaded_handed = True
            stages.begin(None)

    def weights_loaded(self) -> None:
        """Called at `load_state_dict`, whose weights presumably come from the files read last."""
        self.loaded.extend(os.path.realpath(self._recent.popleft()) for _ in range(len(self._recent)))

    def intact(self) -> dict[str, KnownFile]:
        """The run's own files that were read and are unchanged since they were saved.

        At most 16 are checked: of a thousand shards, a few show as much as all.
        """
        some = sorted(
            self._known.items(), key=lambda entry: not (entry[1].holds and entry[1].holds.optimizer)
        )
        some = some[:8] + some[8:][-8:]
        return {path: file for path, file in some if (stamp := Stamp.of(path)) and stamp.fits(file.stamps)}

    def clear(self) -> None:
        self.origins.update(self.loaded)
        self.loaded.clear()
        self._known.clear()
        self._recent.clear()
