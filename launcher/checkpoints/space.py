"""How much room the spare copies take."""

from __future__ import annotations

from contextlib import suppress

from ..layout import RunFolder


def spare_bytes(folder: RunFolder) -> int:
    total = 0
    for path in folder.kept.glob("spare/step-*"):
        with suppress(OSError):
            total += path.stat().st_size
    return total
