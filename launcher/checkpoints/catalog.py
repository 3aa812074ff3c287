"""The catalog of a run's segments, generations and file versions, built by replaying its journals."""

from __future__ import annotations

import os
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import singledispatchmethod
from pathlib import Path
from typing import Any, Callable

from ..shared import jsonlines
from ..shared.paths import is_under, relocation
from . import formats, journal, migration
from .files import Stamp
from .journal import Holds, Journal, Start


@dataclass(eq=False)
class Version:
    """The content that one generation wrote to one path."""

    path: str  # absolute, with no symlink above it
    generation: Generation
    holds: Holds | None = None
    rank: int = 0
    call_site: int = 0
    stamps: list[Stamp] = field(default_factory=list)  # several, where every rank writes the same file
    least_size: int = 0  # of the stamps that a rank has taken, and not the supervisor afterwards
    # The ranks that have not finished writing it, and whether each is in a saving call.
    writers: dict[int, bool] = field(default_factory=dict)
    ended_by: Generation | None = None  # the generation that overwrote or deleted it
    copy: str | None = None
    serialized: bool | None = None  # as in `journal.Wrote`

    def is_at(self, path: str | None) -> bool:
        """Whether the file at `path` has this content."""
        stamp = Stamp.of(path) if path else None
        return bool(stamp and stamp.fits(self.stamps))


@dataclass(eq=False)
class Generation:
    """What the ranks did to their files in one pause. It is a checkpoint if that included saving weights."""

    id: str
    segment: Segment
    order: tuple[int, ...]  # the segment's place in the run, its steps so far, the round
    time: float
    until: float = 0.0  # the time of its last record
    healthy: bool = True
    doubtful: bool = False
    undone: bool = False
    fingerprints: set[tuple[int, ...]] = field(default_factory=set)
    counters: dict[str, int] = field(default_factory=dict)
    versions: dict[str, Version] = field(default_factory=dict)
    destroyed: list[Version] = field(default_factory=list)
    folders: set[str] = field(default_factory=set)  # the folders that it created
    settled: dict[int, bool] = field(default_factory=dict)  # for each rank that wrote: whether it has gone on

    @property
    def step(self) -> int:
        return self.segment.start.step + self.order[1]

    @property
    def state(self) -> list[tuple[Version, Holds]]:
        """The files that hold training state, each with what it holds."""
        return [(version, version.holds) for version in self.versions.values() if version.holds]

    @property
    def is_settled(self) -> bool:
        """Whether every rank that wrote has gone back to training."""
        return all(self.settled.values())

    @property
    def library_folders(self) -> list[str]:
        return formats.resume_folders(list(self.versions))

    @property
    def is_checkpoint(self) -> bool:
        return not self.undone and any(holds.weights for _, holds in self.state)


@dataclass(eq=False)
class Segment:
    """The part of a stage that one attempt trained."""

    id: str
    attempt: int
    place: int
    starts: dict[int, Start] = field(default_factory=dict)  # by rank
    start: Start = Start("")  # the start of the lowest rank
    parent: Generation | None = None  # the generation that it resumed from or continues
    left: bool = False
    void: bool = False
    counters: dict[str, int] = field(default_factory=dict)
    generations: list[Generation] = field(default_factory=list)
    # The call sites from which it has saved in mid-epoch.
    mid_epoch_call_sites: set[int] = field(default_factory=set)


class Catalog:
    """All that the journals say about a run's checkpoints. A rank builds one only to read it."""

    def __init__(self, kept: Path) -> None:
        self.kept = kept
        self.segments: dict[str, Segment] = {}  # the one that trained last comes last
        self.generations: dict[str, Generation] = {}
        self.versions: dict[str, list[Version]] = defaultdict(list)  # by path, the oldest first
        # Kept copies; None for one that is no version of the run's.
        self.copies: dict[str, Version | None] = {}
        self.notes: dict[int, list[Any]] = defaultdict(list)  # by attempt: records that change no version
        self.attempt = 0
        self._first_saves: dict[tuple[Segment, int], list[Generation]] = defaultdict(
            list
        )  # the first two saves from each call site of a segment
        self._offsets: dict[Path, int] = {}
        self._places: dict[int, Callable[[str], str | None]] = {}
        self._journal: Journal | None = None
        for attempt, when, rank, record in migration.records(kept):
            self._add(attempt, when, rank, record)
        for folder in sorted(kept.glob("journal/*"), key=lambda folder: int(folder.name)):
            self.attempt = int(folder.name)
            self.refresh()

    @property
    def _folder(self) -> Path:
        return journal.folder(self.kept, self.attempt)

    def refresh(self) -> None:
        """Catch up with the latest attempt's journals."""
        lines = []
        for path in self._folder.glob("*.jsonl"):
            new, self._offsets[path] = jsonlines.read_on(path, self._offsets.get(path, 0))
            if not (self._journal and path == self._journal.path):
                rank = int(path.name.partition(".")[0]) if path.name[0].isdigit() else -1
                lines += [(line, rank) for line in new]
        # The supervisor's `Opened` comes first and its other records last, whatever the nodes' clocks say.
        lines.sort(key=lambda entry: (entry[0]["kind"] != "Opened", entry[1] < 0, entry[0]["time"]))
        for line, rank in lines:
            self._add(self.attempt, line["time"], rank, journal.decode(line))

    def open(self, attempt: int) -> None:
        """Create the folders and the first record of an attempt that is about to start."""
        self.attempt = attempt
        self._folder.mkdir(parents=True, exist_ok=True)
        for name in (journal.SPARE, journal.PINNED, journal.SCRATCH):
            (self.kept / name).mkdir(exist_ok=True)
        self.record(journal.Opened(os.path.realpath(self.kept.parent)))

    def record(self, *records: Any) -> None:
        """Write records to the supervisor's own journal, and apply them."""
        path = self._folder / "supervisor.jsonl"
        if self._journal is None or self._journal.path != path:
            with suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
            self._journal = Journal(path)
        self._journal.add(*records)
        for record in records:
            self._add(self.attempt, 0.0, -1, record)

    @property
    def has_gaps(self) -> bool:
        """Whether a rank of the latest attempt died with records that a full disk had not taken."""
        return any(self._folder.glob(f"[0-9]*{journal.STUCK}"))

    def noted(self, kind: type) -> list[Any]:
        """The latest attempt's notes of one kind."""
        return [record for record in self.notes[self.attempt] if isinstance(record, kind)]

    def place(self, path: str, attempt: int) -> str | None:
        """Where a path of that attempt is today. None if this run is a copy, and the path the original's."""
        return self._places[attempt](path) if attempt in self._places else path

    def at(self, path: str) -> Version | None:
        """The version that is at `path` now, if it is one of the run's."""
        stamp = Stamp.of(path) if self.versions.get(path) else None
        fitting = [version for version in self.versions.get(path, ()) if stamp and stamp.fits(version.stamps)]
        return max(reversed(fitting), key=lambda version: stamp in version.stamps, default=None)

    def _add(self, attempt: int, when: float, rank: int, record: Any) -> None:
        if isinstance(record, journal.Opened):
            self._places[attempt] = relocation(record.path, os.path.realpath(self.kept.parent))
        for name in ("path", "to"):
            if path := getattr(record, name, None):
                if not (path := self.place(path, attempt)):
                    return
                record = record._replace(**{name: path})
        if hasattr(record, "pause"):
            self._apply(record, self._generation(record.pause, when), rank)
        elif hasattr(record, "segment"):
            self._apply(record, self._segment(record.segment), rank)
        else:
            self.notes[attempt].append(record)
            self._apply(record, None, rank)

    def _segment(self, id_: str) -> Segment:
        if id_ not in self.segments:
            self.segments[id_] = Segment(id_, int(id_.partition(".")[0]), len(self.segments))
        return self.segments[id_]

    def _generation(self, id_: str, when: float) -> Generation:
        if id_ not in self.generations:
            name, steps, round_ = id_.split(":")
            segment = self._segment(name)
            self.generations[id_] = Generation(id_, segment, (segment.place, int(steps), int(round_)), when)
            segment.generations.append(self.generations[id_])
        self.generations[id_].until = max(self.generations[id_].until, when)
        return self.generations[id_]

    def _version(self, generation: Generation, path: str) -> Version:
        if path not in generation.versions:
            self._end(path, generation)
            generation.versions[path] = Version(path, generation)
            self.versions[path].append(generation.versions[path])
        return generation.versions[path]

    def _end(self, path: str, generation: Generation) -> Version | None:
        """Mark the version of `path` that `generation` has overwritten or deleted, and return it."""
        last = next((v for v in reversed(self.versions[path]) if v.generation is not generation), None)
        if last and last.ended_by is None:
            last.ended_by = generation
            generation.destroyed.append(last)
        return last if last and last.ended_by is generation else None

    @singledispatchmethod
    def _apply(self, record: Any, subject: Any, rank: int) -> None:
        pass

    @_apply.register(Start)
    def _start(self, start: Start, segment: Segment, rank: int) -> None:
        self.segments[segment.id] = self.segments.pop(segment.id)
        if rank in segment.starts and segment.starts[rank].traits != start.traits:
            for generation in segment.generations:  # they hold weights that the rank has replaced since
                generation.healthy = False
        segment.starts[rank] = start
        if rank == min(segment.starts):
            goes_on = start.how in (journal.RESUMED, journal.CONTINUED) or start.problem == "diverged"
            segment.start = start
            segment.parent = self.generations.get(start.parent or "") if goes_on else None
        if start.problem == "diverged" and start.parent in self.generations:
            self.generations[start.parent].healthy = False

    @_apply.register(journal.Went)
    def _went(self, went: journal.Went, segment: Segment, rank: int) -> None:
        if rank <= min(segment.starts, default=rank):
            segment.left, segment.counters = went.left, went.counters
            if not went.left:
                self.segments[segment.id] = self.segments.pop(segment.id)

    @_apply.register(journal.Saved)
    def _saved(self, saved: journal.Saved, generation: Generation, rank: int) -> None:
        generation.healthy &= saved.healthy
        generation.fingerprints.update(map(tuple, saved.fingerprints))
        generation.counters = {**saved.counters, **generation.counters}

    @_apply.register(journal.Wrote)
    def _wrote(self, wrote: journal.Wrote, generation: Generation, rank: int) -> None:
        version = self._version(generation, wrote.path)
        version.holds, version.call_site = wrote.holds, wrote.call_site or version.call_site
        if wrote.serialized is not None:
            version.serialized = wrote.serialized
        if wrote.holds:
            self._compare_with_first(generation, wrote.holds)
        if rank < 0:
            version.writers.clear()
        else:
            generation.settled[rank] = False
            version.rank = min(rank, version.rank) if version.stamps else rank
        if wrote.stamp is None:
            version.writers[rank] = wrote.busy
        else:
            version.writers.pop(rank, None)
            if rank >= 0:
                version.least_size = min(wrote.stamp.size, version.least_size or wrote.stamp.size)
            version.stamps += [] if wrote.stamp in version.stamps else [wrote.stamp]

    def _compare_with_first(self, generation: Generation, holds: Holds) -> None:
        """Mark a call site's first save as mid-epoch if a later one is, as that may show only then."""
        generation.segment.mid_epoch_call_sites.update([] if holds.epoch is None else [holds.call_site])
        saves = self._first_saves[generation.segment, holds.call_site]
        if len(saves) < 2 and generation not in saves:
            saves.append(generation)
            for version, first in saves[0].state:
                if first.call_site == holds.call_site and first.epoch is None:
                    version.holds = first._replace(epoch=holds.epoch)

    @_apply.register(journal.Made)
    def _made(self, made: journal.Made, generation: Generation, rank: int) -> None:
        generation.folders.add(made.path)
        generation.settled[rank] = False

    @_apply.register(journal.Moved)
    def _moved(self, moved: journal.Moved, generation: Generation, rank: int) -> None:
        is_file = moved.path in generation.versions
        for path in [moved.path] if is_file else [p for p in generation.versions if is_under(p, moved.path)]:
            old = generation.versions.pop(path)
            self.versions[path].remove(old)
            if moved.to:
                new = self._version(generation, moved.to + path[len(moved.path) :])
                new.holds, new.stamps, new.writers = old.holds, old.stamps, old.writers
                new.serialized, new.least_size = old.serialized, old.least_size
        for folder in [folder for folder in generation.folders if is_under(folder, moved.path)]:
            generation.folders.remove(folder)
            generation.folders |= {moved.to + folder[len(moved.path) :]} if moved.to else set()

    @_apply.register(journal.Kept)
    def _kept(self, kept: journal.Kept, generation: Generation, rank: int) -> None:
        if not self.versions[kept.path]:
            self._adopt(kept, generation)
        version = self._end(kept.path, generation)
        if version and version.writers and not any(version.writers.values()):
            version.stamps, version.writers = [*version.stamps, kept.stamp], {}
        generation.settled[rank] = False
        if kept.copy:
            copy = str(self.kept / kept.copy)
            self.copies[copy] = version if version and kept.stamp.fits(version.stamps) else None
            if version and self.copies[copy]:
                version.copy = copy

    def _adopt(self, kept: journal.Kept, destroyer: Generation) -> None:
        """Add a version for a kept file that no rank was seen to write.

        It is from before the run, or native code has put it into a checkpoint's own folder.
        """
        neighbours = [v.generation for v in destroyer.destroyed[-1:] if v.generation.order[0] >= 0]
        owners = [g for g in neighbours if any(is_under(kept.path, folder) for folder in g.folders)]
        if not owners and not (kept.copy or "").startswith(journal.PINNED):
            return
        before = Generation("", destroyer.segment, (-1, 0, 0), 0.0)
        self._version(owners[0] if owners else before, kept.path).stamps = [kept.stamp]

    @_apply.register(journal.Settled)
    def _settled(self, settled: journal.Settled, generation: Generation, rank: int) -> None:
        generation.settled[rank] = True

    @_apply.register(journal.Reviewed)
    def _reviewed(self, reviewed: journal.Reviewed, _: None, rank: int) -> None:
        for id_ in self.generations.keys() & reviewed.doubtful:
            self.generations[id_].doubtful = True
        if reviewed.void in self.segments:
            self.segments[reviewed.void].void = True

    @_apply.register(journal.Undo)
    def _undo(self, undo: journal.Undo, _: None, rank: int) -> None:
        for id_ in self.generations.keys() & undo.paths:
            generation, some = self.generations[id_], undo.paths[id_]
            paths = None if some is None else {self.place(path, self.attempt) for path in some}
            generation.undone |= paths is None
            for path in [path for path in generation.versions if paths is None or path in paths]:
                self.versions[path].remove(generation.versions.pop(path))
            for version in generation.destroyed:
                version.ended_by = None if paths is None or version.path in paths else generation
            generation.destroyed = [version for version in generation.destroyed if version.ended_by]
