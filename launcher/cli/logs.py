"""`launch logs`: what a rank printed."""

import argparse
import os
import sys
import time
from pathlib import Path

from launcher.report import wording
from launcher.report.lost_runs import announce
from launcher.report.narration import short
from launcher.run import by_job, recent
from launcher.run.ledger import read_run
from launcher.run.quota import earlier_part
from launcher.run.replay import Attempt, Run
from launcher.run.states import ACTIVE
from launcher.run.status_check import find_runs, status_of
from launcher.shared.paths import AttemptFolder, RunFolder
from launcher.util.errors import UsageError
from launcher.util.tail import Tail
from launcher.util.terminal import say

POLL = 0.25
STATE_INTERVAL = 15.0  # between the checks for a lost run, which may ask the scheduler


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="launch logs", description="Print a rank's output and errors.")
    parser.add_argument("dir", nargs="?", metavar="DIR|JOB", help="default: your latest run")
    parser.add_argument("-a", "--attempt", type=int, help="default: the latest")
    parser.add_argument("-r", "--rank", help="a number or `all`; default: the rank at fault, or else rank 0")
    parser.add_argument(
        "-f", "--follow", action="store_true", help="go on, across restarts, until the run ends"
    )
    options = parser.parse_args(argv)
    if options.rank not in (None, "all") and not options.rank.isdecimal():
        raise UsageError(f"--rank takes a number or `all`, not {options.rank!r}.")
    folder = _latest_run() if options.dir is None else _only_run(options.dir)
    if options.follow:
        _follow(folder, options.attempt, options.rank)
        return 0

    run = read_run(folder)
    announce([status_of(folder, run)])
    if not run.attempts and os.path.exists(folder.log):
        Printer().catch_up([folder.log])
        return 0
    attempt = _attempt(run, options.attempt)
    logs = _logs(folder, attempt, options.rank)
    if not logs:
        raise UsageError(f"Attempt {attempt.number} has no readable log of rank {options.rank or 0}.")
    Printer().catch_up(logs)
    if options.attempt is None and not attempt.diagnosis and (failures := wording.failures(run)):
        failed, diagnosis = failures[-1]
        say(f"Attempt {failed.number} failed with {diagnosis.cls}: --attempt {failed.number} shows its log.")
    return 0


def _latest_run() -> RunFolder:
    """The run that was launched last. Of a sweep, the one that started last."""
    for root in reversed(recent.roots()):
        if folders := find_runs(root):
            folder = folders[0] if folders[0].path == root else max(folders, key=_start_time)
            say(f"The latest run is {short(folder.path)}.")
            return folder
    raise UsageError("There is no recent run. Give a run's folder, or its job's id.")


def _start_time(folder: RunFolder) -> float:
    started = read_run(folder).started
    return started.time if started else 0.0


def _only_run(root: str) -> RunFolder:
    folders = by_job.runs_of(root) if by_job.is_job_id(root) else find_runs(root)
    if not folders:
        raise UsageError(f"There is no run at or under {root}.")
    if len(folders) > 1 and folders[0].path != Path(os.path.abspath(root)):
        element = read_run(folders[0]).job_id if by_job.is_job_id(root) else None
        example = element if element and element.startswith(f"{root}_") else short(folders[0].path)
        raise UsageError(f"{root} holds {len(folders)} runs. Name one, such as {example}.")
    return folders[0]


def _attempt(run: Run, number: int | None) -> Attempt:
    if not run.attempts:
        raise UsageError("The run has not begun, so it has no logs.")
    for attempt in reversed(run.attempts):
        if number in (None, attempt.number):
            return attempt
    raise UsageError(f"There is no attempt {number}: the latest is {run.attempts[-1].number}.")


def _logs(folder: RunFolder, attempt: Attempt, rank: str | None) -> list[Path]:
    files: AttemptFolder = folder.attempt(attempt.number)
    diagnosis = attempt.diagnosis

    def streams(pattern: str) -> list[Path]:
        found = [log for kind in ("out", "err") for log in files.path.glob(f"{pattern}.{kind}")]
        return sorted(found, key=lambda log: (len(log.stem), log.stem))

    if rank == "all":
        return streams("rank-*") + streams("node-*")
    if rank is None and diagnosis and diagnosis.rank is None:
        return streams("rank-0") + streams("node-*")
    number = int(rank or (diagnosis.rank if diagnosis else None) or 0)
    # A process that torchrun did not start prints to the streams of its node, whose number is its rank.
    return streams(f"rank-{number}") or streams(f"node-{number}") or ([] if rank else streams("node-*"))


class Printer:
    """Copies to stdout whatever is new in some logs."""

    def __init__(self) -> None:
        self._tails: dict[Path, Tail] = {}

    def catch_up(self, logs: list[Path]) -> None:
        for log in logs:
            if log not in self._tails and os.path.exists(earlier_part(log)):
                say(f"The byte cap has cut the beginning of {log.name}.")
                self._copy(earlier_part(log))
            self._copy(log)

    def _copy(self, log: Path) -> None:
        tail = self._tails.setdefault(log, Tail(log))
        is_new = not tail.offset
        for data in tail.catch_up():
            if is_new:
                say(short(log), "dim")
                is_new = False
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()


def _follow(folder: RunFolder, only: int | None, rank: str | None) -> None:
    printer, run = Printer(), read_run(folder)
    first = _attempt(run, only).number if run.attempts or only else 0
    checked = -STATE_INTERVAL
    while True:
        run = read_run(folder)
        over = run.ended is not None
        if not over and time.monotonic() - checked >= STATE_INTERVAL:
            (status,) = announce([status_of(folder, run)])
            over, checked = status.state not in ACTIVE, time.monotonic()
        for attempt in run.attempts:
            if attempt.number >= first and only in (None, attempt.number):
                printer.catch_up(_logs(folder, attempt, rank))
                over = over or (only is not None and attempt.finished is not None)
                first = attempt.number
        if over:
            return
        time.sleep(POLL)
