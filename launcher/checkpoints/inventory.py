"""The summary of earlier attempts that the supervisor gives the ranks, so that they can verify a restart."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

from .files import Stamp
from .journal import Holds


class KnownGeneration(NamedTuple):
    """A generation that an earlier attempt saved."""

    stage: int
    step: int
    fingerprints: list[list[int]]
    counters: dict[str, int]
    doubtful: bool = False
    abandoned: bool = False
    finished: bool = False  # its stage is over
    healthy: bool = True


class KnownFile(NamedTuple):
    """A file of such a generation."""

    generation: str
    stamps: list[Stamp]
    holds: Holds | None


class KnownStage(NamedTuple):
    """A stage that an earlier attempt trained, with the traits by which it is recognised."""

    number: int
    step: int  # the step that it began at
    traits: list[list[int]]  # as `Start.traits`, of every rank
    integers: dict[str, int]
    counters: dict[str, int]


class Inventory(NamedTuple):
    """The content of an attempt's `checkpoints.json`. Its tuples are stored as lists, by position."""

    generations: dict[str, KnownGeneration] = {}  # the oldest first
    files: dict[str, KnownFile] = {}
    stages: list[KnownStage] = []
    expected: str | None = None  # the generation that the attempt should resume from
    handed: str | None = None  # the path that fills `{checkpoint}`
    alternative: bool = False  # there is another path to try
    epoch_end: bool = False  # there is a checkpoint from between two epochs
    foreign: list[str] = []  # the run's paths that someone else has written since

    @classmethod
    def read(cls, file: Path) -> Inventory:
        try:
            generations, files, stages, *rest = json.loads(file.read_bytes())
        except OSError:
            return cls()
        return cls(
            {id_: KnownGeneration(*known) for id_, known in generations.items()},
            {
                path: KnownFile(generation, [Stamp(*stamp) for stamp in stamps], holds and Holds(*holds))
                for path, (generation, stamps, holds) in files.items()
            },
            [KnownStage(*stage) for stage in stages],
            *rest,
        )
