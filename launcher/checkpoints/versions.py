"""A version is one content of one path. The versions that were saved together are a generation."""

from __future__ import annotations

import hashlib
import json
import os
import stat
import zlib
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Callable, Iterable, NamedTuple

_BLOCK = 4096
_BLOCKS = 8
_SECOND = 10**9


class Generation(NamedTuple):
    """Generations sort in the order in which they were saved."""

    attempt: int  # 0: it was there before the run
    step: int
    round: int = 0  # tells apart several saves of one path at one step

    def __str__(self) -> str:
        return f"{self.attempt}.{self.step}.{self.round}"

    @classmethod
    def parse(cls, text: str) -> Generation:
        return cls(*map(int, text.split(".")))


ORIGIN = Generation(0, 0)


class Stamp(NamedTuple):
    """Enough to know a file again without reading all of it. Renames and our copies preserve it."""

    size: int
    digest: int
    mtime: int | None = None  # nanoseconds; None: it was taken from a buffer, before the file existed

    @classmethod
    def sample(cls, size: int, read: Callable[[int, int], bytes], mtime: int | None = None) -> Stamp:
        """`read` takes a length and an offset. The last block of a torch file has all its checksums."""
        last = max(0, size - _BLOCK)
        digest = 0
        for offset in sorted({last * index // _BLOCKS for index in range(_BLOCKS + 1)}):
            digest = zlib.crc32(read(_BLOCK, offset), digest)
        return cls(size, digest, mtime)

    @classmethod
    def of(cls, path: str) -> Stamp | None:
        """None unless a regular file is there."""
        try:
            if not stat.S_ISREG(os.lstat(path).st_mode):
                return None
            descriptor = os.open(path, os.O_RDONLY)
        except (FileNotFoundError, NotADirectoryError):
            return None
        try:
            status = os.fstat(descriptor)
            return cls.sample(status.st_size, lambda *at: os.pread(descriptor, *at), status.st_mtime_ns)
        finally:
            os.close(descriptor)

    def agrees(self, size: int, mtime: int | None) -> bool:
        # A copy may lie on a file system that keeps whole seconds only.
        return size == self.size and (
            self.mtime is None or mtime in (self.mtime, self.mtime - self.mtime % _SECOND)
        )

    def fits(self, found: Stamp | None) -> bool:
        return found is not None and found.digest == self.digest and self.agrees(found.size, found.mtime)


@dataclass(frozen=True)
class Version:
    path: str  # absolute, with no symlink in it
    generation: Generation
    stamp: Stamp | None = None  # None: a claim, which says only that the run began to write there
    time: float = 0.0
    rank: int = 0
    world: int = 1
    weights: bool = False
    optimizer: bool = False
    outline: int = 0  # equal for files that hold the same kinds of things under the same names
    healthy: bool = True
    plain: bool = False  # no tensor file, but a settings file or the like in a checkpoint's folder
    backup: bool = False  # the trainer's own copy of an older generation, such as last.pt.bak
    was: str | None = None  # its path before the trainer renamed it

    @property
    def holds_state(self) -> bool:
        return self.weights or self.optimizer

    @cached_property
    def id(self) -> str:
        return hashlib.sha256(repr((self.path, self.generation, self.stamp)).encode()).hexdigest()[:12]

    @property
    def name(self) -> str:
        """What it is called while we keep it."""
        own = os.fsdecode(os.fsencode(os.path.basename(self.path))[-200:])
        return f"step-{self.generation.step:06d}.{self.id}.{own}"

    def is_at(self, path: str) -> bool:
        return self.stamp is not None and self.stamp.fits(Stamp.of(path))

    def encode(self) -> str:
        return json.dumps({name: getattr(self, name) for name in self.__dataclass_fields__})

    @classmethod
    def decode(cls, text: str) -> Version:
        fields = json.loads(text)
        fields["generation"] = Generation(*fields["generation"])
        fields["stamp"] = fields["stamp"] and Stamp(*fields["stamp"])
        return cls(**fields)


def by_generation(versions: Iterable[Version]) -> dict[Generation, list[Version]]:
    """The oldest first."""
    groups = defaultdict(list)
    for version in versions:
        groups[version.generation].append(version)
    return dict(sorted(groups.items()))
