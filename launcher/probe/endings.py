"""Records how a rank's script ends, before anything can hang or abort on the way out."""

from __future__ import annotations

import copy
import json
import math
import os
import sys
import threading
import time
import traceback
from typing import Any

from ..shared import events, jsonlines
from ..shared.paths import is_under
from . import ranks
from .core import Probe
from .patching import around, around_everywhere

# A rank that spends this many seconds in destroy_process_group while an exception propagates has failed,
# whether or not the script would have caught it.
_PATIENCE = 10.0
# Frames from under this folder are left out of the traceback that is made up for a call of `exit`.
_PROBE = os.path.dirname(__file__)


class Endings:
    """Patches each way out of the interpreter, and reports the exception or the clean exit.

    An exception is reported as soon as it is seen, and reported as `fatal` once it is certain that the script
    does not catch it.
    """

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self._seen: events.ExceptionRaised | None = None
        self._seen_as = (0, 0)  # the exception's id, and the heartbeat's ticks when it was seen
        self._exiting = False
        self._destroying_since = math.inf
        self._ended = False

    def install(self) -> None:
        around(sys, "excepthook", self._excepthook)
        around(sys, "exit", self._exit)
        around(os, "_exit", self._hard_exit)
        # Python calls this before it joins threads, which may never end. So does a child of
        # multiprocessing, which runs no atexit handlers.
        around(threading, "_shutdown", self._shutdown)
        self.probe.caught.install()
        self.probe.on("pause", self._check_deadlock)
        self.probe.after_import(
            "multiprocessing.process", lambda module: around(module.BaseProcess, "run", self._run)
        )

    def patch_torch(self, c10d: Any) -> None:
        around_everywhere(c10d, "destroy_process_group", self._destroy)

    def _excepthook(self, original: Any, kind: Any, error: BaseException, frames: Any) -> None:
        if _on_main_thread():  # GUI and plotting libraries also call it, and carry on
            self._note(error, fatal=True)
        original(kind, error, frames)

    def _exit(self, original: Any, code: Any = None) -> None:
        if _on_main_thread():
            self._exiting = code not in (None, 0)
            if self._exiting:
                self._note_exit(code, fatal=False)
            else:
                self.probe.caught.note_handled()
        original(code)

    def _hard_exit(self, original: Any, status: int) -> None:
        try:
            if status == 0:
                self.probe.caught.note_handled()
                self._end()
            else:
                self._note_exit(status, fatal=True)
        finally:
            original(status)

    def _run(self, original: Any, process: Any) -> None:
        try:
            original(process)
        except BaseException as error:
            self._note(error, fatal=True)
            raise

    def _destroy(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        # Under `finally`, the other ranks fail on this call before our traceback is printed.
        if self._note(sys.exc_info()[1], fatal=False):
            self._destroying_since = time.monotonic()
        try:
            return original(*args, **kwargs)
        finally:
            self._destroying_since = math.inf

    def _shutdown(self, original: Any) -> None:
        if self._exiting and self._seen_as[1] == self.probe.beat.ticks:
            self._confirm()
        # Python sets `last_value` even if the script has replaced our excepthook.
        self._note(getattr(sys, "last_value", None), fatal=True)
        original()
        self._end()

    def _check_deadlock(self) -> None:
        if time.monotonic() - self._destroying_since > _PATIENCE:
            self._confirm()

    def _end(self) -> None:
        probe = self.probe
        if self._ended or probe.failed:
            return
        probe.announce("exit")
        with probe.guard("recording its end"):
            probe.stages.finish()
            if (caught := probe.caught.unresolved()) and ranks.is_outermost():
                ranks.claim_if_vacant(probe)
            if caught:
                probe.emit(events.ExceptionCaught(caught.text, caught.step))
            if not probe.claimed:
                self._note_later_script()
        if not probe.claimed:
            return
        self._ended = True
        finite = None
        with probe.guard("checking the weights"):
            probe.watch.end()
            finite = probe.weights.finite()
        probe.announce("end")
        if not probe.signalled:
            with probe.guard("recording its end"):
                probe.stages.leave()
        probe.write_losses()
        probe.emit(
            events.RankExited(probe.step, finite, total=probe.beat.total, trial=probe.watch.is_trial())
        )

    def _note_later_script(self) -> None:
        """Report that a script which did not train has ended well, after an earlier one had this rank.

        If the earlier one failed without having trained, it was a check in a shell script and not the job.
        """
        probe, path = self.probe, self.probe.folder.rank(self.probe.rank, "events")
        if ranks.could_train(probe) and ranks.is_outermost() and path.exists():
            event = events.LaterScript()  # not through `emit`, as this process has claimed no rank
            event.time, event.rank, event.pid = time.time(), probe.rank, os.getpid()
            jsonlines.append(path, json.dumps(events.encode(event)).encode())

    def _note_exit(self, code: Any, fatal: bool) -> None:
        # Hydra and mp.spawn exit from the handler of the exception that matters.
        cause = sys.exc_info()[1]
        self._note(cause if isinstance(cause, Exception) else SystemExit(code), fatal)

    def _note(self, error: BaseException | None, fatal: bool) -> bool:
        """Report an exception that is leaving the script. Returns False if it is no failure of a rank."""
        if isinstance(error, SystemExit):
            if error.code in (None, 0):
                return False
            if self._exiting and self._seen is not None and error.__traceback__ is not None:
                return self._confirm() if fatal else True  # noted in sys.exit, with its cause
        if error is None or self.probe.failed:
            return False
        with self.probe.guard("recording an exception"):
            # A check in a shell script may exit non-zero by design.
            if self.probe.has_unsent_events or (ranks.is_outermost() and not isinstance(error, SystemExit)):
                ranks.claim_if_vacant(self.probe)
            if not self.probe.claimed:
                return False
            new = self._seen_as != (id(error), self.probe.beat.ticks)
            if new:
                self._seen, self._seen_as = _describe(error), (id(error), self.probe.beat.ticks)
            if fatal:
                self._confirm()
            elif new and self._seen is not None:
                self.probe.emit(self._seen)
            if new:
                self.probe.error = error
                self.probe.announce("exception")
                self.probe.error = None  # its frames hold the script's tensors
                self._look_for_nan()
        return True

    def _confirm(self) -> bool:
        """Report the exception that was last seen as fatal."""
        if self._seen is not None and not self.probe.failed:
            self.probe.failed = True
            confirmed = copy.copy(self._seen)  # the original may still be waiting to be written
            confirmed.fatal = True
            self.probe.emit(confirmed)
        return True

    def _look_for_nan(self) -> None:
        """Report whether a non-finite loss or weight came before the exception.

        This comes after the exception's own event, because it waits for the device, which may have failed.
        """
        probe = self.probe
        try:
            probe.losses.read()
            recent = [*probe.losses.latest, *probe.losses.under_way()]
            if not all(map(math.isfinite, recent)) or probe.weights.finite() is False:
                probe.fact("nonfinite_loss")
        except RuntimeError:
            pass  # after a CUDA error, every later call raises it again
        probe.losses.write()


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _describe(error: BaseException) -> events.ExceptionRaised:
    """The event for an exception that is first seen now. It keeps this time when it is confirmed."""
    kind = type(error)
    if error.__traceback__ is None:  # an exit that is yet to be raised
        stack = [frame for frame in traceback.extract_stack() if not _ours(frame.filename)]
        lines = ["Traceback (most recent call last):\n", *traceback.format_list(stack)]
        lines += traceback.format_exception_only(kind, error)
    else:
        lines = traceback.format_exception(kind, error, error.__traceback__)
    name = kind.__name__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"
    event = events.ExceptionRaised(name, str(error), "".join(lines), fatal=False)
    event.time = time.time()
    return event


def _ours(path: str) -> bool:
    return is_under(path, _PROBE)
