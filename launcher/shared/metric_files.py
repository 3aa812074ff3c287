"""The list of the TensorBoard and CSV files that an attempt was seen to write."""

from __future__ import annotations

import json
import os
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from . import jsonlines
from .paths import AttemptFolder, is_under

TABLES = (".csv", ".tsv")
_CHECKED = 256  # bytes


class MetricFile(NamedTuple):
    """One line of the list."""

    path: str
    # A table may be older than the attempt. This was its size, and the `checksum` of what it ended with.
    size: int = 0
    checksum: int = 0
    key: int = 0  # for an event file: the number by which the marks of its steps refer to it
    was: str | None = None  # where it lay before it was moved to a later attempt's folder
    aside: str | None = None  # the name under `kept` of the events that were last cut from its end


def folder(attempt: AttemptFolder) -> Path:
    """The attempt's folder for all that concerns trackers."""
    return attempt.path / "trackers"


def checksum(path: str, size: int) -> int:
    with open(path, "rb") as file:
        file.seek(max(0, size - _CHECKED))
        return zlib.crc32(file.read(min(size, _CHECKED)))


def _run_dir(attempt: AttemptFolder) -> str:
    return os.path.realpath(attempt.path.parents[1])


def add(attempt: AttemptFolder, file: MetricFile) -> None:
    """A path inside the run's folder is stored as a relative one, as that folder may be moved."""
    if is_under(file.path, _run_dir(attempt)):
        file = file._replace(path=os.path.relpath(file.path, _run_dir(attempt)))
    folder(attempt).mkdir(exist_ok=True)
    jsonlines.append(folder(attempt) / "files.jsonl", json.dumps(file._asdict()).encode())


def history(attempt: AttemptFolder) -> list[MetricFile]:
    """Every line. An event file has a further one for each cut and each move."""
    found = []
    with suppress(OSError):
        for line in jsonlines.read(folder(attempt) / "files.jsonl"):
            file = MetricFile(**{name: line[name] for name in MetricFile._fields if name in line})
            found.append(file._replace(path=os.path.join(_run_dir(attempt), file.path)))
    return found


def read(attempt: AttemptFolder) -> list[MetricFile]:
    """Each table as the attempt first found it, and each event file where it lies now."""
    found: dict[int | str, MetricFile] = {}
    for file in history(attempt):
        if file.key or file.path not in found:
            found[file.key or file.path] = file
    return list(found.values())


def is_renumbered(old: str, new: str) -> bool:
    """Whether two paths differ only in one name, which has a version or a time in it."""
    olds, news = old.split(os.sep), new.split(os.sep)
    differing = [name for pair in zip(olds, news) if pair[0] != pair[1] for name in pair]
    is_numbered = all(any(map(str.isdigit, name)) for name in differing)
    return len(olds) == len(news) and len(differing) == 2 and is_numbered
