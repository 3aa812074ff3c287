"""Lets a run install its signal handlers inside a program that has its own."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def restoring_handlers() -> Iterator[None]:
    """Put the caller's handlers back afterwards: Ctrl-C must work there again."""
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            if handler is not None and signal.getsignal(number) != handler:
                signal.signal(number, handler)
