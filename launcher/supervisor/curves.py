"""Reads an attempt's losses as they are written, and tells which of its models have collapsed."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from launcher.policy.collapse import Collapse, CollapseDetector
from launcher.run.replay import Run
from launcher.shared import jsonlines
from launcher.shared.events import CheckpointSaved, Event, ModelBegan, ReplicaSample, decode_all, of_type
from launcher.shared.loss_curve import read_losses
from launcher.shared.paths import AttemptFolder, RunFolder

CHUNK = 20_000  # losses at a time, so that a long history holds up nothing
PARKED = 8  # models that the script may come back to


@dataclass
class LossFile:
    """The losses of one attempt, read in chunks."""

    folder: AttemptFolder
    last_step: float = float("inf")  # later ones were abandoned
    events: list[Event] = field(default_factory=list)  # the first rank's
    _losses_read: int = 0
    _events_read: int = 0

    def read_on(self) -> list[tuple[int, float]]:
        losses = read_losses(self.folder.curve, slice(self._losses_read, self._losses_read + CHUNK))
        self._losses_read += len(losses)
        with suppress(OSError):  # afterwards, so that they cover those losses
            new, self._events_read = jsonlines.read_on(self.folder.rank(0, "events"), self._events_read)
            self.events += [e for e in decode_all(new) if not isinstance(e, CheckpointSaved | ReplicaSample)]
        return losses

    def new_optimizers(self) -> set[int]:
        """The steps after which a new optimizer began. Its loss may be another quantity."""
        return {event.step for event in of_type(self.events, ModelBegan)[1:]}


class Curves:
    """The loss curves of the last attempt's models, including the earlier steps that it resumed from."""

    def __init__(self, folder: RunFolder, run: Run) -> None:
        self._folder, self._run = folder, run
        self.own = LossFile(folder.attempt(run.attempts[-1].number))
        self.step = 0  # the latest
        self._files: list[LossFile] = []  # that are yet to be read to their ends
        self._current = CollapseDetector()
        self._parked: dict[int, CollapseDetector] = {}  # by their last steps
        self._left: list[Collapse] = []

    def read_on(self) -> bool:
        """True once all of the history has been read, and all that the attempt has written so far."""
        if not self._files:
            first = read_losses(self.own.folder.curve, slice(1))
            self._files = [*reversed(list(self._history(first[0][0] - 1))), self.own] if first else []
        for file in self._files[:1]:
            losses, breaks = file.read_on(), file.new_optimizers()
            for step, loss in losses:
                if step <= file.last_step:
                    self._add(step, loss, is_break=step - 1 in breaks)
            if len(losses) == CHUNK or file is not self.own:
                del self._files[: len(losses) < CHUNK]
                return False
        return True

    def current(self, ended: bool = False) -> Collapse | None:
        """The collapse of the model that is being trained, if it has collapsed."""
        return self._current.collapse(ended) if self._is_a_loss() else None

    def left(self) -> list[Collapse]:
        """The collapses of the models that the script has stopped training."""
        parked = filter(None, (each.collapse() for each in self._parked.values()))
        return [*self._left, *parked] if self._is_a_loss() else []

    def _is_a_loss(self) -> bool:
        return not any(event.maximizes for event in of_type(self.own.events, ModelBegan))

    def _history(self, last_step: int) -> Iterator[LossFile]:
        """The files of the earlier attempts whose steps lead up to `last_step`, the newest first."""
        for attempt in reversed(self._run.experiment[:-1]):
            if attempt.finished and attempt.finished.step and (attempt.finished.origin or 0) < last_step:
                yield LossFile(self._folder.attempt(attempt.number), last_step)
                last_step = attempt.finished.origin or 0

    def _add(self, step: int, loss: float, is_break: bool) -> None:
        """Each stage counts its steps anew, and another model may be trained in the midst of one."""
        is_return = step != self.step + 1 and step - 1 in self._parked
        if is_return or is_break or step <= self.step:
            following = self._parked.pop(step - 1) if is_return else CollapseDetector()
            while self.step in self._parked or len(self._parked) >= PARKED:
                gone = self._parked.pop(self.step if self.step in self._parked else next(iter(self._parked)))
                self._left += filter(None, [gone.collapse()])
            self._parked[self.step], self._current = self._current, following
        self.step = step
        self._current.add(step, loss)
