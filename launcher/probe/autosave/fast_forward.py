"""Runs the script's loop up to an autosave without doing its work, puts the state back, and tests it."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, NoReturn

from ...checkpoints.autosaves import Receipt, Target
from ...shared.events import FastForwardBegan, LandingRefused, LandingVerified
from . import next_step, objects, position, randomness
from .capture import Baseline, Capture
from .dry_batches import DryBatches
from .dry_models import DryModels
from .muting import Muting
from .next_step import NextStep, Observed
from .open_files import OpenFiles
from .position import Position
from .restore import Graph, Mismatch, Restorer
from .scalars import Scalars, keeping_rates
from .store import Damaged, Store
from .tape import Playback, Tape
from .written_files import Provider, Written

if TYPE_CHECKING:
    from ..core import Probe
    from ..stages import Stage
    from .start_up import StartUp

REAL_STEPS = 2  # they make the optimizer's state, and DDP settles its buckets in the second
REAL_BATCHES_FOR = 3  # steps before the landing, as a script may fetch ahead


class FastForward:
    """One stage's way to an autosave. It ends with a verified landing, or with the end of the process."""

    def __init__(self, probe: Probe, stage: Stage, target: Target, tape: Tape) -> None:
        self.probe, self.stage, self.target, self.tape = probe, stage, target, tape
        self.loaders = tape.loaders
        self.store = Store(target.name.folder(probe.run_folder.autosaves))
        self._muting: Muting | None = None
        self._next: NextStep | None = None
        self._before_dry: Capture | None = None  # taken only under another command
        self._difference: str | None = None  # one that the next step cannot show

    def begin(self, files: OpenFiles, start_up: StartUp) -> None:
        self._removed = start_up.removed
        probe, name, root = self.probe, self.target.name, self.probe.run_folder.autosaves
        probe.emit(FastForwardBegan(name.stage, self.stage.step, name.step))
        try:
            self.receipt = Receipt.read(name.receipt(root, probe.rank))
            self.loaders.recorded = self.loaders.load(name)
        except (OSError, ValueError, TypeError) as error:
            raise Damaged("a file of the autosave cannot be read") from error
        if start_up.differs_from(self.receipt.inputs):
            self.target = self.target._replace(same_command=False)
        self.tape.playback = Playback(name.tape(root, probe.rank), self.receipt.tape)
        self._check_model()
        probe.steps.are_replayed = True
        self._muting = Muting(probe, files)

    @property
    def _is_same_start(self) -> bool:
        return self.receipt.origin == self.stage.start.step

    def _check_model(self) -> None:
        (shapes, _, weights), (old_shapes, _, old_weights) = self.stage.start.traits, self.receipt.traits
        if shapes != old_shapes or self.probe.world != self.receipt.world:
            raise Mismatch("the model or the number of ranks has changed")
        # A shell script may train the same model for several seeds, and only its first weights tell which.
        may_be_another = not self.target.is_only_stage and self.probe.steps.count == 0
        if may_be_another and self._is_same_start and weights != old_weights:
            raise Mismatch("it begins with other weights, so it may be training another model")

    def after_update(self, turn: int, ends_step: bool, baseline: Baseline) -> bool:
        """Returns whether the landing is verified."""
        steps, step, goal = self.probe.steps, self.stage.step, self.target.name.step
        if self._next:
            self._next.after_update()
            if [step, turn] >= self.receipt.next_step["end"]:
                self._verify(self._next.end())
                return True
        elif (step, turn) == (goal, self.receipt.turn):
            self._land(baseline)
        elif step > goal:
            raise Mismatch("its optimizers take their turns in another order")
        elif not steps.dry and ends_step and step - self.stage.start.step >= REAL_STEPS:
            if not self.target.same_command:
                self._before_dry = Capture(
                    objects.roots(self.loaders.datasets()), list(self.stage.optimizers)
                )
            steps.dry = DryModels(self.probe, self.tape, self._on_gradient)
            self.loaders.dry = DryBatches(self.probe)
        if step >= goal - REAL_BATCHES_FOR and self.loaders.dry:
            self.loaders.dry.close()
            self.loaders.dry = None
        return False

    def _land(self, baseline: Baseline) -> None:
        probe, same_command = self.probe, self.target.same_command
        if probe.steps.dry:
            probe.steps.dry.close()
        probe.steps.dry, probe.steps.are_replayed = None, False
        has_gaps, doubt = bool(self.tape.playback and self.tape.playback.has_gaps), self._doubt()
        self.tape.playback, self.loaders.recorded = None, {}
        with probe.saving():
            graph, extra = self.store.get_state(self.receipt.state)
            saved, first = Position(*extra["position"]), Position(*extra["first"])
            if difference := position.difference(saved, first, self._is_same_start and same_command):
                raise Mismatch(difference)
            unrestored = self._restore(graph, baseline)
        if doubt and unrestored:
            raise Mismatch(f"{doubt}, and {unrestored} may depend on that")
        self._difference = "it has read arrays that were too large for the tape" if has_gaps else None
        randomness.set_states(randomness.global_generators(), extra["random"])
        probe.losses.drop_under_way()
        self._next = NextStep(probe, self.loaders)

    def _doubt(self) -> str | None:
        """Why the dry steps may have gone another way than the real ones."""
        playback = self.tape.playback
        assert playback and self._muting
        if playback.has_gaps:
            return "it reads arrays that are too large for the tape"
        if playback.has_new_reads and not self.target.same_command:
            return "it now reads numbers from tensors that it did not read before"
        written, path = self._muting.shadow.newest_read  # another rank's, or one from the lost steps
        return f"it reads {path}, which has changed in training" if written > self.receipt.since else None

    def _restore(self, graph: Graph, baseline: Baseline) -> str | None:
        """Returns something that is left as it is, though it may differ."""
        optimizers, same_command = list(self.stage.optimizers), self.target.same_command
        before_dry = None if same_command else self._before_dry.seen if self._before_dry else baseline
        scalars = Scalars(graph.clocks, optimizers, self._is_same_start, baseline, before_dry)
        restorer = Restorer(graph, baseline, scalars, same_command)
        with keeping_rates([] if same_command else optimizers):
            restorer.run(objects.roots(self.loaders.datasets()))
        self._before_dry = None
        return restorer.unrestored()

    def _verify(self, observed: Observed) -> None:
        assert self._muting
        recorded = Observed(*self.receipt.next_step["observed"])
        comparison = next_step.compare(recorded, observed, self.target, self._is_same_start)
        if not comparison.is_confirmed:
            raise Mismatch(comparison.difference)
        logs = {name: self.store.get(copy) for name, copy in self.receipt.logs.items()}
        if flaw := self._muting.flaw():
            raise Mismatch(flaw)
        name = self.target.name
        written = {path: Written(*each) for path, each in self.receipt.written.items()}
        Provider(self.probe, self.store, written, self._muting.lift(logs)).provide(
            self._removed, self._on_read
        )
        self._muting.reopen_files()
        self.probe.emit(LandingVerified(name.stage, name.step, comparison.difference or self._difference))

    def _on_gradient(self) -> None:
        self.refuse("a backward pass reaches back to a forward pass from before the autosave")

    def _on_read(self, path: str) -> None:
        if self.probe.claimed:
            self.refuse(f"it reads {path}, which is no longer as it was at the autosave")

    def fail(self, error: Exception) -> NoReturn:
        is_expected = isinstance(error, (Mismatch, Damaged))
        if not is_expected:
            self.probe.warn("a fast-forward", error)
        self.refuse(str(error) if is_expected else f"the probe met {error!r}", isinstance(error, Damaged))

    def refuse(self, reason: str, damaged: bool = False) -> NoReturn:
        self.probe.emit(LandingRefused(reason, damaged))
        self.halt(f"it cannot go on from the autosave, as {reason}")

    def halt(self, reason: str) -> NoReturn:
        if self._muting:
            sys.stdout.flush()
            self._muting.release()
        self.probe.halt(reason)
