"""Divides a process's training into stages, and verifies where each begins before its first update.

A stage is one model's training: a fold, a trial, or pretraining before fine-tuning. The probe recognises a
new stage by its optimizer, and `checkpoints.verify` works out which step it is really at.
"""

from __future__ import annotations

import math
import os
import sys
import weakref
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..checkpoints import journal, verify
from ..checkpoints.inventory import Inventory
from ..checkpoints.journal import CONTINUED, RESUMED, UNPLACED, Journal, Start
from ..shared import jsonlines
from ..shared.events import StageBegan
from ..shared.paths import RunFolder
from . import call_stack, ranks
from .divergence import nan_watch
from .model import fingerprints
from .model.model_state import ModelState
from .model.tensors import are_finite, weak_storage
from .reads import Reads
from .resume.guess_check import GuessCheck

if TYPE_CHECKING:
    from .core import Probe


class Stage:
    """One model's training in this process: its optimizers, its step and the health of its last save."""

    def __init__(self, start: Start, optimizers: list[Any]) -> None:
        self.start = start
        self.step = start.step
        self.optimizers = weakref.WeakSet(optimizers[:1])  # the ones that have stepped, or are about to
        self.peers = weakref.WeakSet(optimizers)  # the optimizers that existed when it began
        self.helpers: set[int] = set()  # checksums of the shapes of other models trained during it
        self.counters: dict[str, int] = {}  # the script's variables that count, with their first values
        self.counted_at = 0  # how many steps it had taken when those were last looked for
        self.remedies: dict[str, Any] = {}
        self.left = False
        self.saved: str | None = None  # the id of its latest checkpoint generation
        self.saved_flaw: str | None = None  # what was not finite at its latest save
        self.is_abandoned = False  # it diverged, and was a trial
        self.has_checkpoint = start.how in (RESUMED, UNPLACED)  # a healthy one, from after its first update
        self.model_state = ModelState()
        self.has_known_format = False
        self.exported_at = start.step - 2  # the step at which an optimizer's state dict was last asked for
        # A sample of the weights, as the optimizer may be gone when another takes over its parameters.
        self._storages: list[Any] = []
        self._values: dict[int, list[float]] = {}
        self.note_save(flaw=None)

    def count(self, integers: dict[str, int]) -> dict[str, int]:
        """Pick out the script's counters from its variables, and remember their names.

        A counter begins near the first step, and grows no faster than the steps do.
        """
        for name, first in self.start.integers.items():
            is_early = first <= self.start.step + 1 or self.start.how == UNPLACED or self.start.path
            if is_early and 0 < integers.get(name, 0) - first <= self.step - self.start.step + 1:
                self.counters.setdefault(name, first)
        return {name: integers[name] for name in self.counters if name in integers}

    def note_save(self, flaw: str | None) -> None:
        """Remember the health of a save, and a sample of the weights by which to recognise the model."""
        self.saved_flaw = flaw
        self.has_checkpoint |= not flaw and self.step > self.start.step
        for optimizer in list(self.optimizers)[:1]:
            parts = fingerprints.readable(fingerprints.chosen(optimizer))
            self._storages = list(map(weak_storage, parts))
            self._values = {key.cdata: fingerprints.values(part) for key, part in zip(self._storages, parts)}

    def shares_weights(self, optimizer: Any) -> bool:
        parts = fingerprints.readable(fingerprints.parameters(optimizer))
        return any(weak_storage(part).cdata in self._values for part in parts)

    def goes_on_in(self, optimizer: Any) -> bool:
        """Whether `optimizer` has this stage's parameters, not re-initialised as for a new fold."""
        pairs = [
            pair
            for part in fingerprints.readable(fingerprints.parameters(optimizer))
            if (old := self._values.get(weak_storage(part).cdata))
            for pair in zip(old, fingerprints.values(part))
        ]
        distance = sum(abs(old - new) ** 2 for old, new in pairs)
        return (
            bool(pairs) and math.isfinite(distance) and distance <= sum(abs(old) ** 2 for old, _ in pairs) / 2
        )


class Stages:
    """Tracks which stage is in training, and writes this process's checkpoint journal."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.reads = Reads(self)
        self.guess_check = GuessCheck(probe)
        self.current: Stage | None = None
        self.live: list[Stage] = []  # the oldest first
        self.unused: weakref.WeakSet[Any] = weakref.WeakSet()  # optimizers that are in no stage yet
        self._restored: weakref.WeakSet[Any] = weakref.WeakSet()
        self.built_count = 0
        self._restores = 0
        self._journal: tuple[object, Journal] | None = None
        self._name = ""  # identifies this process within the run; the same on every rank
        self._begun = 0
        self._earlier: list[Start] = []

    @cached_property
    def kept(self) -> Path:
        return RunFolder(os.path.realpath(self.probe.settings.run_dir)).kept

    @cached_property
    def inventory(self) -> Inventory:
        return Inventory.read(self.probe.folder.inventory)

    @property
    def _folder(self) -> Path:
        return journal.folder(self.kept, self.probe.settings.number)

    @property
    def segment(self) -> str:
        return self.current.start.segment if self.current else f"{self.probe.settings.number}.none"

    def record(self, *records: Any) -> None:
        """Append records to this process's journal."""
        if self._journal is None:
            self._open(world=0)
        assert self._journal
        self._journal[1].add(*records)

    def flush(self) -> None:
        if self._journal and self._journal[1].unwritten:
            self.record()

    def _open(self, world: int) -> None:
        """Open this rank's first unused journal. The earlier ones belong to earlier processes."""
        folder, rank = self._folder, self.probe.rank
        for number in count(1):
            path = folder / f"{rank}.{world}.{number}.jsonl"
            try:
                folder.mkdir(parents=True, exist_ok=True)
                path.touch(exist_ok=False)
            except FileExistsError:
                lines = jsonlines.read(path) if world else []
                self._earlier += [journal.decode(line) for line in lines if line["kind"] == "Start"]
                continue
            except OSError:
                pass
            self._journal = (os.getpid(), rank, world), Journal(path)
            self._name = f"{self.probe.settings.number}.{world}.{number}"
            return

    def built(self, optimizer: Any) -> None:
        """Called when an optimizer is constructed, and again whenever its state is loaded."""
        if optimizer in self.unused or any(optimizer in stage.optimizers for stage in self.live):
            self._restores += optimizer not in self._restored
            self._restored.add(optimizer)
            return
        self.unused.add(optimizer)
        self.built_count += 1
        if self.current and self.current.saved:
            self.leave()

    def leave(self) -> None:
        """Record that the current stage is over."""
        if self.current and not self.current.left:
            self.current.left = True
            self.record(journal.Went(self.segment, self.current.counters, left=True))

    def stay(self) -> None:
        """Record that the current stage is the one that failed, whatever has begun since or beside it."""
        if self.current:
            self.record(journal.Went(self.segment, self.current.counters))

    def enter(self, optimizer: Any) -> bool:
        """Find or begin the optimizer's stage, before an update. Returns whether the stage has changed."""
        current = self.current
        if (
            current
            and current.step > current.start.step
            and not current.left
            and optimizer in current.optimizers
        ):
            steps = current.step - current.start.step
            if steps >= 2 * current.counted_at:  # each time that the number of steps has doubled
                current.counted_at = steps
                self._note_counters(current)
            return False
        stage = next((stage for stage in self.live if optimizer in stage.optimizers), None)
        if stage is None and current and self._is_companion(optimizer, current):
            stage = current
        if stage is None:
            self.begin(optimizer)
        elif stage.step == stage.start.step and stage.saved and stage is current:
            self.begin(optimizer, again=stage)  # it has saved first, and may have loaded something since
        else:
            self._return_to(stage, optimizer)
        return self.current is not current

    def _is_companion(self, optimizer: Any, stage: Stage) -> bool:
        """Whether a new optimizer belongs to `stage`, as the second one of a GAN does.

        As long as the stage has saved no files, nothing is lost by treating the two as one stage.
        """
        is_early = not stage.saved or stage.step <= stage.start.step + 1
        return is_early and (optimizer in stage.peers or stage.shares_weights(optimizer))

    def _return_to(self, stage: Stage, optimizer: Any) -> None:
        """Go back to an earlier stage, and merge into it whatever has been trained since.

        That may be a discriminator that started late, or a linear classifier on the model's features.
        """
        place = self.live.index(stage) + 1
        stage.optimizers.update(
            [optimizer, *(each for later in self.live[place:] for each in later.optimizers)]
        )
        self.unused.discard(optimizer)
        if stage.left:
            self.record(journal.Went(stage.start.segment, stage.counters))
        stage.helpers.update(shapes for later in self.live[place:] for shapes in later.start.traits[:1])
        del self.live[place:]
        self.switch(stage)

    def switch(self, stage: Stage) -> None:
        """Make `stage` the current one, with its step and its remedies."""
        stage.left, self.current, self.probe.step = False, stage, stage.step
        self.probe.remedies = {**self.probe.settings.remedies, **stage.remedies}

    def _note_counters(self, stage: Stage) -> None:
        known = len(stage.counters)
        stage.count(call_stack.integers())
        if len(stage.counters) > known:
            self.record(journal.Went(stage.start.segment, stage.counters))

    def begin(
        self, optimizer: Any | None, again: Stage | None = None, idle: bool = False, early: bool = False
    ) -> Stage:
        """Begin a stage and verify its start. Ends the rank if it has loaded a state that it must not use.

        `again` is a stage to verify anew, `idle` means that no update will follow, and `early` that the
        script is saving before its first update.
        """
        probe, before = self.probe, self.current
        if self._journal is None or self._journal[0] != (os.getpid(), probe.rank, probe.world):
            self._earlier, self._begun = [], 0
            self._open(probe.world)
        optimizers = (
            [optimizer, *(other for other in self.unused if other is not optimizer)] if optimizer else []
        )
        if again:
            self._earlier.pop()
            self.live.remove(again)
        else:
            self.leave()
            self._begun += 1
        seen = self._observe(optimizers, idle or not optimizer)
        start = verify.locate(seen, self.inventory)
        if again and start.traits == again.start.traits:
            start = again.start._replace(integers=start.integers)
        elif before and not again and start.how != RESUMED and self._continues(start, before, optimizer):
            start = start._replace(step=before.step, how=CONTINUED, parent=before.saved, problem=None)
            if start.traits[:2] == before.start.traits[:2]:  # the same optimizer, made anew
                start = start._replace(stage=before.start.stage)
        start = start._replace(provisional=early and start.how != RESUMED)
        with probe.guard("checking the guessed resume flag"):
            start = start._replace(problem=start.problem or self.guess_check.problem(start, seen))
        stage = Stage(start, optimizers)
        stage.saved = again.saved if again else None
        if known := self.inventory.generations.get(start.parent or ""):
            stage.counters = dict.fromkeys(known.counters if start.how == RESUMED else (), 0)
            stage.model_state = ModelState(was_nonfinite=not known.healthy)
        stage.remedies = probe.settings.staged.get(str(start.stage), {})
        self.unused -= optimizers[:1]
        self.live = [*(old for old in self.live if old.optimizers or old is before), stage]
        self._earlier = [*self._earlier[-100:], start]
        self.switch(stage)
        self.reads.clear()
        self._report(start, seen)
        return stage

    def _continues(self, start: Start, before: Stage, optimizer: Any) -> bool:
        """Whether the optimizer goes on training the model of the stage before.

        It does not if the initial weights are back, as after a search for the learning rate.
        """
        is_reset = any(start.traits[2:] == earlier.traits[2:] for earlier in self._earlier)
        return bool(optimizer) and not is_reset and before.goes_on_in(optimizer)

    def _observe(self, optimizers: list[Any], idle: bool) -> verify.Observation:
        usable = [optimizer for optimizer in optimizers if hasattr(optimizer, "param_groups")]
        is_restart = bool(self.inventory.stages)
        # The arguments that `resume_args` has added must not make it look like another stage.
        arguments = [word for word in sys.argv if word not in self.probe.settings.resume_words]
        start = Start(
            f"{self._name}.{self._begun}",
            traits=fingerprints.traits(usable[0], arguments) if usable else [],
            integers=call_stack.integers(),
            restored=any(each in self._restored for each in usable) or (idle and self._restores > 0),
            loaded=list(self.reads.loaded),
        )
        checked = usable if is_restart else []
        return verify.Observation(
            start,
            fingerprints=[fingerprints.fingerprint(optimizer) for optimizer in checked],
            finite=all(are_finite(fingerprints.trained(each), allow_inf=True) for each in checked[:1]),
            files=self.reads.intact(),
            is_idle=idle,
            has_reloaded_handed=self.reads.has_reloaded_handed,
            earlier=self._earlier,
        )

    def earlier_process_used_handed(self) -> bool:
        """Whether a shell script has passed `resume_args` on to an earlier process too, which used them."""
        is_given = set(self.probe.settings.resume_words) <= set(sys.argv)
        if self.current or not is_given or ranks.is_helper() or self.guess_check.orders:
            return False
        lines = (line for path in self._folder.glob(f"{self.probe.rank}.*") for line in jsonlines.read(path))
        return any(line["kind"] == "Start" and line["parent"] == self.inventory.expected for line in lines)

    def _report(self, start: Start, seen: verify.Observation) -> None:
        probe = self.probe
        self.record(start if probe.rank == 0 else start._replace(integers={}))
        if self._begun <= 100:
            probe.emit(StageBegan(start.stage, start.step))
            self.guess_check.report(start)
        if start.problem == "diverged":
            nan_watch.stop(probe, verify.PROBLEMS["diverged"])
        if start.problem:
            handed = self.inventory.handed or start.path
            probe.halt(verify.PROBLEMS[start.problem].format(path=start.path, handed=handed))
        if verify.skips(start, seen.files):
            text = verify.PROBLEMS["skips"].format(handed=start.path)
            probe.doubt(f"The script leaves steps out: {text}.")

    def finish(self) -> None:
        """Called at exit. Also verifies a script that resumed a complete run, and so took no step."""
        if self.live[1:] and self.live[-2].helpers.intersection(self.live[-1].start.traits[:1]):
            self.record(journal.Went(self.live[-2].start.segment, self.live[-2].counters))
            self.switch(self.live[-2])  # the last model was only a helper of that stage, like earlier ones
        if self.current is None and self.built_count and self.reads.loaded:
            ranks.claim_if_vacant(self.probe)
            if self.probe.claimed:
                self.begin(next(iter(self.unused), None), idle=True)

    def forget(self) -> None:
        """Drop the optimizers in a forked child, which may write files but must not touch the device."""
        for optimizers in (self.unused, *(stage.optimizers for stage in self.live)):
            optimizers.clear()
        if self._journal:
            self._journal = self._journal[0], Journal(self._journal[1].path)
