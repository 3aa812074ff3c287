"""`torch.distributed.checkpoint` saves a folder of shards, and renames a marker file into place last."""

from __future__ import annotations

import os

MARKER = ".metadata"


def _is_marker(path: str) -> bool:
    return os.path.basename(path) == MARKER


def is_whole(path: str) -> bool | None:
    return True if _is_marker(path) else None


def folder(path: str) -> str | None:
    return os.path.dirname(path) if _is_marker(path) else None
