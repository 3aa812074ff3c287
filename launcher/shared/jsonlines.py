"""Append-only files of JSON lines that survive a writer's death in the middle of a line."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any


def append(path: Path, line: bytes, sync: bool = False) -> None:
    """Add one encoded line. Raises OSError, on a full disk for one; calling again is then safe."""
    descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
    try:
        size = os.fstat(descriptor).st_size
        torn = size > 0 and os.pread(descriptor, 1, size - 1) != b"\n"
        data = b"\n" * torn + line + b"\n"
        # A line that lacks only its line break is whole: writing it again would double it.
        while len(data) > 1:
            data = data[os.write(descriptor, data) :]
        if sync:
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def parse(data: bytes) -> list[dict[str, Any]]:
    """The whole objects in `data`, without the torn ones."""
    objects = []
    for line in data.splitlines():
        try:
            value = json.loads(line)
        except ValueError:
            continue
        if isinstance(value, dict):
            objects.append(value)
    return objects


def read(path: Path) -> list[dict[str, Any]]:
    try:
        return parse(path.read_bytes())
    except FileNotFoundError:
        return []


def read_on(path: Path, offset: int) -> tuple[list[dict[str, Any]], int]:
    """The objects from `offset` on, and the offset for the next call. An unfinished line is left for then."""
    with path.open("rb") as file:
        file.seek(offset)
        data, ending, _ = file.read().rpartition(b"\n")
    return parse(data), offset + len(data) + len(ending)
