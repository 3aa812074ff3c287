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
    """An exception that the script caught, and the step at which that happened."""

    text: str
    step: int
    broke_training: bool  # rather than something optional, such as a plot


class CaughtErrors:
    """Watches for caught exceptions, because a script may log a failure and then exit with status 0."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self._error: Error | None = None
        self._then = (0, 0)  # the step count and the heartbeat's ticks when it was caught

    def install(self) -> None:
        def formatting(original: Any, *args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            if args[2:] and "_seen" not in kwargs:  # `_seen` is passed for an exception's causes
                self._note(args[2], has_traceback=True)

        def thread_failed(original: Any, report: Any) -> None:
            self._note(report.exc_value, has_traceback=True, in_thread=True)
            original(report)

        # `logging`, `print_exc` and `format_exc` all construct a TracebackException.
        around(traceback.TracebackException, "__init__", formatting)
        around(threading, "excepthook", thread_failed)

    def watch_output(self) -> None:
        """Look for an exception whenever the script prints: many answer one with only `print(error)`."""

        def write(original: Any, *args: Any, **kwargs: Any) -> Any:
            self.note_handled()
            return original(*args, **kwargs)

        for stream in (sys.stdout, sys.stderr):
            with suppress(AttributeError):  # a stream that the script has installed may refuse the patch
                around(stream, "write", write)

    def note_handled(self) -> None:
        """Note the exception being handled, if any. Called when the script prints or exits."""
        if (error := sys.exc_info()[1]) is not None:
            self._note(error, has_traceback=False)

    def unresolved(self) -> Error | None:
        """The last caught exception, unless the script has gone on working since."""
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
        """Whether the error is one of torch's RuntimeErrors, or has unwound the function that trains.

        `ended` holds the frames that it unwound. StopIteration and the script's own exception classes do not
        count, as they end loops by design.
        """
        if type(error).__module__.partition(".")[0] not in ("builtins", "torch"):
            return False
        training = self.probe.watch.trainings.latest
        has_ended = training and any(frame.f_code in training.functions for frame in ended)
        return isinstance(error, RuntimeError) or bool(has_ended and not isinstance(error, StopIteration))
