"""Records the signals that a script handles itself, after which it may exit 0 without having finished."""

from __future__ import annotations

import _signal  # what `signal.signal` calls, however the script has imported that
import signal
from contextlib import suppress
from typing import Any

from ..shared.events import SignalHandled
from .core import Probe
from .patching import around

_WATCHED = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)


def install(probe: Probe) -> None:
    class Recording:
        def __init__(self, handler: Any) -> None:
            self.handler = handler

        def __call__(self, number: int, frame: Any) -> Any:
            probe.signalled = True
            if probe.claimed:
                probe.emit(SignalHandled(number, probe.step))
            with probe.muting(False):  # the handler may save a checkpoint in the middle of another save
                return self.handler(number, frame)

    def own(handler: Any) -> Any:
        """Scripts compare, chain and restore handlers, so they get back what they gave."""
        return handler.handler if isinstance(handler, Recording) else handler

    def set_handler(original: Any, number: int, handler: Any) -> Any:
        return own(
            original(number, Recording(handler) if number in _WATCHED and callable(handler) else handler)
        )

    def watch_existing() -> None:
        for number in _WATCHED:
            handler = signal.getsignal(number)
            if callable(handler):
                with suppress(ValueError):  # only the main thread may
                    signal.signal(number, handler)

    around(_signal, "signal", set_handler)
    around(_signal, "getsignal", lambda original, number: own(original(number)))
    probe.on("claim", watch_existing)
