"""Writes a rank's captured state to an autosave's folder, and reads it back.

Nothing is pickled: the graph is JSON, and a storage is its bytes. Each file is named by the hash of its
content. So damage shows when it is read, and what the ranks have alike is written only once.
"""

from __future__ import annotations

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import clocks
from .capture import LARGE, Capture, Node, Storage
from .restore import Graph


class Damaged(Exception):
    """A file of the autosave is missing, or is not as it was written."""


class Store:
    """The folder of one autosave."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.written = 0  # bytes

    def put(self, data: Any) -> str:
        name = hashlib.sha1(data).hexdigest()
        try:
            # Only the owner may read it, as the script's variables may hold anything.
            descriptor = os.open(self.folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        except FileExistsError:
            return name
        with open(descriptor, "wb") as file:
            self.written += file.write(data)
        return name

    def link(self, other: Store, name: str) -> bool:
        """Take over a file of another autosave. False if that has been deleted."""
        with suppress(OSError):
            os.link(other.folder / name, self.folder / name)
        return (self.folder / name).exists()

    def get(self, name: str) -> bytes:
        try:
            data = (self.folder / name).read_bytes()
        except OSError as error:
            raise Damaged(f"a file of the autosave cannot be read: {error.strerror}") from error
        if hashlib.sha1(data).hexdigest() != name:
            raise Damaged("a file of the autosave is not as it was written")
        return data

    def put_state(self, capture: Capture, extra: dict[str, Any]) -> str:
        """Write the capture and `extra`, and return the name by which to get them."""
        self.folder.mkdir(parents=True, exist_ok=True)
        small = bytearray()
        places: list[str | int | None] = []  # a file of its own, or an offset among the small ones
        for storage, memory in zip(capture.storages, capture.memories):
            if not storage.is_stored:
                places.append(None)
            elif storage.size >= LARGE:
                places.append(self.put(memory.read()))
            else:
                places.append(len(small))
                small += memory.read()
        graph = capture.roots, capture.nodes, capture.storages, places, self.put(small), clocks.spans()
        return self.put(json.dumps([graph, extra], separators=(",", ":")).encode())

    def get_state(self, name: str) -> tuple[Graph, dict[str, Any]]:
        (roots, nodes, sizes, places, small_name, spans), extra = json.loads(self.get(name))
        storages, small = [Storage(*each) for each in sizes], self.get(small_name)

        def content(index: int) -> bytes:
            place = places[index]
            return self.get(place) if isinstance(place, str) else small[place : place + storages[index].size]

        return Graph(roots, [Node(*each) for each in nodes], storages, content, spans), extra
