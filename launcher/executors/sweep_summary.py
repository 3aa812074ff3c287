"""The closing lines of a sweep: a table of its runs, and the path of its report."""

import os
import re
import shlex
import shutil
from pathlib import Path

from launcher.config.launch import Launch
from launcher.report import page, screen
from launcher.report.lost_runs import announce
from launcher.report.narration import short
from launcher.run.status_check import Status, survey
from launcher.shared.paths import RunFolder
from launcher.util.terminal import STDERR, is_terminal, say

_MARGIN = len("[launch] ")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


def summarise(launch: Launch) -> None:
    """Never fails: the runs have their results already."""
    root = RunFolder(launch.root)
    try:
        if not (statuses := announce(survey(plan.folder for plan in launch.plans))):
            return
        columns, lines = shutil.get_terminal_size()
        size = os.terminal_size((columns - _MARGIN, lines)) if is_terminal(STDERR) else None
        table = screen.table(statuses, Path(launch.root), size)
        say(_COLOUR.sub("", "\n".join(filter(None, table))))  # `say` would spell the codes out
        if not _is_current(root, statuses):  # as when the last runs were cancelled while they waited
            page.write_sweep_if_over(root.path)
        if _is_current(root, statuses):
            say(f"The sweep's report: {short(root.report)}")
        else:
            say(f"`launch report {shlex.quote(short(root.path))}` writes the sweep's report.")
    except Exception as error:
        say(f"Warning: the sweep's summary failed: {type(error).__name__}: {error}", "yellow")


def _is_current(root: RunFolder, statuses: list[Status]) -> bool:
    changed = max(status.folder.ledger.stat().st_mtime for status in statuses)
    return root.report.exists() and root.report.stat().st_mtime >= changed
