"""Writes one process's saves to the checkpoint journal, with the live model's health and fingerprint."""

from __future__ import annotations

import math
import os
import threading
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, Iterator

from ...checkpoints import journal, verify
from ...checkpoints.files import SMALL, Stamp
from ...checkpoints.formats import dcp
from ...checkpoints.journal import OTHER_WEIGHTS, Holds
from ...checkpoints.restore.choice import declared
from ...shared.events import CheckpointSaved, LoneSave
from ...shared.paths import is_under
from .. import call_stack, ranks
from ..core import Probe
from ..divergence.nan_watch import BAD_WEIGHTS
from ..model import fingerprints
from ..model.tensors import are_finite, ranges
from ..stages import Stage
from .contents import Contents
from .keeping import EDITED, Keeper, Tracked
from .pause import MOST_FILES, MOST_FOLDERS, Pause

LONE_SAVES = 16


class Recorder:
    """Groups the files that the script writes into saves, and records each from its opening to its end.

    A file is *sealed* once it is complete. A pause is *settled* once the script has gone back to training,
    which seals the files that are left.
    """

    def __init__(self, probe: Probe) -> None:
        self.probe, self.stages = probe, probe.stages
        # The folders that a library is saving to, on any thread.
        self.folders: dict[str, tuple[Pause, Holds]] = {}
        self._pause: Pause | None = None
        self._since: tuple[Stage | None, int] = (None, 0)  # the stage and step at which `_pause` began
        # The last pause that asked for a state dict: of a model (False), and of an optimizer (True).
        self._exported: dict[bool, Pause] = {}
        self._lone_saves = 0
        self._nonfinite_copies: set[str] = set()  # files with a non-finite copy of a finite model
        self._local = threading.local()
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)
        for moment in ("batch", "backward", "update", "exit"):
            probe.on(moment, self.settle)
        probe.on("backward", self._next_round)
        probe.on("end", self._report_nonfinite_copies)

    def _start_afresh(self) -> None:
        """Reset the lock and the unsettled pauses: a forked child must not seal its parent's files."""
        self._lock = threading.RLock()
        self._unsettled: list[Pause] = []
        self.probe.unsettled = self._unsettled

    @cached_property
    def keeper(self) -> Keeper:
        return Keeper(self.probe)

    @cached_property
    def patterns(self) -> list[str]:
        return [os.path.realpath(each) for each in self.probe.settings.patterns]

    @property
    def watching(self) -> bool:
        """Whether to record file operations: not without settings, not the probe's own, nor a dry step's."""
        probe = self.probe
        return probe.has_settings and not (probe.writes_are_void or getattr(probe.muted, "on", False))

    @contextmanager
    def working(self, what: str) -> Iterator[None]:
        """A context for the recorder's own work: locked, not itself recorded, and unable to fail the run."""
        with self._lock, self.probe.muting(), self.probe.guard(what):
            yield

    def pause(self, stage: Stage | None = None) -> Pause:
        """The current pause; or, in a thread that saves in the background, the one its save began in."""
        if background := getattr(self._local, "pause", None):
            return background
        old, current = self._pause, self.stages.current
        now = current, current.step if current else 0
        if old and now == self._since and stage in (None, old.stage):
            return old
        stage = stage or current
        self._pause = Pause(stage, stage.start.segment if stage else self.stages.segment)
        if old and now == self._since and not old.state_folders:  # it has turned out to be another stage's
            self._pause.waiting = old.waiting
        self._since = now
        return self._pause

    def pause_of(self, path: str) -> Pause:
        """The pause in which a library began to save to the file's folder, or else the current one."""
        return self.folders.get(os.path.dirname(path), (self.pause(),))[0]

    def _next_round(self) -> None:
        """Begin a new pause at a backward pass, for a trainer that has no optimizer and so no steps."""
        if (pause := self._pause) and pause.state_folders and pause.stage and not pause.stage.start.traits:
            self._pause = Pause(pause.stage, pause.stage.start.segment, pause.round + 1)

    def export(self, of_optimizer: bool = False) -> None:
        """Note that the script has asked for a state dict, which it may go on to save."""
        self._exported[of_optimizer] = self.pause()
        self._exported[of_optimizer].exported = True

    def examine(self, value: Any, path: str | None) -> tuple[Pause, Holds | None, Contents]:
        """Look into an object that is about to be saved. Returns its pause, its state and its tensors."""
        contents, background = Contents(value), getattr(self._local, "pause", None)
        self._local.pause = None
        stage, holds = self._owner(contents)
        # Only a state dict of the kind being saved counts: an EMA may ask for the model's at every step.
        pause, exported = self.pause(stage), self._exported.get(contents.has_optimizer)
        is_background = holds and threading.get_ident() != self.probe.thread
        if (
            is_background
            and exported
            and exported.stage is stage
            and (exported is background or not exported.state_folders)
        ):
            pause = self._local.pause = exported
        elif stage and pause.files.get(path or ""):  # the same path is saved again in one pause
            pause = self._pause = Pause(stage, stage.start.segment, pause.round + 1)
        if stage:
            stage.has_known_format = True
        return pause, holds, contents

    def _owner(self, contents: Contents) -> tuple[Stage | None, Holds | None]:
        """The newest stage whose live weights are among the contents, or else whose state they resemble."""
        stages = self.stages
        found = [
            (stage, holds) for stage in reversed(stages.live) if (holds := contents.holds(stage.optimizers))
        ]
        for stage, holds in found:
            if holds.weights > OTHER_WEIGHTS:
                return stage, holds
        for optimizer in list(stages.unused):  # a script may save before its first update
            if (first := contents.holds([optimizer])) and first.weights > OTHER_WEIGHTS:
                ranks.claim_to_train(self.probe)
                if self.probe.claimed:
                    return stages.begin(optimizer, early=True), first
        if not stages.live and self.probe.claimed and self.probe.thread and (first := contents.holds([])):
            return stages.begin(None), first  # it updates its weights without an optimizer
        return found[0] if found else (None, None)

    def observe(
        self, pause: Pause, holds: Holds | None, contents: Contents | None = None, path: str = ""
    ) -> Holds | None:
        """Record the live model's health and fingerprint. Returns `holds` with its call site and epoch."""
        stage = pause.stage
        if stage is None:
            return None
        integers, optimizers = call_stack.integers(), list(stage.optimizers)
        prints = [fingerprints.fingerprint(each) for each in optimizers if pause.step == stage.step]
        healthy = prints == pause.fingerprints or self._is_healthy(stage)
        if contents and healthy and self._holds_diverged(stage, contents):
            healthy, stage.saved_flaw = False, BAD_WEIGHTS.what
        if contents and healthy and path:
            self._note_copies(path, contents)
        if contents and not any(weights for weights, _ in prints):  # there is no live model to ask
            healthy = healthy and are_finite(contents.tensors, allow_inf=True)
        if prints != pause.fingerprints or not healthy:
            pause.fingerprints = prints
            self.stages.record(journal.Saved(pause.id, healthy, prints, stage.count(integers)))
        call_site, epoch = call_stack.call_site(), verify.epoch(integers)
        is_mid = epoch >= 0 and self.probe.epochs.is_mid_epoch(call_site, epoch, pause.step)
        return holds and holds._replace(call_site=call_site, epoch=epoch if is_mid else None)

    def _is_healthy(self, stage: Stage) -> bool:
        probe = self.probe
        flaw = probe.watch.suspect() if stage is self.stages.current else None
        stage.note_save(flaw.what if flaw and flaw.is_certain else None)
        if stage.saved_flaw:
            probe.watch.before_flawed_save(stage.saved_flaw)
        training = [each for each in stage.optimizers if probe.weights.is_training(each)]
        states = (fingerprints.state(each, fingerprints.parameters(each)) for each in training)
        if flaw or all(map(are_finite, states)):
            return not flaw
        probe.doubt("The optimizer's state is not finite, so some weights may have stopped learning.")
        return False

    def _note_copies(self, path: str, contents: Contents) -> None:
        """Note whether a file gets a non-finite copy of a finite model, such as an EMA or an fp16 export."""
        optimizers = list(self.stages.current.optimizers) if self.stages.current else []
        weights = [each for optimizer in optimizers for each in fingerprints.parameters(optimizer)]
        state = [each for optimizer in optimizers for each in fingerprints.state(optimizer, weights)]
        copies = contents.copies(fingerprints.readable(weights), fingerprints.readable(state))
        # Infinities may be a mask or a best score so far. In fp16 a positive one is an overflow.
        is_nonfinite = any(
            math.isnan(high) or (high == math.inf and str(copy.dtype) == "torch.float16")
            for copy, _, high in ranges(copies)
        )
        (self._nonfinite_copies.add if is_nonfinite else self._nonfinite_copies.discard)(path)

    def _report_nonfinite_copies(self) -> None:
        for path in sorted(filter(os.path.exists, self._nonfinite_copies))[-1:]:
            self.probe.doubt(f"{path} holds a copy of the model that is not finite.")

    def _holds_diverged(self, stage: Stage, contents: Contents) -> bool:
        """Whether a diverged model that is no longer in training is being saved. Only then does it matter."""
        weights = self.probe.weights
        return any(
            (holds := contents.holds([each]))
            and holds.weights > OTHER_WEIGHTS
            and weights.finite(each) is False
            for each in stage.optimizers
            if not weights.is_training(each)
        )

    def opening(
        self, path: str, change: int | None, holds: Holds | None = None, pause: Pause | None = None
    ) -> None:
        """Record that `path` is about to be written, and keep the file that is there.

        `change` says what happens to that file, or is None if it needs no keeping here.
        """
        self.probe.note_written(path)
        pause, within = self.folders.get(os.path.dirname(path), (pause or self.pause(), None))
        holds = holds or within or (None if pause.files.get(path) else self._presume(pause, path))
        if holds:
            pause.serialized.add(path)
        elif not (path in pause.unsealed or pause.buffered):  # a copy is announced, and then opens its target
            pause.serialized.discard(path)
        holds = holds or pause.files.get(path)
        tracked, is_origin = self.keeper.tracked.get(path), self.keeper.is_origin(path)
        if path not in pause.files and change is not None and (tracked or is_origin):
            self.keeper.keep(pause, path, change)
        is_known = holds or is_origin or path in pause.files or (tracked and tracked.stamps is not None)
        call_site = journal.TAINTED if pause.stage and pause.stage.saved_flaw else call_stack.call_site()
        pause.counts[call_site] += not is_known
        if is_known or pause.counts[call_site] <= MOST_FILES:
            pause.waiting.setdefault(path, call_site if tracked or not os.path.lexists(path) else 0)
            if is_known or pause.takes(path):
                self._add(pause, path, holds)
            elif pause.exported:
                self.unsettle(pause)

    def _presume(self, pause: Pause, path: str) -> Holds | None:
        """The state that a file presumably holds, if it follows a save to memory or a recipe names it."""
        if pause.buffered:
            (holds, pause.presumed[path]), pause.buffered = pause.buffered, None
            return self.observe(pause, holds)
        is_declared = self.patterns and declared(path, self.patterns) == path
        return self.observe(pause, Holds(OTHER_WEIGHTS)) if is_declared else None

    def _add(self, pause: Pause, path: str, holds: Holds | None) -> None:
        pause.files[path] = holds
        call_site = pause.waiting.pop(path, 0) * pause.is_beside(path)
        pause.unsealed.add(path)
        self.unsettle(pause)
        is_busy, is_serialized = path in pause.busy, path in pause.serialized
        self.stages.record(journal.Wrote(pause.id, path, holds, None, is_busy, call_site, is_serialized))
        is_member = holds or pause.takes(path)
        self.keeper.tracked[path] = Tracked(pause.step, [] if is_member else None, pause.id)
        if holds and pause.stage and os.path.dirname(path) not in pause.state_folders:
            pause.stage.saved = pause.id
            pause.state_folders.add(os.path.dirname(path))
            self.keeper.state_folders.add(os.path.dirname(path))
            for other in list(filter(pause.takes, [*pause.waiting, *pause.files])):
                if other in pause.waiting:
                    self._add(pause, other, None)
                elif self.keeper.tracked[other].stamps is None:  # it was written ahead of the weights
                    self.keeper.tracked[other] = Tracked(pause.step, [], pause.id)

    def unsettle(self, pause: Pause) -> None:
        """Have `settle` look at this pause when the script goes on."""
        if pause not in self._unsettled:
            self._unsettled.append(pause)

    def seal(self, pause: Pause, path: str, source: str | None = None) -> None:
        """Record that the file is complete. It may still be at `source`, about to be renamed."""
        stamp = Stamp.of(source or path)
        pause.unsealed.discard(path)
        pause.busy.discard(path)
        if stamp is None or (stamp.size > SMALL and not (pause.files[path] or pause.is_beside(path))):
            return self.drop(pause, path)
        if stamp.size < pause.presumed.pop(path, 0) / 4:  # so the buffer went elsewhere
            pause.files[path] = None
            pause.serialized.discard(path)
        is_serialized = path in pause.serialized
        self.stages.record(journal.Wrote(pause.id, path, pause.files[path], stamp, serialized=is_serialized))
        if (
            (tracked := self.keeper.tracked.get(path))
            and tracked.stamps is not None
            and tracked.generation == pause.id
        ):
            self.keeper.tracked[path] = tracked._replace(stamps=[stamp])
        if pause.files[path]:
            self.report_saved(pause, path)

    def seal_if_open(self, path: str) -> None:
        """Seal a file that the script has written through its own `open`, and now loads."""
        for pause in self._unsettled:
            if path in pause.unsealed - pause.busy:
                self.seal(pause, path)

    def report_saved(self, pause: Pause, path: str) -> None:
        self.probe.emit(CheckpointSaved(path, pause.step))
        # The first few saves show whether independent copies of the script write the same files.
        if self._lone_saves < LONE_SAVES and not self.probe.joined:
            self._lone_saves += 1
            # Processes that update one model in shared memory never see it at quite the same moment.
            is_shared = any(
                each.device.type == "cpu" and each.is_shared() for each in self.probe.weights.parameters()[:1]
            )
            weights = [] if is_shared else [each for each, _ in pause.fingerprints or ()]
            self.probe.emit(LoneSave(path, pause.step, sorted(weights)))

    def begin_folder(self, folder: str, state: Any) -> str | None:
        """Record the start of a `torch.distributed.checkpoint` save, and return its folder.

        Returns None if there is nothing to record, as for the background part of an asynchronous save.
        """
        if folder in self.folders:
            return None
        marker = os.path.join(folder, dcp.MARKER)
        pause, holds, _ = self.examine(state, marker)
        # Its `Stateful` objects yield their tensors only later, so the call itself must do as evidence.
        if not (holds := self.observe(pause, holds or Holds(1.0))):
            return None
        self.folders[folder] = pause, holds._replace(weights=holds.weights or 1.0, optimizer=True)
        self.making(folder, pause)
        pause.busy.add(marker)
        self.opening(marker, EDITED)
        return folder

    def end_folder(self, folder: str, complete: bool) -> None:
        with self.working("recording a checkpoint"):
            pause, _ = self.folders.pop(folder)
            for path in [path for path in pause.unsealed if complete and os.path.dirname(path) == folder]:
                self.seal(pause, path)

    def making(self, folder: str, pause: Pause) -> None:
        """Record that a folder is about to be created."""
        if pause.stage and len(pause.folders) < MOST_FOLDERS and not os.path.lexists(folder):
            pause.folders.append(folder)
            self.unsettle(pause)
            self.stages.record(journal.Made(pause.id, folder))

    def move_folder(self, pause: Pause, source: str, target: str) -> None:
        """Record the renaming of a save that was written under another name, perhaps by many ranks."""
        self.stages.record(journal.Moved(pause.id, source, target), journal.Made(pause.id, target))
        pause.move(source, target)
        self.keeper.state_folders.update(pause.state_folders)
        for path in [path for path in pause.files if is_under(path, target)]:
            self.keeper.tracked[path] = self.keeper.tracked.pop(source + path[len(target) :])

    def drop(self, pause: Pause, path: str) -> None:
        """Forget a file of this pause that has been deleted, or has turned out to be a log."""
        pause.waiting.pop(path, None)
        if path in pause.files and path not in pause.busy:
            del pause.files[path]
            pause.unsealed.discard(path)
            self.keeper.tracked.pop(path, None)
            self.stages.record(journal.Moved(pause.id, path))

    def settle(self) -> None:
        """Seal the files of the unsettled pauses. The script has gone on, so they are complete."""
        if not self._unsettled:
            return
        with self.working("recording a checkpoint"):
            writing = [pause for pause, _ in self.folders.values()]
            for pause in [pause for pause in self._unsettled if pause not in writing]:
                self._recognise(pause)
                for path in pause.unsealed - pause.busy:
                    if (tracked := self.keeper.tracked.get(path)) and tracked.stamps is not None:
                        self.seal(pause, path)
                self._unsettled.remove(pause)
                if pause.files or pause.folders or not pause.exported:
                    self.stages.record(journal.Settled(pause.id))

    def _recognise(self, pause: Pause) -> None:
        """Find weights in an unknown format: a large enough file, written after a call of `state_dict`."""
        if pause.exported and pause.stage and not pause.state_folders and not pause.stage.has_known_format:
            least = sum(p.numel() for each in pause.stage.optimizers for p in fingerprints.parameters(each))
            with suppress(OSError, ValueError):
                path = max([*pause.waiting, *pause.files], key=os.path.getsize)
                if os.path.getsize(path) >= 2 * least > 0:
                    self._add(pause, path, self.observe(pause, Holds(OTHER_WEIGHTS)))
