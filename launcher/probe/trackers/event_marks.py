"""Marks the optimizer step at which each TensorBoard event was logged.

An event's own step will not do: it counts epochs, samples or whatever else the script likes. The marks go to
the attempt's folder, so the event file is the same as without the launcher.
"""

from __future__ import annotations

import os
import struct
import threading
import weakref
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from ...shared import metric_files
from ...shared.metric_files import MetricFile
from ...shared.paths import AttemptFolder
from ..core import Probe
from ..patching import around

_MARK = struct.Struct("<qqqqd")


class Mark(NamedTuple):
    """The first event that went to a file after some step."""

    key: int  # the file's
    stage: int  # 0 before the first
    step: int
    place: int  # how many events the file has before it
    wall_time: float  # the event's own, by which to recognise it


def read_marks(attempt: AttemptFolder) -> dict[int, list[Mark]]:
    """By the key of their event file."""
    found: dict[int, list[Mark]] = {}
    for path in metric_files.folder(attempt).glob("*.marks"):
        data = path.read_bytes()
        for mark in map(Mark._make, _MARK.iter_unpack(data[: len(data) - len(data) % _MARK.size])):
            found.setdefault(mark.key, []).append(mark)
    return found


@lru_cache(maxsize=None)
def _marks_file(folder: Path) -> int:
    """This process's descriptor. It stays open, as closing a file on NFS waits for the server."""
    return os.open(folder / f"{os.urandom(6).hex()}.marks", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)


def install(module: Any, probe: Probe) -> None:
    """`module` has the `EventFileWriter` of tensorboard or tensorboardX, which all their loggers use."""
    markers: weakref.WeakKeyDictionary[Any, _Marker | None] = weakref.WeakKeyDictionary()

    def add_event(original: Any, writer: Any, event: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(writer, event, *args, **kwargs)
        with probe.guard("following TensorBoard"):
            if writer not in markers:
                markers[writer] = None  # unless the next line succeeds
                markers[writer] = _marker_for(writer, probe)
            if marker := markers[writer]:
                marker.count(event.wall_time)
        return result

    around(module.EventFileWriter, "add_event", add_event)


def _marker_for(writer: Any, probe: Probe) -> _Marker | None:
    inner = getattr(writer, "_ev_writer", None)  # tensorboardX's, which has written one event by itself
    path = str(getattr(inner or writer, "_file_name", ""))
    is_shadowed = probe.rank and "ddp" in probe.remedies
    if not path or "://" in path or is_shadowed or not probe.has_settings:
        return None
    file = MetricFile(os.path.realpath(path), key=1 + int.from_bytes(os.urandom(6), "little"))
    with suppress(OSError):  # a full disk
        metric_files.add(probe.folder, file)
        return _Marker(probe, file, int(inner is not None))
    return None


class _Marker:
    """Counts the events of one file, and writes a mark for each step that has any."""

    def __init__(self, probe: Probe, file: MetricFile, events: int) -> None:
        self._probe, self._file, self._events = probe, file, events
        self._marks = _marks_file(metric_files.folder(probe.folder))
        self._marked: tuple[int, int] | None = None
        self._joined: set[int] = set()  # the stages whose earlier events have been dealt with
        self._counting = threading.RLock()  # a signal handler may log

    def count(self, wall_time: float) -> None:
        probe, stage = self._probe, self._probe.stages.current
        now = (stage.start.stage, stage.step) if stage else (0, 0)
        with self._counting:
            place, self._events = self._events, self._events + 1
            is_new, self._marked = now != self._marked, now
        if not is_new:
            return
        with suppress(OSError):
            os.write(self._marks, _MARK.pack(self._file.key, *now, place, wall_time))
        has_trained = stage and stage.step > stage.start.step and not probe.writes_are_void
        if stage and has_trained and probe.settings.number > 1 and now[0] not in self._joined:
            self._joined.add(now[0])
            import_module(".one_curve", __package__).join(probe, stage.start, self._file.path)
