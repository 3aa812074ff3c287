"""The checkpoint journal: the records of what was saved, and the files that they are appended to.

Each process has a file of its own, and reads no other rank's. A record's `pause` is written
`SEGMENT:STEPS:ROUND`, where the round tells apart several saves of one path between the same two updates.
"""

from __future__ import annotations

import errno
import hashlib
import json
import os
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..shared import jsonlines
from ..shared.paths import RunFolder
from .files import Stamp

SPARE = "spare"  # files that the trainer overwrote or pruned; thinned
PINNED = "pinned"  # files that it overwrote and that must not be lost; never deleted
ASIDE = "aside"  # files that the launcher took out of the user's folders; never deleted
SCRATCH = "scratch"  # atomic saves that are under way
STUCK = ".stuck"  # the suffix of an empty file beside a journal that lacks records
BLOCK = 4096  # bytes
FOR_THE_LEDGER = 16 * BLOCK  # of the run's reserve, which the journals leave alone

# How a segment began.
FRESH = "fresh"
RESUMED = "resumed"
WEIGHTS_ONLY = "weights_only"  # it loaded a checkpoint's weights, and starts its schedule again
CONTINUED = "continued"  # a new stage, on the model that the one before has left
UNPLACED = "unplaced"  # it resumed from a state that we did not see being saved

TAINTED = -1  # as `Wrote.call_site`: written after a diverged save, so it may wrongly mark the stage as done
OTHER_WEIGHTS = 0.01  # as `Holds.weights`: a model, but not the live one; an EMA or a cast copy, say


class Holds(NamedTuple):
    """The training state in a file."""

    weights: float = 0.0  # the fraction of the live parameters that it holds
    optimizer: bool = False
    call_site: int = 0  # a checksum of the calls that led to the save
    epoch: int | None = None  # the script's epoch, if it was saved in the middle of one


class Start(NamedTuple):
    """Where a rank stood before a segment's first update."""

    segment: str
    stage: int = 0
    step: int = 0
    how: str = FRESH
    parent: str | None = None  # the generation that it loaded
    path: str | None = None  # the file that it read for that
    problem: str | None = None  # why it must not go on: a key of `verify.PROBLEMS`
    traits: list[int] = []  # checksums of the model's shapes, the settings and the first weights
    integers: dict[str, int] = {}  # the script's own variables
    provisional: bool = False  # it is saving before its first update, and may yet load something
    restored: bool = False  # an optimizer's state was loaded
    loaded: list[str] = []  # the files that it read last before it loaded weights


class Went(NamedTuple):
    """An update on a segment: which of the script's variables count, and whether it is over."""

    segment: str
    counters: dict[str, int]  # the variables that were seen to count, with their first values
    left: bool = False  # the script has ended, or has turned to another model


class Saved(NamedTuple):
    """The health and the fingerprint of the live model at the moment of a save."""

    pause: str
    healthy: bool
    fingerprints: list[list[int]] = []  # of the weights and the state of each optimizer
    counters: dict[str, int] = {}


class Wrote(NamedTuple):
    """A file was opened for writing or, if there is a stamp, is complete."""

    pause: str
    path: str
    holds: Holds | None = None
    stamp: Stamp | None = None  # None: it has only been opened so far
    busy: bool = False  # a call that saves state is writing it
    call_site: int = 0  # as in `Holds`; 0 if the file was there before, or is not beside the weights
    serialized: bool | None = None  # its content is from a saving call of the script's; None: not known


class Made(NamedTuple):
    """A folder was created."""

    pause: str
    path: str  # a folder


class Moved(NamedTuple):
    """A file or folder that this pause wrote has been renamed or deleted."""

    pause: str
    path: str
    to: str | None = None  # None: it was deleted, or has turned out to be a log


class Kept(NamedTuple):
    """An older file was about to be overwritten or deleted."""

    pause: str
    path: str
    stamp: Stamp
    copy: str | None  # relative to the run's `kept` folder


class Settled(NamedTuple):
    """The rank has gone back to training, so it had saved all that it meant to."""

    pause: str


class Read(NamedTuple):
    """The script has read one of the run's checkpoint files, or has failed to load a file."""

    path: str
    failed: bool = False


class Handed(NamedTuple):
    """The probe has passed the checkpoint to a library's `fit` or `train`."""

    has_returned: bool = False  # written again, with this set, if that call ends without an error


class Opened(NamedTuple):
    """The supervisor's first record of an attempt. All the records below are the supervisor's too."""

    path: str  # the run's folder at the time


class Reviewed(NamedTuple):
    """The supervisor has checked the attempt's saves after its end."""

    doubtful: list[str]  # generations that the attempt's end may have cut short
    void: str | None = None  # a segment that began from the wrong state


class Blamed(NamedTuple):
    """A checkpoint, or a kind of path to one, is at fault for the attempt's failure."""

    generation: str | None = None  # the trainer cannot resume from it
    offer: str | None = None  # or from this kind of path: an `Offer.kind`
    resume_args: list[str] = []


class Undo(NamedTuple):
    """The moves that take back some generations.

    It is written before anything moves, so that the next supervisor can finish the job after a crash.
    """

    paths: dict[str, list[str] | None]  # the paths to take back, by generation; None for all of them
    aside: list[list[str]]  # pairs of a path and the name under `kept` that it is moved to
    back: list[list[str]]


class Undone(NamedTuple):
    """The moves of an `Undo` are complete."""

    pass


# A record is stored under the name of its class and the names of its fields, so none of those may change.
# These fields have been renamed in the code only. `Holds` and `Stamp` are stored as lists, by position.
_STORED_AS = {"call_site": "site"}
_RANKS = (Start, Went, Saved, Wrote, Made, Moved, Kept, Settled, Read, Handed)
_KINDS: dict[str, Any] = {kind.__name__: kind for kind in (*_RANKS, Opened, Reviewed, Blamed, Undo, Undone)}


def folder(kept: Path, attempt: int) -> Path:
    """The folder of an attempt's journals."""
    return kept / "journal" / f"{attempt:03d}"


def kept_name(subfolder: str, step: int, path: str, token: object) -> str:
    """The name of a kept copy, as in `spare/step-000120.3f9a1c07b2e4.last.pt`.

    Ranks that keep the same file pass the same `token`, and so get the same name.
    """
    own = os.fsdecode(os.fsencode(os.path.basename(path))[-200:])
    return (
        f"{subfolder}/step-{step:06d}.{hashlib.sha256(ascii((path, token)).encode()).hexdigest()[:12]}.{own}"
    )


def encode(record: Any) -> dict[str, Any]:
    fields = {_STORED_AS.get(name, name): value for name, value in record._asdict().items()}
    return {"kind": type(record).__name__, "time": time.time(), **fields}


def decode(line: dict[str, Any]) -> Any:
    kind = _KINDS[line["kind"]]
    fields = {name: line[key] for name in kind._fields if (key := _STORED_AS.get(name, name)) in line}
    for name, inner in (("stamp", Stamp), ("holds", Holds)):
        if fields.get(name):
            fields[name] = inner(*fields[name])
    return kind(**fields)


class Journal:
    """Appends records to one file. On a full disk they use up the run's reserve, and then wait in memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.unwritten: deque[bytes] = deque(maxlen=100_000)
        self._lock = threading.RLock()  # a signal handler may save while its thread is writing

    def add(self, *records: Any) -> None:
        with self._lock, suppress(OSError):
            was_stuck, mark = bool(self.unwritten), self.path.with_suffix(STUCK)
            for record in records:
                self.unwritten.append(json.dumps(encode(record), separators=(",", ":")).encode())
            try:
                if self.unwritten:
                    self._append(b"\n".join(self.unwritten))
                self.unwritten.clear()
            finally:
                if self.unwritten:
                    mark.touch()  # an empty file needs no room
                elif was_stuck:
                    mark.unlink()

    def _append(self, data: bytes) -> None:
        """A save that fails for lack of room is torn, and can be undone only if it is on record."""
        try:
            jsonlines.append(self.path, data)
        except OSError as error:
            reserve = RunFolder(self.path.parents[3]).reserve  # above kept/journal/ATTEMPT
            # No more than it takes, or the trainer's next save would get the rest.
            left = (reserve.stat().st_size - len(data) - 1) // BLOCK * BLOCK
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or left < FOR_THE_LEDGER:
                raise
            os.truncate(reserve, left)
            jsonlines.append(self.path, data)
