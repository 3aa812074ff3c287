"""Writes to the supervisor's stdout and stderr: the trainer's output, our messages and a status line."""

import os
import re
import select
import threading
from collections import deque
from contextlib import suppress

STDOUT, STDERR = 1, 2
BACKLOG_BYTES = 4 << 20
PATIENCE = 10.0  # seconds that a reader may stall before output is dropped; the logs still have it
PIECE_BYTES = 1 << 16

# rich's Live owns the cursor and takes whole lines, which would break the trainer's own progress bar.
# So the live line is drawn one row below the trainer's last, wherever the trainer has left the cursor.
# ESC D and ESC M go down and up in the same column; ESC 7 and ESC 8 save and restore the cursor.
_DOWN, _UP = "\x1bD", "\x1bM"
_DRAW = "{down}{up}\x1b7{down}\r{line}\x1b[K\x1b8"
_ERASE = "\x1b7{down}\x1b[2K\x1b8"
_MOVES = re.compile(rb"\n+|\x1b\[(\d{0,2})A")
_ERASES_ABOVE = re.compile(rb"\A(\r\x1b\[2K)(?:\x1b\[1A\x1b\[2K)+")  # how rich redraws several rows
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """Escape control characters, so that text from a log cannot control a terminal or hide in a page."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def is_terminal(descriptor: int) -> bool:
    return os.isatty(descriptor) and os.environ.get("TERM") != "dumb"


def paint(text: str, colour: str | None, descriptor: int) -> str:
    if colour is None or os.environ.get("NO_COLOR") or not is_terminal(descriptor):
        return text
    from rich.style import Style

    return Style.parse(colour).render(text)


def say(text: str, colour: str | None = None) -> None:
    """Print a `[launch]` message on stderr. It never raises, and never blocks while a `Terminal` is open."""
    lines = (f"[launch] {paint(line, colour, STDERR)}\n" for line in visible(text).split("\n"))
    data = "".join(lines).encode()
    if Terminal.current:
        Terminal.current.interject(data)
    else:
        _write(STDERR, data)


def _write(descriptor: int, data: bytes) -> None:
    """Write unbuffered, so that Python has nothing to flush at exit to a closed terminal or pipe."""
    with suppress(OSError):
        while data:
            try:
                data = data[os.write(descriptor, data) :]
            except BlockingIOError:
                select.select([], [descriptor], [])


def rows_below(before: int, data: bytes) -> int:
    """How many rows of output are below the cursor after `data`. tqdm keeps its inner bars there."""
    if b"\x1b[" not in data:
        return max(0, before - data.count(b"\n"))
    for move in _MOVES.finditer(data):
        before = max(0, before - len(move[0])) if move[1] is None else before + int(move[1] or 1)
    return before


class Terminal:
    """Writes output from its own thread, so that a frozen SSH session or full pipe cannot delay a restart."""

    current: "Terminal | None" = None

    def __init__(self) -> None:
        self.live = is_terminal(STDOUT) and is_terminal(STDERR)
        self._shared = False
        with suppress(OSError):
            self._shared = os.path.sameopenfile(STDOUT, STDERR)
        self._changed = threading.Condition()
        self._queue: deque[tuple[int, bytes]] = deque()
        self._backlog = 0
        self._stalled = self._mid_line = self._spoke_last = self._closed = False
        self._below = 0  # see `rows_below`; once all that is queued is written
        self._drawn = 0  # how many rows below the cursor the live line is, if it is on the screen
        self._live_line = ""
        threading.Thread(target=self._drain, name="terminal", daemon=True).start()
        Terminal.current = self

    def output(self, rank: int | None, kind: str, data: bytes) -> None:
        """Pass on what the trainer printed, byte for byte. Waits for a slow reader, but not a stalled one."""
        with self._changed:
            if self._wait_until_below(BACKLOG_BYTES):
                if self._spoke_last and self.live:  # the rows above are our message now
                    data = _ERASES_ABOVE.sub(rb"\1", data)
                self._spoke_last = False
                self._add(STDOUT if kind == "out" else STDERR, data)

    def interject(self, lines: bytes) -> None:
        with self._changed:
            self._add(STDERR, b"\n" * (self._below + 1 if self._below else self._mid_line) + lines)
            self._spoke_last = True

    def show(self, live_line: str) -> None:
        with self._changed:
            if self.live and live_line != self._live_line:
                self._live_line = live_line
                self._add(STDERR, b"")

    def close(self) -> None:
        self.show("")
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            if self._wait_until_below(1):  # otherwise `say` must go on avoiding the stalled stream
                Terminal.current = None

    def _add(self, descriptor: int, data: bytes) -> None:
        if data and (descriptor == STDERR or self._shared):
            self._mid_line = not data.endswith(b"\n")
            self._below = rows_below(self._below, data) if self.live else 0
        for start in range(0, len(data) or 1, PIECE_BYTES):
            piece = data[start : start + PIECE_BYTES]
            self._queue.append((descriptor, piece))
            self._backlog += len(piece) + 1  # an empty piece, which redraws the live line, counts too
        self._changed.notify_all()

    def _wait_until_below(self, limit: int) -> bool:
        while self._backlog >= limit and not self._stalled:
            self._stalled = not self._changed.wait(PATIENCE)
        return self._backlog < limit

    def _drain(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._closed)
                if not self._queue:
                    return
                descriptor, piece = self._queue.popleft()
            if self._drawn:
                _write(STDERR, _ERASE.format(down=_DOWN * self._drawn).encode())
            _write(descriptor, piece)
            with self._changed:
                rows = 0 if self._queue else self._below + 1
            self._drawn = rows if rows and self._draw(rows) else 0
            with self._changed:
                self._backlog -= len(piece) + 1
                self._stalled = False
                self._changed.notify_all()

    def _draw(self, rows: int) -> bool:
        with suppress(OSError):
            if self._live_line and os.tcgetpgrp(STDERR) == os.getpgrp():  # not as a background job
                width, height = os.get_terminal_size(STDERR)
                if rows < (height or 24):
                    line = paint(self._live_line[: (width or 80) - 1], "cyan", STDERR)
                    _write(STDERR, _DRAW.format(down=_DOWN * rows, up=_UP * rows, line=line).encode())
                    return True
        return False
