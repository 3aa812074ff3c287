"""`launch report`: write the HTML report of a run or a sweep, finished or not."""

import argparse
import os
from pathlib import Path

from launcher.report import page
from launcher.report.lost_runs import announce
from launcher.report.narration import short
from launcher.run.status_check import Status, survey_under
from launcher.util.errors import UsageError


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="launch report", description="Write report.html and print its path."
    )
    parser.add_argument("dir", metavar="DIR", help="a run, or a folder of runs")
    root = Path(os.path.abspath(parser.parse_args(argv).dir))
    statuses = announce(survey_under(root))
    try:
        if statuses[0].folder.path == root:
            written = page.write_run(statuses[0])
        else:
            for status in filter(_outdated, statuses):
                page.write_run(status)
            written = page.write_sweep(root, statuses)
    except OSError as error:
        raise UsageError(f"Cannot write a report under {short(root)}: {error.strerror}.") from error
    print(short(written))
    return 0


def _outdated(status: Status) -> bool:
    report, ended = status.folder.report, status.run.ended
    return not (ended and report.exists() and report.stat().st_mtime >= status.folder.ledger.stat().st_mtime)
