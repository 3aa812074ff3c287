"""Reports on a run while it is under way. An error in reporting is a warning, and never fails the run."""

import importlib
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from launcher.policy.remedies import Remedies
from launcher.report import narration
from launcher.report.notifications import Notifier
from launcher.run.plan import Plan
from launcher.run.records import AnyRecord, Began, Ended, Finished, Progress
from launcher.run.replay import Run
from launcher.run.status_check import Status
from launcher.util.terminal import Terminal, say

PLAIN_INTERVAL = 60.0  # seconds between lines of progress in a file or pipe
PRELOAD_DELAY = 0.3  # seconds; lets the supervisor start the first attempt without competing for the GIL


@contextmanager
def _warn_on_error(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        say(f"Warning: {what} failed: {type(error).__name__}: {error}", "yellow")


def _preload() -> None:
    """Import the HTML report's libraries during training, so that they do not delay the run's end."""
    with suppress(Exception):  # writing the page will meet the same error, and say so
        importlib.import_module("launcher.report.page").template("run.html")


class LiveReporter:
    """The supervisor's listener: it prints messages, sends notifications and writes the final report."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._terminal = Terminal()
        self._notifier = Notifier(plan)
        self._in_force: Remedies = {}
        self._last_plain_line = time.monotonic()
        self._preload = threading.Timer(PRELOAD_DELAY, _preload)
        self._preload.start()

    def record(self, record: AnyRecord, run: Run) -> None:
        """`run` already includes `record`."""
        if isinstance(record, Began):
            self._in_force = record.remedies
        elif isinstance(record, Finished):
            self._terminal.show("")
        elif isinstance(record, Ended):
            with _warn_on_error("the report"):
                self._write_pages(run)
        with _warn_on_error("a notification"):
            self._notifier.record(record, run)
        with _warn_on_error("the narration"):
            ended = isinstance(record, Ended)
            for remark in (
                narration.closing(self._plan.folder, run) if ended else narration.narrate(record, run)
            ):
                say(*remark)

    def output(self, rank: int | None, kind: str, data: bytes) -> None:
        self._terminal.output(rank, kind, data)

    def progress(self, progress: Progress) -> None:
        with _warn_on_error("the live view"):
            line = narration.live_line(progress, self._in_force)
            if self._terminal.live:
                self._terminal.show(line)
            elif progress.step and time.monotonic() - self._last_plain_line >= PLAIN_INTERVAL:
                self._last_plain_line = time.monotonic()
                say(line)

    def close(self) -> None:
        self._preload.cancel()
        self._notifier.close()
        self._terminal.close()

    def _write_pages(self, run: Run) -> None:
        self._preload.cancel()
        self._preload.join()
        from launcher.report import page

        page.write_run(Status(self._plan.folder, run, run.state))
        if self._plan.swept:
            page.write_sweep_if_over(self._plan.folder.path.parent)
