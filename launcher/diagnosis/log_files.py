"""Diagnoses plain logs: a file, a stream, or a folder with the logs of one or several jobs."""

import re
from io import BufferedReader
from pathlib import Path

from launcher.diagnosis import excerpt, text, transcript
from launcher.diagnosis.catalogue import Catalogue
from launcher.diagnosis.last_run import ending
from launcher.diagnosis.result import Diagnosis
from launcher.diagnosis.root_cause import find_root_cause
from launcher.diagnosis.transcript import Transcript

LOG_NAME = re.compile(
    r"\.(?:log|out|err|txt|stdout|stderr|[oe]\d+)(?:\.(?:rank)?\d+)?(?:\.gz)?$|^std(?:out|err)$"
)
# SLURM's, submitit's and PBS's names for a job's files.
JOB = re.compile(
    r"^slurm-(\d+(?:_\d+)?)|^(\d+(?:_\d+)?)_\d+_log\.|(?<!\d)(\d{4,}(?:_\d+)?)\.(?:out|err)|\.[oe](\d+)"
)
RANK = re.compile(r"rank[-_.]?(\d+)|(?:^|/)(\d+)/std(?:out|err)|\d_(\d+)_log\.")
ATTEMPT = re.compile(r"attempts?[-_/](\d+)/")


def read(
    file: BufferedReader, catalogue: Catalogue, name: str | None = None, rank: int | None = None
) -> Transcript:
    return transcript.read(excerpt.passages(text.blocks(file), catalogue), catalogue, name, rank)


def diagnose_stream(file: BufferedReader, catalogue: Catalogue) -> Diagnosis:
    try:
        return find_root_cause([ending(read(file, catalogue))])
    except text.NotText as error:
        return _no_log(str(error))


def diagnose_files(paths: list[Path], folder: Path, catalogue: Catalogue) -> Diagnosis:
    """One diagnosis from all the log files of one job."""
    endings = []
    for path in paths:
        name = path.relative_to(folder).as_posix()
        rank = RANK.search(name)
        try:
            with path.open("rb") as file:
                endings.append(
                    ending(read(file, catalogue, name, int(rank[rank.lastindex or 0]) if rank else None))
                )
        except text.NotText:
            continue
    return (
        find_root_cause(endings)
        if endings
        else _no_log("The folder holds no log with any text (*.log, *.out, *.err, *.txt).")
    )


def jobs(folder: Path) -> dict[str, list[Path]]:
    """The folder's logs by job id, which is "" if the names hold none. Only the last attempt's are kept."""
    found: dict[str, list[Path]] = {}
    for path in sorted(folder.rglob("*")):
        if LOG_NAME.search(path.name) and path.is_file() and not _is_hidden(path.relative_to(folder)):
            job = JOB.search(path.name)
            found.setdefault(job[job.lastindex or 0] if job else "", []).append(path)
    if len(found.keys() - {""}) <= 1:
        found = {"": [path for paths in found.values() for path in paths]}
    return {job: _last_attempt(paths, folder) for job, paths in found.items()}


def _is_hidden(path: Path) -> bool:
    return any(part.startswith(".") or part == "site-packages" for part in path.parts)


def _last_attempt(paths: list[Path], folder: Path) -> list[Path]:
    numbers = {
        path: int(m[1]) for path in paths if (m := ATTEMPT.search(path.relative_to(folder).as_posix()))
    }
    last = max(numbers.values(), default=0)
    return [path for path in paths if numbers.get(path, last) == last]


def _no_log(reason: str) -> Diagnosis:
    return Diagnosis(
        "unknown", reason, advice=f"{reason} Give the text that the job printed, its stderr included."
    )
