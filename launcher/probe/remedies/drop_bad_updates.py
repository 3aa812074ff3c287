"""The remedy `drop_bad_updates`: an update whose gradients are not finite is not made.

Past the caps, or where the weights are at fault, the update is let through. The NaN watch then acts as it
would have without the remedy.
"""

from __future__ import annotations

from typing import Any, Callable

from ...shared import omissions
from ...shared.events import ProbeWarning, UpdateDropped
from ...shared.omissions import DroppedUpdate
from ..core import Probe
from ..divergence.bad_batch import blame, have_exploded
from ..model import fingerprints
from ..model.gradients import Shards, gradients, have_finite_values
from ..model.statistics import RunningStatistics
from ..model.tensors import are_finite, capturing

NAME = "drop_bad_updates"


def install(torch: Any, probe: Probe) -> None:
    probe.steps.dropper = Dropper(torch, probe)


class _Abandoned(BaseException):
    """Leaves an optimizer's `step` from its closure, before it has changed anything."""


class Dropper:
    """Checks the gradients before each update. `Steps` calls it."""

    def __init__(self, torch: Any, probe: Probe) -> None:
        self.probe = probe
        self._shards, self._statistics = Shards(), RunningStatistics(torch)
        self._earlier = omissions.read(probe.folder.path)[0]
        self._dropped: set[DroppedUpdate] = set()
        self._under_way: set[int] = set()  # the optimizers that are in their `step`
        self._has_stepped = False
        self._is_tainted = False  # a batch was dropped, and no backward pass has followed yet
        fsdp = "torch.distributed.fsdp", "FullyShardedDataParallel"
        probe.patch_method(*fsdp, "__init__", self._shards.note_wrapper)
        probe.on("backward", self._clear_remains)
        probe.on("end", self._doubt_ending)

    def step(self, number: int, original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run an optimizer's step, unless its gradients are bad."""
        # With `found_inf`, a loss scaler has told a fused optimizer whether to skip.
        if id(optimizer) in self._under_way or hasattr(optimizer, "found_inf"):
            return original(optimizer, *args, **kwargs)
        closure = args[0] if args else kwargs.get("closure")
        losses: list[Any] = []

        def checked(closure: Callable[[], Any]) -> Callable[[], Any]:
            def call() -> Any:
                losses.append(closure())
                # Later calls are a line search's, which has moved the weights and expects bad points.
                if len(losses) == 1 and self.drops(number, optimizer):
                    raise _Abandoned
                return losses[-1]

            return call

        if not callable(closure):
            if self.drops(number, optimizer):
                return None
        elif args:
            args = (checked(closure), *args[1:])
        else:
            kwargs["closure"] = checked(closure)
        self._under_way.add(id(optimizer))
        try:
            return original(optimizer, *args, **kwargs)
        except _Abandoned:
            return losses[0]
        finally:
            self._under_way.discard(id(optimizer))

    def drops(self, number: int, optimizer: Any) -> bool:
        """Decide on one update, and if it is dropped, remove what its batch has left behind."""
        probe = self.probe
        with probe.guard("checking the gradients"):
            if NAME in probe.unsupported or capturing():
                probe.unavailable(NAME, probe.unsupported.get(NAME, "the update is part of a CUDA graph"))
                return False
            self._count_earlier(number)
            parameters = fingerprints.parameters(optimizer)
            own = gradients(parameters)
            if not self._shards.agree(optimizer, parameters, not have_finite_values(own)):
                return False
            if self._shards.agree(optimizer, parameters, not self._may_drop(number)):
                return False
            for gradient in own:
                gradient.zero_()
            self._statistics.restore()
            probe.losses.drop_under_way()
            self._is_tainted, probe.steps.routine = True, None  # the fast path announces no backward pass
            self._record(number, by_scaler=False)
            return True
        return False

    def after_update(self, number: int, optimizer: Any) -> None:
        """Keep the running statistics; or mend them, if a loss scaler has skipped the batch that hit them."""
        with self.probe.guard("keeping the running statistics"):
            if capturing() or self._statistics.keep() or not self.probe.watch.skips.scaler:
                return
            self._count_earlier(number)
            if not are_finite(gradients(fingerprints.parameters(optimizer))) and self._may_drop(number):
                self._statistics.restore()
                self._record(number, by_scaler=True)

    def _at(self, number: int) -> DroppedUpdate:
        stage = self.probe.stages.current
        return DroppedUpdate(stage.start.stage if stage else 1, number)

    def _count_earlier(self, number: int) -> None:
        """Take over the earlier attempts' drops that lie behind the step from which this one trains."""
        if not (self._has_stepped or self.probe.steps.are_replayed):
            self._has_stepped, now = True, self._at(number)
            self._dropped.update(e for e in self._earlier if e.stage == now.stage and e.step < number)

    def _row(self, number: int) -> int:
        """How many updates in a row were dropped, up to this one."""
        return next(back for back in range(number + 1) if self._at(number - back) not in self._dropped)

    def _may_drop(self, number: int) -> bool:
        probe, now = self.probe, self._at(number)
        if probe.weights.finite() is False or have_exploded(probe):
            blame(probe, "model")
            return False
        count = sum(each.stage == now.stage and each != now for each in self._dropped)
        if self._row(number - 1) >= omissions.MOST_IN_A_ROW:
            cap = f"{omissions.MOST_IN_A_ROW} in a row"
        elif count >= omissions.most_dropped(number):
            cap = f"{count} in all"
        else:
            return True
        blame(probe, "model")
        probe.emit(ProbeWarning(f"The update of step {number:,} is not dropped: {cap} is the cap."))
        return False

    def _record(self, number: int, by_scaler: bool) -> None:
        probe, now = self.probe, self._at(number)
        if now not in self._dropped and not probe.steps.are_replayed:
            self._dropped.add(now)
            probe.applied(NAME)
            probe.emit(UpdateDropped(now.stage, number, by_scaler))
            probe.emit(
                ProbeWarning(f"The update of step {number:,} is dropped: its gradients are not finite.")
            )

    def _clear_remains(self) -> None:
        """Clear what the batch has left in other optimizers' gradients, as a GAN's generator does."""
        if self._is_tainted and (stage := self.probe.stages.current):
            self._is_tainted = False
            for optimizer in stage.optimizers:
                for gradient in gradients(fingerprints.parameters(optimizer)):
                    if not are_finite([gradient]):
                        gradient.zero_()

    def _doubt_ending(self) -> None:
        if (row := self._row(self.probe.step)) > 1:
            self.probe.doubt(f"The last {row} updates were dropped, so the fault may lie with the model.")

    def hide_from(self, dynamo: Any) -> None:
        dynamo.eval_frame.skip_code(self.step.__code__)
        vars(self)["drops"] = dynamo.disable(self.drops)
