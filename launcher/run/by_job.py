"""Finds the runs that a SLURM job has worked on, given the job's id."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from launcher.run import recent
from launcher.run.ledger import read_run
from launcher.run.records import Started, Submitted
from launcher.run.replay import Run
from launcher.run.status_check import find_runs
from launcher.shared.paths import RunFolder
from launcher.slurm import queue
from launcher.util.errors import UsageError

_DEFAULT_FOLDER = "runs"


def is_job_id(word: str) -> bool:
    """Whether the word is `123` or `123_4`, and no folder has that name."""
    return bool(re.fullmatch(r"[0-9]+(_[0-9]+)?", word)) and not os.path.isdir(word)


def covers(wanted: str, job_id: str | None) -> bool:
    """An array's id stands for all its elements."""
    return job_id is not None and wanted in (job_id, job_id.partition("_")[0])


def runs_of(job_id: str) -> list[RunFolder]:
    """The runs of the latest job with this id. A user's own allocation may have held several launches."""
    found: dict[Path, RunFolder] = {}
    for root in dict.fromkeys(_places(job_id)):
        runs = list(_runs_under(root))
        if submitted := [folder for folder, run in runs if _has(run, Submitted, job_id)]:
            return list(found.values()) or submitted
        openers = [_opener(run) for _, run in runs if _has(run, Started, job_id)]
        for folder, run in runs:
            waits_in_it = run.state == "pending" and run.job_id is None and _opener(run) in openers
            if waits_in_it or _has(run, Started, job_id):
                found[folder.path] = folder
    if not found:
        raise UsageError(
            f"There is no folder {job_id}, and no run of a job {job_id} was found. Give the run's folder."
        )
    return list(found.values())


def _places(job_id: str) -> Iterator[Path]:
    """The folders to look in, the surest first. SLURM is asked only for what we have not noted ourselves."""
    yield from reversed(recent.roots(recent.KEPT))
    outputs, working = queue.folders(job_id)
    for output in outputs:
        folder = RunFolder(output.parent)
        if output == folder.log:
            yield folder.path
        elif folder.path == RunFolder(folder.path.parent).slurm:  # an array's
            yield folder.path.parent
    yield from (folder / _DEFAULT_FOLDER for folder in (*working, Path.cwd()))


def _runs_under(root: Path) -> Iterator[tuple[RunFolder, Run]]:
    for folder in find_runs(root) if os.path.isdir(root) else ():
        with suppress(UsageError):  # another user's, or a newer launcher's
            yield folder, read_run(folder)


def _has(run: Run, kind: type[Submitted | Started], job_id: str) -> bool:
    return any(isinstance(record, kind) and covers(job_id, record.job_id) for record in run.records)


def _opener(run: Run) -> object:
    return run.opened and run.opened.provenance.get("opener")
