"""Notices the script doing what a dry step could neither repeat nor leave out."""

from __future__ import annotations

import sys
from typing import Any, Callable

from .. import call_stack
from .position import is_standard
from .trackers import TRACKERS

_PROCESS, _NETWORK = "it starts other processes", "it uses the network"
_EVENTS = {
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.posix_spawn", "os.spawn", "os.fork"), _PROCESS),
    **dict.fromkeys(("socket.connect", "socket.sendto", "http.client.send", "smtplib.send"), _NETWORK),
    "sqlite3.connect": "it opens a database",
}
_TOOLS = ("torch", "triton", "matplotlib")  # they start compilers and workers, or look for fonts


def watch(report: Callable[[str], None]) -> None:
    """From now on, call `report` with the reason just before each such operation."""

    def hook(event: str, _arguments: Any) -> None:
        if event in _EVENTS and not _is_harmless():
            report(f"{_EVENTS[event]} while it trains")

    sys.addaudithook(hook)


def _is_harmless() -> bool:
    """Whether the operation serves torch, the reading of a batch, or a tracker, which dry steps skip."""
    outside = (frame for frame in call_stack.frames() if not is_standard(frame.f_code.co_filename))
    modules = [str(frame.f_globals.get("__name__")) for frame in outside]
    packages = [module.partition(".")[0] for module in modules]
    is_fetch = any(module.startswith("torch.utils.data") for module in modules)
    return not packages or packages[0] in _TOOLS or is_fetch or not set(packages).isdisjoint(TRACKERS)
