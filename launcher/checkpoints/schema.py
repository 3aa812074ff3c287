"""The checkpoint settings and the description of a checkpoint that the rest of the launcher uses."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Layout:
    """A recipe's description of where its trainer saves. Without one, the probe's observations serve."""

    patterns: list[str] = field(default_factory=list)  # globs of files or folders
    pointers: list[str] = field(default_factory=list)  # globs of files that hold a checkpoint's name
    links: list[str] = field(default_factory=list)  # globs of symlinks to the newest one


@dataclass
class Rollback:
    """The `rollback.*` settings."""

    keep: int = 8  # older generations of a checkpoint that the trainer overwrites or prunes
    max_lost: int | None = None  # steps; the run stops rather than lose more


@dataclass
class Checkpoint:
    """A complete, healthy checkpoint that an attempt can resume from."""

    id: str
    step: int
    path: str  # where the script finds it once it is restored; fills `{checkpoint}`
    time: float = 0.0
