"""Ends a rank whose model is no longer finite, unless the script may yet abandon that model.

A non-finite loss is only a reason to check the model: a scaler or the script itself may drop that batch.
"""

from __future__ import annotations

import math
import time
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from ...shared.events import LossesFailed, ModelBegan, ModelDiverged, ModelRecovered, NonFinite
from .. import ranks
from ..model.model_state import BUFFER
from ..model.tensors import capturing
from . import bad_batch
from .skipped_updates import FINAL_SKIPS, NO_UPDATES, SkippedUpdates
from .trials import Training, Trainings

if TYPE_CHECKING:
    from ..core import Probe

REVIEW_STEPS = 4
IDLE_BATCHES = 16  # a script that skips bad batches takes no more steps once its weights are bad
CHECK_SHARE = 0.0005  # of the run's time, for checking the model while the loss gives no reason to
PATIENCE = 60.0  # seconds for which a diverged model may go on, if it may be a trial
FEW_STEPS = 10  # a search for the batch size takes fewer before it runs out of memory
MOST_MODELS = 100  # a script may make an optimizer for every batch, and those cannot all be checked


class Flaw(NamedTuple):
    """Something in the model that is not finite."""

    what: str
    grace: int  # steps in which the script may mend it by itself
    is_certain: bool = True


BAD_WEIGHTS = Flaw("the weights are not finite", grace=2)
STATE_GRACE = 16
BUFFER_GRACE = 1024  # NaN may mark what is unset, in a buffer that is filled over an epoch


class NanWatch:
    """Checks the model for NaN and infinity, rarely enough to cost almost nothing, and acts on a flaw.

    A flaw is first suspected, and confirmed only if it outlasts its grace period. A confirmed flaw ends the
    rank, but for a model that may be a trial it is only reported.
    """

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.trainings = Trainings()
        self.skips = SkippedUpdates()
        self._steps = 0
        self._batches = 0
        self._next_check = 0.0
        self._suspected: tuple[int, float] | None = None  # the step and time at which a flaw was first seen
        probe.on("batch", self._after_batch)
        probe.on("exception", lambda: bad_batch.report_at_exception(probe))

    @property
    def _grace(self) -> int:
        """The steps within which, by the user's `nan_grace`, the script mends its model by itself."""
        return self.probe.settings.nan_grace if self.probe.has_settings else 0

    def training_of(self, optimizer: Any) -> Training:
        """The optimizer's `Training`. A new optimizer means that the script has left the previous model."""
        training = self.trainings.of(optimizer)
        if training is None:
            training = self.trainings.begin(optimizer)
            is_worth_it = training.number <= MOST_MODELS or self._suspected or self.probe.losses.alarming
            if training.is_new_model:
                self._note_crash()
            if is_worth_it and not capturing():
                self._leave(is_last=False)
        training.note_rate(optimizer)
        return training

    def before_update(self, training: Training) -> None:
        """Called before an update, once its stage is known."""
        is_new, training.stage = training.stage is None, self.probe.stages.current
        self.trainings.latest = training
        if is_new and training.number <= MOST_MODELS and training.stage and not capturing():
            if self.flaw() is None:  # this first check also notes what is non-finite by design
                self._suspected = None
            is_second_half = training.stage.step == training.stage.start.step + 1  # of a GAN, say
            if training.is_new_model and not is_second_half:
                maximizes = any(group.get("maximize") for group in self.probe.weights.groups())
                self.probe.emit(ModelBegan(training.number, self.probe.step, maximizes))

    def after_step(self) -> None:
        self._batches = 0
        self._steps += 1
        if (self._steps % REVIEW_STEPS != 1 and not self._suspected) or capturing():
            return
        with self.probe.guard("watching for NaN"):
            is_due = bool(self._suspected and _is_power_of_two(self._steps - self._suspected[0]))
            if self._steps % REVIEW_STEPS == 1:
                # Early checks find what the script has made since its first step, such as an EMA.
                is_due |= self._review() or _is_power_of_two(self._steps - 1)
            if is_due:
                self._check_model()

    def flaw(self) -> Flaw | None:
        """Check the model in training now. This waits for the device."""
        probe = self.probe
        if probe.weights_finite() is False:
            return BAD_WEIGHTS
        with probe.guard("checking the model's state"):
            stage = probe.stages.current
            if stage and (tensor := stage.model_state.find_nonfinite(probe.weights, self._steps)):
                grace = BUFFER_GRACE if tensor.kind == BUFFER else STATE_GRACE
                return Flaw(f"{tensor.name} is not finite", grace, tensor.is_certain)
        return None

    def before_flawed_save(self, what: str) -> None:
        """Called before a non-finite model is saved. Ends the rank if it has a checkpoint to go back to."""
        training = self.trainings.latest
        if training and training.stage and training.diverged:
            if training.stage.has_checkpoint and not training.is_search:
                stop(self.probe, what)
            self._report(training, training.is_search, training.is_range_test)

    def is_trial(self) -> bool:
        training = self.trainings.latest
        return bool(training and (training.is_search or training.is_range_test))

    def end(self) -> None:
        """Make the last check, when the script has ended without an error."""
        self._leave(is_last=True)
        for stage in self.probe.stages.live:  # a stage may have been saved after the script left it
            if stage.saved_flaw and not stage.is_abandoned:
                self.probe.stages.switch(stage)
                stop(self.probe, stage.saved_flaw)
        if self.trainings.latest and self.trainings.latest.diverged:
            return
        if problem := self.skips.problem_at_end():
            stop(self.probe, problem, since=self.skips.last_update)
        dropped = self.probe.losses.under_way()[-FINAL_SKIPS:]
        if self._steps and len(dropped) == FINAL_SKIPS and not any(map(math.isfinite, dropped)):
            stop(self.probe, NO_UPDATES)

    def _after_batch(self) -> None:
        self._batches += 1
        is_idle = self._batches == IDLE_BATCHES and self._grace <= BAD_WEIGHTS.grace
        if is_idle and self.probe.claimed and self.probe.weights_finite() is False:
            self.suspect()
            self._confirm(BAD_WEIGHTS.what)

    def _review(self) -> bool:
        """Read the losses that have arrived, without waiting. Returns whether to check the model."""
        probe, losses = self.probe, self.probe.losses
        losses.read(wait=False)
        if losses.latest:
            probe.beat.loss = losses.latest[-1]
            probe.beat.publish()
        self.skips.review(probe.step)
        if self.skips.problem:
            self._suspected = self._suspected or (self._steps, time.monotonic())
            self._confirm(self.skips.problem, since=self.skips.last_update)
            return False
        is_alarming, losses.alarming = losses.alarming, False
        return is_alarming or time.monotonic() >= self._next_check

    def _check_model(self) -> None:
        start = time.monotonic()
        flaw = self.suspect()
        self._next_check = start + (time.monotonic() - start) / CHECK_SHARE
        if flaw and self._suspected and self._steps - self._suspected[0] >= max(flaw.grace, self._grace):
            self._confirm(flaw.what)

    def suspect(self) -> Flaw | None:
        """Like `flaw`, but also starts the grace period or, if the model has recovered, ends it."""
        flaw, training = self.flaw(), self.trainings.latest
        if flaw:
            if not self._suspected and self.probe.joined and self.probe.losses.nonfinite_since is not None:
                self.probe.emit(LossesFailed(self.probe.losses.nonfinite_since))
            self._suspected = self._suspected or (self._steps, time.monotonic())
        elif not self.skips.problem:
            self._suspected = None
            if training and training.diverged:
                training.diverged = False
                self.probe.emit(ModelRecovered(training.number))
        return flaw

    def _confirm(self, what: str, since: int | None = None) -> None:
        """End the rank over a flaw that has lasted, unless the model may be a trial."""
        training = self.trainings.latest
        if not (training and training.stage and self._suspected):
            stop(self.probe, what, since)
        is_looped = training.series.is_looped()
        training.is_pooled |= is_looped and ranks.is_worker()
        is_later_fold = training.stage.has_checkpoint and training.series.count > 1
        may_be_trial = (
            (is_looped and not is_later_fold) or training.is_ramping
        ) and not training.stage.saved_flaw
        is_patient = may_be_trial and time.monotonic() - self._suspected[1] < PATIENCE
        if not (training.is_search or is_patient):
            stop(self.probe, what, since)
        if not training.diverged:
            self._report(training, training.is_search, training.is_range_test)

    def _leave(self, is_last: bool) -> None:
        """Judge the model that the script has finished with.

        Ending non-finite is a failure if the model is, or could have been, a result of the run.
        """
        training = self.trainings.latest
        if not (training and (stage := training.stage)):
            return
        flaw = self.flaw()
        if flaw is None and stage.saved_flaw and not stage.is_abandoned:  # the model is gone by now
            flaw = Flaw(stage.saved_flaw, grace=0)
        if flaw and not flaw.is_certain:
            self.probe.doubt(f"At the end of its training, {flaw.what}.")
            return
        if flaw is None and is_last:
            self.suspect()
        if flaw is None and not training.diverged:
            return
        is_range_test = training.is_range_test or (training.is_ramping and not is_last)
        is_trial = training.is_search or is_range_test or ranks.is_worker()
        is_only = is_last and training.series.count <= 1
        # A diverged model that ran to its end may be marked as done, and a restart would skip it.
        can_go_back = stage.has_checkpoint and (is_last or not training.diverged)
        if flaw and not is_trial and (stage.saved_flaw or can_go_back or is_only):
            self.probe.stages.switch(stage)
            stop(self.probe, flaw.what)
        stage.is_abandoned = True
        self.skips = SkippedUpdates()
        self._report(training, is_trial and not (is_last and is_range_test), is_range_test)

    def _note_crash(self) -> None:
        """Raise a doubt if the script has caught an error in one fold or seed, and goes on to the next."""
        training, error = self.trainings.latest, self.probe.caught.unresolved()
        if not (training and training.stage and error and error.broke_training):
            return
        has_trained = training.stage.step - training.stage.start.step >= FEW_STEPS
        if has_trained and not (self.is_trial() or ranks.is_worker()):
            self.probe.doubt(
                f"One model's training ended at its step {error.step:,} on an error: {error.text}"
            )

    def _report(self, training: Training, is_trial: bool, is_range_test: bool) -> None:
        training.diverged = True
        is_saved = bool(training.stage and training.stage.saved_flaw)
        self.probe.emit(ModelDiverged(training.number, self.probe.step, is_trial, is_range_test, is_saved))


def _is_power_of_two(number: int) -> bool:
    return not number & (number - 1)


def stop(probe: Probe, what: str, since: int | None = None) -> NoReturn:
    """Report that the model has diverged, and end the rank."""
    probe.write_losses()
    probe.stages.stay()
    bad_batch.report_at_stop(probe, what)
    probe.emit(NonFinite(probe.step, what, since))
    probe.halt(what)
