"""Puts one process's saves on record, each with the live model's health and fingerprint."""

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
    def __init__(self, probe: Probe) -> None:
        self.probe, self.stages = probe, probe.stages
        self.folders: dict[str, tuple[Pause, Holds]] = {}  # that a library is saving to, on any thread
        self._pause: Pause | None = None
        self._since: tuple[Stage | None, int] = (None, 0)  # when that began
        self._exported: dict[bool, Pause] = {}  # the last with a state dict: a model's, an optimizer's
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
        """A forked child has no say in when its parent's files are complete."""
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
        """False for our own file operations too."""
        return self.probe.has_settings and not getattr(self.probe.muted, "on", False)

    @contextmanager
    def working(self, what: str) -> Iterator[None]:
        with self._lock, self.probe.muting(), self.probe.guard(what):
            yield

    def pause(self, stage: Stage | None = None) -> Pause:
        """That of this moment; in a thread that saves in the background, the one in which its save began."""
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
        """That of the library that is saving to its folder, if one is."""
        return self.folders.get(os.path.dirname(path), (self.pause(),))[0]

    def _next_round(self) -> None:
        """Without an optimizer there are no steps, and only the backward passes tell two saves apart."""
        if (pause := self._pause) and pause.state_folders and pause.stage and not pause.stage.start.traits:
            self._pause = Pause(pause.stage, pause.stage.start.segment, pause.round + 1)

    def export(self, of_optimizer: bool = False) -> None:
        self._exported[of_optimizer] = self.pause()
        self._exported[of_optimizer].exported = True

    def examine(self, value: Any, path: str | None) -> tuple[Pause, Holds | None, Contents]:
        """What a call is about to save, and in which stage's pause."""
        contents, background = Contents(value), getattr(self._local, "pause", None)
        self._local.pause = None
        stage, holds = self._owner(contents)
        # An EMA may ask for the model's at every step.
        pause, exported = self.pause(stage), self._exported.get(contents.has_optimizer)
        is_background = holds and threading.get_ident() != self.probe.thread
        if (
            is_background
            and exported
            and exported.stage is stage
            and (exported is background or not exported.state_folders)
        ):
            pause = self._local.pause = exported
        elif stage and pause.files.get(path or ""):  # once more in one pause
            pause = self._pause = Pause(stage, stage.start.segment, pause.round + 1)
        if stage:
            stage.has_known_format = True
        return pause, holds, contents

    def _owner(self, contents: Contents) -> tuple[Stage | None, Holds | None]:
        """The newest stage whose live weights are among the contents; for other state, the present one."""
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
        """Record the live model. Returns `holds`, with the place in the script at which it is saved."""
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
        """The live model is finite, but an EMA or an export in half precision need not be."""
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
        """A model that is no longer in training matters only if it is saved."""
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
        """`path` is about to be written. `fate` is that of what is there; None if that is seen to."""
        pause, within = self.folders.get(os.path.dirname(path), (pause or self.pause(), None))
        holds = holds or within or pause.files.get(path) or self._presume(pause, path)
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
        self.stages.record(journal.Wrote(pause.id, path, holds, None, path in pause.busy, call_site))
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
        if pause not in self._unsettled:
            self._unsettled.append(pause)

    def seal(self, pause: Pause, path: str, source: str | None = None) -> None:
        """The file is complete. It may still be at `source`."""
        stamp = Stamp.of(source or path)
        pause.unsealed.discard(path)
        pause.busy.discard(path)
        if stamp is None or (stamp.size > SMALL and not (pause.files[path] or pause.is_beside(path))):
            return self.drop(pause, path)
        if stamp.size < pause.presumed.pop(path, 0) / 4:  # so the buffer went elsewhere
            pause.files[path] = None
        self.stages.record(journal.Wrote(pause.id, path, pause.files[path], stamp))
        if (
            (tracked := self.keeper.tracked.get(path))
            and tracked.stamps is not None
            and tracked.generation == pause.id
        ):
            self.keeper.tracked[path] = tracked._replace(stamps=[stamp])
        if pause.files[path]:
            self.report_saved(pause, path)

    def report_saved(self, pause: Pause, path: str) -> None:
        self.probe.emit(CheckpointSaved(path, pause.step))
        # The first few show whether copies of the script, each on its own, write the same files.
        if self._lone_saves < LONE_SAVES and not self.probe.joined:
            self._lone_saves += 1
            # Processes that update one model in shared memory never see it at quite the same moment.
            is_shared = any(
                each.device.type == "cpu" and each.is_shared() for each in self.probe.weights.parameters()[:1]
            )
            weights = [] if is_shared else [each for each, _ in pause.fingerprints or ()]
            self.probe.emit(LoneSave(path, pause.step, sorted(weights)))

    def begin_folder(self, folder: str, state: Any) -> str | None:
        """None if this is the part of an asynchronous save that runs in the background."""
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
        if pause.stage and len(pause.folders) < MOST_FOLDERS and not os.path.lexists(folder):
            pause.folders.append(folder)
            self.unsettle(pause)
            self.stages.record(journal.Made(pause.id, folder))

    def move_folder(self, pause: Pause, source: str, target: str) -> None:
        """A save that was written under another name, perhaps by many ranks."""
        self.stages.record(journal.Moved(pause.id, source, target), journal.Made(pause.id, target))
        pause.move(source, target)
        self.keeper.state_folders.update(pause.state_folders)
        for path in [path for path in pause.files if is_under(path, target)]:
            self.keeper.tracked[path] = self.keeper.tracked.pop(source + path[len(target) :])

    def drop(self, pause: Pause, path: str) -> None:
        """What this pause has written there is gone, or has turned out to be a log."""
        pause.waiting.pop(path, None)
        if path in pause.files and path not in pause.busy:
            del pause.files[path]
            pause.unsealed.discard(path)
            self.keeper.tracked.pop(path, None)
            self.stages.record(journal.Moved(pause.id, path))

    def settle(self) -> None:
        """The script has gone on, so what it has written is complete."""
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
        """In an unknown format, the weights are a file of their size that is written after `state_dict`."""
        if pause.exported and pause.stage and not pause.state_folders and not pause.stage.has_known_format:
            least = sum(p.numel() for each in pause.stage.optimizers for p in fingerprints.parameters(each))
            with suppress(OSError, ValueError):
                path = max([*pause.waiting, *pause.files], key=os.path.getsize)
                if os.path.getsize(path) >= 2 * least > 0:
                    self._add(pause, path, self.observe(pause, Holds(OTHER_WEIGHTS)))
