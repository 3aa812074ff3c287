"""Has tqdm and rich draw their bars as on a terminal, when the supervisor shows this process's logs on one.

Only these libraries are told. To the script `isatty()` stays false, so it never takes to asking questions.
"""

from __future__ import annotations

import os
import struct
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from ..shared.terminal_notice import LAYOUT, NAME, TerminalNotice
from ..shared.variables import BEATS_VARIABLE
from . import ranks
from .core import Probe
from .patching import around

# Of a core, for rich's own thread. It redraws a hung rank's bar too, which must not look like work.
REDRAW_SHARE = 0.02


def install(probe: Probe) -> None:
    try:
        display = Display(probe, os.open(os.path.join(os.environ[BEATS_VARIABLE], NAME), os.O_RDONLY))
    except (KeyError, OSError, struct.error):
        return
    probe.after_import("tqdm.std", lambda module: _patch_tqdm(module, display))
    probe.after_import("rich.live", lambda module: _patch_rich(module, display, probe))


class Display:
    """The supervisor's terminal, as this process knows it."""

    def __init__(self, probe: Probe, notice: int) -> None:
        self._descriptor = notice
        self._notice = TerminalNotice(*LAYOUT.unpack(os.pread(notice, LAYOUT.size, 0)))
        kinds = [kind for kind in ("out", "err") if getattr(self._notice, kind)]
        logs = [probe.folder.node(ranks.node(), kind) for kind in kinds]
        logs += [probe.folder.rank(probe.rank, kind) for kind in kinds]
        # Found once, since a bar that is made during a fast-forward has its output back after it.
        self._shown = {number for number in (1, 2) if any(_is_open_on(number, log) for log in logs)}

    def shows(self, file: Any) -> bool:
        try:
            return file.fileno() in self._shown
        except Exception:  # any object with a `write` will do for a bar
            return False

    def size(self) -> tuple[int, int]:
        with suppress(OSError, struct.error):
            self._notice = TerminalNotice(*LAYOUT.unpack(os.pread(self._descriptor, LAYOUT.size, 0)))
        return self._notice.columns, self._notice.lines


def _is_open_on(descriptor: int, path: os.PathLike[str]) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except OSError:
        return False


def _patch_tqdm(module: Any, display: Display) -> None:
    def init(original: Any, bar: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("disable", False) is None and display.shows(kwargs.get("file") or sys.stderr):
            kwargs["disable"] = False
        original(bar, *args, **kwargs)

    def shape_finder(original: Any) -> Any:
        find = original()
        return lambda file: tuple(each - 1 for each in display.size()) if display.shows(file) else find(file)

    around(module.tqdm, "__init__", init)
    around(module, "_screen_shape_wrapper", shape_finder)


def _patch_rich(module: Any, display: Display, probe: Probe) -> None:
    def start(original: Any, live: Any, *args: Any, **kwargs: Any) -> Any:
        with probe.guard("showing a progress bar"):
            # A rank that is killed would leave the terminal on its alternate screen.
            if not live._screen and display.shows(live.console.file):
                _make_terminal(live.console)
        return original(live, *args, **kwargs)

    def refresh(original: Any, live: Any) -> None:
        if type(threading.current_thread()).__name__ != "_RefreshThread" or not _is_ours(live.console):
            original(live)
        elif time.monotonic() >= vars(live).get("_launcher_due", 0.0):
            before = time.thread_time()
            original(live)
            live._launcher_due = time.monotonic() + min(2.0, (time.thread_time() - before) / REDRAW_SHARE)

    def size(console: Any) -> Any:
        found = plain_size.fget(console)
        if not _is_ours(console):
            return found
        columns, lines = display.size()
        return type(found)(console._width or columns, console._height or lines)

    plain_size = module.Console.size
    module.Console.size = plain_size.getter(size)
    around(module.Live, "start", start)
    around(module.Live, "refresh", refresh)


def _is_ours(console: Any) -> bool:
    return "_launcher_shown" in vars(console)


def _make_terminal(console: Any) -> None:
    """Done as a bar starts, since the console may be older than the probe. The user's own choice stands."""
    is_refused = "0" in (os.environ.get("TTY_COMPATIBLE"), os.environ.get("TTY_INTERACTIVE"))
    if console._force_terminal is None and not is_refused:
        console._force_terminal = console.is_interactive = console._launcher_shown = True
        console._color_system = console._color_system or console._detect_color_system()
        console.show_cursor = lambda show=True: False  # a rank that is killed would leave it hidden
