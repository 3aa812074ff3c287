"""Finds torchrun's routine messages, and the traceback of a rank that has failed, in the text of a log.

What is not recognised in full is no block, and so is shown.
"""

import re
from typing import NamedTuple

from launcher.shared.events import ExceptionRaised

RANK_PREFIX = re.compile(r"^\[rank\d+\]: ?", re.MULTILINE)

_HEADER = rb"Traceback \(most recent call last\):\n"
# How torch's log records begin: from 2.3 on, in 2.1 and 2.2, in 2.0, and from a logger with no handler.
_RECORD = rb"(?:[WE]\d{4} [\d:.]+ \d+ \S+\] |\[[\d :,-]{23}\] [\w.]+: \[[A-Z]+\] |(?:WARNING|ERROR):[\w.]+:|)"
_STARS = _RECORD + rb"\*{41}\n"
_CHILD_FAILED = rb"torch\.distributed\.elastic\.multiprocessing\.errors\.ChildFailedError"
_SIGNALLED = (
    rb"torch\.distributed\.elastic\.multiprocessing\.api\.SignalException: Process \d+ got signal: \d+\n"
)
_CHAINED = rb"\nDuring handling of the above exception, another exception occurred:\n\n"
_FRAMES = _HEADER + rb"(?: .*\n)*"
_TORCHRUN = re.compile(
    b"|".join(
        rb"^" + pattern
        for pattern in (
            _RECORD + rb"\n" + _STARS + _RECORD + rb"Setting OMP_NUM_THREADS environment .*\n" + _STARS,
            _RECORD + rb"Sending process \d+ closing signal SIG\w+\n",
            _RECORD + rb"Received (?:\d+|Signals\.SIG\w+) death signal, shutting down workers\n",
            _RECORD + rb"failed \(exitcode: -?\d+\) local_rank: \d+ \(pid: \d+\) of binary: .*\n",
            rb"(?P<table>" + _FRAMES + _CHILD_FAILED + rb": ?\n=+\n(?:.*\n)*?=+\n)",
            rb"(?P<signal>" + _FRAMES + _SIGNALLED + rb"(?:" + _CHAINED + rb")?)",
            rb"(?P<unfinished>" + _FRAMES + rb"(?:" + _CHILD_FAILED + rb"|.*\Z))",
        )
    ),
    re.MULTILINE,
)
_TORCHRUN_WORDS = (b"Traceback (", b"OMP_NUM_THREADS", b"ing signal", b"death signal", b"(exitcode")

# Hydra prints a traceback between two lines of its own. A SyntaxError in the script has no header.
_HYDRA_BEFORE, _HYDRA_AFTER = (
    "Error executing job with overrides: ",
    "Set the environment variable HYDRA_FULL",
)
_TRACEBACK = re.compile(
    rb"(?:\[rank\d+\]: )?(?:(?:  \+ Exception Group )?" + _HEADER + rb'|  File "[^"\n]*", line \d+\n)|'
    + _HYDRA_BEFORE.encode()
)  # fmt: skip
_TRACEBACK_WORDS = (b"Traceback (", b'  File "', _HYDRA_BEFORE.encode())
_LINE = re.compile(rb".*\n")


class Block(NamedTuple):
    """A stretch of a log that is not the trainer's ordinary output."""

    start: int
    end: int | None  # None: it is too early to tell whether this is a block
    reports_failure: bool = True


def may_begin_one(data: bytes, of_rank: bool) -> bool:
    """A quick test that spares nearly all output the patterns."""
    return any(word in data for word in (_TRACEBACK_WORDS if of_rank else _TORCHRUN_WORDS))


def from_torchrun(text: bytes) -> Block | None:
    """The first of torchrun's banner, its notes on ending the ranks, and its report that they failed."""
    if not (found := _TORCHRUN.search(text)):
        return None
    return Block(found.start(), None if found["unfinished"] else found.end(), bool(found.lastgroup))


def from_rank(text: bytes, error: ExceptionRaised | None) -> Block | None:
    """The traceback of `error`, which the probe saw end the rank. One that the script caught is no block."""
    first = found = _TRACEBACK.search(text)
    while found and error:
        end, read_to = _end_of_traceback(text, found.start(), error)
        if end:
            return Block(found.start(), end)
        found = _TRACEBACK.search(text, max(read_to, found.end()))
    return Block(first.start(), None) if first else None


def _end_of_traceback(text: bytes, at: int, error: ExceptionRaised) -> tuple[int | None, int]:
    """Where the error's last line ends, if the lines from `at` lead to it, and how far they were read.

    Only the error's own text can tell a message of several lines from the output that follows it.
    """
    own = error.traceback.rstrip().split("\n")
    known, end = set(own), None
    while found := _LINE.match(text, at):
        line = RANK_PREFIX.sub("", found[0][:-1].decode(errors="replace"))
        # The interpreter may add a "Did you mean" to the last line.
        if line.startswith(own[-1]) or (end and line.startswith(_HYDRA_AFTER)):
            end = found.end()
        elif line and line not in known and not line.startswith((" ", "Traceback (", _HYDRA_BEFORE)):
            break
        at = found.end()
    return end, at
