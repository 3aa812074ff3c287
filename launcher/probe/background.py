"""A rank's background thread, which writes out buffered records and counts forward passes as activity.

A hook on every module call would slow each step. So one is set only when the heartbeat has stood still for a
moment, as in an evaluation without a DataLoader, and the first call removes it again.
"""

from __future__ import annotations

import _thread
import time
from typing import Any

from .core import Probe
from .patching import around, wrapper_codes

_PERIOD = 0.5


def install(torch: Any, probe: Probe) -> None:
    hook = _ForwardHook(torch.nn.Module, probe)

    def run() -> None:
        ticks = -1
        while True:
            time.sleep(_PERIOD)
            with probe.guard("its background work"):
                probe.send()
                probe.stages.flush()
                probe.losses.write()
                probe.announce("pause")
                # Not before the first step: a library that is still being imported may keep a reference to
                # `__call__`, and so to the hook.
                if probe.beat.ticks == ticks and probe.beat.first_step_time:
                    hook.arm()
                ticks = probe.beat.ticks

    def compile_context(original: Any, *args: Any, **kwargs: Any) -> None:
        if not hook.retired:
            # What torch.compile makes of a module must not depend on a timer.
            hook.retire()
            with probe.guard("staying out of torch.compile"):
                for code in wrapper_codes():
                    torch._dynamo.eval_frame.skip_code(code)
            probe.announce("compile")
        original(*args, **kwargs)

    def start() -> None:
        # Not a threading.Thread, which a script that joins or counts its threads would find.
        _thread.start_new_thread(run, ())

    probe.on("claim", start)
    probe.after_import(
        "torch._dynamo.eval_frame",
        lambda module: around(getattr(module, "OptimizeContext", None), "__init__", compile_context),
    )


class _ForwardHook:
    """A one-shot patch of `nn.Module.__call__` that ticks the heartbeat at the next forward pass."""

    def __init__(self, module: Any, probe: Probe) -> None:
        self.retired = False
        self._module = module
        self._plain = plain = module.__call__

        def call(*args: Any, **kwargs: Any) -> Any:
            self._disarm()
            probe.beat.tick()
            return plain(*args, **kwargs)

        self._call = call

    def arm(self) -> None:
        # A tracer may have patched `__call__` itself, and its patch must stay.
        if not self.retired and self._module.__call__ is self._plain:
            self._module.__call__ = self._call
        if self.retired:
            self._disarm()

    def retire(self) -> None:
        self.retired = True
        self._disarm()

    def _disarm(self) -> None:
        if self._module.__call__ is self._call:
            self._module.__call__ = self._plain
