"""What the rest of the launcher knows about checkpoints."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Layout:
    """A recipe's account of where its trainer saves. Without one, the probe's observations serve."""

    patterns: list[str] = field(default_factory=list)  # globs of files or folders
    pointers: list[str] = field(default_factory=list)  # globs of files that hold a checkpoint's name
    links: list[str] = field(default_factory=list)  # globs of symlinks to the newest one


@dataclass
class Rollback:
    keep: int = 8  # older generations of a checkpoint that the trainer overwrites or prunes
    max_lost: int | None = None  # steps; the run stops rather than lose more


@dataclass
class Checkpoint:
    """One whole, healthy generation."""

    id: str
    step: int
    path: str  # where the script finds it once it is restored; fills `{checkpoint}`
    time: float = 0.0
