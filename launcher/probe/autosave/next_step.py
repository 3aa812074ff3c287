"""Observes the step after an autosave. Repeating that step is the test of a landing."""

from __future__ import annotations

import math
import threading
from typing import TYPE_CHECKING, Any, NamedTuple

from ...checkpoints.autosaves import Target
from ..model import fingerprints
from ..model.tensors import Reading, local
from .copies import Template

if TYPE_CHECKING:
    from ..core import Probe
    from .loaders import Loaders

_BATCHES = 8  # the last ones count, as an evaluation may come first
# The relative errors that rounding explains, in the loss and in the update.
_ON_CPU, _ON_DEVICE = (1e-4, 0.02), (0.01, 0.3)
_WITH_OTHER_NUMERICS = 0.05
_OTHER_BATCHES = "its loader gives other batches or augmentations from here on"
_ONLY_IN_UPDATE = ("lr_scale", "skip_batches")


class Observed(NamedTuple):
    losses: list[float]  # of the backward passes up to the first update
    batches: list[int]  # checksums
    update: list[float]  # by how much some of the weights have moved
    is_on_cpu: bool
    has_peers: bool
    has_hidden_reader: bool  # a batch came from a worker or a stream, whose random state is out of reach


class Comparison(NamedTuple):
    is_confirmed: bool
    difference: str | None  # None: the step was repeated bit for bit


class NextStep:
    """Watches one step, from the moment of its creation."""

    def __init__(self, probe: Probe, loaders: Loaders) -> None:
        self.probe, self.loaders = probe, loaders
        trained = probe.weights.parameters()
        self._weights = trained[:: len(trained) // 24 + 1]
        self._before = self._sample()
        self._batches: list[int] = []
        self._has_hidden_reader = False
        self._losses: list[Reading] = []
        probe.losses.tap, loaders.listener = self._losses, self._note_batch

    def after_update(self) -> None:
        self.probe.losses.tap = None  # later losses depend on that update

    def end(self) -> Observed:
        self.probe.losses.tap = self.loaders.listener = None
        update = [(after - before).real for before, after in zip(self._before, self._sample())]
        update = [0.0 if math.isinf(old.real) else change for old, change in zip(self._before, update)]
        is_on_cpu = all(weight.device.type == "cpu" for weight in self._weights)
        losses = [each.value() for each in self._losses]
        batches, has_peers = self._batches[-_BATCHES:], self.probe.world > 1
        return Observed(losses, batches, update, is_on_cpu, has_peers, self._has_hidden_reader)

    def _sample(self) -> list[Any]:
        return [value for part in fingerprints.readable(self._weights) for value in fingerprints.values(part)]

    def _note_batch(self, iterator: Any, batch: Any) -> None:
        with self.probe.guard("noting a batch"):
            is_by_thread = threading.get_ident() != self.probe.thread
            self._has_hidden_reader |= bool(iterator._num_workers or iterator._dataset_kind or is_by_thread)
            parts = (local(view) if hasattr(view, "detach") else view for view in Template(batch).views[:8])
            samples = [fingerprints.sample(part) for part in parts if part is not None and part.shape]
            self._batches.append(fingerprints.checksum(samples))


def compare(recorded: Observed, now: Observed, target: Target, is_same_start: bool) -> Comparison:
    """Whether the step after a landing shows the state to be right. Pure."""
    if ascii(recorded[:3]) == ascii(now[:3]):
        return Comparison(True, None)
    if not all(map(math.isfinite, now.update)):
        return Comparison(False, "the weights are not finite after the next step")
    may_differ = (
        now.has_hidden_reader or recorded.has_hidden_reader or not (is_same_start and target.same_command)
    )
    if recorded.batches != now.batches and may_differ:  # as after any resume; nothing else can be compared
        return Comparison(True, _OTHER_BATCHES)
    loss_error, update_error = _ON_CPU if now.is_on_cpu else _ON_DEVICE
    if set(target.remedies) - set(_ONLY_IN_UPDATE):
        loss_error = _WITH_OTHER_NUMERICS
    then, loss = _mean(recorded.losses), _mean(now.losses)
    if abs(loss - then) > loss_error * abs(then) + 1e-7 or (math.isnan(loss) and not math.isnan(then)):
        return Comparison(False, f"the next loss is {loss:.6g}, and was {then:.6g}")
    if target.remedies:
        return Comparison(True, "a new remedy changes the steps from here on")
    if not target.same_command:
        return Comparison(True, "the command or the code has changed")
    is_alike = len(now.update) == len(recorded.update)
    if is_alike and math.dist(now.update, recorded.update) <= update_error * math.hypot(*recorded.update):
        return Comparison(True, "the next step differs by rounding")
    if may_differ and now.has_peers and now.batches:  # another rank's batch has gone into the update
        return Comparison(True, _OTHER_BATCHES)
    return Comparison(False, "the next update is not the one that was recorded")


def _mean(values: list[float]) -> float:
    return sum(values) / len(values) if values else 0.0
