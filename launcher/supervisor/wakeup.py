"""Wakes the supervisor's loop, from a thread or from a signal handler."""

import os
import select
import signal
import threading
from contextlib import suppress
from types import FrameType


class Wakeup:
    """Like `threading.Event`, but safe to set in a signal handler. It also collects signals."""

    # A pipe, because a handler that takes a lock can deadlock with the code that it interrupts.
    def __init__(self) -> None:
        self._read, self._write = os.pipe()
        os.set_blocking(self._write, False)
        self.signals: list[int] = []

    def __del__(self) -> None:
        os.close(self._read)
        os.close(self._write)

    def set(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._write, b".")

    def wait(self, seconds: float) -> None:
        if select.select([self._read], [], [], max(0.0, seconds))[0]:
            os.read(self._read, 4096)

    def listen(self, *numbers: int) -> None:
        """Collect these signals in `signals`. SIGHUP stays ignored under nohup."""
        if threading.current_thread() is not threading.main_thread():  # which alone may have handlers
            return
        for number in numbers:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._note)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.signals.append(number)
        self.set()
