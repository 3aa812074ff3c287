"""The remedies that act on an optimizer's step: `lr_scale` and `skip_batches`.

A learning rate is scaled only while `step` runs. Schedulers and checkpoints see the script's own rate, so the
factor survives both and never compounds.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable

if TYPE_CHECKING:
    from ..core import Probe

_Scaled = list  # of (group, its own rate, the scaled rate)


class Rates:
    """Runs an optimizer's step with its learning rates scaled, or skips it."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self._nested: list[_Scaled] = []

    def step(self, number: int, original: Any, optimizer: Any, args: Any, kwargs: Any) -> Any:
        remedies = self.probe.remedies
        if "lr_scale" not in remedies and "skip_batches" not in remedies:
            return original(optimizer, *args, **kwargs)
        closure = args[0] if args else kwargs.get("closure")
        if self.skips(number):
            return closure() if callable(closure) else None
        if "lr_scale" not in remedies:
            return original(optimizer, *args, **kwargs)
        if callable(closure) and args:
            args = (self._unscaled(closure, optimizer), *args[1:])
        elif callable(closure):
            kwargs = {**kwargs, "closure": self._unscaled(closure, optimizer)}
        self.scale(optimizer)
        try:
            return original(optimizer, *args, **kwargs)
        finally:
            self.restore()

    def skips(self, number: int) -> bool:
        with self.probe.guard("skipping batches"):
            first, _, last = self.probe.remedies.get("skip_batches", "1-0").partition("-")
            if int(first) <= number <= int(last):
                self.probe.applied("skip_batches")
                return True
        return False

    def scale(self, optimizer: Any) -> None:
        # An inner optimizer shares the outer one's groups, or has been handed their scaled rates.
        done = {id(rate) for level in self._nested for _, _, rate in level}
        scaled: _Scaled = []
        self._nested.append(scaled)
        with self.probe.guard("scaling the learning rate"):
            for group in optimizer.param_groups:
                rate = group.get("lr")
                if rate is not None and id(rate) not in done:
                    group["lr"] = rate * self.probe.remedies["lr_scale"]
                    scaled.append((group, rate, group["lr"]))
            if scaled:
                self.probe.applied("lr_scale")

    def restore(self) -> None:
        for group, rate, scaled in self._nested.pop():
            if group["lr"] is scaled:  # else the optimizer has chosen a rate itself
                group["lr"] = rate

    def _unscaled(self, closure: Callable[[], Any], optimizer: Any) -> Callable[[], Any]:
        """Wrap a closure so that it sees the script's own rates.

        Lightning runs the whole training step in the closure, and hooks there set the rate.
        """

        def call() -> Any:
            self.restore()
            try:
                return closure()
            finally:
                self.scale(optimizer)

        return call

    def hide_from(self, dynamo: Any) -> None:
        for name in ("skips", "scale", "restore"):
            setattr(self, name, dynamo.disable(getattr(self, name)))
