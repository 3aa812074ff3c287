"""Remembers the last exception that the script caught and logged, or that ended one of its threads."""

from __future__ import annotations

import threading
import traceback
from typing import TYPE_CHECKING, Any

from ..layout import is_installed
from .patching import around

if TYPE_CHECKING:
    from .state import Probe


class Caught:
    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self._error: dict[str, Any] | None = None
        self._then = (0, 0)  # the steps and the ticks so far

    def install(self) -> None:
        def formatting(original: Any, *args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            if args[2:] and "_seen" not in kwargs:  # which is passed for the causes of an exception
                self._note(args[2], in_thread=False)

        def thread_failed(original: Any, report: Any) -> None:
            self._note(report.exc_value, in_thread=True)
            original(report)

        # `logging`, `print_exc` and `format_exc` all come this way.
        around(traceback.TracebackException, "__init__", formatting)
        around(threading, "excepthook", thread_failed)

    def unanswered(self) -> dict[str, Any] | None:
        """That exception, unless the script has gone on working since."""
        steps, ticks = self._then
        has_gone_on = self.probe.steps.count > steps or (not steps and self.probe.beat.ticks > ticks)
        return None if has_gone_on else self._error

    def _note(self, error: Any, in_thread: bool) -> None:
        probe = self.probe
        with probe.guard("recording an exception"):
            if not isinstance(error, Exception) or error.__traceback__ is None:
                return
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            own = [frame for frame in frames if not is_installed(frame.f_code.co_filename)]
            if in_thread:
                matters = probe.thread in (None, threading.get_ident()) and bool(own)
            else:  # libraries catch and log a lot, and scripts probe for optional modules
                matters = own[:1] == frames[:1] and (
                    probe.steps.count > 0 or not isinstance(error, ImportError)
                )
            if matters:
                first_line = str(error).strip().partition("\n")[0][:200]
                self._error = {"error": f"{type(error).__name__}: {first_line}", "step": probe.step}
                self._then = probe.steps.count, probe.beat.ticks
