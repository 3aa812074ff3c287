"""The remedy `skip_bad_samples`: another sample of the batch stands in for one that cannot be read.

So every batch keeps its size, and every rank its number of batches. `loaders` hands each failed batch to
`BadSamples`, which without the remedy only reports the sample.
"""

from __future__ import annotations

import sys
import weakref
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from ...shared import jsonlines, omissions
from ...shared.events import ProbeWarning, SampleSkipped, SampleUnreadable
from ...shared.omissions import Sample

if TYPE_CHECKING:
    from ..core import Probe
    from ..samples import Findings

NAME = "skip_bad_samples"
_AHEAD = 2  # batches that a script may fetch before it trains on the first
_NO_TRAINING = "it was not seen to be read for training"


def install(torch: Any, probe: Probe) -> None:
    """Nothing is patched before a batch has failed."""


class _Trial(NamedTuple):
    """A mended batch from a loader that has yet to show that it feeds training."""

    iterator: weakref.ref[Any]
    samples: list[Sample]
    progress: tuple[int, int]  # of the steps, when the batch was handed out


class BadSamples:
    """Decides whether the samples of a failed batch are skipped, and reports them either way."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self._skipped: set[Sample] = set()
        self._trial: _Trial | None = None
        self._hook: Any = None
        probe.on("batch", self._settle)
        probe.on("exit", self._end)

    def may_skip(self, iterator: Any, found: Findings, began: tuple[int, int]) -> bool:
        """`began` is the progress of the steps when the iterator was made."""
        probe, stage = self.probe, self.probe.stages.current
        when = {"stage": stage.start.stage if stage else 1, "step": probe.step + 1}
        samples = [replace(sample, **when) for sample in found.samples]  # type: ignore[arg-type]
        # An adversarial evaluation has backward passes too, but no updates.
        is_known = probe.epochs.feeds_training(iterator) and probe.steps.count > began[0]
        is_possible = probe.steps.progress != began or iterator._num_yielded <= _AHEAD
        is_on, obstacle, is_final = NAME in probe.remedies, None, False
        if not sys.modules["torch"].is_grad_enabled() or not (is_known or is_possible):
            obstacle = _NO_TRAINING
        elif found.is_borrowed and not _draws_from_all(iterator):
            obstacle = "its batch has no other sample to stand in for it"
        elif is_on and found.are_damaged:
            obstacle = self._past_cap(samples, found.size)
            is_final = bool(obstacle)
        if obstacle or not found.batch:
            probe.emit(SampleUnreadable(asdict(samples[0]), found.are_damaged, obstacle, is_final))
            return False
        if is_known:
            self._record(samples)
        else:
            self._begin_trial(iterator, samples)
        return True

    def _past_cap(self, samples: list[Sample], size: int) -> str | None:
        """Count with those of earlier attempts and of the other ranks, as far as they have reported."""
        folder, cap = self.probe.folder.path, omissions.most_skipped(size)
        lines = (line for path in folder.glob("rank-*.events") for line in jsonlines.read(path))
        reported = (Sample(**line["sample"]) for line in lines if line["kind"] == SampleSkipped.kind)
        known = (
            self._skipped if self._skipped.issuperset(samples) else {*omissions.read(folder)[1], *reported}
        )
        every = [*sorted(known - set(samples), key=str), *dict.fromkeys(samples)]
        if known.issuperset(samples) or len(every) <= cap:
            return None
        return f"the cap is {cap}, and these cannot be read: {', '.join(map(str, every))}"

    def _record(self, samples: list[Sample]) -> None:
        for sample in samples:
            self.probe.applied(NAME)
            self.probe.emit(SampleSkipped(asdict(sample)))
            if sample not in self._skipped:
                self._skipped.add(sample)
                self.probe.emit(ProbeWarning(f"Skipping {sample}, which cannot be read: {sample.error}"))

    def _begin_trial(self, iterator: Any, samples: list[Sample]) -> None:
        """Hand out the batch, but raise at the first sign of an evaluation, before it has a result."""
        self._settle()
        waiting = self._trial.samples if self._trial else []
        self._trial = _Trial(weakref.ref(iterator), waiting + samples, self.probe.steps.progress)
        modules = sys.modules["torch"].nn.modules.module
        self._hook = self._hook or modules.register_module_forward_pre_hook(self._before_forward)

    def _before_forward(self, module: Any, _inputs: Any) -> None:
        if any(parameter.requires_grad for parameter in module.parameters()):
            self._unhook()
            is_training = module.training and sys.modules["torch"].is_grad_enabled()
            if self._trial and not (is_training and self._trial.iterator()):
                self._refuse()

    def _unhook(self) -> None:
        if self._hook:
            self._hook.remove()
        self._hook = None

    def _settle(self) -> None:
        if self._trial and self._trial.progress != self.probe.steps.progress:
            samples, self._trial = self._trial.samples, None
            self._unhook()
            self._record(samples)

    def pass_ended(self, iterator: Any) -> None:
        """Raises if no backward pass has followed a mended batch of this pass."""
        self._settle()
        if self._trial and self._trial.iterator() is iterator:
            self._refuse()

    def _refuse(self) -> None:
        assert self._trial
        sample, self._trial = self._trial.samples[0], None
        self._unhook()
        self.probe.emit(SampleUnreadable(asdict(sample), True, _NO_TRAINING, is_final=True))
        raise OSError(f"{sample} cannot be read, and {_NO_TRAINING}: {sample.error}")

    def _end(self) -> None:
        self._settle()
        for sample in self._trial.samples if self._trial else ():
            self.probe.doubt(f"Another sample stood in for {sample}, although {_NO_TRAINING}.")


def _draws_from_all(iterator: Any) -> bool:
    """Whether any sample of the data set is one for training. A sampler may hold some back for validation."""
    data, sampler = sys.modules["torch"].utils.data, iterator._index_sampler
    for name in ("batch_sampler", "sampler"):
        sampler = getattr(sampler, name, sampler)
    is_plain = isinstance(sampler, (data.SequentialSampler, data.RandomSampler, data.DistributedSampler))
    return (
        is_plain and getattr(sampler, "data_source", getattr(sampler, "dataset", None)) is iterator._dataset
    )
