"""Remembers the last exception that the script caught and logged, or that ended one of its threads."""

from __future__ import annotations

import sys
import threading
import traceback
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from ..shared.paths import is_installed
from .patching import around

if TYPE_CHECKING:
    from .core import Probe


class Error(NamedTuple):
    text: str
    step: int
    broke_training: bool  # rather than something optional, such as a plot


class CaughtErrors:
    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self._error: Error | None = None
        self._then = (0, 0)  # the steps and the ticks so far

    def install(self) -> None:
        def formatting(original: Any, *args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            if args[2:] and "_seen" not in kwargs:  # which is passed for the causes of an exception
                self._note(args[2], has_traceback=True)

        def thread_failed(original: Any, report: Any) -> None:
            self._note(report.exc_value, has_traceback=True, in_thread=True)
            original(report)

        # `logging`, `print_exc` and `format_exc` all come this way.
        around(traceback.TracebackException, "__init__", formatting)
        around(threading, "excepthook", thread_failed)

    def watch_output(self) -> None:
        """Many scripts answer an error with `print(error)` and no more."""

        def write(original: Any, *args: Any, **kwargs: Any) -> Any:
            self.note_handled()
            return original(*args, **kwargs)

        for stream in (sys.stdout, sys.stderr):
            with suppress(AttributeError):  # a stream of the script's own need not allow it
                around(stream, "write", write)

    def note_handled(self) -> None:
        """The script prints or exits. It may be doing so in the handler of an error."""
        if (error := sys.exc_info()[1]) is not None:
            self._note(error, has_traceback=False)

    def unresolved(self) -> Error | None:
        """That exception, unless the script has gone on working since."""
        steps, ticks = self._then
        has_gone_on = self.probe.steps.count > steps or (not steps and self.probe.beat.ticks > ticks)
        return None if has_gone_on else self._error

    def _note(self, error: Any, has_traceback: bool, in_thread: bool = False) -> None:
        probe = self.probe
        with probe.guard("recording an exception"):
            if not isinstance(error, Exception) or error.__traceback__ is None:
                return
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            own = [frame for frame in frames if not is_installed(frame.f_code.co_filename)]
            broke_training = self._broke_training(error, frames[1:])
            if in_thread:
                matters = probe.thread in (None, threading.get_ident()) and bool(own)
            elif has_traceback:  # libraries catch and log a lot, and scripts probe for optional modules
                matters = own[:1] == frames[:1] and (
                    probe.steps.count > 0 or not isinstance(error, ImportError)
                )
            else:
                matters = own[:1] == frames[:1] and broke_training and probe.thread == threading.get_ident()
            if matters:
                first_line = str(error).strip().partition("\n")[0][:200]
                self._error = Error(f"{type(error).__name__}: {first_line}", probe.step, broke_training)
                self._then = probe.steps.count, probe.beat.ticks

    def _broke_training(self, error: Exception, ended: list[Any]) -> bool:
        """Torch's errors are RuntimeErrors. A script's own kinds, like StopIteration, end loops by design."""
        if type(error).__module__.partition(".")[0] not in ("builtins", "torch"):
            return False
        training = self.probe.watch.trainings.latest
        has_ended = training and any(frame.f_code in training.functions for frame in ended)
        return isinstance(error, RuntimeError) or bool(has_ended and not isinstance(error, StopIteration))
