"""Decides at each update of a rank whether to autosave, and hands a stage to its fast-forward."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Callable

from ...checkpoints.autosaves import Name, Orders, Request
from ...checkpoints.journal import UNPLACED
from ...shared.events import Autosaved, AutosaveHindered, AutosaveStopped
from .. import ranks
from ..model.tensors import capturing
from . import objects, obstacles
from .capture import TooMuch
from .fast_forward import FastForward
from .open_files import OpenFiles
from .requests import Requests
from .tape import Recording, Tape
from .writer import Impossible, Skipped, Writer

if TYPE_CHECKING:
    from ..core import Probe
    from ..stages import Stage
    from .loaders import Loaders
    from .randomness import FirstState
    from .start_up import StartUp

_MOST_STAGES = 100  # a script may make an optimizer for every batch
_RHYTHM = 32  # steps within which an optimizer that takes its turn only now and then must do so
_TAPE_SHARE = 0.1  # of the cap


class Autosaver:
    """The autosaves of one process. `Steps` calls it around each update, and no error leaves it."""

    def __init__(
        self, probe: Probe, orders: Orders, first_state: FirstState, loaders: Loaders, start_up: StartUp
    ) -> None:
        self.start_up = start_up
        start_up.end([space["__file__"] for space in objects.users_modules().values()])
        self.probe, self.orders, self.first_state, self.loaders = probe, orders, first_state, loaders
        self.tape, self.requests = Tape(probe, loaders), Requests(probe)
        self.files = OpenFiles(probe.own_folders)
        self._stage: Stage | None = None
        self._stages = 0
        self._writer: Writer | None = None
        self._forward: FastForward | None = None
        self._request: Request | None = None  # waits for its step
        self._serving = Request()  # the request behind the autosave that is under way
        self._seconds = 0.0  # what that autosave has cost so far
        self._saved_at = self._earliest = 0
        self._rhythm = (1, 0)  # the most optimizers in one step lately, and that step
        self._obstacles: set[str] = set()
        self.tape.install()
        obstacles.watch(self._on_obstacle)
        probe.on("exit", self._on_exit)

    def before_update(self) -> None:
        stage = self.probe.stages.current
        if stage and stage is not self._stage:
            self._contained(lambda: self._enter(stage))

    def after_update(self, turn: int) -> None:
        """`turn` counts the optimizers that have made their update of this step."""
        stage, tape, writer = self._stage, self.tape.recording, self._writer
        if not (stage and tape):
            return
        ends_step = self._ends_step(stage, turn)
        is_busy = self._forward or self._request or self.orders.every or not writer or writer.begun
        if is_busy or tape.is_due or self.requests.has_new:
            self._contained(lambda: self._proceed(stage, tape, turn, ends_step))

    def _contained(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            if self._forward:
                self._forward.fail(error)
            if not isinstance(error, (Impossible, TooMuch)):
                self.probe.warn("autosaving", error)
            self._stop(str(error) if isinstance(error, (Impossible, TooMuch)) else "the probe has failed")

    def _stop(self, reason: str | None) -> None:
        if self._writer:
            self._writer.abandon()
        self.tape.recording = self._writer = self._request = None
        self.probe.emit(AutosaveStopped(reason))

    def _enter(self, stage: Stage) -> None:
        probe, start = self.probe, stage.start
        if self._forward:
            self._forward.refuse("it trains another model in between")
        if self.tape.recording:
            self._stop(None)
        self._stage, self._stages = stage, self._stages + 1
        if self._stages > _MOST_STAGES or ranks.is_worker() or start.how == UNPLACED or not start.traits:
            return
        if stage.step > start.step:
            raise Impossible("it trains another model in between")
        if reason := probe.unsupported.get("autosave"):
            raise Impossible(reason)
        self._saved_at = self._earliest = start.step
        path = Name(start.stage, 0, probe.settings.number).tape(probe.run_folder.autosaves, probe.rank)
        self.tape.recording = Recording(path, self.orders.cap * _TAPE_SHARE / probe.world)
        own = (each for each in self.orders.targets if each.name.stage == start.stage)
        if target := next((each for each in own if each.earliest <= start.step < each.name.step), None):
            self._forward, self._saved_at = FastForward(probe, stage, target, self.tape), target.name.step
            self._forward.begin(self.files, self.start_up)

    def _proceed(self, stage: Stage, tape: Recording, turn: int, ends_step: bool) -> None:
        if capturing():
            return
        if self._writer is None:
            self._writer = Writer(self.probe, stage, self.loaders, self.files, self.orders.cap)
            if not self._forward:
                self._writer.announce()
        writer = self._writer
        if tape.is_due:
            self._spill(tape)
        if self._forward:
            if self._forward.after_update(turn, ends_step, writer.baseline):
                self._forward = None
                writer.announce()
            return
        if writer.begun:
            writer.begun.next_step.after_update()
            if ends_step and stage.step > writer.begun.name.step:
                self._complete(writer, turn)
        self._take_request(stage)
        if ends_step and not writer.begun and self._is_due(stage):
            self._begin(writer, turn, tape)

    def _ends_step(self, stage: Stage, turn: int) -> bool:
        """Whether this was the step's last update. Between those of a GAN, a forward pass is still needed."""
        if turn >= self._rhythm[0] or not 0 <= stage.step - self._rhythm[1] <= _RHYTHM:
            self._rhythm = turn, stage.step
        return turn == self._rhythm[0] and stage.step > stage.start.step + 1

    def _spill(self, tape: Recording) -> None:
        if tape.size > tape.cap:
            raise Impossible("it reads more numbers from tensors than limits.bytes has room for")
        try:
            tape.flush()
        except OSError:
            return  # a full disk: they stay in memory

    def _take_request(self, stage: Stage) -> None:
        if request := self.requests.new():
            self._request = request if request.step else None
            if self._request and request.step < stage.step and self.probe.world > 1:
                self._request = None
                self.probe.emit(Autosaved(request.number, stage.step, 0.0, is_late=True))

    def _is_due(self, stage: Stage) -> bool:
        every = self.orders.every
        is_periodic = every and stage.step // every > self._saved_at // every
        return bool(is_periodic or (self._request and stage.step >= self._request.step))

    def _begin(self, writer: Writer, turn: int, tape: Recording) -> None:
        def begin() -> None:
            self.first_state.store()
            writer.begin(turn, tape)

        self._saved_at, self._seconds, self._serving = writer.stage.step, 0.0, Request()
        if self._request and writer.stage.step >= self._request.step:
            self._serving, self._request = self._request, None
        self._try(begin)

    def _complete(self, writer: Writer, turn: int) -> None:
        def complete() -> None:
            if path := writer.file_in_use():
                self._on_obstacle(f"it both reads and changes {path} while it trains")
            writer.complete(turn, self._earliest, self.start_up.inputs)

        if self._try(complete):
            self.probe.emit(Autosaved(self._serving.number, self._saved_at, self._seconds))
            if self._serving.is_last:
                self.requests.stand_still()

    def _try(self, part: Callable[[], None]) -> bool:
        """Do a part of an autosave. If that fails, report it, and leave the next autosave its chance."""
        began = time.monotonic()
        try:
            with self.probe.saving():
                part()
        except (Skipped, OSError) as error:
            self.probe.emit(
                Autosaved(self._serving.number, self._saved_at, time.monotonic() - began, str(error))
            )
            return False
        self._seconds += time.monotonic() - began
        return True

    def _on_obstacle(self, reason: str) -> None:
        if not (self.probe.claimed and self._stage and self.tape.recording):
            return
        if self._forward:
            self._forward.refuse(reason)
        self._earliest = self._stage.step
        if reason not in self._obstacles:
            self._obstacles.add(reason)
            self.probe.emit(AutosaveHindered(self._earliest, reason))

    def _on_exit(self) -> None:
        if self._forward and self.probe.claimed:
            if self.probe.signalled:
                self._forward.halt("it was stopped in a fast-forward")
            self._forward.refuse(f"the script has ended at step {self.probe.step:,}, before the landing")
