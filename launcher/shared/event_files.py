"""The framing of TensorBoard's event files: a length, a checksum, an `Event` message and another checksum."""

from __future__ import annotations

import mmap
import struct
from contextlib import contextmanager
from typing import Any, Iterator

_LENGTH = struct.Struct("<Q")
HEADER, FOOTER = 12, 4  # bytes before and after each message


def is_event_file(name: str) -> bool:
    """TensorBoard's own test."""
    return "tfevents" in name


@contextmanager
def mapped(path: str) -> Iterator[Any]:
    """The bytes of a file that may be too large to read."""
    with open(path, "rb") as file:
        if not file.seek(0, 2):
            yield b""
            return
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            yield data


def messages(data: Any) -> Iterator[tuple[int, int]]:
    """Where each message begins and ends, up to one that is torn or that a crash has left as zeros."""
    start, size = HEADER, len(data)
    while start <= size:
        end = start + _LENGTH.unpack_from(data, start - HEADER)[0]
        if end == start or end + FOOTER > size:
            return
        yield start, end
        start = end + FOOTER + HEADER
