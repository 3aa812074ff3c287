"""`launch status`: show the state of runs, as text or as JSON."""

import argparse
import gc
import json
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from launcher.report import screen
from launcher.report.lost_runs import announce
from launcher.report.summary import summary
from launcher.run import by_job, recent
from launcher.run.states import ACTIVE
from launcher.run.status_check import Status, find_runs, survey, survey_under
from launcher.util.terminal import STDOUT, is_terminal

REFRESH = 2.0
REFRESH_WITH_JOBS = 15.0  # slower, since each refresh queries SLURM


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="launch status", description="Show the runs of a folder or a job.")
    parser.add_argument("dir", nargs="?", metavar="DIR|JOB", help="default: your recent runs")
    parser.add_argument("--json", action="store_true", help="one line per run")
    parser.add_argument("--watch", action="store_true", help="refresh until every run has ended")
    parser.add_argument("--all", action="store_true", help="list every run, even beyond one screen")
    options = parser.parse_args(argv)
    gc.set_threshold(100_000)  # garbage collection would take a third of the time for 1,000 ledgers
    screens = _screens(options)
    if options.watch and not options.json and is_terminal(STDOUT):
        _redraw(screens)
    else:
        for lines in screens:
            print("".join(f"{line}\n" for line in lines), end="", flush=True)
    return 0


def _screens(options: argparse.Namespace) -> Iterator[list[str]]:
    root, of_job = options.dir, []
    if root and by_job.is_job_id(root):
        of_job = by_job.runs_of(root)
        root = os.path.commonpath([folder.path.parent for folder in of_job])
    while True:
        statuses = announce(survey(of_job) if of_job else survey_under(root) if root else _recent())
        if options.json:
            yield [json.dumps(summary(status)) for status in statuses]
        else:
            yield _screen(statuses, root, fit=is_terminal(STDOUT) and not options.all)
        active = [status for status in statuses if status.state in ACTIVE]
        if not (options.watch and active):
            return
        time.sleep(REFRESH_WITH_JOBS if any(status.run.job_id for status in active) else REFRESH)


def _redraw(screens: Iterator[list[str]]) -> None:
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False) as live:
        for lines in screens:
            live.update(Text.from_ansi("\n".join(lines)), refresh=True)


def _recent() -> list[Status]:
    return survey({folder.path: folder for root in recent.roots() for folder in find_runs(root)}.values())


def _screen(statuses: list[Status], root: str | None, fit: bool) -> list[str]:
    if not statuses:
        return ["No recent runs. `launch status DIR` shows those under a folder."]
    if len(statuses) == 1:
        return screen.detail(statuses[0])
    return screen.table(statuses, Path(root or os.curdir), shutil.get_terminal_size() if fit else None)
