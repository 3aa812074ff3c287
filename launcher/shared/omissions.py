"""What the remedies leave out of a training, updates and samples, and how much of either they may.

Ledgers store these classes, so their fields cannot be renamed.
"""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .fileio import write_atomically

FILE_NAME = "omitted.json"  # in an attempt's folder
MOST_IN_A_ROW = 5  # dropped updates


def most_dropped(step: int) -> int:
    """How many of a stage's updates may have been dropped by this step."""
    return 10 + step // 100


def most_skipped(size: int) -> int:
    """How many samples of a data set may be skipped: 1%, from 10 to 100, and no more than a tenth."""
    return min(100, max(10, size // 100), max(1, size // 10))


@dataclass(frozen=True)
class DroppedUpdate:
    """A step whose update was not made."""

    stage: int
    step: int


@dataclass(frozen=True)
class Sample:
    """A sample that cannot be read. Two are equal if they are the same one, wherever it was met."""

    dataset: str  # the class that holds it, inside any Subset and ConcatDataset
    index: int | str  # in that data set; a key that is no number is spelt out
    file: str | None = None
    error: str = field(default="", compare=False)
    loader_index: int | str | None = field(default=None, compare=False)  # as the sampler gave it
    stage: int = field(default=1, compare=False)
    step: int = field(default=0, compare=False)  # the step that was to come

    def __str__(self) -> str:
        return f"sample {self.index} of {self.dataset}" + (f" ({self.file})" if self.file else "")


def write(folder: Path, updates: list[DroppedUpdate], samples: list[Sample]) -> None:
    """Tell an attempt's ranks what earlier attempts have left out, as that counts against the caps."""
    if updates or samples:
        lists = [list(map(asdict, updates)), list(map(asdict, samples))]
        write_atomically(folder / FILE_NAME, json.dumps(lists).encode())


def read(folder: Path) -> tuple[list[DroppedUpdate], list[Sample]]:
    with suppress(FileNotFoundError):
        updates, samples = json.loads((folder / FILE_NAME).read_bytes())
        return [DroppedUpdate(**each) for each in updates], [Sample(**each) for each in samples]
    return [], []
