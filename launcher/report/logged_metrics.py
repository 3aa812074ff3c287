"""Finds the TensorBoard and CSV files of a run, and the last values in them that belong to its result.

A file is the run's if one of its processes was seen to write it, or if it lies in the run's folder.
"""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from launcher.diagnosis.classes import DIVERGENCES
from launcher.report import scalars, timeline
from launcher.run.replay import Attempt, Run
from launcher.run.status_check import OWN_FOLDERS, Status
from launcher.shared import metric_files
from launcher.shared.event_files import is_event_file
from launcher.shared.metric_files import MetricFile, is_renumbered
from launcher.shared.paths import is_under

MOST_ENTRIES = 20_000  # of a run's folder, which may hold a data set
SLACK = 2.0  # seconds by which a file may be newer than the ledger


class Part(NamedTuple):
    """The bytes of a file that one attempt wrote."""

    attempt: int
    modified: int
    path: str
    start: int
    end: int


class Metric(NamedTuple):
    """The last value of a metric."""

    value: float
    step: int | None
    path: str


def _in_folder(root: str) -> Iterator[str]:
    for parent, folders, files in os.walk(root):
        if parent != root and "ledger.jsonl" in files:
            folders.clear()
            continue
        ours = {*OWN_FOLDERS, "autosaves", "shadow"} if parent == root else ()
        folders[:] = sorted(name for name in folders if name[0] != "." and name not in ours)
        yield from (os.path.join(parent, name) for name in sorted(files))


def seen_written(status: Status) -> dict[str, list[tuple[Attempt, MetricFile]]]:
    """By path: the attempts that were seen to write it."""
    found = defaultdict(list)
    for attempt in status.run.attempts:
        for file in metric_files.read(status.folder.attempt(attempt.number)):
            found[file.path].append((attempt, file))
    return found


def _divide(path: str, stat: os.stat_result, writers: list[tuple[Attempt, MetricFile]]) -> Iterator[Part]:
    """A file's parts, from its end back to the attempt that wrote it anew."""
    end = stat.st_size
    for attempt, file in reversed(writers):
        is_appended = 0 < file.size <= end and metric_files.checksum(path, file.size) == file.checksum
        if file.size == stat.st_size and stat.st_mtime > attempt.began.time:  # the same content once more
            is_appended = False
        start = file.size if is_appended else 0
        yield Part(attempt.number, stat.st_mtime_ns, path, start, end)
        if not (end := start):
            return


def _surviving(run: Run) -> set[int]:
    """The attempts that trained no step that was abandoned. Of any other, no value can be trusted."""
    numbers = {attempt.number for attempt in run.experiment[-1:]}
    for stretch in timeline.stretches(run):
        failure = stretch.attempt.diagnosis
        if 0 < stretch.end <= stretch.kept and not (failure and failure.cls in DIVERGENCES):
            numbers.add(stretch.attempt.number)
    return numbers & {attempt.number for attempt in run.experiment}


def parts(status: Status) -> list[Part]:
    """All that may hold values of the result, the oldest first."""
    root, run = os.path.realpath(status.folder.path), status.run
    written, found = seen_written(status), []
    for path in {*written, *islice(_in_folder(root), MOST_ENTRIES)}:
        with suppress(OSError):
            is_log = path.endswith(metric_files.TABLES) or is_event_file(os.path.basename(path))
            if not is_log or not os.path.isfile(path) or os.path.islink(path):
                continue
            stat = os.stat(path)
            if path not in written:
                before = [attempt.number for attempt in run.attempts if attempt.began.time <= stat.st_mtime]
                found += [Part(number, stat.st_mtime_ns, path, 0, stat.st_size) for number in before[-1:]]
            elif is_under(path, root) or not run.ended or not _is_written_since(status, stat):
                found += _divide(path, stat, written[path])
    surviving = _surviving(run)
    return sorted(part for part in found if part.attempt in surviving)


def _is_written_since(status: Status, stat: os.stat_result) -> bool:
    return stat.st_mtime > status.folder.ledger.stat().st_mtime + SLACK


def last_values(run: Run, found: list[Part]) -> dict[str, Metric]:
    """By name. A name that several tables or TensorBoard folders have is preceded by what tells them apart.

    If both kinds of file have a name, as they do with two of Lightning's loggers, TensorBoard's is taken.
    """
    ended_well = {each.number for each in run.attempts if each.finished and not each.diagnosis}
    series: dict[tuple[bool, str], dict[str, tuple[int, Metric]]] = defaultdict(dict)
    for attempt, _, path, start, end in found:
        is_table = path.endswith(metric_files.TABLES)
        source = path if is_table else os.path.dirname(path)
        with suppress(OSError):
            may_be_torn = attempt not in ended_well
            values = (
                scalars.from_table(path, start, end, may_be_torn) if is_table else scalars.from_events(path)
            )
            for name, scalar in values.items():
                known = series[not is_table, name]
                for old in [old for old in known if known[old][0] < attempt and is_renumbered(old, source)]:
                    del known[old]
                known[source] = attempt, Metric(scalar.value, scalar.step, path)
    metrics = {}
    for (is_events, name), sources in sorted(series.items()):
        if is_events or (True, name) not in series:
            common = os.path.commonpath(list(sources))
            for source, (_, metric) in sources.items():
                metrics[name if source == common else f"{os.path.relpath(source, common)}: {name}"] = metric
    return metrics
