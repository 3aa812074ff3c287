"""Samples the weights at the same steps on every rank, so that the supervisor can compare the replicas."""

from __future__ import annotations

import sys
import weakref
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ...shared.events import ReplicaSample
from . import fingerprints
from .tensors import capturing

if TYPE_CHECKING:
    from ..core import Probe

_EVERY = 1024  # steps between samples; early on, there is also one at each power of two
_TENSORS = 8


class Replicas:
    """Reports checksums of a few parameters that should be equal on all ranks."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.wrappers: weakref.WeakSet[Any] = weakref.WeakSet()  # the DistributedDataParallel modules
        self.are_shards = False  # a framework gives each rank its own part of the model
        self._final: Any = None
        self._blank: ReplicaSample | None = None  # what the samples of `_parameters` have in common
        self._sampled_step: int | None = None
        self._parameters: list[Any] = []
        self._version = -1
        probe.on("end", lambda: self._final and self._final())

    def before_update(self, optimizer: Any, step: int) -> None:
        """Take a sample if one is due. After an update would be wrong: a script may be about to average."""
        is_due = step > 1 and (not step % _EVERY or not step & (step - 1))
        if is_due and self.probe.world > 1 and step != self._sampled_step and not capturing():
            self._choose(optimizer)
            self._sample(step)

    def after_update(self) -> None:
        if self._parameters:
            self._version = self._parameters[0]._version

    def _choose(self, optimizer: Any) -> None:
        """Choose the parameters to sample, or none if the ranks hold different parts of the model."""
        if self._final:
            self._final.detach()
        self._final = weakref.finalize(optimizer, self._finish)
        self._final.atexit = False
        self._parameters, self._blank, self._sampled_step = [], None, None
        torch, stage = sys.modules["torch"], self.probe.stages.current
        if self.are_shards or not stage or not torch.distributed.is_initialized():
            return
        trained, group = fingerprints.trained(optimizer), None
        for wrapper in self.wrappers:
            named = wrapper.module.named_parameters()
            shared = {id(parameter) for name, parameter in named if name not in wrapper.parameters_to_ignore}
            if own := [parameter for parameter in trained if id(parameter) in shared]:
                # torch 1 cannot list a group's ranks.
                ranks_of = getattr(torch.distributed, "get_process_group_ranks", lambda each: [each.size()])
                trained, group = own, fingerprints.checksum(ranks_of(wrapper.process_group))
                break
        # Shards are flat or of a tensor subclass, and only the last ranks of a pipeline have a loss.
        is_whole = all(type(p) is torch.nn.Parameter for p in trained) and any(p.dim() > 1 for p in trained)
        if group is not None or (is_whole and self.probe.losses.latest):
            self._parameters = _spread(trained)
            shapes = fingerprints.checksum([tuple(parameter.shape) for parameter in trained])
            self._blank = ReplicaSample(stage.start.segment, shapes, group, step=None, weights=[])

    def _sample(self, step: int | None, untouched: bool | None = None) -> None:
        self._sampled_step = step
        if self._blank and (parts := fingerprints.readable(self._parameters)):
            weights = list(map(fingerprints.sample, parts))
            self.probe.emit(replace(self._blank, step=step, weights=weights, untouched=untouched))

    def _finish(self) -> None:
        """Take the last sample, at the end or when the optimizer is collected. The device may have failed."""
        with suppress(Exception):
            if self._parameters and self.probe.claimed and not capturing():
                # One rank may have loaded its best weights for a test.
                self._sample(None, untouched=self._parameters[0]._version == self._version)
        self._parameters = []


def _spread(parameters: list[Any]) -> list[Any]:
    """A few of the parameters, small ones included: ranks that split matrices still share their norms."""
    small = sorted(parameters, key=lambda parameter: parameter.numel())
    return [*parameters[:: -(-len(parameters) // _TENSORS)], *small[:: -(-len(small) // _TENSORS)]]
