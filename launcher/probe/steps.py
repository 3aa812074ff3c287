"""Follows backward passes and optimizer steps, whichever framework makes them."""

from __future__ import annotations

import functools
import threading
import time
import weakref
from typing import TYPE_CHECKING, Any, Callable

from . import abilities, ranks
from .divergence import bad_batch
from .model import fingerprints
from .pace import Pace
from .patching import around, around_everywhere, around_users_method
from .remedies.rates import Rates

if TYPE_CHECKING:
    from .autosave.autosaver import Autosaver
    from .autosave.dry_models import DryModels
    from .core import Probe
    from .remedies.drop_bad_updates import Dropper
    from .stages import Stage

# On the fast path, one step in this many is checked in full. Periodic work must fall on those steps.
FULL_CHECK_EVERY = 16


def install(torch: Any, probe: Probe) -> None:
    steps = probe.steps

    def backward(original: Any, *args: Any, **kwargs: Any) -> Any:
        # `Tensor.backward` calls `autograd.backward`, and so does activation checkpointing.
        if not probe.active or steps.in_backward:
            return original(*args, **kwargs)
        losses = args[0] if args else kwargs.get("tensors")
        return steps.backward(losses, 1.0, functools.partial(original, *args, **kwargs))

    def scaler_step(original: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        # A step that the scaler skips counts, as it does for the script.
        probe.watch.skips.scaler = scaler
        return steps.take(optimizer, functools.partial(original, scaler, optimizer, *args, **kwargs))

    def hook_class(original: Any, optimizer: Any) -> None:
        with probe.guard("following an optimizer"):
            around_users_method(type(optimizer), "step", steps.step)
            if probe.active:
                steps.routine = None
                probe.stages.built(optimizer)
                probe.watch.trainings.built(optimizer)
        original(optimizer)

    steps.pace.install(torch)
    around(torch.Tensor, "backward", backward)
    around_everywhere(torch.autograd, "backward", backward)
    # Every optimizer calls this as it is made, unpickled or loaded. Torch's global step hooks would not
    # do: they fire twice for a subclass that calls `super().step()`, and not at all after an exception.
    if not around(torch.optim.Optimizer, "_patch_step_function", hook_class):
        around(torch.optim.Optimizer, "_hook_for_profile", hook_class)
    scaler = getattr(torch.amp if hasattr(torch, "amp") else None, "GradScaler", torch.cuda.amp.GradScaler)
    around(scaler, "scale", steps.scale)
    around(scaler, "step", scaler_step)
    probe.on("compile", lambda: steps.hide_from(torch._dynamo, backward, scaler_step))


class Steps:
    """Counts optimizer steps, records losses, and runs the probe's checks around each update.

    This code runs in every step. So once a single optimizer has settled into a `routine`, most of its steps
    take a fast path that skips the checks.
    """

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.rates = Rates(probe)
        self.pace = Pace(probe)
        self.in_backward = False
        self.in_step = False
        self.count = 0  # in this process, of all stages
        self.routine: tuple[weakref.ref[Any], Stage] | None = None  # set while the fast path applies
        self.autosaver: Autosaver | None = None
        self.dropper: Dropper | None = None  # set under the remedy `drop_bad_updates`
        self.are_replayed = (
            False  # the steps lead up to an autosave, so their losses and weights mean nothing
        )
        self.dry: DryModels | None = None  # set while backward passes and updates are left out
        self._training = False
        self._backwards = 0
        self._scaling: tuple[int, Any] | None = None
        self._round: set[int] = set()  # the optimizers that have had their turn in the latest step
        self._number = 0  # the number of the step under way

    @property
    def progress(self) -> tuple[int, int]:
        """A value that changes with every backward pass and every update."""
        return self.count, self._backwards

    def step(self, original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The wrapper around each optimizer class's `step`."""
        if not (self._backwards or args or kwargs.get("closure")) and self.is_dummy_step(optimizer):
            return original(optimizer, *args, **kwargs)
        return self.take(optimizer, functools.partial(self._update, original, optimizer, args, kwargs))

    def is_dummy_step(self, optimizer: Any) -> bool:
        """Whether this step only creates the optimizer's state, and so does not count.

        To save or load an optimizer that has no state yet, FSDP's helpers step it at a learning rate of 0.
        """
        with self.probe.guard("counting steps"):
            return not self.in_step and all(group.get("lr") == 0 for group in optimizer.param_groups)
        return False

    def scale(self, original: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The wrapper around a loss scaler's `scale`, which remembers the unscaled loss."""
        scaled = original(scaler, *args, **kwargs)
        self.note_scaling(next(iter((*args, *kwargs.values()))), scaled)
        return scaled

    def note_scaling(self, loss: Any, scaled: Any) -> None:
        if scaled is not loss and hasattr(loss, "detach"):
            self._scaling = (id(scaled), loss.detach())

    def backward(self, losses: Any, weight: float, run: Callable[[], Any]) -> Any:
        """Record `losses`, and `run` their backward pass. `weight` is their share of the step's loss."""
        self.before_backward(losses, weight)
        self.in_backward = True
        try:
            return self.dry.backward() if self.dry else run()
        finally:
            self.in_backward = False

    def before_backward(self, losses: Any, weight: float) -> None:
        probe = self.probe
        try:
            if not (self.routine and probe.claimed) or probe.unsettled:
                self._start()
                probe.announce("backward")
            probe.epochs.trained()
            if probe.joined:
                self.pace.before_backward()
            scaling, self._scaling = self._scaling, None
            self._backwards += 1
            if self._backwards == 2:
                probe.fact("accumulates")
            probe.beat.tick()
            for loss in losses if isinstance(losses, (list, tuple)) else [losses]:
                if probe.claimed and hasattr(loss, "numel"):  # a pipeline may pass an edge of the graph
                    probe.losses.add(scaling[1] if scaling and scaling[0] == id(loss) else loss, weight)
            if probe.losses.has_just_failed:
                probe.losses.has_just_failed = False
                bad_batch.examine_weights(probe)
        except Exception as error:
            probe.warn("recording the loss", error)

    def take(self, optimizer: Any, update: Callable[[], Any]) -> Any:
        """Run `update` as one step of `optimizer`.

        Scalers, wrappers and subclasses nest their steps, and only the outermost one counts.
        """
        if not self.probe.active or self.in_step:
            return update()
        self.before_step(optimizer)
        self.in_step = True
        try:
            result = update()
        finally:
            self.in_step = False
        self.after_step(optimizer)
        return result

    def before_step(self, optimizer: Any) -> None:
        probe = self.probe
        number = probe.beat.step + 1
        if (
            self.routine
            and self.routine[0]() is optimizer
            and number % FULL_CHECK_EVERY
            and not probe.unsettled
        ):
            stage = self.routine[1]
            if probe.claimed and stage is probe.stages.current and not stage.left:
                self._number = number
                return
        self._check_in_full(optimizer)

    def _check_in_full(self, optimizer: Any) -> None:
        probe, training, self.routine = self.probe, None, None
        with probe.guard("verifying where it starts"):
            self._start()
            probe.announce("update")
            if probe.claimed:
                training = probe.watch.training_of(optimizer)
                if probe.stages.enter(optimizer):
                    self._round.clear()
        with probe.guard("counting steps"):
            # An optimizer is identified by its first parameter, so that a replacement counts as the same.
            name = next((id(p) for group in fingerprints.groups(optimizer) for p in group["params"]), 0)
            is_alone = self._round == {name}
            if name in self._round:
                self._round.clear()
            self._number = probe.step + (not self._round)
            self._round.add(name)
            if probe.claimed:
                probe.weights.track(optimizer)
        with probe.guard("watching the model"):
            if training:
                probe.watch.before_update(training)
                probe.replicas.before_update(optimizer, self._number)
                is_steady = is_alone and not training.is_ramping
                if (
                    is_steady
                    and (stage := training.stage)
                    and stage.step - stage.start.step >= FULL_CHECK_EVERY - 1
                ):
                    self.routine = weakref.ref(optimizer), stage
        if self.autosaver and probe.claimed:
            self.autosaver.before_update()

    def after_step(self, optimizer: Any) -> None:
        probe = self.probe
        if self.dropper and probe.claimed and not self.dry:
            self.dropper.after_update(self._number, optimizer)
        self._backwards = 0
        self.count += 1
        probe.replicas.after_update()
        if probe.claimed and self._number > probe.beat.step:
            self._count_step()
        if self.autosaver and probe.claimed:
            was_dry = self.dry
            self.autosaver.after_update(turn=len(self._round))
            if was_dry and self.dropper and not self.dry:  # a landing has put other statistics in place
                self.dropper.after_update(self._number, optimizer)

    def _count_step(self) -> None:
        probe = self.probe
        try:
            first = not probe.beat.first_step_time
            if first:
                probe.beat.first_step_time = time.time()
            probe.beat.step = self._number
            if probe.stages.current:
                probe.stages.current.step = self._number
            probe.beat.tick()
            if not self.are_replayed:
                probe.losses.close_step(self._number)
                if probe.joined:
                    self.pace.after_step(self.count)
            if first:
                abilities.report(probe)
                probe.caught.watch_output()
        except Exception as error:
            probe.warn("counting steps", error)
        if not self.are_replayed:
            probe.watch.after_step()

    def _update(self, original: Any, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if self.dry:  # Lightning runs the whole training step in the closure
            closure = args[0] if args else kwargs.get("closure")
            return closure() if callable(closure) else None
        # In a helper, such as an evaluation with a classifier of its own, the remedies do not apply.
        if not (self.probe.claimed and self.probe.remedies):
            return original(optimizer, *args, **kwargs)
        if self.dropper:
            original = functools.partial(self.dropper.step, self._number, original)
        return self.rates.step(self._number, original, optimizer, args, kwargs)

    def _start(self) -> None:
        if not (self._training and self.probe.claimed):
            self._training, self.probe.thread, self.routine = True, threading.get_ident(), None
            ranks.claim_to_train(self.probe)
            self.probe.trains()

    def hide_from(self, dynamo: Any, *functions: Any) -> None:
        """Keep torch.compile from tracing the probe's wrappers. It still compiles what they call."""
        for function in (
            *functions,
            self.step,
            self.scale,
            self.backward,
            self.take,
            self._update,
            self.rates.step,
        ):
            dynamo.eval_frame.skip_code(function.__code__)
        for name in ("is_dummy_step", "note_scaling", "before_backward", "before_step", "after_step"):
            setattr(self, name, dynamo.disable(getattr(self, name)))
        self.rates.hide_from(dynamo)
        if self.dropper:
            self.dropper.hide_from(dynamo)
