"""Writes one stage's autosaves."""

from __future__ import annotations

import json
import math
import shutil
import time
from typing import TYPE_CHECKING, NamedTuple

from ...checkpoints.autosaves import Name, Receipt
from ...shared.events import AutosaveReady
from ...shared.fileio import write_atomically
from ..model import fingerprints
from ..model.tensors import are_finite
from . import objects, randomness
from .capture import Capture
from .next_step import NextStep
from .open_files import OpenFiles
from .position import Position
from .store import Store
from .tape import Recording
from .written_files import Copier

if TYPE_CHECKING:
    from ..core import Probe
    from ..stages import Stage
    from .loaders import Loaders

_ROOM = 3  # times its own size that an autosave needs free, to leave room for the script's checkpoint


class Impossible(Exception):
    """The stage cannot be autosaved."""


class Skipped(Exception):
    """This one autosave is left out."""


class _Begun(NamedTuple):
    """An autosave that waits for the next step."""

    name: Name
    turn: int
    store: Store
    state: str
    tape: int
    next_step: NextStep


class Writer:
    """Takes the baseline when it is created, which is after the stage's first update."""

    def __init__(self, probe: Probe, stage: Stage, loaders: Loaders, files: OpenFiles, cap: float) -> None:
        self.probe, self.stage, self.loaders, self.files, self.cap = probe, stage, loaders, files, cap
        self.root = probe.run_folder.autosaves
        self.begun: _Begun | None = None
        self._copier = Copier(probe)
        self._since = time.time()
        self._first = Position.now()
        capture = Capture(objects.roots(loaders.datasets()), list(stage.optimizers))
        self.baseline = capture.seen
        self._size = self._size_of(capture)
        self._seconds = time.time() - self._since

    def announce(self) -> None:
        self._check_size(self._size)
        self.probe.emit(AutosaveReady(self._size, self._seconds))

    def _size_of(self, capture: Capture) -> int:
        """The bytes that all ranks together will write, if the others are like this one."""
        if not capture.reaches_all_weights:
            raise Impossible("its weights cannot be reached from its variables")
        own = sum(storage.size for storage in capture.storages if storage.is_stored)
        replicated = sum(capture.trained.values()) if self.probe.replicas.wrappers else 0
        return (own - replicated) * self.probe.world + replicated

    def _check_size(self, size: int) -> None:
        if 2 * size > self.cap:  # the old one stays until the new one is complete
            raise Impossible(f"two autosaves of {size / 1e6:,.1f} MB do not fit into limits.bytes")

    def begin(self, turn: int, tape: Recording) -> None:
        """Write the state as it is now."""
        probe, optimizers = self.probe, list(self.stage.optimizers)
        states = (fingerprints.state(each, fingerprints.parameters(each)) for each in optimizers)
        if probe.watch.flaw() or not all(map(are_finite, states)):
            raise Skipped("the model is not finite")
        capture = Capture(objects.roots(self.loaders.datasets()), optimizers, self.baseline)
        size = self._size_of(capture)
        self._check_size(size)
        if shutil.disk_usage(self.root.parent).free < _ROOM * size:
            raise Skipped("the disk is nearly full")
        name = Name(self.stage.start.stage, self.stage.step, probe.settings.number)
        store, random = Store(name.folder(self.root)), randomness.states(randomness.global_generators())
        state = store.put_state(capture, {"position": Position.now(), "first": self._first, "random": random})
        self.loaders.store(name)
        tape.flush()
        self.begun = _Begun(name, turn, store, state, tape.size, NextStep(probe, self.loaders))

    def file_in_use(self) -> str | None:
        """A file that the script both reads and changes while it trains, such as a database."""
        changed = (
            each for each in self.files.scan() if each.status.st_size and each.status.st_mtime > self._since
        )
        return next(
            (each.path for each in changed if each.is_also_read and not self.files.text_of(each)), None
        )

    def abandon(self) -> None:
        if self.begun:
            self.begun.next_step.end()
        self.begun = None

    def complete(self, turn: int, earliest: int, inputs: dict[str, int]) -> None:
        """Write the receipt, at the end of the step after the autosave's."""
        assert self.begun
        (name, own_turn, store, state, tape, next_step), self.begun = self.begun, None
        observed, start = next_step.end(), self.stage.start
        if not all(map(math.isfinite, observed.update)):
            raise Skipped("the next step is not finite")
        contents = {each.name: self.files.read_log(each) for each in self.files.scan()}
        logs = {file: store.put(content) for file, content in contents.items() if content is not None}
        written = self._copier.note(store, since=start.step)
        receipt = Receipt(
            world=self.probe.world,
            origin=start.step,
            earliest=earliest,
            turn=own_turn,
            traits=start.traits,
            size=store.written,
            state=state,
            tape=tape,
            next_step={"end": [self.stage.step, turn], "observed": observed},
            logs=logs,
            written=written,
            inputs=inputs,
            since=self._since,
        )
        self.probe.write_losses()  # or the loss curve would have a gap before the landing
        write_atomically(name.receipt(self.root, self.probe.rank), json.dumps(receipt._asdict()).encode())
