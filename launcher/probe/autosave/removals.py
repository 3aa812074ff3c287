"""Notes what a script deletes before its first update. One that clears its output folder loses its files."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..core import Probe


def watch(probe: Probe) -> list[str]:
    """A list that gets each such path."""
    removed: list[str] = []

    def hook(event: str, arguments: Any) -> None:
        is_removal = event in ("shutil.rmtree", "os.remove", "os.rename") and not probe.steps.autosaver
        if is_removal and isinstance(arguments[0], (str, os.PathLike)):
            removed.append(os.path.abspath(arguments[0]))

    sys.addaudithook(hook)
    return removed
