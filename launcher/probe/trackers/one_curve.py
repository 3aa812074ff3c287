"""Makes one TensorBoard curve of a restarted stage's event files.

The events of abandoned steps are cut from the earlier attempts' files, and kept. If the script has opened a
new folder, as Lightning does for each version, those files then move there. TensorBoard's own `purge_step`
would not do: its default data server ignores it, it knows one folder only, and it needs all tags to count
the same steps.
"""

from __future__ import annotations

import fcntl
import os
import shutil
import struct
from contextlib import suppress
from itertools import islice
from typing import Iterator, NamedTuple

from ...checkpoints import journal
from ...shared import event_files, events, jsonlines, metric_files
from ...shared.metric_files import MetricFile, is_renumbered
from ...shared.paths import AttemptFolder
from ...shared.variables import HISTORY_VARIABLE
from ..core import Probe
from .event_marks import Mark, read_marks


class Earlier(NamedTuple):
    """An event file of an earlier attempt."""

    attempt: AttemptFolder
    file: MetricFile
    marks: list[Mark]


def join(probe: Probe, start: journal.Start, path: str) -> None:
    """Called when a stage first logs to `path` after a real step."""
    seen = events.decode_all(jsonlines.read(probe.folder.rank(probe.rank, "events")))
    landed = [each.step for each in events.of_type(seen, events.LandingVerified) if each.stage == start.stage]
    if not landed and (start.how not in (journal.FRESH, journal.RESUMED) or probe.has_unsent_events):
        return  # where it began is not known
    origin = landed[-1] if landed else start.step
    experiment, launch = map(int, os.environ.get(HISTORY_VARIABLE, "0,0").split(","))
    # To launch a command again that starts over is to make another run, and abandons nothing.
    first = experiment if origin else launch
    with probe.saving(), probe.muting(), open(metric_files.folder(probe.folder) / "lock", "w") as lock:
        with suppress(OSError):  # other ranks may log too; not every file system has locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        own = {each.path for each in metric_files.read(probe.folder) if each.key}
        numbers = range(first, probe.settings.number) if first else ()
        earlier = [each for n in numbers for each in _files(probe.run_folder.attempt(n), start.stage)]
        earlier = [each for each in earlier if each.file.path not in own]
        for each in earlier:
            _cut(each, _first_abandoned(each, start.stage, origin), str(probe.run_folder.kept))
        _gather(earlier, os.path.dirname(path), set(map(os.path.dirname, own)))


def _files(attempt: AttemptFolder, stage: int) -> Iterator[Earlier]:
    """The attempt's event files of this stage. There are none if it went on to a later one."""
    marks = read_marks(attempt)
    last_stages = {key: some[-1].stage for key, some in marks.items()}
    if max(last_stages.values(), default=0) == stage:
        for file in metric_files.read(attempt):
            if last_stages.get(file.key) == stage and os.path.isfile(file.path):
                yield Earlier(attempt, file, marks[file.key])


def _offset(path: str, mark: Mark) -> tuple[int, bytes] | None:
    """Where the marked event begins, and the file's first event. None unless it is what was written."""
    with event_files.mapped(path) as data:
        for start, _ in islice(event_files.messages(data), mark.place, mark.place + 1):
            if data[start + 1 : start + 9] == struct.pack("<d", mark.wall_time):
                _, end = next(event_files.messages(data))
                return start - event_files.HEADER, data[: end + event_files.FOOTER] if mark.place else b""
    return None


def _first_abandoned(earlier: Earlier, stage: int, origin: int) -> Mark | None:
    seen = events.decode_all(jsonlines.read(earlier.attempt.rank(0, "events")))
    began_later = any(each.step > origin for each in events.of_type(seen, events.StageBegan))
    if began_later and stage == 1:
        return earlier.marks[0]  # even what it logged before its first step is of an abandoned model
    return next((mark for mark in earlier.marks if mark.stage == stage and mark.step > origin), None)


def _cut(earlier: Earlier, mark: Mark | None, kept: str) -> None:
    path = earlier.file.path
    if not mark or not (found := _offset(path, mark)):
        return
    offset, version = found
    # Under its own name TensorBoard would show it, as the run's folder may lie in the folder of logs.
    name = f"{journal.ASIDE}/tensorboard-{earlier.attempt.path.name}-{mark.step}-{os.urandom(4).hex()}.events"
    os.makedirs(os.path.join(kept, journal.ASIDE), exist_ok=True)
    with open(path, "r+b") as file, open(os.path.join(kept, name), "xb") as aside:
        aside.write(version)
        file.seek(offset)
        shutil.copyfileobj(file, aside)
        aside.flush()
        os.fsync(aside.fileno())
        metric_files.add(earlier.attempt, earlier.file._replace(aside=name, was=None))
        file.truncate(offset)


def _gather(earlier: list[Earlier], folder: str, in_use: set[str]) -> None:
    """Move the files of the one folder that this one has taken the place of."""
    old = {os.path.dirname(each.file.path) for each in earlier}
    before = [each for each in old - in_use if is_renumbered(each, folder)]
    if folder in old or len(before) != 1 or sum(is_renumbered(before[0], each) for each in in_use - old) != 1:
        return
    for attempt, file, _ in earlier:
        target = os.path.join(folder, os.path.basename(file.path))
        if os.path.dirname(file.path) == before[0] and not os.path.lexists(target):
            os.rename(file.path, target)
            metric_files.add(attempt, file._replace(path=target, was=file.path, aside=None))
