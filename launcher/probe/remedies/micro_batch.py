"""The remedy `micro_batch`: confirms that smaller batches with more accumulation are the same experiment.

`batch_options` has changed the script's options. Scripts differ in what those mean, so the run is observed.
What is seen to be wrong ends the rank, and what cannot be seen to be right is a doubt.
"""

from __future__ import annotations

import math
import weakref
from contextlib import suppress
from typing import Any, NoReturn

from .. import batch_options, call_stack, out_of_memory
from ..core import Probe
from ..model import learning_rates
from ..model.tensors import Reading
from ..patching import Patches, around
from .recomputation.snapshot import tensors_in

_PATIENCE = 3  # steps; the first may be short of backward passes, and an epoch's last of samples
_RATE_ERROR = 0.05  # a schedule that is read at each micro-batch is read a little later
_ARITHMETIC = ("Div", "Mul", "Add", "Sub", "Neg", "ToCopy", "Clone", "View", "Squeeze")
_SUM = 2  # torch's number for `reduction="sum"`


def install(torch: Any, probe: Probe) -> None:
    check = Check(probe)
    is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", lambda: False)

    def call(original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and not check.inputs and torch.is_grad_enabled():
            check.inputs = _lengths((args, kwargs))
        return original(module, *args, **kwargs)

    def next_batch(original: Any, iterator: Any) -> Any:
        check.passes_over[iterator] = True  # it stays so if the iterator is exhausted
        batch = original(iterator)
        with probe.guard("confirming micro_batch"):
            check.fetched(iterator, batch)
        return batch

    def before_backward(original: Any, losses: Any, weight: float) -> None:
        original(losses, weight)
        with probe.guard("confirming micro_batch"):
            check.before_backward(losses, weight)

    def after_step(original: Any, *args: Any) -> None:
        with probe.guard("confirming micro_batch"):
            check.after_update()  # before anything can save that update
        original(*args)

    def zero_grad(original: Any, *args: Any, **kwargs: Any) -> Any:
        check.was_cleared = True
        return original(*args, **kwargs)

    def schedule(original: Any, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        original(scheduler, *args, **kwargs)
        check.schedulers[scheduler] = None

    _keep_over_trainers_checkpoint(probe)
    schedulers = torch.optim.lr_scheduler
    check.patches.add(torch.nn.Module, "__call__", call)
    check.patches.add(torch.nn.Module, "zero_grad", zero_grad)
    check.patches.add(torch.optim.Optimizer, "zero_grad", zero_grad)
    around(getattr(schedulers, "LRScheduler", schedulers._LRScheduler), "__init__", schedule)
    around(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", next_batch)
    around(probe.steps, "before_backward", before_backward)
    around(probe.steps, "after_step", after_step)
    probe.on("compile", lambda: torch._dynamo.eval_frame.skip_code(call.__code__))
    probe.on("end", check.judge_length)


def _keep_over_trainers_checkpoint(probe: Probe) -> None:
    """The Trainer of transformers 4 goes back to the batch size that its checkpoint names."""
    sizes: list[int] = []

    def train(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        sizes[:] = [trainer.args.train_batch_size] if batch_options.change() else []
        return original(trainer, *args, **kwargs)

    def load_state(original: Any, state: Any) -> None:
        original(state)
        if sizes and getattr(state, "train_batch_size", None):
            state.train_batch_size = min(state.train_batch_size, *sizes)

    probe.patch_method("transformers.trainer", "Trainer", "train", train)
    probe.patch_method("transformers.trainer_callback", "TrainerState", "__post_init__", load_state)


class Check:
    """Compares the run with what its new options promise, and with the attempt that ran out of memory."""

    def __init__(self, probe: Probe) -> None:
        self.probe, self.factor = probe, probe.remedies["micro_batch"]
        self.patches = Patches()  # needed only until it is confirmed
        self.inputs: set[int] = set()  # the lengths of what the model was called on
        self.schedulers: weakref.WeakKeyDictionary[Any, int | None] = weakref.WeakKeyDictionary()
        self.passes_over: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self.was_cleared = False  # gradients were, since the latest backward pass
        self._loaded: set[int] = set()  # the lengths in a loader's latest batch
        self._latest: Any = None  # weakly, the iterator that gave it
        self._training: Any = None  # likewise, the one that feeds the backward passes
        self._is_at_end_of_pass = False
        self._batches: list[set[int]] = []  # for each backward pass of this step
        self._is_shared = True  # each loss so far was that batch's share of the step's
        self._steps = 0
        self._passes = 0  # in each step, once that is confirmed
        self._integers: dict[str, int] = {}  # the script's variables at the step before
        self._before = learning_rates.read_earlier(probe)
        self._rates_then: list[list[float]] = []  # the rates around the step at which the memory ran out

    def fetched(self, iterator: Any, batch: Any) -> None:
        self._latest = weakref.ref(iterator)
        self.passes_over[iterator] = False
        with suppress(TypeError):
            self.passes_over[iterator] = iterator._num_yielded == len(iterator)
        if self._training and self._training() is iterator:
            self._is_at_end_of_pass = self.passes_over[iterator]
        if not self._passes:
            self._loaded = _lengths(batch)

    def before_backward(self, losses: Any, weight: float) -> None:
        if self._latest:
            is_new_pass = getattr(self._latest(), "_num_yielded", 0) == 1 and self._is_at_end_of_pass
            if is_new_pass and self.probe.steps.progress[1] > 1:
                self._doubt("an epoch's last ones have no update of their own, so it may make fewer updates")
            self._training, self._latest = self._latest, None
            self._is_at_end_of_pass = self.passes_over.get(self._training(), self._is_at_end_of_pass)
        self._note_rates()
        if self._passes or not self.patches.active:
            return
        if self.was_cleared and self._batches and batch_options.change():
            self._refuse("the script clears the gradients between the backward passes of a step")
        self.was_cleared = False
        self._batches.append(self._loaded or self.inputs)
        self._loaded, self.inputs = set(), set()
        # A library that knows the run's length, or that weighs the losses itself, also does the accumulation.
        if (change := batch_options.change()) and weight == 1 and not self.probe.beat.total:
            shares = {change[2], change[2] / self.probe.world}
            self._is_shared &= all(_is_share(loss, shares, change[1]) for loss in tensors_in(losses))

    def after_update(self) -> None:
        if not self.probe.claimed:
            return
        if not batch_options.change():
            self.probe.unavailable(
                "micro_batch", batch_options.obstacle(self.factor) or batch_options.NO_OPTIONS
            )
            self.patches.undo()
            return
        self._steps += 1
        self._note_rates()
        self._judge_rates()
        if self._steps <= _PATIENCE + 2:
            self._judge_schedulers()
            self._judge_counters()
        if not self._passes:
            self._judge_batches()

    def _judge_batches(self) -> None:
        _, size, count = batch_options.change()
        batches, self._batches, world = self._batches, [], self.probe.world
        # Either option may be meant for all ranks together. But a script that divides its batch by the
        # accumulation looks the same where that equals the number of ranks.
        sizes = {size, size / world} if count != world else {size}
        counts = {count, count / world} if round(count * self.factor) % world == 0 else {count}
        full = sum(bool(sizes & each) for each in batches)
        if len(batches) in counts and full >= max(1, len(batches) - 1):
            self._passes = len(batches)
            self.patches.undo()
            self.probe.applied("micro_batch")
            if not self._is_shared:
                self._doubt(
                    "the loss was not seen to be divided by the accumulation, so gradients may be larger"
                )
        elif self._steps >= _PATIENCE:
            seen = f"batches of {min(batches[0])}" if batches and batches[0] else "batches of an unknown size"
            self._refuse(
                f"with a batch size of {size} and an accumulation of {count}, a step had {len(batches)} "
                f"backward pass{'es' * (len(batches) != 1)} on {seen}"
            )

    def _note_rates(self) -> None:
        if self._before and self.probe.step - self._before.step in (-1, 0):
            self._rates_then.append(learning_rates.current(self.probe))

    def _judge_rates(self) -> None:
        before, now = self._before, learning_rates.Record.now(self.probe)
        if not before or before.factor == self.factor or before.optimizers != now.optimizers:
            return
        ratios = [
            new / old for old, new in zip(before.bases, now.bases) if old and not math.isclose(old, new)
        ]
        step = self.factor / before.factor
        if any(math.isclose(each, step**power) for each in ratios for power in (1, 0.5, -0.5, -1)):
            self._refuse(f"the script then multiplies its learning rate by {ratios[0]:.3g}")
        if self.probe.step < before.step and not ratios:
            return
        fits = (_are_near(rates, before.rates) for rates in self._rates_then)
        if ratios or (self._rates_then and not any(fits)):
            self._doubt(f"the learning rate at step {before.step:,} is not what it was")
        self._before = None
        now.write(self.probe)

    def _judge_schedulers(self) -> None:
        for scheduler, last in list(self.schedulers.items()):
            self.schedulers[scheduler] = now = getattr(scheduler, "last_epoch", 0)
            # With several ranks, accelerate steps a scheduler once for each.
            if last is not None and self._passes > 1 and now - last == self._passes != self.probe.world:
                self._doubt(
                    "the learning rate's schedule advances with each micro-batch, and so may run faster"
                )

    def _judge_counters(self) -> None:
        """A count of micro-batches that comes from a checkpoint is in the old ones."""
        stage, before, self._integers = self.probe.stages.current, self._integers, call_stack.integers()
        if not (stage and stage.start.step and self._passes):
            return
        loaded = stage.start.step * self._passes * self.factor
        for name, value in self._integers.items():
            is_old = loaded - (value - self._steps * self._passes) in (0, 1) and stage.start.step > 2
            if is_old and value - before.get(name, value) == self._passes:
                variable = name.partition(":")[2]
                self._doubt(f"the script's {variable} goes on from a count of the larger ones")

    def judge_length(self) -> None:
        """A loop that counts micro-batches up to a fixed number now makes fewer updates."""
        probe, numbers = self.probe, batch_options.lengths
        if not self._passes or probe.beat.total or probe.signalled:
            return
        if any(probe.step - number in (0, 1) for number in numbers.values()):
            return
        counted = [name for name, number in numbers.items() if number // self._passes == probe.step]
        training = self._training and self._training()
        if counted:
            self._doubt(f"the script made fewer updates, if its {counted[0]} counts micro-batches")
        elif not (self.passes_over.get(training, False) if training else self._is_at_end_of_pass):
            self._doubt("the script made fewer updates, if it counts its steps in micro-batches")

    def _doubt(self, text: str) -> None:
        self.probe.doubt(f"With smaller micro-batches, {text}.")

    def _refuse(self, reason: str) -> NoReturn:
        self.probe.unavailable("micro_batch", reason)
        with self.probe.guard("looking for repeated blocks"):  # the ladder is searched anew
            out_of_memory.rule_out_recompute(self.probe, out_of_memory.models_in([]))
        self.probe.halt(f"smaller micro-batches would change the experiment: {reason}")


def _lengths(batch: Any) -> set[int]:
    """The first dimensions of a batch's tensors, one of which counts its samples."""
    if hasattr(batch, "keys") and not isinstance(batch, dict):  # a tokenizer's output
        batch = dict(batch)
    return {tensor.size(0) for tensor in tensors_in(batch) if tensor.dim()}


def _are_near(rates: list[float], others: list[float]) -> bool:
    return all(math.isclose(one, other, rel_tol=_RATE_ERROR) for one, other in zip(rates, others))


def _is_share(loss: Any, passes: set[float], size: int) -> bool:
    """Whether the last operations on a loss make it a sum, or a mean over all the batches of a step."""
    node, divisors = loss.grad_fn, []
    while node and type(node).__name__.startswith(_ARITHMETIC):
        name = type(node).__name__
        other: Any = getattr(node, "_saved_other", None) if name.startswith(("Div", "Mul")) else None
        if hasattr(other, "numel"):
            other = Reading(other.detach()).value() if other.numel() == 1 else None
        if other and (name.startswith("Div") or other < 1):
            divisors.append(other if name.startswith("Div") else 1 / other)
        node = next((each for each, _ in node.next_functions if each), None)
    if type(node).__name__.startswith("Sum") or getattr(node, "_saved_reduction", None) == _SUM:
        if not divisors or any(math.isclose(each, size * count) for each in divisors for count in passes):
            return True
        if len(divisors) == 1:
            return False
    return any(math.isclose(each, count, rel_tol=1e-6) for each in divisors for count in passes)
